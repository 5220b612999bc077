//! Works out a node's name, its mesh and its addresses from its configuration and its state folder.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use farspan_config::ConfigError;
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::trust::NodeIdentity;
use farspan_model::{AdvertisedAddress, NamePattern, NodeName};

use crate::config::{Config, MeshConfig};

/// The most addresses of this machine that are used when the configuration advertises none.
const MAX_GUESSES: usize = 8;

pub struct Membership {
    pub name: NodeName,
    pub state: MembershipState,
}

pub enum MembershipState {
    Standalone,
    Joining(JoinToken),
    Member(Box<NodeIdentity>),
}

impl Membership {
    /// A node outside any mesh.
    pub fn standalone(config: &Config) -> Self {
        Self {
            name: config.node.name.clone().unwrap_or_else(host_name),
            state: MembershipState::Standalone,
        }
    }

    /// Fails if `config` needs a mesh and the node can neither resume nor join one, or if a service
    /// would loop back to this node. Nothing is written.
    pub fn of(config: &Config) -> Result<Self> {
        let membership = Self::find(config)?;
        config.services.iter().try_for_each(|service| service.check_for_node(&membership.name))?;
        Ok(membership)
    }

    fn find(config: &Config) -> Result<Self> {
        if let Some(identity) = identity(config)? {
            return Ok(Self {
                name: identity.name.clone(),
                state: MembershipState::Member(identity.into()),
            });
        }
        if let Some(token) = config.mesh.token()? {
            return Ok(Self {
                name: joining_name(config, &token)?,
                state: MembershipState::Joining(token),
            });
        }
        let standalone = Self::standalone(config);
        let exit = config
            .services
            .iter()
            .flat_map(|service| service.exits())
            .find(|&exit| *exit != standalone.name);
        let need = match exit {
            Some(exit) => format!("a service names the node {exit}"),
            None if config.mesh.listen.is_some()
                || !config.mesh.expose.is_empty()
                || !config.mesh.accept_publish.is_empty() =>
            {
                "the file has a [mesh] section".into()
            }
            None => return Ok(standalone),
        };
        Err(ConfigError::new(format!("{need}, but {}", no_mesh_message(config))))?
    }

    /// Works as [`Self::of`] does, but also fails if `file` gives the node nothing to do.
    pub fn for_run(file: &Path, config: &Config) -> Result<Self> {
        let membership = Self::of(config)?;
        if config.services.is_empty() && config.fleet.is_none() && membership.is_standalone() {
            Err(ConfigError::new(format!(
                "{} has nothing to run; add a [[forward]], a [[proxy]] or a [[site]], or join a mesh",
                file.display()
            )))?;
        }
        Ok(membership)
    }

    pub fn is_standalone(&self) -> bool {
        matches!(self.state, MembershipState::Standalone)
    }
}

/// The node's stored identity, which must agree with `name` in [node].
pub fn identity(config: &Config) -> Result<Option<NodeIdentity>> {
    let identity = NodeIdentity::load(&config.node.state_dir)?;
    if let (Some(identity), Some(configured)) = (&identity, &config.node.name)
        && identity.name != *configured
    {
        let certified = &identity.name;
        let folder = config.node.state_dir.display();
        Err(ConfigError::new(format!(
            "this node is to be called {configured}, but its certificate in {folder} is for {certified}; \
             keep that name, or use another `state_dir`"
        )))?;
    }
    Ok(identity)
}

pub fn no_mesh_message(config: &Config) -> String {
    let folder = config.node.state_dir.display();
    format!(
        "this node is in no mesh ({folder} holds no identity); run `farspan mesh init` or `farspan mesh join TOKEN`"
    )
}

/// The name to join under. It comes from the configuration, the token or the host name, in that
/// order.
pub fn joining_name(config: &Config, token: &JoinToken) -> Result<NodeName, ConfigError> {
    match (&config.node.name, &token.names) {
        (Some(name), names) if names.matches(name) => Ok(name.clone()),
        (Some(name), names) => Err(ConfigError::new(format!(
            "the invitation is for {names}, but `name` in [node] is {name}; change it, or ask for another invitation"
        ))),
        (None, NamePattern::Exact(name)) => Ok(name.clone()),
        (None, names) if names.matches(&host_name()) => Ok(host_name()),
        (None, NamePattern::Prefix(prefix)) => {
            format!("{prefix}{}", host_name()).parse().map_err(|_| {
                ConfigError::new(format!(
                    "set `name` in [node] to a name that starts with {prefix}"
                ))
            })
        }
    }
}

/// The name under which a revoked node joins again.
pub fn rejoining_name(
    config: &Config,
    old: &NodeIdentity,
    token: &JoinToken,
) -> Result<NodeName, ConfigError> {
    if token.names.matches(&old.name) { Ok(old.name.clone()) } else { joining_name(config, token) }
}

pub fn host_name() -> NodeName {
    NodeName::from_host_name(&farspan_sys::host::hostname())
}

/// The addresses in `advertise`, or else `listen` unless that is a wildcard.
pub fn advertised(mesh: &MeshConfig) -> Vec<AdvertisedAddress> {
    match mesh.listen {
        Some(listen) if mesh.advertise.is_empty() && !listen.ip().is_unspecified() => {
            vec![listen.into()]
        }
        _ => mesh.advertise.clone(),
    }
}

/// The addresses of this machine that a wildcard listener covers, or loopback if there are none.
pub fn guess_addresses(listen: SocketAddr) -> Result<Vec<AdvertisedAddress>> {
    let mut addresses = farspan_sys::host::addresses()?;
    addresses.retain(|ip| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => listen.is_ipv6() && !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    if addresses.is_empty() {
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    Ok(addresses
        .into_iter()
        .take(MAX_GUESSES)
        .map(|ip| SocketAddr::new(ip, listen.port()).into())
        .collect())
}
