//! One client of a pool, on the node that has it. It borrows a backend for each transaction, asks it
//! afterwards what has been left there if that could be anything, and keeps it if that cannot be moved.

mod borrow;
mod recall;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use farspan_flow::{Charge, FarEnd, Permit, give_way};
use farspan_logic::postgres::{Conversation, Demand, Effects, Notes, Residue, Settings};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::request::{Terms, Ticket};
use farspan_wire::postgres::{Note, READY};

use recall::Miss;
use tokio::time::{Sleep, sleep, timeout};

use super::backend::{Approach, malformed};
use super::cancel::{Aim, Cancels, Registration};
use super::failure::Failure;
use super::link::Link;
use super::pool::{Lease, Pool};

/// Reads before the thread's other flows get a turn.
pub(super) const ROUNDS: usize = 16;

/// Long enough for a client's next query to come from far away.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Session {
    pub client: Link,
    seat: Seat,
    conversation: Conversation,
    notes: Notes,
    /// Those of its startup packet.
    startup: Arc<Settings>,
    /// What all of its turns may have left.
    legacy: Effects,
    lease: Option<Lease>,
    aim: Arc<Aim>,
    _ticket: Registration<Ticket, Arc<Aim>>,
    /// How much of the entry's bytes the last [`Note::Rest`] was about.
    rested: u64,
    /// The exit's results count only if they are from after this.
    floor: Option<Instant>,
    /// Until then it keeps a backend whose sequences it may ask about.
    lingering: Option<Pin<Box<Sleep>>>,
    /// For its statements.
    charge: Charge,
}

/// What a session asks of its pool with.
pub(super) struct Seat {
    pub id: u64,
    pub pool: Arc<Pool>,
    pub approach: Approach,
    pub terms: Terms,
    pub settings: Arc<Settings>,
}

impl Session {
    pub fn new(
        client: Link,
        seat: Seat,
        notes: Notes,
        ticket: Ticket,
        cancels: &Cancels,
    ) -> Box<Self> {
        let aim = Arc::<Aim>::default();
        Box::new(Self {
            conversation: Conversation::new(seat.settings.digest, notes),
            startup: seat.settings.clone(),
            charge: seat.approach.server.budget.charge(0),
            _ticket: cancels.tickets.enter(ticket, aim.clone()),
            client,
            seat,
            notes,
            legacy: Effects::default(),
            lease: None,
            aim,
            rested: 0,
            floor: None,
            lingering: None,
        })
    }

    /// Serves the client, which has been greeted, and completes its record.
    pub async fn run(&mut self, permit: &Permit) {
        let watch = Watch(self, permit);
        let outcome = watch.0.serve(permit).await;
        drop(watch);
        let lease = self.abandon();
        self.count(permit);
        let ending = match &outcome {
            Ok(()) => Ending::new(Reason::Finished, Party::Client),
            Err(failure) => failure.ending().clone(),
        };
        permit.record().ending.get_or_insert(ending);
        // Half of a message must not look like the end of the stream.
        if self.conversation.is_between_replies() {
            outcome
                .err()
                .inspect(|failure| failure.put(self.notes > Notes::None, &mut self.client.output));
            Box::pin(async {
                // The end of the flow tells an entry node that nothing more can be committed.
                let closed = async {
                    if let Some(lease) = lease {
                        lease.close().await;
                    }
                };
                let _ = tokio::join!(timeout(LINGER, self.client.drain()), closed);
                self.client.hang_up().await;
            })
            .await;
        }
    }

    async fn serve(&mut self, permit: &Permit) -> Result<(), Failure> {
        loop {
            let mut miss = None;
            if !self.conversation.is_pinned {
                let demand = poll_fn(|cx| self.poll_idle(cx)).await;
                if !matches!(demand, Ok(Demand::Backend)) {
                    self.release();
                    return demand.map(drop);
                } else if self.lingering.take().is_some() {
                    // It has its backend already.
                } else if self.recall(&mut miss)?
                    || !self.borrow_at_once(permit, miss.as_deref())?
                        && !Box::pin(self.borrow(permit, &mut miss)).await?
                {
                    continue;
                }
            }
            let mut serial = self.begin(&mut miss);
            if poll_fn(|cx| self.poll_turn(cx, &mut serial, &mut miss)).await? == Demand::Leave {
                return Ok(());
            }
            let (effects, parsed) = self.conversation.end_turn();
            self.aim.backend.lock().take();
            self.seat.pool.on_transaction(parsed);
            effects.is_puzzling.then(|| self.seat.pool.database.on_puzzle());
            miss.into_iter().for_each(|miss| self.keep(*miss));
            if effects.residue >= Residue::Possible {
                self.legacy.add(&effects);
                Box::pin(self.take_stock(effects.resets)).await?;
            }
            self.settle(&effects);
            self.count(permit);
        }
    }

    /// Notes on its backend what the turn may have left there, and gives that back unless it is needed.
    fn settle(&mut self, effects: &Effects) {
        let (Seat { id, pool, .. }, has_drawn) = (&self.seat, effects.may_draw_from_sequences());
        if let Some(backend) = self.lease.as_mut().and_then(|lease| lease.backend.as_mut()) {
            backend.is_doubtful |= effects.is_doubtful;
            backend.drawer = has_drawn.then_some(*id).or(backend.drawer);
        }
        (effects.reads_sequences && !has_drawn)
            .then(|| pool.recalls_sequences.store(true, Relaxed));
        if self.conversation.is_pinned {
            self.rest();
        } else if has_drawn && pool.recalls_sequences.load(Relaxed) {
            self.lingering = Some(Box::pin(sleep(LINGER)));
        } else {
            self.release();
        }
    }

    fn release(&mut self) {
        self.lingering = None;
        self.lease.take().into_iter().for_each(|lease| lease.release(self.seat.id));
    }

    /// Ready when there is work for a backend, or the client has left.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<Result<Demand, Failure>> {
        self.client.is_owed = false;
        if self.lingering.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready()) {
            self.release();
        }
        for _ in 0..ROUNDS {
            let Link { input, output, .. } = &mut self.client;
            let demand = self.conversation.idle(input, output)?;
            if demand == Demand::Input && !output.is_empty() {
                self.rest();
            }
            let flushed = self.client.flush(cx);
            match demand {
                Demand::Leave => return Poll::Ready(Ok(demand)),
                _ if !self.client.has_room() => {
                    return flushed
                        .map_or_else(|ending| Poll::Ready(Err(ending.into())), |()| Poll::Pending);
                }
                Demand::Backend => return Poll::Ready(Ok(demand)),
                Demand::Input if self.client.has_ended => return Poll::Ready(Ok(Demand::Leave)),
                Demand::Input if self.client.fill(cx)? => {}
                Demand::Input => {
                    return flushed
                        .map_or_else(|ending| Poll::Ready(Err(ending.into())), |()| Poll::Pending);
                }
            }
        }
        give_way(cx)
    }

    /// Ready when the backend is at rest, or the client has left.
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        serial: &mut u64,
        miss: &mut Option<Box<Miss>>,
    ) -> Poll<Result<Demand, Failure>> {
        let Self { client, conversation, seat, lease, charge, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Poll::Ready(Ok(Demand::Leave));
        };
        let catalog = &seat.pool.database.catalog().0;
        (std::mem::replace(serial, catalog.serial) != *serial)
            .then(|| conversation.on_new_catalog());
        for _ in 0..ROUNDS {
            let demand = conversation.forward(
                &mut client.input,
                &mut backend.mirror,
                catalog,
                &mut backend.link.output,
            )?;
            if demand == Demand::Leave || demand == Demand::Input && client.has_ended {
                return Poll::Ready(Ok(Demand::Leave));
            }
            charge.set(conversation.held());
            client.is_owed = conversation.is_owed();
            let flushed = client.flush(cx);
            // Nobody is to wait for a response that will not be kept, or for a slow reader.
            miss.iter_mut()
                .filter(|_| !conversation.is_capturing() || !client.has_room())
                .for_each(|miss| miss.flight = None);
            let has_replied = backend
                .link
                .exchange(cx, client.has_room())
                .map_err(|ending| lost(conversation, ending))?;
            if has_replied {
                conversation
                    .backward(&mut backend.link.input, &mut backend.mirror, &mut client.output)
                    .map_err(malformed)?;
                seat.pool
                    .database
                    .on_write(conversation.take_written(), conversation.effects().changes_catalog);
            }
            if backend.link.has_ended {
                return Poll::Ready(Err(lost(
                    conversation,
                    Ending::new(Reason::Reset, Party::Target)
                        .because("the database has ended the session"),
                )));
            } else if conversation.is_at_rest() && backend.link.input.is_empty() {
                return Poll::Ready(Ok(Demand::Backend));
            }
            let may_read =
                backend.link.has_room() && (demand == Demand::Input || client.is_hungry());
            if !(may_read && client.fill(cx)? || has_replied) {
                return flushed
                    .map_or_else(|ending| Poll::Ready(Err(ending.into())), |()| Poll::Pending);
            }
        }
        give_way(cx)
    }

    /// Learns the settings that the last turn has left, and whether it has left anything else.
    async fn take_stock(&mut self, resets: bool) -> Result<(), Failure> {
        let Some(lease) = &mut self.lease else { return Ok(()) };
        let Some(backend) = lease.backend.as_deref_mut() else { return Ok(()) };
        let (probe, mut probed) = (self.startup.probe(&self.legacy.custom_settings), None);
        backend.settings = None;
        // A cancel that has come late may hit the first try.
        for _ in 0..2 {
            let answer = backend.ask(&probe).await?;
            self.client.output.extend(&answer.strays);
            if answer.error.is_none() {
                probed = Some(self.startup.read_probe(
                    &self.seat.approach.server.login.user,
                    resets,
                    answer.values(),
                ));
                break;
            }
        }
        if let Some(missing) = probed.as_ref().and_then(|probed| probed.missing.as_ref()) {
            // A client reads no further than the ReadyForQuery, which has yet to leave.
            let (strays, out) =
                (backend.ask(&missing.sql()).await?.strays, &mut self.client.output);
            let at = out.strip_suffix(READY).map_or(out.len(), <[u8]>::len);
            out.splice(at..at, strays);
        }
        self.conversation.is_pinned = self.legacy.residue == Residue::Hidden
            || probed.as_ref().is_none_or(|probed| probed.is_pinned);
        lease.set_pinned(self.conversation.is_pinned);
        if let Some(probed) = probed {
            (self.conversation.context, self.seat.settings) =
                (probed.settings.digest, probed.settings.into());
        }
        Ok(())
    }

    /// Tells the entry node that all has been answered, unless it knows.
    fn rest(&mut self) {
        let consumed = self.client.received - self.client.input.len() as u64;
        if self.notes > Notes::None
            && self.conversation.is_open()
            && std::mem::replace(&mut self.rested, consumed) != consumed
        {
            let context = Some(self.conversation.context).filter(|_| !self.conversation.is_pinned);
            Note::Rest { consumed, context }.put(&mut self.client.output);
        }
    }

    fn count(&self, permit: &Permit) {
        let mut record = permit.record();
        (record.bytes_up, record.bytes_down) =
            (self.client.received, self.client.sent + self.client.output.len() as u64);
    }

    /// What it returns is to be closed, which rolls back whatever is open on its backend.
    fn abandon(&mut self) -> Option<Lease> {
        self.aim.backend.lock().take();
        let (mut lease, effects) = (self.lease.take()?, self.conversation.effects());
        self.seat.pool.database.on_write(effects.writes, effects.changes_catalog);
        lease.unsettled = Some(effects.clone().into());
        lease
            .backend
            .iter_mut()
            .for_each(|backend| self.conversation.leave(&mut backend.link.output));
        Some(lease)
    }
}

/// Tells the entry node why, if the flow is closed from outside, which drops its task.
struct Watch<'a>(&'a mut Session, &'a Permit);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let ending = self.1.record().ending.clone();
        ending.inspect(|ending| self.0.client.stream.close(ending));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abandon();
    }
}

fn lost(conversation: &Conversation, ending: Ending) -> Failure {
    if conversation.has_had_fatal { Failure::silent(ending) } else { ending.into() }
}
