//! Parses a value according to the kind of the field that it is compared with.

use std::net::SocketAddr;

use farspan_model::units::{parse_duration, parse_size};
use farspan_model::{AddressRule, Field, FieldKind, FlowId, ParseError, unix_millis};

use super::Predicate;
use super::lexer::Token;

/// For `!=` this returns the predicate of `==`, which the caller negates.
pub(super) fn parse_predicate(
    field: Field,
    operator: &str,
    Token { text, is_quoted, .. }: &Token,
) -> Result<Predicate, ParseError> {
    let number = match (field.kind(), text.as_str()) {
        (_, "null") if !is_quoted && matches!(operator, "==" | "=" | "!=" | "in") => {
            return Ok(Predicate::Null);
        }
        (FieldKind::Text, _) => return text_predicate(field, operator, text),
        (FieldKind::Id, _) => text.parse::<FlowId>()?.0 as i64,
        (FieldKind::Time, _) => parse_time(text)?,
        (FieldKind::Flag, "true" | "false") => (text == "true").into(),
        (FieldKind::Flag, _) => {
            return Err(ParseError::new(
                format!("{text:?} is neither true nor false"),
                "write one of the two",
            ));
        }
        (FieldKind::Duration, _) => match text.parse::<f64>() {
            Ok(milliseconds) if milliseconds >= 0.0 => (milliseconds * 1e3).round() as i64,
            _ => parse_duration(text)?.as_micros() as i64,
        },
        (FieldKind::Count, _) => {
            text.parse::<u64>().or_else(|_| parse_size(text))?.min(i64::MAX as u64) as i64
        }
    };
    Ok(Predicate::Between(match operator {
        "<" => 0..=number - 1,
        "<=" => 0..=number,
        ">" => number.saturating_add(1)..=i64::MAX,
        ">=" => number..=i64::MAX,
        _ => number..=number,
    }))
}

/// Parses a date, or a date and a time in UTC, to milliseconds since 1970.
pub fn parse_time(text: &str) -> Result<i64, ParseError> {
    let parse =
        |rest| humantime::parse_rfc3339_weak(&format!("{}{rest}", text.trim_end_matches('Z'))).ok();
    ["", ":00", "T00:00:00"].into_iter().find_map(parse).map(unix_millis).ok_or_else(|| {
        ParseError::new(
            format!("{text:?} is not a time"),
            "write it in UTC, like 2026-01-31T09:30:00Z or 2026-01-31",
        )
    })
}

fn text_predicate(field: Field, operator: &str, text: &str) -> Result<Predicate, ParseError> {
    match (field, field.allowed_values()) {
        _ if operator == "contains" => Ok(Predicate::Contains(text.into())),
        (Field::Client, _) if text.parse::<SocketAddr>().is_ok() => {
            Err(ParseError::new("`client` is the address alone", "its port is `client_port`"))
        }
        (Field::Client | Field::Address, _) if text.parse::<SocketAddr>().is_err() => {
            AddressRule::parse_prefix(text).map(Predicate::InPrefix)
        }
        (_, Some(allowed)) if !allowed.contains(&text) => {
            Err(ParseError::with_suggestion(format!("`{field}` is never {text:?}"), text, &allowed))
        }
        _ => Ok(Predicate::Equals(text.into())),
    }
}
