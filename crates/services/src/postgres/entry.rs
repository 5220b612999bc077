//! One client of a pool that is on another node. Its messages pass as they are. This node only checks
//! their framing, greets it from memory, and answers what the exit has said may be kept.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Buf;
use farspan_flow::{FarEnd, Permit, give_way};
use farspan_logic::postgres::{Kept, MAX_RESULT, Stamp, key, statement_identity};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::Malformed;
use farspan_wire::postgres::{Batch, Digest, Error, Footprint, Message, Note};

use super::database::Database;
use super::failure::Failure;
use super::handshake::Guest;
use super::link::Link;
use super::session::ROUNDS;

pub(super) struct Entry {
    client: Link,
    exit: Link,
    guest: Guest,
    database: Arc<Database>,
    /// Absent if the cache is off.
    ttl: Option<Duration>,
    /// What the client has been greeted with.
    greeting: Option<Arc<[u8]>>,
    /// What is left of the message that has begun, from the client and to it.
    left: [usize; 2],
    /// While all has been answered, the digest of the session's settings unless it is pinned.
    rest: Option<Option<Digest>>,
    /// The identity of each statement that the client has prepared.
    statements: HashMap<Box<[u8]>, Digest>,
    miss: Option<Box<Miss>>,
    /// If writes may go by other exits too, the latest that this one has been told of.
    told: Option<Option<Instant>>,
    has_said_goodbye: bool,
    /// Why the exit is ending the session.
    ending: Option<Ending>,
}

/// A request that has been passed on, whose response the exit may allow to be kept.
struct Miss {
    key: Digest,
    stamp: Stamp,
    asked: Instant,
    response: Vec<u8>,
    is_complete: bool,
}

impl Entry {
    pub fn new(
        mut client: Link,
        exit: Link,
        guest: Guest,
        database: Arc<Database>,
        ttl: Option<Duration>,
        has_other_ways: bool,
    ) -> Box<Self> {
        let greeting = guest.user.login.greetings.lock().get(&guest.settings);
        greeting.as_ref().inspect(|greeting| guest.welcome(greeting, &mut client.output));
        let (rest, (left, statements, miss, ending)) =
            (Some(Some(guest.settings.digest)), Default::default());
        Box::new(Self {
            client,
            exit,
            guest,
            database,
            ttl,
            greeting,
            left,
            rest,
            statements,
            miss,
            told: (has_other_ways && ttl.is_some()).then_some(None),
            has_said_goodbye: false,
            ending,
        })
    }

    /// Serves the client, and completes its record.
    pub async fn run(&mut self, permit: &Permit) {
        let outcome = poll_fn(|cx| {
            let outcome = self.poll(cx);
            let mut record = permit.record();
            (record.bytes_up, record.bytes_down) = (self.client.received, self.client.sent);
            record.connect =
                record.connect.or_else(|| self.exit.stream.is_connected().then(|| permit.age()));
            outcome
        });
        let (outcome, is_unsettled) = (outcome.await, self.rest.is_none());
        self.abandon();
        let via = self.exit.stream.via();
        permit.record().via = via.map(|via| via.to_vec().into());
        permit.record().ending.get_or_insert(
            outcome
                .as_ref()
                .err()
                .map_or(Ending::new(Reason::Finished, Party::Client), |failure| {
                    failure.ending().clone()
                }),
        );
        let Self { client, exit, left: [_, left], .. } = self;
        let farewell = async {
            // Half of a message must not look like the end of the stream.
            if *left == 0 {
                outcome.err().inspect(|failure| failure.put(false, &mut client.output));
                client.hang_up().await;
            }
        };
        Box::pin(futures_util::future::join(farewell, exit.hang_up())).await;
        // It may have committed since.
        is_unsettled.then(|| self.database.on_write(Footprint::ALL, false));
    }

    /// Ready when the client has left.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        for _ in 0..ROUNDS {
            let is_starved = self.upward().map_err(Error::from)?;
            let awaits_replies = self.has_said_goodbye && self.rest.is_none();
            if (self.client.has_ended || self.has_said_goodbye) && is_starved && !awaits_replies {
                return Poll::Ready(Ok(()));
            }
            let flushed = self.client.flush(cx);
            let has_replied = self
                .exit
                .exchange(cx, self.client.has_room())
                .map_err(|ending| self.lost(ending))?;
            self.downward().map_err(|why| Failure::malformed(why, Party::Peer))?;
            if let Some(failure) = self.ending.as_ref().and_then(|it| self.unavailable(it)) {
                return Poll::Ready(Err(failure));
            } else if self.exit.has_ended && awaits_replies && self.ending.is_none() {
                return Poll::Ready(Ok(()));
            } else if self.exit.has_ended {
                return Poll::Ready(Err(self.lost(Ending::new(Reason::Reset, Party::Peer))));
            }
            let may_go_on = if is_starved {
                self.exit.has_room() && self.client.fill(cx)?
            } else {
                self.client.has_room()
            };
            if !may_go_on && !has_replied {
                return flushed
                    .map_or_else(|ending| Poll::Ready(Err(ending.into())), |()| Poll::Pending);
            }
        }
        give_way(cx)
    }

    /// Returns whether it needs more input, and not room for what it answers itself.
    fn upward(&mut self) -> Result<bool, Malformed> {
        loop {
            let count = self.client.input.len().min(self.left[0]);
            self.exit.output.extend_from_slice(&self.client.input[..count]);
            self.client.input.advance(count);
            self.left[0] -= count;
            let Some(Message { tag, length, .. }) = Message::from_client(&self.client.input)?
            else {
                return Ok(true);
            };
            if tag == b'X' {
                self.has_said_goodbye = true;
            } else if self.rest.is_some() && !self.client.has_room() {
                return Ok(false);
            } else if self.recall().is_some() {
                continue;
            } else {
                (self.rest, self.client.is_owed) = (None, true);
                if let Some(told) = &mut self.told
                    && let Some(latest) = self.database.last_write()
                    && told.replace(latest) != Some(latest)
                {
                    Note::Written(latest.elapsed()).put(&mut self.exit.output);
                }
            }
            self.left[0] = length;
        }
    }

    /// Answers the next request from memory, if it can.
    fn recall(&mut self) -> Option<()> {
        let (ttl, context, _) = (self.ttl?, self.rest??, self.greeting.as_ref()?);
        let batch = Batch::find(&self.client.input)?;
        let key = key(
            &self.guest.user.login.key,
            &context,
            &batch,
            self.statements.get(batch.name).copied(),
        )?;
        let Some(Kept { response, shape, .. }) = self.database.get(&key, ttl) else {
            self.miss = Some(
                Miss {
                    key,
                    stamp: self.database.catalog().1,
                    asked: Instant::now(),
                    response: Vec::new(),
                    is_complete: false,
                }
                .into(),
            );
            return None;
        };
        if let Batch { name, statement: Some(statement), .. } = batch {
            Note::Assume { shape, name, statement }.put(&mut self.exit.output);
            self.statements.insert(name.into(), statement_identity(statement, shape));
        } else if batch.query.is_some() && self.statements.remove(batch.name).is_some() {
            Note::Statement { name: batch.name, identity: None }.put(&mut self.exit.output);
        }
        self.client.output.extend_from_slice(&response);
        Some(batch.length).map(|length| self.client.input.advance(length))
    }

    fn downward(&mut self) -> Result<(), Malformed> {
        loop {
            let piece = &self.exit.input[..self.exit.input.len().min(self.left[1])];
            self.client.output.extend_from_slice(piece);
            self.miss.take_if(|miss| miss.response.len() + self.left[1] > MAX_RESULT);
            self.miss.iter_mut().for_each(|miss| miss.response.extend_from_slice(piece));
            self.left[1] -= piece.len();
            self.exit.input.advance(piece.len());
            let Some(Message { tag, length, .. }) = Message::peek(&self.exit.input)? else {
                return Ok(());
            };
            if self.ending.as_ref().is_some_and(|ending| self.unavailable(ending).is_some()) {
                return Ok(());
            } else if tag != Note::TAG {
                self.miss.take_if(|miss| std::mem::replace(&mut miss.is_complete, tag == b'Z'));
                self.client.is_owed &= !matches!(tag, b'Z' | b'G');
                self.left[1] = length;
            } else if let Some(body) = Message::whole(&self.exit.input)?.map(|note| note.body.len())
            {
                let note = self.exit.input.split_to(length);
                Note::decode(&note[length - body..])?.into_iter().for_each(|note| self.heed(note));
            } else {
                return Ok(());
            }
        }
    }

    fn heed(&mut self, note: Note<'_>) {
        match note {
            Note::Greeting(messages) => {
                let Self { guest, client, .. } = self;
                guest.user.login.remember(&guest.settings, &messages.into());
                match self.greeting.replace(Arc::default()) {
                    None => guest.welcome(messages, &mut client.output),
                    Some(told) if *told != *messages => client.output.extend_from_slice(messages),
                    Some(_) => {}
                }
            }
            Note::Wrote(tables) => self.database.on_write(tables, false),
            Note::Statement { name, identity: Some(identity) } => {
                _ = self.statements.insert(name.into(), identity)
            }
            Note::Statement { name, identity: None } => _ = self.statements.remove(name),
            Note::Forget => self.statements.retain(|name, _| name.is_empty()),
            Note::Kept { key, reads, age, shape } => {
                if let Some(miss) =
                    self.miss.take().filter(|miss| miss.is_complete && miss.key == key)
                    && let (Some(born), Some(ttl)) = (miss.asked.checked_sub(age), self.ttl)
                {
                    self.database.keep(
                        key,
                        Kept {
                            response: miss.response.into_boxed_slice().into(),
                            reads,
                            shape,
                            stamp: miss.stamp,
                            born,
                            ttl,
                        },
                    );
                }
            }
            Note::Rest { consumed, context }
                if consumed == self.exit.sent + self.exit.output.len() as u64 =>
            {
                (self.rest, self.miss) = (Some(context), None)
            }
            Note::Ended(words) => {
                let ending = Failure::ending_of(words);
                // The next client is to wait for the exit's answer, so that it can try another host.
                if Failure::unavailable(&ending).is_some() {
                    self.guest.user.login.greetings.lock().clear();
                }
                self.ending = Some(ending);
            }
            Note::Rest { .. } | Note::Assume { .. } | Note::Written(_) | Note::Changed => {}
        }
    }

    fn lost(&mut self, ending: Ending) -> Failure {
        match self.ending.take() {
            Some(told) => Failure::silent(told),
            None => self.unavailable(&ending).unwrap_or_else(|| ending.into()),
        }
    }

    /// The failure that sends the client to its next host, if it has not been greeted yet.
    fn unavailable(&self, ending: &Ending) -> Option<Failure> {
        Failure::unavailable(ending).filter(|_| self.greeting.is_none())
    }

    /// What has not been answered may have written anything.
    fn abandon(&mut self) {
        if self.rest.replace(None).is_none() {
            self.database.on_write(Footprint::ALL, false);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.abandon();
    }
}
