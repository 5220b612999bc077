//! Analyzes statements that read or write rows. A word is classified by its entry in the catalog,
//! wherever it stands. The grammar is followed only far enough to tell where a name must be a
//! table's, so that an unknown table is noticed.

use super::{Analyzer, Identifier, MAX_DEPTH, is_create_table_as, is_relative_time};
use crate::proto::catalog::{NameUsage, RelationKind, Volatility};
use crate::proto::lexer::SqlToken;
use crate::proto::lexer::SqlToken::*;
use crate::proto::wire::TableSet;
use crate::proto::{Effects, SequenceSet, SessionEffect};

const MAX_CTES: usize = 256;

/// What is known at one point in a statement.
#[derive(Default)]
struct QueryState<'a> {
    /// The last two tokens, the latest first. A qualified name counts as its last part.
    before: [Option<SqlToken<'a>>; 2],
    clause: Clause,
    /// The clauses outside each open parenthesis.
    outer: Vec<Clause>,
    expects: Option<ExpectedName>,
    /// The names that WITH defines.
    ctes: Vec<Vec<u8>>,
    tables: TableSet,
    worst_relation: Option<RelationKind>,
    has_unknown_table: bool,
    is_writing: bool,
    is_mutable: bool,
    on_write: Effects,
    /// The statement may fill in the defaults of the tables that it writes.
    uses_defaults: bool,
    on_default: Effects,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Clause {
    #[default]
    Expression,
    Cast,
    /// A CAST whose operand has an operator.
    CastExpression,
    With,
    Query,
    From,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ExpectedName {
    /// A table or a function to read from.
    Source,
    Destination,
    Cte,
}

impl<'a> Analyzer<'a> {
    /// Analyzes one statement, and returns the tables that it reads if it does nothing else.
    pub(super) fn query(&mut self) -> Option<TableSet> {
        let mut state = QueryState::default();
        loop {
            let rest = self.tokens.clone();
            let Some(token) =
                self.tokens.next().filter(|token| !matches!(token, Punct(b';') | Unterminated))
            else {
                self.tokens = rest;
                break;
            };
            match (token, Identifier::of(token)) {
                (_, Some(name)) if !self.word(&mut state, token, &name) => continue,
                (Operator(operator), _) => {
                    if state.clause == Clause::Cast {
                        state.clause = Clause::CastExpression;
                    }
                    state.is_mutable |= self.operator(operator).is_impure
                }
                (Text(text), _) => {
                    Self::argument(self.catalog, text, &mut self.analysis.effects);
                    // Two adjacent strings are one, which could spell a relative time.
                    state.is_mutable |= is_relative_time(text)
                        || matches!(state.before[0], Some(Text(_)))
                        || text.contains(&b'\\')
                }
                (Punct(mark), _) => state.punct(mark),
                _ => {}
            }
            state.before = [Some(token), state.before[0]];
        }
        let effects = &mut self.analysis.effects;
        effects.has_unknown_name |= state.has_unknown_table;
        if state.is_writing {
            let is_plain =
                state.worst_relation <= Some(RelationKind::Plain) && !state.has_unknown_table;
            effects.writes |= if is_plain { state.tables } else { TableSet::ALL };
            effects.is_uncertain |= !is_plain;
            // An update of `pg_settings` is a SET.
            if state.worst_relation == Some(RelationKind::Opaque) {
                effects.mark_session(SessionEffect::Possible);
            }
            effects.merge(&state.on_write);
            if state.uses_defaults {
                effects.merge(&state.on_default);
            }
            if state.has_unknown_table {
                effects.nextvals.add(&SequenceSet::ANY);
            }
        }
        (!state.is_writing
            && !state.is_mutable
            && state.worst_relation < Some(RelationKind::Opaque))
        .then_some(state.tables)
    }

    /// Analyzes one name. Returns false if it only qualifies the next.
    fn word(&mut self, state: &mut QueryState<'a>, token: SqlToken<'a>, name: &Identifier) -> bool {
        let info = self.catalog.lookup(name);
        let next = self.peek();
        // The catalog's names are in UTF-8 and unescaped, which the client's need not be.
        let is_ambiguous =
            name.iter().any(|&byte| !byte.is_ascii() || byte == b'"' || byte == b'\\');
        state.is_mutable |= info.is_impure || is_ambiguous;
        state.worst_relation = state
            .worst_relation
            .max(info.relation)
            .max(is_ambiguous.then_some(RelationKind::Cascading));
        self.reference(name, info);
        if info.relation.is_some() {
            state.tables |= TableSet::of(name);
            if let Some(effects) = info.effects(NameUsage::Write) {
                state.on_write.merge(effects);
            }
        }
        if next == Some(Punct(b'.')) {
            self.tokens.next();
            return false;
        }
        let is_after = |word: &str| state.before[0].is_some_and(|token| token.is_word(word));
        let is_after_as = is_after("as");
        let is_after_with = is_after("with");
        let is_cast = state.before[0] == Some(Cast)
            || is_after_as && matches!(state.clause, Clause::Cast | Clause::CastExpression);
        state.is_mutable |= info.is_temporal
            && is_cast
            && (state.clause == Clause::CastExpression
                || !matches!(state.before[1], Some(Text(_) | Parameter(_))));
        let is_table = |name: Identifier| {
            self.catalog.lookup(&name).relation.is_some()
                || state.ctes.iter().any(|cte| **cte == *name)
        };
        let is_after_source = || {
            state.clause == Clause::From
                && state.expects.is_none()
                && (is_after("ordinality")
                    || state.before[0].and_then(Identifier::of).is_some_and(is_table))
        };
        let is_alias = is_cast
            || is_after_as
            || next == Some(Punct(b'(')) && is_after_source()
            || state.before[0] == Some(Punct(b')'));
        let expected = state.expects.take();
        let has_arguments = next == Some(Punct(b'('));
        // `(x).f` is another way to write `f(x)`.
        let has_arguments =
            has_arguments || state.before[0] == Some(Punct(b'.')) && info.function.is_some();
        if matches!(token, Word(_)) {
            state.uses_defaults |= matches!(&**name, b"insert" | b"copy" | b"default");
            match &**name {
                b"hold" if is_after_with => {
                    self.analysis.effects.mark_session(SessionEffect::Possible)
                }
                // These follow EXPLAIN.
                b"create" if state.outer.is_empty() && is_create_table_as(&self.tokens) => {
                    self.create_table_as(name)
                }
                b"create" | b"execute"
                    if state.clause == Clause::Expression
                        && state.outer.is_empty()
                        && state.before[0].is_some() =>
                {
                    if **name == *b"execute" {
                        self.execute();
                    }
                    self.ddl(name)
                }
                // SELECT INTO makes a table.
                b"into" if !state.is_writing => self.create_table_as(name),
                _ if state.keyword(name, expected) => return true,
                _ => {}
            }
        }
        match expected {
            Some(ExpectedName::Cte) if state.ctes.len() < MAX_CTES => {
                state.ctes.push(name.to_vec())
            }
            Some(ExpectedName::Cte) => {}
            Some(expected) if expected == ExpectedName::Destination || !has_arguments => {
                if expected == ExpectedName::Destination
                    && let Some(effects) = info.effects(NameUsage::Default)
                {
                    state.on_default.merge(effects);
                }
                state.has_unknown_table |=
                    info.relation.is_none() && !state.ctes.iter().any(|cte| **cte == **name)
            }
            _ if !has_arguments => {}
            _ if info.function.is_some() || !info.is_keyword && !is_alias => {
                state.is_mutable |= info.function != Some(Volatility::Immutable);
                self.call(name, info);
                // These are known even while the catalog is not.
                let is_known = matches!(&**name, b"currval" | b"lastval");
                if info.function.is_none() && !is_known {
                    self.analysis.effects.merge(&Effects {
                        has_unknown_name: true,
                        has_unknown_settings: true,
                        ..Effects::unknown()
                    });
                }
            }
            _ => {}
        }
        true
    }
}

impl QueryState<'_> {
    fn punct(&mut self, mark: u8) {
        match (mark, self.clause) {
            (b'(' | b'[', _) if self.outer.len() == MAX_DEPTH => {
                self.is_mutable = true;
                self.worst_relation = Some(RelationKind::Opaque);
            }
            (b'(' | b'[', clause) => {
                self.outer.push(clause);
                self.clause = match self.before[0] {
                    _ if self.expects.is_some() => Clause::From,
                    Some(Word(word)) if word.eq_ignore_ascii_case(b"cast") => Clause::Cast,
                    _ => Clause::Expression,
                };
            }
            (b')' | b']', _) => {
                self.clause = self.outer.pop().unwrap_or_default();
                self.expects = None;
            }
            (b',', Clause::From) => self.expects = Some(ExpectedName::Source),
            (b',', Clause::With) => self.expects = Some(ExpectedName::Cte),
            _ => {}
        }
    }

    /// Returns whether `word` is a keyword here, and so is not a name.
    fn keyword(&mut self, word: &[u8], expected: Option<ExpectedName>) -> bool {
        let before = self.before[0].and_then(Identifier::of);
        let before = before.as_deref().unwrap_or_default();
        let is_first = matches!(self.before[0], None | Some(Punct(b'(')));
        (self.clause, self.expects) = match (word, self.clause) {
            (b"only" | b"lateral" | b"recursive", clause) => (clause, expected),
            (b"with", _) if is_first => (Clause::With, Some(ExpectedName::Cte)),
            (b"from", Clause::Query | Clause::From) if before != b"distinct" => {
                (Clause::From, Some(ExpectedName::Source))
            }
            (b"join" | b"table", _) => (Clause::From, Some(ExpectedName::Source)),
            (b"update", _) if matches!(before, b"for" | b"key" | b"do" | b"then") => {
                (Clause::Query, None)
            }
            (b"into", _) => (Clause::Query, Some(ExpectedName::Destination)),
            (b"insert" | b"delete" | b"merge" | b"update", _) | (b"copy", Clause::Expression)
                if word != b"copy" || is_first =>
            {
                self.is_writing = true;
                (
                    if word == b"copy" { Clause::Expression } else { Clause::Query },
                    matches!(word, b"update" | b"copy").then_some(ExpectedName::Destination),
                )
            }
            (b"select" | b"values", _)
            | (
                b"where" | b"group" | b"having" | b"window" | b"order" | b"limit" | b"offset"
                | b"fetch" | b"set",
                Clause::From,
            ) => (Clause::Query, None),
            (
                b"for" | b"returning" | b"tablesample" | b"uescape" | b"user" | b"session_user"
                | b"system_user" | b"localtime" | b"localtimestamp" | b"current_date"
                | b"current_time" | b"current_timestamp" | b"current_user" | b"current_role"
                | b"current_schema" | b"current_catalog" | b"ctid" | b"xmin" | b"xmax",
                clause,
            ) => {
                self.is_mutable = true;
                (if clause == Clause::From { Clause::Query } else { clause }, None)
            }
            _ => return false,
        };
        true
    }
}
