//! What a database's names stand for. A name counts as the worst of all that have it, in any schema
//! and with any arguments, so no search path and no type can make a verdict wrong.

use std::collections::HashMap;

use super::classify::Analyzer;
use super::{Analysis, Effects, SequenceSet};
use crate::proto::wire::TableSet;

/// How deep functions, triggers and views are followed into one another.
const MAX_ROUNDS: usize = 64;

#[derive(Default)]
pub struct Catalog {
    /// Differs between any two that were read.
    pub version: u64,
    /// The sequences that defaults, triggers, views and the like may ask `currval` about.
    pub currvals: SequenceSet,
    /// The same for functions, which nobody may ever call.
    pub function_currvals: SequenceSet,
    names: HashMap<Box<[u8]>, NameInfo>,
}

#[derive(Default)]
pub(super) struct NameInfo {
    pub is_keyword: bool,
    pub relation: Option<RelationKind>,
    pub function: Option<Volatility>,
    /// A type that may read `now` from a text.
    pub is_temporal: bool,
    /// It may run what is not immutable with no call to be seen, as an operator does.
    pub is_impure: bool,
    /// For each [`NameUsage`].
    effects: Option<Box<[Effects; 4]>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RelationKind {
    Plain,
    /// A table whose writes may reach others, by a trigger, a rule, a foreign key or inheritance.
    Cascading,
    /// No ordinary table, or one with row security.
    Opaque,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

/// When a name runs other statements.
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

    /// From the rows of [`Self::QUERY`].
    pub fn new<'a>(rows: impl Iterator<Item = [&'a [u8]; 3]>) -> Self {
        let mut catalog = Self { version: fastrand::u64(1..), ..Self::default() };
        let mut bodies = Vec::new();
        for [kind, name, body] in rows {
            let facts = catalog.names.entry(name.into()).or_default();
            let relation = facts.relation;
            let function = facts.function;
            match kind {
                b"k" => facts.is_keyword = true,
                b"r" => facts.relation = relation.max(Some(RelationKind::Plain)),
                b"e" => facts.relation = relation.max(Some(RelationKind::Cascading)),
                b"u" => facts.relation = Some(RelationKind::Opaque),
                b"i" => facts.function = function.max(Some(Volatility::Immutable)),
                b"s" => facts.function = function.max(Some(Volatility::Stable)),
                b"v" => facts.function = Some(Volatility::Volatile),
                b"t" => facts.is_temporal = true,
                b"C" => bodies.push((name, NameUsage::Call, body)),
                b"M" => bodies.push((name, NameUsage::Mention, body)),
                b"W" => bodies.push((name, NameUsage::Write, body)),
                b"D" => bodies.push((name, NameUsage::Default, body)),
                _ => facts.is_impure = true,
            }
        }
        // Other bodies name a sequence by its table, so the defaults must be known first.
        bodies.sort_by_key(|&(_, occasion, _)| occasion != NameUsage::Default);
        for _ in 0..MAX_ROUNDS {
            if bodies
                .iter()
                .filter(|&&(name, occasion, body)| catalog.analyze_body(name, occasion, body))
                .count()
                == 0
            {
                break;
            }
        }
        catalog
    }

    /// `sql` is the text of a Query or a Parse.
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

    /// Returns whether that was news.
    fn analyze_body(&mut self, name: &[u8], occasion: NameUsage, body: &[u8]) -> bool {
        let known = self.lookup(name).effects(occasion).cloned().unwrap_or_default();
        let mut effects = known.clone();
        effects.merge(&Analyzer::body(self, body, 0));
        match occasion {
            NameUsage::Call => self.function_currvals.add(&effects.stored_currvals),
            _ => self.currvals.add(&effects.stored_currvals),
        }
        let facts = self.names.get_mut(name).filter(|facts| {
            // That much is known of it anyway.
            if facts.function == Some(Volatility::Volatile) && occasion == NameUsage::Call {
                (effects.writes, effects.is_uncertain) = (TableSet::NONE, false);
            }
            effects != known
        });
        facts
            .map(|facts| facts.effects.get_or_insert_default()[occasion as usize] = effects)
            .is_some()
    }
}

impl NameInfo {
    pub fn effects(&self, occasion: NameUsage) -> Option<&Effects> {
        self.effects.as_ref().map(|all| &all[occasion as usize])
    }
}
