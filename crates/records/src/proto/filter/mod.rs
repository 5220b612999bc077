//! The expressions that choose records, as in `service == "game" and bytes_down > 1MiB`.
//! A test of a field that is null fails, so its negation holds.

mod tokens;
mod values;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use farspan_model::{Field, FieldKind, ParseError, printable};
use ipnet::IpNet;
use tokens::{FilterLexer, FilterToken};
pub use values::parse_time;

pub const MAX_LENGTH: usize = 8 << 10;
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RecordFilter {
    /// With nothing in it, every record passes.
    And(Vec<RecordFilter>),
    Or(Vec<RecordFilter>),
    Not(Box<RecordFilter>),
    Field(Field, Predicate),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Predicate {
    Null,
    Between(RangeInclusive<i64>),
    Equals(String),
    Contains(String),
    InPrefix(IpNet),
}

/// It shows as the text, a caret and a hint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FilterError {
    pub text: String,
    /// In characters, from 1.
    pub column: usize,
    pub error: ParseError,
}

/// What is wrong, and at which byte.
type SyntaxError = (usize, ParseError);

impl FromStr for RecordFilter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let parse = || {
            let tokens = &mut FilterLexer::tokenize(text)?;
            let filter = if tokens.is_at_end() { Self::default() } else { parse_or(tokens, 0)? };
            if tokens.is_at_end() {
                Ok(filter)
            } else {
                Err(tokens.unexpected("`and`, `or` or the end"))
            }
        };
        parse().map_err(|(at, error): SyntaxError| FilterError {
            text: text.into(),
            column: text[..at].chars().count() + 1,
            error,
        })
    }
}

impl Default for RecordFilter {
    fn default() -> Self {
        Self::And(Vec::new())
    }
}

impl RecordFilter {
    /// Adds the fields that it reads to `out`.
    pub fn collect_fields(&self, out: &mut Vec<Field>) {
        match self {
            Self::And(parts) | Self::Or(parts) => {
                parts.iter().for_each(|part| part.collect_fields(out))
            }
            Self::Not(inner) => inner.collect_fields(out),
            Self::Field(field, _) => out.push(*field),
        }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self::Not(self.into()) } else { self }
    }
}

fn parse_or(tokens: &mut FilterLexer, depth: usize) -> Result<RecordFilter, SyntaxError> {
    parse_separated(tokens, &["or", "||"], RecordFilter::Or, |tokens| {
        parse_separated(tokens, &["and", "&&"], RecordFilter::And, |tokens| {
            parse_term(tokens, depth)
        })
    })
}

fn parse_separated(
    tokens: &mut FilterLexer,
    separators: &[&str],
    join: fn(Vec<RecordFilter>) -> RecordFilter,
    mut part: impl FnMut(&mut FilterLexer) -> Result<RecordFilter, SyntaxError>,
) -> Result<RecordFilter, SyntaxError> {
    let mut parts = vec![part(tokens)?];
    while tokens.accept(separators).is_some() {
        parts.push(part(tokens)?);
    }
    Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
}

fn parse_term(tokens: &mut FilterLexer, depth: usize) -> Result<RecordFilter, SyntaxError> {
    if depth > MAX_DEPTH {
        return Err((
            tokens.offset(),
            ParseError::new("it is nested too deeply", format!("{MAX_DEPTH} levels are the most")),
        ));
    } else if tokens.accept(&["not", "!"]).is_some() {
        return Ok(parse_term(tokens, depth + 1)?.negated_if(true));
    } else if tokens.accept(&["("]).is_some() {
        let inner = parse_or(tokens, depth + 1)?;
        return tokens.expect(&[")"], "a closing bracket").map(|_| inner);
    }
    let name = tokens.value("a field, such as `service`")?;
    let field: Field = name.text.parse().map_err(|error| (name.offset, error))?;
    let is_negated = tokens.accept(&["not"]).is_some();
    let operators: &[&str] = match (field.kind(), is_negated) {
        (FieldKind::Text, true) => &["in", "contains"],
        (_, true) => &["in"],
        (FieldKind::Text, false) => &["==", "=", "!=", "in", "contains"],
        (FieldKind::Id | FieldKind::Flag, false) => &["==", "=", "!=", "in"],
        (_, false) => &["==", "=", "!=", "<", "<=", ">", ">=", "in"],
    };
    let listed: Vec<_> = operators.iter().copied().filter(|&it| it != "=").collect();
    let operator =
        tokens.expect(operators, &format!("one of {} after `{field}`", listed.join(" ")))?;
    let test = |tokens: &mut FilterLexer| {
        let value: FilterToken = tokens.value("a value")?;
        values::parse_predicate(field, operator, &value)
            .map(|test| RecordFilter::Field(field, test))
            .map_err(|error| (value.offset, error))
    };
    let filter = match (operator == "in").then(|| tokens.accept(&["[", "("])).flatten() {
        Some(bracket) => {
            let list = parse_separated(tokens, &[","], RecordFilter::Or, test)?;
            tokens
                .expect(
                    if bracket == "[" { &["]"] } else { &[")"] },
                    "a comma or a closing bracket",
                )
                .map(|_| list)?
        }
        None => test(tokens)?,
    };
    Ok(filter.negated_if(is_negated || operator == "!="))
}

impl fmt::Display for FilterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { text, column, error } = self;
        let skipped = column.saturating_sub(60);
        let before = printable(&text.chars().take(column - 1).skip(skipped).collect::<String>());
        let after = printable(&text.chars().skip(column - 1).take(40).collect::<String>());
        let indent = before.chars().count();
        write!(
            f,
            "{}, at column {column}\n  {before}{after}\n  {:indent$}^\nhelp: {}",
            error.problem, "", error.hint
        )
    }
}

impl std::error::Error for FilterError {}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn and_binds_tighter_than_or_and_values_take_their_units() {
        let test = RecordFilter::Field;
        let text = r#"sni == "a\"\u00e9" or client in 10.0.0.0/8 AND not (bytes_down>1KiB) && connect_ms <= 1.5"#;
        let all = vec![
            test(Field::Client, Predicate::InPrefix("10.0.0.0/8".parse().unwrap())),
            test(Field::BytesDown, Predicate::Between(1025..=i64::MAX)).negated_if(true),
            test(Field::ConnectMs, Predicate::Between(0..=1500)),
        ];
        assert_eq!(
            text.parse(),
            Ok(RecordFilter::Or(vec![
                test(Field::Sni, Predicate::Equals("a\"é".into())),
                RecordFilter::And(all)
            ]))
        );
        assert_eq!("end not in [reset]".parse::<RecordFilter>(), "end != 'reset'".parse());
    }

    #[test]
    fn a_mistake_is_shown_at_its_column() {
        let shown = "a record has no field \"servce\", at column 16\n  sni == 'é' and servce == 1\n                 ^\nhelp: did you mean `service`?";
        assert_eq!(
            "sni == 'é' and servce == 1".parse::<RecordFilter>().unwrap_err().to_string(),
            shown
        );
        for (text, column, words) in [
            ("end == rest", 8, "`reset`"),
            ("service > 1", 9, "one of =="),
            ("bytes_up > 1 MiB", 14, "`and`"),
            ("bytes_up > lots", 12, "not a size"),
            ("client in 10.0.0.1/8", 11, "bits set"),
            ("(sni == 'a", 9, "closing quote"),
            ("(sni == a", 10, "closing bracket"),
            (&"(".repeat(99), 34, "too deeply"),
        ] {
            let error = text.parse::<RecordFilter>().unwrap_err();
            assert!(error.column == column && error.to_string().contains(words), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn no_error_can_steer_a_terminal(text in r#"(sni|id|start|not|in|==|<|[ ()\[\],"'\\\x1b\x9bé1]){0,9}"#) {
            let said = text.parse::<RecordFilter>().err().map(|error| error.to_string()).unwrap_or_default();
            prop_assert!(!said.replace('\n', "").contains(char::is_control));
        }
    }
}
