//! `[mesh]`.

use std::net::SocketAddr;
use std::path::Path;

use farspan_config::keys::{secret, target_rule};
use farspan_config::reader::{Result, Value};
use farspan_config::{ConfigError, Secret};
use farspan_mesh::proto::gossip::MAX_ADDRESSES;
use farspan_mesh::proto::token::JoinToken;
use farspan_model::{
    AdvertisedAddress, ClaimRule, ClaimScope, NameTrust, Protocol, TargetRules, TransportKind,
    parse_listen,
};
use farspan_service::config::PortMap;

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
}

impl MeshConfig {
    pub fn transports(&self) -> Vec<TransportKind> {
        self.transport.map_or(TransportKind::ALL.into(), |only| vec![only])
    }

    pub fn token(&self) -> Result<Option<JoinToken>, ConfigError> {
        self.join.as_ref().map(|secret| secret.reveal("`join` in [mesh]", str::parse)).transpose()
    }

    pub fn parse(value: Value<'_>, folder: &Path, ports: &mut PortMap) -> Result<Self> {
        let table = value.table(
            "[mesh]",
            &["listen", "advertise", "expose", "accept_publish", "join", "transport", "transit"],
        )?;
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
        Ok(Self {
            listen: table.optional("listen", |value| value.parse_with(reserve))?,
            advertise,
            accept_publish: table.list("accept_publish", claim_rule)?,
            transport: table
                .optional("transport", |value| value.keyword("a transport", &transports))?
                .flatten(),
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
