//! The keys that mean the same on every kind of service, or wherever they make sense.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use farspan_config::keys::check_name;
use farspan_config::reader::{Result, Table, Value};
use farspan_model::units::{parse_bandwidth, parse_rate};
use farspan_model::{Authority, ClientAcl, ClientRule, Host, Limits, ParseError};
use farspan_relay::RelayConfig;

use super::targets::is_self_loop;
use super::{CertificateSource, CommonConfig, PortMap, ServiceConfig, TlsConfig};

pub const COMMON_KEYS: [&str; 10] = [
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
pub const LISTENER_KEYS: [&str; 3] = ["listen", "sni", "mptcp"];
/// Each hop takes 48 bytes from a QUIC packet, and the innermost needs 1,252.
const MAX_HOPS: usize = 4;

const MAX_FLOWS: usize = 100_000_000;
/// The most names that Let's Encrypt puts in one certificate.
const MAX_ACME_NAMES: usize = 100;

/// What a service's table is read against: the rest of the file.
pub struct ParseContext<'a> {
    /// Where relative paths start.
    pub folder: &'a Path,
    pub relays: HashMap<String, RelayConfig>,
    /// The services that have been read before this one.
    pub services: Vec<Arc<ServiceConfig>>,
    pub ports: PortMap,
    names: HashSet<Arc<str>>,
}

impl<'a> ParseContext<'a> {
    /// For services that are to run beside `services`, on a node that itself listens on `ports`.
    pub fn new(folder: &'a Path, mut ports: PortMap, services: &[Arc<ServiceConfig>]) -> Self {
        // These have been checked against each other.
        services.iter().for_each(|service| _ = ports.reserve(service));
        Self {
            folder,
            relays: HashMap::new(),
            services: services.into(),
            ports,
            names: services.iter().map(|service| service.name.clone()).collect(),
        }
    }

    /// Reads a service's `name`, which no earlier service may have.
    pub fn read_name(&mut self, table: &Table<'_>, example: &str) -> Result<Arc<str>> {
        table.require("name", example)?.parse_with(|name| {
            check_name(name, "service")?;
            match self.names.insert(name.into()) {
                true => Ok(name.into()),
                false => Err(ParseError::new(
                    format!("another service is already called {name:?}"),
                    "give each its own name",
                )),
            }
        })
    }

    /// Adds to `service` the keys that it has in common with other kinds, and reserves its ports.
    pub fn read_common(
        &mut self,
        table: &Table<'_>,
        service: ServiceConfig,
    ) -> Result<ServiceConfig> {
        let service = ServiceConfig {
            common: CommonConfig::parse(table)?,
            sni: [table.nonempty_list("sni", Value::parse)?, service.sni].concat(),
            tls: table.optional("tls", |value| tls(value, self.folder))?,
            mptcp: table.or_default("mptcp", Value::boolean)?,
            source: table.list("source", Value::parse)?,
            through: table.nonempty_list("through", |value| self.relay(value))?,
            ..service
        };
        if service.through.len() > MAX_HOPS {
            table.forbid("through", &format!("has at most {MAX_HOPS} relays"), "shorten it")?;
        }
        if let Some(Authority { host, port }) =
            service.through.first().map(|relay| &relay.url.authority)
            && is_self_loop(host, *port, &service.listen)
        {
            table.forbid(
                "through",
                "would lead this service back to itself",
                "give the relay another address",
            )?;
        }
        table.optional("listen", |listen| {
            self.ports.reserve(&service).map_err(|error| listen.error(error.problem, error.hint))
        })?;
        Ok(service)
    }

    /// The relay that `name` refers to.
    pub fn relay(&self, name: Value<'_>) -> Result<RelayConfig> {
        match self.relays.get(&name.text()?) {
            Some(relay) if relay.url.ip_template().is_none() => Ok(relay.clone()),
            Some(_) => Err(name.error(
                "the path of this relay's URL lacks {target_host} and {target_port}",
                "leave the path out; any other is only for `farspan vpn`",
            )),
            None => Err(name.error(
                "no relay has this name",
                "describe it in a table of its own, as in [relay.NAME]",
            )),
        }
    }
}

impl CommonConfig {
    pub fn parse(table: &Table<'_>) -> Result<Self> {
        let some_clients = |value: Value<'_>| match value.parse()? {
            ClientRule::Everyone => {
                Err(value.error("\"*\" is for `deny` alone", "name addresses or prefixes"))
            }
            rule => Ok(rule),
        };
        // An empty `allow` could mean nobody or everybody.
        let allow = table.nonempty_list("allow", some_clients)?;
        let deny = table.list("deny", Value::parse)?;
        Ok(Self {
            trusted_proxies: table.list("accept_proxy_protocol", some_clients)?,
            clients: ClientAcl::new(&allow, &deny).into(),
            limits: table.or_default("limits", limits)?,
            idle_timeout: table.optional("idle_timeout", Value::duration)?,
        })
    }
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
