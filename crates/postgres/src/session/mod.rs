//! One client of a pool, on the node that has the pool. [`PooledSession::serve`] is the loop: wait
//! for a request, try the `cache`, `acquire` a backend, relay one turn, and then release the
//! backend unless `pinning` keeps it.

mod acquire;
mod cache;
mod pinning;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use cache::CacheMiss;
use farspan_flow::{Channel, Charge, Permit, poll_yield};
use farspan_model::{CloseCode, CloseReason, Party};
use tokio::time::timeout;

use super::backend::{Backend, malformed};
use super::cancel::{CancelGuard, CancelRegistry, CancelTarget};
use super::pool::{BackendLease, PoolHandle};
use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::wire::PoolMessage;
use crate::proto::wire::request::{CancelTicket, process_id};
use crate::proto::{Effects, NextStep, PoolMessageLevel, ProtocolState, TurnOutcome};

/// How many reads a session makes before it yields to the thread's other flows.
pub const MAX_READS: usize = 16;

/// How long a client's last replies may take to leave while its backend is closed.
const LINGER: Duration = Duration::from_secs(1);

pub struct PooledSession {
    client: PgConnection,
    handle: PoolHandle,
    protocol: ProtocolState,
    pool_messages: PoolMessageLevel,
    /// The combined effects of the turns that may have left session state.
    effects: Effects,
    /// The names with a dot that the client has used, and that belong to an extension.
    extension_settings: Vec<Vec<u8>>,
    /// The backend has session state that cannot be moved, not counting sequence values.
    has_unmovable_state: bool,
    lease: Option<BackendLease>,
    cancel_target: Arc<CancelTarget>,
    _ticket: CancelGuard<CancelTicket, Arc<CancelTarget>>,
    /// The `consumed` of the last [`PoolMessage::Idle`].
    idle_offset: u64,
    /// A cached result is used only if it is newer than this write, which the entry has reported.
    cache_not_before: Option<Instant>,
    /// The memory of the client's prepared statements.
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
        let settings = handle.needs.settings.digest;
        Box::new(Self {
            protocol: ProtocolState::new(settings, process_id(&ticket), pool_messages),
            charge: handle.connector.server.budget.charge(0),
            _ticket: CancelGuard::insert(&cancels.tickets, ticket, cancel_target.clone()),
            client,
            handle,
            pool_messages,
            effects: Effects::default(),
            lease: None,
            cancel_target,
            idle_offset: 0,
            cache_not_before: None,
            extension_settings: Vec::new(),
            has_unmovable_state: false,
        })
    }

    /// Serves a client whose login is complete, and completes its record.
    pub async fn run(&mut self, permit: &Permit) {
        let guard = CloseGuard { session: self, permit };
        let outcome = guard.session.serve(permit).await;
        drop(guard);
        let lease = self.abort();
        self.record_bytes(permit);
        let reason = SessionError::reason_of(&outcome);
        if reason.by == Party::Target {
            self.handle.pool.changes.send_replace(());
        }
        permit.record().close_reason.get_or_insert(reason);
        // Half of a message must not look like the end of the stream.
        if self.protocol.is_between_replies() {
            if let Err(failure) = outcome {
                failure.put(self.pool_messages, &mut self.client.output);
            }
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
                let step = poll_fn(|cx| self.poll_idle(cx)).await;
                if !matches!(step, Ok(NextStep::Backend)) {
                    return step.map(drop);
                } else if self.serve_cached(&mut miss)?
                    || !self.try_acquire(permit, miss.as_deref())?
                        && !Box::pin(self.acquire(permit, &mut miss)).await?
                {
                    continue;
                }
            }
            let mut catalog_version = self.begin_turn(&mut miss);
            if poll_fn(|cx| self.poll_turn(cx, &mut catalog_version, &mut miss)).await?
                == NextStep::Terminate
            {
                return Ok(());
            }
            let TurnOutcome { effects, parsed } = self.protocol.end_turn();
            self.cancel_target.backend.lock().take();
            self.handle.pool.on_transaction(parsed);
            if effects.has_unknown_name {
                self.handle.pool.database.on_unknown_name();
            }
            if let Some(miss) = miss {
                self.store_result(*miss);
            }
            self.pin_or_release(&effects).await?;
            self.record_bytes(permit);
        }
    }

    /// Answers what needs no backend, until a message needs one or the client leaves.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<Result<NextStep, SessionError>> {
        self.client.awaits_reply = false;
        for _ in 0..MAX_READS {
            let PgConnection { input, output, .. } = &mut self.client;
            let step = self.protocol.answer_idle(input, output)?;
            if step == NextStep::Input && !output.is_empty() {
                self.report_idle();
            }
            let flushed = self.client.flush(cx);
            match step {
                NextStep::Terminate => return Poll::Ready(Ok(step)),
                _ if !self.client.has_room() => {
                    flushed?;
                    return Poll::Pending;
                }
                NextStep::Backend => return Poll::Ready(Ok(step)),
                NextStep::Input if self.client.is_eof => {
                    return Poll::Ready(Ok(NextStep::Terminate));
                }
                NextStep::Input if self.client.fill(cx)? => {}
                NextStep::Input => {
                    flushed?;
                    return Poll::Pending;
                }
            }
        }
        poll_yield(cx)
    }

    /// Relays one turn. This is ready when the backend is idle again, or the client has left.
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        catalog_version: &mut u64,
        miss: &mut Option<Box<CacheMiss>>,
    ) -> Poll<Result<NextStep, SessionError>> {
        let Self { client, protocol, handle, lease, charge, .. } = self;
        let Some(Backend { conn, state, .. }) = leased_backend(lease) else {
            return Poll::Ready(Ok(NextStep::Terminate));
        };
        let catalog = &handle.pool.database.catalog();
        if std::mem::replace(catalog_version, catalog.version) != catalog.version {
            protocol.on_new_catalog();
        }
        for _ in 0..MAX_READS {
            let step =
                protocol.on_client_data(&mut client.input, state, catalog, &mut conn.output)?;
            if step == NextStep::Terminate || step == NextStep::Input && client.is_eof {
                return Poll::Ready(Ok(NextStep::Terminate));
            }
            charge.set(protocol.memory());
            client.awaits_reply = protocol.awaits_reply();
            let flushed = client.flush(cx);
            // No other session should wait for an uncacheable result, or for a slow reader.
            if let Some(miss) = miss
                && !(protocol.is_capturing() && client.has_room())
            {
                miss.lock = None;
            }
            let has_replied = conn
                .flush_and_fill(cx, client.has_room())
                .map_err(|reason| backend_lost(protocol, reason))?;
            if has_replied {
                protocol
                    .on_backend_data(&mut conn.input, state, &mut client.output)
                    .map_err(malformed)?;
                let written = protocol.take_written();
                handle.pool.database.on_write(written, protocol.effects().changes_catalog);
            }
            if conn.is_eof {
                let reset = CloseCode::Reset
                    .by(Party::Target)
                    .with_detail("the database has ended the session");
                return Poll::Ready(Err(backend_lost(protocol, reset)));
            } else if protocol.is_idle() && conn.input.is_empty() {
                return Poll::Ready(Ok(NextStep::Backend));
            }
            let may_read = conn.has_room() && (step == NextStep::Input || client.wants_input());
            if !(may_read && client.fill(cx)? || has_replied) {
                flushed?;
                return Poll::Pending;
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
            let settings = Some(self.protocol.settings_digest).filter(|_| !self.protocol.is_pinned);
            PoolMessage::Idle { consumed, settings }.put(&mut self.client.output);
        }
    }

    fn record_bytes(&self, permit: &Permit) {
        let mut record = permit.record();
        record.bytes_up = self.client.received;
        record.bytes_down = self.client.sent + self.client.output.len() as u64;
    }

    /// Takes the lease of an ending session. Closing it rolls back any open transaction.
    fn abort(&mut self) -> Option<BackendLease> {
        self.cancel_target.backend.lock().take();
        let mut lease = self.lease.take()?;
        let effects = self.protocol.effects();
        self.handle.pool.database.on_write(effects.writes, effects.changes_catalog);
        lease.pending_effects = Some(effects.clone().into());
        if let Some(backend) = &mut lease.backend {
            self.protocol.terminate(&mut backend.conn.output);
        }
        Some(lease)
    }
}

/// Tells the entry node the reason if the flow is closed from outside, which drops its task.
struct CloseGuard<'a> {
    session: &'a mut PooledSession,
    permit: &'a Permit,
}

impl Drop for CloseGuard<'_> {
    fn drop(&mut self) {
        let reason = self.permit.record().close_reason.clone();
        if let Some(reason) = reason {
            self.session.client.stream.close(&reason);
        }
    }
}

impl Drop for PooledSession {
    fn drop(&mut self) {
        self.abort();
    }
}

fn leased_backend(lease: &mut Option<BackendLease>) -> Option<&mut Backend> {
    lease.as_mut()?.backend.as_deref_mut()
}

fn backend_lost(protocol: &ProtocolState, reason: CloseReason) -> SessionError {
    if protocol.saw_fatal_error { SessionError::silent(reason) } else { reason.into() }
}
