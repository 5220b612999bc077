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
use farspan_wire::postgres::{
    Batch, Command, Digest, Error, Footprint, Message, Note, Object, READY, put,
};
use statements::{Prepared, Statements};

use super::{Catalog, Effects, Mirror, Sequences, Verdict};

pub struct Conversation {
    /// The digest of its settings.
    pub context: Digest,
    /// It keeps its backend between transactions.
    pub is_pinned: bool,
    pub sequences: Sequences,
    /// The backend has told the client that it is about to hang up.
    pub has_had_fatal: bool,
    /// From the latest [`Note::Written`].
    pub written_ago: Option<Duration>,
    /// The one in the client's BackendKeyData.
    process_id: u32,
    /// The replies to this turn, while they are fit to keep.
    capture: Option<Vec<u8>>,
    statements: Statements,
    notes: Notes,
    /// The verdict on the Query that is next, with the serial of its catalog.
    previewed: Option<(u64, Verdict)>,
    /// How much of the client's next bytes is to be dropped, and how much then passed as it is.
    upward: (usize, usize),
    /// Stands for settings that no other client shares.
    own_salt: Digest,
    mode: Mode,
    turn: Turn,
}

/// All that starts anew each time that it borrows a backend.
#[derive(Default)]
struct Turn {
    expected: VecDeque<Expect>,
    effects: Effects,
    /// To be made known before the client learns of a commit.
    written: Footprint,
    /// Those that have been parsed, by their keys.
    parsed: Vec<Digest>,
    /// What is left of a backend's message that has begun.
    downward: usize,
    /// Counts Syncs and Queries.
    batch: u64,
    is_batch_open: bool,
    is_in_transaction: bool,
    /// Nothing more is sent until all replies have come.
    is_held: bool,
    /// So it is after each Execute.
    is_serial: bool,
    /// So it is after the first batch.
    is_single: bool,
    deallocating: VecDeque<Vec<u8>>,
    /// The first batch that has closed a statement, since all replies have last been in.
    closing: Option<u64>,
    /// The statement that has been prepared anew for the next message.
    renewed: Option<u64>,
}

/// What goes between the messages to the client, for an entry node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notes {
    None,
    Writes,
    /// All that its cache needs.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Open,
    /// After an error, up to the next Sync.
    Skipping,
    /// The server takes the data of a COPY.
    Copying,
}

/// What a conversation needs next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    Input,
    Backend,
    /// The client has said goodbye.
    Leave,
}

enum Expect {
    /// A client's, and the unnamed statement that it replaces.
    Parse {
        name: Box<[u8]>,
        id: u64,
        key: Option<Digest>,
        replaced: Option<Box<Prepared>>,
    },
    /// A client's, with the name if that is a statement's, and what it has closed.
    Close(Option<Box<[u8]>>, Option<Box<Prepared>>),
    /// The pool's own Parse or Close, and the stale statement that it closes.
    Own(Option<Vec<u8>>),
    /// The pool's own Parse under a client's name. Its failure is not shown.
    Alias,
    OwnSync,
    /// The pool's own DISCARD SEQUENCES, or a BEGIN that has been answered already.
    OwnQuery,
    /// The description of a statement, which the client sees if it has asked.
    Shape {
        name: Box<[u8]>,
        id: u64,
        purpose: Describing,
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
enum Describing {
    Asked,
    /// It has just been parsed, with that name on the backend and under those settings.
    Parsed {
        slot: u64,
        salt: Digest,
    },
}

impl Conversation {
    pub fn new(context: Digest, process_id: u32, notes: Notes) -> Self {
        let (capture, has_had_fatal, statements, upward, turn) = Default::default();
        let own_salt = std::array::from_fn(|_| fastrand::u8(..));
        Self {
            context,
            is_pinned: false,
            sequences: Sequences::default(),
            process_id,
            written_ago: None,
            previewed: None,
            own_salt,
            capture,
            has_had_fatal,
            statements,
            notes,
            upward,
            mode: Mode::Open,
            turn,
        }
    }

    /// Answers what needs no backend, while it has none.
    pub fn idle(&mut self, input: &mut BytesMut, out: &mut Vec<u8>) -> Result<Demand, Error> {
        while let Some((message, command)) = self.next(input, &mut Vec::new())? {
            match (self.mode, command) {
                (_, Command::Terminate) => return Ok(Demand::Leave),
                _ if self.turn.is_in_transaction => return Ok(Demand::Backend),
                (_, Command::Sync) => {
                    self.mode = Mode::Open;
                    out.extend_from_slice(READY);
                }
                (Mode::Skipping, _)
                | (_, Command::Flush | Command::CopyData | Command::CopyEnd) => {}
                (_, Command::Close(object)) => {
                    if let Object::Statement(name) = object {
                        self.statements.remove(name);
                        self.announce(name, out);
                    }
                    put(out, b'3', &[]);
                }
                _ => return Ok(Demand::Backend),
            }
            self.upward = (message.length, 0);
        }
        Ok(Demand::Input)
    }

    /// Fails the message that has demanded a backend.
    pub fn refuse(&mut self, error: &Error, input: &[u8], out: &mut Vec<u8>) {
        error.put(out);
        self.previewed = None;
        match Message::peek(input) {
            Ok(Some(Message { tag: b'Q' | b'F', length, .. })) => {
                self.upward = (length, 0);
                out.extend_from_slice(READY);
            }
            _ => self.mode = Mode::Skipping,
        }
    }

    /// The verdict on the message that has demanded a backend.
    pub fn preview(&mut self, input: &[u8], catalog: &Catalog) -> Verdict {
        match Message::peek(input).ok().flatten().and_then(|message| message.command().ok()?) {
            Some(Command::Query(text)) => {
                let verdict = self.judge_next(text, catalog);
                self.previewed.insert((catalog.serial, verdict)).1.clone()
            }
            Some(Command::Parse { statement, .. }) => catalog.judge(statements::text(statement)),
            Some(Command::Bind { name, .. } | Command::Describe(Object::Statement(name))) => {
                self.statements.get(name).map(|it| it.verdict(catalog).clone()).unwrap_or_default()
            }
            _ => Verdict::default(),
        }
    }

    /// That of the statement `name`, and the shape of its result.
    pub fn identity(&mut self, name: &[u8]) -> (Option<Digest>, Option<u64>) {
        self.statements.get(name).map_or((None, None), |it| (Some(it.identity()), it.shape))
    }

    /// What tells the statement that `batch` parses from all others.
    pub fn parse_key(&mut self, batch: &Batch<'_>) -> Option<Digest> {
        batch
            .statement
            .filter(|_| self.statements.get(batch.name).is_none())
            .map(|statement| statements::key(&super::digest(&[statement]), &self.context))
    }

    /// Does to its statements what `batch` would have, which has been answered without a backend.
    pub fn assume(
        &mut self,
        batch: &Batch<'_>,
        shape: Option<u64>,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.previewed = None;
        match batch.statement {
            Some(statement) => {
                _ = self.statements.insert(batch.name, Prepared::new(statement, shape))?
            }
            None if batch.query.is_some() && self.statements.remove(b"").is_some() => {}
            None => return Ok(()),
        }
        self.announce(batch.name, out);
        Ok(())
    }

    /// Whether all that was sent has been answered, and the backend has no transaction open.
    pub fn is_at_rest(&self) -> bool {
        let turn = &self.turn;
        turn.batch > 0
            && turn.expected.is_empty()
            && !turn.is_batch_open
            && !turn.is_in_transaction
            && self.upward.1 == 0
            && self.is_between_replies()
    }

    /// Whether it is neither skipping to a Sync nor in a transaction.
    pub fn is_open(&self) -> bool {
        self.mode == Mode::Open && !self.turn.is_in_transaction
    }

    /// Says goodbye to the backend, unless half of a message is on its way there.
    pub fn leave(&self, out: &mut Vec<u8>) {
        (self.upward.1 == 0).then(|| put(out, b'X', &[]));
    }

    /// Whether it is the backend that the client waits for.
    pub fn is_owed(&self) -> bool {
        !self.turn.expected.is_empty() && self.mode != Mode::Copying
    }

    /// The catalog has changed since the turn's statements were judged, so its writes may reach anything.
    pub fn on_new_catalog(&mut self) {
        let effects = &mut self.turn.effects;
        if effects.writes != Footprint::NONE {
            (effects.writes, effects.is_doubtful) = (Footprint::ALL, true);
        }
    }

    pub fn is_between_replies(&self) -> bool {
        self.turn.downward == 0
    }

    /// What the turn may have done so far.
    pub fn effects(&self) -> &Effects {
        &self.turn.effects
    }

    /// The tables whose change the latest replies may confirm. They must not reach the client before
    /// the cache knows.
    pub fn take_written(&mut self) -> Footprint {
        std::mem::take(&mut self.turn.written)
    }

    /// Starts a turn with the messages in `input`. A backend that another client has had first
    /// forgets what its sequences have given, unless the turn is proven not to use them.
    pub fn begin_turn(
        &mut self,
        input: &[u8],
        catalog: &Catalog,
        mirror: &mut Mirror,
        out: &mut Vec<u8>,
    ) {
        let mut must_discard = false;
        if mirror.mark.is_none() || mirror.mark != self.sequences.mark {
            self.sequences.on_move();
            must_discard = mirror.mark.replace(fastrand::u64(..)).is_some();
            if must_discard
                && !self.turn.is_in_transaction
                && Batch::find(input).is_some_and(|batch| batch.length == input.len())
                && self.preview(input, catalog).reads.is_some()
            {
                self.turn.is_single = true;
                return;
            }
            self.sequences.mark = mirror.mark;
        }
        let discard = must_discard.then_some("DISCARD SEQUENCES");
        for sql in discard.into_iter().chain(self.turn.is_in_transaction.then_some("BEGIN")) {
            put(out, b'Q', &[sql.as_bytes(), &[0]]);
            mirror.on_query();
            self.turn.expected.push_back(Expect::OwnQuery);
        }
    }

    /// Ends a turn that is at rest. Returns what it may have done, and the keys of what it has parsed.
    pub fn end_turn(&mut self) -> (Effects, Vec<Digest>) {
        let Turn { effects, parsed, .. } = std::mem::take(&mut self.turn);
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
    pub fn held(&self) -> usize {
        self.statements.bytes()
    }

    /// Finishes the message that has begun, and returns the next, which stays in `input`.
    fn next<'a>(
        &mut self,
        input: &'a mut BytesMut,
        out: &mut Vec<u8>,
    ) -> Result<Option<(Message<'a>, Command<'a>)>, Error> {
        loop {
            let dropped = input.len().min(self.upward.0);
            let passed = (input.len() - dropped).min(self.upward.1);
            out.extend_from_slice(&input[dropped..][..passed]);
            input.advance(dropped + passed);
            self.upward = (self.upward.0 - dropped, self.upward.1 - passed);
            if self.notes == Notes::None || input.first() != Some(&Note::TAG) {
                break;
            }
            let Some(message) = Message::whole(input)? else { return Ok(None) };
            match Note::decode(message.body)? {
                Some(Note::Assume { shape, name, statement }) => {
                    _ = self.statements.insert(name, Prepared::new(statement, shape))?
                }
                Some(Note::Statement { name, identity: None }) => _ = self.statements.remove(name),
                Some(Note::Written(ago)) => self.written_ago = Some(ago),
                _ => {}
            }
            self.upward = (message.length, 0);
        }
        let Some(message) = Message::from_client(input)? else { return Ok(None) };
        Ok(message.command()?.map(|command| (message, command)))
    }

    fn judge_next(&mut self, query: &[u8], catalog: &Catalog) -> Verdict {
        self.previewed
            .take()
            .filter(|(serial, _)| *serial == catalog.serial)
            .map_or_else(|| catalog.judge(query), |(_, verdict)| verdict)
    }

    fn announce(&mut self, name: &[u8], out: &mut Vec<u8>) {
        if self.notes == Notes::All {
            Note::Statement { name, identity: self.identity(name).0 }.put(out);
        }
    }
}
