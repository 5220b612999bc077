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

use farspan_flow::{Charge, FarEnd, Permit, give_way};
use farspan_logic::postgres::{Conversation, Demand, Effects, Notes};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::Note;
use farspan_wire::postgres::request::{Ticket, process_id};
use recall::Miss;
pub(super) use seat::Seat;
use tokio::time::timeout;

use super::backend::malformed;
use super::cancel::{Aim, Cancels, Registration};
use super::failure::Failure;
use super::link::Link;
use super::pool::Lease;

/// Reads before the thread's other flows get a turn.
pub(super) const ROUNDS: usize = 16;

/// How long a client's last replies may take to leave while its backend is closed.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Session {
    pub client: Link,
    seat: Seat,
    conversation: Conversation,
    notes: Notes,
    /// What all of its turns may have left.
    legacy: Effects,
    /// The names with a dot that it has used, and that have turned out to be an extension's.
    listed_settings: Vec<Vec<u8>>,
    /// Its backend has something of its own that cannot be moved, sequences aside.
    has_fixed_state: bool,
    lease: Option<Lease>,
    aim: Arc<Aim>,
    _ticket: Registration<Ticket, Arc<Aim>>,
    /// How much of the entry's bytes the last [`Note::Rest`] was about.
    rested: u64,
    /// The exit's results count only if they are from after this.
    floor: Option<Instant>,
    /// For its statements.
    charge: Charge,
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
            conversation: Conversation::new(seat.needs.settings.digest, process_id(&ticket), notes),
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
            listed_settings: Vec::new(),
            has_fixed_state: false,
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
        if ending.by == Party::Target {
            self.seat.pool.changes.send_replace(());
        }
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
            self.seat.needs.upcoming.clear();
            if !self.conversation.is_pinned {
                let demand = poll_fn(|cx| self.poll_idle(cx)).await;
                if !matches!(demand, Ok(Demand::Backend)) {
                    return demand.map(drop);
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
            self.settle(&effects).await?;
            self.count(permit);
        }
    }

    /// Ready when there is work for a backend, or the client has left.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<Result<Demand, Failure>> {
        self.client.is_owed = false;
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
