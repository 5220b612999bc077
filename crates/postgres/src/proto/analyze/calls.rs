//! Analyzes function calls, and knows the server's own functions that use session state.

use super::{Analyzer, MAX_DEPTH};
use crate::proto::catalog::{NameInfo, NameUsage, Volatility};
use crate::proto::effects::{DynamicSql, SettingParam, SettingScope};
use crate::proto::lexer::Lexer;
use crate::proto::lexer::SqlToken::*;
use crate::proto::wire::{MAX_NAME, TableSet};
use crate::proto::{Catalog, SequenceSet, SessionEffect};

impl Analyzer<'_> {
    /// Analyzes a call of `name`. The next token opens its arguments.
    pub(super) fn call(&mut self, name: &[u8], info: &NameInfo) {
        self.add_effects(info, NameUsage::Call);
        let effects = &mut self.analysis.effects;
        match name {
            b"set_config" => self.set_config(),
            b"pg_advisory_lock"
            | b"pg_advisory_lock_shared"
            | b"pg_try_advisory_lock"
            | b"pg_try_advisory_lock_shared"
            | b"pg_advisory_unlock"
            | b"pg_advisory_unlock_shared"
            | b"pg_advisory_unlock_all" => effects.mark_session(SessionEffect::Possible),
            b"setseed" | b"dblink_connect" | b"dblink_connect_u" => {
                effects.mark_session(SessionEffect::Hidden)
            }
            b"nextval" | b"setval" => {
                effects.nextvals.add(&sequence_argument(self.catalog, &self.tokens))
            }
            b"currval" | b"lastval" => {
                let named = sequence_argument(self.catalog, &self.tokens);
                effects.currvals.add(&named);
                let is_covered = |advanced: &SequenceSet| match name {
                    b"lastval" => advanced.has_names(),
                    _ => advanced.contains_all(&named),
                };
                if self.nextvals.as_ref().is_some_and(|advanced| !is_covered(advanced)) {
                    effects.stored_currvals.add(&named);
                }
            }
            // These run a query that they are given, or read the views that they are given.
            b"query_to_xml"
            | b"query_to_xml_and_xmlschema"
            | b"cursor_to_xml"
            | b"table_to_xml"
            | b"table_to_xml_and_xmlschema"
            | b"schema_to_xml"
            | b"schema_to_xml_and_xmlschema"
            | b"database_to_xml"
            | b"database_to_xml_and_xmlschema"
            | b"ts_stat" => {
                effects.nextvals.add(&SequenceSet::ANY);
                effects.dynamic_sql = DynamicSql::Arbitrary;
                effects.is_uncertain = true;
            }
            b"pg_prepared_statement" => effects.lists_statements = true,
            b"pg_backend_pid" | b"pg_cancel_backend" | b"pg_terminate_backend" => {
                self.analysis.uses_process_id = true
            }
            _ if info.function == Some(Volatility::Volatile) => {
                effects.writes = TableSet::ALL;
                effects.is_uncertain = true;
            }
            _ => {}
        }
    }

    fn set_config(&mut self) {
        let mut arguments = self.tokens.clone().take(MAX_DEPTH);
        let start = [(); 3].map(|()| arguments.next());
        let mut depth = usize::from(start[2] == Some(Punct(b'(')));
        let mut last = start[2];
        for token in arguments {
            match token {
                Punct(b')') if depth == 0 => break,
                Punct(b')') => depth -= 1,
                Punct(b'(') => depth += 1,
                _ => {}
            }
            last = Some(token).filter(|_| last == Some(Punct(b',')) || token == Punct(b','));
        }
        let scope = match last {
            Some(Word(flag) | Text(flag)) if flag.eq_ignore_ascii_case(b"true") => {
                SettingScope::Transaction
            }
            _ => SettingScope::Session,
        };
        match start {
            [_, Some(Text(name)), Some(Punct(b',') | Cast)] => {
                self.analysis.effects.set(Some(&name.to_ascii_lowercase()), scope)
            }
            [_, Some(Parameter(parameter)), Some(Punct(b',') | Cast)] => {
                self.analysis.setting_params.push(SettingParam { parameter, scope })
            }
            _ => self.analysis.effects.set(None, scope),
        }
    }
}

/// The sequences that a call's first argument may name. `arguments` start at the parenthesis.
pub(in crate::proto) fn sequence_argument(catalog: &Catalog, arguments: &Lexer<'_>) -> SequenceSet {
    let mut depth = 0usize;
    let mut literal = None;
    let mut is_table = false;
    for token in arguments.clone().take(MAX_DEPTH) {
        match token {
            Punct(b')' | b',') if depth <= 1 => break,
            Punct(b'(') => depth += 1,
            Punct(b')') => depth -= 1,
            Punct(b'.' | b',') | Cast => {}
            Text(text) if literal.is_none() => literal = Some(text),
            Text(_) if is_table => {}
            _ if token.is_word("pg_get_serial_sequence") => is_table = true,
            _ if token.is_any_word(&["pg_catalog", "regclass", "text"]) => {}
            _ => return SequenceSet::ANY,
        }
    }
    match literal.and_then(relation_name) {
        Some(name) if is_table => catalog
            .lookup(&name)
            .effects(NameUsage::Default)
            .map(|effects| effects.nextvals.clone())
            .filter(|nextvals| !nextvals.is_empty())
            .unwrap_or(SequenceSet::ANY),
        Some(name) => SequenceSet::of(&name),
        None => SequenceSet::ANY,
    }
}

/// The last part of a name as `regclass` reads it, if it is plain enough to be sure of.
fn relation_name(text: &[u8]) -> Option<Vec<u8>> {
    let name = match text.rsplit(|&byte| byte == b'.').next()?.trim_ascii() {
        [b'"', quoted @ .., b'"'] => quoted.to_vec(),
        [b'0'..=b'9', ..] => return None,
        bare => bare.to_ascii_lowercase(),
    };
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-$ ".contains(byte);
    ((1..=MAX_NAME).contains(&name.len()) && name.iter().all(is_plain)).then_some(name)
}
