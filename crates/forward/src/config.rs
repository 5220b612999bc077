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
/// The most claims that one node may have on another.
const MAX_CLAIMS: usize = 1024;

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
        let mut claims: Vec<PublishTarget> = Vec::new();
        for value in table.require("on", "ams:20022")?.nonempty_list(Ok)? {
            let claim: PublishTarget = value.parse()?;
            let overlaps = |other: &PublishTarget| {
                other.node == claim.node && other.resource.overlaps(&claim.resource)
            };
            if claims.len() == MAX_CLAIMS {
                let problem = format!("`on` has at most {MAX_CLAIMS} entries");
                return Err(value.error(problem, "use ranges of ports"));
            } else if claims.iter().any(overlaps) {
                return Err(value.error("this overlaps an earlier entry of `on`", "list each once"));
            }
            claims.push(claim);
        }
        compile(&table, context, name, Vec::new(), claims)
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
    let claimed = publish_on
        .iter()
        .map(|claim| claim.resource.ports().map_or(0, |ports| ports.last - ports.first));
    let lengths: Vec<_> = listen.iter().map(|range| range.extra_ports).chain(claimed).collect();
    // A loopback address at a relay is no loop.
    let own = if table.get("through").is_some() { &[][..] } else { &listen };
    let targets = Arc::new(TargetsConfig::parse(table, context.folder, own, &lengths)?);
    let protocols = table.optional("protocol", |value| value.keyword("a protocol", &PROTOCOLS))?;
    let kind = if publish_on.is_empty() { "forward" } else { "publish" };
    let service = ServiceConfig {
        listen,
        publish_on,
        is_backup: table.or_default("backup", Value::boolean)?,
        protocols: protocols.unwrap_or(&[Protocol::Tcp]),
        ..service_config(name, kind, targets.clone())
    };
    let service = context.read_common(table, service)?;
    service.check_egress(table)?;
    check_host_claims(table, &service)?;
    check_udp(table, &service, &targets)?;
    Ok(service)
}

fn check_host_claims(table: &Table<'_>, service: &ServiceConfig) -> Result<()> {
    if service.publish_on.iter().all(|claim| claim.resource.host().is_none()) {
        return Ok(());
    }
    let udp = service.protocols.contains(&Protocol::Udp).then_some("protocol");
    udp.into_iter().chain(["tls", "accept_proxy_protocol"]).try_for_each(|key| {
        let why = "is not for a host name, whose site speaks plain HTTP to this service";
        table.forbid(key, why, "remove it, or claim a port")
    })
}

fn check_udp(table: &Table<'_>, service: &ServiceConfig, targets: &TargetsConfig) -> Result<()> {
    if !service.protocols.contains(&Protocol::Udp) {
        return Ok(());
    }
    let is_udp_only = service.protocols == [Protocol::Udp];
    let apart = "give UDP a service of its own";
    if !service.publish_on.is_empty() {
        table.forbid("accept_proxy_protocol", "is for TCP alone in [[publish]]", apart)?;
    }
    if is_udp_only
        && service.through.last().is_some_and(|relay| relay.url.scheme == Scheme::Socks5)
        && targets.health.as_ref().is_some_and(|health| health.expect.is_none())
    {
        let why =
            "needs `expect` for UDP through SOCKS5, which does not tell that a port is closed";
        table.forbid("health", why, "add `send` and `expect`")?;
    }
    table.forbid("sni", "is for TCP alone", apart)?;
    table.forbid("tls", "is for TCP alone", apart)?;
    if targets.target_tls.is_some() {
        table.forbid("target_tls", "is for TCP alone", apart)?;
    }
    if targets.to.iter().any(|member| member.target.first.authority().is_none()) {
        table.forbid("to", "has a Unix socket, which is for TCP alone", apart)?;
    }
    if targets.send_proxy_protocol == Some(ProxyVersion::V1) {
        table.forbid("send_proxy_protocol", "cannot be v1 for UDP", "write \"v2\"")?;
    }
    if is_udp_only && service.mptcp {
        table.forbid("mptcp", "is for TCP alone", "remove it")?;
    }
    Ok(())
}
