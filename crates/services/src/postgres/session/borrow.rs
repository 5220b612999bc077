//! Getting a backend, and making it the client's own.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Buf;
use farspan_flow::Permit;
use farspan_logic::postgres::{Conversation, Demand};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::{Batch, Error, READY, TERMINATE, put};
use tokio::time::timeout;

use super::recall::Miss;
use super::{Seat, Session};
use crate::postgres::failure::Failure;
use crate::postgres::pool::Lease;

impl Session {
    /// Returns whether it has a backend that needs nothing done. It may have taken one that does.
    pub(super) fn borrow_at_once(
        &mut self,
        permit: &Permit,
        miss: Option<&Miss>,
    ) -> Result<bool, Failure> {
        let Seat { pool, needs, approach, .. } = &self.seat;
        let Some(lease) =
            miss.is_none_or(|miss| miss.leader.is_none()).then(|| pool.try_lease(needs)).flatten()
        else {
            return Ok(false);
        };
        let (lease, effects) = (
            self.lease.insert(lease),
            self.conversation.preview(&self.client.input, &pool.database.catalog().0).effects,
        );
        let lease = &*lease;
        let backend = lease
            .backend
            .as_ref()
            .filter(|_| lease.is_ready(needs) && !pool.database.is_due(&effects));
        Ok(backend
            .map(|backend| approach.approve(permit, backend.handle.address))
            .transpose()?
            .is_some())
    }

    /// Returns false if the request has been answered without one.
    pub(super) async fn borrow(
        &mut self,
        permit: &Permit,
        miss: &mut Option<Box<Miss>>,
    ) -> Result<bool, Failure> {
        let (aim, patience) = (self.aim.clone(), self.seat.terms.queue_timeout);
        let mut cancelled = pin!(aim.wait.notified());
        self.client.is_owed = true;
        if let Some(mut leader) = miss.as_mut().and_then(|miss| miss.leader.take()) {
            tokio::select! {
                _ = timeout(patience, leader.changed()) => {}
                () = &mut cancelled => return Ok(self.refuse()),
            }
            if self.recall(&mut None)? {
                return Ok(false);
            }
        }
        let lease = self.lease.take().or_else(|| self.seat.pool.try_lease(&self.seat.needs));
        if lease.is_none() && self.prepare_without_backend()? {
            return Ok(false);
        }
        let Self { seat, client, conversation, .. } = self;
        let catalog = seat.pool.database.catalog().0;
        let effects = conversation.preview(&client.input, &catalog).effects;
        let is_begin = Conversation::is_begin_next(&client.input);
        seat.needs.upcoming = conversation.upcoming_settings(&client.input, &catalog);
        // What a client in the queue has not waited for is done only if it has left in good order.
        let is_queued = lease.is_none();
        let departure = poll_fn(|cx| {
            while client.exchange(cx, client.is_hungry())? {}
            if client.has_ended && !client.input.ends_with(TERMINATE) {
                Poll::Ready(Ok(Ending::new(Reason::Reset, Party::Client)))
            } else {
                Poll::Pending
            }
        });
        let lease = tokio::select! {
            biased;
            lease = seat.borrow(permit, lease, &effects, is_begin) => Some(lease?),
            () = cancelled => None,
            ending = departure, if is_queued => return Err(Failure::from(ending.unwrap_or_else(|ending: Ending| ending))),
        };
        self.lease = lease;
        if is_begin && self.lease.as_ref().is_some_and(|it| !it.is_ready(&self.seat.needs)) {
            *miss = None;
            return self.look_past_begin(permit).await;
        }
        Ok(self.lease.is_some() || self.refuse())
    }

    /// Answers a BEGIN, and makes the backend fit for the message after it. Returns false if the
    /// client leaves instead.
    async fn look_past_begin(&mut self, permit: &Permit) -> Result<bool, Failure> {
        self.conversation.postpone_begin(&self.client.input, &mut self.client.output)?;
        let demand = poll_fn(|cx| self.poll_idle(cx)).await?;
        let Self { seat, client, conversation, lease, .. } = self;
        if demand == Demand::Leave {
            lease.take().into_iter().for_each(Lease::put_back);
            return Ok(false);
        }
        client.is_owed = true;
        let catalog = seat.pool.database.catalog().0;
        let effects = conversation.preview(&client.input, &catalog).effects;
        seat.needs.upcoming = conversation.upcoming_settings(&client.input, &catalog);
        *lease = Some(seat.borrow(permit, lease.take(), &effects, false).await?);
        Ok(true)
    }

    fn refuse(&mut self) -> bool {
        let error = Error::new("57014", "canceling statement due to user request");
        self.conversation.refuse(&error, &self.client.input, &mut self.client.output);
        false
    }

    /// A program such as `pgbench` blocks on this while its other connections hold every backend.
    fn prepare_without_backend(&mut self) -> Result<bool, Failure> {
        let Self { client, conversation, seat, .. } = self;
        let batch = Batch::find(&client.input).filter(|batch| {
            batch.only_prepares()
                && conversation.parse_key(batch).is_some_and(|key| seat.pool.has_parsed(&key))
        });
        let Some(batch @ Batch { length, .. }) = batch else {
            return Ok(false);
        };
        conversation.assume(&batch, None, &mut client.output)?;
        put(&mut client.output, b'1', &[]);
        client.output.extend_from_slice(READY);
        client.input.advance(length);
        Ok(true)
    }
}
