//! The `[[proxy]]` table. A configuration that would make an open proxy is an error.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use farspan_config::Secret;
use farspan_config::keys::{secret, target_rule, user_name};
use farspan_config::reader::{Result, Table, Value};
use farspan_mesh::proto::requests::MAX_PREFIXES;
use farspan_model::{
    AddressRule, ClientAcl, Host, Limits, NameTrust, NodeName, Protocol, TargetPolicy, TargetRule,
    TargetRules, WithPortRange, parse_listen,
};
use farspan_service::config::{COMMON_KEYS, CommonConfig, LISTENER_KEYS, ParseContext};
use farspan_service::{ServiceConfig, ServiceKind};
use farspan_vpn::VpnConfig;

const KEYS: [&str; 7] =
    ["users", "mode", "allow_targets", "deny_targets", "exit", "advertise", "vpn"];
const USER_KEYS: [&str; 7] =
    ["name", "secret", "allow", "deny", "limits", "allow_targets", "deny_targets"];

/// The kind of service that `[[proxy]]` configures.
pub struct ProxyKind;

#[derive(Debug)]
pub struct ProxyConfig {
    /// With no users, clients need no login.
    pub users: Vec<ProxyUserConfig>,
    pub policy: TargetPolicy,
    /// In watch mode, rules on names and ports mark a flow and do not refuse it.
    pub is_watch_mode: bool,
    pub exit: Option<NodeName>,
    /// The address that SOCKS5 clients are told to send datagrams to, if not the one they dialled.
    pub advertise: Option<IpAddr>,
    pub vpn: Option<Arc<VpnConfig>>,
}

#[derive(Debug)]
pub struct ProxyUserConfig {
    pub name: Arc<str>,
    pub secret: Secret,
    pub clients: Arc<ClientAcl>,
    pub limits: Limits,
    pub policy: Arc<TargetPolicy>,
}

impl ServiceKind for ProxyKind {
    fn key(&self) -> &'static str {
        "proxy"
    }

    fn parse(&self, value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
        let table =
            value.table("[[proxy]]", &[&KEYS[..], &LISTENER_KEYS, &COMMON_KEYS].concat())?;
        let name = context.read_name(&table, "egress")?;
        let mut names = HashSet::new();
        let mut policy = policy(&table, NameTrust::NoName)?;
        policy.allow.get_or_insert_with(|| {
            TargetRules::new([AddressRule::PUBLIC.into()], NameTrust::NoName)
        });
        let proxy = Arc::new(ProxyConfig {
            users: table.nonempty_list("users", |value| user(value, context.folder, &mut names))?,
            vpn: table.optional("vpn", |value| {
                let earlier = context
                    .services
                    .iter()
                    .filter_map(|service| service.downcast::<ProxyConfig>()?.vpn.clone());
                VpnConfig::parse(value, &name, &policy, &earlier.collect::<Vec<_>>())
            })?,
            policy,
            is_watch_mode: table
                .optional("mode", |value| {
                    value.keyword("a mode", &[("enforce", false), ("watch", true)])
                })?
                .unwrap_or(false),
            exit: table.optional("exit", Value::parse)?,
            advertise: table.optional("advertise", |value| match value.parse() {
                Ok(Host::Ip(ip)) if !ip.is_unspecified() => Ok(ip),
                _ => Err(value.error(
                    "this is not an IP address",
                    "write the one that clients reach this machine at, like 192.0.2.10",
                )),
            })?,
        });
        let listen = table
            .require("listen", "127.0.0.1:3128")?
            .nonempty_list(|value| listen_address(value, is_guarded(&table, &proxy)))?;
        let protocols =
            if table.get("tls").is_some() { Protocol::TCP_AND_UDP } else { &[Protocol::Tcp] };
        let service = context.read_common(
            &table,
            ServiceConfig {
                listen,
                protocols,
                has_quic: true,
                exit: proxy.exit.clone(),
                ..ServiceConfig::new(name, self.key(), proxy.clone())
            },
        )?;
        check_combination(&table, &service, &proxy)?;
        Ok(service.with_alpn(&["h2", "http/1.1"]))
    }
}

fn check_combination(
    table: &Table<'_>,
    service: &ServiceConfig,
    proxy: &ProxyConfig,
) -> Result<()> {
    let prefixes = |policy: &TargetPolicy| {
        policy.deny.prefix_count() + policy.allow.as_ref().map_or(0, TargetRules::prefix_count)
    };
    let prefixes = prefixes(&proxy.policy)
        + proxy.users.iter().map(|user| prefixes(&user.policy)).max().unwrap_or(0);
    let has_tls = service.tls.is_some();
    let has_exit = proxy.exit.is_some();
    let forbid_if =
        |applies: bool, key, why, hint| if applies { table.forbid(key, why, hint) } else { Ok(()) };
    let hint = "flows leave by a node or by a relay; keep one of the two";
    forbid_if(has_exit, "through", "cannot stand beside `exit`", hint)?;
    let why = "is for addresses that this node dials, and its `exit` dials them";
    forbid_if(has_exit, "source", why, "remove it")?;
    forbid_if(
        prefixes > MAX_PREFIXES,
        "exit",
        "can be sent at most 1,000 rules on addresses",
        "merge prefixes, or move them to that node's `expose`",
    )?;
    forbid_if(!has_tls, "vpn", "needs `tls`", "add it; RFC 9484 allows no tunnel in the clear")?;
    forbid_if(
        has_exit || !service.through.is_empty() || !service.source.is_empty(),
        "vpn",
        "hands packets to this machine's kernel, so it cannot follow `exit`, `through` or `source`",
        "give it a proxy of its own, on the node where the packets should leave",
    )?;
    forbid_if(!has_tls, "sni", "needs `tls`", "add it, or give the proxy a port of its own")?;
    let why = "is for SOCKS5, which a proxy with `tls` does not speak";
    forbid_if(has_tls, "advertise", why, "remove it")?;
    let has_alpn = service.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty());
    forbid_if(has_alpn, "tls", "takes no `alpn` on a proxy", "it offers HTTP/1.1, 2 and 3")?;
    let why = "lets in clients from anywhere, so the proxy needs `users` or `allow`";
    forbid_if(!is_guarded(table, proxy), "accept_proxy_protocol", why, "add one of the two")
}

/// Whether the proxy restricts who may use it.
fn is_guarded(table: &Table<'_>, proxy: &ProxyConfig) -> bool {
    !proxy.users.is_empty() || table.get("allow").is_some()
}

fn listen_address(value: Value<'_>, is_guarded: bool) -> Result<WithPortRange<SocketAddr>> {
    let first = value.parse_with(parse_listen)?;
    if is_guarded || first.ip().to_canonical().is_loopback() {
        return Ok(WithPortRange { first, extra_ports: 0 });
    }
    Err(value.error(
        "off loopback, a proxy needs `users` or `allow`, or else anyone could use it",
        "in a configuration file, add users = [{ name = \"me\", secret = { file = \"me.secret\" } }] or allow = \"10.0.0.0/8\"",
    ))
}

fn user(value: Value<'_>, folder: &Path, taken: &mut HashSet<Arc<str>>) -> Result<ProxyUserConfig> {
    let table = value.table("a user", &USER_KEYS)?;
    let name = user_name(table.require("name", "ci")?, taken)?;
    let common = CommonConfig::parse(&table)?;
    let secret = secret(table.require("secret", "a long random text")?, folder)?;
    // The service's own rules decide which names may be private.
    Ok(ProxyUserConfig {
        name,
        secret,
        clients: common.clients,
        limits: common.limits,
        policy: policy(&table, NameTrust::EveryName)?.into(),
    })
}

fn policy(table: &Table<'_>, trust: NameTrust) -> Result<TargetPolicy> {
    let allow = table.optional("allow_targets", |all| {
        all.nonempty_list(|value| {
            target_rule(value, "an `allow_targets` rule", &["target", "within"])
        })
    })?;
    let deny = table.list("deny_targets", |value| {
        value.parse_with(AddressRule::parse_deny).map(TargetRule::from)
    })?;
    Ok(TargetPolicy {
        allow: allow.map(|rules| TargetRules::new(rules, trust)),
        deny: TargetRules::new(deny, NameTrust::EveryName),
    })
}
