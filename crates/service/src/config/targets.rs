//! The keys that say where a service's flows go: `to`, `exits`, `balance`, `health`, `target_tls` and
//! `send_proxy_protocol`.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use farspan_config::keys::ca_file;
use farspan_config::reader::{Result, Table, Value};
use farspan_model::{Balance, CaFile, Host, NodeName, Target, WithPortRange};
use farspan_net::proto::proxy_protocol::ProxyVersion;
use farspan_net::tls::TlsOriginator;

use super::ServiceConfig;
use super::ports::covers;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_RISE_FALL: usize = 100;
const VERSIONS: [(&str, ProxyVersion); 2] = [("v1", ProxyVersion::V1), ("v2", ProxyVersion::V2)];
const MAX_WEIGHT: usize = 1_000_000;
/// The balancer looks at every target for each choice.
const MAX_TARGETS: usize = 4096;
/// The size of `sun_path`, less its closing zero.
const MAX_UNIX_PATH: usize = 107;

/// One pool of targets.
#[derive(Debug, Clone)]
pub struct TargetsConfig {
    /// Never empty.
    pub to: Vec<TargetConfig>,
    pub balance: Balance,
    pub health: Option<HealthCheckConfig>,
    pub target_tls: Option<TargetTlsConfig>,
    pub send_proxy_protocol: Option<ProxyVersion>,
    /// The exits keep connections to the targets, and flows end at an exit. Flows then tell nothing
    /// of a target's health, and the best exit is the one nearest to the target.
    pub is_pooled_at_exit: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetConfig {
    /// The target has as many ports as the service's longest `listen`.
    pub target: WithPortRange<Target>,
    pub weight: u32,
    pub backup: bool,
    /// Whether this is one of the `exits` of a target that ends in `@auto`.
    pub is_auto: bool,
}

#[derive(Debug, Clone)]
pub struct HealthCheckConfig {
    pub interval: Duration,
    pub timeout: Duration,
    pub fall: u32,
    pub rise: u32,
    pub send: String,
    pub expect: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct TargetTlsConfig {
    pub ca: Option<CaFile>,
    /// When absent, each target's own host is verified.
    pub name: Option<Host>,
}

impl TargetsConfig {
    /// A pool with every default.
    pub fn new(to: Vec<TargetConfig>) -> Self {
        Self {
            to,
            balance: Balance::LeastFlows,
            health: None,
            target_tls: None,
            send_proxy_protocol: None,
            is_pooled_at_exit: false,
        }
    }

    /// Reads the CA that `target_tls` names.
    pub fn load_tls(&self) -> anyhow::Result<Option<TlsOriginator>> {
        let originator =
            self.target_tls.as_ref().map(|tls| TlsOriginator::new(tls.ca.as_ref(), &[]));
        originator.transpose().context("`target_tls`")
    }

    /// No target may lead back to `listen`. `lengths` has the `extra_ports` of each range that leads to the pool.
    pub fn parse(
        table: &Table<'_>,
        folder: &Path,
        listen: &[WithPortRange<SocketAddr>],
        lengths: &[u16],
    ) -> Result<Self> {
        let modes: Vec<_> = Balance::ALL.iter().map(|&mode| (mode.word(), mode)).collect();
        let pool = Self {
            is_pooled_at_exit: false,
            to: members(table, folder, listen, lengths)?,
            balance: table
                .optional("balance", |value| value.keyword("a way to balance", &modes))?
                .unwrap_or(Balance::LeastFlows),
            health: table.optional("health", health)?,
            target_tls: table.or_default("target_tls", |value| target_tls(value, folder))?,
            send_proxy_protocol: table
                .optional("send_proxy_protocol", |value| value.keyword("a version", &VERSIONS))?,
        };
        if !pool.to.iter().any(|member| member.is_auto) {
            table.forbid(
                "exits",
                "is for targets that end in @auto, and `to` has none",
                "remove it",
            )?;
        }
        if pool.target_tls.as_ref().is_some_and(|tls| tls.name.is_none())
            && pool.to.iter().any(|member| member.target.first.authority().is_none())
        {
            table.forbid(
                "target_tls",
                "needs a `name` for a Unix socket",
                "write { name = \"app.internal\" }",
            )?;
        }
        Ok(pool)
    }
}

impl fmt::Display for TargetsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let targets: Vec<_> = self.to.iter().map(|member| member.target.to_string()).collect();
        f.write_str(&targets.join(", "))
    }
}

impl ServiceConfig {
    /// Refuses a `through` or a `source` that could have no effect on the service's targets.
    pub fn check_egress(&self, table: &Table<'_>) -> Result<()> {
        let is_dialled =
            |member: &TargetConfig| matches!(member.target.first, Target::Net { exit: None, .. });
        if self.targets().next().is_none() {
            table.forbid("through", "is for targets, and this service has none", "remove it")?;
        } else if !self.targets().all(is_dialled) {
            table.forbid(
                "through",
                "is for targets that are HOST:PORT alone",
                "a relay cannot dial a Unix socket, or ask a node to dial",
            )?;
        }
        if !self.source.is_empty() && !self.targets().any(is_dialled) {
            table.forbid(
                "source",
                "is for addresses that this node dials, and `to` has none",
                "remove it, or the @NODE of a target that this node is to dial",
            )?;
        }
        let dialled = self.targets().filter(|member| is_dialled(member));
        let first_hops: Vec<_> = match self.through.first() {
            Some(relay) => vec![&relay.url.authority],
            None => dialled.filter_map(|member| member.target.first.authority()).collect(),
        };
        let has_source =
            |ip: IpAddr| self.source.iter().any(|source| source.ip.is_ipv4() == ip.is_ipv4());
        if let Some(hop) =
            first_hops.iter().find(|hop| matches!(hop.host, Host::Ip(ip) if !has_source(ip)))
            && !self.source.is_empty()
        {
            table.forbid("source", &format!("has no address of the family of {hop}"), "add one")?;
        }
        Ok(())
    }
}

fn members(
    table: &Table<'_>,
    folder: &Path,
    listen: &[WithPortRange<SocketAddr>],
    lengths: &[u16],
) -> Result<Vec<TargetConfig>> {
    let exits = table.nonempty_list("exits", Value::parse::<NodeName>)?;
    let mut seen = HashSet::new();
    let mut members = Vec::new();
    for value in table.require("to", "10.0.0.7:80")?.nonempty_list(Ok)? {
        for mut member in member(value, &exits)? {
            normalize_target(value, &mut member.target, folder, listen, lengths)?;
            if !seen.insert(member.target.first.clone()) {
                return Err(
                    value.error("this target is listed twice", "list it once, with a `weight`")
                );
            } else if seen.len() > MAX_TARGETS {
                let problem = format!("a service has at most {MAX_TARGETS} targets");
                return Err(value.error(problem, "split it"));
            }
            members.push(member);
        }
    }
    Ok(members)
}

/// Reads one entry of `to`. A target that ends in `@auto` yields a member for each of `exits`.
fn member(value: Value<'_>, exits: &[NodeName]) -> Result<Vec<TargetConfig>> {
    let mut target = value;
    let mut weight = 1;
    let mut backup = false;
    if value.is_table() {
        let table = value.table("a target", &["target", "weight", "backup"])?;
        target = table.require("target", "10.0.0.7:80")?;
        weight = table.optional("weight", |value| value.count(MAX_WEIGHT))?.unwrap_or(1) as u32;
        backup = table.or_default("backup", Value::boolean)?;
    }
    let parse =
        |text: &str, is_auto| Ok(TargetConfig { target: text.parse()?, weight, backup, is_auto });
    target.parse_with(|text| match text.rsplit_once('@') {
        Some((address, auto)) if auto.eq_ignore_ascii_case("auto") && !exits.is_empty() => {
            exits.iter().map(|exit| parse(&format!("{address}@{exit}"), true)).collect()
        }
        _ => Ok(vec![parse(text, false)?]),
    })
}

/// Gives `target`, which was read from `value`, a port for each one listened on, or its path in full.
fn normalize_target(
    value: Value<'_>,
    target: &mut WithPortRange<Target>,
    folder: &Path,
    listen: &[WithPortRange<SocketAddr>],
    lengths: &[u16],
) -> Result<()> {
    let fail = |problem, hint| Err(value.error(problem, hint));
    let longest = lengths.iter().copied().max().unwrap_or(0);
    match &mut target.first {
        Target::Published { .. } | Target::Network(_) => {}
        Target::Unix(path) => {
            *path = folder.join(&*path);
            if path.as_os_str().len() > MAX_UNIX_PATH {
                return fail(
                    "a socket's path has at most 107 bytes",
                    "move it, or link to it from a shorter path",
                );
            }
        }
        Target::Net { authority, exit } => {
            if target.extra_ports > 0 && lengths.iter().any(|&length| length != target.extra_ports)
            {
                return fail(
                    "this range is not as long as the one that it is reached by",
                    "ports map one to one",
                );
            } else if authority.port.checked_add(longest).is_none() {
                return fail(
                    "the ports would map past 65535",
                    "ports map one to one, from this one on",
                );
            } else if exit.is_none() && is_self_loop(&authority.host, authority.port, listen) {
                return fail(
                    "this forward would connect to itself",
                    "give `listen` and `to` different ports or addresses",
                );
            }
            target.extra_ports = longest;
        }
    }
    Ok(())
}

pub(super) fn is_self_loop(host: &Host, port: u16, listen: &[WithPortRange<SocketAddr>]) -> bool {
    let ip = match host {
        Host::Ip(ip) => *ip,
        Host::Name(name) if &**name == "localhost" => [127, 0, 0, 1].into(),
        Host::Name(_) => return false,
    };
    let is_ours =
        |own: IpAddr| own == ip || (ip.is_loopback() || ip.is_unspecified()) && covers(own, ip);
    listen.iter().any(|own| {
        own.first.port() != 0
            && own.first.port().abs_diff(port) <= own.extra_ports
            && is_ours(own.first.ip())
    })
}

fn health(value: Value<'_>) -> Result<HealthCheckConfig> {
    let table =
        value.table("`health`", &["interval", "timeout", "fall", "rise", "send", "expect"])?;
    let streak =
        |key| Ok(table.optional(key, |value| value.count(MAX_RISE_FALL))?.unwrap_or(2) as u32);
    Ok(HealthCheckConfig {
        interval: table.optional("interval", Value::duration)?.unwrap_or(CHECK_INTERVAL),
        timeout: table.optional("timeout", Value::duration)?.unwrap_or(CHECK_TIMEOUT),
        fall: streak("fall")?,
        rise: streak("rise")?,
        send: table.or_default("send", Value::text)?,
        expect: table.optional("expect", Value::text)?,
    })
}

fn target_tls(value: Value<'_>, folder: &Path) -> Result<Option<TargetTlsConfig>> {
    if !value.is_table() {
        return Ok(value.boolean()?.then(TargetTlsConfig::default));
    }
    let table = value.table("`target_tls`", &["ca", "verify", "name"])?;
    Ok(Some(TargetTlsConfig {
        ca: ca_file(&table, folder)?,
        name: table.optional("name", Value::parse)?,
    }))
}
