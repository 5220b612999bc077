//! The entry's side of a session whose pool is on another node. Messages pass unchanged. The entry
//! only checks their framing, completes the login from cached server parameters, and caches the
//! results that the exit allows.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Buf;
use farspan_flow::{Permit, poll_yield};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};

use crate::connection::PgConnection;
use crate::database::Database;
use crate::error::SessionError;
use crate::handshake::AuthenticatedClient;
use crate::proto::wire::{Digest, ErrorResponse, Message, PoolMessage, QueryBatch, TableSet, tag};
use crate::proto::{
    CachedResult, MAX_RESULT, PoolMessageLevel, WriteEpoch, cache_key, statement_identity,
};
use crate::service::PostgresService;
use crate::session::MAX_READS;

pub struct RemoteSession {
    client: PgConnection,
    exit: PgConnection,
    auth: AuthenticatedClient,
    database: Arc<Database>,
    /// The TTL is `None` if the cache is off.
    ttl: Option<Duration>,
    /// The server parameters that the client has been sent, once its login is complete.
    server_params: Option<Arc<[u8]>>,
    /// How many bytes of the current message have yet to pass, from the client and to it.
    remaining_up: usize,
    remaining_down: usize,
    activity: Activity,
    /// The identity of each statement that the client has prepared.
    statements: HashMap<Box<[u8]>, Digest>,
    miss: Option<Box<RemoteMiss>>,
    /// Writes may go through other exits too, so this exit's cache must hear of them.
    reports_writes: bool,
    reported_write: Option<Instant>,
    has_terminated: bool,
    /// Why the exit is ending the session.
    exit_reason: Option<CloseReason>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    /// A request awaits its reply, or a transaction is open.
    Busy,
    /// `settings` is the digest of the session's settings, or `None` if the cache must not be used.
    Idle { settings: Option<Digest> },
}

/// A request that has been forwarded, whose response the exit may allow to be cached.
struct RemoteMiss {
    key: Digest,
    epoch: WriteEpoch,
    sent_at: Instant,
    response: Vec<u8>,
    is_complete: bool,
}

impl RemoteSession {
    pub fn new(
        service: &PostgresService,
        mut client: PgConnection,
        exit: PgConnection,
        auth: AuthenticatedClient,
    ) -> Box<Self> {
        let ttl = service.config.pool.ttl;
        let server_params = auth.user.login.server_params.lock().get(&auth.settings);
        if let Some(server_params) = &server_params {
            auth.complete_login(server_params, &mut client.output);
        }
        Box::new(Self {
            activity: Activity::Idle { settings: Some(auth.settings.digest) },
            client,
            exit,
            auth,
            database: service.database.clone(),
            ttl,
            server_params,
            remaining_up: 0,
            remaining_down: 0,
            statements: HashMap::new(),
            miss: None,
            reports_writes: service.config.target.to.len() > 1 && ttl.is_some(),
            reported_write: None,
            has_terminated: false,
            exit_reason: None,
        })
    }

    /// Serves the client, and completes its record.
    pub async fn run(&mut self, permit: &Permit) {
        let outcome = poll_fn(|cx| {
            let outcome = self.poll(cx);
            let mut record = permit.record();
            record.bytes_up = self.client.received;
            record.bytes_down = self.client.sent;
            record.connect =
                record.connect.or_else(|| self.exit.stream.is_connected().then(|| permit.age()));
            outcome
        });
        let outcome = outcome.await;
        let was_busy = self.activity == Activity::Busy;
        self.invalidate_if_busy();
        let via = self.exit.stream.via();
        permit.record().via = via.map(|via| via.to_vec().into());
        permit.record().close_reason.get_or_insert(SessionError::reason_of(&outcome));
        let Self { client, exit, remaining_down, .. } = self;
        let close_client = async {
            // Half of a message must not look like the end of the stream.
            if *remaining_down == 0 {
                if let Err(failure) = outcome {
                    failure.put(PoolMessageLevel::None, &mut client.output);
                }
                client.close().await;
            }
        };
        Box::pin(futures_util::future::join(close_client, exit.close())).await;
        // The unanswered request may have committed since the first invalidation.
        if was_busy {
            self.database.on_write(TableSet::ALL, false);
        }
    }

    /// Relays in both directions. This is ready when the client has left.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), SessionError>> {
        for _ in 0..MAX_READS {
            let needs_input = self.relay_up().map_err(ErrorResponse::from)?;
            let awaits_replies = self.has_terminated && self.activity == Activity::Busy;
            if (self.client.is_eof || self.has_terminated) && needs_input && !awaits_replies {
                return Poll::Ready(Ok(()));
            }
            let flushed = self.client.flush(cx);
            let has_replied = self
                .exit
                .flush_and_fill(cx, self.client.has_room())
                .map_err(|reason| self.on_exit_lost(reason))?;
            self.relay_down().map_err(|why| SessionError::malformed(why, Party::Peer))?;
            if let Some(failure) =
                self.exit_reason.as_ref().and_then(|reason| self.unavailable(reason))
            {
                return Poll::Ready(Err(failure));
            } else if self.exit.is_eof && awaits_replies && self.exit_reason.is_none() {
                return Poll::Ready(Ok(()));
            } else if self.exit.is_eof {
                return Poll::Ready(Err(self.on_exit_lost(CloseCode::Reset.by(Party::Peer))));
            }
            let has_progressed = if needs_input {
                self.exit.has_room() && self.client.fill(cx)?
            } else {
                self.client.has_room()
            };
            if !has_progressed && !has_replied {
                flushed?;
                return Poll::Pending;
            }
        }
        poll_yield(cx)
    }

    /// Relays the client's messages. Returns true if it needs more input, and false if it needs
    /// room for a cached response.
    fn relay_up(&mut self) -> Result<bool, Malformed> {
        loop {
            let count = self.client.input.len().min(self.remaining_up);
            self.exit.output.extend_from_slice(&self.client.input[..count]);
            self.client.input.advance(count);
            self.remaining_up -= count;
            let Some(Message { tag, length, .. }) = Message::from_client(&self.client.input)?
            else {
                return Ok(true);
            };
            if tag == tag::TERMINATE {
                self.has_terminated = true;
            } else if self.activity != Activity::Busy && !self.client.has_room() {
                return Ok(false);
            } else if self.serve_cached().is_some() {
                continue;
            } else {
                self.activity = Activity::Busy;
                self.client.awaits_reply = true;
                if self.reports_writes
                    && let Some(latest) = self.database.last_write()
                    && self.reported_write.replace(latest) != Some(latest)
                {
                    PoolMessage::LastWrite(latest.elapsed()).put(&mut self.exit.output);
                }
            }
            self.remaining_up = length;
        }
    }

    /// Answers the next request from the cache, if it can.
    fn serve_cached(&mut self) -> Option<()> {
        let ttl = self.ttl?;
        let Activity::Idle { settings: Some(settings) } = self.activity else { return None };
        self.server_params.as_ref()?;
        let batch = QueryBatch::peek(&self.client.input)?;
        let identity = self.statements.get(batch.name).copied();
        let key = cache_key(&self.auth.user.login.key, &settings, &batch, identity)?;
        let Some(CachedResult { response, shape, .. }) = self.database.get(&key, ttl) else {
            let (_, epoch) = self.database.catalog_and_epoch();
            let sent_at = Instant::now();
            let miss = RemoteMiss { key, epoch, sent_at, response: Vec::new(), is_complete: false };
            self.miss = Some(miss.into());
            return None;
        };
        if let QueryBatch { name, statement: Some(statement), .. } = batch {
            PoolMessage::Parsed { shape, name, statement }.put(&mut self.exit.output);
            self.statements.insert(name.into(), statement_identity(statement, shape));
        } else if batch.query.is_some() && self.statements.remove(batch.name).is_some() {
            PoolMessage::Statement { name: batch.name, identity: None }.put(&mut self.exit.output);
        }
        self.client.output.extend_from_slice(&response);
        self.client.input.advance(batch.length);
        Some(())
    }

    /// Relays the exit's replies, and takes the pool messages out from between them.
    fn relay_down(&mut self) -> Result<(), Malformed> {
        loop {
            let piece = &self.exit.input[..self.exit.input.len().min(self.remaining_down)];
            self.client.output.extend_from_slice(piece);
            self.miss.take_if(|miss| miss.response.len() + self.remaining_down > MAX_RESULT);
            if let Some(miss) = &mut self.miss {
                miss.response.extend_from_slice(piece);
            }
            self.remaining_down -= piece.len();
            self.exit.input.advance(piece.len());
            let Some(Message { tag, length, .. }) = Message::peek(&self.exit.input)? else {
                return Ok(());
            };
            if self.exit_reason.as_ref().and_then(|reason| self.unavailable(reason)).is_some() {
                return Ok(());
            } else if tag != tag::POOL_MESSAGE {
                self.miss.take_if(|miss| {
                    std::mem::replace(&mut miss.is_complete, tag == tag::READY_FOR_QUERY)
                });
                self.client.awaits_reply &=
                    !matches!(tag, tag::READY_FOR_QUERY | tag::COPY_IN_RESPONSE);
                self.remaining_down = length;
            } else if let Some(body) =
                Message::peek_complete(&self.exit.input)?.map(|message| message.body.len())
            {
                let message = self.exit.input.split_to(length);
                if let Some(message) = PoolMessage::decode(&message[length - body..])? {
                    self.on_pool_message(message);
                }
            } else {
                return Ok(());
            }
        }
    }

    fn on_pool_message(&mut self, message: PoolMessage<'_>) {
        match message {
            PoolMessage::ServerParams(messages) => {
                let Self { auth, client, .. } = self;
                auth.user.login.cache_params(&auth.settings, &messages.into());
                match self.server_params.replace(Arc::default()) {
                    None => auth.complete_login(messages, &mut client.output),
                    Some(sent) if *sent != *messages => client.output.extend_from_slice(messages),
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
                    let response = miss.response.into_boxed_slice().into();
                    let result =
                        CachedResult { response, reads, shape, epoch: miss.epoch, created, ttl };
                    self.database.insert(key, result);
                }
            }
            PoolMessage::Idle { consumed, settings }
                if consumed == self.exit.sent + self.exit.output.len() as u64 =>
            {
                self.activity = Activity::Idle { settings };
                self.miss = None;
            }
            PoolMessage::Closed(reason) => {
                // The next client must wait for the exit's answer, so that it can try another host.
                if SessionError::unavailable(&reason).is_some() {
                    self.auth.user.login.server_params.lock().clear();
                }
                self.exit_reason = Some(reason);
            }
            PoolMessage::Idle { .. }
            | PoolMessage::Parsed { .. }
            | PoolMessage::LastWrite(_)
            | PoolMessage::Changed => {}
        }
    }

    fn on_exit_lost(&mut self, reason: CloseReason) -> SessionError {
        match self.exit_reason.take() {
            Some(reported) => SessionError::silent(reported),
            None => self.unavailable(&reason).unwrap_or_else(|| reason.into()),
        }
    }

    /// The failure that sends the client to its next host, if its login is not complete.
    fn unavailable(&self, reason: &CloseReason) -> Option<SessionError> {
        SessionError::unavailable(reason).filter(|_| self.server_params.is_none())
    }

    /// A request that has not been answered may have written to any table.
    fn invalidate_if_busy(&mut self) {
        if self.activity == Activity::Busy {
            self.activity = Activity::Idle { settings: None };
            self.database.on_write(TableSet::ALL, false);
        }
    }
}

impl Drop for RemoteSession {
    fn drop(&mut self) {
        self.invalidate_if_busy();
    }
}
