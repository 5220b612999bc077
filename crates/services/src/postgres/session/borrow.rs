//! Getting a backend, and making it the client's own.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use bytes::Buf;
use farspan_flow::Permit;
use farspan_logic::postgres::{Effects, Greetings};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::{Batch, Error, READY, TERMINATE, put};
use tokio::time::timeout;

use super::recall::Miss;
use super::{Seat, Session};
use crate::postgres::database::CATALOG_LIFE;
use crate::postgres::failure::Failure;
use crate::postgres::pool::Lease;

/// The ID of a seat that no client has.
const WARM: u64 = 0;

impl Session {
    /// Returns whether it has a backend that needs nothing done. It may have taken one that does.
    pub(super) fn borrow_at_once(
        &mut self,
        permit: &Permit,
        miss: Option<&Miss>,
    ) -> Result<bool, Failure> {
        let Seat { id, pool, settings, approach, .. } = &self.seat;
        let Some(lease) = miss
            .is_none_or(|miss| miss.leader.is_none())
            .then(|| pool.try_lease(*id, settings))
            .flatten()
        else {
            return Ok(false);
        };
        let (lease, effects) = (
            self.lease.insert(lease),
            self.conversation.preview(&self.client.input, &pool.database.catalog().0).effects,
        );
        let lease = &*lease;
        let backend = lease.backend.as_ref().filter(|_| {
            lease.is_ready(settings)
                && !self.seat.must_discard_sequences(lease, &effects)
                && !pool.database.is_due(&effects)
        });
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
        let Seat { id, pool, settings, .. } = &self.seat;
        let lease = self.lease.take().or_else(|| pool.try_lease(*id, settings));
        if lease.is_none() && self.prepare_without_backend()? {
            return Ok(false);
        }
        let Self { seat, client, conversation, .. } = self;
        let effects = conversation.preview(&client.input, &seat.pool.database.catalog().0).effects;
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
            lease = seat.borrow(permit, lease, &effects, CATALOG_LIFE) => Some(lease?),
            () = cancelled => None,
            ending = departure, if is_queued => return Err(Failure::from(ending.unwrap_or_else(|ending: Ending| ending))),
        };
        self.lease = lease;
        Ok(self.lease.is_some() || self.refuse())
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

impl Seat {
    /// The ParameterStatus messages for a new session.
    pub async fn greeting(&self, permit: &Permit) -> Result<Arc<[u8]>, Failure> {
        match self.pool.greeting(&self.settings) {
            Some((greeting, address)) => {
                Ok(self.approach.approve(permit, address).map(|()| greeting)?)
            }
            None => {
                self.learn_greeting(
                    permit,
                    self.pool.try_lease(self.id, &self.settings),
                    CATALOG_LIFE,
                )
                .await
            }
        }
    }

    /// The same, and if a backend is free it does now what the next client would have to wait for.
    pub async fn warm(mut self, permit: &Permit) -> Result<Arc<[u8]>, Failure> {
        self.id = WARM;
        match self.pool.try_lease(self.id, &self.settings) {
            None => self.greeting(permit).await,
            lease => self.learn_greeting(permit, lease, CATALOG_LIFE / 2).await,
        }
    }

    async fn learn_greeting(
        &self,
        permit: &Permit,
        lease: Option<Lease>,
        catalog_life: Duration,
    ) -> Result<Arc<[u8]>, Failure> {
        let lease = self.borrow(permit, lease, &Effects::default(), catalog_life).await?;
        let greeting = lease
            .backend
            .as_ref()
            .map(|backend| Greetings::compose(&backend.mirror.reported))
            .unwrap_or_default();
        self.pool.remember(&self.settings, &greeting);
        lease.release(self.id);
        Ok(greeting)
    }

    /// Not for every pool, since that wastes the values that a backend has cached.
    fn must_discard_sequences(&self, lease: &Lease, effects: &Effects) -> bool {
        let is_anothers = lease
            .backend
            .as_ref()
            .is_some_and(|backend| backend.drawer.is_some_and(|id| id != self.id));
        is_anothers
            && (effects.reads_sequences
                || self.id != WARM && self.pool.recalls_sequences.load(Relaxed))
    }

    /// `effects` are those of the first statement to come.
    async fn borrow(
        &self,
        permit: &Permit,
        lease: Option<Lease>,
        effects: &Effects,
        catalog_life: Duration,
    ) -> Result<Lease, Failure> {
        let Self { id, pool, approach, terms, settings } = self;
        let mut lease = match lease {
            Some(lease) => lease,
            None => pool.lease(*id, settings, terms.queue_timeout).await?,
        };
        let read = async |reading| Box::pin(lease.read_catalog(approach, reading)).await;
        pool.database.refresh(effects, catalog_life, read).await?;
        let must_discard = self.must_discard_sequences(&lease, effects);
        let backend = match lease.is_ready(settings) {
            true => lease.backend.as_deref_mut(),
            false => Some(Box::pin(lease.make_ready(approach, settings)).await?),
        };
        if let Some(backend) = backend {
            approach.approve(permit, backend.handle.address)?;
            if must_discard {
                backend.drawer = None;
                Box::pin(backend.ask("DISCARD SEQUENCES")).await?;
            }
        }
        Ok(lease)
    }
}
