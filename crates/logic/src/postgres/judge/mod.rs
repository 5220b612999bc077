//! One pass over the tokens of some SQL, which finds what it may do. Every doubt counts against it.
//! This file has the kinds of statement, the bodies of functions, and calls.

mod rows;

use farspan_wire::postgres::sql::{Token, Tokens};
use farspan_wire::postgres::{Footprint, MAX_NAME};

use super::catalog::{Facts, Function, Occasion};
use super::{Catalog, Effects, Residue, Verdict};

/// Of strings inside the bodies of functions, and of brackets.
const MAX_NESTING: usize = 3;
const MAX_DEPTH: usize = 1024;
const MAX_DEALLOCATED: usize = 1024;

pub(super) struct Walk<'a> {
    catalog: &'a Catalog,
    tokens: Tokens<'a>,
    verdict: Verdict,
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
