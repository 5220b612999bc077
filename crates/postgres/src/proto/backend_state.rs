//! What a backend is known to have. Clients share a prepared statement there if they have given it
//! the same text, parameter types and settings.

use std::collections::{BTreeMap, HashMap};

use farspan_model::codec::Malformed;

use crate::proto::wire::{Digest, FieldReader};

/// Beyond this many statements, the least recently used is closed.
const MAX_STATEMENTS: usize = 1024;
const MAX_REPORTED: usize = 256;

#[derive(Default)]
pub struct BackendState {
    /// The settings that the backend has reported by ParameterStatus.
    pub reported: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The backend may have state that is not tracked here, so it must serve no other client.
    pub is_dirty: bool,
    /// The process ID in the backend's BackendKeyData.
    pub process_id: u32,
    /// Identifies the client whose sequence values the backend has. It matches no client if several
    /// have used the backend since DISCARD SEQUENCES, and is `None` before the first.
    pub(super) client_tag: Option<u64>,
    /// The unnamed statement, under the `id` of a client's statement, if it is known.
    pub(super) unnamed: Option<BackendStatement>,
    /// The names of statements that are to be closed.
    pub(super) stale: Vec<Vec<u8>>,
    named: HashMap<Digest, BackendStatement>,
    uses: u64,
}

#[derive(Clone, Copy)]
pub(super) struct BackendStatement {
    pub id: u64,
    /// A digest of the result's columns.
    pub shape: Option<u64>,
    pub last_used: u64,
}

impl BackendState {
    /// A simple query takes the place of the unnamed statement.
    pub fn on_query(&mut self) {
        self.unnamed = None;
    }

    pub fn on_parameter(&mut self, body: &[u8]) -> Result<(), Malformed> {
        let mut fields = FieldReader(body);
        self.reported.insert(fields.cstr()?.into(), fields.cstr()?.into());
        if self.reported.len() <= MAX_REPORTED {
            Ok(())
        } else {
            Err(Malformed("it reports over 256 settings"))
        }
    }

    /// Whether the server may read a backslash in `sql` differently from the lexer here.
    pub(super) fn may_misparse(&self, sql: &[u8]) -> bool {
        sql.contains(&b'\\')
            && self
                .reported
                .get(&b"standard_conforming_strings"[..])
                .is_some_and(|value| value != b"on")
    }

    pub(super) fn find(&mut self, key: &Digest) -> Option<BackendStatement> {
        self.uses += 1;
        self.named.get_mut(key).map(|statement| {
            statement.last_used = self.uses;
            *statement
        })
    }

    pub(super) fn insert(&mut self, key: Digest, statement: BackendStatement) {
        let replaced =
            self.named.insert(key, BackendStatement { last_used: self.uses + 1, ..statement });
        self.stale.extend(replaced.map(|replaced| statement_name(replaced.id)));
        if self.named.len() > MAX_STATEMENTS
            && let Some((&oldest, _)) =
                self.named.iter().min_by_key(|(_, statement)| statement.last_used)
        {
            self.stale
                .extend(self.named.remove(&oldest).map(|statement| statement_name(statement.id)));
        }
    }

    /// Marks every named statement to be closed.
    pub(super) fn evict_all(&mut self) {
        self.stale.extend(self.named.drain().map(|(_, statement)| statement_name(statement.id)));
    }

    pub(super) fn clear_statements(&mut self) {
        self.named.clear();
        self.stale.clear();
    }
}

/// The name that the pool gives a statement on a backend.
pub(super) fn statement_name(id: u64) -> Vec<u8> {
    format!("farspan_{id:x}").into()
}
