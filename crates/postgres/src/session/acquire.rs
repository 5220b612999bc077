//! Acquiring a backend for a turn: at once if one is ready, and otherwise through the pool's queue.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Buf;
use farspan_flow::Permit;
use farspan_model::{CloseCode, Party};
use tokio::time::timeout;

use super::PooledSession;
use super::cache::CacheMiss;
use crate::error::SessionError;
use crate::pool::PoolHandle;
use crate::proto::wire::{ErrorResponse, QueryBatch, READY, TERMINATE, put, sqlstate, tag};
use crate::proto::{Effects, NextStep, ProtocolState};

impl PooledSession {
    /// The fast path. Returns whether the session has a backend that is ready. If not, it may still
    /// hold a lease for [`Self::acquire`] to prepare.
    pub(super) fn try_acquire(
        &mut self,
        permit: &Permit,
        miss: Option<&CacheMiss>,
    ) -> Result<bool, SessionError> {
        let PoolHandle { pool, needs, connector, .. } = &self.handle;
        if miss.is_some_and(|miss| miss.leader.is_some()) {
            return Ok(false);
        }
        let Some(lease) = pool.try_lease(needs) else { return Ok(false) };
        let lease = self.lease.insert(lease);
        let effects =
            self.protocol.analyze_next(&self.client.input, &pool.database.catalog()).effects;
        match &lease.backend {
            Some(backend) if lease.is_ready(needs) && !pool.database.needs_refresh(&effects) => {
                connector.authorize(permit, backend.handle.address)?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// The slow path. Returns false if the request has been answered without a backend.
    pub(super) async fn acquire(
        &mut self,
        permit: &Permit,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Result<bool, SessionError> {
        let cancel_target = self.cancel_target.clone();
        let limit = self.handle.options.queue_timeout;
        let mut cancelled = pin!(cancel_target.wait.notified());
        self.client.awaits_reply = true;
        if let Some(mut leader) = miss.as_mut().and_then(|miss| miss.leader.take()) {
            tokio::select! {
                _ = timeout(limit, leader.changed()) => {}
                () = &mut cancelled => {
                    self.reject_cancelled();
                    return Ok(false);
                }
            }
            if self.serve_cached(&mut None)? {
                return Ok(false);
            }
        }
        let lease = self.lease.take().or_else(|| self.handle.pool.try_lease(&self.handle.needs));
        if lease.is_none() && self.prepare_without_backend()? {
            return Ok(false);
        }
        let effects = self.look_ahead();
        let Self { handle, client, .. } = self;
        let is_begin = ProtocolState::is_begin_next(&client.input);
        // The request of a queued client that disconnects still runs only if it has sent Terminate.
        let is_queued = lease.is_none();
        let disconnect = poll_fn(|cx| {
            while client.flush_and_fill(cx, client.wants_input())? {}
            if client.is_eof && !client.input.ends_with(TERMINATE) {
                Poll::Ready(Err::<Infallible, _>(CloseCode::Reset.by(Party::Client)))
            } else {
                Poll::Pending
            }
        });
        let lease = tokio::select! {
            biased;
            lease = handle.acquire(permit, lease, &effects, is_begin) => Some(lease?),
            () = cancelled => None,
            Err(reason) = disconnect, if is_queued => return Err(reason.into()),
        };
        self.lease = lease;
        if is_begin && self.lease.as_ref().is_some_and(|lease| !lease.is_ready(&self.handle.needs))
        {
            *miss = None;
            return self.acquire_after_begin(permit).await;
        }
        if self.lease.is_none() {
            self.reject_cancelled();
        }
        Ok(self.lease.is_some())
    }

    /// Answers a BEGIN, and prepares the backend for the message after it. Returns false if the
    /// client leaves instead.
    async fn acquire_after_begin(&mut self, permit: &Permit) -> Result<bool, SessionError> {
        self.protocol.defer_begin(&self.client.input, &mut self.client.output)?;
        let step = poll_fn(|cx| self.poll_idle(cx)).await?;
        if step == NextStep::Terminate {
            if let Some(lease) = self.lease.take() {
                lease.release_unused();
            }
            return Ok(false);
        }
        self.client.awaits_reply = true;
        let effects = self.look_ahead();
        self.lease = Some(self.handle.acquire(permit, self.lease.take(), &effects, false).await?);
        Ok(true)
    }

    /// Records which custom settings the next message sets, and returns its effects.
    fn look_ahead(&mut self) -> Effects {
        let catalog = self.handle.pool.database.catalog();
        self.handle.needs.upcoming = self.protocol.upcoming_settings(&self.client.input, &catalog);
        self.protocol.analyze_next(&self.client.input, &catalog).effects
    }

    fn reject_cancelled(&mut self) {
        let error =
            ErrorResponse::new(sqlstate::QUERY_CANCELED, "canceling statement due to user request");
        self.protocol.reject(&error, &self.client.input, &mut self.client.output);
    }

    /// Answers a lone Parse of a statement that the server has accepted before. A program such as
    /// `pgbench` blocks on one while its other connections hold every backend.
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
        put(&mut client.output, tag::PARSE_COMPLETE, &[]);
        client.output.extend_from_slice(READY);
        client.input.advance(length);
        Ok(true)
    }
}
