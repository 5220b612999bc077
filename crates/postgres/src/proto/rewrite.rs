//! Rewrites the calls that a client's backend would answer wrongly: `currval` and `lastval` for
//! values from another backend, and calls that use the client's process ID. A call is replaced only
//! where the result is certain. A backend has no other client's values, so a call that is left
//! alone returns the right value or fails.

use std::ops::Range;

use super::analyze::{Analyzer, is_create_table_as, sequence_argument};
use super::sequences::{Sequence, SequenceValue};
use super::{Catalog, Effects, SequenceSet, SequenceState};
use crate::proto::lexer::SqlToken::*;
use crate::proto::lexer::{Lexer, SqlToken};

/// The most bytes that are added to one text. Later calls are left alone.
const MAX_ADDED: usize = 16 << 20;
/// The transaction has used a sequence if it holds this lock on it.
const LOCKS: &str = "SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_sequence ON seqrelid = relation \
    WHERE pid = pg_catalog.pg_backend_pid() AND mode = 'RowExclusiveLock'";

pub(super) struct Rewriter<'a> {
    catalog: &'a Catalog,
    sequences: &'a SequenceState,
    process_id: u32,
    text: &'a [u8],
    /// What the turn may have done before the current statement.
    earlier: Effects,
    /// Any sequence may have advanced, with no lock left to show it.
    is_stale: bool,
    edits: Vec<Edit>,
    added: usize,
}

struct Edit {
    range: Range<usize>,
    replacement: Vec<u8>,
}

/// A token, and where it ends in the whole text.
#[derive(Clone, Copy)]
struct Lexeme<'a> {
    token: SqlToken<'a>,
    end: usize,
}

/// How the calls of one statement may be replaced.
struct RewriteRules {
    /// These sequences must be left to the backend.
    unknown: SequenceSet,
    /// The transaction may have advanced a sequence, which its locks show.
    checks_locks: bool,
    /// The statement returns the process ID to the client, and does not look it up in a table.
    returns_process_id: bool,
}

impl<'a> Rewriter<'a> {
    /// Returns the text with its calls replaced, or `None` if it has none to replace. `earlier` are
    /// the effects of the turn so far.
    pub fn apply(
        catalog: &'a Catalog,
        sequences: &'a SequenceState,
        process_id: u32,
        earlier: &Effects,
        text: &'a [u8],
    ) -> Option<Vec<u8>> {
        let mut rewriter = Self {
            catalog,
            sequences,
            process_id,
            text,
            earlier: earlier.clone(),
            is_stale: sequences.needs_probe(),
            edits: Vec::new(),
            added: 0,
        };
        rewriter.each_statement(0..text.len(), Self::statement);
        let mut out = Vec::new();
        let mut copied = 0;
        for Edit { range, replacement } in &rewriter.edits {
            out.extend_from_slice(&text[copied..range.start]);
            out.extend_from_slice(replacement);
            copied = range.end;
        }
        (copied > 0).then(|| [&out, &text[copied..]].concat())
    }

    fn lexemes(&self, range: Range<usize>) -> impl Iterator<Item = Lexeme<'a>> + use<'a> {
        let mut tokens = Lexer(&self.text[range.clone()]);
        std::iter::from_fn(move || {
            tokens.next().map(|token| Lexeme { token, end: range.end - tokens.0.len() })
        })
    }

    fn has_word(&self, range: &Range<usize>, words: &[&str]) -> bool {
        self.lexemes(range.clone()).any(|lexeme| lexeme.token.is_any_word(words))
    }

    fn each_statement(&mut self, range: Range<usize>, visit: fn(&mut Self, Range<usize>)) {
        let ends = self.lexemes(range.clone()).filter(|lexeme| lexeme.token == Punct(b';'));
        let mut start = range.start;
        for end in ends.map(|lexeme| lexeme.end).chain([range.end]) {
            let statement = std::mem::replace(&mut start, end)..end;
            // The statements inside these are stored, and must stay as they are.
            if self.has_word(&statement, &["create"])
                && self.has_word(&statement, &["atomic", "rule"])
            {
                return;
            }
            visit(self, statement);
        }
    }

    fn statement(&mut self, range: Range<usize>) {
        let Some(Lexeme { token: first, .. }) = self.lexemes(range.clone()).next() else { return };

        let effects = self.catalog.analyze(&self.text[range.clone()]).effects;
        if self.runs_query(range.clone()) {
            let returns_process_id =
                first.is_word("select") && !self.has_word(&range, &["from", "into"]);
            self.query(range, &effects, returns_process_id);
        } else if first.is_word("call") {
            self.call(range);
        } else if first.is_word("do") {
            self.earlier.merge(&effects);
            self.do_block(range);
        } else if first.is_word("discard") {
            self.is_stale = true;
        }
        self.earlier.merge(&effects);
        if first.is_any_word(&["commit", "end", "rollback", "abort", "prepare", "call", "do"]) {
            self.is_stale |= self.earlier.may_nextval();
        }
    }

    /// Whether a statement evaluates its calls at once, and stores none of them.
    fn runs_query(&self, range: Range<usize>) -> bool {
        let verbs = ["select", "with", "values", "insert", "update", "delete", "merge", "copy"];

        let mut lexemes = self.lexemes(range.clone());
        let mut first = lexemes.next();
        if first.is_some_and(|lexeme| lexeme.token.is_word("explain")) {
            let others = ["create", "declare", "execute"];
            first = lexemes
                .find(|lexeme| {
                    lexeme.token.is_any_word(&verbs) || lexeme.token.is_any_word(&others)
                })
                .filter(|lexeme| {
                    self.has_word(&(range.start..lexeme.end), &["analyze", "analyse"])
                });
        }
        first.is_some_and(|Lexeme { token, end }| {
            token == Punct(b'(')
                || token.is_any_word(&verbs)
                || token.is_word("create") && is_create_table_as(&Lexer(&self.text[end..range.end]))
        })
    }

    /// Rewrites a query. RETURNING is evaluated for each row, so it gets rules of its own.
    fn query(&mut self, range: Range<usize>, effects: &Effects, returns_process_id: bool) {
        let returning =
            self.lexemes(range.clone()).find(|lexeme| lexeme.token.is_word("returning"));
        let middle = returning.map_or(range.end, |lexeme| lexeme.end - "returning".len());
        let repeats = self.has_word(&range, &["select", "update", "delete", "merge"]);
        let rules = RewriteRules { returns_process_id, ..self.rules(effects, repeats) };
        self.replace_calls(range.start..middle, &rules);
        self.replace_calls(middle..range.end, &self.rules(effects, true));
    }

    /// A procedure's arguments are evaluated before it runs, and may have no subquery.
    fn call(&mut self, range: Range<usize>) {
        let open = self.lexemes(range.clone()).find(|lexeme| lexeme.token == Punct(b'('));
        let arguments = open.map_or(range.end, |open| open.end - 1)..range.end;
        let mut unknown = self.catalog.analyze(&self.text[arguments.clone()]).effects.nextvals;
        if self.is_stale || self.earlier.may_nextval() {
            unknown = SequenceSet::ANY;
        }
        let rules = RewriteRules { unknown, checks_locks: false, returns_process_id: false };
        self.replace_calls(arguments, &rules);
    }

    /// Only a block of PL/pgSQL between dollar signs, which stays in one transaction, is changed.
    fn do_block(&mut self, range: Range<usize>) {
        if self.has_word(&range, &["language"]) && !self.has_word(&range, &["plpgsql"]) {
            return;
        }
        let body = self.lexemes(range).find_map(|Lexeme { token, end }| {
            let Text(body) = token else { return None };
            let rest = self.text[..end].strip_suffix(b"$")?;
            let end = rest.iter().rposition(|&byte| byte == b'$')?;
            Some(end - body.len()..end)
        });
        let ends_transaction = ["commit", "rollback", "call", "discard"];
        if let Some(body) = body.filter(|body| !self.has_word(body, &ends_transaction)) {
            self.each_statement(body, |rewriter, range| {
                if !rewriter.has_word(&range, &["create", "alter", "prepare"]) {
                    let effects =
                        Analyzer::body(rewriter.catalog, &rewriter.text[range.clone()], 0);
                    rewriter.query(range, &effects, false);
                }
            });
        }
    }

    /// With `repeats`, a call may be evaluated for many rows, while the locks are read only once.
    fn rules(&self, effects: &Effects, repeats: bool) -> RewriteRules {
        let unknown = match (self.is_stale, repeats) {
            (true, _) => SequenceSet::ANY,
            (false, true) => effects.nextvals.clone(),
            (false, false) => SequenceSet::default(),
        };
        let checks_locks = self.earlier.may_nextval() || effects.may_nextval();
        RewriteRules { unknown, checks_locks, returns_process_id: false }
    }

    fn replace_calls(&mut self, range: Range<usize>, rules: &RewriteRules) {
        let mut lexemes = self.lexemes(range.clone());
        let mut before = [None::<Lexeme<'a>>; 2];
        let mut depth = 0usize;
        while let Some(lexeme) = lexemes.next().filter(|_| self.added < MAX_ADDED) {
            match lexeme.token {
                Punct(b'(') => depth += 1,
                Punct(b')') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if let Some(call) = self.find_call(lexeme, before, range.end)
                && let Some(replacement) = self.replacement(lexeme, &call, rules, depth)
            {
                // The calls among its arguments stay as they are.
                lexemes = self.lexemes(call.end..range.end);
                self.added += replacement.len();
                self.edits.push(Edit { range: call, replacement });
            }
            before = [Some(lexeme), before[0]];
        }
    }

    /// The range of the call that `name` starts, with its arguments, if it is one that may be
    /// rewritten. `before` has the two lexemes before it, the latest first.
    fn find_call(
        &self,
        name: Lexeme<'a>,
        before: [Option<Lexeme<'a>>; 2],
        end: usize,
    ) -> Option<Range<usize>> {
        let functions =
            ["currval", "lastval", "pg_backend_pid", "pg_cancel_backend", "pg_terminate_backend"];
        let function = functions.into_iter().find(|function| name.token.is_word(function))?;
        let start = match before {
            [Some(Lexeme { token: Punct(b'.'), .. }), schema] => {
                schema.filter(|lexeme| lexeme.token.is_word("pg_catalog"))?.end - "pg_catalog".len()
            }
            _ => name.end - function.len(),
        };
        let takes_nothing = matches!(function, "lastval" | "pg_backend_pid");
        let mut depth = 0usize;
        for (at, lexeme) in self.lexemes(name.end..end).take(256).enumerate() {
            match (lexeme.token, depth) {
                // With other arguments, it is a function of the user's own.
                (Punct(b','), 1) if function == "currval" => return None,
                (token, 1) if at == 1 && (token == Punct(b')')) != takes_nothing => {
                    return None;
                }
                (Punct(b'('), _) => depth += 1,
                (_, 0) => return None,
                (Punct(b')'), 1) => return Some(start..lexeme.end),
                (Punct(b')'), _) => depth -= 1,
                _ => {}
            }
        }
        None
    }

    /// Redirects a signal for the client's own process ID to its backend. The ID must be a number
    /// or a parameter. The call's parentheses start at `open`.
    fn rewrite_signal(&self, open: usize, call: &Range<usize>) -> Option<Vec<u8>> {
        let mut lexemes = self.lexemes(open..call.end);
        let start = lexemes.next()?.end;
        let end =
            lexemes.next().filter(|lexeme| matches!(lexeme.token, Number | Parameter(_)))?.end;
        lexemes.next().filter(|lexeme| matches!(lexeme.token, Punct(b')' | b',') | Cast))?;
        let id = &self.text[start..end];
        let branch = format!(
            "::pg_catalog.int4 WHEN {} THEN pg_catalog.pg_backend_pid() ELSE ",
            self.process_id
        );
        let before = &self.text[call.start..start];
        Some(
            [before, b"CASE ", id, branch.as_bytes(), id, b" END", &self.text[end..call.end]]
                .concat(),
        )
    }

    /// The call stays as the last branch of a CASE, which gives the result's column its name.
    fn replacement(
        &self,
        name: Lexeme<'a>,
        call: &Range<usize>,
        rules: &RewriteRules,
        depth: usize,
    ) -> Option<Vec<u8>> {
        let arguments = &self.text[name.end..call.end];
        if name.token.is_any_word(&["pg_cancel_backend", "pg_terminate_backend"]) {
            return self.rewrite_signal(name.end, call);
        }
        let moved = |value: &SequenceValue| value.number.filter(|_| value.is_moved);
        let unless_locked = |which: &str| match rules.checks_locks {
            true => format!("NOT EXISTS ({LOCKS}{which})"),
            false => "true".into(),
        };
        let mut branches = Vec::new();
        let mut result_type = "int8";
        if name.token.is_word("currval") {
            let named = sequence_argument(self.catalog, &Lexer(arguments));
            for (oid, Sequence { name, value }) in &self.sequences.current {
                if let Some(number) = moved(value)
                    && named.may_contain(name)
                    && !rules.unknown.may_contain(name)
                {
                    let is_current = unless_locked(&format!(" AND relation = '{oid}'"));
                    let rest = format!(
                        "::pg_catalog.regclass::pg_catalog.oid = '{oid}' AND {is_current} THEN {number} "
                    );
                    branches.extend([b"WHEN ", arguments, rest.as_bytes()].concat());
                }
            }
        } else if name.token.is_word("lastval") && rules.unknown.is_empty() {
            let number = self.sequences.last.as_ref().and_then(moved)?;
            branches = format!("WHEN {} THEN {number} ", unless_locked("")).into();
        } else if name.token.is_word("pg_backend_pid") && rules.returns_process_id && depth == 0 {
            branches = format!("WHEN true THEN {} ", self.process_id).into();
            result_type = "int4";
        }
        let end = format!(" END AS pg_catalog.{result_type})");
        let call = &self.text[call.clone()];
        (!branches.is_empty())
            .then(|| [b" CAST(CASE ", &branches[..], b"ELSE ", call, end.as_bytes()].concat())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::analyze::tests::catalog;
    use crate::proto::sequences::tests::with_one_value;

    fn apply(sql: &str) -> Option<String> {
        let mut sequences = with_one_value();
        sequences.on_move();
        Rewriter::apply(&catalog(), &sequences, 9, &Effects::default(), sql.as_bytes())
            .map(|text| String::from_utf8(text).unwrap())
    }

    #[test]
    fn a_call_is_replaced_and_checks_the_locks_once_a_sequence_may_have_advanced() {
        for (sql, checks_locks) in [
            ("SELECT pg_catalog.CURRVAL('public.s')", false),
            ("BEGIN; SELECT lastval()", false),
            ("CALL bump(currval($1))", false),
            ("INSERT INTO newcomer VALUES (currval('s'))", true),
            ("SELECT nextval('s'); SELECT currval('s')", true),
            ("DO $a$ BEGIN PERFORM lastval(); END $a$", true),
        ] {
            let text = apply(sql).expect(sql);
            assert!(text.contains("THEN 5 "), "{text}");
            assert_eq!(text.contains("pg_locks"), checks_locks, "{text}");
        }
    }

    #[test]
    fn a_call_is_left_where_it_is_stored_or_its_value_is_not_certain() {
        for sql in [
            "SELECT 'currval(''s'')', own.currval('s'), currval('other'), lastval",
            "SELECT nextval('s'); COMMIT; SELECT currval('s')",
            "SELECT currval('s'), nextval('s') FROM users",
            "DISCARD SEQUENCES; SELECT lastval()",
            "CREATE TABLE t (a int DEFAULT currval('s'))",
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT lastval(); END",
            "DO $$ BEGIN CREATE VIEW v AS SELECT lastval(); END $$",
            "SELECT pg_terminate_backend(pg_backend_pid())",
            "SELECT 1 FROM pg_locks WHERE pid = pg_backend_pid()",
        ] {
            assert_eq!(apply(sql), None, "{sql}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_replacement_keeps_every_token_of_the_text_in_order(
            sql in r"(SELECT |DO |CALL |lastval\(\)|currval\(|pg_catalog\.|'s'|\$\$|[();']| ){0,24}"
        ) {
            let text = apply(&sql).unwrap_or_else(|| sql.clone());
            let mut rest = text.chars();
            prop_assert!(sql.chars().all(|original| rest.any(|other| other == original)));
        }
    }
}
