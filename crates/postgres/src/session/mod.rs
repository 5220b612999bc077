//! One client of a pool, on the node that has it. It borrows a backend for each transaction, asks it
//! afterwards what has been left there if that could be anything, and keeps it if that cannot be moved.

mod borrow;
mod recall;
mod seat;
mod settle;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use farspan_flow::{Channel, Charge, Permit, poll_yield};
use farspan_model::{CloseCode, CloseReason, Party};
use recall::CacheMiss;
pub(super) use seat::PoolHandle;
use tokio::time::timeout;

use super::backend::malformed;
use super::cancel::{CancelGuard, CancelRegistry, CancelTarget};
use super::failure::SessionError;
use super::link::PgConnection;
use super::pool::BackendLease;
use crate::proto::wire::PoolMessage;
use crate::proto::wire::request::{CancelTicket, process_id};
use crate::proto::{Effects, NextStep, PoolMessageLevel, ProtocolState};

/// Reads before the thread's other flows get a turn.
pub(super) const MAX_READS: usize = 16;

/// How long a client's last replies may take to leave while its backend is closed.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct PooledSession {
    pub client: PgConnection,
    handle: PoolHandle,
    protocol: ProtocolState,
    pool_messages: PoolMessageLevel,
    /// What all of its turns may have left.
    effects: Effects,
    /// The names with a dot that it has used, and that have turned out to be an extension's.
    extension_settings: Vec<Vec<u8>>,
    /// Its backend has something of its own that cannot be moved, sequences aside.
    has_fixed_state: bool,
    lease: Option<BackendLease>,
    cancel_target: Arc<CancelTarget>,
    _ticket: CancelGuard<CancelTicket, Arc<CancelTarget>>,
    /// How much of the entry's bytes the last [`PoolMessage::Rest`] was about.
    idle_offset: u64,
    /// The exit's results count only if they are from after this.
    cache_not_before: Option<Instant>,
    /// For its statements.
    charge: Charge,
}

impl PooledSession {
    pub fn new(
        client: PgConnection,
        handle: PoolHandle,
        pool_messages: PoolMessageLevel,
        ticket: CancelTicket,
        cancels: &CancelRegistry,
    ) -> Box<Self> {
        let cancel_target = Arc::<CancelTarget>::default();
        Box::new(Self {
            protocol: ProtocolState::new(
                handle.needs.settings.digest,
                process_id(&ticket),
                pool_messages,
            ),
            charge: handle.connector.server.budget.charge(0),
            _ticket: cancels.tickets.register(ticket, cancel_target.clone()),
            client,
            handle,
            pool_messages,
            effects: Effects::default(),
            lease: None,
            cancel_target,
            idle_offset: 0,
            cache_not_before: None,
            extension_settings: Vec::new(),
            has_fixed_state: false,
        })
    }

    /// Serves the client, which has been greeted, and completes its record.
    pub async fn run(&mut self, permit: &Permit) {
        let watch = CloseGuard(self, permit);
        let outcome = watch.0.serve(permit).await;
        drop(watch);
        let lease = self.abort();
        self.record_bytes(permit);
        let close_reason = match &outcome {
            Ok(()) => CloseReason::new(CloseCode::Finished, Party::Client),
            Err(failure) => failure.close_reason().clone(),
        };
        if close_reason.by == Party::Target {
            self.handle.pool.changes.send_replace(());
        }
        permit.record().close_reason.get_or_insert(close_reason);
        // Half of a message must not look like the end of the stream.
        if self.protocol.is_between_replies() {
            outcome.err().inspect(|failure| {
                failure.put(self.pool_messages > PoolMessageLevel::None, &mut self.client.output)
            });
            Box::pin(async {
                // The end of the flow tells an entry node that nothing more can be committed.
                let closed = async {
                    if let Some(lease) = lease {
                        lease.close().await;
                    }
                };
                let _ = tokio::join!(timeout(LINGER, self.client.drain()), closed);
                self.client.close().await;
            })
            .await;
        }
    }

    async fn serve(&mut self, permit: &Permit) -> Result<(), SessionError> {
        loop {
            let mut miss = None;
            self.handle.needs.upcoming.clear();
            if !self.protocol.is_pinned {
                let demand = poll_fn(|cx| self.poll_idle(cx)).await;
                if !matches!(demand, Ok(NextStep::Backend)) {
                    return demand.map(drop);
                } else if self.serve_cached(&mut miss)?
                    || !self.try_acquire(permit, miss.as_deref())?
                        && !Box::pin(self.acquire(permit, &mut miss)).await?
                {
                    continue;
                }
            }
            let mut serial = self.begin_turn(&mut miss);
            if poll_fn(|cx| self.poll_turn(cx, &mut serial, &mut miss)).await?
                == NextStep::Terminate
            {
                return Ok(());
            }
            let (effects, parsed) = self.protocol.end_turn();
            self.cancel_target.backend.lock().take();
            self.handle.pool.on_transaction(parsed);
            effects.has_unknown_name.then(|| self.handle.pool.database.on_unknown_name());
            miss.into_iter().for_each(|miss| self.store_result(*miss));
            self.end_turn(&effects).await?;
            self.record_bytes(permit);
        }
    }

    /// Ready when there is work for a backend, or the client has left.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<Result<NextStep, SessionError>> {
        self.client.awaits_reply = false;
        for _ in 0..MAX_READS {
            let PgConnection { input, output, .. } = &mut self.client;
            let demand = self.protocol.answer_idle(input, output)?;
            if demand == NextStep::Input && !output.is_empty() {
                self.report_idle();
            }
            let flushed = self.client.flush(cx);
            match demand {
                NextStep::Terminate => return Poll::Ready(Ok(demand)),
                _ if !self.client.has_room() => {
                    return flushed.map_or_else(
                        |close_reason| Poll::Ready(Err(close_reason.into())),
                        |()| Poll::Pending,
                    );
                }
                NextStep::Backend => return Poll::Ready(Ok(demand)),
                NextStep::Input if self.client.is_eof => {
                    return Poll::Ready(Ok(NextStep::Terminate));
                }
                NextStep::Input if self.client.fill(cx)? => {}
                NextStep::Input => {
                    return flushed.map_or_else(
                        |close_reason| Poll::Ready(Err(close_reason.into())),
                        |()| Poll::Pending,
                    );
                }
            }
        }
        poll_yield(cx)
    }

    /// Ready when the backend is at rest, or the client has left.
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        serial: &mut u64,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Poll<Result<NextStep, SessionError>> {
        let Self { client, protocol, handle, lease, charge, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Poll::Ready(Ok(NextStep::Terminate));
        };
        let catalog = &handle.pool.database.catalog().0;
        (std::mem::replace(serial, catalog.version) != *serial).then(|| protocol.on_new_catalog());
        for _ in 0..MAX_READS {
            let demand = protocol.on_client_data(
                &mut client.input,
                &mut backend.state,
                catalog,
                &mut backend.conn.output,
            )?;
            if demand == NextStep::Terminate || demand == NextStep::Input && client.is_eof {
                return Poll::Ready(Ok(NextStep::Terminate));
            }
            charge.set(protocol.memory());
            client.awaits_reply = protocol.awaits_reply();
            let flushed = client.flush(cx);
            // Nobody is to wait for a response that will not be kept, or for a slow reader.
            miss.iter_mut()
                .filter(|_| !protocol.is_capturing() || !client.has_room())
                .for_each(|miss| miss.lock = None);
            let has_replied = backend
                .conn
                .flush_and_fill(cx, client.has_room())
                .map_err(|close_reason| backend_lost(protocol, close_reason))?;
            if has_replied {
                protocol
                    .on_backend_data(
                        &mut backend.conn.input,
                        &mut backend.state,
                        &mut client.output,
                    )
                    .map_err(malformed)?;
                handle
                    .pool
                    .database
                    .on_write(protocol.take_written(), protocol.effects().changes_catalog);
            }
            if backend.conn.is_eof {
                return Poll::Ready(Err(backend_lost(
                    protocol,
                    CloseReason::new(CloseCode::Reset, Party::Target)
                        .with_detail("the database has ended the session"),
                )));
            } else if protocol.is_idle() && backend.conn.input.is_empty() {
                return Poll::Ready(Ok(NextStep::Backend));
            }
            let may_read =
                backend.conn.has_room() && (demand == NextStep::Input || client.wants_input());
            if !(may_read && client.fill(cx)? || has_replied) {
                return flushed.map_or_else(
                    |close_reason| Poll::Ready(Err(close_reason.into())),
                    |()| Poll::Pending,
                );
            }
        }
        poll_yield(cx)
    }

    /// Tells the entry node that all has been answered, unless it knows.
    fn report_idle(&mut self) {
        let consumed = self.client.received - self.client.input.len() as u64;
        if self.pool_messages > PoolMessageLevel::None
            && self.protocol.is_ready()
            && std::mem::replace(&mut self.idle_offset, consumed) != consumed
        {
            let context = Some(self.protocol.settings_digest).filter(|_| !self.protocol.is_pinned);
            PoolMessage::Idle { consumed, context }.put(&mut self.client.output);
        }
    }

    fn record_bytes(&self, permit: &Permit) {
        let mut record = permit.record();
        (record.bytes_up, record.bytes_down) =
            (self.client.received, self.client.sent + self.client.output.len() as u64);
    }

    /// What it returns is to be closed, which rolls back whatever is open on its backend.
    fn abort(&mut self) -> Option<BackendLease> {
        self.cancel_target.backend.lock().take();
        let mut lease = self.lease.take()?;
        let effects = self.protocol.effects();
        self.handle.pool.database.on_write(effects.writes, effects.changes_catalog);
        lease.pending_effects = Some(effects.clone().into());
        lease
            .backend
            .iter_mut()
            .for_each(|backend| self.protocol.terminate(&mut backend.conn.output));
        Some(lease)
    }
}

/// Tells the entry node why, if the flow is closed from outside, which drops its task.
struct CloseGuard<'a>(&'a mut PooledSession, &'a Permit);

impl Drop for CloseGuard<'_> {
    fn drop(&mut self) {
        let close_reason = self.1.record().close_reason.clone();
        close_reason.inspect(|close_reason| self.0.client.stream.close(close_reason));
    }
}

impl Drop for PooledSession {
    fn drop(&mut self) {
        self.abort();
    }
}

fn backend_lost(conversation: &ProtocolState, close_reason: CloseReason) -> SessionError {
    if conversation.has_had_fatal {
        SessionError::silent(close_reason)
    } else {
        close_reason.into()
    }
}
