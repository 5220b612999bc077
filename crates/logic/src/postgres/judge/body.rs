//! The source of a function in any language, whose strings may be statements. No grammar is
//! followed: each name is judged by the word before it and by what the catalog has of it.

use farspan_wire::postgres::sql::{Token, Tokens};

use super::{Name, Walk};
use crate::postgres::catalog::Occasion;
use crate::postgres::effects::{DynamicSql, Scope};
use crate::postgres::{Catalog, Effects, Residue, SequenceSet};

/// Of strings inside strings.
const MAX_NESTING: usize = 3;
/// The words that start a statement.
const VERBS: &str = "select with insert update delete merge copy call create alter drop \
    truncate refresh lock analyze explain grant revoke comment notify listen set reset";
/// Those of the statements in which SET may start a clause.
const VERBS_WITH_SET: &str = "with insert update merge create alter";

impl<'a> Walk<'a> {
    pub fn body(catalog: &'a Catalog, text: &'a [u8], nesting: usize) -> Effects {
        let mut walk = Self::new(catalog, text);
        walk.drawn = Some(SequenceSet::default());
        let sets_default = Tokens(text).any(|token| token.is_word("default"));
        let mut before = None::<Name>;
        let mut previous = None;
        let mut is_start = true;
        let mut is_dynamic = false;
        let mut has_statement = false;
        let mut has_open_set = false;
        let mut takes_set_clause = false;
        let mut is_continued = false;
        while let Some(token) = walk.tokens.next() {
            let name = Name::of(token);
            match (token, &name) {
                (Token::Text(text), _) if nesting < MAX_NESTING => {
                    has_statement |= starts_with(text, VERBS);
                    has_open_set |= !(takes_set_clause && is_continued)
                        && Self::new(catalog, text).is_set_without_name();
                    takes_set_clause |= starts_with(text, VERBS_WITH_SET);
                    is_continued = !text.trim_ascii_end().ends_with(b";");
                    walk.verdict.effects.add(&Self::body(catalog, text, nesting + 1));
                }
                (Token::Operator(operator), _) => {
                    is_continued |= operator == b"||" && !matches!(previous, Some(Token::Text(_)));
                    walk.operator(operator);
                }
                (Token::Mark(b';'), _) => {
                    is_continued = false;
                    walk.drawn = Some(walk.verdict.effects.draws.clone());
                }
                (Token::Unclear, _) if nesting == 0 => {
                    walk.verdict.effects.leave(Residue::Possible)
                }
                (_, Some(name)) => {
                    // CREATE TRIGGER and GRANT have the word too.
                    let is_ddl = |next: Token<'_>| {
                        ["function", "procedure", "on"].iter().any(|word| next.is_word(word))
                    };
                    is_dynamic |= token.is_word("execute") && !walk.peek().is_some_and(is_ddl);
                    let before = before.as_deref().unwrap_or_default();
                    walk.word_of_body(before, name, is_start, sets_default);
                }
                _ => {}
            }
            is_start = token == Token::Mark(b';')
                || matches!(name.as_deref(), Some(b"begin" | b"then" | b"else" | b"loop"));
            previous = Some(token);
            // A table's name may follow these.
            let is_prefix = token == Token::Mark(b'.')
                || token.is_word("only")
                || walk.peek() == Some(Token::Mark(b'.'));
            if !is_prefix {
                before = name;
            }
        }
        let effects = &mut walk.verdict.effects;
        if is_dynamic && nesting == 0 {
            effects.draws.add(&SequenceSet::ANY);
            // With no statement of its own, the function runs whatever it is given.
            effects.has_unknown_settings |= !has_statement || has_open_set;
            let own = if has_statement { DynamicSql::Partial } else { DynamicSql::Arbitrary };
            effects.dynamic_sql = effects.dynamic_sql.max(own);
        }
        if effects.has_unknown_settings && effects.dynamic_sql > DynamicSql::None {
            for token in Tokens(text) {
                if let Token::Text(text) = token {
                    effects.may_set(text);
                }
            }
        }
        // A function's parameters are not the client's.
        walk.verdict.naming.iter().for_each(|naming| effects.set(None, naming.scope));
        walk.verdict.effects
    }

    /// Adds what a string may do to the `effects` of a statement that may run it, or make it a part
    /// of what it runs.
    pub fn argument(catalog: &'a Catalog, text: &'a [u8], effects: &mut Effects) {
        if !effects.has_unknown_settings && effects.dynamic_sql == DynamicSql::None {
            return;
        }
        let own = Self::body(catalog, text, 1);
        effects.lists_statements |= own.lists_statements;
        if effects.dynamic_sql == DynamicSql::Arbitrary {
            effects.draws.add(&own.draws);
            effects.leave(own.residue.min(Residue::Possible));
        }
        if effects.has_unknown_settings || effects.dynamic_sql == DynamicSql::Arbitrary {
            own.custom_settings.iter().for_each(|name| effects.set(Some(name), Scope::Session));
        }
        if effects.has_unknown_settings && effects.dynamic_sql > DynamicSql::None {
            effects.may_set(text);
        }
    }

    /// Whether a string starts a SET whose name the function fills in.
    fn is_set_without_name(&mut self) -> bool {
        let is_set = matches!(self.name().as_deref(), Some(b"set" | b"reset"));
        let is_scope = |name: &Name| matches!(&**name, b"local" | b"session");
        is_set && std::iter::from_fn(|| self.name()).all(|name| is_scope(&name))
    }

    fn word_of_body(&mut self, before: &[u8], name: &[u8], is_start: bool, sets_default: bool) {
        let facts = self.catalog.facts(name);
        match (before, name) {
            (_, b"set" | b"reset" | b"listen" | b"prepare" | b"load") if is_start => {
                self.command(name)
            }
            (b"create" | b"into" | b"local" | b"global" | b"replace", b"temp" | b"temporary")
            | (b"with", b"hold")
            | (_, b"pg_temp") => self.verdict.effects.leave(Residue::Possible),
            (_, b"create" | b"alter" | b"drop") if is_start => self.define(name),
            (_, b"execute") if is_start => self.verdict.effects.leave(Residue::Possible),
            (b"into" | b"copy" | b"update" | b"from" | b"truncate", _) => {
                self.add(facts, Occasion::Write);
                if matches!(before, b"into" | b"copy") || sets_default {
                    self.add(facts, Occasion::Default);
                }
            }
            _ => {}
        }
        self.mention(name, facts);
        if self.peek() == Some(Token::Mark(b'(')) {
            self.call(name, facts);
        }
    }
}

fn starts_with(text: &[u8], verbs: &str) -> bool {
    Tokens(text).next().is_some_and(|first| verbs.split(' ').any(|verb| first.is_word(verb)))
}
