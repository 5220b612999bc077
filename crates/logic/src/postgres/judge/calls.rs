//! Calls of functions, and the server's own functions that use the session's state.

use farspan_wire::postgres::sql::{Token, Tokens};
use farspan_wire::postgres::{Footprint, MAX_NAME};

use super::{MAX_DEPTH, Walk};
use crate::postgres::catalog::{Facts, Function, Occasion};
use crate::postgres::effects::{DynamicSql, Naming, Scope};
use crate::postgres::{Catalog, Residue, SequenceSet};

impl Walk<'_> {
    /// The next token opens the arguments.
    pub(super) fn call(&mut self, name: &[u8], facts: &Facts) {
        self.add(facts, Occasion::Call);
        let effects = &mut self.verdict.effects;
        match name {
            b"set_config" => self.set_config(),
            b"pg_advisory_lock"
            | b"pg_advisory_lock_shared"
            | b"pg_try_advisory_lock"
            | b"pg_try_advisory_lock_shared"
            | b"pg_advisory_unlock"
            | b"pg_advisory_unlock_shared"
            | b"pg_advisory_unlock_all" => effects.leave(Residue::Possible),
            b"setseed" | b"dblink_connect" | b"dblink_connect_u" => effects.leave(Residue::Hidden),
            b"nextval" | b"setval" => effects.draws.add(&sequence(self.catalog, &self.tokens)),
            b"currval" | b"lastval" => {
                let named = sequence(self.catalog, &self.tokens);
                effects.recalls.add(&named);
                let is_own = |drawn: &SequenceSet| match name {
                    b"lastval" => drawn.has_names(),
                    _ => drawn.lists_all(&named),
                };
                if self.drawn.as_ref().is_some_and(|drawn| !is_own(drawn)) {
                    effects.stored_recalls.add(&named);
                }
            }
            // These run a query that they are given, or read views that they are told of.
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
                effects.draws.add(&SequenceSet::ANY);
                effects.dynamic_sql = DynamicSql::Arbitrary;
                effects.is_doubtful = true;
            }
            b"pg_prepared_statement" => effects.lists_statements = true,
            b"pg_backend_pid" | b"pg_cancel_backend" | b"pg_terminate_backend" => {
                self.verdict.uses_process_id = true
            }
            _ if facts.function == Some(Function::Writing) => {
                effects.writes = Footprint::ALL;
                effects.is_doubtful = true;
            }
            _ => {}
        }
    }

    fn set_config(&mut self) {
        let mut arguments = self.tokens.clone().take(MAX_DEPTH);
        let start = [(); 3].map(|()| arguments.next());
        let mut depth = usize::from(start[2] == Some(Token::Mark(b'(')));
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
        let scope = match last {
            Some(Token::Word(flag) | Token::Text(flag)) if flag.eq_ignore_ascii_case(b"true") => {
                Scope::Transaction
            }
            _ => Scope::Session,
        };
        match start {
            [_, Some(Token::Text(name)), Some(Token::Mark(b',') | Token::Cast)] => {
                self.verdict.effects.set(Some(&name.to_ascii_lowercase()), scope)
            }
            [_, Some(Token::Parameter(parameter)), Some(Token::Mark(b',') | Token::Cast)] => {
                self.verdict.naming.push(Naming { parameter, scope })
            }
            _ => self.verdict.effects.set(None, scope),
        }
    }
}

/// What the first argument of a call may name. `arguments` start at the opening bracket.
pub(in crate::postgres) fn sequence(catalog: &Catalog, arguments: &Tokens<'_>) -> SequenceSet {
    let mut depth = 0usize;
    let mut literal = None;
    let mut is_table = false;
    for token in arguments.clone().take(MAX_DEPTH) {
        match token {
            Token::Mark(b')' | b',') if depth <= 1 => break,
            Token::Mark(b'(') => depth += 1,
            Token::Mark(b')') => depth -= 1,
            Token::Mark(b'.' | b',') | Token::Cast => {}
            Token::Text(text) if literal.is_none() => literal = Some(text),
            Token::Text(_) if is_table => {}
            _ if token.is_word("pg_get_serial_sequence") => is_table = true,
            _ if ["pg_catalog", "regclass", "text"].iter().any(|word| token.is_word(word)) => {}
            _ => return SequenceSet::ANY,
        }
    }
    match literal.and_then(relation_name) {
        Some(name) if is_table => catalog
            .facts(&name)
            .effects(Occasion::Default)
            .map(|effects| effects.draws.clone())
            .filter(|draws| !draws.is_empty())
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
