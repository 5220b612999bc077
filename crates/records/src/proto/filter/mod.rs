//! The filter language, as in `service == "game" and bytes_down > 1MiB`, and its recursive-descent
//! parser. A comparison with a null field is false, so its negation is true.

mod lexer;
mod values;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use farspan_model::{Field, FieldKind, ParseError, printable};
use ipnet::IpNet;
use lexer::{Lexer, Token};
pub use values::parse_time;

pub const MAX_LENGTH: usize = 8 << 10;
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RecordFilter {
    /// An empty list matches every record.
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

/// A syntax error, which displays as the filter, a caret under the mistake and a hint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FilterError {
    pub text: String,
    /// The position in characters, counted from 1.
    pub column: usize,
    pub error: ParseError,
}

/// A [`FilterError`] without the filter's text.
struct SyntaxError {
    /// The position in bytes.
    offset: usize,
    error: ParseError,
}

impl SyntaxError {
    fn new(offset: usize, problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { offset, error: ParseError::new(problem, hint) }
    }
}

impl FromStr for RecordFilter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let parse = || {
            let lexer = &mut Lexer::tokenize(text)?;
            let filter = if lexer.is_at_end() { Self::default() } else { parse_or(lexer, 0)? };
            if lexer.is_at_end() {
                Ok(filter)
            } else {
                Err(lexer.unexpected("`and`, `or` or the end"))
            }
        };
        parse().map_err(|SyntaxError { offset, error }| FilterError {
            text: text.into(),
            column: text[..offset].chars().count() + 1,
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
    /// Appends the fields that the filter reads to `out`.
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

fn parse_or(lexer: &mut Lexer, depth: usize) -> Result<RecordFilter, SyntaxError> {
    parse_separated(lexer, &["or", "||"], RecordFilter::Or, |lexer| {
        parse_separated(lexer, &["and", "&&"], RecordFilter::And, |lexer| parse_term(lexer, depth))
    })
}

fn parse_separated(
    lexer: &mut Lexer,
    separators: &[&str],
    join: fn(Vec<RecordFilter>) -> RecordFilter,
    mut part: impl FnMut(&mut Lexer) -> Result<RecordFilter, SyntaxError>,
) -> Result<RecordFilter, SyntaxError> {
    let mut parts = vec![part(lexer)?];
    while lexer.accept(separators).is_some() {
        parts.push(part(lexer)?);
    }
    Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
}

fn parse_term(lexer: &mut Lexer, depth: usize) -> Result<RecordFilter, SyntaxError> {
    if depth > MAX_DEPTH {
        let hint = format!("{MAX_DEPTH} levels are the most");
        return Err(SyntaxError::new(lexer.offset(), "it is nested too deeply", hint));
    } else if lexer.accept(&["not", "!"]).is_some() {
        return Ok(parse_term(lexer, depth + 1)?.negated_if(true));
    } else if lexer.accept(&["("]).is_some() {
        let inner = parse_or(lexer, depth + 1)?;
        return lexer.expect(&[")"], "a closing bracket").map(|_| inner);
    }
    parse_comparison(lexer)
}

fn parse_comparison(lexer: &mut Lexer) -> Result<RecordFilter, SyntaxError> {
    let name = lexer.value("a field, such as `service`")?;
    let field: Field =
        name.text.parse().map_err(|error| SyntaxError { offset: name.offset, error })?;
    let is_negated = lexer.accept(&["not"]).is_some();
    let operators: &[&str] = match (field.kind(), is_negated) {
        (FieldKind::Text, true) => &["in", "contains"],
        (_, true) => &["in"],
        (FieldKind::Text, false) => &["==", "=", "!=", "in", "contains"],
        (FieldKind::Id | FieldKind::Flag, false) => &["==", "=", "!=", "in"],
        (_, false) => &["==", "=", "!=", "<", "<=", ">", ">=", "in"],
    };
    let listed: Vec<_> = operators.iter().copied().filter(|&operator| operator != "=").collect();
    let operator =
        lexer.expect(operators, &format!("one of {} after `{field}`", listed.join(" ")))?;
    let predicate = |lexer: &mut Lexer| {
        let value: Token = lexer.value("a value")?;
        values::parse_predicate(field, operator, &value)
            .map(|predicate| RecordFilter::Field(field, predicate))
            .map_err(|error| SyntaxError { offset: value.offset, error })
    };
    let filter = match (operator == "in").then(|| lexer.accept(&["[", "("])).flatten() {
        Some(bracket) => {
            let list = parse_separated(lexer, &[","], RecordFilter::Or, predicate)?;
            let closing = if bracket == "[" { "]" } else { ")" };
            lexer.expect(&[closing], "a comma or a closing bracket")?;
            list
        }
        None => predicate(lexer)?,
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
        let predicate = RecordFilter::Field;
        let text = r#"sni == "a\"\u00e9" or client in 10.0.0.0/8 AND not (bytes_down>1KiB) && connect_ms <= 1.5"#;
        let all = vec![
            predicate(Field::Client, Predicate::InPrefix("10.0.0.0/8".parse().unwrap())),
            predicate(Field::BytesDown, Predicate::Between(1025..=i64::MAX)).negated_if(true),
            predicate(Field::ConnectMs, Predicate::Between(0..=1500)),
        ];
        assert_eq!(
            text.parse(),
            Ok(RecordFilter::Or(vec![
                predicate(Field::Sni, Predicate::Equals("a\"é".into())),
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
            let message = text.parse::<RecordFilter>().err().map(|error| error.to_string()).unwrap_or_default();
            prop_assert!(!message.replace('\n', "").contains(char::is_control));
        }
    }
}
