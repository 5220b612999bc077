//! The cache beside the pool. Only here is it decided what may be kept, in either tier.

use std::time::Instant;

use bytes::Buf;
use tokio::sync::watch;

use super::PooledSession;
use crate::database::CacheLock;
use crate::failure::SessionError;
use crate::proto::wire::{Digest, PoolMessage, QueryBatch};
use crate::proto::{CachedResult, PoolMessageLevel, cache_key, is_relative_time};

/// A request that was not found.
pub(super) struct CacheMiss {
    /// Another session is fetching the same.
    pub leader: Option<watch::Receiver<()>>,
    pub lock: Option<CacheLock>,
    key: Digest,
    name: Vec<u8>,
    /// Once it is known to be safe. It lacks its response.
    result: Option<CachedResult>,
}

impl PooledSession {
    /// Returns whether it has answered the next request from memory.
    pub(super) fn serve_cached(
        &mut self,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Result<bool, SessionError> {
        let Self { client, protocol, handle, pool_messages, cache_not_before, .. } = self;
        *cache_not_before = (*cache_not_before)
            .max(protocol.written_ago.take().and_then(|ago| Instant::now().checked_sub(ago)));
        let Some((ttl, batch)) =
            handle.options.ttl.and_then(|ttl| Some((ttl, QueryBatch::peek(&client.input)?)))
        else {
            return Ok(false);
        };
        let identity = batch.query.is_none().then(|| protocol.identity(batch.name).0).flatten();
        let Some(key) = cache_key(&handle.pool.key, &protocol.settings_digest, &batch, identity)
        else {
            return Ok(false);
        };
        let database = &handle.pool.database;
        let length = batch.length;
        if let Some(kept) =
            database.get(&key, cache_not_before.map_or(ttl, |floor| ttl.min(floor.elapsed())))
        {
            protocol.apply_batch(&batch, kept.shape, &mut client.output)?;
            client.output.extend_from_slice(&kept.response);
            client.input.advance(length);
            put_cacheable(key, &kept, *pool_messages, &mut client.output);
            return Ok(true);
        } else if !batch.parameters.iter().flatten().flatten().any(|value| is_relative_time(value))
        {
            let catalog = database.catalog().0;
            let is_safe = catalog.version != 0
                && protocol.analyze_next(&client.input, &catalog).reads.is_some();
            let (lock, leader) = match is_safe.then(|| database.lock_key(key)) {
                Some(Err(leader)) => (None, Some(leader)),
                flight => (flight.and_then(Result::ok), None),
            };
            *miss =
                Some(CacheMiss { leader, lock, key, name: batch.name.into(), result: None }.into());
        }
        Ok(false)
    }

    /// Starts a turn on the backend that it has, and returns the serial of the catalog.
    pub(super) fn begin_turn(&mut self, miss: &mut Option<Box<CacheMiss>>) -> u64 {
        let (catalog, epoch) = self.handle.pool.database.catalog();
        if let Some(backend) = self.lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) {
            *self.cancel_target.backend.lock() = Some(backend.handle.clone());
            self.protocol.begin_turn(
                &self.client.input,
                &catalog,
                &mut backend.state,
                &mut backend.conn.output,
            );
        }
        if let (Some(miss), Some(ttl), 1..) = (miss, self.handle.options.ttl, catalog.version)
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

    pub(super) fn store_result(
        &mut self,
        CacheMiss { key, name, result, lock: _flight, .. }: CacheMiss,
    ) {
        if let (Some(kept), Some(response)) = (result, self.protocol.take_capture()) {
            let kept = CachedResult {
                response: response.into_boxed_slice().into(),
                shape: self.protocol.identity(&name).1,
                ..kept
            };
            put_cacheable(key, &kept, self.pool_messages, &mut self.client.output);
            self.handle.pool.database.insert(key, kept);
        }
    }
}

fn put_cacheable(
    key: Digest,
    &CachedResult { reads, shape, created, .. }: &CachedResult,
    notes: PoolMessageLevel,
    out: &mut Vec<u8>,
) {
    (notes == PoolMessageLevel::All)
        .then(|| PoolMessage::Cacheable { key, reads, age: created.elapsed(), shape }.put(out));
}
