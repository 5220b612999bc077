//! From the client to its backend.

use bytes::BytesMut;
use farspan_wire::postgres::{
    Command, Digest, Error, Fields, MAX_NAME, Message, Object, put, put_start,
};

use super::{Conversation, Demand, Describing, Expect, Mode, Prepared};
use crate::postgres::{Catalog, Effects, Mirror, Residue, Verdict};

/// Messages that await their replies at once.
const MAX_EXPECTED: usize = 4096;
/// A client whose pipeline never runs dry is made to rest after this many batches, so that it takes turns.
const TURN: u64 = 256;
/// No statement has this name.
const NOBODY: &[u8] = b"farspan_none";

struct Forward<'a> {
    own: &'a mut Conversation,
    mirror: &'a mut Mirror,
    catalog: &'a Catalog,
    out: &'a mut Vec<u8>,
}

enum Resolved {
    /// It has this name on the backend.
    Named(Vec<u8>),
    /// The message must wait for replies.
    Later,
    Failed,
}

impl Conversation {
    /// Passes on all that it can. [`Demand::Backend`] means that it waits for replies.
    pub fn forward(
        &mut self,
        input: &mut BytesMut,
        mirror: &mut Mirror,
        catalog: &Catalog,
        out: &mut Vec<u8>,
    ) -> Result<Demand, Error> {
        while let Some((message, command)) = self.next(input, out)? {
            let is_held = self.turn.is_held && !self.turn.expected.is_empty();
            match (self.mode, command) {
                (Mode::Open, Command::Terminate) if !self.turn.expected.is_empty() => {
                    (!self.turn.is_held).then(|| self.hold(out));
                    return Ok(Demand::Backend);
                }
                (_, Command::Terminate) => return Ok(Demand::Leave),
                (Mode::Copying, Command::CopyData | Command::CopyEnd) => {
                    message.put(out);
                    self.begin(message);
                    if command == Command::CopyEnd {
                        self.mode = Mode::Open;
                        self.hold(out);
                    }
                }
                // The server ignores these in a COPY, unless it has failed, which may not be known here yet.
                (Mode::Copying, Command::Sync | Command::Flush) => {
                    self.upward = (message.length, 0)
                }
                (Mode::Copying, _) => {
                    return Err(Error::fatal(
                        "08P01",
                        "a message other than data came during COPY",
                    ));
                }
                _ if is_held => return Ok(Demand::Backend),
                (Mode::Skipping, _) | (_, Command::CopyData | Command::CopyEnd)
                    if command != Command::Sync =>
                {
                    self.upward = (message.length, 0)
                }
                _ => {
                    self.turn.is_held = false;
                    Forward { own: self, mirror, catalog, out }.send(message, command)?
                }
            }
        }
        Ok(Demand::Input)
    }

    /// What has come of `message` has been dealt with, and the rest is to pass as it is.
    fn begin(&mut self, message: Message<'_>) {
        self.upward = (message.length - message.missing(), message.missing());
    }

    fn hold(&mut self, out: &mut Vec<u8>) {
        self.turn.is_held = true;
        put(out, b'H', &[]);
    }
}

impl Forward<'_> {
    /// A message that must wait stays where it is.
    fn send(&mut self, message: Message<'_>, command: Command<'_>) -> Result<(), Error> {
        if self.own.turn.expected.len() >= MAX_EXPECTED {
            self.own.hold(self.out);
            return Ok(());
        }
        let turn = &mut self.own.turn;
        turn.is_batch_open |= command != Command::Flush;
        turn.closing.take_if(|_| turn.expected.is_empty());
        let may_be_skipped = turn.closing.is_some_and(|batch| batch != turn.batch);
        let is_sent = match command {
            // The name is free only if the server has not skipped that Close.
            Command::Parse { name, .. }
            | Command::Bind { name, .. }
            | Command::Describe(Object::Statement(name))
            | Command::Close(Object::Statement(name))
                if may_be_skipped && self.own.statements.get(name).is_none() =>
            {
                false
            }
            Command::Parse { name, statement } => self.parse(name, statement)?,
            Command::Bind { name, .. } | Command::Describe(Object::Statement(name)) => {
                self.refer(name, message, command)
            }
            Command::Close(Object::Statement(name)) => {
                // A named one has another name on the backend, and stays there for others.
                message.put(self.out);
                let closed = self.own.statements.remove(name);
                closed.is_some().then(|| self.own.turn.closing.get_or_insert(self.own.turn.batch));
                name.is_empty().then(|| self.mirror.on_query());
                self.expect(Expect::Close(Some(name.into()), closed));
                true
            }
            _ => {
                self.pass(message, command);
                true
            }
        };
        match command {
            _ if !is_sent => self.own.hold(self.out),
            Command::Bind { .. } => {}
            _ => self.own.begin(message),
        }
        Ok(())
    }

    /// For one that names no statement.
    fn pass(&mut self, message: Message<'_>, command: Command<'_>) {
        let mut must_wait = false;
        let expect = match command {
            Command::Query(text) => {
                let verdict = self.own.judge_next(text, self.catalog);
                self.note(&verdict, self.mirror.may_misread(text), &[]);
                must_wait = verdict.is_serial;
                self.mirror.on_query();
                Some(Expect::Query(self.own.statements.remove(b"").is_some()))
            }
            Command::Call => {
                self.own.turn.effects.add(&Effects::unknown());
                Some(Expect::Query(false))
            }
            Command::Sync => Some(Expect::Sync),
            Command::Flush => None,
            Command::Close(_) => Some(Expect::Close(None, None)),
            _ => {
                must_wait = command == Command::Execute && self.own.turn.is_serial;
                Some(Expect::Reply)
            }
        };
        let turn = &mut self.own.turn;
        if matches!(expect, Some(Expect::Sync | Expect::Query(_))) {
            (turn.batch, turn.is_batch_open, turn.renewed, self.own.mode) =
                (turn.batch + 1, false, None, Mode::Open);
            turn.is_held = turn.is_single || turn.batch.is_multiple_of(TURN);
        }
        turn.expected.extend(expect);
        message.put(self.out);
        must_wait.then(|| self.own.hold(self.out));
    }

    fn parse(&mut self, name: &[u8], body: &[u8]) -> Result<bool, Error> {
        match self.own.statements.get(name).filter(|_| !name.is_empty()) {
            Some(earlier) if earlier.pending.is_some() => return Ok(false),
            Some(_) => {
                // The server finds any other fault with it first.
                let (slot, shown) = (fastrand::u64(..), String::from_utf8_lossy(name));
                self.put_parse(name, slot, body);
                self.expect(Expect::Own(None));
                self.mirror.stale.push(slot);
                self.fail(Error::new(
                    "42P05",
                    format_args!("prepared statement \"{shown}\" already exists"),
                ));
            }
            None => {
                let (mut statement, salt) = (Prepared::new(body, None), self.salt());
                let (id, key) = (statement.id, (!name.is_empty()).then(|| statement.key(&salt)));
                statement.pending = Some(self.own.turn.batch);
                let replaced = self.own.statements.insert(name, statement)?;
                self.put_parse(name, id, body);
                self.expect(Expect::Parse { name: name.into(), id, key, replaced });
                key.inspect(|_| self.describe(name, id, id));
            }
        }
        Ok(true)
    }

    /// For a Bind, or a Describe of a statement.
    fn refer(&mut self, name: &[u8], message: Message<'_>, command: Command<'_>) -> bool {
        let resolved = self.resolve(name);
        let statement = self.own.statements.get(name);
        match (resolved, command) {
            (Resolved::Later, _) => return false,
            (Resolved::Failed, _) => self.own.upward = (message.length, 0),
            (Resolved::Named(own), Command::Bind { portal, rest, .. }) => {
                let unknown = || Verdict { effects: Effects::unknown(), ..Verdict::default() };
                let may_be_misread =
                    statement.as_ref().is_some_and(|it| self.mirror.may_misread(&it.body));
                let verdict = statement.map_or_else(unknown, |it| it.verdict(self.catalog).clone());
                self.note(&verdict, may_be_misread, rest);
                self.own.turn.is_serial |= verdict.is_serial;
                put_start(self.out, b'B', &[portal, &[0], &own, &[0], rest], message.missing());
                self.own.begin(message);
                self.expect(Expect::Reply);
            }
            (Resolved::Named(own), _) => {
                let id = statement.map_or(0, |it| it.id);
                put(self.out, b'D', &[b"S", &own, &[0]]);
                self.expect(Expect::Shape { name: name.into(), id, purpose: Describing::Asked });
            }
        }
        true
    }

    /// Finds the statement `name` on the backend, or has it prepared there.
    fn resolve(&mut self, name: &[u8]) -> Resolved {
        let (salt, turn) = (self.salt(), &mut self.own.turn);
        let renewed = turn.renewed.take();
        let Some(statement) = self.own.statements.get(name) else {
            // The server then says that there is none, unless PREPARE has made one.
            name.is_empty().then(|| self.close_own(name, None));
            return Resolved::Named(name.into());
        };
        let (id, shape) = (statement.id, statement.shape);
        let slot = match name {
            [] => self.mirror.unnamed.filter(|slot| slot.id == id),
            _ => self.mirror.find(&statement.key(&salt)).filter(|_| shape.is_some()),
        };
        match (statement.pending, slot) {
            (Some(batch), _) if batch == turn.batch => Resolved::Named(server_name(name, id)),
            (Some(_), _) => Resolved::Later,
            (_, Some(slot)) if slot.shape.is_none() || slot.shape == shape => {
                Resolved::Named(server_name(name, slot.id))
            }
            (_, Some(_)) if renewed == Some(id) => {
                self.fail(Error {
                    routine: Some("RevalidateCachedQuery"),
                    ..Error::new("0A000", "cached plan must not change result type")
                });
                Resolved::Failed
            }
            _ => {
                let (body, slot) =
                    (statement.body.clone(), if name.is_empty() { id } else { fastrand::u64(..) });
                turn.renewed = Some(id);
                self.put_parse(name, slot, &body);
                self.expect(Expect::Own(None));
                self.describe(name, id, slot);
                Resolved::Later
            }
        }
    }

    /// `bind` is the rest of the Bind that runs the statement, if one does.
    fn note(&mut self, verdict: &Verdict, may_be_misread: bool, bind: &[u8]) {
        let effects = &mut self.own.turn.effects;
        effects.add(&verdict.effects);
        may_be_misread
            .then(|| effects.add(&Effects { changes_catalog: true, ..Effects::unknown() }));
        // DEALLOCATE may remove what has pinned it.
        (self.own.is_pinned && verdict.is_serial).then(|| effects.leave(Residue::Possible));
        let values = (!verdict.naming.is_empty())
            .then(|| Fields(bind).parameters().ok())
            .flatten()
            .unwrap_or_default();
        for number in &verdict.naming {
            match values.get(number.wrapping_sub(1)) {
                Some(Some(name)) if name.is_ascii() && name.len() <= 4 * MAX_NAME => {
                    effects.set(&name.to_ascii_lowercase())
                }
                _ => effects.leave(Residue::Hidden),
            }
        }
        for name in &verdict.deallocates {
            // The server is given a statement of that name to remove.
            if self.own.statements.get(name).is_some() {
                self.close_own(name, None);
                put(self.out, b'P', &[name, &[0; 4]]);
                self.expect(Expect::Own(None));
            }
            self.own.turn.deallocating.push_back(name.clone());
        }
    }

    /// Settings can change what a text means, and those of this turn are not known yet.
    fn salt(&self) -> Digest {
        if self.own.turn.effects.residue == Residue::None && !self.own.is_pinned {
            self.own.context
        } else {
            self.own.own_salt
        }
    }

    fn put_parse(&mut self, name: &[u8], slot: u64, body: &[u8]) {
        while let Some(stale) = self.mirror.stale.pop() {
            self.close_own(&server_name(NOBODY, stale), Some(stale));
        }
        name.is_empty().then(|| self.mirror.on_query());
        put(self.out, b'P', &[&server_name(name, slot), &[0], body]);
    }

    fn describe(&mut self, name: &[u8], id: u64, slot: u64) {
        put(self.out, b'D', &[b"S", &server_name(name, slot), &[0]]);
        self.expect(Expect::Shape {
            name: name.into(),
            id,
            purpose: Describing::Parsed { slot, salt: self.salt() },
        });
    }

    fn close_own(&mut self, name: &[u8], stale: Option<u64>) {
        name.is_empty().then(|| self.mirror.on_query());
        put(self.out, b'C', &[b"S", name, &[0]]);
        self.expect(Expect::Own(stale));
    }

    /// The server too must see an error, to abort the transaction and skip to the next Sync.
    fn fail(&mut self, error: Error) {
        put(self.out, b'D', &[b"S", NOBODY, &[0]]);
        self.expect(Expect::Failure(error.into()));
    }

    fn expect(&mut self, expect: Expect) {
        self.own.turn.expected.push_back(expect);
    }
}

fn server_name(name: &[u8], slot: u64) -> Vec<u8> {
    if name.is_empty() { Vec::new() } else { format!("farspan_{slot:x}").into() }
}
