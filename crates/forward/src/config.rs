//! `[[forward]]` and `[[publish]]`. A key that could have no effect on the service is an error.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farspan_config::reader::{Result, Table, Value};
use farspan_model::{Protocol, PublishTarget, Scheme, WithPortRange};
use farspan_net::proto::proxy_protocol::ProxyVersion;
use farspan_service::config::{
    COMMON_KEYS, CommonConfig, Definition, LISTENER_KEYS, ParseContext, TargetConfig, TargetsConfig,
};
use farspan_service::{ServiceConfig, ServiceKind};

const KEYS: [&str; 7] =
    ["protocol", "to", "exits", "balance", "health", "target_tls", "send_proxy_protocol"];
const PROTOCOLS: [(&str, &[Protocol]); 3] =
    [("tcp", &[Protocol::Tcp]), ("udp", &[Protocol::Udp]), ("both", Protocol::TCP_AND_UDP)];
/// What one node may claim on another.
const MAX_PUBLISH_TARGETS: usize = 1024;

/// `[[forward]]`, which listens on this node.
pub struct ForwardKind;

/// `[[publish]]`, which claims ports or host names on other nodes.
pub struct PublishKind;

#[derive(Debug)]
pub(crate) struct ForwardConfig {
    pub targets: Arc<TargetsConfig>,
}

impl ServiceKind for ForwardKind {
    fn key(&self) -> &'static str {
        "forward"
    }

    fn parse(&self, value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
        let table =
            value.table("[[forward]]", &[&KEYS[..], &LISTENER_KEYS, &COMMON_KEYS].concat())?;
        let name = context.read_name(&table, "web")?;
        let listen = table.require("listen", "127.0.0.1:8080")?.nonempty_list(Value::parse)?;
        compile(&table, context, name, listen, Vec::new())
    }
}

impl ServiceKind for PublishKind {
    fn key(&self) -> &'static str {
        "publish"
    }

    fn parse(&self, value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
        let table =
            value.table("[[publish]]", &[&KEYS[..], &["on", "backup"], &COMMON_KEYS].concat())?;
        let name = context.read_name(&table, "ssh")?;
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
}

/// The forward that leads to the nodes which hold a claim on this one. Their own services keep the
/// idle timer. The forward of a host name listens nowhere, and sites find it by its name.
pub fn claimed_service(
    name: Arc<str>,
    listen: Option<WithPortRange<SocketAddr>>,
    protocols: &'static [Protocol],
    holders: Vec<TargetConfig>,
) -> ServiceConfig {
    let never = Duration::from_secs(u32::MAX.into());
    ServiceConfig {
        definition: Definition::new(format!("{listen:?} {protocols:?} {holders:?}")),
        listen: listen.into_iter().collect(),
        protocols,
        common: CommonConfig { idle_timeout: Some(never), ..CommonConfig::default() },
        ..service_config(name, "claim", TargetsConfig::new(holders).into())
    }
}

fn service_config(
    name: Arc<str>,
    kind: &'static str,
    targets: Arc<TargetsConfig>,
) -> ServiceConfig {
    ServiceConfig {
        pools: vec![targets.clone()],
        ..ServiceConfig::new(name, kind, Arc::new(ForwardConfig { targets }))
    }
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
    let forward = Arc::new(TargetsConfig::parse(
        table,
        context.folder,
        if table.get("through").is_some() { &[] } else { &listen },
        &lengths,
    )?);
    let protocols = table
        .optional("protocol", |value| value.keyword("a protocol", &PROTOCOLS))?
        .unwrap_or(&[Protocol::Tcp]);
    let kind = if publish_on.is_empty() { "forward" } else { "publish" };
    let is_backup = table.optional("backup", Value::boolean)?.unwrap_or(false);
    let service = context.read_common(
        table,
        ServiceConfig {
            listen,
            publish_on,
            is_backup,
            protocols,
            ..service_config(name, kind, forward.clone())
        },
    )?;
    check_combination(table, &service, &forward).map(|()| service)
}

fn check_combination(
    table: &Table<'_>,
    service: &ServiceConfig,
    forward: &TargetsConfig,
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
    service.check_egress(table)?;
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
