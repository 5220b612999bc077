//! What a configuration and a state folder together say of the node's name and its mesh.

use std::path::Path;

use anyhow::Result;
use farspan_config::Mesh;
use farspan_config::{ConfigError, Plan};
use farspan_mesh::trust::Identity;
use farspan_model::Advertised;
use farspan_model::{NamePattern, NodeName};
use farspan_wire::Token;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The most of this machine's addresses that stand in when none is advertised.
const MAX_GUESSES: usize = 8;

pub struct Membership {
    pub name: NodeName,
    pub standing: Standing,
}

pub enum Standing {
    Alone,
    Joining(Token),
    Member(Box<Identity>),
}

impl Membership {
    /// A node outside any mesh.
    pub fn alone(plan: &Plan) -> Self {
        Self { name: plan.node.name.clone().unwrap_or_else(host_name), standing: Standing::Alone }
    }

    /// Fails if the plan needs a mesh and the node has no way into one, or if a service would loop
    /// under the node's name. It changes nothing.
    pub fn of(plan: &Plan) -> Result<Self> {
        let membership = Self::find(plan)?;
        plan.services.iter().try_for_each(|service| service.check_on(&membership.name))?;
        Ok(membership)
    }

    fn find(plan: &Plan) -> Result<Self> {
        if let Some(identity) = identity(plan)? {
            return Ok(Self {
                name: identity.name.clone(),
                standing: Standing::Member(identity.into()),
            });
        }
        if let Some(token) = plan.mesh.token()? {
            return Ok(Self {
                name: joining_name(plan, &token)?,
                standing: Standing::Joining(token),
            });
        }
        let alone = Self::alone(plan);
        let exit = plan
            .services
            .iter()
            .flat_map(|service| service.exits())
            .find(|&exit| *exit != alone.name);
        let need = match exit {
            Some(exit) => format!("a service names the node {exit}"),
            None if plan.mesh.listen.is_some()
                || !plan.mesh.expose.is_empty()
                || !plan.mesh.accept_publish.is_empty() =>
            {
                "the file has a [mesh] section".into()
            }
            None => return Ok(alone),
        };
        Err(ConfigError::new(format!("{need}, but {}", no_mesh(plan))))?
    }

    /// As [`Self::of`], but it also fails if the plan from `file` gives the node nothing to do.
    pub fn to_run(file: &Path, plan: &Plan) -> Result<Self> {
        let membership = Self::of(plan)?;
        if plan.services.is_empty() && plan.fleet.is_none() && membership.is_alone() {
            Err(ConfigError::new(format!(
                "{} has nothing to run; add a [[forward]], a [[proxy]] or a [[site]], or join a mesh",
                file.display()
            )))?;
        }
        Ok(membership)
    }

    pub fn is_alone(&self) -> bool {
        matches!(self.standing, Standing::Alone)
    }
}

/// The node's stored identity, which must agree with `name` in [node].
pub fn identity(plan: &Plan) -> Result<Option<Identity>> {
    let identity = Identity::load(&plan.node.state_dir)?;
    if let (Some(identity), Some(configured)) = (&identity, &plan.node.name)
        && identity.name != *configured
    {
        let (certified, folder) = (&identity.name, plan.node.state_dir.display());
        Err(ConfigError::new(format!(
            "this node is to be called {configured}, but its certificate in {folder} is for {certified}; \
             keep that name, or use another `state_dir`"
        )))?;
    }
    Ok(identity)
}

pub fn no_mesh(plan: &Plan) -> String {
    let folder = plan.node.state_dir.display();
    format!(
        "this node is in no mesh ({folder} holds no identity); run `farspan mesh init` or `farspan mesh join TOKEN`"
    )
}

/// The name to join under: the configured one, the token's, or one made from the host name.
pub fn joining_name(plan: &Plan, token: &Token) -> Result<NodeName, ConfigError> {
    match (&plan.node.name, &token.names) {
        (Some(name), names) if names.covers(name) => Ok(name.clone()),
        (Some(name), names) => Err(ConfigError::new(format!(
            "the invitation is for {names}, but `name` in [node] is {name}; change it, or ask for another invitation"
        ))),
        (None, NamePattern::Exact(name)) => Ok(name.clone()),
        (None, names) if names.covers(&host_name()) => Ok(host_name()),
        (None, NamePattern::Prefix(prefix)) => {
            format!("{prefix}{}", host_name()).parse().map_err(|_| {
                ConfigError::new(format!(
                    "set `name` in [node] to a name that starts with {prefix}"
                ))
            })
        }
    }
}

/// The name under which a node that was shut out joins again.
pub fn rejoining_name(plan: &Plan, old: &Identity, token: &Token) -> Result<NodeName, ConfigError> {
    if token.names.covers(&old.name) { Ok(old.name.clone()) } else { joining_name(plan, token) }
}

pub fn host_name() -> NodeName {
    NodeName::from_host_name(&farspan_sys::host::name())
}

pub fn advertised(mesh: &Mesh) -> Vec<Advertised> {
    match mesh.listen {
        Some(listen) if mesh.advertise.is_empty() && !listen.ip().is_unspecified() => {
            vec![listen.into()]
        }
        _ => mesh.advertise.clone(),
    }
}

/// This machine's addresses that a wildcard listener covers; loopback only if there is no other.
pub fn guess_addresses(listen: SocketAddr) -> Result<Vec<Advertised>> {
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
