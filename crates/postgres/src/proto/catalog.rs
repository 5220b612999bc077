//! What the names in a database stand for. A name counts as the worst of all objects that have it,
//! in any schema and with any arguments, so no search path or type can make an analysis wrong.

use std::collections::HashMap;

use super::analyze::Analyzer;
use super::{Analysis, Effects, SequenceSet};
use crate::proto::wire::TableSet;

/// How deep functions, triggers and views are followed into one another.
const MAX_ROUNDS: usize = 64;

#[derive(Default)]
pub struct Catalog {
    /// A number that differs between any two catalogs. It is 0 for the empty, default one.
    pub version: u64,
    /// The sequences that defaults, triggers, views and the like may call `currval` on.
    pub currvals: SequenceSet,
    /// The sequences that functions may call `currval` on. These pin nobody until one is called.
    pub function_currvals: SequenceSet,
    names: HashMap<Box<[u8]>, NameInfo>,
}

#[derive(Default)]
pub(super) struct NameInfo {
    pub is_keyword: bool,
    pub relation: Option<RelationKind>,
    pub function: Option<Volatility>,
    /// The name is a type that may read `now` from a string.
    pub is_temporal: bool,
    /// The name may run code that is not immutable with no visible call, as an operator does.
    pub is_impure: bool,
    /// The effects of each [`NameUsage`].
    effects: Option<Box<[Effects; 4]>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RelationKind {
    Plain,
    /// A table whose writes may reach others, by a trigger, a rule, a foreign key or inheritance.
    Cascading,
    /// A relation that is not an ordinary table, or that has row security.
    Opaque,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

/// A use of a name that can run stored code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NameUsage {
    Call,
    Mention,
    Write,
    /// A write that fills in the table's defaults.
    Default,
}

impl Catalog {
    pub const QUERY: &str = include_str!("catalog.sql");

    /// Builds a catalog from the rows of [`Self::QUERY`].
    pub fn new<'a>(rows: impl Iterator<Item = [&'a [u8]; 3]>) -> Self {
        let mut catalog = Self { version: fastrand::u64(1..), ..Self::default() };
        let mut bodies = Vec::new();
        for [kind, name, body] in rows {
            let info = catalog.names.entry(name.into()).or_default();
            let relation = info.relation;
            let function = info.function;
            match kind {
                b"k" => info.is_keyword = true,
                b"r" => info.relation = relation.max(Some(RelationKind::Plain)),
                b"e" => info.relation = relation.max(Some(RelationKind::Cascading)),
                b"u" => info.relation = Some(RelationKind::Opaque),
                b"i" => info.function = function.max(Some(Volatility::Immutable)),
                b"s" => info.function = function.max(Some(Volatility::Stable)),
                b"v" => info.function = Some(Volatility::Volatile),
                b"t" => info.is_temporal = true,
                b"C" => bodies.push((name, NameUsage::Call, body)),
                b"M" => bodies.push((name, NameUsage::Mention, body)),
                b"W" => bodies.push((name, NameUsage::Write, body)),
                b"D" => bodies.push((name, NameUsage::Default, body)),
                _ => info.is_impure = true,
            }
        }
        // Other bodies name a sequence by its table, so the defaults must be known first.
        bodies.sort_by_key(|&(_, usage, _)| usage != NameUsage::Default);
        for _ in 0..MAX_ROUNDS {
            let mut has_changed = false;
            for &(name, usage, body) in &bodies {
                has_changed |= catalog.analyze_body(name, usage, body);
            }
            if !has_changed {
                break;
            }
        }
        catalog
    }

    /// Whether the catalog has been read from the database.
    pub fn is_loaded(&self) -> bool {
        self.version != 0
    }

    /// Analyzes the text of a Query or a Parse.
    pub fn analyze(&self, sql: &[u8]) -> Analysis {
        Analyzer::statements(self, sql)
    }

    pub(super) fn lookup(&self, name: &[u8]) -> &NameInfo {
        static NONE: NameInfo = NameInfo {
            is_keyword: false,
            relation: None,
            function: None,
            is_temporal: false,
            is_impure: false,
            effects: None,
        };
        self.names.get(name).unwrap_or(&NONE)
    }

    /// Adds the effects of one stored body to its name, and returns whether they have changed.
    fn analyze_body(&mut self, name: &[u8], usage: NameUsage, body: &[u8]) -> bool {
        let known = self.lookup(name).effects(usage).cloned().unwrap_or_default();
        let mut effects = known.clone();
        effects.merge(&Analyzer::body(self, body, 0));
        match usage {
            NameUsage::Call => self.function_currvals.add(&effects.stored_currvals),
            _ => self.currvals.add(&effects.stored_currvals),
        }
        let Some(info) = self.names.get_mut(name) else { return false };
        // Every call of a volatile function is assumed to write anyway.
        if info.function == Some(Volatility::Volatile) && usage == NameUsage::Call {
            effects.writes = TableSet::NONE;
            effects.is_uncertain = false;
        }
        let has_changed = effects != known;
        if has_changed {
            info.effects.get_or_insert_default()[usage as usize] = effects;
        }
        has_changed
    }
}

impl NameInfo {
    pub fn effects(&self, usage: NameUsage) -> Option<&Effects> {
        self.effects.as_ref().map(|by_usage| &by_usage[usage as usize])
    }
}
