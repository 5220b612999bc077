//! The protocol state of one client, across the backends that it leases. A *turn* is one use of a
//! backend, from the client's first message until it is idle again, and a *batch* is the messages
//! up to a Sync, or one Query.
//!
//! Each message that goes to a backend queues the reply that it expects. The pool can thus add
//! messages of its own and hide their replies, and can undo all that the server skips after an
//! error. Where the next step depends on a reply, the pool sends Flush and waits. It never adds a
//! Sync to a client's batch, and never waits for one.

mod aliases;
mod backend;
mod expect;
mod frontend;
mod lookahead;
mod prepare;
mod statements;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use expect::{DescribeOrigin, Expect};
use statements::{PreparedStatement, Statements};

use super::{Analysis, BackendState, Catalog, Effects, SequenceState};
use crate::proto::wire::FrontendMessage::*;
use crate::proto::wire::{
    Digest, ErrorResponse, FrontendMessage, Message, ObjectName, PoolMessage, QueryBatch, READY,
    TableSet, put, put_query, tag,
};

#[derive(Default)]
pub struct ProtocolState {
    /// The digest of the session's settings.
    pub settings_digest: Digest,
    /// The client keeps its backend between transactions. The session decides this.
    pub is_pinned: bool,
    pub sequences: SequenceState,
    /// The backend has sent the client a FATAL error, so it is about to close.
    pub saw_fatal_error: bool,
    /// The age in the latest [`PoolMessage::LastWrite`].
    pub written_ago: Option<Duration>,
    /// The process ID in the client's BackendKeyData.
    process_id: u32,
    /// The replies in this turn, for as long as they can be cached.
    capture: Option<Vec<u8>>,
    statements: Statements,
    pool_messages: PoolMessageLevel,
    /// The analysis of the next Query, so that it is made only once.
    next_analysis: Option<Analysis>,
    /// How many of the client's next bytes are dropped, and how many then pass unchanged.
    bytes_to_drop: usize,
    bytes_to_pass: usize,
    /// Takes the place of `settings_digest` while the settings are not known.
    private_salt: Digest,
    mode: Mode,
    turn: TurnState,
}

/// The state that starts afresh with each turn.
#[derive(Default)]
struct TurnState {
    expected: VecDeque<Expect>,
    effects: Effects,
    /// The tables that the cache must invalidate before the client learns of a commit.
    written: TableSet,
    /// The keys of the named statements that the server has parsed.
    parsed: Vec<Digest>,
    /// How many bytes of the backend's current message have yet to be passed on.
    backend_remaining: usize,
    /// The number of the current batch.
    batch: u64,
    is_batch_open: bool,
    is_in_transaction: bool,
    /// Nothing more is sent until all replies have come.
    is_paused: bool,
    /// The turn pauses after each Execute.
    is_serial: bool,
    /// The turn pauses after its first batch, and so ends there.
    is_single: bool,
    /// The names in the DEALLOCATEs that await their CommandComplete.
    deallocating: VecDeque<Vec<u8>>,
    /// The first batch that has closed a statement since no reply was outstanding.
    closing: Option<u64>,
    /// The statement that has just been prepared again for the next message.
    reprepared: Option<u64>,
}

/// Which pool messages go between the replies to the client, for its entry node.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolMessageLevel {
    #[default]
    None,
    Writes,
    /// All that the entry's cache needs.
    All,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Normal,
    /// After an error, messages are discarded up to the next Sync.
    Skipping,
    /// The server takes the data of a COPY.
    CopyIn,
}

pub struct TurnOutcome {
    pub effects: Effects,
    /// The keys of the named statements that the server has parsed.
    pub parsed: Vec<Digest>,
}

/// What the session must do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    Input,
    Backend,
    /// The client has sent Terminate.
    Terminate,
}

impl ProtocolState {
    pub fn new(settings_digest: Digest, process_id: u32, pool_messages: PoolMessageLevel) -> Self {
        let private_salt = std::array::from_fn(|_| fastrand::u8(..));
        Self { settings_digest, process_id, pool_messages, private_salt, ..Self::default() }
    }

    /// Answers the messages that need no backend, between turns.
    pub fn answer_idle(
        &mut self,
        input: &mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<NextStep, ErrorResponse> {
        while let Some((message, decoded)) = self.next_message(input, &mut Vec::new())? {
            match (self.mode, decoded) {
                (_, Terminate) => return Ok(NextStep::Terminate),
                _ if self.turn.is_in_transaction => return Ok(NextStep::Backend),
                (_, Sync) => {
                    self.mode = Mode::Normal;
                    out.extend_from_slice(READY);
                }
                (Mode::Skipping, _) | (_, Flush | CopyData | CopyEnd) => {}
                (_, Close(object)) => {
                    if let ObjectName::Statement(name) = object {
                        self.statements.remove(name);
                        self.report_statement(name, out);
                    }
                    put(out, tag::CLOSE_COMPLETE, &[]);
                }
                _ => return Ok(NextStep::Backend),
            }
            self.bytes_to_drop = message.length;
        }
        Ok(NextStep::Input)
    }

    /// Fails the message that waits for a backend.
    pub fn reject(&mut self, error: &ErrorResponse, input: &[u8], out: &mut Vec<u8>) {
        error.put(out);
        self.next_analysis = None;
        match Message::peek(input) {
            Ok(Some(Message { tag: tag::QUERY | tag::FUNCTION_CALL, length, .. })) => {
                self.bytes_to_drop = length;
                out.extend_from_slice(READY);
            }
            _ => self.mode = Mode::Skipping,
        }
    }

    /// Analyzes the message that waits for a backend.
    pub fn analyze_next(&mut self, input: &[u8], catalog: &Catalog) -> Analysis {
        match FrontendMessage::peek(input) {
            Some(Query(text)) => {
                let analysis = self.analyze_query(text, catalog);
                self.next_analysis.insert(analysis).clone()
            }
            Some(Parse { statement, .. }) => catalog.analyze(statements::text(statement)),
            Some(Bind { name, .. } | Describe(ObjectName::Statement(name))) => self
                .statements
                .get(name)
                .map(|statement| statement.analysis(catalog).clone())
                .unwrap_or_default(),
            _ => Analysis::default(),
        }
    }

    /// What stands for the statement `name` in a cache key.
    pub fn statement_identity(&mut self, name: &[u8]) -> Option<Digest> {
        self.statements.get(name).map(|statement| statement.identity())
    }

    /// The digest of the result columns of the statement `name`, once a backend has described them.
    pub fn statement_shape(&mut self, name: &[u8]) -> Option<u64> {
        self.statements.get(name)?.shape
    }

    /// The key of the statement that `batch` parses, unless its name is taken.
    pub fn parse_key(&mut self, batch: &QueryBatch<'_>) -> Option<Digest> {
        batch
            .statement
            .filter(|_| self.statements.get(batch.name).is_none())
            .map(|statement| statements::key(&super::digest(&[statement]), &self.settings_digest))
    }

    /// Updates the prepared statements for a `batch` that has been answered without a backend.
    pub fn apply_batch(
        &mut self,
        batch: &QueryBatch<'_>,
        shape: Option<u64>,
        out: &mut Vec<u8>,
    ) -> Result<(), ErrorResponse> {
        self.next_analysis = None;
        match batch.statement {
            Some(statement) => {
                _ = self.statements.insert(batch.name, PreparedStatement::new(statement, shape))?
            }
            None if batch.query.is_some() && self.statements.remove(b"").is_some() => {}
            None => return Ok(()),
        }
        self.report_statement(batch.name, out);
        Ok(())
    }

    /// Whether all that was sent has been answered, and the backend has no transaction open.
    pub fn is_idle(&self) -> bool {
        let turn = &self.turn;
        turn.batch > 0
            && turn.expected.is_empty()
            && !turn.is_batch_open
            && !turn.is_in_transaction
            && self.bytes_to_pass == 0
            && self.is_between_replies()
    }

    /// Whether the client is neither skipping to a Sync nor in a transaction.
    pub fn is_ready(&self) -> bool {
        self.mode == Mode::Normal && !self.turn.is_in_transaction
    }

    /// Sends Terminate to the backend, unless part of another message has been sent.
    pub fn terminate(&self, out: &mut Vec<u8>) {
        if self.bytes_to_pass == 0 {
            put(out, tag::TERMINATE, &[]);
        }
    }

    /// Whether the client is waiting for the backend.
    pub fn awaits_reply(&self) -> bool {
        !self.turn.expected.is_empty() && self.mode != Mode::CopyIn
    }

    /// The catalog has changed during the turn, so the turn's writes may reach any table.
    pub fn on_new_catalog(&mut self) {
        let effects = &mut self.turn.effects;
        if effects.writes != TableSet::NONE {
            effects.writes = TableSet::ALL;
            effects.is_uncertain = true;
        }
    }

    pub fn is_between_replies(&self) -> bool {
        self.turn.backend_remaining == 0
    }

    /// What the turn may have done so far.
    pub fn effects(&self) -> &Effects {
        &self.turn.effects
    }

    /// Takes the tables whose change the latest replies may confirm. The cache must invalidate them
    /// before those replies reach the client.
    pub fn take_written(&mut self) -> TableSet {
        std::mem::take(&mut self.turn.written)
    }

    /// Starts a turn with the messages in `input`. If another client has used the backend, its
    /// sequence values are discarded first, unless the turn is one query that cannot use them.
    pub fn begin_turn(
        &mut self,
        input: &[u8],
        catalog: &Catalog,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        let mut must_discard = false;
        if backend.client_tag.is_none() || backend.client_tag != self.sequences.backend_tag {
            self.sequences.on_move();
            must_discard = backend.client_tag.replace(fastrand::u64(..)).is_some();
            if must_discard
                && !self.turn.is_in_transaction
                && QueryBatch::peek(input).is_some_and(|batch| batch.length == input.len())
                && self.analyze_next(input, catalog).reads.is_some()
            {
                self.turn.is_single = true;
                return;
            }
            self.sequences.backend_tag = backend.client_tag;
        }
        let discard = must_discard.then_some("DISCARD SEQUENCES");
        for sql in discard.into_iter().chain(self.turn.is_in_transaction.then_some("BEGIN")) {
            put_query(out, sql.as_bytes());
            backend.on_query();
            self.turn.expected.push_back(Expect::InternalQuery);
        }
    }

    /// Ends a turn that [is idle](Self::is_idle).
    pub fn end_turn(&mut self) -> TurnOutcome {
        let TurnState { effects, parsed, .. } = std::mem::take(&mut self.turn);
        self.sequences.on_transaction_end(&effects);
        TurnOutcome { effects, parsed }
    }

    /// Makes the turn end with its first batch, and captures the replies for the cache.
    pub fn capture(&mut self) {
        self.capture = Some(Vec::new());
        self.turn.is_single = true;
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn take_capture(&mut self) -> Option<Vec<u8>> {
        self.capture.take()
    }

    /// The bytes that the client's prepared statements take.
    pub fn memory(&self) -> usize {
        self.statements.bytes()
    }

    /// Passes on or drops the rest of the current message, and returns the next, which stays in
    /// `input`. Pool messages from the entry are handled on the way.
    fn next_message<'a>(
        &mut self,
        input: &'a mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<Option<(Message<'a>, FrontendMessage<'a>)>, ErrorResponse> {
        loop {
            let dropped = input.len().min(self.bytes_to_drop);
            let passed = (input.len() - dropped).min(self.bytes_to_pass);
            out.extend_from_slice(&input[dropped..][..passed]);
            input.advance(dropped + passed);
            self.bytes_to_drop -= dropped;
            self.bytes_to_pass -= passed;
            if self.pool_messages == PoolMessageLevel::None
                || input.first() != Some(&tag::POOL_MESSAGE)
            {
                break;
            }
            let Some(message) = Message::peek_complete(input)? else { return Ok(None) };
            match PoolMessage::decode(message.body)? {
                Some(PoolMessage::Parsed { shape, name, statement }) => {
                    _ = self.statements.insert(name, PreparedStatement::new(statement, shape))?
                }
                Some(PoolMessage::Statement { name, identity: None }) => {
                    _ = self.statements.remove(name)
                }
                Some(PoolMessage::LastWrite(ago)) => self.written_ago = Some(ago),
                _ => {}
            }
            self.bytes_to_drop = message.length;
        }
        let Some(message) = Message::from_client(input)? else { return Ok(None) };
        Ok(message.decode_frontend()?.map(|decoded| (message, decoded)))
    }

    fn analyze_query(&mut self, query: &[u8], catalog: &Catalog) -> Analysis {
        self.next_analysis
            .take()
            .filter(|analysis| analysis.catalog_version == catalog.version)
            .unwrap_or_else(|| catalog.analyze(query))
    }

    fn report_statement(&mut self, name: &[u8], out: &mut Vec<u8>) {
        if self.pool_messages == PoolMessageLevel::All {
            PoolMessage::Statement { name, identity: self.statement_identity(name) }.put(out);
        }
    }
}
