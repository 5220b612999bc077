//! `[shield]`.

use std::path::Path;

use farspan_model::units::parse_rate;
use farspan_model::{AddressRule, ParseError, ShieldMode};

use super::nodes;
use crate::ShieldConfig;
use crate::reader::{Result, Value};

pub(super) fn shield(value: Value<'_>, folder: &Path) -> Result<ShieldConfig> {
    let table = value.table(
        "[shield]",
        &[
            "mode",
            "deny_files",
            "never_block",
            "overload",
            "rule_timeout",
            "accept_from",
            "xdp",
            "syns_per_client",
        ],
    )?;
    let default = ShieldConfig::default();
    let modes = ShieldMode::ALL.iter().map(|&it| (it.word(), it)).collect::<Vec<_>>();
    let rate = |value: Value<'_>| value.parse_with(parse_rate);
    let overload = table.optional("overload", |value| {
        value.table("`overload`", &["flows", "datagrams", "requests"])
    })?;
    let floor = |key| overload.as_ref().map_or(Ok(None), |table| table.optional(key, rate));
    let xdp = distinct(table.list("xdp", |value| value.parse_with(interface))?);
    if xdp.is_empty() {
        table.forbid(
            "syns_per_client",
            "is for XDP, which is off",
            "name an interface in `xdp`, or use `limits` on a service",
        )?;
    }
    Ok(ShieldConfig {
        mode: table
            .optional("mode", |value| value.keyword("a mode", &modes))?
            .unwrap_or(default.mode),
        deny_files: distinct(table.list("deny_files", |value| list_file(value, folder))?),
        never_block: table
            .list("never_block", |value| value.parse_with(AddressRule::parse_prefix))?,
        overload_flows: floor("flows")?.unwrap_or(default.overload_flows),
        overload_datagrams: floor("datagrams")?.unwrap_or(default.overload_datagrams),
        overload_requests: floor("requests")?.unwrap_or(default.overload_requests),
        rule_timeout: table
            .optional("rule_timeout", Value::duration)?
            .unwrap_or(default.rule_timeout),
        accept_from: nodes(&table, "accept_from")?,
        xdp,
        syns_per_client: table
            .optional("syns_per_client", rate)?
            .unwrap_or(default.syns_per_client),
    })
}

fn list_file(value: Value<'_>, folder: &Path) -> Result<std::path::PathBuf> {
    match value.text()?.contains("://") {
        true => Err(value.error(
            "`deny_files` takes files, not URLs",
            "have a timer download it; the node notices when the file changes",
        )),
        false => value.path(folder),
    }
}

/// As the kernel's `dev_valid_name`.
fn interface(name: &str) -> std::result::Result<String, ParseError> {
    match (1..16).contains(&name.len())
        && !name.contains(|c: char| c.is_whitespace() || c.is_control() || "/:".contains(c))
    {
        true => Ok(name.into()),
        false => Err(ParseError::new(
            format!("{name:?} is not the name of an interface"),
            "`ip link` lists them",
        )),
    }
}

fn distinct<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}
