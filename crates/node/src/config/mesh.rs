//! `[mesh]`.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_config::keys::{secret, target_rule};
use farspan_config::reader::{Result, Table, Value};
use farspan_config::{ConfigError, Secret};
use farspan_mesh::MAX_UPLINKS;
use farspan_mesh::proto::gossip::MAX_ADDRESSES;
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::transport::{TrunkDialer, TrunkProxy};
use farspan_model::{
    AdvertisedAddress, ClaimRule, ClaimScope, NameTrust, Protocol, RelayUrl, TargetRules,
    TransportKind, Uplink, parse_listen,
};
use farspan_net::Dialer;
use farspan_relay::RelayConfig;
use farspan_service::config::ParseContext;
use tracing::warn;

#[derive(Debug, Clone, Default)]
pub struct MeshConfig {
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<AdvertisedAddress>,
    pub expose: TargetRules,
    pub accept_publish: Vec<ClaimRule>,
    pub join: Option<Secret>,
    /// When absent, the node uses whichever transport works.
    pub transport: Option<TransportKind>,
    /// When absent, a node that listens carries other nodes' flows.
    pub transit: Option<bool>,
    pub uplinks: Vec<Uplink>,
    /// The relay that all trunks are dialled through.
    pub through: Option<RelayConfig>,
}

impl MeshConfig {
    /// How the node dials others. This reads the secret of its proxy, and the environment.
    pub fn trunk_dialer(&self, dialer: Arc<Dialer>) -> anyhow::Result<TrunkDialer> {
        let proxy = |relay: &_, exceptions| TrunkProxy::new(relay, exceptions, dialer.clone());
        let proxy = match (&self.through, environment("https_proxy")) {
            (Some(relay), _) => Some(proxy(relay, None)?),
            // The variable is for all programs, so a value that farspan cannot use is no failure.
            (None, Some(url)) => environment_relay(&url)
                .and_then(|relay| proxy(&relay, Some(environment("no_proxy").unwrap_or_default())))
                .inspect_err(|error| warn!("trunks cannot use https_proxy: {error:#}"))
                .ok(),
            (None, None) => None,
        };
        Ok(TrunkDialer {
            dialer,
            transports: self.transport.map_or(TransportKind::ALL.into(), |only| vec![only]),
            proxy: proxy.map(Arc::new),
            uplinks: self.uplinks.clone(),
        })
    }

    pub fn token(&self) -> Result<Option<JoinToken>, ConfigError> {
        self.join.as_ref().map(|secret| secret.reveal("`join` in [mesh]", str::parse)).transpose()
    }

    pub fn parse(value: Value<'_>, context: &mut ParseContext<'_>) -> Result<Self> {
        let folder = context.folder;
        let table = value.table(
            "[mesh]",
            &[
                "listen",
                "advertise",
                "expose",
                "accept_publish",
                "join",
                "transport",
                "transit",
                "uplinks",
                "through",
            ],
        )?;
        let through = table.optional("through", |name| context.relay(name))?;
        let ports = &mut context.ports;
        let reserve = |text: &str| {
            let address =
                ports.reserve_exclusive(parse_listen(text)?, Protocol::Udp, "the mesh")?;
            ports.reserve_exclusive(address, Protocol::Tcp, "the mesh")
        };
        let transports = TransportKind::ALL.iter().map(|&kind| (kind.word(), Some(kind)));
        let transports: Vec<_> = [("auto", None)].into_iter().chain(transports).collect();
        let advertise = table.list("advertise", Value::parse)?;
        if advertise.len() > MAX_ADDRESSES {
            table.forbid(
                "advertise",
                &format!("has at most {MAX_ADDRESSES} addresses"),
                "a name can stand for several",
            )?;
        }
        if !advertise.is_empty() && table.get("listen").is_none() {
            table.forbid(
                "advertise",
                "needs `listen`, or nothing answers at these addresses",
                "add listen = \"[::]:7443\", or remove `advertise`",
            )?;
        }
        table
            .get("join")
            .filter(|join| !join.is_table())
            .map(Value::parse::<JoinToken>)
            .transpose()?;
        let transport = table
            .optional("transport", |value| value.keyword("a transport", &transports))?
            .flatten();
        if through.is_some() {
            table.forbid("uplinks", "cannot stand beside `through`", "keep one of the two")?;
            if transport == Some(TransportKind::Quic) {
                let hint = "a relay carries trunks by \"tls\" or \"websocket\"";
                table.forbid("transport", "does not suit `through`", hint)?;
            }
        }
        Ok(Self {
            uplinks: uplinks(&table)?,
            through,
            listen: table.optional("listen", |value| value.parse_with(reserve))?,
            advertise,
            accept_publish: table.list("accept_publish", claim_rule)?,
            transport,
            transit: table.optional("transit", Value::boolean)?,
            expose: TargetRules::new(
                table.list("expose", |value| {
                    target_rule(value, "an `expose` rule", &["target", "nodes", "within"])
                })?,
                NameTrust::ExactNames,
            ),
            join: table.optional("join", |value| secret(value, folder))?,
        })
    }
}

fn uplinks(table: &Table<'_>) -> Result<Vec<Uplink>> {
    let uplinks: Vec<Uplink> = table.list("uplinks", Value::parse)?;
    if uplinks.len() > MAX_UPLINKS {
        table.forbid("uplinks", &format!("has at most {MAX_UPLINKS} entries"), "shorten it")?;
    }
    let mut numbered = uplinks.iter().enumerate();
    if let Some((_, uplink)) = numbered.find(|(index, uplink)| uplinks[..*index].contains(uplink)) {
        table.forbid("uplinks", &format!("has {uplink} twice"), "name each uplink once")?;
    }
    Ok(uplinks)
}

/// The proxy that `https_proxy` names. As for curl, one without a scheme speaks HTTP.
fn environment_relay(url: &str) -> anyhow::Result<RelayConfig> {
    let scheme = if url.contains("://") { "" } else { "http://" };
    let mut url: RelayUrl = format!("{scheme}{url}").parse()?;
    let secret = url.password.take().map(Secret::Inline);
    Ok(RelayConfig { name: "https_proxy".into(), url, secret, http: None, ca: None })
}

/// The value of a variable that may be spelt in either case, unless it is empty.
fn environment(name: &str) -> Option<String> {
    let values = [name, &name.to_uppercase()].map(std::env::var).into_iter().flatten();
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

fn claim_rule(value: Value<'_>) -> Result<ClaimRule> {
    if !value.is_table() {
        return Ok(ClaimRule { scope: ClaimScope::Ports(value.parse()?), nodes: None });
    }
    let table = value.table("an `accept_publish` rule", &["ports", "nodes"])?;
    Ok(ClaimRule {
        scope: ClaimScope::Ports(table.require("ports", "20000-20999")?.parse()?),
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
    })
}
