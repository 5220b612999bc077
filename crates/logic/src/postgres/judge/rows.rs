//! Statements that read or write rows. A word is judged by what the catalog has of that name, wherever
//! it stands. The grammar is followed only far enough to tell where a name must be a table's, so that
//! an unknown one is noticed.

use farspan_wire::postgres::Footprint;
use farspan_wire::postgres::sql::Token;

use super::{MAX_DEPTH, Name, Walk, is_create_table_as, names_a_moment};
use crate::postgres::catalog::{Function, Occasion, Relation};
use crate::postgres::{Effects, Residue, SequenceSet};

const MAX_SUBQUERIES: usize = 256;

/// Where one statement stands.
#[derive(Default)]
struct Place<'a> {
    /// The last two tokens, the latest first. A qualified name counts as its last part.
    before: [Option<Token<'a>>; 2],
    clause: Clause,
    /// Those of the open brackets.
    outer: Vec<Clause>,
    expects: Option<Expected>,
    /// Those of WITH.
    subqueries: Vec<Vec<u8>>,
    tables: Footprint,
    worst: Option<Relation>,
    has_unknown_table: bool,
    is_writing: bool,
    is_varying: bool,
    on_write: Effects,
    /// The statement may fill in the defaults of the tables that it writes.
    takes_defaults: bool,
    on_default: Effects,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Clause {
    #[default]
    Expression,
    Cast,
    /// Its operand has an operator.
    CastOfMore,
    With,
    Query,
    From,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    /// Or a function.
    Source,
    Destination,
    Subquery,
}

impl<'a> Walk<'a> {
    /// Reads a statement that works on rows. Returns what it reads, if it does nothing else.
    pub(super) fn query(&mut self) -> Option<Footprint> {
        let mut place = Place::default();
        loop {
            let rest = self.tokens.clone();
            let Some(token) = self
                .tokens
                .next()
                .filter(|token| !matches!(token, Token::Mark(b';') | Token::Unclear))
            else {
                self.tokens = rest;
                break;
            };
            match (token, Name::of(token)) {
                (_, Some(name)) if !self.word(&mut place, token, &name) => continue,
                (Token::Operator(operator), _) => {
                    if place.clause == Clause::Cast {
                        place.clause = Clause::CastOfMore;
                    }
                    place.is_varying |= self.operator(operator).is_tainted
                }
                (Token::Text(text), _) => {
                    Self::argument(self.catalog, text, &mut self.verdict.effects);
                    // Two strings on two lines are one.
                    place.is_varying |= names_a_moment(text)
                        || matches!(place.before[0], Some(Token::Text(_)))
                        || text.contains(&b'\\')
                }
                (Token::Mark(mark), _) => place.mark(mark),
                _ => {}
            }
            place.before = [Some(token), place.before[0]];
        }
        let effects = &mut self.verdict.effects;
        effects.is_puzzling |= place.has_unknown_table;
        if place.is_writing {
            let is_plain = place.worst <= Some(Relation::Plain) && !place.has_unknown_table;
            effects.writes |= if is_plain { place.tables } else { Footprint::ALL };
            effects.is_doubtful |= !is_plain;
            // An update of `pg_settings` is a SET.
            (place.worst == Some(Relation::Opaque)).then(|| effects.leave(Residue::Possible));
            effects.add(&place.on_write);
            if place.takes_defaults {
                effects.add(&place.on_default);
            }
            if place.has_unknown_table {
                effects.draws.add(&SequenceSet::ANY);
            }
        }
        (!place.is_writing && !place.is_varying && place.worst < Some(Relation::Opaque))
            .then_some(place.tables)
    }

    /// Returns false for the first parts of a qualified name.
    fn word(&mut self, place: &mut Place<'a>, token: Token<'a>, name: &Name) -> bool {
        let (facts, next) = (self.catalog.facts(name), self.peek());
        // The catalog's names are in UTF-8 and unescaped, which the client's need not be.
        let is_foreign = name.iter().any(|&byte| !byte.is_ascii() || byte == b'"' || byte == b'\\');
        place.is_varying |= facts.is_tainted || is_foreign;
        place.worst =
            place.worst.max(facts.relation).max(is_foreign.then_some(Relation::Entangled));
        self.mention(name, facts);
        if facts.relation.is_some() {
            place.tables |= Footprint::of(name);
            facts.effects(Occasion::Write).inspect(|effects| place.on_write.add(effects));
        }
        if next == Some(Token::Mark(b'.')) {
            self.tokens.next();
            return false;
        }
        let is_after = |word: &str| place.before[0].is_some_and(|token| token.is_word(word));
        let (is_after_as, is_after_with) = (is_after("as"), is_after("with"));
        let is_cast = place.before[0] == Some(Token::Cast)
            || is_after_as && matches!(place.clause, Clause::Cast | Clause::CastOfMore);
        place.is_varying |= facts.is_temporal
            && is_cast
            && (place.clause == Clause::CastOfMore
                || !matches!(place.before[1], Some(Token::Text(_) | Token::Parameter(_))));
        let is_table = |name: Name| {
            self.catalog.facts(&name).relation.is_some()
                || place.subqueries.iter().any(|own| **own == *name)
        };
        let is_after_source = || {
            place.clause == Clause::From
                && place.expects.is_none()
                && (is_after("ordinality")
                    || place.before[0].and_then(Name::of).is_some_and(is_table))
        };
        let is_alias = is_cast
            || is_after_as
            || next == Some(Token::Mark(b'(')) && is_after_source()
            || place.before[0] == Some(Token::Mark(b')'));
        let (expected, has_arguments) = (place.expects.take(), next == Some(Token::Mark(b'(')));
        // `(x).f` is another way to write `f(x)`.
        let has_arguments =
            has_arguments || place.before[0] == Some(Token::Mark(b'.')) && facts.function.is_some();
        if matches!(token, Token::Word(_)) {
            place.takes_defaults |= matches!(&**name, b"insert" | b"copy" | b"default");
            match &**name {
                b"hold" if is_after_with => self.verdict.effects.leave(Residue::Possible),
                // These follow EXPLAIN.
                b"create" if place.outer.is_empty() && is_create_table_as(&self.tokens) => {
                    self.define_table(name)
                }
                b"create" | b"execute"
                    if place.clause == Clause::Expression
                        && place.outer.is_empty()
                        && place.before[0].is_some() =>
                {
                    if **name == *b"execute" {
                        self.execute();
                    }
                    self.define(name)
                }
                // SELECT INTO makes a table.
                b"into" if !place.is_writing => self.define_table(name),
                _ if place.keyword(name, expected) => return true,
                _ => {}
            }
        }
        match expected {
            Some(Expected::Subquery) if place.subqueries.len() < MAX_SUBQUERIES => {
                place.subqueries.push(name.to_vec())
            }
            Some(Expected::Subquery) => {}
            Some(expected) if expected == Expected::Destination || !has_arguments => {
                if expected == Expected::Destination {
                    facts.effects(Occasion::Default).inspect(|it| place.on_default.add(it));
                }
                place.has_unknown_table |=
                    facts.relation.is_none() && !place.subqueries.iter().any(|own| **own == **name)
            }
            _ if !has_arguments => {}
            _ if facts.function.is_some() || !facts.is_keyword && !is_alias => {
                place.is_varying |= facts.function != Some(Function::Immutable);
                self.call(name, facts);
                // These are known even while the catalog is not.
                let is_known = matches!(&**name, b"currval" | b"lastval");
                if facts.function.is_none() && !is_known {
                    self.verdict.effects.add(&Effects {
                        is_puzzling: true,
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

impl Place<'_> {
    fn mark(&mut self, mark: u8) {
        match (mark, self.clause) {
            (b'(' | b'[', _) if self.outer.len() == MAX_DEPTH => {
                (self.is_varying, self.worst) = (true, Some(Relation::Opaque))
            }
            (b'(' | b'[', clause) => {
                self.outer.push(clause);
                self.clause = match self.before[0] {
                    _ if self.expects.is_some() => Clause::From,
                    Some(Token::Word(word)) if word.eq_ignore_ascii_case(b"cast") => Clause::Cast,
                    _ => Clause::Expression,
                };
            }
            (b')' | b']', _) => {
                (self.clause, self.expects) = (self.outer.pop().unwrap_or_default(), None)
            }
            (b',', Clause::From) => self.expects = Some(Expected::Source),
            (b',', Clause::With) => self.expects = Some(Expected::Subquery),
            _ => {}
        }
    }

    /// Returns whether `word` has its part in the grammar here, and so is no name.
    fn keyword(&mut self, word: &[u8], expected: Option<Expected>) -> bool {
        let before = self.before[0].and_then(Name::of);
        let (before, is_first) = (
            before.as_deref().unwrap_or_default(),
            matches!(self.before[0], None | Some(Token::Mark(b'('))),
        );
        (self.clause, self.expects) = match (word, self.clause) {
            (b"only" | b"lateral" | b"recursive", clause) => (clause, expected),
            (b"with", _) if is_first => (Clause::With, Some(Expected::Subquery)),
            (b"from", Clause::Query | Clause::From) if before != b"distinct" => {
                (Clause::From, Some(Expected::Source))
            }
            (b"join" | b"table", _) => (Clause::From, Some(Expected::Source)),
            (b"update", _) if matches!(before, b"for" | b"key" | b"do" | b"then") => {
                (Clause::Query, None)
            }
            (b"into", _) => (Clause::Query, Some(Expected::Destination)),
            (b"insert" | b"delete" | b"merge" | b"update", _) | (b"copy", Clause::Expression)
                if word != b"copy" || is_first =>
            {
                self.is_writing = true;
                (
                    if word == b"copy" { Clause::Expression } else { Clause::Query },
                    matches!(word, b"update" | b"copy").then_some(Expected::Destination),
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
                self.is_varying = true;
                (if clause == Clause::From { Clause::Query } else { clause }, None)
            }
            _ => return false,
        };
        true
    }
}
