//! The statements that one client has prepared.

use std::collections::HashMap;

use crate::proto::wire::{Digest, ErrorResponse, FieldReader, sqlstate};
use crate::proto::{Analysis, Catalog, digest, statement_identity};

const MAX_COUNT: usize = 1 << 16;
const MAX_BYTES: usize = 128 << 20;
/// The bytes that a statement is charged beyond its text.
const OVERHEAD: usize = 512;

#[derive(Default)]
pub(super) struct Statements {
    by_name: HashMap<Box<[u8]>, Box<PreparedStatement>>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct PreparedStatement {
    pub id: u64,
    /// The SQL text, a zero byte and the types of the parameters.
    pub body: Vec<u8>,
    /// A digest of the result's columns, once a backend has described them.
    pub shape: Option<u64>,
    /// The batch of the statement's Parse, until that is answered.
    pub pending: Option<u64>,
    cost: usize,
    digest: Option<Digest>,
    analysis: Option<Analysis>,
}

impl Statements {
    pub fn get(&mut self, name: &[u8]) -> Option<&mut PreparedStatement> {
        self.by_name.get_mut(name).map(|statement| &mut **statement)
    }

    /// The statement `name`, unless it has been replaced since it had `id`.
    pub fn get_exact(&mut self, name: &[u8], id: u64) -> Option<&mut PreparedStatement> {
        self.get(name).filter(|statement| statement.id == id)
    }

    /// Returns the statement that is replaced, if any.
    pub fn insert(
        &mut self,
        name: &[u8],
        statement: Box<PreparedStatement>,
    ) -> Result<Option<Box<PreparedStatement>>, ErrorResponse> {
        let replaced = self.remove(name);
        self.restore(name.into(), statement);
        if self.by_name.len() > MAX_COUNT || self.bytes > MAX_BYTES {
            let why = "a session may have 65,536 prepared statements, of 128 MiB in all";
            return Err(ErrorResponse::fatal(sqlstate::PROGRAM_LIMIT_EXCEEDED, why));
        }
        Ok(replaced)
    }

    /// Puts a statement back, unless its name has been taken since.
    pub fn restore(&mut self, name: Box<[u8]>, statement: Box<PreparedStatement>) {
        self.by_name.entry(name).or_insert_with(|| {
            self.bytes += statement.cost;
            statement
        });
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Box<PreparedStatement>> {
        self.by_name.remove(name).inspect(|statement| self.bytes -= statement.cost)
    }

    pub fn remove_named(&mut self) {
        self.by_name.retain(|name, _| name.is_empty());
        self.bytes = self.by_name.values().map(|statement| statement.cost).sum();
    }

    pub fn names(&self) -> Vec<Vec<u8>> {
        self.by_name.keys().filter(|name| !name.is_empty()).map(|name| name.to_vec()).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl PreparedStatement {
    pub fn new(body: &[u8], shape: Option<u64>) -> Box<Self> {
        let id = fastrand::u64(..);
        let cost = body.len() + OVERHEAD;
        Box::new(Self { id, body: body.into(), shape, cost, ..Self::default() })
    }

    pub fn analysis(&mut self, catalog: &Catalog) -> &Analysis {
        self.analysis.take_if(|analysis| analysis.catalog_version != catalog.version);
        self.analysis.get_or_insert_with(|| catalog.analyze(text(&self.body)))
    }

    /// The key under which clients with the settings `salt` share the statement on a backend.
    pub fn key(&mut self, salt: &Digest) -> Digest {
        key(self.digest.get_or_insert_with(|| digest(&[&self.body])), salt)
    }

    pub fn identity(&self) -> Digest {
        statement_identity(&self.body, self.shape)
    }

    /// Records the types of a ParameterDescription. The server keeps the types that it first
    /// inferred, so every other backend must be given the same.
    pub fn set_param_types(&mut self, types: &[u8]) {
        self.body.truncate(text(&self.body).len() + 1);
        self.body.extend_from_slice(types);
        self.digest = None;
    }
}

pub(super) fn key(body: &Digest, salt: &Digest) -> Digest {
    std::array::from_fn(|at| body[at] ^ salt[at])
}

/// The SQL text in the body of a Parse or a Query.
pub(super) fn text(body: &[u8]) -> &[u8] {
    FieldReader(body).cstr().unwrap_or(body)
}
