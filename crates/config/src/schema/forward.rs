//! `[[forward]]` and `[[publish]]`. A key that could have no effect on the service is an error.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use farspan_model::{
    Balance, Host, NodeName, Protocol, PublishTarget, Scheme, Target, WithPortRange,
};
use farspan_net::proto::proxy_protocol::ProxyVersion;

use super::ports::covers;
use super::service;
use super::service::{COMMON_KEYS, LISTENER_KEYS, ParseContext};
use crate::reader::{Result, Table, Value};
use crate::{ForwardConfig, KindConfig, ServiceConfig, TargetConfig};

const KEYS: [&str; 7] =
    ["protocol", "to", "exits", "balance", "health", "target_tls", "send_proxy_protocol"];
const PROTOCOLS: [(&str, &[Protocol]); 3] =
    [("tcp", &[Protocol::Tcp]), ("udp", &[Protocol::Udp]), ("both", Protocol::TCP_AND_UDP)];
const VERSIONS: [(&str, ProxyVersion); 2] = [("v1", ProxyVersion::V1), ("v2", ProxyVersion::V2)];
const MAX_WEIGHT: usize = 1_000_000;
/// Choosing a target looks at each.
const MAX_TARGETS: usize = 4096;
/// What one node may claim on another.
const MAX_PUBLISH_TARGETS: usize = 1024;
/// `sun_path`, less its closing zero.
const MAX_UNIX_PATH: usize = 107;

pub(super) fn forward(value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
    let table = value.table("[[forward]]", &[&KEYS[..], &LISTENER_KEYS, &COMMON_KEYS].concat())?;
    let name = service::name(table.require("name", "web")?, &mut context.names)?;
    let listen = table.require("listen", "127.0.0.1:8080")?.nonempty_list(Value::parse)?;
    compile(&table, context, name, listen, Vec::new())
}

pub(super) fn publish(value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
    let table =
        value.table("[[publish]]", &[&KEYS[..], &["on", "backup"], &COMMON_KEYS].concat())?;
    let name = service::name(table.require("name", "ssh")?, &mut context.names)?;
    let mut previous: Vec<PublishTarget> = Vec::new();
    table.require("on", "ams:20022")?.nonempty_list(|value| {
        let publish_target: PublishTarget = value.parse()?;
        if previous.len() == MAX_PUBLISH_TARGETS {
            return Err(value.error(
                format!("`on` has at most {MAX_PUBLISH_TARGETS} entries"),
                "use ranges of ports",
            ));
        } else if previous.iter().any(|it| {
            it.node == publish_target.node && it.resource.overlaps(&publish_target.resource)
        }) {
            return Err(value.error("this overlaps an earlier entry of `on`", "list each once"));
        }
        previous.push(publish_target);
        Ok(())
    })?;
    compile(&table, context, name, Vec::new(), previous)
}

fn compile(
    table: &Table<'_>,
    context: &mut ParseContext<'_>,
    name: Arc<str>,
    listen: Vec<WithPortRange<SocketAddr>>,
    publish_on: Vec<PublishTarget>,
) -> Result<ServiceConfig> {
    let lengths: Vec<_> = listen
        .iter()
        .map(|range| range.extra_ports)
        .chain(
            publish_on
                .iter()
                .map(|it| it.resource.ports().map_or(0, |ports| ports.last - ports.first)),
        )
        .collect();
    let forward = targets(
        table,
        context.folder,
        if table.get("through").is_some() { &[] } else { &listen },
        &lengths,
    )?;
    let protocols = table
        .optional("protocol", |value| value.keyword("a protocol", &PROTOCOLS))?
        .unwrap_or(&[Protocol::Tcp]);
    let is_backup = table.optional("backup", Value::boolean)?.unwrap_or(false);
    let service = service::read_common(
        table,
        context,
        ServiceConfig {
            listen,
            publish_on,
            is_backup,
            ..ServiceConfig::new(name, protocols, KindConfig::Forward(forward.clone()))
        },
    )?;
    check_combination(table, &service, &forward).map(|()| service)
}

/// The keys that say where flows go. None may lead back to `own`, which a relay's loopback is not.
pub(super) fn targets(
    table: &Table<'_>,
    folder: &Path,
    own: &[WithPortRange<SocketAddr>],
    lengths: &[u16],
) -> Result<Arc<ForwardConfig>> {
    let modes: Vec<_> = Balance::ALL.iter().map(|&mode| (mode.word(), mode)).collect();
    let forward = ForwardConfig {
        to: members(table, folder, own, lengths)?,
        balance: table
            .optional("balance", |value| value.keyword("a way to balance", &modes))?
            .unwrap_or(Balance::LeastFlows),
        health: table.optional("health", service::health)?,
        target_tls: table
            .optional("target_tls", |value| service::target_tls(value, folder))?
            .flatten(),
        send_proxy_protocol: table
            .optional("send_proxy_protocol", |value| value.keyword("a version", &VERSIONS))?,
    };
    if !forward.to.iter().any(|member| member.is_auto) {
        table.forbid(
            "exits",
            "is for targets that end in @auto, and `to` has none",
            "remove it",
        )?;
    }
    if forward.target_tls.as_ref().is_some_and(|tls| tls.name.is_none())
        && forward.to.iter().any(|it| it.target.first.authority().is_none())
    {
        table.forbid(
            "target_tls",
            "needs a `name` for a Unix socket",
            "write { name = \"app.internal\" }",
        )?;
    }
    Ok(forward.into())
}

/// Refuses a `through` or a `source` that could have no effect on the targets of `service`.
pub(super) fn check_egress(table: &Table<'_>, service: &ServiceConfig) -> Result<()> {
    let is_dialled =
        |member: &TargetConfig| matches!(member.target.first, Target::Net { exit: None, .. });
    if service.targets().next().is_none() {
        table.forbid("through", "is for targets, and this service has none", "remove it")?;
    } else if !service.targets().all(is_dialled) {
        table.forbid(
            "through",
            "is for targets that are HOST:PORT alone",
            "a relay cannot dial a Unix socket, or ask a node to dial",
        )?;
    }
    if !service.source.is_empty() && !service.targets().any(is_dialled) {
        table.forbid(
            "source",
            "is for addresses that this node dials, and `to` has none",
            "remove it, or the @NODE of a target that this node is to dial",
        )?;
    }
    let dialled =
        service.targets().filter(|it| is_dialled(it)).filter_map(|it| it.target.first.authority());
    let first_hops: Vec<_> = match service.through.first() {
        Some(relay) => vec![&relay.url.authority],
        None => dialled.collect(),
    };
    let lacks_source = |ip: IpAddr| service.source.iter().all(|it| it.ip.is_ipv4() != ip.is_ipv4());
    if let Some(hop) =
        first_hops.iter().find(|it| matches!(it.host, Host::Ip(ip) if lacks_source(ip)))
        && !service.source.is_empty()
    {
        table.forbid("source", &format!("has no address of the family of {hop}"), "add one")?;
    }
    Ok(())
}

fn check_combination(
    table: &Table<'_>,
    service: &ServiceConfig,
    forward: &ForwardConfig,
) -> Result<()> {
    let targets = || forward.to.iter().map(|member| &member.target.first);
    let has_unix = targets().any(|target| target.authority().is_none());
    let has_udp = service.protocols.contains(&Protocol::Udp);
    let is_by_socks = service.through.last().is_some_and(|it| it.url.scheme == Scheme::Socks5);
    let apart = "give UDP a service of its own";
    let has_host =
        service.publish_on.iter().any(|publish_target| publish_target.resource.host().is_some());
    let of_site = "is not for a host name, whose site speaks plain HTTP to this service";
    let ports_alone = "remove it, or claim a port";
    check_egress(table, service)?;
    let conflicts = [
        (has_host && has_udp, "protocol", of_site, ports_alone),
        (has_host, "tls", of_site, ports_alone),
        (has_host, "accept_proxy_protocol", of_site, ports_alone),
        (
            has_udp && !service.publish_on.is_empty(),
            "accept_proxy_protocol",
            "is for TCP alone in [[publish]]",
            apart,
        ),
        (
            service.protocols == [Protocol::Udp]
                && is_by_socks
                && forward.health.as_ref().is_some_and(|it| it.expect.is_none()),
            "health",
            "needs `expect` for UDP through SOCKS5, which does not tell that a port is closed",
            "add `send` and `expect`",
        ),
        (has_udp, "sni", "is for TCP alone", apart),
        (has_udp, "tls", "is for TCP alone", apart),
        (has_udp && forward.target_tls.is_some(), "target_tls", "is for TCP alone", apart),
        (has_udp && has_unix, "to", "has a Unix socket, which is for TCP alone", apart),
        (
            has_udp && forward.send_proxy_protocol == Some(ProxyVersion::V1),
            "send_proxy_protocol",
            "cannot be v1 for UDP",
            "write \"v2\"",
        ),
        (
            service.protocols == [Protocol::Udp] && service.mptcp,
            "mptcp",
            "is for TCP alone",
            "remove it",
        ),
    ];
    conflicts
        .into_iter()
        .filter(|conflict| conflict.0)
        .try_for_each(|(_, key, why, hint)| table.forbid(key, why, hint))
}

/// `lengths` are those of the service's ranges of ports, less one.
fn members(
    table: &Table<'_>,
    folder: &Path,
    listen: &[WithPortRange<SocketAddr>],
    lengths: &[u16],
) -> Result<Vec<TargetConfig>> {
    let exits = table.nonempty_list("exits", Value::parse::<NodeName>)?;
    let mut seen = HashSet::new();
    let all = table.require("to", "10.0.0.7:80")?.nonempty_list(|value| {
        let (target, weight, backup) = match value.is_table() {
            false => (value, None, None),
            true => {
                let table = value.table("a target", &["target", "weight", "backup"])?;
                (
                    table.require("target", "10.0.0.7:80")?,
                    table.optional("weight", |value| value.count(MAX_WEIGHT))?,
                    table.optional("backup", Value::boolean)?,
                )
            }
        };
        let (targets, is_auto) = target.parse_with(|text| match text.rsplit_once('@') {
            Some((address, auto)) if auto.eq_ignore_ascii_case("auto") && !exits.is_empty() => {
                Ok((
                    exits
                        .iter()
                        .map(|exit| format!("{address}@{exit}").parse())
                        .collect::<std::result::Result<_, _>>()?,
                    true,
                ))
            }
            _ => Ok((vec![text.parse()?], false)),
        })?;
        let member = |mut target: WithPortRange<Target>| {
            normalize_target(&mut target, folder, listen, lengths)
                .map_err(|(problem, hint)| value.error(problem, hint))?;
            if !seen.insert(target.first.clone()) {
                return Err(
                    value.error("this target is listed twice", "list it once, with a `weight`")
                );
            } else if seen.len() > MAX_TARGETS {
                return Err(
                    value.error(format!("a service has at most {MAX_TARGETS} targets"), "split it")
                );
            }
            Ok(TargetConfig {
                target,
                weight: weight.unwrap_or(1) as u32,
                backup: backup.unwrap_or(false),
                is_auto,
            })
        };
        targets.into_iter().map(member).collect::<Result<Vec<_>>>()
    });
    Ok(all?.concat())
}

/// Gives `target` a port for each one listened on, or its path in full.
fn normalize_target(
    target: &mut WithPortRange<Target>,
    folder: &Path,
    listen: &[WithPortRange<SocketAddr>],
    lengths: &[u16],
) -> std::result::Result<(), (&'static str, &'static str)> {
    let more = lengths.iter().copied().max().unwrap_or(0);
    match &mut target.first {
        Target::Published { .. } | Target::Network(_) => {}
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
            if target.extra_ports > 0 && lengths.iter().any(|&more| more != target.extra_ports) =>
        {
            return Err((
                "this range is not as long as the one that it is reached by",
                "ports map one to one",
            ));
        }
        Target::Net { authority, .. } if authority.port.checked_add(more).is_none() => {
            return Err((
                "the ports would map past 65535",
                "ports map one to one, from this one on",
            ));
        }
        Target::Net { authority, exit } => {
            if exit.is_none() && is_self_loop(&authority.host, authority.port, listen) {
                return Err((
                    "this forward would connect to itself",
                    "give `listen` and `to` different ports or addresses",
                ));
            }
            target.extra_ports = more;
        }
    }
    Ok(())
}

pub(crate) fn is_self_loop(host: &Host, port: u16, listen: &[WithPortRange<SocketAddr>]) -> bool {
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
