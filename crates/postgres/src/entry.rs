//! One client of a pool that is on another node. Its messages pass as they are. This node only checks
//! their framing, greets it from memory, and answers what the exit has said may be kept.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Buf;
use farspan_flow::{Permit, poll_yield};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};

use super::database::Database;
use super::failure::SessionError;
use super::handshake::AuthenticatedClient;
use super::link::PgConnection;
use super::session::MAX_READS;
use crate::proto::wire::{Digest, Error, Message, PoolMessage, QueryBatch, TableSet};
use crate::proto::{CachedResult, MAX_RESULT, WriteEpoch, cache_key, statement_identity};

pub(super) struct RemoteSession {
    client: PgConnection,
    exit: PgConnection,
    auth: AuthenticatedClient,
    database: Arc<Database>,
    /// Absent if the cache is off.
    ttl: Option<Duration>,
    /// What the client has been greeted with.
    server_params: Option<Arc<[u8]>>,
    /// What is left of the message that has begun, from the client and to it.
    remaining: [usize; 2],
    /// While all has been answered, the digest of the session's settings unless it is pinned.
    idle: Option<Option<Digest>>,
    /// The identity of each statement that the client has prepared.
    statements: HashMap<Box<[u8]>, Digest>,
    miss: Option<Box<RemoteMiss>>,
    /// If writes may go by other exits too, the latest that this one has been told of.
    reported_write: Option<Option<Instant>>,
    has_terminated: bool,
    /// Why the exit is ending the session.
    close_reason: Option<CloseReason>,
}

/// A request that has been passed on, whose response the exit may allow to be kept.
struct RemoteMiss {
    key: Digest,
    epoch: WriteEpoch,
    sent_at: Instant,
    response: Vec<u8>,
    is_complete: bool,
}

impl RemoteSession {
    pub fn new(
        mut client: PgConnection,
        exit: PgConnection,
        auth: AuthenticatedClient,
        database: Arc<Database>,
        ttl: Option<Duration>,
        has_other_ways: bool,
    ) -> Box<Self> {
        let server_params = auth.user.login.server_params.lock().get(&auth.settings);
        server_params
            .as_ref()
            .inspect(|greeting| auth.complete_login(greeting, &mut client.output));
        let idle = Some(Some(auth.settings.digest));
        let (remaining, statements, miss, close_reason) = Default::default();
        Box::new(Self {
            client,
            exit,
            auth,
            database,
            ttl,
            server_params,
            remaining,
            idle,
            statements,
            miss,
            reported_write: (has_other_ways && ttl.is_some()).then_some(None),
            has_terminated: false,
            close_reason,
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
        let outcome = outcome.await;
        let is_unsettled = self.idle.is_none();
        self.invalidate_if_busy();
        let via = self.exit.stream.via();
        permit.record().via = via.map(|via| via.to_vec().into());
        permit.record().close_reason.get_or_insert(
            outcome
                .as_ref()
                .err()
                .map_or(CloseReason::new(CloseCode::Finished, Party::Client), |failure| {
                    failure.close_reason().clone()
                }),
        );
        let Self { client, exit, remaining: [_, left], .. } = self;
        let farewell = async {
            // Half of a message must not look like the end of the stream.
            if *left == 0 {
                outcome.err().inspect(|failure| failure.put(false, &mut client.output));
                client.close().await;
            }
        };
        Box::pin(futures_util::future::join(farewell, exit.close())).await;
        // It may have committed since.
        is_unsettled.then(|| self.database.on_write(TableSet::ALL, false));
    }

    /// Ready when the client has left.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), SessionError>> {
        for _ in 0..MAX_READS {
            let is_starved = self.relay_up().map_err(Error::from)?;
            let awaits_replies = self.has_terminated && self.idle.is_none();
            if (self.client.is_eof || self.has_terminated) && is_starved && !awaits_replies {
                return Poll::Ready(Ok(()));
            }
            let flushed = self.client.flush(cx);
            let has_replied = self
                .exit
                .flush_and_fill(cx, self.client.has_room())
                .map_err(|close_reason| self.on_exit_lost(close_reason))?;
            self.relay_down().map_err(|why| SessionError::malformed(why, Party::Peer))?;
            if let Some(failure) = self.close_reason.as_ref().and_then(|it| self.unavailable(it)) {
                return Poll::Ready(Err(failure));
            } else if self.exit.is_eof && awaits_replies && self.close_reason.is_none() {
                return Poll::Ready(Ok(()));
            } else if self.exit.is_eof {
                return Poll::Ready(Err(
                    self.on_exit_lost(CloseReason::new(CloseCode::Reset, Party::Peer))
                ));
            }
            let may_go_on = if is_starved {
                self.exit.has_room() && self.client.fill(cx)?
            } else {
                self.client.has_room()
            };
            if !may_go_on && !has_replied {
                return flushed.map_or_else(
                    |close_reason| Poll::Ready(Err(close_reason.into())),
                    |()| Poll::Pending,
                );
            }
        }
        poll_yield(cx)
    }

    /// Returns whether it needs more input, and not room for what it answers itself.
    fn relay_up(&mut self) -> Result<bool, Malformed> {
        loop {
            let count = self.client.input.len().min(self.remaining[0]);
            self.exit.output.extend_from_slice(&self.client.input[..count]);
            self.client.input.advance(count);
            self.remaining[0] -= count;
            let Some(Message { tag, length, .. }) = Message::from_client(&self.client.input)?
            else {
                return Ok(true);
            };
            if tag == b'X' {
                self.has_terminated = true;
            } else if self.idle.is_some() && !self.client.has_room() {
                return Ok(false);
            } else if self.serve_cached().is_some() {
                continue;
            } else {
                (self.idle, self.client.awaits_reply) = (None, true);
                if let Some(told) = &mut self.reported_write
                    && let Some(latest) = self.database.last_write()
                    && told.replace(latest) != Some(latest)
                {
                    PoolMessage::LastWrite(latest.elapsed()).put(&mut self.exit.output);
                }
            }
            self.remaining[0] = length;
        }
    }

    /// Answers the next request from memory, if it can.
    fn serve_cached(&mut self) -> Option<()> {
        let ttl = self.ttl?;
        let context = self.idle??;
        let _ = self.server_params.as_ref()?;
        let batch = QueryBatch::peek(&self.client.input)?;
        let key = cache_key(
            &self.auth.user.login.key,
            &context,
            &batch,
            self.statements.get(batch.name).copied(),
        )?;
        let Some(CachedResult { response, shape, .. }) = self.database.get(&key, ttl) else {
            self.miss = Some(
                RemoteMiss {
                    key,
                    epoch: self.database.catalog().1,
                    sent_at: Instant::now(),
                    response: Vec::new(),
                    is_complete: false,
                }
                .into(),
            );
            return None;
        };
        if let QueryBatch { name, statement: Some(statement), .. } = batch {
            PoolMessage::Parsed { shape, name, statement }.put(&mut self.exit.output);
            self.statements.insert(name.into(), statement_identity(statement, shape));
        } else if batch.query.is_some() && self.statements.remove(batch.name).is_some() {
            PoolMessage::Statement { name: batch.name, identity: None }.put(&mut self.exit.output);
        }
        self.client.output.extend_from_slice(&response);
        Some(batch.length).map(|length| self.client.input.advance(length))
    }

    fn relay_down(&mut self) -> Result<(), Malformed> {
        loop {
            let piece = &self.exit.input[..self.exit.input.len().min(self.remaining[1])];
            self.client.output.extend_from_slice(piece);
            self.miss.take_if(|miss| miss.response.len() + self.remaining[1] > MAX_RESULT);
            self.miss.iter_mut().for_each(|miss| miss.response.extend_from_slice(piece));
            self.remaining[1] -= piece.len();
            self.exit.input.advance(piece.len());
            let Some(Message { tag, length, .. }) = Message::peek(&self.exit.input)? else {
                return Ok(());
            };
            if self
                .close_reason
                .as_ref()
                .is_some_and(|close_reason| self.unavailable(close_reason).is_some())
            {
                return Ok(());
            } else if tag != PoolMessage::TAG {
                self.miss.take_if(|miss| std::mem::replace(&mut miss.is_complete, tag == b'Z'));
                self.client.awaits_reply &= !matches!(tag, b'Z' | b'G');
                self.remaining[1] = length;
            } else if let Some(body) =
                Message::peek_complete(&self.exit.input)?.map(|note| note.body.len())
            {
                let note = self.exit.input.split_to(length);
                PoolMessage::decode(&note[length - body..])?
                    .into_iter()
                    .for_each(|note| self.on_pool_message(note));
            } else {
                return Ok(());
            }
        }
    }

    fn on_pool_message(&mut self, note: PoolMessage<'_>) {
        match note {
            PoolMessage::ServerParams(messages) => {
                let Self { auth, client, .. } = self;
                auth.user.login.cache_params(&auth.settings, &messages.into());
                match self.server_params.replace(Arc::default()) {
                    None => auth.complete_login(messages, &mut client.output),
                    Some(told) if *told != *messages => client.output.extend_from_slice(messages),
                    Some(_) => {}
                }
            }
            PoolMessage::Wrote(tables) => self.database.on_write(tables, false),
            PoolMessage::Statement { name, identity: Some(identity) } => {
                _ = self.statements.insert(name.into(), identity)
            }
            PoolMessage::Statement { name, identity: None } => _ = self.statements.remove(name),
            PoolMessage::DeallocateAll => self.statements.retain(|name, _| name.is_empty()),
            PoolMessage::Cacheable { key, reads, age, shape } => {
                if let Some(miss) =
                    self.miss.take().filter(|miss| miss.is_complete && miss.key == key)
                    && let (Some(created), Some(ttl)) = (miss.sent_at.checked_sub(age), self.ttl)
                {
                    self.database.insert(
                        key,
                        CachedResult {
                            response: miss.response.into_boxed_slice().into(),
                            reads,
                            shape,
                            epoch: miss.epoch,
                            created,
                            ttl,
                        },
                    );
                }
            }
            PoolMessage::Idle { consumed, context }
                if consumed == self.exit.sent + self.exit.output.len() as u64 =>
            {
                (self.idle, self.miss) = (Some(context), None)
            }
            PoolMessage::Closed(words) => {
                let close_reason = SessionError::parse_close_reason(words);
                // The next client is to wait for the exit's answer, so that it can try another host.
                if SessionError::unavailable(&close_reason).is_some() {
                    self.auth.user.login.server_params.lock().clear();
                }
                self.close_reason = Some(close_reason);
            }
            PoolMessage::Idle { .. }
            | PoolMessage::Parsed { .. }
            | PoolMessage::LastWrite(_)
            | PoolMessage::Changed => {}
        }
    }

    fn on_exit_lost(&mut self, close_reason: CloseReason) -> SessionError {
        match self.close_reason.take() {
            Some(told) => SessionError::silent(told),
            None => self.unavailable(&close_reason).unwrap_or_else(|| close_reason.into()),
        }
    }

    /// The failure that sends the client to its next host, if it has not been greeted yet.
    fn unavailable(&self, close_reason: &CloseReason) -> Option<SessionError> {
        SessionError::unavailable(close_reason).filter(|_| self.server_params.is_none())
    }

    /// What has not been answered may have written anything.
    fn invalidate_if_busy(&mut self) {
        if self.idle.replace(None).is_none() {
            self.database.on_write(TableSet::ALL, false);
        }
    }
}

impl Drop for RemoteSession {
    fn drop(&mut self) {
        self.invalidate_if_busy();
    }
}
