//! From the client to its backend.

use bytes::BytesMut;
use farspan_wire::postgres::{Command, Digest, Error, Fields, Message, Object, put, put_start};

use super::{Conversation, Demand, Describing, Expect, Mode, Prepared, statements};
use crate::postgres::effects::DynamicSql;
use crate::postgres::judge::Walk;
use crate::postgres::mirror::slot_name;
use crate::postgres::substitute::Substitution;
use crate::postgres::{Catalog, Effects, Mirror, Residue, Verdict};

/// Messages that await their replies at once.
const MAX_EXPECTED: usize = 4096;
/// A client whose pipeline never runs dry is made to rest after this many batches, so that it takes turns.
const TURN: u64 = 256;
/// No statement has this name.
const NOBODY: &[u8] = b"farspan_none";

pub(super) struct Forward<'a> {
    pub own: &'a mut Conversation,
    pub mirror: &'a mut Mirror,
    pub catalog: &'a Catalog,
    pub out: &'a mut Vec<u8>,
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

    fn may_substitute(&self, verdict: &Verdict) -> bool {
        verdict.uses_process_id || !verdict.effects.recalls.is_empty() && self.sequences.has_moved()
    }

    fn hold(&mut self, out: &mut Vec<u8>) {
        self.turn.is_held = true;
        put(out, b'H', &[]);
    }
}

impl Forward<'_> {
    /// A message that must wait stays where it is.
    fn send(&mut self, message: Message<'_>, command: Command<'_>) -> Result<(), Error> {
        let mut verdict = self.judge(command);
        self.follow_executions(&mut verdict);
        let waiting = self.own.turn.expected.len();
        if waiting >= MAX_EXPECTED || waiting > 0 && self.needs_all_replies(&verdict) {
            self.own.hold(self.out);
            return Ok(());
        }
        let turn = &mut self.own.turn;
        let was_batch_open = turn.is_batch_open;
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
            Command::Query(text) => {
                self.query(text, &verdict, was_batch_open);
                true
            }
            Command::Parse { name, statement } => self.parse(name, statement)?,
            Command::Bind { name, .. } | Command::Describe(Object::Statement(name)) => {
                self.refer(name, message, command, &verdict)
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

    /// The verdict on the statement of `command`, where that decides how it is sent.
    fn judge(&mut self, command: Command<'_>) -> Verdict {
        match command {
            Command::Query(text) => self.own.judge_next(text, self.catalog),
            Command::Bind { name, rest, .. } => match self.own.statements.get(name) {
                Some(statement) => {
                    let mut verdict = statement.verdict(self.catalog).clone();
                    judge_parameters(self.catalog, rest, &mut verdict);
                    verdict
                }
                // Only PREPARE can have made it.
                None if self.own.is_pinned || self.own.turn.effects.residue > Residue::Local => {
                    Verdict { effects: Effects::unknown(), ..Verdict::default() }
                }
                None => Verdict::default(),
            },
            Command::Parse { statement, .. } if self.may_read_sequences_first() => {
                self.catalog.judge(statements::text(statement))
            }
            _ => Verdict::default(),
        }
    }

    /// Whether waiting for the replies could end the turn, and so have newer values of the client's
    /// sequences read before the next batch needs the saved ones.
    fn may_read_sequences_first(&self) -> bool {
        let turn = &self.own.turn;
        !turn.is_batch_open && turn.effects.may_draw() && self.own.sequences.has_moved()
    }

    /// Whether what is sent for a statement depends on the outcome of all that came before it.
    fn needs_all_replies(&self, verdict: &Verdict) -> bool {
        let is_discarding = || matches!(self.own.turn.expected.front(), Some(Expect::OwnQuery));
        verdict.may_see_statements()
            || !verdict.executes.is_empty()
            || self.own.sequences.has_recalled && self.may_read_sequences_first()
            || !verdict.effects.recalls.is_empty()
                && (self.own.sequences.has_moved() || is_discarding())
    }

    fn query(&mut self, text: &[u8], verdict: &Verdict, is_in_batch: bool) {
        self.close_stale();
        let substituted = self.substitute(text, verdict);
        self.note(verdict, self.mirror.may_misread(text));
        self.put_aliases(verdict, b"", !is_in_batch);
        self.mirror.on_query();
        put(self.out, b'Q', &[substituted.as_deref().unwrap_or(text), &[0]]);
        let had_unnamed = self.own.statements.remove(b"").is_some();
        self.end_batch(Expect::Query(had_unnamed));
        verdict.is_serial.then(|| self.own.hold(self.out));
    }

    /// For one that names no statement.
    fn pass(&mut self, message: Message<'_>, command: Command<'_>) {
        match command {
            Command::Call => {
                self.own.turn.effects.add(&Effects::unknown());
                self.end_batch(Expect::Query(false));
            }
            Command::Sync => self.end_batch(Expect::Sync),
            Command::Flush => {}
            Command::Close(_) => self.expect(Expect::Close(None, None)),
            _ => self.expect(Expect::Reply),
        }
        message.put(self.out);
        if command == Command::Execute && self.own.turn.is_serial {
            self.own.hold(self.out);
        }
    }

    fn end_batch(&mut self, expect: Expect) {
        let turn = &mut self.own.turn;
        turn.batch += 1;
        turn.is_batch_open = false;
        turn.renewed = None;
        turn.is_held = turn.is_single || turn.batch.is_multiple_of(TURN);
        turn.expected.push_back(expect);
        self.own.mode = Mode::Open;
    }

    /// The text to send in place of `text`, if the backend would answer that wrongly.
    fn substitute(&self, text: &[u8], verdict: &Verdict) -> Option<Vec<u8>> {
        let own = &*self.own;
        if !own.may_substitute(verdict) || self.mirror.may_misread(text) {
            return None;
        }
        Substitution::apply(self.catalog, &own.sequences, own.process_id, &own.turn.effects, text)
    }

    fn parse(&mut self, name: &[u8], body: &[u8]) -> Result<bool, Error> {
        match self.own.statements.get(name).filter(|_| !name.is_empty()) {
            Some(earlier) if earlier.pending.is_some() => return Ok(false),
            Some(_) => {
                // The server finds any other fault with it first.
                let (slot, shown) = (fastrand::u64(..), String::from_utf8_lossy(name));
                self.put_parse(name, slot, body);
                self.expect(Expect::Own(None));
                self.mirror.stale.push(slot_name(slot));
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
    fn refer(
        &mut self,
        name: &[u8],
        message: Message<'_>,
        command: Command<'_>,
        verdict: &Verdict,
    ) -> bool {
        self.close_stale();
        match (self.resolve(name), command) {
            (Resolved::Later, _) => return false,
            (Resolved::Failed, _) => self.own.upward = (message.length, 0),
            (Resolved::Named(own), Command::Bind { portal, rest, .. }) => {
                let variant = self.put_variant(name, verdict);
                let statement = self.own.statements.get(name);
                let may_be_misread = statement.is_some_and(|it| self.mirror.may_misread(&it.body));
                self.note(verdict, may_be_misread);
                self.put_aliases(verdict, name, false);
                self.own.turn.is_serial |= verdict.is_serial;
                let own = if verdict.may_see_statements() { name } else { &own };
                let own = variant.as_deref().unwrap_or(own);
                put_start(self.out, b'B', &[portal, &[0], own, &[0], rest], message.missing());
                self.mirror.stale.extend(variant);
                self.own.begin(message);
                self.expect(Expect::Reply);
            }
            (Resolved::Named(own), _) => {
                let id = self.own.statements.get(name).map_or(0, |it| it.id);
                put(self.out, b'D', &[b"S", &own, &[0]]);
                self.expect(Expect::Shape { name: name.into(), id, purpose: Describing::Asked });
            }
        }
        true
    }

    /// Prepares the statement `name` for one use with the client's values in it, if it needs them.
    /// Returns what that is called on the backend.
    fn put_variant(&mut self, name: &[u8], verdict: &Verdict) -> Option<Vec<u8>> {
        if !self.own.may_substitute(verdict) {
            return None;
        }
        let body = self.own.statements.get(name)?.body.clone();
        let text = statements::text(&body);
        let substituted = self.substitute(text, verdict)?;
        let variant = slot_name(fastrand::u64(..));
        put(self.out, b'P', &[&variant, &[0], &substituted, &body[text.len()..]]);
        self.expect(Expect::Own(None));
        Some(variant)
    }

    /// Finds the statement `name` on the backend, or has it prepared there.
    fn resolve(&mut self, name: &[u8]) -> Resolved {
        let (salt, turn) = (self.salt(), &mut self.own.turn);
        let renewed = turn.renewed.take();
        let Some(statement) = self.own.statements.get(name) else {
            // The server then says that there is none, unless PREPARE has made one.
            name.is_empty().then(|| self.close_own(name));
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

    fn note(&mut self, verdict: &Verdict, may_be_misread: bool) {
        let effects = &mut self.own.turn.effects;
        effects.add(&verdict.effects);
        self.own.sequences.has_recalled |= !verdict.effects.recalls.is_empty();
        may_be_misread
            .then(|| effects.add(&Effects { changes_catalog: true, ..Effects::unknown() }));
        // DEALLOCATE may remove what has pinned it.
        (self.own.is_pinned && verdict.is_serial).then(|| effects.leave(Residue::Possible));
        verdict.naming.iter().for_each(|naming| effects.set(None, naming.scope));
        for name in &verdict.deallocates {
            // The server is given a statement of that name to remove.
            if self.own.statements.get(name).is_some() {
                self.close_own(name);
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
        self.close_stale();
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

    pub(super) fn close_own(&mut self, name: &[u8]) {
        name.is_empty().then(|| self.mirror.on_query());
        put(self.out, b'C', &[b"S", name, &[0]]);
        self.expect(Expect::Own(None));
    }

    pub(super) fn close_stale(&mut self) {
        while let Some(name) = self.mirror.stale.pop() {
            put(self.out, b'C', &[b"S", &name, &[0]]);
            self.expect(Expect::Own(Some(name)));
        }
    }

    /// The server too must see an error, to abort the transaction and skip to the next Sync.
    fn fail(&mut self, error: Error) {
        put(self.out, b'D', &[b"S", NOBODY, &[0]]);
        self.expect(Expect::Failure(error.into()));
    }

    pub(super) fn expect(&mut self, expect: Expect) {
        self.own.turn.expected.push_back(expect);
    }
}

/// Completes the `verdict` on a statement with the rest of the Bind that runs it.
fn judge_parameters(catalog: &Catalog, bind: &[u8], verdict: &mut Verdict) {
    let Verdict { effects, naming, .. } = verdict;
    let is_arbitrary = effects.dynamic_sql == DynamicSql::Arbitrary
        || effects.dynamic_sql == DynamicSql::Partial && effects.has_unknown_settings;
    if naming.is_empty() && !is_arbitrary {
        return;
    }
    let values = Fields(bind).parameters().unwrap_or_default();
    for naming in naming.drain(..) {
        let value = values.get(naming.parameter.wrapping_sub(1)).copied().flatten();
        effects.set_by_parameter(value, naming.scope);
    }
    for value in values.into_iter().flatten().filter(|_| is_arbitrary) {
        Walk::argument(catalog, value, effects);
    }
}

fn server_name(name: &[u8], slot: u64) -> Vec<u8> {
    if name.is_empty() { Vec::new() } else { slot_name(slot) }
}
