//! One pass over the tokens of some SQL, which finds what it may do. Where there is doubt, the
//! worst is assumed. This file tells the kinds of statement apart.

mod body;
mod calls;
mod dml;

pub(super) use calls::sequence_argument;

use super::catalog::{NameInfo, NameUsage};
use super::effects::{DynamicSql, ExecuteCall, SettingScope};
use super::{Analysis, Catalog, Effects, SequenceSet, SessionEffect};
use crate::proto::lexer::SqlToken::*;
use crate::proto::lexer::{Lexer, SqlToken};
use crate::proto::wire::{MAX_NAME, TableSet};

/// The deepest nesting of parentheses, and the most tokens that are looked ahead.
const MAX_DEPTH: usize = 1024;
/// The most names that are recorded from the DEALLOCATEs of one text, and from its EXECUTEs.
const MAX_STATEMENT_NAMES: usize = 1024;

pub(super) struct Analyzer<'a> {
    catalog: &'a Catalog,
    tokens: Lexer<'a>,
    analysis: Analysis,
    /// In a function's body, the sequences that its earlier statements advance.
    nextvals: Option<SequenceSet>,
}

/// A word in lower case, or a quoted name as it is.
struct Identifier {
    bytes: [u8; MAX_NAME],
    length: usize,
}

impl<'a> Analyzer<'a> {
    pub fn statements(catalog: &'a Catalog, sql: &'a [u8]) -> Analysis {
        let mut analyzer = Self::new(catalog, sql);
        analyzer.analysis.catalog_version = catalog.version;
        let mut count = 0;
        while let Some(first) = analyzer.peek() {
            if first != Punct(b';') {
                count += 1;
                analyzer.statement(first);
            }
            if analyzer.tokens.find(|token| matches!(token, Punct(b';') | Unterminated))
                == Some(Unterminated)
            {
                analyzer.analysis.effects.merge(&Effects::unknown());
            }
        }
        let is_pure = count == 1 && analyzer.analysis.effects == Effects::default();
        Analysis { reads: analyzer.analysis.reads.filter(|_| is_pure), ..analyzer.analysis }
    }

    fn new(catalog: &'a Catalog, text: &'a [u8]) -> Self {
        Self { catalog, tokens: Lexer(text), analysis: Analysis::default(), nextvals: None }
    }

    fn peek(&self) -> Option<SqlToken<'a>> {
        self.tokens.clone().next()
    }

    /// The next token, if it is a name.
    fn name(&mut self) -> Option<Identifier> {
        self.peek().and_then(Identifier::of).inspect(|_| _ = self.tokens.next())
    }

    /// Analyzes one statement, up to but not including its semicolon.
    fn statement(&mut self, first: SqlToken<'a>) {
        let name = Identifier::of(first);
        match name.as_deref().unwrap_or(b"select") {
            b"select" | b"with" | b"values" | b"table" => self.analysis.reads = self.query(),
            b"execute" => {
                self.tokens.next();
                self.execute();
                self.name();
                self.query();
                self.command(b"execute");
            }
            word @ (b"insert" | b"update" | b"delete" | b"merge" | b"copy" | b"explain"
            | b"declare" | b"call" | b"prepare") => {
                self.query();
                self.command(word);
            }
            b"create" if is_create_table_as(&self.tokens) => {
                self.tokens.next();
                self.create_table_as(b"create");
                self.tokens.find(|token| token.is_word("as"));
                self.query();
            }
            word => {
                self.tokens.next();
                self.command(word);
            }
        }
    }

    /// Adds the effects that a statement has because it starts with `word`.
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
            b"copy" => self.analysis.is_serial = true,
            b"set" | b"reset" => self.set(),
            b"listen" | b"unlisten" | b"close" => effects.mark_session(SessionEffect::Possible),
            b"prepare" | b"execute" => effects = Effects::unknown(),
            b"discard" | b"deallocate" => {
                let name = self.name().and_then(|name| {
                    if *name == *b"prepare" { self.name().or(Some(name)) } else { Some(name) }
                });
                let is_one = word == b"deallocate"
                    && name.as_deref() != Some(b"all")
                    && self.analysis.deallocates.len() < MAX_STATEMENT_NAMES;
                self.analysis.deallocates.extend(name.filter(|_| is_one).map(|name| name.to_vec()));
                self.analysis.is_serial = true;
                if word == b"discard" {
                    effects.mark_session(SessionEffect::Possible);
                }
            }
            b"load" => effects.mark_session(SessionEffect::Hidden),
            b"call" => {
                effects.writes = TableSet::ALL;
                effects.is_uncertain = true;
            }
            b"truncate" => {
                effects = Effects { session: SessionEffect::None, ..Effects::unknown() };
                let rest = self.tokens.clone().take_while(|&token| token != Punct(b';'));
                for name in rest.filter_map(Identifier::of) {
                    self.add_effects(self.catalog.lookup(&name), NameUsage::Write);
                }
            }
            _ => {
                self.ddl(word);
                let texts =
                    self.tokens.clone().take_while(|&token| token != Punct(b';') && word == b"do");
                for token in texts {
                    if let Text(text) = token {
                        effects.merge(&Self::body(self.catalog, text, 0));
                    }
                }
                // The client chooses every part of what a block runs.
                if effects.dynamic_sql == DynamicSql::Partial {
                    effects.dynamic_sql = DynamicSql::Arbitrary;
                }
            }
        }
        self.analysis.effects.merge(&effects);
    }

    /// Analyzes DDL that starts with `word`.
    fn ddl(&mut self, word: &[u8]) {
        let next = self.peek().and_then(Identifier::of);
        let is_temporary =
            word == b"create" && matches!(next.as_deref(), Some(b"temp" | b"temporary"));
        self.analysis
            .effects
            .merge(&Effects { changes_catalog: !is_temporary, ..Effects::unknown() });
        // The server defines the name of a setting that it stores for a role or a function.
        let mut rest = Self::new(self.catalog, self.tokens.0);
        for _ in 0..MAX_DEPTH {
            match rest.tokens.next() {
                None | Some(Punct(b';')) => break,
                Some(token) if token.is_word("set") || token.is_word("reset") => {
                    if let Some(name) = rest.setting_name().filter(|name| name.contains(&b'.')) {
                        self.analysis.effects.set(Some(&name), SettingScope::Session);
                    }
                }
                Some(_) => {}
            }
        }
    }

    /// Analyzes DDL that makes a table from a query. Only the query can advance a sequence.
    fn create_table_as(&mut self, word: &[u8]) {
        let nextvals = self.analysis.effects.nextvals.clone();
        self.ddl(word);
        self.analysis.effects.nextvals = nextvals;
    }

    /// Analyzes what follows SET or RESET.
    fn set(&mut self) {
        let mut name = self.setting_name();
        let is_local = matches!(name.as_deref(), Some(b"local" | b"transaction" | b"constraints"));
        if matches!(name.as_deref(), Some(b"local" | b"session")) {
            name = self.setting_name();
        }
        let scope = if is_local { SettingScope::Transaction } else { SettingScope::Session };
        self.analysis.effects.set(name.as_deref(), scope);
    }

    /// Reads a name with its dots, in lower case. Returns `None` if it breaks off after a dot, as a
    /// string does that a function completes.
    fn setting_name(&mut self) -> Option<Vec<u8>> {
        let mut name = self.name().map(|part| part.to_ascii_lowercase()).unwrap_or_default();
        while self.peek() == Some(Punct(b'.')) {
            self.tokens.next();
            name.push(b'.');
            name.extend(self.name()?.to_ascii_lowercase());
        }
        Some(name)
    }

    /// Records the statement that EXECUTE names next, with its arguments.
    fn execute(&mut self) {
        let mut rest = self.tokens.clone().take(MAX_DEPTH);
        let has_room = self.analysis.executes.len() < MAX_STATEMENT_NAMES;
        let Some(name) = rest.next().and_then(Identifier::of).filter(|_| has_room) else { return };
        let mut arguments = Vec::new();
        let mut depth = 0usize;
        let mut is_start = false;
        for token in rest {
            match (token, depth) {
                (Punct(b'(' | b'['), _) => depth += 1,
                (_, 0) | (Punct(b')'), 1) => break,
                (Punct(b')' | b']'), _) => depth -= 1,
                _ => {}
            }
            let was_start = is_start;
            is_start = depth == 1 && matches!(token, Punct(b'(' | b','));
            match (token, arguments.last_mut()) {
                _ if is_start => arguments.push(None),
                (Text(text), Some(last)) if was_start => *last = Some(text.to_vec()),
                (Cast, _) => {}
                _ if token.is_word("text") => {}
                (_, Some(last)) => *last = None,
                _ => {}
            }
        }
        self.analysis.executes.push(ExecuteCall { name: name.to_vec(), arguments });
    }

    fn operator(&mut self, operator: &[u8]) -> &'a NameInfo {
        let info = self.catalog.lookup(if operator == b"!=" { b"<>" } else { operator });
        self.add_effects(info, NameUsage::Call);
        info
    }

    fn reference(&mut self, name: &[u8], info: &NameInfo) {
        self.analysis.effects.lists_statements |= name == b"pg_prepared_statements";
        self.add_effects(info, NameUsage::Mention);
    }

    fn add_effects(&mut self, info: &NameInfo, usage: NameUsage) {
        if let Some(effects) = info.effects(usage) {
            self.analysis.effects.merge(effects);
        }
    }
}

impl Identifier {
    fn of(token: SqlToken<'_>) -> Option<Self> {
        let (Word(text) | Quoted(text)) = token else { return None };
        let mut bytes = [0; MAX_NAME];
        let length = text.len().min(MAX_NAME);
        bytes[..length].copy_from_slice(&text[..length]);
        if matches!(token, Word(_)) {
            bytes[..length].make_ascii_lowercase();
        }
        Some(Self { bytes, length })
    }
}

impl std::ops::Deref for Identifier {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// Whether `tokens` start a CREATE TABLE AS, whose query is run once and is not stored.
pub(super) fn is_create_table_as(tokens: &Lexer<'_>) -> bool {
    let words = ["create", "global", "local", "temp", "temporary", "unlogged"];
    let statement = tokens.clone().take(MAX_DEPTH).take_while(|&token| token != Punct(b';'));
    let mut rest = statement.skip_while(|token| token.is_any_word(&words));
    let mut depth = 0usize;
    rest.next().is_some_and(|token| token.is_word("table"))
        && rest.any(|token| {
            match token {
                Punct(b'(') => depth += 1,
                Punct(b')') => depth = depth.saturating_sub(1),
                _ => {}
            }
            depth == 0 && token.is_word("as")
        })
}

/// Whether `text`, read as a date or a time, could depend on the clock.
pub fn is_relative_time(text: &[u8]) -> bool {
    let is_relative = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"]
            .iter()
            .any(|relative| word.eq_ignore_ascii_case(relative.as_bytes()))
    };
    text.split(|byte| !byte.is_ascii_alphabetic()).any(is_relative)
}

#[cfg(test)]
pub(super) mod tests;
