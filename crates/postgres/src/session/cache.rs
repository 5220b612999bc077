//! The cache beside the pool. Only this node decides what may be cached, here and at the entry.

use std::time::Instant;

use bytes::Buf;
use tokio::sync::watch;

use super::{PooledSession, leased_backend};
use crate::backend::Backend;
use crate::database::CacheLock;
use crate::error::SessionError;
use crate::proto::wire::{Digest, PoolMessage, QueryBatch};
use crate::proto::{CachedResult, PoolMessageLevel, cache_key, is_relative_time};

/// A request that the cache could not answer.
pub(super) struct CacheMiss {
    /// This closes when another session has fetched the same result.
    pub leader: Option<watch::Receiver<()>>,
    pub lock: Option<CacheLock>,
    key: Digest,
    name: Vec<u8>,
    /// The result without its response, once the request is known to be cacheable.
    result: Option<CachedResult>,
}

impl PooledSession {
    /// Returns whether the next request has been answered from the cache.
    pub(super) fn serve_cached(
        &mut self,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Result<bool, SessionError> {
        let Self { client, protocol, handle, pool_messages, cache_not_before, .. } = self;
        let entry_write =
            protocol.written_ago.take().and_then(|ago| Instant::now().checked_sub(ago));
        *cache_not_before = entry_write.max(*cache_not_before);
        let Some(ttl) = handle.options.ttl else { return Ok(false) };
        let Some(batch) = QueryBatch::peek(&client.input) else { return Ok(false) };
        let identity =
            batch.query.is_none().then(|| protocol.statement_identity(batch.name)).flatten();
        let Some(key) = cache_key(&handle.pool.key, &protocol.settings_digest, &batch, identity)
        else {
            return Ok(false);
        };
        let database = &handle.pool.database;
        let length = batch.length;
        let max_age = cache_not_before.map_or(ttl, |floor| ttl.min(floor.elapsed()));
        if let Some(result) = database.get(&key, max_age) {
            protocol.apply_batch(&batch, result.shape, &mut client.output)?;
            client.output.extend_from_slice(&result.response);
            client.input.advance(length);
            put_cacheable(key, &result, *pool_messages, &mut client.output);
            return Ok(true);
        } else if !batch.parameters.iter().flatten().flatten().any(|value| is_relative_time(value))
        {
            let catalog = database.catalog();
            let is_cacheable = catalog.is_loaded()
                && protocol.analyze_next(&client.input, &catalog).reads.is_some();
            let (lock, leader) = match is_cacheable.then(|| database.lock_key(key)) {
                Some(Err(leader)) => (None, Some(leader)),
                locked => (locked.and_then(Result::ok), None),
            };
            *miss =
                Some(CacheMiss { leader, lock, key, name: batch.name.into(), result: None }.into());
        }
        Ok(false)
    }

    /// Starts a turn on the leased backend, capturing the result if it is cacheable. Returns the
    /// version of the catalog.
    pub(super) fn begin_turn(&mut self, miss: &mut Option<Box<CacheMiss>>) -> u64 {
        let (catalog, epoch) = self.handle.pool.database.catalog_and_epoch();
        if let Some(Backend { conn, state, handle, .. }) = leased_backend(&mut self.lease) {
            *self.cancel_target.backend.lock() = Some(handle.clone());
            self.protocol.begin_turn(&self.client.input, &catalog, state, &mut conn.output);
        }
        if let Some(miss) = miss
            && let Some(ttl) = self.handle.options.ttl
            && catalog.is_loaded()
            && let Some(reads) = self.protocol.analyze_next(&self.client.input, &catalog).reads
        {
            miss.result = Some(CachedResult {
                response: Default::default(),
                reads,
                shape: None,
                epoch,
                created: Instant::now(),
                ttl,
            });
            self.protocol.capture();
        }
        catalog.version
    }

    pub(super) fn store_result(&mut self, miss: CacheMiss) {
        let CacheMiss { key, name, result, lock: _lock, .. } = miss;
        if let (Some(result), Some(response)) = (result, self.protocol.take_capture()) {
            let result = CachedResult {
                response: response.into_boxed_slice().into(),
                shape: self.protocol.statement_shape(&name),
                ..result
            };
            put_cacheable(key, &result, self.pool_messages, &mut self.client.output);
            self.handle.pool.database.insert(key, result);
        }
    }
}

fn put_cacheable(key: Digest, result: &CachedResult, level: PoolMessageLevel, out: &mut Vec<u8>) {
    let CachedResult { reads, shape, created, .. } = *result;
    if level == PoolMessageLevel::All {
        PoolMessage::Cacheable { key, reads, age: created.elapsed(), shape }.put(out);
    }
}
