//! From the client to its backend.

use bytes::BytesMut;

use super::{
    DescribeOrigin, Expect, NextStep, PreparedStatement, ProtocolMode, ProtocolState, statements,
};
use crate::proto::classify::Analyzer;
use crate::proto::effects::DynamicSql;
use crate::proto::mirror::statement_name;
use crate::proto::substitute::Rewriter;
use crate::proto::wire::{
    Digest, Error, FieldReader, FrontendMessage, Message, ObjectName, put, put_partial,
};
use crate::proto::{Analysis, BackendState, Catalog, Effects, SessionEffect};

/// Messages that await their replies at once.
const MAX_EXPECTED: usize = 4096;
/// A client whose pipeline never runs dry is made to rest after this many batches, so that it takes turns.
const MAX_TURN_BATCHES: u64 = 256;
/// No statement has this name.
const UNUSED_NAME: &[u8] = b"farspan_none";

pub(super) struct QuerySender<'a> {
    pub protocol: &'a mut ProtocolState,
    pub backend: &'a mut BackendState,
    pub catalog: &'a Catalog,
    pub out: &'a mut Vec<u8>,
}

enum StatementLookup {
    /// It has this name on the backend.
    Named(Vec<u8>),
    /// The message must wait for replies.
    Pending,
    Failed,
}

impl ProtocolState {
    /// Passes on all that it can. [`NextStep::Backend`] means that it waits for replies.
    pub fn on_client_data(
        &mut self,
        input: &mut BytesMut,
        backend: &mut BackendState,
        catalog: &Catalog,
        out: &mut Vec<u8>,
    ) -> Result<NextStep, Error> {
        while let Some((message, command)) = self.next_message(input, out)? {
            let is_held = self.turn.is_paused && !self.turn.expected.is_empty();
            match (self.mode, command) {
                (ProtocolMode::Normal, FrontendMessage::Terminate)
                    if !self.turn.expected.is_empty() =>
                {
                    (!self.turn.is_paused).then(|| self.flush_and_wait(out));
                    return Ok(NextStep::Backend);
                }
                (_, FrontendMessage::Terminate) => return Ok(NextStep::Terminate),
                (ProtocolMode::CopyIn, FrontendMessage::CopyData | FrontendMessage::CopyEnd) => {
                    message.put(out);
                    self.stream_rest(message);
                    if command == FrontendMessage::CopyEnd {
                        self.mode = ProtocolMode::Normal;
                        self.flush_and_wait(out);
                    }
                }
                // The server ignores these in a COPY, unless it has failed, which may not be known here yet.
                (ProtocolMode::CopyIn, FrontendMessage::Sync | FrontendMessage::Flush) => {
                    self.client_remaining = (message.length, 0)
                }
                (ProtocolMode::CopyIn, _) => {
                    return Err(Error::fatal(
                        "08P01",
                        "a message other than data came during COPY",
                    ));
                }
                _ if is_held => return Ok(NextStep::Backend),
                (ProtocolMode::Skipping, _)
                | (_, FrontendMessage::CopyData | FrontendMessage::CopyEnd)
                    if command != FrontendMessage::Sync =>
                {
                    self.client_remaining = (message.length, 0)
                }
                _ => {
                    self.turn.is_paused = false;
                    QuerySender { protocol: self, backend, catalog, out }.send(message, command)?
                }
            }
        }
        Ok(NextStep::Input)
    }

    /// What has come of `message` has been dealt with, and the rest is to pass as it is.
    fn stream_rest(&mut self, message: Message<'_>) {
        self.client_remaining = (message.length - message.missing(), message.missing());
    }

    fn may_rewrite(&self, verdict: &Analysis) -> bool {
        verdict.uses_process_id
            || !verdict.effects.currvals.is_empty() && self.sequences.has_moved()
    }

    fn flush_and_wait(&mut self, out: &mut Vec<u8>) {
        self.turn.is_paused = true;
        put(out, b'H', &[]);
    }
}

impl QuerySender<'_> {
    /// A message that must wait stays where it is.
    fn send(&mut self, message: Message<'_>, command: FrontendMessage<'_>) -> Result<(), Error> {
        let mut verdict = self.analyze(command);
        self.follow_executions(&mut verdict);
        let waiting = self.protocol.turn.expected.len();
        if waiting >= MAX_EXPECTED || waiting > 0 && self.needs_all_replies(&verdict) {
            self.protocol.flush_and_wait(self.out);
            return Ok(());
        }
        let turn = &mut self.protocol.turn;
        let was_batch_open = turn.is_batch_open;
        turn.is_batch_open |= command != FrontendMessage::Flush;
        turn.closing.take_if(|_| turn.expected.is_empty());
        let may_be_skipped = turn.closing.is_some_and(|batch| batch != turn.batch);
        let is_sent = match command {
            // The name is free only if the server has not skipped that Close.
            FrontendMessage::Parse { name, .. }
            | FrontendMessage::Bind { name, .. }
            | FrontendMessage::Describe(ObjectName::Statement(name))
            | FrontendMessage::Close(ObjectName::Statement(name))
                if may_be_skipped && self.protocol.statements.get(name).is_none() =>
            {
                false
            }
            FrontendMessage::Query(text) => {
                self.query(text, &verdict, was_batch_open);
                true
            }
            FrontendMessage::Parse { name, statement } => self.parse(name, statement)?,
            FrontendMessage::Bind { name, .. }
            | FrontendMessage::Describe(ObjectName::Statement(name)) => {
                self.bind_or_describe(name, message, command, &verdict)
            }
            FrontendMessage::Close(ObjectName::Statement(name)) => {
                // A named one has another name on the backend, and stays there for others.
                message.put(self.out);
                let closed = self.protocol.statements.remove(name);
                closed
                    .is_some()
                    .then(|| self.protocol.turn.closing.get_or_insert(self.protocol.turn.batch));
                name.is_empty().then(|| self.backend.on_query());
                self.expect(Expect::Close(Some(name.into()), closed));
                true
            }
            _ => {
                self.pass_through(message, command);
                true
            }
        };
        match command {
            _ if !is_sent => self.protocol.flush_and_wait(self.out),
            FrontendMessage::Bind { .. } => {}
            _ => self.protocol.stream_rest(message),
        }
        Ok(())
    }

    /// The verdict on the statement of `command`, where that decides how it is sent.
    fn analyze(&mut self, command: FrontendMessage<'_>) -> Analysis {
        match command {
            FrontendMessage::Query(text) => self.protocol.analyze_query(text, self.catalog),
            FrontendMessage::Bind { name, rest, .. } => match self.protocol.statements.get(name) {
                Some(statement) => {
                    let mut verdict = statement.analysis(self.catalog).clone();
                    analyze_parameters(self.catalog, rest, &mut verdict);
                    verdict
                }
                // Only PREPARE can have made it.
                None if self.protocol.is_pinned
                    || self.protocol.turn.effects.session > SessionEffect::Local =>
                {
                    Analysis { effects: Effects::unknown(), ..Analysis::default() }
                }
                None => Analysis::default(),
            },
            FrontendMessage::Parse { statement, .. } if self.may_read_sequences_first() => {
                self.catalog.analyze(statements::text(statement))
            }
            _ => Analysis::default(),
        }
    }

    /// Whether waiting for the replies could end the turn, and so have newer values of the client's
    /// sequences read before the next batch needs the saved ones.
    fn may_read_sequences_first(&self) -> bool {
        let turn = &self.protocol.turn;
        !turn.is_batch_open && turn.effects.may_nextval() && self.protocol.sequences.has_moved()
    }

    /// Whether what is sent for a statement depends on the outcome of all that came before it.
    fn needs_all_replies(&self, verdict: &Analysis) -> bool {
        let is_discarding =
            || matches!(self.protocol.turn.expected.front(), Some(Expect::InternalQuery));
        verdict.may_see_statements()
            || !verdict.executes.is_empty()
            || self.protocol.sequences.uses_currval && self.may_read_sequences_first()
            || !verdict.effects.currvals.is_empty()
                && (self.protocol.sequences.has_moved() || is_discarding())
    }

    fn query(&mut self, text: &[u8], verdict: &Analysis, is_in_batch: bool) {
        self.close_stale();
        let substituted = self.rewrite(text, verdict);
        self.record_effects(verdict, self.backend.may_misparse(text));
        self.put_aliases(verdict, b"", !is_in_batch);
        self.backend.on_query();
        put(self.out, b'Q', &[substituted.as_deref().unwrap_or(text), &[0]]);
        let had_unnamed = self.protocol.statements.remove(b"").is_some();
        self.end_batch(Expect::Query(had_unnamed));
        verdict.is_serial.then(|| self.protocol.flush_and_wait(self.out));
    }

    /// For one that names no statement.
    fn pass_through(&mut self, message: Message<'_>, command: FrontendMessage<'_>) {
        match command {
            FrontendMessage::FunctionCall => {
                self.protocol.turn.effects.merge(&Effects::unknown());
                self.end_batch(Expect::Query(false));
            }
            FrontendMessage::Sync => self.end_batch(Expect::Sync),
            FrontendMessage::Flush => {}
            FrontendMessage::Close(_) => self.expect(Expect::Close(None, None)),
            _ => self.expect(Expect::Reply),
        }
        message.put(self.out);
        if command == FrontendMessage::Execute && self.protocol.turn.is_serial {
            self.protocol.flush_and_wait(self.out);
        }
    }

    fn end_batch(&mut self, expect: Expect) {
        let turn = &mut self.protocol.turn;
        turn.batch += 1;
        turn.is_batch_open = false;
        turn.reprepared = None;
        turn.is_paused = turn.is_single || turn.batch.is_multiple_of(MAX_TURN_BATCHES);
        turn.expected.push_back(expect);
        self.protocol.mode = ProtocolMode::Normal;
    }

    /// The text to send in place of `text`, if the backend would answer that wrongly.
    fn rewrite(&self, text: &[u8], verdict: &Analysis) -> Option<Vec<u8>> {
        let own = &*self.protocol;
        if !own.may_rewrite(verdict) || self.backend.may_misparse(text) {
            return None;
        }
        Rewriter::apply(self.catalog, &own.sequences, own.process_id, &own.turn.effects, text)
    }

    fn parse(&mut self, name: &[u8], body: &[u8]) -> Result<bool, Error> {
        match self.protocol.statements.get(name).filter(|_| !name.is_empty()) {
            Some(previous) if previous.pending.is_some() => return Ok(false),
            Some(_) => {
                // The server finds any other fault with it first.
                let slot = fastrand::u64(..);
                let shown = String::from_utf8_lossy(name);
                self.put_parse(name, slot, body);
                self.expect(Expect::Internal(None));
                self.backend.stale.push(statement_name(slot));
                self.fail(Error::new(
                    "42P05",
                    format_args!("prepared statement \"{shown}\" already exists"),
                ));
            }
            None => {
                let mut statement = PreparedStatement::new(body, None);
                let salt = self.salt();
                let id = statement.id;
                let key = (!name.is_empty()).then(|| statement.key(&salt));
                statement.pending = Some(self.protocol.turn.batch);
                let replaced = self.protocol.statements.insert(name, statement)?;
                self.put_parse(name, id, body);
                self.expect(Expect::Parse { name: name.into(), id, key, replaced });
                key.inspect(|_| self.describe(name, id, id));
            }
        }
        Ok(true)
    }

    /// For a Bind, or a Describe of a statement.
    fn bind_or_describe(
        &mut self,
        name: &[u8],
        message: Message<'_>,
        command: FrontendMessage<'_>,
        verdict: &Analysis,
    ) -> bool {
        self.close_stale();
        match (self.resolve(name), command) {
            (StatementLookup::Pending, _) => return false,
            (StatementLookup::Failed, _) => self.protocol.client_remaining = (message.length, 0),
            (StatementLookup::Named(own), FrontendMessage::Bind { portal, rest, .. }) => {
                let variant = self.put_rewritten(name, verdict);
                let statement = self.protocol.statements.get(name);
                let may_be_misread =
                    statement.is_some_and(|it| self.backend.may_misparse(&it.body));
                self.record_effects(verdict, may_be_misread);
                self.put_aliases(verdict, name, false);
                self.protocol.turn.is_serial |= verdict.is_serial;
                let own = if verdict.may_see_statements() { name } else { &own };
                let own = variant.as_deref().unwrap_or(own);
                put_partial(self.out, b'B', &[portal, &[0], own, &[0], rest], message.missing());
                self.backend.stale.extend(variant);
                self.protocol.stream_rest(message);
                self.expect(Expect::Reply);
            }
            (StatementLookup::Named(own), _) => {
                let id = self.protocol.statements.get(name).map_or(0, |it| it.id);
                put(self.out, b'D', &[b"S", &own, &[0]]);
                self.expect(Expect::Describe {
                    name: name.into(),
                    id,
                    purpose: DescribeOrigin::Client,
                });
            }
        }
        true
    }

    /// Prepares the statement `name` for one use with the client's values in it, if it needs them.
    /// Returns what that is called on the backend.
    fn put_rewritten(&mut self, name: &[u8], verdict: &Analysis) -> Option<Vec<u8>> {
        if !self.protocol.may_rewrite(verdict) {
            return None;
        }
        let body = self.protocol.statements.get(name)?.body.clone();
        let text = statements::text(&body);
        let substituted = self.rewrite(text, verdict)?;
        let variant = statement_name(fastrand::u64(..));
        put(self.out, b'P', &[&variant, &[0], &substituted, &body[text.len()..]]);
        self.expect(Expect::Internal(None));
        Some(variant)
    }

    /// Finds the statement `name` on the backend, or has it prepared there.
    fn resolve(&mut self, name: &[u8]) -> StatementLookup {
        let salt = self.salt();
        let turn = &mut self.protocol.turn;
        let renewed = turn.reprepared.take();
        let Some(statement) = self.protocol.statements.get(name) else {
            // The server then says that there is none, unless PREPARE has made one.
            name.is_empty().then(|| self.close_statement(name));
            return StatementLookup::Named(name.into());
        };
        let id = statement.id;
        let shape = statement.shape;
        let slot = match name {
            [] => self.backend.unnamed.filter(|slot| slot.id == id),
            _ => self.backend.find(&statement.key(&salt)).filter(|_| shape.is_some()),
        };
        match (statement.pending, slot) {
            (Some(batch), _) if batch == turn.batch => {
                StatementLookup::Named(server_name(name, id))
            }
            (Some(_), _) => StatementLookup::Pending,
            (_, Some(slot)) if slot.shape.is_none() || slot.shape == shape => {
                StatementLookup::Named(server_name(name, slot.id))
            }
            (_, Some(_)) if renewed == Some(id) => {
                self.fail(Error {
                    routine: Some("RevalidateCachedQuery"),
                    ..Error::new("0A000", "cached plan must not change result type")
                });
                StatementLookup::Failed
            }
            _ => {
                let body = statement.body.clone();
                let slot = if name.is_empty() { id } else { fastrand::u64(..) };
                turn.reprepared = Some(id);
                self.put_parse(name, slot, &body);
                self.expect(Expect::Internal(None));
                self.describe(name, id, slot);
                StatementLookup::Pending
            }
        }
    }

    fn record_effects(&mut self, verdict: &Analysis, may_be_misread: bool) {
        let effects = &mut self.protocol.turn.effects;
        effects.merge(&verdict.effects);
        self.protocol.sequences.uses_currval |= !verdict.effects.currvals.is_empty();
        may_be_misread
            .then(|| effects.merge(&Effects { changes_catalog: true, ..Effects::unknown() }));
        // DEALLOCATE may remove what has pinned it.
        (self.protocol.is_pinned && verdict.is_serial)
            .then(|| effects.mark_session(SessionEffect::Possible));
        verdict.setting_params.iter().for_each(|naming| effects.set(None, naming.scope));
        for name in &verdict.deallocates {
            // The server is given a statement of that name to remove.
            if self.protocol.statements.get(name).is_some() {
                self.close_statement(name);
                put(self.out, b'P', &[name, &[0; 4]]);
                self.expect(Expect::Internal(None));
            }
            self.protocol.turn.deallocating.push_back(name.clone());
        }
    }

    /// Settings can change what a text means, and those of this turn are not known yet.
    fn salt(&self) -> Digest {
        if self.protocol.turn.effects.session == SessionEffect::None && !self.protocol.is_pinned {
            self.protocol.settings_digest
        } else {
            self.protocol.private_salt
        }
    }

    fn put_parse(&mut self, name: &[u8], slot: u64, body: &[u8]) {
        self.close_stale();
        name.is_empty().then(|| self.backend.on_query());
        put(self.out, b'P', &[&server_name(name, slot), &[0], body]);
    }

    fn describe(&mut self, name: &[u8], id: u64, slot: u64) {
        put(self.out, b'D', &[b"S", &server_name(name, slot), &[0]]);
        self.expect(Expect::Describe {
            name: name.into(),
            id,
            purpose: DescribeOrigin::Parsed { slot, salt: self.salt() },
        });
    }

    pub(super) fn close_statement(&mut self, name: &[u8]) {
        name.is_empty().then(|| self.backend.on_query());
        put(self.out, b'C', &[b"S", name, &[0]]);
        self.expect(Expect::Internal(None));
    }

    pub(super) fn close_stale(&mut self) {
        while let Some(name) = self.backend.stale.pop() {
            put(self.out, b'C', &[b"S", &name, &[0]]);
            self.expect(Expect::Internal(Some(name)));
        }
    }

    /// The server too must see an error, to abort the transaction and skip to the next Sync.
    fn fail(&mut self, error: Error) {
        put(self.out, b'D', &[b"S", UNUSED_NAME, &[0]]);
        self.expect(Expect::Failure(error.into()));
    }

    pub(super) fn expect(&mut self, expect: Expect) {
        self.protocol.turn.expected.push_back(expect);
    }
}

/// Completes the `verdict` on a statement with the rest of the Bind that runs it.
fn analyze_parameters(catalog: &Catalog, bind: &[u8], verdict: &mut Analysis) {
    let Analysis { effects, setting_params, .. } = verdict;
    let is_arbitrary = effects.dynamic_sql == DynamicSql::Arbitrary
        || effects.dynamic_sql == DynamicSql::Partial && effects.has_unknown_settings;
    if setting_params.is_empty() && !is_arbitrary {
        return;
    }
    let values = FieldReader(bind).parameters().unwrap_or_default();
    for naming in setting_params.drain(..) {
        let value = values.get(naming.parameter.wrapping_sub(1)).copied().flatten();
        effects.set_by_parameter(value, naming.scope);
    }
    for value in values.into_iter().flatten().filter(|_| is_arbitrary) {
        Analyzer::argument(catalog, value, effects);
    }
}

fn server_name(name: &[u8], slot: u64) -> Vec<u8> {
    if name.is_empty() { Vec::new() } else { statement_name(slot) }
}
