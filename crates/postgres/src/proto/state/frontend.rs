//! Messages from the client to its backend: when each may be sent, and what reply it expects.

use bytes::BytesMut;
use farspan_model::codec::Malformed;

use super::{Expect, Mode, NextStep, ProtocolState, statements};
use crate::proto::analyze::Analyzer;
use crate::proto::effects::DynamicSql;
use crate::proto::rewrite::Rewriter;
use crate::proto::wire::FrontendMessage::*;
use crate::proto::wire::{
    ErrorResponse, FieldReader, FrontendMessage, Message, ObjectName, put, put_query, tag,
};
use crate::proto::{Analysis, BackendState, Catalog, Effects, SessionEffect};

/// The most messages that await replies at once.
const MAX_EXPECTED: usize = 4096;
/// A turn ends after this many batches, so that an endless pipeline cannot keep a backend.
const MAX_TURN_BATCHES: u64 = 256;

/// The state that sending one message works on.
pub(super) struct QuerySender<'a> {
    pub protocol: &'a mut ProtocolState,
    pub backend: &'a mut BackendState,
    pub catalog: &'a Catalog,
    pub out: &'a mut Vec<u8>,
}

impl ProtocolState {
    /// Forwards what it can. [`NextStep::Backend`] means that the next message awaits replies.
    pub fn on_client_data(
        &mut self,
        input: &mut BytesMut,
        backend: &mut BackendState,
        catalog: &Catalog,
        out: &mut Vec<u8>,
    ) -> Result<NextStep, ErrorResponse> {
        while let Some((message, decoded)) = self.next_message(input, out)? {
            let must_wait = self.turn.is_paused && !self.turn.expected.is_empty();
            match (self.mode, decoded) {
                (Mode::Normal, Terminate) if !self.turn.expected.is_empty() => {
                    if !self.turn.is_paused {
                        self.flush_and_wait(out);
                    }
                    return Ok(NextStep::Backend);
                }
                (_, Terminate) => return Ok(NextStep::Terminate),
                (Mode::CopyIn, CopyData | CopyEnd) => {
                    message.put(out);
                    self.stream_rest(message);
                    if decoded == CopyEnd {
                        self.mode = Mode::Normal;
                        self.flush_and_wait(out);
                    }
                }
                // The server ignores these during COPY, unless that has just failed.
                (Mode::CopyIn, Sync | Flush) => self.bytes_to_drop = message.length,
                (Mode::CopyIn, _) => {
                    return Err(Malformed("a message other than data came during COPY").into());
                }
                _ if must_wait => return Ok(NextStep::Backend),
                (Mode::Skipping, _) | (_, CopyData | CopyEnd) if decoded != Sync => {
                    self.bytes_to_drop = message.length
                }
                _ => {
                    self.turn.is_paused = false;
                    QuerySender { protocol: self, backend, catalog, out }.send(message, decoded)?
                }
            }
        }
        Ok(NextStep::Input)
    }

    /// Consumes what has arrived of `message`, and lets the rest pass unchanged.
    pub(super) fn stream_rest(&mut self, message: Message<'_>) {
        self.bytes_to_drop = message.length - message.missing();
        self.bytes_to_pass = message.missing();
    }

    pub(super) fn may_rewrite(&self, analysis: &Analysis) -> bool {
        analysis.uses_process_id
            || !analysis.effects.currvals.is_empty() && self.sequences.has_moved()
    }

    fn flush_and_wait(&mut self, out: &mut Vec<u8>) {
        self.turn.is_paused = true;
        put(out, tag::FLUSH, &[]);
    }
}

impl QuerySender<'_> {
    /// Sends one message. If it must wait for replies, it stays in the input.
    fn send(
        &mut self,
        message: Message<'_>,
        decoded: FrontendMessage<'_>,
    ) -> Result<(), ErrorResponse> {
        let mut analysis = self.analyze(decoded);
        self.follow_executions(&mut analysis);
        let waiting = self.protocol.turn.expected.len();
        if waiting >= MAX_EXPECTED || waiting > 0 && self.needs_all_replies(&analysis) {
            self.protocol.flush_and_wait(self.out);
            return Ok(());
        }
        let turn = &mut self.protocol.turn;
        let was_batch_open = turn.is_batch_open;
        turn.is_batch_open |= decoded != Flush;
        turn.closing.take_if(|_| turn.expected.is_empty());
        let may_be_skipped = turn.closing.is_some_and(|batch| batch != turn.batch);
        let is_sent = match decoded {
            // The name is free only if the server has not skipped that Close.
            Parse { name, .. }
            | Bind { name, .. }
            | Describe(ObjectName::Statement(name))
            | Close(ObjectName::Statement(name))
                if may_be_skipped && self.protocol.statements.get(name).is_none() =>
            {
                false
            }
            Query(text) => {
                self.query(text, &analysis, was_batch_open);
                true
            }
            Parse { name, statement } => self.parse(name, statement)?,
            Bind { name, .. } | Describe(ObjectName::Statement(name)) => {
                self.bind_or_describe(name, message, decoded, &analysis)
            }
            Close(ObjectName::Statement(name)) => {
                // A named statement stays on the backend under the pool's name, for others.
                message.put(self.out);
                let closed = self.protocol.statements.remove(name);
                if closed.is_some() {
                    self.protocol.turn.closing.get_or_insert(self.protocol.turn.batch);
                }
                if name.is_empty() {
                    self.backend.on_query();
                }
                self.expect(Expect::CloseStatement { name: name.into(), closed });
                true
            }
            _ => {
                self.pass_through(message, decoded);
                true
            }
        };
        match decoded {
            _ if !is_sent => self.protocol.flush_and_wait(self.out),
            Bind { .. } => {}
            _ => self.protocol.stream_rest(message),
        }
        Ok(())
    }

    /// Analyzes the statement of a message, if that affects how the message is sent.
    fn analyze(&mut self, decoded: FrontendMessage<'_>) -> Analysis {
        match decoded {
            Query(text) => self.protocol.analyze_query(text, self.catalog),
            Bind { name, rest, .. } => match self.protocol.statements.get(name) {
                Some(statement) => {
                    let mut analysis = statement.analysis(self.catalog).clone();
                    analyze_parameters(self.catalog, rest, &mut analysis);
                    analysis
                }
                // Only SQL's PREPARE can have made this statement.
                None if self.protocol.is_pinned
                    || self.protocol.turn.effects.session > SessionEffect::Local =>
                {
                    Analysis { effects: Effects::unknown(), ..Analysis::default() }
                }
                None => Analysis::default(),
            },
            Parse { statement, .. } if self.may_read_sequences_first() => {
                self.catalog.analyze(statements::text(statement))
            }
            _ => Analysis::default(),
        }
    }

    /// Whether waiting for the replies could end the turn, so that the client's newer sequence
    /// values are read before the next batch needs them.
    fn may_read_sequences_first(&self) -> bool {
        let turn = &self.protocol.turn;
        !turn.is_batch_open && turn.effects.may_nextval() && self.protocol.sequences.has_moved()
    }

    /// Whether what is sent for a statement depends on the outcome of all that came before it.
    fn needs_all_replies(&self, analysis: &Analysis) -> bool {
        let is_discarding =
            || matches!(self.protocol.turn.expected.front(), Some(Expect::InternalQuery));
        analysis.may_see_statements()
            || !analysis.executes.is_empty()
            || self.protocol.sequences.uses_currval && self.may_read_sequences_first()
            || !analysis.effects.currvals.is_empty()
                && (self.protocol.sequences.has_moved() || is_discarding())
    }

    fn query(&mut self, text: &[u8], analysis: &Analysis, is_in_batch: bool) {
        self.close_stale();
        let rewritten = self.rewrite(text, analysis);
        self.record_effects(analysis, self.backend.may_misparse(text));
        self.put_aliases(analysis, b"", !is_in_batch);
        self.backend.on_query();
        put_query(self.out, rewritten.as_deref().unwrap_or(text));
        let ends_unnamed = self.protocol.statements.remove(b"").is_some();
        self.end_batch(Expect::Query { ends_unnamed });
        if analysis.is_serial {
            self.protocol.flush_and_wait(self.out);
        }
    }

    /// Sends a message that names no statement.
    fn pass_through(&mut self, message: Message<'_>, decoded: FrontendMessage<'_>) {
        match decoded {
            FunctionCall => {
                self.protocol.turn.effects.merge(&Effects::unknown());
                self.end_batch(Expect::Query { ends_unnamed: false });
            }
            Sync => self.end_batch(Expect::Sync),
            Flush => {}
            Close(_) => self.expect(Expect::ClosePortal),
            _ => self.expect(Expect::Reply),
        }
        message.put(self.out);
        if decoded == Execute && self.protocol.turn.is_serial {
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
        self.protocol.mode = Mode::Normal;
    }

    /// The text to send in place of `text`, if the backend would answer that wrongly.
    pub(super) fn rewrite(&self, text: &[u8], analysis: &Analysis) -> Option<Vec<u8>> {
        let ProtocolState { sequences, process_id, turn, .. } = &*self.protocol;
        if !self.protocol.may_rewrite(analysis) || self.backend.may_misparse(text) {
            return None;
        }
        Rewriter::apply(self.catalog, sequences, *process_id, &turn.effects, text)
    }

    pub(super) fn record_effects(&mut self, analysis: &Analysis, may_misparse: bool) {
        let effects = &mut self.protocol.turn.effects;
        effects.merge(&analysis.effects);
        self.protocol.sequences.uses_currval |= !analysis.effects.currvals.is_empty();
        if may_misparse {
            effects.merge(&Effects { changes_catalog: true, ..Effects::unknown() });
        }
        // DEALLOCATE may remove the statement that has pinned the client.
        if self.protocol.is_pinned && analysis.is_serial {
            effects.mark_session(SessionEffect::Possible);
        }
        analysis.setting_params.iter().for_each(|param| effects.set(None, param.scope));
        for name in &analysis.deallocates {
            // The server gets an empty statement of that name to deallocate.
            if self.protocol.statements.get(name).is_some() {
                self.close_statement(name);
                put(self.out, tag::PARSE, &[name, &[0; 4]]);
                self.expect(Expect::Internal(None));
            }
            self.protocol.turn.deallocating.push_back(name.clone());
        }
    }

    pub(super) fn expect(&mut self, expect: Expect) {
        self.protocol.turn.expected.push_back(expect);
    }
}

/// Completes the `analysis` of a statement with the values of the Bind that runs it.
fn analyze_parameters(catalog: &Catalog, bind: &[u8], analysis: &mut Analysis) {
    let Analysis { effects, setting_params, .. } = analysis;
    let is_arbitrary = effects.dynamic_sql == DynamicSql::Arbitrary
        || effects.dynamic_sql == DynamicSql::Partial && effects.has_unknown_settings;
    if setting_params.is_empty() && !is_arbitrary {
        return;
    }
    let values = FieldReader(bind).parameters().unwrap_or_default();
    for param in setting_params.drain(..) {
        effects.set_by_parameter(param.value(&values), param.scope);
    }
    for value in values.into_iter().flatten().filter(|_| is_arbitrary) {
        Analyzer::argument(catalog, value, effects);
    }
}
