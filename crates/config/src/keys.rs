//! The keys and values that stand in the tables of several features.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use farspan_model::{AddressRule, CaFile, NodeName, ParseError, TargetRule};

use crate::Secret;
use crate::reader::{Result, Table, Value};

const MAX_NAME: usize = 64;
/// The longest name that SOCKS5 can carry (RFC 1929 §2).
const MAX_USER_NAME: usize = 255;

/// The names under `key`, or nothing if `all` is among them.
pub fn nodes<'a>(table: &Table<'a>, key: &'a str) -> Result<Option<Vec<NodeName>>> {
    let node = |name: &str| if name == "all" { Ok(None) } else { name.parse().map(Some) };
    Ok(table.list(key, |value| value.parse_with(node))?.into_iter().collect())
}

/// A secret that is written out, or the file or the variable that has it.
pub fn secret(value: Value<'_>, folder: &Path) -> Result<Secret> {
    if !value.is_table() {
        return value.text().map(Secret::Inline);
    }
    let table = value.table("a secret", &["file", "env"])?;
    match (table.get("file"), table.get("env")) {
        (Some(file), None) => file.path(folder).map(Secret::File),
        (None, Some(name)) => name.parse_with(|name| Ok(Secret::Env(name.into()))),
        _ => Err(value.error(
            "a secret needs exactly one source",
            "write { file = \"path\" } or { env = \"NAME\" }",
        )),
    }
}

/// Reads `ca` and `verify`, which every table for a TLS client has.
pub fn ca_file(table: &Table<'_>, folder: &Path) -> Result<Option<CaFile>> {
    let Some(path) = table.optional("ca", |value| value.path(folder))? else {
        let hint = "name the file of a private CA as `ca`; a public CA vouches only for a name";
        return table.forbid("verify", "needs `ca`", hint).map(|()| None);
    };
    let levels = [("full", true), ("ca", false)];
    let checks_name =
        table.optional("verify", |value| value.keyword("a level of trust", &levels))?;
    Ok(Some(CaFile { path, verify_name: checks_name.unwrap_or(true) }))
}

/// A rule that opens a target. `keys` are those that its table form may have.
pub fn target_rule(value: Value<'_>, name: &str, keys: &[&str]) -> Result<TargetRule> {
    if !value.is_table() {
        return value.parse::<AddressRule>().map(TargetRule::from);
    }
    let table = value.table(name, keys)?;
    let target: AddressRule = table.require("target", "127.0.0.1:22")?.parse()?;
    let within = table.optional("within", |all| match target.is_name_rule() {
        true => all.nonempty_list(|value| value.parse_with(AddressRule::parse_prefix)),
        false => Err(all.error(
            "`within` is for rules that name a host",
            "remove it; the target already says where",
        )),
    })?;
    Ok(TargetRule {
        target,
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
        within,
    })
}

/// Checks the name of a service or a relay. `of` is which of those it names.
pub fn check_name(name: &str, of: &str) -> std::result::Result<(), ParseError> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    match (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain) {
        true => Ok(()),
        false => Err(ParseError::new(
            format!("{name:?} is not a {of} name"),
            format!("use up to {MAX_NAME} letters, digits, dots, hyphens and underscores"),
        )),
    }
}

/// `taken` has the names of earlier users.
pub fn user_name(value: Value<'_>, taken: &mut HashSet<Arc<str>>) -> Result<Arc<str>> {
    value.parse_with(|name| match name {
        _ if !(1..=MAX_USER_NAME).contains(&name.len())
            || name.contains(|c: char| c == ':' || c.is_control()) =>
        {
            Err(ParseError::new(
                format!("{name:?} is not a user's name"),
                format!("use up to {MAX_USER_NAME} bytes, with no colon"),
            ))
        }
        _ if !taken.insert(name.into()) => Err(ParseError::new(
            format!("another user is already called {name:?}"),
            "give each its own name",
        )),
        _ => Ok(name.into()),
    })
}
