//! One pass over the tokens of some SQL, which finds what it may do. Every doubt counts against it.
//! A word is judged by what the catalog has of that name wherever it stands. The grammar is followed
//! only far enough to tell where a name must be a table's, so that an unknown one is noticed.

use farspan_wire::postgres::sql::{Token, Tokens};
use farspan_wire::postgres::{Footprint, MAX_NAME};

use super::catalog::{Facts, Function, Occasion, Relation};
use super::{Catalog, Effects, Residue, Verdict};

/// Of strings inside the bodies of functions, and of brackets.
const MAX_NESTING: usize = 3;
const MAX_DEPTH: usize = 1024;
const MAX_DEALLOCATED: usize = 1024;
const MAX_SUBQUERIES: usize = 256;

pub(super) struct Walk<'a> {
    catalog: &'a Catalog,
    tokens: Tokens<'a>,
    verdict: Verdict,
}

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

/// A word in lower case, or a quoted name as it is.
struct Name {
    bytes: [u8; MAX_NAME],
    length: usize,
}

impl<'a> Walk<'a> {
    pub fn statements(catalog: &'a Catalog, sql: &'a [u8]) -> Verdict {
        let (mut walk, mut count) =
            (Self { catalog, tokens: Tokens(sql), verdict: Verdict::default() }, 0);
        while let Some(first) = walk.peek() {
            if first != Token::Mark(b';') {
                count += 1;
                walk.statement(first);
            }
            if walk.tokens.find(|token| matches!(token, Token::Mark(b';') | Token::Unclear))
                == Some(Token::Unclear)
            {
                walk.verdict.effects.add(&Effects::unknown());
            }
        }
        let is_pure = count == 1 && walk.verdict.effects == Effects::default();
        Verdict { reads: walk.verdict.reads.filter(|_| is_pure), ..walk.verdict }
    }

    /// That of a function in any language, whose strings may be statements.
    pub fn body(catalog: &'a Catalog, text: &'a [u8], nesting: usize) -> Effects {
        let (mut walk, mut before) =
            (Self { catalog, tokens: Tokens(text), verdict: Verdict::default() }, None::<Name>);
        let mut is_start = true;
        while let Some(token) = walk.tokens.next() {
            let name = Name::of(token);
            match (token, &name) {
                (Token::Text(text), _) if nesting < MAX_NESTING => {
                    walk.verdict.effects.add(&Self::body(catalog, text, nesting + 1))
                }
                (Token::Unclear, _) if nesting == 0 => {
                    walk.verdict.effects.leave(Residue::Possible)
                }
                (_, Some(name)) => {
                    let facts = catalog.facts(name);
                    match (before.as_deref().unwrap_or_default(), &**name) {
                        (_, b"set" | b"reset" | b"listen" | b"prepare" | b"load") if is_start => {
                            walk.command(name)
                        }
                        (
                            b"create" | b"into" | b"local" | b"global" | b"replace",
                            b"temp" | b"temporary",
                        )
                        | (b"with", b"hold")
                        | (_, b"pg_temp") => walk.verdict.effects.leave(Residue::Possible),
                        (_, b"create" | b"alter" | b"drop") if is_start => walk.define(name),
                        (_, b"execute") if is_start => {
                            walk.verdict.effects.leave(Residue::Possible)
                        }
                        (b"into" | b"update" | b"from", _) => walk.add(facts, Occasion::Write),
                        _ => {}
                    }
                    walk.add(facts, Occasion::Mention);
                    (walk.peek() == Some(Token::Mark(b'('))).then(|| walk.call(name, facts));
                }
                _ => {}
            }
            is_start = token == Token::Mark(b';')
                || matches!(name.as_deref(), Some(b"begin" | b"then" | b"else" | b"loop"));
            before = name;
        }
        // A function's parameters are not the client's.
        (!walk.verdict.naming.is_empty()).then(|| walk.verdict.effects.leave(Residue::Hidden));
        walk.verdict.effects
    }

    fn peek(&self) -> Option<Token<'a>> {
        self.tokens.clone().next()
    }

    /// The next token, if it is a name.
    fn name(&mut self) -> Option<Name> {
        self.peek().and_then(Name::of).inspect(|_| _ = self.tokens.next())
    }

    /// It leaves the semicolon.
    fn statement(&mut self, first: Token<'a>) {
        let name = Name::of(first);
        match name.as_deref().unwrap_or(b"select") {
            b"select" | b"with" | b"values" | b"table" => self.verdict.reads = self.query(),
            word @ (b"insert" | b"update" | b"delete" | b"merge" | b"copy" | b"explain"
            | b"declare" | b"call" | b"prepare" | b"execute") => {
                self.query();
                self.command(word);
            }
            word => {
                self.tokens.next();
                self.command(word);
            }
        }
    }

    /// What a statement does for starting with `word`.
    fn command(&mut self, word: &[u8]) {
        let mut effects = Effects::default();
        match word {
            b"commit" if self.name().as_deref() == Some(b"prepared") => {
                effects = Effects { changes_catalog: true, ..Effects::unknown() }
            }
            b"insert" | b"update" | b"delete" | b"merge" | b"explain" | b"declare" | b"begin"
            | b"start" | b"commit" | b"end" | b"rollback" | b"abort" | b"savepoint"
            | b"release" | b"show" | b"fetch" | b"move" | b"lock" | b"notify" | b"vacuum"
            | b"analyze" | b"checkpoint" => {}
            b"copy" => self.verdict.is_serial = true,
            b"set" => self.set(),
            b"reset" => effects = Effects { residue: Residue::Possible, resets: true, ..effects },
            b"listen" | b"unlisten" | b"close" => effects.leave(Residue::Possible),
            b"prepare" | b"execute" => effects = Effects::unknown(),
            b"discard" | b"deallocate" => {
                let name = self.name().and_then(|name| {
                    if *name == *b"prepare" { self.name().or(Some(name)) } else { Some(name) }
                });
                let is_one = word == b"deallocate"
                    && name.as_deref() != Some(b"all")
                    && self.verdict.deallocates.len() < MAX_DEALLOCATED;
                self.verdict.deallocates.extend(name.filter(|_| is_one).map(|name| name.to_vec()));
                self.verdict.is_serial = true;
                if word == b"discard" {
                    (effects.residue, effects.resets) = (Residue::Possible, true);
                }
            }
            b"load" => effects.leave(Residue::Hidden),
            b"call" | b"truncate" => (effects.writes, effects.is_doubtful) = (Footprint::ALL, true),
            _ => {
                self.define(word);
                let texts = self
                    .tokens
                    .clone()
                    .take_while(|&token| token != Token::Mark(b';') && word == b"do");
                for token in texts {
                    if let Token::Text(text) = token {
                        effects.add(&Self::body(self.catalog, text, 1));
                    }
                }
            }
        }
        self.verdict.effects.add(&effects);
    }

    /// For DDL that starts with `word`.
    fn define(&mut self, word: &[u8]) {
        let next = self.peek().and_then(Name::of);
        let is_temporary =
            word == b"create" && matches!(next.as_deref(), Some(b"temp" | b"temporary"));
        self.verdict.effects.add(&Effects { changes_catalog: !is_temporary, ..Effects::unknown() });
    }

    /// What follows SET.
    fn set(&mut self) {
        let (mut name, mut part) = (Vec::new(), self.name());
        if part.as_deref() == Some(b"session") && self.peek() != Some(Token::Mark(b'.')) {
            part = self.name();
        }
        while let Some(own) = part.take() {
            name.extend(own.to_ascii_lowercase());
            if self.peek() == Some(Token::Mark(b'.')) {
                name.push(b'.');
                part = self.tokens.next().and_then(|_| self.name());
            }
        }
        let is_default = |token| matches!(Name::of(token).as_deref(), Some(b"default" | b"local"));
        self.verdict.effects.resets |= self.tokens.clone().take(2).any(is_default);
        match &name[..] {
            b"local" | b"transaction" | b"constraints" => {
                self.verdict.effects.leave(Residue::Local)
            }
            [.., b'.'] => self.verdict.effects.leave(Residue::Hidden),
            _ => self.verdict.effects.set(&name),
        }
    }

    /// The next token opens the arguments.
    fn call(&mut self, name: &[u8], facts: &Facts) {
        self.add(facts, Occasion::Call);
        let effects = &mut self.verdict.effects;
        match name {
            b"set_config" => {
                let (mut depth, mut arguments) = (0usize, self.tokens.clone().take(MAX_DEPTH));
                let start = [(); 3].map(|()| arguments.next());
                let mut last = start[2];
                for token in arguments {
                    match token {
                        Token::Mark(b')') if depth == 0 => break,
                        Token::Mark(b')') => depth -= 1,
                        Token::Mark(b'(') => depth += 1,
                        _ => {}
                    }
                    last = Some(token)
                        .filter(|_| last == Some(Token::Mark(b',')) || token == Token::Mark(b','));
                }
                match (start, last) {
                    (_, Some(Token::Word(flag) | Token::Text(flag)))
                        if flag.eq_ignore_ascii_case(b"true") =>
                    {
                        effects.leave(Residue::Local)
                    }
                    ([_, Some(Token::Text(name)), Some(Token::Mark(b',') | Token::Cast)], _) => {
                        effects.set(&name.to_ascii_lowercase())
                    }
                    (
                        [_, Some(Token::Parameter(number)), Some(Token::Mark(b',') | Token::Cast)],
                        _,
                    ) => self.verdict.naming.push(number),
                    _ => effects.leave(Residue::Hidden),
                }
            }
            b"pg_advisory_lock"
            | b"pg_advisory_lock_shared"
            | b"pg_try_advisory_lock"
            | b"pg_try_advisory_lock_shared"
            | b"pg_advisory_unlock"
            | b"pg_advisory_unlock_shared"
            | b"pg_advisory_unlock_all" => effects.leave(Residue::Possible),
            b"setseed" | b"dblink_connect" | b"dblink_connect_u" => effects.leave(Residue::Hidden),
            b"nextval" | b"setval" => effects.calls_nextval = true,
            b"currval" | b"lastval" => effects.reads_sequences = true,
            _ if facts.function == Some(Function::Writing) => {
                (effects.writes, effects.is_doubtful) = (Footprint::ALL, true)
            }
            _ => {}
        }
    }

    fn add(&mut self, facts: &Facts, occasion: Occasion) {
        facts.effects(occasion).inspect(|effects| self.verdict.effects.add(effects));
    }

    /// Reads a statement that works on rows. Returns what it reads, if it does nothing else.
    fn query(&mut self) -> Option<Footprint> {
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
                    place.is_varying |= self
                        .catalog
                        .facts(if operator == b"!=" { b"<>" } else { operator })
                        .is_tainted
                }
                (Token::Text(text), _) => {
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
        if facts.relation.is_some() {
            place.tables |= Footprint::of(name);
            self.add(facts, Occasion::Mention);
            facts.effects(Occasion::Write).inspect(|effects| place.on_write.add(effects));
        }
        if next == Some(Token::Mark(b'.')) {
            self.tokens.next();
            return false;
        }
        let is_after = |word: &str| matches!(place.before[0], Some(Token::Word(own)) if own.eq_ignore_ascii_case(word.as_bytes()));
        let (is_after_as, is_after_with) = (is_after("as"), is_after("with"));
        let is_cast = place.before[0] == Some(Token::Cast)
            || is_after_as && matches!(place.clause, Clause::Cast | Clause::CastOfMore);
        place.is_varying |= facts.is_temporal
            && is_cast
            && (place.clause == Clause::CastOfMore
                || !matches!(place.before[1], Some(Token::Text(_) | Token::Parameter(_))));
        let is_alias = is_cast || is_after_as || place.before[0] == Some(Token::Mark(b')'));
        let (expected, has_arguments) = (place.expects.take(), next == Some(Token::Mark(b'(')));
        // `(x).f` is another way to write `f(x)`.
        let has_arguments =
            has_arguments || place.before[0] == Some(Token::Mark(b'.')) && facts.function.is_some();
        if matches!(token, Token::Word(_)) {
            match &**name {
                b"hold" if is_after_with => self.verdict.effects.leave(Residue::Possible),
                // These follow EXPLAIN.
                b"create" | b"execute"
                    if place.clause == Clause::Expression
                        && place.outer.is_empty()
                        && place.before[0].is_some() =>
                {
                    self.define(name)
                }
                // SELECT INTO makes a table.
                b"into" if !place.is_writing => self.define(name),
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
                place.has_unknown_table |=
                    facts.relation.is_none() && !place.subqueries.iter().any(|own| **own == **name)
            }
            _ if !has_arguments => {}
            _ if facts.function.is_some() || !facts.is_keyword && !is_alias => {
                place.is_varying |= facts.function != Some(Function::Immutable);
                self.call(name, facts);
                if facts.function.is_none() {
                    self.verdict.effects.add(&Effects { is_puzzling: true, ..Effects::unknown() });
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

impl Name {
    fn of(token: Token<'_>) -> Option<Self> {
        let (Token::Word(text) | Token::Quoted(text)) = token else { return None };
        let (mut bytes, length) = ([0; MAX_NAME], text.len().min(MAX_NAME));
        bytes[..length].copy_from_slice(&text[..length]);
        matches!(token, Token::Word(_)).then(|| bytes[..length].make_ascii_lowercase());
        Some(Self { bytes, length })
    }
}

impl std::ops::Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// Whether `text`, read as a date or a time, could depend on the clock.
pub fn names_a_moment(text: &[u8]) -> bool {
    let is_moment = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"]
            .iter()
            .any(|own| word.eq_ignore_ascii_case(own.as_bytes()))
    };
    text.split(|byte| !byte.is_ascii_alphabetic()).any(is_moment)
}

#[cfg(test)]
mod tests;
