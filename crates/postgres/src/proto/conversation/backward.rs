//! From a backend to its client.

use bytes::{Buf, BytesMut};
use farspan_model::codec::Malformed;

use super::{
    DescribeOrigin, Expect, PoolMessageLevel, PreparedStatement, ProtocolMode, ProtocolState,
};
use crate::proto::mirror::{BackendStatement, statement_name};
use crate::proto::wire::{Error, FieldReader, Message, PoolMessage, put};
use crate::proto::{BackendState, MAX_RESULT, SessionEffect, digest};

const UNEXPECTED: Malformed = Malformed("it has sent a message that was not expected");

impl ProtocolState {
    /// Passes on all that has come.
    pub fn on_backend_data(
        &mut self,
        input: &mut BytesMut,
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        loop {
            let count = input.len().min(self.turn.backend_remaining);
            out.extend_from_slice(&input[..count]);
            self.capture.take_if(|all| all.len() + self.turn.backend_remaining > MAX_RESULT);
            self.capture.iter_mut().for_each(|all| all.extend_from_slice(&input[..count]));
            input.advance(count);
            self.turn.backend_remaining -= count;
            let Some(message) = Message::peek(input)? else { return Ok(()) };
            let length = message.length;
            if matches!(message.tag, b'D' | b'd' | b'V') {
                self.turn.backend_remaining = length;
            } else if Message::peek_complete(input)?.is_none() {
                return Ok(());
            } else if self.on_message(message, mirror, out)? {
                self.turn.backend_remaining = length;
            } else {
                input.advance(length);
            }
        }
    }

    /// Passes on a notification or a report of a setting. A notification that the client has sent
    /// itself gets the process ID that the client knows as its own.
    pub fn put_async(&self, message: Message<'_>, mirror: &BackendState, out: &mut Vec<u8>) {
        match message.body.strip_prefix(&mirror.process_id.to_be_bytes()) {
            Some(rest) if message.tag == b'A' => {
                put(out, b'A', &[&self.process_id.to_be_bytes(), rest])
            }
            _ => message.put(out),
        }
    }

    /// Returns whether the client is to get it.
    fn on_message(
        &mut self,
        message: Message<'_>,
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        let Message { tag, body, .. } = message;
        if matches!(tag, b'N' | b'A' | b'S' | b'E') {
            self.capture = None;
        }
        match (tag, self.turn.expected.front()) {
            (b'N' | b'H' | b'c', _) | (b'T' | b'I', Some(Expect::Query(_))) => {}
            (b'A', _) => {
                self.put_async(message, mirror, out);
                return Ok(false);
            }
            (b'C', Some(Expect::InternalQuery)) => return Ok(false),
            (b'E', Some(Expect::InternalQuery)) if !Error::decode(body).is_fatal => {
                return Err(Malformed("it has refused DISCARD SEQUENCES or BEGIN"));
            }
            (b'S', _) => {
                self.turn.effects.mark_session(SessionEffect::Possible);
                mirror.on_parameter(body)?;
            }
            (b'E', _) => return Ok(self.on_error(Error::decode(body), mirror, out)),
            (b'G', Some(Expect::Query(_) | Expect::Reply)) => self.mode = ProtocolMode::CopyIn,
            (b'C', Some(Expect::Query(_))) => {
                self.on_command_complete(FieldReader(body).cstr()?, mirror, out)
            }
            (b't', Some(Expect::Describe { name, id, purpose })) => {
                self.statements
                    .get(name)
                    .filter(|it| it.id == *id)
                    .into_iter()
                    .for_each(|it| it.set_param_types(body));
                return Ok(matches!(purpose, DescribeOrigin::Client));
            }
            _ => return self.on_final_reply(message, mirror, out),
        }
        Ok(true)
    }

    /// For the last reply to a message.
    fn on_final_reply(
        &mut self,
        Message { tag, body, .. }: Message<'_>,
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        match (tag, self.turn.expected.pop_front().ok_or(UNEXPECTED)?) {
            (b'1' | b'3', Expect::Internal(_) | Expect::Alias)
            | (b'Z', Expect::InternalSync | Expect::InternalQuery) => return Ok(false),
            (b'1', Expect::Parse { key: Some(key), .. }) => {
                self.turn.parsed.extend((self.turn.parsed.len() < 1024).then_some(key))
            }
            (b'1', Expect::Parse { name, id, .. }) => {
                mirror.unnamed = Some(BackendStatement { id, shape: None, last_used: 0 });
                self.on_parse_done(&name, id, out);
            }
            (b'3', Expect::Close(name, _)) => {
                name.into_iter().for_each(|name| self.report_statement(&name, out))
            }
            (b'T' | b'n', Expect::Describe { name, id, purpose }) => {
                let columns =
                    digest(&[&if tag == b'T' { FieldReader(body).columns()? } else { Vec::new() }]);
                let shape = columns.first_chunk().map(|&start| u64::from_be_bytes(start) | 1);
                let mut statement = self.statements.get(&name).filter(|it| it.id == id);
                statement.iter_mut().for_each(|it| it.shape = it.shape.or(shape));
                if let DescribeOrigin::Parsed { slot: id, salt } = purpose {
                    let slot = BackendStatement { id, shape, last_used: 0 };
                    match statement {
                        _ if name.is_empty() => mirror.unnamed = Some(slot),
                        Some(statement) => mirror.insert(statement.key(&salt), slot),
                        None => mirror.stale.push(statement_name(id)),
                    }
                }
                self.on_parse_done(&name, id, out);
                return Ok(matches!(purpose, DescribeOrigin::Client));
            }
            (b'C', Expect::Reply) => {
                self.on_command_complete(FieldReader(body).cstr()?, mirror, out)
            }
            (b'2' | b'T' | b'n' | b'I' | b's', Expect::Reply) => {}
            (b'Z', expect @ (Expect::Sync | Expect::Query(_))) => {
                matches!(expect, Expect::Query(true)).then(|| self.report_statement(b"", out));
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
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        match command {
            // It is in one again if it has chained the next, which the next ReadyForQuery says.
            b"COMMIT" | b"ROLLBACK" | b"PREPARE TRANSACTION" => {
                self.turn.is_in_transaction = false;
                self.on_transaction_end();
            }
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
                mirror.clear_statements();
                self.statements.remove_named();
                (self.pool_messages == PoolMessageLevel::All)
                    .then(|| PoolMessage::DeallocateAll.put(out));
            }
            _ => {}
        }
        self.report_writes(out);
    }

    fn on_transaction_end(&mut self) {
        self.sequences.on_transaction_end(&self.turn.effects);
    }

    /// The next message may tell the client that its writes have been committed.
    fn report_writes(&mut self, out: &mut Vec<u8>) {
        let turn = &mut self.turn;
        if !turn.is_in_transaction && turn.written != turn.effects.writes {
            turn.written = turn.effects.writes;
            (self.pool_messages > PoolMessageLevel::None)
                .then(|| PoolMessage::Wrote(turn.written).put(out));
        }
    }

    /// Returns whether the client is to get it.
    fn on_error(&mut self, error: Error, mirror: &mut BackendState, out: &mut Vec<u8>) -> bool {
        let turn = &mut self.turn;
        let mut is_shown = true;
        self.has_had_fatal |= error.is_fatal;
        // A stand-in for DEALLOCATE may be left, or a function may have removed the pool's statements.
        mirror.is_dirty |= !std::mem::take(&mut turn.deallocating).is_empty()
            || error.code == "26000"
                && error.message.contains("farspan_")
                && !matches!(turn.expected.front(), Some(Expect::Failure(_)));
        if self.mode == ProtocolMode::CopyIn {
            self.mode = ProtocolMode::Normal;
        }
        if matches!(turn.expected.front(), Some(Expect::Alias)) && !error.is_fatal {
            turn.expected.pop_front();
            return false;
        }
        if !matches!(turn.expected.front(), None | Some(Expect::Sync | Expect::Query(_))) {
            let is_sync = |expect: &Expect| matches!(expect, Expect::Sync | Expect::InternalSync);
            let sync = turn.expected.iter().position(is_sync);
            if sync.is_none() {
                (self.mode, turn.is_batch_open) = (ProtocolMode::Skipping, true);
            }
            turn.reprepared = None;
            let skipped: Vec<_> =
                turn.expected.drain(..sync.unwrap_or(turn.expected.len())).collect();
            for (at, expect) in skipped.into_iter().enumerate().rev() {
                match expect {
                    Expect::Failure(own) if at == 0 && error.code == "26000" => {
                        own.put(out);
                        is_shown = false;
                    }
                    expect => self.undo(expect, at == 0, mirror, out),
                }
            }
        }
        // A procedure may have committed before it failed.
        self.report_writes(out);
        is_shown
    }

    /// For a message that `has_failed`, or else has been skipped.
    fn undo(
        &mut self,
        expect: Expect,
        has_failed: bool,
        mirror: &mut BackendState,
        out: &mut Vec<u8>,
    ) {
        match expect {
            Expect::Parse { name, id, replaced, .. } => {
                let previous = replaced.filter(|_| !has_failed);
                if self.statements.get(&name).is_some_and(|it| it.id == id) {
                    self.statements.remove(&name);
                    previous.into_iter().for_each(|it| self.restore(&name, it));
                } else if let Some(place) =
                    self.turn.expected.iter_mut().find_map(|later| later.displaced(id))
                {
                    *place = previous;
                }
                self.report_statement(&name, out);
            }
            Expect::Close(Some(name), Some(closed)) => self.restore(&name, closed),
            Expect::Internal(stale) => mirror.stale.extend(stale),
            Expect::Describe { name, id, purpose: DescribeOrigin::Parsed { slot, .. } } => {
                mirror.stale.extend((!name.is_empty()).then(|| statement_name(slot)));
                self.on_parse_done(&name, id, out);
            }
            _ => {}
        }
    }

    /// If its own Parse has been skipped too, that is taken back next.
    fn restore(&mut self, name: &[u8], mut statement: Box<PreparedStatement>) {
        statement.pending = None;
        // A later Query has ended the unnamed one.
        if !name.is_empty()
            || !self.turn.expected.iter().any(|later| matches!(later, Expect::Query(_)))
        {
            self.statements.restore(name.into(), statement);
        }
    }

    /// The Parse of the statement `id` has been answered.
    fn on_parse_done(&mut self, name: &[u8], id: u64, out: &mut Vec<u8>) {
        self.statements
            .get(name)
            .filter(|it| it.id == id)
            .into_iter()
            .for_each(|it| it.pending = None);
        self.report_statement(name, out);
    }
}

impl Expect {
    /// Where it keeps the statement `id`, to put that back if its own message is skipped.
    fn displaced(&mut self, id: u64) -> Option<&mut Option<Box<PreparedStatement>>> {
        let (Self::Parse { replaced: place, .. } | Self::Close(_, place)) = self else {
            return None;
        };
        Some(place).filter(|place| place.as_ref().is_some_and(|it| it.id == id))
    }
}
