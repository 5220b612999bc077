//! Analyzes the body of a function in any language, whose strings may be statements. No grammar is
//! followed: each name is classified by the word before it and by its entry in the catalog.

use super::{Analyzer, Identifier};
use crate::proto::catalog::NameUsage;
use crate::proto::effects::{DynamicSql, SettingScope};
use crate::proto::lexer::SqlToken::*;
use crate::proto::lexer::{Lexer, SqlToken};
use crate::proto::{Catalog, Effects, SequenceSet, SessionEffect};

/// The deepest nesting of strings inside strings.
const MAX_NESTING: usize = 3;
/// The words that start a statement.
const VERBS: &str = "select with insert update delete merge copy call create alter drop \
    truncate refresh lock analyze explain grant revoke comment notify listen set reset";
/// The words that start a statement in which SET may begin a clause.
const VERBS_WITH_SET: &str = "with insert update merge create alter";

impl<'a> Analyzer<'a> {
    pub fn body(catalog: &'a Catalog, text: &'a [u8], nesting: usize) -> Effects {
        let mut analyzer = Self::new(catalog, text);
        analyzer.nextvals = Some(SequenceSet::default());
        let sets_default = Lexer(text).any(|token| token.is_word("default"));
        let mut before = None::<Identifier>;
        let mut previous = None;
        let mut is_start = true;
        let mut is_dynamic = false;
        let mut has_statement = false;
        let mut has_open_set = false;
        let mut takes_set_clause = false;
        let mut is_continued = false;
        while let Some(token) = analyzer.tokens.next() {
            let name = Identifier::of(token);
            match (token, &name) {
                (Text(text), _) if nesting < MAX_NESTING => {
                    has_statement |= starts_with(text, VERBS);
                    has_open_set |= !(takes_set_clause && is_continued)
                        && Self::new(catalog, text).is_set_without_name();
                    takes_set_clause |= starts_with(text, VERBS_WITH_SET);
                    is_continued = !text.trim_ascii_end().ends_with(b";");
                    analyzer.analysis.effects.merge(&Self::body(catalog, text, nesting + 1));
                }
                (Operator(operator), _) => {
                    is_continued |= operator == b"||" && !matches!(previous, Some(Text(_)));
                    analyzer.operator(operator);
                }
                (Punct(b';'), _) => {
                    is_continued = false;
                    analyzer.nextvals = Some(analyzer.analysis.effects.nextvals.clone());
                }
                (Unterminated, _) if nesting == 0 => {
                    analyzer.analysis.effects.mark_session(SessionEffect::Possible)
                }
                (_, Some(name)) => {
                    // CREATE TRIGGER and GRANT have the word too.
                    let is_ddl =
                        |next: SqlToken<'_>| next.is_any_word(&["function", "procedure", "on"]);
                    is_dynamic |= token.is_word("execute") && !analyzer.peek().is_some_and(is_ddl);
                    let before = before.as_deref().unwrap_or_default();
                    analyzer.body_word(before, name, is_start, sets_default);
                }
                _ => {}
            }
            is_start = token == Punct(b';')
                || matches!(name.as_deref(), Some(b"begin" | b"then" | b"else" | b"loop"));
            previous = Some(token);
            // A table's name may follow these.
            let is_prefix = token == Punct(b'.')
                || token.is_word("only")
                || analyzer.peek() == Some(Punct(b'.'));
            if !is_prefix {
                before = name;
            }
        }
        let effects = &mut analyzer.analysis.effects;
        if is_dynamic && nesting == 0 {
            effects.nextvals.add(&SequenceSet::ANY);
            // With no statement of its own, the function runs whatever it is given.
            effects.has_unknown_settings |= !has_statement || has_open_set;
            let level = if has_statement { DynamicSql::Partial } else { DynamicSql::Arbitrary };
            effects.dynamic_sql = effects.dynamic_sql.max(level);
        }
        if effects.has_unknown_settings && effects.dynamic_sql > DynamicSql::None {
            for token in Lexer(text) {
                if let Text(text) = token {
                    effects.may_set(text);
                }
            }
        }
        // A function's parameters are not the client's.
        analyzer.analysis.setting_params.iter().for_each(|param| effects.set(None, param.scope));
        analyzer.analysis.effects
    }

    /// Adds what a string may do to the `effects` of a statement that may run it, alone or as a
    /// part of its dynamic SQL.
    pub fn argument(catalog: &'a Catalog, text: &'a [u8], effects: &mut Effects) {
        if !effects.has_unknown_settings && effects.dynamic_sql == DynamicSql::None {
            return;
        }
        let inner = Self::body(catalog, text, 1);
        effects.lists_statements |= inner.lists_statements;
        if effects.dynamic_sql == DynamicSql::Arbitrary {
            effects.nextvals.add(&inner.nextvals);
            effects.mark_session(inner.session.min(SessionEffect::Possible));
        }
        if effects.has_unknown_settings || effects.dynamic_sql == DynamicSql::Arbitrary {
            inner
                .custom_settings
                .iter()
                .for_each(|name| effects.set(Some(name), SettingScope::Session));
        }
        if effects.has_unknown_settings && effects.dynamic_sql > DynamicSql::None {
            effects.may_set(text);
        }
    }

    /// Whether a string starts a SET whose name the function fills in.
    fn is_set_without_name(&mut self) -> bool {
        let is_set = matches!(self.name().as_deref(), Some(b"set" | b"reset"));
        let is_scope = |name: &Identifier| matches!(&**name, b"local" | b"session");
        is_set && std::iter::from_fn(|| self.name()).all(|name| is_scope(&name))
    }

    fn body_word(&mut self, before: &[u8], name: &[u8], is_start: bool, sets_default: bool) {
        let info = self.catalog.lookup(name);
        match (before, name) {
            (_, b"set" | b"reset" | b"listen" | b"prepare" | b"load") if is_start => {
                self.command(name)
            }
            (b"create" | b"into" | b"local" | b"global" | b"replace", b"temp" | b"temporary")
            | (b"with", b"hold")
            | (_, b"pg_temp") => self.analysis.effects.mark_session(SessionEffect::Possible),
            (_, b"create" | b"alter" | b"drop") if is_start => self.ddl(name),
            (_, b"execute") if is_start => {
                self.analysis.effects.mark_session(SessionEffect::Possible)
            }
            (b"into" | b"copy" | b"update" | b"from" | b"truncate", _) => {
                self.add_effects(info, NameUsage::Write);
                if matches!(before, b"into" | b"copy") || sets_default {
                    self.add_effects(info, NameUsage::Default);
                }
            }
            _ => {}
        }
        self.reference(name, info);
        if self.peek() == Some(Punct(b'(')) {
            self.call(name, info);
        }
    }
}

fn starts_with(text: &[u8], verbs: &str) -> bool {
    Lexer(text).next().is_some_and(|first| verbs.split(' ').any(|verb| first.is_word(verb)))
}
