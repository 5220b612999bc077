//! One client's messages and the replies to them, across the backends that it borrows. Each message
//! that goes to a backend queues what it expects, so that the pool's own are hidden from the client and
//! an error takes back all that the server skips. Where the next step depends on a reply that has
//! yet to come, it flushes and waits. It never adds a Sync to a client's batch, and never waits for one.

mod aliases;
mod backward;
mod forward;
mod opening;
mod statements;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use statements::{PreparedStatement, Statements};

use super::{Analysis, BackendState, Catalog, Effects, SequenceState};
use crate::proto::wire::{
    Digest, Error, FrontendMessage, Message, ObjectName, PoolMessage, QueryBatch, READY, TableSet,
    put,
};

pub struct ProtocolState {
    /// The digest of its settings.
    pub settings_digest: Digest,
    /// It keeps its backend between transactions.
    pub is_pinned: bool,
    pub sequences: SequenceState,
    /// The backend has told the client that it is about to hang up.
    pub has_had_fatal: bool,
    /// From the latest [`PoolMessage::Written`].
    pub written_ago: Option<Duration>,
    /// The one in the client's BackendKeyData.
    process_id: u32,
    /// The replies to this turn, while they are fit to keep.
    capture: Option<Vec<u8>>,
    statements: Statements,
    pool_messages: PoolMessageLevel,
    /// The verdict on the Query that is next, with the serial of its catalog.
    next_analysis: Option<(u64, Analysis)>,
    /// How much of the client's next bytes is to be dropped, and how much then passed as it is.
    client_remaining: (usize, usize),
    /// Stands for settings that no other client shares.
    private_salt: Digest,
    mode: ProtocolMode,
    turn: TurnState,
}

/// All that starts anew each time that it borrows a backend.
#[derive(Default)]
struct TurnState {
    expected: VecDeque<Expect>,
    effects: Effects,
    /// To be made known before the client learns of a commit.
    written: TableSet,
    /// Those that have been parsed, by their keys.
    parsed: Vec<Digest>,
    /// What is left of a backend's message that has begun.
    backend_remaining: usize,
    /// Counts Syncs and Queries.
    batch: u64,
    is_batch_open: bool,
    is_in_transaction: bool,
    /// Nothing more is sent until all replies have come.
    is_paused: bool,
    /// So it is after each Execute.
    is_serial: bool,
    /// So it is after the first batch.
    is_single: bool,
    deallocating: VecDeque<Vec<u8>>,
    /// The first batch that has closed a statement, since all replies have last been in.
    closing: Option<u64>,
    /// The statement that has been prepared anew for the next message.
    reprepared: Option<u64>,
}

/// What goes between the messages to the client, for an entry node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolMessageLevel {
    None,
    Writes,
    /// All that its cache needs.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProtocolMode {
    Normal,
    /// After an error, up to the next Sync.
    Skipping,
    /// The server takes the data of a COPY.
    CopyIn,
}

/// What a conversation needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextStep {
    Input,
    Backend,
    /// The client has said goodbye.
    Terminate,
}

enum Expect {
    /// A client's, and the unnamed statement that it replaces.
    Parse {
        name: Box<[u8]>,
        id: u64,
        key: Option<Digest>,
        replaced: Option<Box<PreparedStatement>>,
    },
    /// A client's, with the name if that is a statement's, and what it has closed.
    Close(Option<Box<[u8]>>, Option<Box<PreparedStatement>>),
    /// The pool's own Parse or Close, and the stale statement that it closes.
    Internal(Option<Vec<u8>>),
    /// The pool's own Parse under a client's name. Its failure is not shown.
    Alias,
    InternalSync,
    /// The pool's own DISCARD SEQUENCES, or a BEGIN that has been answered already.
    InternalQuery,
    /// The description of a statement, which the client sees if it has asked.
    Describe {
        name: Box<[u8]>,
        id: u64,
        purpose: DescribeOrigin,
    },
    /// That of a Bind, an Execute or any other Describe.
    Reply,
    /// An error that has been provoked, and is to be replaced by this one.
    Failure(Box<Error>),
    Sync,
    /// With whether it has ended an unnamed statement.
    Query(bool),
}

#[derive(Clone, Copy)]
enum DescribeOrigin {
    Client,
    /// It has just been parsed, with that name on the backend and under those settings.
    Parsed {
        slot: u64,
        salt: Digest,
    },
}

impl ProtocolState {
    pub fn new(settings_digest: Digest, process_id: u32, pool_messages: PoolMessageLevel) -> Self {
        let (capture, has_had_fatal, statements, client_remaining, turn) = Default::default();
        let private_salt = std::array::from_fn(|_| fastrand::u8(..));
        Self {
            settings_digest,
            is_pinned: false,
            sequences: SequenceState::default(),
            process_id,
            written_ago: None,
            next_analysis: None,
            private_salt,
            capture,
            has_had_fatal,
            statements,
            pool_messages,
            client_remaining,
            mode: ProtocolMode::Normal,
            turn,
        }
    }

    /// Answers what needs no backend, while it has none.
    pub fn answer_idle(
        &mut self,
        input: &mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<NextStep, Error> {
        while let Some((message, command)) = self.next_message(input, &mut Vec::new())? {
            match (self.mode, command) {
                (_, FrontendMessage::Terminate) => return Ok(NextStep::Terminate),
                _ if self.turn.is_in_transaction => return Ok(NextStep::Backend),
                (_, FrontendMessage::Sync) => {
                    self.mode = ProtocolMode::Normal;
                    out.extend_from_slice(READY);
                }
                (ProtocolMode::Skipping, _)
                | (
                    _,
                    FrontendMessage::Flush | FrontendMessage::CopyData | FrontendMessage::CopyEnd,
                ) => {}
                (_, FrontendMessage::Close(object)) => {
                    if let ObjectName::Statement(name) = object {
                        self.statements.remove(name);
                        self.report_statement(name, out);
                    }
                    put(out, b'3', &[]);
                }
                _ => return Ok(NextStep::Backend),
            }
            self.client_remaining = (message.length, 0);
        }
        Ok(NextStep::Input)
    }

    /// Fails the message that has demanded a backend.
    pub fn reject(&mut self, error: &Error, input: &[u8], out: &mut Vec<u8>) {
        error.put(out);
        self.next_analysis = None;
        match Message::peek(input) {
            Ok(Some(Message { tag: b'Q' | b'F', length, .. })) => {
                self.client_remaining = (length, 0);
                out.extend_from_slice(READY);
            }
            _ => self.mode = ProtocolMode::Skipping,
        }
    }

    /// The verdict on the message that has demanded a backend.
    pub fn analyze_next(&mut self, input: &[u8], catalog: &Catalog) -> Analysis {
        match Message::peek(input).ok().flatten().and_then(|message| message.command().ok()?) {
            Some(FrontendMessage::Query(text)) => {
                let verdict = self.analyze_query(text, catalog);
                self.next_analysis.insert((catalog.version, verdict)).1.clone()
            }
            Some(FrontendMessage::Parse { statement, .. }) => {
                catalog.analyze(statements::text(statement))
            }
            Some(
                FrontendMessage::Bind { name, .. }
                | FrontendMessage::Describe(ObjectName::Statement(name)),
            ) => {
                self.statements.get(name).map(|it| it.analysis(catalog).clone()).unwrap_or_default()
            }
            _ => Analysis::default(),
        }
    }

    /// That of the statement `name`, and the shape of its result.
    pub fn identity(&mut self, name: &[u8]) -> (Option<Digest>, Option<u64>) {
        self.statements.get(name).map_or((None, None), |it| (Some(it.identity()), it.shape))
    }

    /// What tells the statement that `batch` parses from all others.
    pub fn parse_key(&mut self, batch: &QueryBatch<'_>) -> Option<Digest> {
        batch
            .statement
            .filter(|_| self.statements.get(batch.name).is_none())
            .map(|statement| statements::key(&super::digest(&[statement]), &self.settings_digest))
    }

    /// Does to its statements what `batch` would have, which has been answered without a backend.
    pub fn apply_batch(
        &mut self,
        batch: &QueryBatch<'_>,
        shape: Option<u64>,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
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
            && self.client_remaining.1 == 0
            && self.is_between_replies()
    }

    /// Whether it is neither skipping to a Sync nor in a transaction.
    pub fn is_ready(&self) -> bool {
        self.mode == ProtocolMode::Normal && !self.turn.is_in_transaction
    }

    /// Says goodbye to the backend, unless half of a message is on its way there.
    pub fn terminate(&self, out: &mut Vec<u8>) {
        (self.client_remaining.1 == 0).then(|| put(out, b'X', &[]));
    }

    /// Whether it is the backend that the client waits for.
    pub fn awaits_reply(&self) -> bool {
        !self.turn.expected.is_empty() && self.mode != ProtocolMode::CopyIn
    }

    /// The catalog has changed since the turn's statements were judged, so its writes may reach anything.
    pub fn on_new_catalog(&mut self) {
        let effects = &mut self.turn.effects;
        if effects.writes != TableSet::NONE {
            (effects.writes, effects.is_uncertain) = (TableSet::ALL, true);
        }
    }

    pub fn is_between_replies(&self) -> bool {
        self.turn.backend_remaining == 0
    }

    /// What the turn may have done so far.
    pub fn effects(&self) -> &Effects {
        &self.turn.effects
    }

    /// The tables whose change the latest replies may confirm. They must not reach the client before
    /// the cache knows.
    pub fn take_written(&mut self) -> TableSet {
        std::mem::take(&mut self.turn.written)
    }

    /// Starts a turn with the messages in `input`. A backend that another client has had first
    /// forgets what its sequences have given, unless the turn is proven not to use them.
    pub fn begin_turn(
        &mut self,
        input: &[u8],
        catalog: &Catalog,
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        let mut must_discard = false;
        if mirror.client_tag.is_none() || mirror.client_tag != self.sequences.backend_tag {
            self.sequences.on_move();
            must_discard = mirror.client_tag.replace(fastrand::u64(..)).is_some();
            if must_discard
                && !self.turn.is_in_transaction
                && QueryBatch::peek(input).is_some_and(|batch| batch.length == input.len())
                && self.analyze_next(input, catalog).reads.is_some()
            {
                self.turn.is_single = true;
                return;
            }
            self.sequences.backend_tag = mirror.client_tag;
        }
        let discard = must_discard.then_some("DISCARD SEQUENCES");
        for sql in discard.into_iter().chain(self.turn.is_in_transaction.then_some("BEGIN")) {
            put(out, b'Q', &[sql.as_bytes(), &[0]]);
            mirror.on_query();
            self.turn.expected.push_back(Expect::InternalQuery);
        }
    }

    /// Ends a turn that is at rest. Returns what it may have done, and the keys of what it has parsed.
    pub fn end_turn(&mut self) -> (Effects, Vec<Digest>) {
        let TurnState { effects, parsed, .. } = std::mem::take(&mut self.turn);
        self.sequences.on_transaction_end(&effects);
        (effects, parsed)
    }

    /// Has the next turn end with its first batch, and gathers the replies to that.
    pub fn capture(&mut self) {
        (self.capture, self.turn.is_single) = (Some(Vec::new()), true);
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn take_capture(&mut self) -> Option<Vec<u8>> {
        self.capture.take()
    }

    /// The bytes of its statements.
    pub fn memory(&self) -> usize {
        self.statements.bytes()
    }

    /// Finishes the message that has begun, and returns the next, which stays in `input`.
    fn next_message<'a>(
        &mut self,
        input: &'a mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<Option<(Message<'a>, FrontendMessage<'a>)>, Error> {
        loop {
            let dropped = input.len().min(self.client_remaining.0);
            let passed = (input.len() - dropped).min(self.client_remaining.1);
            out.extend_from_slice(&input[dropped..][..passed]);
            input.advance(dropped + passed);
            self.client_remaining =
                (self.client_remaining.0 - dropped, self.client_remaining.1 - passed);
            if self.pool_messages == PoolMessageLevel::None
                || input.first() != Some(&PoolMessage::TAG)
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
            self.client_remaining = (message.length, 0);
        }
        let Some(message) = Message::from_client(input)? else { return Ok(None) };
        Ok(message.command()?.map(|command| (message, command)))
    }

    fn analyze_query(&mut self, query: &[u8], catalog: &Catalog) -> Analysis {
        self.next_analysis
            .take()
            .filter(|(serial, _)| *serial == catalog.version)
            .map_or_else(|| catalog.analyze(query), |(_, verdict)| verdict)
    }

    fn report_statement(&mut self, name: &[u8], out: &mut Vec<u8>) {
        if self.pool_messages == PoolMessageLevel::All {
            PoolMessage::Statement { name, identity: self.identity(name).0 }.put(out);
        }
    }
}
