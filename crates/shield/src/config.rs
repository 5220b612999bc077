//! `[shield]` in the configuration file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use farspan_config::keys::nodes;
use farspan_config::reader::{Result, Value};
use farspan_model::units::{Rate, parse_rate};
use farspan_model::{AddressRule, NodeName, ParseError, ShieldMode};
use ipnet::IpNet;

const KEYS: [&str; 8] = [
    "mode",
    "deny_files",
    "never_block",
    "overload",
    "rule_timeout",
    "accept_from",
    "xdp",
    "syns_per_client",
];

#[derive(Debug, Clone)]
pub struct ShieldConfig {
    pub mode: ShieldMode,
    pub deny_files: Vec<PathBuf>,
    pub never_block: Vec<IpNet>,
    /// A rate below these three never counts as overload.
    pub overload_flows: Rate,
    pub overload_datagrams: Rate,
    pub overload_requests: Rate,
    /// How long a rule outlasts its flood.
    pub rule_timeout: Duration,
    /// The nodes whose bans and rules this one takes on; every node when absent.
    pub accept_from: Option<Vec<NodeName>>,
    pub xdp: Vec<String>,
    pub syns_per_client: Rate,
}

impl Default for ShieldConfig {
    fn default() -> Self {
        let per_second = |count| Rate { count, period: Duration::from_secs(1) };
        Self {
            mode: ShieldMode::Watch,
            deny_files: Vec::new(),
            never_block: Vec::new(),
            overload_flows: per_second(200),
            overload_datagrams: per_second(1000),
            overload_requests: per_second(1000),
            rule_timeout: Duration::from_secs(60),
            accept_from: Some(Vec::new()),
            xdp: Vec::new(),
            syns_per_client: per_second(500),
        }
    }
}

impl ShieldConfig {
    pub fn parse(value: Value<'_>, folder: &Path) -> Result<Self> {
        let table = value.table("[shield]", &KEYS)?;
        let default = Self::default();
        let modes = ShieldMode::ALL.iter().map(|&mode| (mode.word(), mode)).collect::<Vec<_>>();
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
        Ok(Self {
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
}

fn list_file(value: Value<'_>, folder: &Path) -> Result<PathBuf> {
    match value.text()?.contains("://") {
        true => Err(value.error(
            "`deny_files` takes files, not URLs",
            "have a timer download it; the node notices when the file changes",
        )),
        false => value.path(folder),
    }
}

/// Accepts the names that the kernel's `dev_valid_name` does.
fn interface(name: &str) -> Result<String, ParseError> {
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
