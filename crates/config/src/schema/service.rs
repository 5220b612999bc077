//! The keys that mean the same on every kind of service, or wherever they make sense.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::units::{parse_bandwidth, parse_rate};
use farspan_model::{Authority, CaFile, ClientAcl, ClientRule, Host, Limits, ParseError};

use crate::reader::{Result, Table, Value};
use crate::{
    CertificateSource, CommonConfig, Config, HealthCheckConfig, PortMap, RelayConfig,
    ServiceConfig, TargetTlsConfig, TlsConfig,
};

pub(super) const COMMON_KEYS: [&str; 10] = [
    "name",
    "nodes",
    "accept_proxy_protocol",
    "allow",
    "deny",
    "limits",
    "idle_timeout",
    "tls",
    "source",
    "through",
];
pub(super) const LISTENER_KEYS: [&str; 3] = ["listen", "sni", "mptcp"];
/// Each hop takes 48 bytes from a QUIC packet, and the innermost needs 1,252.
const MAX_HOPS: usize = 4;

const MAX_NAME: usize = 64;
const MAX_FLOWS: usize = 100_000_000;
const MAX_RISE_FALL: usize = 100;
/// What Let's Encrypt puts in one certificate.
const MAX_ACME_NAMES: usize = 100;
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// What a service is read against: the rest of the file.
pub(crate) struct ParseContext<'a> {
    pub folder: &'a Path,
    pub relays: HashMap<String, RelayConfig>,
    /// Of the earlier services.
    pub names: HashSet<Arc<str>>,
    pub ports: PortMap,
    /// Those of the earlier proxies.
    pub vpns: Vec<Arc<crate::VpnConfig>>,
}

impl<'a> ParseContext<'a> {
    /// For services that are to run beside those of `plan`.
    pub fn after(config: &Config, folder: &'a Path) -> Self {
        let mut ports = config.node_ports();
        // They have been checked against each other.
        config.services.iter().for_each(|service| _ = ports.reserve(service));
        let names = config.services.iter().map(|service| service.name.clone()).collect();
        Self {
            folder,
            relays: HashMap::new(),
            names,
            ports,
            vpns: config.services.iter().filter_map(ServiceConfig::vpn).cloned().collect(),
        }
    }
}

/// Reads the keys that `service` has in common with other kinds, and claims its ports.
pub(super) fn read_common(
    table: &Table<'_>,
    context: &mut ParseContext<'_>,
    service: ServiceConfig,
) -> Result<ServiceConfig> {
    let relay = |value: Value<'_>| {
        let unknown = || {
            value.error(
                "no relay has this name",
                "describe it in a table of its own, as in [relay.NAME]",
            )
        };
        match context.relays.get(&value.text()?).ok_or_else(unknown)? {
            relay if relay.url.ip_template().is_none() => Ok(relay.clone()),
            _ => Err(value.error(
                "the path of this relay's URL lacks {target_host} and {target_port}",
                "leave the path out; any other is only for `farspan vpn`",
            )),
        }
    };
    let service = ServiceConfig {
        common: common(table)?,
        sni: [table.nonempty_list("sni", Value::parse)?, service.sni].concat(),
        tls: table.optional("tls", |value| tls(value, context.folder))?,
        mptcp: table.optional("mptcp", Value::boolean)?.unwrap_or(false),
        source: table.list("source", Value::parse)?,
        through: table.nonempty_list("through", relay)?,
        ..service
    };
    if service.through.len() > MAX_HOPS {
        table.forbid("through", &format!("has at most {MAX_HOPS} relays"), "shorten it")?;
    }
    if let Some(Authority { host, port }) = service.through.first().map(|it| &it.url.authority)
        && super::forward::is_self_loop(host, *port, &service.listen)
    {
        table.forbid(
            "through",
            "would lead this service back to itself",
            "give the relay another address",
        )?;
    }
    table.optional("listen", |listen| {
        context.ports.reserve(&service).map_err(|error| listen.error(error.problem, error.hint))
    })?;
    Ok(service)
}

/// `taken` has the names of earlier services.
pub(super) fn name(value: Value<'_>, taken: &mut HashSet<Arc<str>>) -> Result<Arc<str>> {
    value.parse_with(|name| {
        match check_name(name, "service").map(|()| taken.insert(name.into()))? {
            true => Ok(name.into()),
            false => Err(ParseError::new(
                format!("another service is already called {name:?}"),
                "give each its own name",
            )),
        }
    })
}

pub(super) fn check_name(name: &str, of: &str) -> std::result::Result<(), ParseError> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    match (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain) {
        true => Ok(()),
        false => Err(ParseError::new(
            format!("{name:?} is not a {of} name"),
            format!("use up to {MAX_NAME} letters, digits, dots, hyphens and underscores"),
        )),
    }
}

pub(super) fn common(table: &Table<'_>) -> Result<CommonConfig> {
    let some_clients = |value: Value<'_>| match value.parse()? {
        ClientRule::Everyone => {
            Err(value.error("\"*\" is for `deny` alone", "name addresses or prefixes"))
        }
        rule => Ok(rule),
    };
    // An empty `allow` could mean nobody or everybody.
    let allow = table.nonempty_list("allow", some_clients)?;
    let deny = table.list("deny", Value::parse)?;
    Ok(CommonConfig {
        trusted_proxies: table.list("accept_proxy_protocol", some_clients)?,
        clients: ClientAcl::new(&allow, &deny).into(),
        limits: table.optional("limits", limits)?.unwrap_or_default(),
        idle_timeout: table.optional("idle_timeout", Value::duration)?,
    })
}

fn limits(value: Value<'_>) -> Result<Limits> {
    let table = value
        .table("`limits`", &["flows", "flows_per_client", "new_flows_per_client", "bandwidth"])?;
    Ok(Limits {
        flows: table.optional("flows", |value| value.count(MAX_FLOWS))?,
        flows_per_client: table.optional("flows_per_client", |value| value.count(MAX_FLOWS))?,
        new_flows_per_client: table
            .optional("new_flows_per_client", |value| value.parse_with(parse_rate))?,
        bandwidth: table.optional("bandwidth", |value| value.parse_with(parse_bandwidth))?,
    })
}

pub(super) fn health(value: Value<'_>) -> Result<HealthCheckConfig> {
    let table =
        value.table("`health`", &["interval", "timeout", "fall", "rise", "send", "expect"])?;
    let streak =
        |key| Ok(table.optional(key, |value| value.count(MAX_RISE_FALL))?.unwrap_or(2) as u32);
    Ok(HealthCheckConfig {
        interval: table.optional("interval", Value::duration)?.unwrap_or(CHECK_INTERVAL),
        timeout: table.optional("timeout", Value::duration)?.unwrap_or(CHECK_TIMEOUT),
        fall: streak("fall")?,
        rise: streak("rise")?,
        send: table.optional("send", Value::text)?.unwrap_or_default(),
        expect: table.optional("expect", Value::text)?,
    })
}

fn tls(value: Value<'_>, folder: &Path) -> Result<TlsConfig> {
    let table = value.table("`tls`", &["cert", "key", "acme", "alpn"])?;
    let certificate = match table.get("acme") {
        Some(names) => {
            let hint = "a certificate comes from files or from ACME; keep one of the two";
            ["cert", "key"]
                .into_iter()
                .try_for_each(|key| table.forbid(key, "cannot stand beside `acme`", hint))?;
            CertificateSource::Acme(acme_names(names)?.into())
        }
        None => CertificateSource::Files {
            cert: table.require("cert", "fullchain.pem")?.path(folder)?,
            key: table.require("key", "privkey.pem")?.path(folder)?,
        },
    };
    let alpn = table.list("alpn", |value| match value.text()? {
        name if (1..=255).contains(&name.len()) => Ok(name),
        _ => Err(value
            .error("a protocol's name has 1 to 255 bytes", "write it like \"h2\" or \"http/1.1\"")),
    })?;
    Ok(TlsConfig { certificate, alpn })
}

fn acme_names(all: Value<'_>) -> Result<Vec<Arc<str>>> {
    let mut names = all.nonempty_list(|value| match value.parse() {
        Ok(Host::Name(name)) => Ok(name),
        _ => Err(value.error(
            "this is not a name that ACME can prove here",
            "list each host name in full; a wildcard or an address needs `cert` and `key`",
        )),
    })?;
    names.sort();
    names.dedup();
    if names.len() > MAX_ACME_NAMES {
        return Err(all.error(
            format!("a certificate has at most {MAX_ACME_NAMES} names"),
            "split the service by `sni`",
        ));
    }
    Ok(names)
}

/// Reads `ca` and `verify`, which every table for a TLS client has.
pub(super) fn ca_file(table: &Table<'_>, folder: &Path) -> Result<Option<CaFile>> {
    let Some(path) = table.optional("ca", |value| value.path(folder))? else {
        let hint = "name the file of a private CA as `ca`; a public CA vouches only for a name";
        return table.forbid("verify", "needs `ca`", hint).map(|()| None);
    };
    let levels = [("full", true), ("ca", false)];
    let checks_name =
        table.optional("verify", |value| value.keyword("a level of trust", &levels))?;
    Ok(Some(CaFile { path, verify_name: checks_name.unwrap_or(true) }))
}

pub(super) fn target_tls(value: Value<'_>, folder: &Path) -> Result<Option<TargetTlsConfig>> {
    if !value.is_table() {
        return Ok(value.boolean()?.then(TargetTlsConfig::default));
    }
    let table = value.table("`target_tls`", &["ca", "verify", "name"])?;
    Ok(Some(TargetTlsConfig {
        ca: ca_file(&table, folder)?,
        name: table.optional("name", Value::parse)?,
    }))
}
