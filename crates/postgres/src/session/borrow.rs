//! Getting a backend, and making it the client's own.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Buf;
use farspan_flow::Permit;
use farspan_model::{CloseCode, CloseReason, Party};
use tokio::time::timeout;

use super::recall::CacheMiss;
use super::{PoolHandle, PooledSession};
use crate::failure::SessionError;
use crate::pool::BackendLease;
use crate::proto::wire::{Error, QueryBatch, READY, TERMINATE, put};
use crate::proto::{NextStep, ProtocolState};

impl PooledSession {
    /// Returns whether it has a backend that needs nothing done. It may have taken one that does.
    pub(super) fn try_acquire(
        &mut self,
        permit: &Permit,
        miss: Option<&CacheMiss>,
    ) -> Result<bool, SessionError> {
        let PoolHandle { pool, needs, connector, .. } = &self.handle;
        let Some(lease) =
            miss.is_none_or(|miss| miss.leader.is_none()).then(|| pool.try_lease(needs)).flatten()
        else {
            return Ok(false);
        };
        let lease = self.lease.insert(lease);
        let effects =
            self.protocol.analyze_next(&self.client.input, &pool.database.catalog().0).effects;
        let lease = &*lease;
        let backend = lease
            .backend
            .as_ref()
            .filter(|_| lease.is_ready(needs) && !pool.database.needs_refresh(&effects));
        Ok(backend
            .map(|backend| connector.authorize(permit, backend.handle.address))
            .transpose()?
            .is_some())
    }

    /// Returns false if the request has been answered without one.
    pub(super) async fn acquire(
        &mut self,
        permit: &Permit,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Result<bool, SessionError> {
        let aim = self.cancel_target.clone();
        let patience = self.handle.options.queue_timeout;
        let mut cancelled = pin!(aim.wait.notified());
        self.client.awaits_reply = true;
        if let Some(mut leader) = miss.as_mut().and_then(|miss| miss.leader.take()) {
            tokio::select! {
                _ = timeout(patience, leader.changed()) => {}
                () = &mut cancelled => return Ok(self.reject_cancelled()),
            }
            if self.serve_cached(&mut None)? {
                return Ok(false);
            }
        }
        let lease = self.lease.take().or_else(|| self.handle.pool.try_lease(&self.handle.needs));
        if lease.is_none() && self.prepare_without_backend()? {
            return Ok(false);
        }
        let Self { handle, client, protocol, .. } = self;
        let catalog = handle.pool.database.catalog().0;
        let effects = protocol.analyze_next(&client.input, &catalog).effects;
        let is_begin = ProtocolState::is_begin_next(&client.input);
        handle.needs.upcoming = protocol.upcoming_settings(&client.input, &catalog);
        // What a client in the queue has not waited for is done only if it has left in good order.
        let is_queued = lease.is_none();
        let departure = poll_fn(|cx| {
            while client.flush_and_fill(cx, client.wants_input())? {}
            if client.is_eof && !client.input.ends_with(TERMINATE) {
                Poll::Ready(Ok(CloseReason::new(CloseCode::Reset, Party::Client)))
            } else {
                Poll::Pending
            }
        });
        let lease = tokio::select! {
            biased;
            lease = handle.acquire(permit, lease, &effects, is_begin) => Some(lease?),
            () = cancelled => None,
            close_reason = departure, if is_queued => return Err(SessionError::from(close_reason.unwrap_or_else(|close_reason: CloseReason| close_reason))),
        };
        self.lease = lease;
        if is_begin && self.lease.as_ref().is_some_and(|it| !it.is_ready(&self.handle.needs)) {
            *miss = None;
            return self.acquire_after_begin(permit).await;
        }
        Ok(self.lease.is_some() || self.reject_cancelled())
    }

    /// Answers a BEGIN, and makes the backend fit for the message after it. Returns false if the
    /// client leaves instead.
    async fn acquire_after_begin(&mut self, permit: &Permit) -> Result<bool, SessionError> {
        self.protocol.defer_begin(&self.client.input, &mut self.client.output)?;
        let demand = poll_fn(|cx| self.poll_idle(cx)).await?;
        let Self { handle, client, protocol, lease, .. } = self;
        if demand == NextStep::Terminate {
            lease.take().into_iter().for_each(BackendLease::release_unused);
            return Ok(false);
        }
        client.awaits_reply = true;
        let catalog = handle.pool.database.catalog().0;
        let effects = protocol.analyze_next(&client.input, &catalog).effects;
        handle.needs.upcoming = protocol.upcoming_settings(&client.input, &catalog);
        *lease = Some(handle.acquire(permit, lease.take(), &effects, false).await?);
        Ok(true)
    }

    fn reject_cancelled(&mut self) -> bool {
        let error = Error::new("57014", "canceling statement due to user request");
        self.protocol.reject(&error, &self.client.input, &mut self.client.output);
        false
    }

    /// A program such as `pgbench` blocks on this while its other connections hold every backend.
    fn prepare_without_backend(&mut self) -> Result<bool, SessionError> {
        let Self { client, protocol, handle, .. } = self;
        let batch = QueryBatch::peek(&client.input).filter(|batch| {
            batch.is_parse_only()
                && protocol.parse_key(batch).is_some_and(|key| handle.pool.has_parsed(&key))
        });
        let Some(batch @ QueryBatch { length, .. }) = batch else {
            return Ok(false);
        };
        protocol.apply_batch(&batch, None, &mut client.output)?;
        put(&mut client.output, b'1', &[]);
        client.output.extend_from_slice(READY);
        client.input.advance(length);
        Ok(true)
    }
}
