//! The statements that one client has prepared.

use std::collections::HashMap;

use crate::proto::wire::{Digest, Error, FieldReader};
use crate::proto::{Analysis, Catalog, digest, statement_identity};

const MAX_COUNT: usize = 1 << 16;
const MAX_BYTES: usize = 128 << 20;
/// What one costs beyond its text.
const OVERHEAD: usize = 512;

#[derive(Default)]
pub(super) struct Statements {
    by_name: HashMap<Box<[u8]>, Box<PreparedStatement>>,
    bytes: usize,
}

pub(super) struct PreparedStatement {
    pub id: u64,
    /// Its text, a zero and the types of its parameters.
    pub body: Vec<u8>,
    /// A digest of its result's columns, once a backend has described them.
    pub shape: Option<u64>,
    /// The batch that has its Parse, until that is answered.
    pub pending: Option<u64>,
    cost: usize,
    digest: Option<Digest>,
    /// With the serial of the catalog that gave it.
    analysis: Option<(u64, Analysis)>,
}

impl Statements {
    pub fn get(&mut self, name: &[u8]) -> Option<&mut PreparedStatement> {
        self.by_name.get_mut(name).map(|it| &mut **it)
    }

    /// Returns the one that it replaces.
    pub fn insert(
        &mut self,
        name: &[u8],
        statement: Box<PreparedStatement>,
    ) -> Result<Option<Box<PreparedStatement>>, Error> {
        let replaced = self.remove(name);
        self.restore(name.into(), statement);
        match self.by_name.len() > MAX_COUNT || self.bytes > MAX_BYTES {
            true => Err(Error::fatal(
                "54000",
                "a session may have 65,536 prepared statements, of 128 MiB in all",
            )),
            false => Ok(replaced),
        }
    }

    /// Unless the name has been taken since.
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

    /// Those of the named statements.
    pub fn names(&self) -> Vec<Vec<u8>> {
        self.by_name.keys().filter(|name| !name.is_empty()).map(|name| name.to_vec()).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl PreparedStatement {
    pub fn new(body: &[u8], shape: Option<u64>) -> Box<Self> {
        let (pending, digest, analysis) = Default::default();
        Box::new(Self {
            id: fastrand::u64(..),
            body: body.into(),
            shape,
            pending,
            cost: body.len() + OVERHEAD,
            digest,
            analysis,
        })
    }

    pub fn analysis(&mut self, catalog: &Catalog) -> &Analysis {
        self.analysis.take_if(|(serial, _)| *serial != catalog.version);
        &self.analysis.get_or_insert_with(|| (catalog.version, catalog.analyze(text(&self.body)))).1
    }

    /// What it goes by on a backend, under the settings that `salt` stands for.
    pub fn key(&mut self, salt: &Digest) -> Digest {
        key(self.digest.get_or_insert_with(|| digest(&[&self.body])), salt)
    }

    pub fn identity(&self) -> Digest {
        statement_identity(&self.body, self.shape)
    }

    /// From a ParameterDescription. The server keeps the types that it has first inferred, so every
    /// other backend must be told them.
    pub fn set_param_types(&mut self, types: &[u8]) {
        self.body.truncate(text(&self.body).len() + 1);
        self.body.extend_from_slice(types);
        self.digest = None;
    }
}

pub(super) fn key(body: &Digest, salt: &Digest) -> Digest {
    std::array::from_fn(|at| body[at] ^ salt[at])
}

/// Of a Parse's body, or a Query's.
pub(super) fn text(body: &[u8]) -> &[u8] {
    FieldReader(body).cstr().unwrap_or(body)
}
