//! `[[proxy]]`. What would make an open proxy is an error.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use farspan_mesh::proto::requests::MAX_PREFIXES;
use farspan_model::{
    AddressRule, Host, NameTrust, ParseError, Protocol, TargetPolicy, TargetRule, TargetRules,
    WithPortRange, parse_listen,
};

use super::service::{COMMON_KEYS, LISTENER_KEYS, ParseContext};
use super::{rule, secret, service};
use crate::reader::{Result, Table, Value};
use crate::{KindConfig, ProxyConfig, ProxyUserConfig, ServiceConfig};

const KEYS: [&str; 7] =
    ["users", "mode", "allow_targets", "deny_targets", "exit", "advertise", "vpn"];
const USER_KEYS: [&str; 7] =
    ["name", "secret", "allow", "deny", "limits", "allow_targets", "deny_targets"];
/// What SOCKS5 can carry.
const MAX_USER: usize = 255;

pub(super) fn proxy(value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
    let table = value.table("[[proxy]]", &[&KEYS[..], &LISTENER_KEYS, &COMMON_KEYS].concat())?;
    let name = service::name(table.require("name", "egress")?, &mut context.names)?;
    let mut names = HashSet::new();
    let mut policy = policy(&table, NameTrust::NoName)?;
    policy
        .allow
        .get_or_insert_with(|| TargetRules::new([AddressRule::PUBLIC.into()], NameTrust::NoName));
    let proxy = Arc::new(ProxyConfig {
        users: table.nonempty_list("users", |value| user(value, context.folder, &mut names))?,
        vpn: table.optional("vpn", |value| super::vpn::vpn(value, &name, &policy, context))?,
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
    let is_guarded = !proxy.users.is_empty() || table.get("allow").is_some();
    let listen = table.require("listen", "127.0.0.1:3128")?.nonempty_list(|value| match value.parse_with(parse_listen)? {
        first if is_guarded || first.ip().to_canonical().is_loopback() => Ok(WithPortRange { first, extra_ports: 0 }),
        _ => Err(value.error("off loopback, a proxy needs `users` or `allow`, or else anyone could use it", "in a configuration file, add users = [{ name = \"me\", secret = { file = \"me.secret\" } }] or allow = \"10.0.0.0/8\"")),
    })?;
    let protocols =
        if table.get("tls").is_some() { Protocol::TCP_AND_UDP } else { &[Protocol::Tcp] };
    let service = service::read_common(
        &table,
        context,
        ServiceConfig {
            listen,
            ..ServiceConfig::new(name, protocols, KindConfig::Proxy(proxy.clone()))
        },
    )?;
    check_combination(&table, &service, &proxy).map(|()| service)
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
    let is_unguarded = proxy.users.is_empty() && table.get("allow").is_none();
    let conflicts = [
        (
            proxy.exit.is_some(),
            "through",
            "cannot stand beside `exit`",
            "flows leave by a node or by a relay; keep one of the two",
        ),
        (
            proxy.exit.is_some(),
            "source",
            "is for addresses that this node dials, and its `exit` dials them",
            "remove it",
        ),
        (
            prefixes > MAX_PREFIXES,
            "exit",
            "can be sent at most 1,000 rules on addresses",
            "merge prefixes, or move them to that node's `expose`",
        ),
        (
            service.tls.is_none(),
            "vpn",
            "needs `tls`",
            "add it; RFC 9484 allows no tunnel in the clear",
        ),
        (
            proxy.exit.is_some() || !service.through.is_empty() || !service.source.is_empty(),
            "vpn",
            "hands packets to this machine's kernel, so it cannot follow `exit`, `through` or `source`",
            "give it a proxy of its own, on the node where the packets should leave",
        ),
        (
            service.tls.is_none(),
            "sni",
            "needs `tls`",
            "add it, or give the proxy a port of its own",
        ),
        (
            service.tls.is_some(),
            "advertise",
            "is for SOCKS5, which a proxy with `tls` does not speak",
            "remove it",
        ),
        (
            service.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()),
            "tls",
            "takes no `alpn` on a proxy",
            "it offers HTTP/1.1, 2 and 3",
        ),
        (
            is_unguarded,
            "accept_proxy_protocol",
            "lets in clients from anywhere, so the proxy needs `users` or `allow`",
            "add one of the two",
        ),
    ];
    conflicts
        .into_iter()
        .filter(|conflict| conflict.0)
        .try_for_each(|(_, key, why, hint)| table.forbid(key, why, hint))
}

fn user(value: Value<'_>, folder: &Path, taken: &mut HashSet<Arc<str>>) -> Result<ProxyUserConfig> {
    let table = value.table("a user", &USER_KEYS)?;
    let name = user_name(table.require("name", "ci")?, taken)?;
    let common = service::common(&table)?;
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
        all.nonempty_list(|value| rule(value, "an `allow_targets` rule", &["target", "within"]))
    })?;
    let deny = table.list("deny_targets", |value| {
        value.parse_with(AddressRule::parse_deny).map(TargetRule::from)
    })?;
    Ok(TargetPolicy {
        allow: allow.map(|rules| TargetRules::new(rules, trust)),
        deny: TargetRules::new(deny, NameTrust::EveryName),
    })
}

/// `taken` has the names of earlier users.
pub(super) fn user_name(value: Value<'_>, taken: &mut HashSet<Arc<str>>) -> Result<Arc<str>> {
    value.parse_with(|name| match name {
        _ if !(1..=MAX_USER).contains(&name.len())
            || name.contains(|c: char| c == ':' || c.is_control()) =>
        {
            Err(ParseError::new(
                format!("{name:?} is not a user's name"),
                format!("use up to {MAX_USER} bytes, with no colon"),
            ))
        }
        _ if !taken.insert(name.into()) => Err(ParseError::new(
            format!("another user is already called {name:?}"),
            "give each its own name",
        )),
        _ => Ok(name.into()),
    })
}
