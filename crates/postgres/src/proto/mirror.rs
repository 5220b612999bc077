//! What a backend is known to have. Clients share a prepared statement there if they have given it
//! the same text, types and settings.

use std::collections::{BTreeMap, HashMap};

use farspan_model::codec::Malformed;

use crate::proto::wire::{Digest, FieldReader};

/// Past it, the one that has gone unused for longest is closed.
const MAX_STATEMENTS: usize = 1024;
const MAX_REPORTED: usize = 256;

#[derive(Default)]
pub struct BackendState {
    /// By ParameterStatus.
    pub reported: BTreeMap<Vec<u8>, Vec<u8>>,
    /// It may have something that is not known here, and must serve no other client.
    pub is_dirty: bool,
    /// From its BackendKeyData.
    pub process_id: u32,
    /// The mark of the client that has had it since it last forgot its sequences' values. It is no
    /// client's if several have. Absent until the first.
    pub(super) client_tag: Option<u64>,
    /// Its `id` is that of a client's statement. Absent if it may be anyone's.
    pub(super) unnamed: Option<BackendStatement>,
    /// The names of statements that are to be closed.
    pub(super) stale: Vec<Vec<u8>>,
    named: HashMap<Digest, BackendStatement>,
    uses: u64,
}

#[derive(Clone, Copy)]
pub(super) struct BackendStatement {
    pub id: u64,
    /// A digest of its result's columns.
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

    /// Whether the server may read a backslash in `sql` otherwise than it is judged.
    pub(super) fn may_misparse(&self, sql: &[u8]) -> bool {
        sql.contains(&b'\\')
            && self
                .reported
                .get(&b"standard_conforming_strings"[..])
                .is_some_and(|value| value != b"on")
    }

    pub(super) fn find(&mut self, key: &Digest) -> Option<BackendStatement> {
        self.uses += 1;
        self.named.get_mut(key).map(|slot| {
            slot.last_used = self.uses;
            *slot
        })
    }

    pub(super) fn insert(&mut self, key: Digest, slot: BackendStatement) {
        self.stale.extend(
            self.named
                .insert(key, BackendStatement { last_used: self.uses + 1, ..slot })
                .map(|replaced| statement_name(replaced.id)),
        );
        if self.named.len() > MAX_STATEMENTS
            && let Some((&oldest, _)) = self.named.iter().min_by_key(|(_, slot)| slot.last_used)
        {
            self.stale.extend(self.named.remove(&oldest).map(|slot| statement_name(slot.id)));
        }
    }

    /// Has every named statement closed.
    pub(super) fn evict_all(&mut self) {
        self.stale.extend(self.named.drain().map(|(_, slot)| statement_name(slot.id)));
    }

    pub(super) fn clear_statements(&mut self) {
        self.named.clear();
        self.stale.clear();
    }
}

/// What a named statement is called on a backend.
pub(super) fn statement_name(id: u64) -> Vec<u8> {
    format!("farspan_{id:x}").into()
}
