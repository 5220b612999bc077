//! `[[forward]]`. A key that could have no effect on the service is an error.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use farspan_model::{Balance, Host, Protocol, Ranged, Target};
use farspan_wire::proxy::Version;

use super::ports::{Ports, covers};
use super::service::{self, COMMON_KEYS};
use crate::reader::{Result, Table, Value};
use crate::{Forward, Member};

const KEYS: [&str; 12] = [
    "name",
    "listen",
    "protocol",
    "to",
    "balance",
    "health",
    "sni",
    "tls",
    "target_tls",
    "send_proxy_protocol",
    "source",
    "mptcp",
];
const PROTOCOLS: [(&str, &[Protocol]); 3] =
    [("tcp", &[Protocol::Tcp]), ("udp", &[Protocol::Udp]), ("both", Protocol::ALL)];
const VERSIONS: [(&str, Version); 2] = [("v1", Version::V1), ("v2", Version::V2)];
const MAX_WEIGHT: usize = 1_000_000;
/// Choosing a target looks at each.
const MAX_TARGETS: usize = 4096;
/// `sun_path`, less its closing zero.
const MAX_UNIX_PATH: usize = 107;

pub(super) fn compile(
    value: Value<'_>,
    folder: &Path,
    names: &mut HashSet<Arc<str>>,
    ports: &mut Ports,
) -> Result<Forward> {
    let table = value.table("[[forward]]", &[&KEYS[..], &COMMON_KEYS].concat())?;
    let name = service::name(table.require("name", "web")?, names)?;
    let addresses = table.require("listen", "127.0.0.1:8080")?;
    let listen = addresses.nonempty_list(Value::parse)?;
    let modes: Vec<_> = Balance::ALL.iter().map(|&mode| (mode.word(), mode)).collect();
    let forward = Forward {
        name,
        protocols: table
            .optional("protocol", |value| value.word("a protocol", &PROTOCOLS))?
            .unwrap_or(&[Protocol::Tcp]),
        to: members(table.require("to", "10.0.0.7:80")?, folder, &listen)?,
        listen,
        common: service::common(&table)?,
        sni: table.items("sni", Value::parse)?,
        tls: table.optional("tls", |value| service::tls(value, folder))?,
        balance: table
            .optional("balance", |value| value.word("a way to balance", &modes))?
            .unwrap_or(Balance::LeastFlows),
        health: table.optional("health", service::health)?,
        target_tls: table
            .optional("target_tls", |value| service::target_tls(value, folder))?
            .flatten(),
        send_proxy_protocol: table
            .optional("send_proxy_protocol", |value| value.word("a version", &VERSIONS))?,
        source: table.list("source", Value::parse)?,
        mptcp: table.optional("mptcp", Value::flag)?.unwrap_or(false),
    };
    check_combination(&table, &forward)?;
    ports.claim(&forward).map_err(|error| addresses.problem(error.problem, error.hint))?;
    Ok(forward)
}

fn check_combination(table: &Table<'_>, forward: &Forward) -> Result<()> {
    let targets = || forward.to.iter().map(|member| &member.target.first);
    let has_unix = targets().any(|target| target.authority().is_none());
    let has_udp = forward.protocols.contains(&Protocol::Udp);
    let apart = "give UDP a service of its own";
    let dials = targets().any(|target| matches!(target, Target::Net { exit: None, .. }));
    let is_nameless = forward.target_tls.as_ref().is_some_and(|tls| tls.name.is_none());
    let conflicts = [
        (has_udp, "sni", "is for TCP alone", apart),
        (has_udp, "tls", "is for TCP alone", apart),
        (has_udp && forward.target_tls.is_some(), "target_tls", "is for TCP alone", apart),
        (has_udp && has_unix, "to", "has a Unix socket, which is for TCP alone", apart),
        (
            has_udp && forward.send_proxy_protocol == Some(Version::V1),
            "send_proxy_protocol",
            "cannot be v1 for UDP",
            "write \"v2\"",
        ),
        (
            forward.protocols == [Protocol::Udp] && forward.mptcp,
            "mptcp",
            "is for TCP alone",
            "remove it",
        ),
        (
            has_unix && is_nameless,
            "target_tls",
            "needs a `name` for a Unix socket",
            "write { name = \"app.internal\" }",
        ),
        (
            !dials && !forward.source.is_empty(),
            "source",
            "is for addresses that this node dials, and `to` has none",
            "remove it",
        ),
    ];
    conflicts
        .into_iter()
        .filter(|conflict| conflict.0)
        .try_for_each(|(_, key, why, hint)| table.forbid(key, why, hint))
}

fn members(all: Value<'_>, folder: &Path, listen: &[Ranged<SocketAddr>]) -> Result<Vec<Member>> {
    let mut seen = HashSet::new();
    all.nonempty_list(|value| {
        let mut member = match value.is_table() {
            false => Member { target: value.parse()?, weight: 1, backup: false },
            true => {
                let table = value.table("a target", &["target", "weight", "backup"])?;
                Member {
                    target: table.require("target", "10.0.0.7:80")?.parse()?,
                    weight: table.optional("weight", |value| value.count(MAX_WEIGHT))?.unwrap_or(1)
                        as u32,
                    backup: table.optional("backup", Value::flag)?.unwrap_or(false),
                }
            }
        };
        fit(&mut member.target, folder, listen)
            .map_err(|(problem, hint)| value.problem(problem, hint))?;
        if !seen.insert(member.target.first.clone()) {
            return Err(
                value.problem("this target is listed twice", "list it once, with a `weight`")
            );
        } else if seen.len() > MAX_TARGETS {
            return Err(
                value.problem(format!("a service has at most {MAX_TARGETS} targets"), "split it")
            );
        }
        Ok(member)
    })
}

/// Gives `target` a port for each one listened on, or its path in full.
fn fit(
    target: &mut Ranged<Target>,
    folder: &Path,
    listen: &[Ranged<SocketAddr>],
) -> std::result::Result<(), (&'static str, &'static str)> {
    let more = listen.iter().map(|range| range.more).max().unwrap_or(0);
    match &mut target.first {
        Target::Unix(path) => {
            *path = folder.join(&*path);
            if path.as_os_str().len() > MAX_UNIX_PATH {
                return Err((
                    "a socket's path has at most 107 bytes",
                    "move it, or link to it from a shorter path",
                ));
            }
        }
        Target::Net { .. }
            if target.more > 0 && listen.iter().any(|range| range.more != target.more) =>
        {
            return Err((
                "this range is not as long as the one in `listen`",
                "ports map one to one",
            ));
        }
        Target::Net { authority, .. } if authority.port.checked_add(more).is_none() => {
            return Err((
                "the ports of `listen` would map past 65535",
                "ports map one to one, from this one on",
            ));
        }
        Target::Net { authority, exit } => {
            if exit.is_none() && leads_back(&authority.host, authority.port, listen) {
                return Err((
                    "this forward would connect to itself",
                    "give `listen` and `to` different ports or addresses",
                ));
            }
            target.more = more;
        }
    }
    Ok(())
}

fn leads_back(host: &Host, port: u16, listen: &[Ranged<SocketAddr>]) -> bool {
    let ip = match host {
        Host::Ip(ip) => *ip,
        Host::Name(name) if &**name == "localhost" => [127, 0, 0, 1].into(),
        Host::Name(_) => return false,
    };
    let is_ours =
        |own: IpAddr| own == ip || (ip.is_loopback() || ip.is_unspecified()) && covers(own, ip);
    listen.iter().any(|own| {
        own.first.port() != 0
            && own.first.port().abs_diff(port) <= own.more
            && is_ours(own.first.ip())
    })
}
