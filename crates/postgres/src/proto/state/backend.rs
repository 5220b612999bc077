//! Messages from a backend to its client: matching each to the reply that was expected, and undoing
//! what the server skips after an error.

use bytes::{Buf, BytesMut};
use farspan_model::codec::Malformed;

use super::{DescribeOrigin, Expect, Mode, PoolMessageLevel, PreparedStatement, ProtocolState};
use crate::proto::backend_state::{BackendStatement, statement_name};
use crate::proto::wire::tag::*;
use crate::proto::wire::{ErrorResponse, FieldReader, Message, PoolMessage, put, sqlstate};
use crate::proto::{BackendState, MAX_RESULT, SessionEffect, digest};

/// The most keys of parsed statements that one turn reports to its pool.
const MAX_PARSED: usize = 1024;
const UNEXPECTED: Malformed = Malformed("it has sent a message that was not expected");

impl ProtocolState {
    /// Forwards all of `input` that it can. Rows and COPY data stream through in pieces.
    pub fn on_backend_data(
        &mut self,
        input: &mut BytesMut,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        loop {
            let count = input.len().min(self.turn.backend_remaining);
            out.extend_from_slice(&input[..count]);
            self.capture
                .take_if(|capture| capture.len() + self.turn.backend_remaining > MAX_RESULT);
            if let Some(capture) = &mut self.capture {
                capture.extend_from_slice(&input[..count]);
            }
            input.advance(count);
            self.turn.backend_remaining -= count;
            let Some(message) = Message::peek(input)? else { return Ok(()) };
            let length = message.length;
            if matches!(message.tag, DATA_ROW | COPY_DATA | FUNCTION_CALL_RESPONSE) {
                self.turn.backend_remaining = length;
            } else if Message::peek_complete(input)?.is_none() {
                return Ok(());
            } else if self.on_message(message, backend, out)? {
                self.turn.backend_remaining = length;
            } else {
                input.advance(length);
            }
        }
    }

    /// Forwards a NotificationResponse or a ParameterStatus. A notification that the client has
    /// sent itself gets the process ID that the client knows as its own.
    pub fn put_async(&self, message: Message<'_>, backend: &BackendState, out: &mut Vec<u8>) {
        match message.body.strip_prefix(&backend.process_id.to_be_bytes()) {
            Some(rest) if message.tag == NOTIFICATION => {
                put(out, NOTIFICATION, &[&self.process_id.to_be_bytes(), rest])
            }
            _ => message.put(out),
        }
    }

    /// Handles one complete message, and returns whether the client gets it.
    fn on_message(
        &mut self,
        message: Message<'_>,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        let Message { tag, body, .. } = message;
        if matches!(tag, NOTICE | NOTIFICATION | PARAMETER_STATUS | ERROR) {
            self.capture = None;
        }
        match (tag, self.turn.expected.front()) {
            (NOTICE | COPY_OUT_RESPONSE | COPY_DONE, _)
            | (ROW_DESCRIPTION | EMPTY_QUERY, Some(Expect::Query { .. })) => {}
            (NOTIFICATION, _) => {
                self.put_async(message, backend, out);
                return Ok(false);
            }
            (COMMAND_COMPLETE, Some(Expect::InternalQuery)) => return Ok(false),
            (ERROR, Some(Expect::InternalQuery)) if !ErrorResponse::decode(body).is_fatal => {
                return Err(Malformed("it has refused DISCARD SEQUENCES or BEGIN"));
            }
            (PARAMETER_STATUS, _) => {
                self.turn.effects.mark_session(SessionEffect::Possible);
                backend.on_parameter(body)?;
            }
            (ERROR, _) => return Ok(self.on_error(ErrorResponse::decode(body), backend, out)),
            (COPY_IN_RESPONSE, Some(Expect::Query { .. } | Expect::Reply)) => {
                self.mode = Mode::CopyIn
            }
            (COMMAND_COMPLETE, Some(Expect::Query { .. })) => {
                self.on_command_complete(FieldReader(body).cstr()?, backend, out)
            }
            (PARAMETER_DESCRIPTION, Some(Expect::Describe { name, id, origin })) => {
                if let Some(statement) = self.statements.get_exact(name, *id) {
                    statement.set_param_types(body);
                }
                return Ok(matches!(origin, DescribeOrigin::Client));
            }
            _ => return self.on_final_reply(message, backend, out),
        }
        Ok(true)
    }

    /// Handles the last reply to the oldest message that awaits one.
    fn on_final_reply(
        &mut self,
        Message { tag, body, .. }: Message<'_>,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        match (tag, self.turn.expected.pop_front().ok_or(UNEXPECTED)?) {
            (PARSE_COMPLETE | CLOSE_COMPLETE, Expect::Internal(_) | Expect::Alias)
            | (READY_FOR_QUERY, Expect::InternalSync | Expect::InternalQuery) => {
                return Ok(false);
            }
            (PARSE_COMPLETE, Expect::Parse { key: Some(key), .. }) => {
                self.turn.parsed.extend((self.turn.parsed.len() < MAX_PARSED).then_some(key))
            }
            (PARSE_COMPLETE, Expect::Parse { name, id, .. }) => {
                backend.unnamed = Some(BackendStatement { id, shape: None, last_used: 0 });
                self.on_parse_done(&name, id, out);
            }
            (CLOSE_COMPLETE, Expect::CloseStatement { name, .. }) => {
                self.report_statement(&name, out)
            }
            (CLOSE_COMPLETE, Expect::ClosePortal) | (BIND_COMPLETE, Expect::Bind { .. }) => {}
            (ROW_DESCRIPTION | NO_DATA, Expect::Describe { name, id, origin }) => {
                let columns =
                    if tag == ROW_DESCRIPTION { FieldReader(body).columns()? } else { Vec::new() };
                // A shape is never 0, which stands for none between nodes.
                let shape =
                    digest(&[&columns]).first_chunk().map(|&start| u64::from_be_bytes(start) | 1);
                let mut statement = self.statements.get_exact(&name, id);
                if let Some(statement) = &mut statement {
                    statement.shape = statement.shape.or(shape);
                }
                if let DescribeOrigin::Parsed { backend_id, salt } = origin {
                    let prepared = BackendStatement { id: backend_id, shape, last_used: 0 };
                    match statement {
                        _ if name.is_empty() => backend.unnamed = Some(prepared),
                        Some(statement) => backend.insert(statement.key(&salt), prepared),
                        None => backend.stale.push(statement_name(backend_id)),
                    }
                }
                self.on_parse_done(&name, id, out);
                return Ok(matches!(origin, DescribeOrigin::Client));
            }
            (COMMAND_COMPLETE, Expect::Reply) => {
                self.on_command_complete(FieldReader(body).cstr()?, backend, out)
            }
            (ROW_DESCRIPTION | NO_DATA | EMPTY_QUERY | PORTAL_SUSPENDED, Expect::Reply) => {}
            (READY_FOR_QUERY, expect @ (Expect::Sync | Expect::Query { .. })) => {
                if matches!(expect, Expect::Query { ends_unnamed: true }) {
                    self.report_statement(b"", out);
                }
                self.turn.is_in_transaction = body != b"I";
                if !self.turn.is_in_transaction {
                    self.on_transaction_end();
                }
                self.report_writes(out);
            }
            _ => return Err(UNEXPECTED),
        }
        Ok(true)
    }

    fn on_command_complete(
        &mut self,
        command: &[u8],
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        match command {
            // After AND CHAIN a new transaction is open, which the next ReadyForQuery will say.
            b"COMMIT" | b"ROLLBACK" | b"PREPARE TRANSACTION" => self.on_transaction_end(),
            // These may commit.
            b"CALL" | b"DO" if !self.turn.is_in_transaction => self.on_transaction_end(),
            b"DISCARD SEQUENCES" => self.sequences.clear(),
            b"DEALLOCATE" => {
                if let Some(name) = self.turn.deallocating.pop_front() {
                    self.statements.remove(&name);
                    self.report_statement(&name, out);
                }
            }
            b"DEALLOCATE ALL" | b"DISCARD ALL" => {
                if command == b"DISCARD ALL" {
                    self.sequences.clear();
                }
                backend.clear_statements();
                self.statements.remove_named();
                if self.pool_messages == PoolMessageLevel::All {
                    PoolMessage::DeallocateAll.put(out);
                }
            }
            _ => {}
        }
        self.report_writes(out);
    }

    fn on_transaction_end(&mut self) {
        self.turn.is_in_transaction = false;
        self.sequences.on_transaction_end(&self.turn.effects);
    }

    /// Reports the turn's writes, since the next message may confirm their commit.
    fn report_writes(&mut self, out: &mut Vec<u8>) {
        let turn = &mut self.turn;
        if !turn.is_in_transaction && turn.written != turn.effects.writes {
            turn.written = turn.effects.writes;
            if self.pool_messages > PoolMessageLevel::None {
                PoolMessage::Wrote(turn.written).put(out);
            }
        }
    }

    /// Handles an ErrorResponse, and returns whether the client gets it.
    fn on_error(
        &mut self,
        error: ErrorResponse,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> bool {
        let turn = &mut self.turn;
        let mut is_forwarded = true;
        self.saw_fatal_error |= error.is_fatal;
        let is_unknown_name = error.code == sqlstate::INVALID_SQL_STATEMENT_NAME;
        // A placeholder for DEALLOCATE may be left, or a function may have removed a statement.
        backend.is_dirty |= !std::mem::take(&mut turn.deallocating).is_empty()
            || is_unknown_name && turn.expected.front().is_some_and(Expect::names_pool_statement);
        if self.mode == Mode::CopyIn {
            self.mode = Mode::Normal;
        }
        if matches!(turn.expected.front(), Some(Expect::Alias)) && !error.is_fatal {
            turn.expected.pop_front();
            return false;
        }
        if !matches!(turn.expected.front(), None | Some(Expect::Sync | Expect::Query { .. })) {
            let is_sync = |expect: &Expect| matches!(expect, Expect::Sync | Expect::InternalSync);
            let sync = turn.expected.iter().position(is_sync);
            if sync.is_none() {
                self.mode = Mode::Skipping;
                turn.is_batch_open = true;
            }
            turn.reprepared = None;
            let skipped: Vec<_> =
                turn.expected.drain(..sync.unwrap_or(turn.expected.len())).collect();
            for (at, expect) in skipped.into_iter().enumerate().rev() {
                match expect {
                    Expect::Failure(replacement) if at == 0 && is_unknown_name => {
                        replacement.put(out);
                        is_forwarded = false;
                    }
                    expect => self.undo(expect, at == 0, backend, out),
                }
            }
        }
        // A procedure may have committed before it failed.
        self.report_writes(out);
        is_forwarded
    }

    /// Undoes the bookkeeping for a message that `has_failed`, or else has been skipped.
    fn undo(
        &mut self,
        expect: Expect,
        has_failed: bool,
        backend: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        match expect {
            Expect::Parse { name, id, replaced, .. } => {
                let previous = replaced.filter(|_| !has_failed);
                if self.statements.get_exact(&name, id).is_some() {
                    self.statements.remove(&name);
                    if let Some(previous) = previous {
                        self.restore(&name, previous);
                    }
                } else if let Some(place) =
                    self.turn.expected.iter_mut().find_map(|later| later.displaced(id))
                {
                    *place = previous;
                }
                self.report_statement(&name, out);
            }
            Expect::CloseStatement { name, closed: Some(closed) } => self.restore(&name, closed),
            Expect::Internal(stale) => backend.stale.extend(stale),
            Expect::Describe { name, id, origin: DescribeOrigin::Parsed { backend_id, .. } } => {
                backend.stale.extend((!name.is_empty()).then(|| statement_name(backend_id)));
                self.on_parse_done(&name, id, out);
            }
            _ => {}
        }
    }

    /// Puts a statement back. If its own Parse was skipped too, that is undone next.
    fn restore(&mut self, name: &[u8], mut statement: Box<PreparedStatement>) {
        statement.pending = None;
        // A later Query has ended the unnamed statement.
        if !name.is_empty()
            || !self.turn.expected.iter().any(|later| matches!(later, Expect::Query { .. }))
        {
            self.statements.restore(name.into(), statement);
        }
    }

    /// The Parse of the statement `id` has been answered.
    fn on_parse_done(&mut self, name: &[u8], id: u64, out: &mut Vec<u8>) {
        if let Some(statement) = self.statements.get_exact(name, id) {
            statement.pending = None;
        }
        self.report_statement(name, out);
    }
}
