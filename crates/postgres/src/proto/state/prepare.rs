//! Prepared statements across backends. A client's named statement gets a name of the pool's on a
//! backend, and is prepared again on each backend that lacks it.

use super::frontend::QuerySender;
use super::{DescribeOrigin, Expect, PreparedStatement, statements};
use crate::proto::backend_state::statement_name;
use crate::proto::wire::{
    Digest, ErrorResponse, FrontendMessage, Message, put, put_partial, sqlstate, tag,
};
use crate::proto::{Analysis, SessionEffect};

/// No statement has this name.
const UNUSED_NAME: &[u8] = b"farspan_none";

enum Lookup {
    /// The statement has this name on the backend.
    Named(Vec<u8>),
    /// The message must wait for replies.
    Pending,
    Failed,
}

impl QuerySender<'_> {
    /// Sends a Parse. Returns false if it must wait for replies.
    pub(super) fn parse(&mut self, name: &[u8], body: &[u8]) -> Result<bool, ErrorResponse> {
        match self.protocol.statements.get(name).filter(|_| !name.is_empty()) {
            Some(previous) if previous.pending.is_some() => return Ok(false),
            Some(_) => {
                // Any other error in the statement takes precedence, so it is parsed anyway.
                let backend_id = fastrand::u64(..);
                let shown = String::from_utf8_lossy(name);
                self.put_parse(name, backend_id, body);
                self.expect(Expect::Internal(None));
                self.backend.stale.push(statement_name(backend_id));
                let why = format!("prepared statement \"{shown}\" already exists");
                self.fail(ErrorResponse::new(sqlstate::DUPLICATE_PREPARED_STATEMENT, why));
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
                if key.is_some() {
                    self.describe(name, id, id);
                }
            }
        }
        Ok(true)
    }

    /// Sends a Bind, or a Describe of a statement. Returns false if it must wait for replies.
    pub(super) fn bind_or_describe(
        &mut self,
        name: &[u8],
        message: Message<'_>,
        decoded: FrontendMessage<'_>,
        analysis: &Analysis,
    ) -> bool {
        self.close_stale();
        match (self.resolve(name), decoded) {
            (Lookup::Pending, _) => return false,
            (Lookup::Failed, _) => self.protocol.bytes_to_drop = message.length,
            (Lookup::Named(target), FrontendMessage::Bind { portal, rest, .. }) => {
                let rewritten_name = self.put_rewritten(name, analysis);
                let statement = self.protocol.statements.get(name);
                let may_misparse =
                    statement.is_some_and(|statement| self.backend.may_misparse(&statement.body));
                self.record_effects(analysis, may_misparse);
                self.put_aliases(analysis, name, false);
                self.protocol.turn.is_serial |= analysis.is_serial;
                let target = if analysis.may_see_statements() { name } else { &target };
                let target = rewritten_name.as_deref().unwrap_or(target);
                let is_pool_statement = target != name;
                let pieces = [portal, &[0], target, &[0], rest];
                put_partial(self.out, tag::BIND, &pieces, message.missing());
                self.backend.stale.extend(rewritten_name);
                self.protocol.stream_rest(message);
                self.expect(Expect::Bind { is_pool_statement });
            }
            (Lookup::Named(target), _) => {
                let id = self.protocol.statements.get(name).map_or(0, |statement| statement.id);
                put(self.out, tag::DESCRIBE, &[b"S", &target, &[0]]);
                let origin = DescribeOrigin::Client;
                self.expect(Expect::Describe { name: name.into(), id, origin });
            }
        }
        true
    }

    /// Prepares a rewritten copy of the statement `name` for one use, if it needs one. Returns the
    /// copy's name on the backend.
    fn put_rewritten(&mut self, name: &[u8], analysis: &Analysis) -> Option<Vec<u8>> {
        if !self.protocol.may_rewrite(analysis) {
            return None;
        }
        let body = self.protocol.statements.get(name)?.body.clone();
        let text = statements::text(&body);
        let rewritten = self.rewrite(text, analysis)?;
        let rewritten_name = statement_name(fastrand::u64(..));
        put(self.out, tag::PARSE, &[&rewritten_name, &[0], &rewritten, &body[text.len()..]]);
        self.expect(Expect::Internal(None));
        Some(rewritten_name)
    }

    /// Finds the statement `name` on the backend, or starts to prepare it there.
    fn resolve(&mut self, name: &[u8]) -> Lookup {
        let salt = self.salt();
        let turn = &mut self.protocol.turn;
        let reprepared = turn.reprepared.take();
        let Some(statement) = self.protocol.statements.get(name) else {
            // The server then says that there is none, unless PREPARE has made one.
            if name.is_empty() {
                self.close_statement(name);
            }
            return Lookup::Named(name.into());
        };
        let id = statement.id;
        let shape = statement.shape;
        let prepared = match name {
            [] => self.backend.unnamed.filter(|unnamed| unnamed.id == id),
            _ => self.backend.find(&statement.key(&salt)).filter(|_| shape.is_some()),
        };
        match (statement.pending, prepared) {
            (Some(batch), _) if batch == turn.batch => Lookup::Named(backend_name(name, id)),
            (Some(_), _) => Lookup::Pending,
            (_, Some(prepared)) if prepared.shape.is_none() || prepared.shape == shape => {
                Lookup::Named(backend_name(name, prepared.id))
            }
            (_, Some(_)) if reprepared == Some(id) => {
                let why = "cached plan must not change result type";
                let error = ErrorResponse::new(sqlstate::FEATURE_NOT_SUPPORTED, why);
                self.fail(ErrorResponse { routine: Some("RevalidateCachedQuery"), ..error });
                Lookup::Failed
            }
            _ => {
                let body = statement.body.clone();
                let backend_id = if name.is_empty() { id } else { fastrand::u64(..) };
                turn.reprepared = Some(id);
                self.put_parse(name, backend_id, &body);
                self.expect(Expect::Internal(None));
                self.describe(name, id, backend_id);
                Lookup::Pending
            }
        }
    }

    /// The settings under which a statement is shared. They can change what a text means, so once
    /// this turn may have changed them, the client shares nothing.
    fn salt(&self) -> Digest {
        if self.protocol.turn.effects.session == SessionEffect::None && !self.protocol.is_pinned {
            self.protocol.settings_digest
        } else {
            self.protocol.private_salt
        }
    }

    fn put_parse(&mut self, name: &[u8], backend_id: u64, body: &[u8]) {
        self.close_stale();
        if name.is_empty() {
            self.backend.on_query();
        }
        put(self.out, tag::PARSE, &[&backend_name(name, backend_id), &[0], body]);
    }

    fn describe(&mut self, name: &[u8], id: u64, backend_id: u64) {
        put(self.out, tag::DESCRIBE, &[b"S", &backend_name(name, backend_id), &[0]]);
        let origin = DescribeOrigin::Parsed { backend_id, salt: self.salt() };
        self.expect(Expect::Describe { name: name.into(), id, origin });
    }

    pub(super) fn close_statement(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.backend.on_query();
        }
        put(self.out, tag::CLOSE, &[b"S", name, &[0]]);
        self.expect(Expect::Internal(None));
    }

    pub(super) fn close_stale(&mut self) {
        while let Some(name) = self.backend.stale.pop() {
            put(self.out, tag::CLOSE, &[b"S", &name, &[0]]);
            self.expect(Expect::Internal(Some(name)));
        }
    }

    /// Fails the batch with `error`. The server must see an error too, so that it aborts the
    /// transaction and skips to the next Sync.
    fn fail(&mut self, error: ErrorResponse) {
        put(self.out, tag::DESCRIBE, &[b"S", UNUSED_NAME, &[0]]);
        self.expect(Expect::Failure(error.into()));
    }
}

fn backend_name(name: &[u8], backend_id: u64) -> Vec<u8> {
    if name.is_empty() { Vec::new() } else { statement_name(backend_id) }
}
