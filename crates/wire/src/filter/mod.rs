//! The expressions that choose records, as in `service == "game" and bytes_down > 1MiB`.
//! A test of a field that is null fails, so its negation holds.

mod tokens;
mod values;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use farspan_model::{Field, FieldKind, ParseError, printable};
use ipnet::IpNet;
use tokens::{Token, Tokens};
pub use values::time;

pub const MAX_LENGTH: usize = 8 << 10;
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Filter {
    /// With nothing in it, every record passes.
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Test(Field, Test),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Test {
    Null,
    Between(RangeInclusive<i64>),
    Is(String),
    Contains(String),
    Within(IpNet),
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
type Problem = (usize, ParseError);

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let parse = || {
            let tokens = &mut Tokens::read(text)?;
            let filter = if tokens.is_at_end() { Self::default() } else { any(tokens, 0)? };
            if tokens.is_at_end() {
                Ok(filter)
            } else {
                Err(tokens.unexpected("`and`, `or` or the end"))
            }
        };
        parse().map_err(|(at, error): Problem| FilterError {
            text: text.into(),
            column: text[..at].chars().count() + 1,
            error,
        })
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::All(Vec::new())
    }
}

impl Filter {
    /// Adds the fields that it reads to `out`.
    pub fn fields(&self, out: &mut Vec<Field>) {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.fields(out)),
            Self::Not(inner) => inner.fields(out),
            Self::Test(field, _) => out.push(*field),
        }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self::Not(self.into()) } else { self }
    }
}

fn any(tokens: &mut Tokens, depth: usize) -> Result<Filter, Problem> {
    series(tokens, &["or", "||"], Filter::Any, |tokens| {
        series(tokens, &["and", "&&"], Filter::All, |tokens| one(tokens, depth))
    })
}

fn series(
    tokens: &mut Tokens,
    separators: &[&str],
    join: fn(Vec<Filter>) -> Filter,
    mut part: impl FnMut(&mut Tokens) -> Result<Filter, Problem>,
) -> Result<Filter, Problem> {
    let mut parts = vec![part(tokens)?];
    while tokens.take(separators).is_some() {
        parts.push(part(tokens)?);
    }
    Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
}

fn one(tokens: &mut Tokens, depth: usize) -> Result<Filter, Problem> {
    if depth > MAX_DEPTH {
        return Err((
            tokens.at(),
            ParseError::new("it is nested too deeply", format!("{MAX_DEPTH} levels are the most")),
        ));
    } else if tokens.take(&["not", "!"]).is_some() {
        return Ok(one(tokens, depth + 1)?.negated_if(true));
    } else if tokens.take(&["("]).is_some() {
        let inner = any(tokens, depth + 1)?;
        return tokens.expect(&[")"], "a closing bracket").map(|_| inner);
    }
    let name = tokens.value("a field, such as `service`")?;
    let field: Field = name.text.parse().map_err(|error| (name.at, error))?;
    let is_negated = tokens.take(&["not"]).is_some();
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
    let test = |tokens: &mut Tokens| {
        let value: Token = tokens.value("a value")?;
        values::test(field, operator, &value)
            .map(|test| Filter::Test(field, test))
            .map_err(|error| (value.at, error))
    };
    let filter = match (operator == "in").then(|| tokens.take(&["[", "("])).flatten() {
        Some(bracket) => {
            let list = series(tokens, &[","], Filter::Any, test)?;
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
        let (test, text) = (
            Filter::Test,
            r#"sni == "a\"\u00e9" or client in 10.0.0.0/8 AND not (bytes_down>1KiB) && connect_ms <= 1.5"#,
        );
        let all = vec![
            test(Field::Client, Test::Within("10.0.0.0/8".parse().unwrap())),
            test(Field::BytesDown, Test::Between(1025..=i64::MAX)).negated_if(true),
            test(Field::ConnectMs, Test::Between(0..=1500)),
        ];
        assert_eq!(
            text.parse(),
            Ok(Filter::Any(vec![test(Field::Sni, Test::Is("a\"é".into())), Filter::All(all)]))
        );
        assert_eq!("end not in [reset]".parse::<Filter>(), "end != 'reset'".parse());
    }

    #[test]
    fn a_mistake_is_shown_at_its_column() {
        let shown = "a record has no field \"servce\", at column 16\n  sni == 'é' and servce == 1\n                 ^\nhelp: did you mean `service`?";
        assert_eq!("sni == 'é' and servce == 1".parse::<Filter>().unwrap_err().to_string(), shown);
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
            let error = text.parse::<Filter>().unwrap_err();
            assert!(error.column == column && error.to_string().contains(words), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn no_error_can_steer_a_terminal(text in r#"(sni|id|start|not|in|==|<|[ ()\[\],"'\\\x1b\x9bé1]){0,9}"#) {
            let said = text.parse::<Filter>().err().map(|error| error.to_string()).unwrap_or_default();
            prop_assert!(!said.replace('\n', "").contains(char::is_control));
        }
    }
}
