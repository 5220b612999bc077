//! What a database's names stand for. A name counts as the worst of all that have it, in any schema
//! and with any arguments, so no search path and no type can make a verdict wrong.

use std::collections::HashMap;

use farspan_wire::postgres::Footprint;

use super::judge::Walk;
use super::{Effects, SequenceSet, Verdict};

/// How deep functions, triggers and views are followed into one another.
const MAX_ROUNDS: usize = 64;

#[derive(Default)]
pub struct Catalog {
    /// Differs between any two that were read.
    pub serial: u64,
    /// The sequences that defaults, triggers, views and the like may ask `currval` about.
    pub recalled: SequenceSet,
    /// The same for functions, which nobody may ever call.
    pub recalled_by_functions: SequenceSet,
    names: HashMap<Box<[u8]>, Facts>,
}

#[derive(Default)]
pub(super) struct Facts {
    pub is_keyword: bool,
    pub relation: Option<Relation>,
    pub function: Option<Function>,
    /// A type that may read `now` from a text.
    pub is_temporal: bool,
    /// It may run what is not immutable with no call to be seen, as an operator does.
    pub is_tainted: bool,
    /// For each [`Occasion`].
    effects: Option<Box<[Effects; 4]>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Relation {
    Plain,
    /// A table whose writes may reach others, by a trigger, a rule, a foreign key or inheritance.
    Entangled,
    /// No ordinary table, or one with row security.
    Opaque,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Function {
    Immutable,
    Varying,
    Writing,
}

/// When a name runs other statements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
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
        let mut catalog = Self { serial: fastrand::u64(1..), ..Self::default() };
        let mut bodies = Vec::new();
        for [kind, name, body] in rows {
            let facts = catalog.names.entry(name.into()).or_default();
            let (relation, function) = (facts.relation, facts.function);
            match kind {
                b"k" => facts.is_keyword = true,
                b"r" => facts.relation = relation.max(Some(Relation::Plain)),
                b"e" => facts.relation = relation.max(Some(Relation::Entangled)),
                b"u" => facts.relation = Some(Relation::Opaque),
                b"i" => facts.function = function.max(Some(Function::Immutable)),
                b"s" => facts.function = function.max(Some(Function::Varying)),
                b"v" => facts.function = Some(Function::Writing),
                b"t" => facts.is_temporal = true,
                b"C" => bodies.push((name, Occasion::Call, body)),
                b"M" => bodies.push((name, Occasion::Mention, body)),
                b"W" => bodies.push((name, Occasion::Write, body)),
                b"D" => bodies.push((name, Occasion::Default, body)),
                _ => facts.is_tainted = true,
            }
        }
        // Other bodies name a sequence by its table, so the defaults must be known first.
        bodies.sort_by_key(|&(_, occasion, _)| occasion != Occasion::Default);
        for _ in 0..MAX_ROUNDS {
            if bodies
                .iter()
                .filter(|&&(name, occasion, body)| catalog.learn(name, occasion, body))
                .count()
                == 0
            {
                break;
            }
        }
        catalog
    }

    /// `sql` is the text of a Query or a Parse.
    pub fn judge(&self, sql: &[u8]) -> Verdict {
        Walk::statements(self, sql)
    }

    pub(super) fn facts(&self, name: &[u8]) -> &Facts {
        static NONE: Facts = Facts {
            is_keyword: false,
            relation: None,
            function: None,
            is_temporal: false,
            is_tainted: false,
            effects: None,
        };
        self.names.get(name).unwrap_or(&NONE)
    }

    /// Returns whether that was news.
    fn learn(&mut self, name: &[u8], occasion: Occasion, body: &[u8]) -> bool {
        let known = self.facts(name).effects(occasion).cloned().unwrap_or_default();
        let mut effects = known.clone();
        effects.add(&Walk::body(self, body, 0));
        match occasion {
            Occasion::Call => self.recalled_by_functions.add(&effects.stored_recalls),
            _ => self.recalled.add(&effects.stored_recalls),
        }
        let facts = self.names.get_mut(name).filter(|facts| {
            // That much is known of it anyway.
            if facts.function == Some(Function::Writing) && occasion == Occasion::Call {
                (effects.writes, effects.is_doubtful) = (Footprint::NONE, false);
            }
            effects != known
        });
        facts
            .map(|facts| facts.effects.get_or_insert_default()[occasion as usize] = effects)
            .is_some()
    }
}

impl Facts {
    pub fn effects(&self, occasion: Occasion) -> Option<&Effects> {
        self.effects.as_ref().map(|all| &all[occasion as usize])
    }
}
