//! The `vpn` table of a `[[proxy]]`.

use std::sync::Arc;

use farspan_config::reader::{Result, Value};
use farspan_model::{
    AddressMatch, AddressRule, DialPolicy, Host, MAX_DEVICE_NAME, TargetPolicy, overlap,
    parse_device,
};
use ipnet::IpNet;

use crate::proto::ip::{is_local, is_same_family};
use crate::proto::pool::AddressPool;

/// All routes must fit in one ROUTE_ADVERTISEMENT capsule.
const MAX_ROUTES: usize = 1000;

#[derive(Debug)]
pub struct VpnConfig {
    /// There is at most one prefix of each family, and IPv4 comes first.
    pub pools: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    pub client_to_client: bool,
    pub device: String,
    pub has_offloads: bool,
}

impl VpnConfig {
    pub fn pool(&self) -> AddressPool<'_> {
        AddressPool(&self.pools)
    }

    /// `earlier` are the VPNs of the proxies before this one.
    pub fn parse(
        value: Value<'_>,
        service: &str,
        policy: &TargetPolicy,
        earlier: &[Arc<Self>],
    ) -> Result<Arc<VpnConfig>> {
        let table =
            value.table("`vpn`", &["pool", "routes", "client_to_client", "dev", "offload"])?;
        let mut pools = Vec::new();
        table.require("pool", "100.96.0.0/24")?.nonempty_list(|value| {
            parse_pool(value, &pools, earlier).map(|pool| pools.push(pool))
        })?;
        pools.sort();
        let has_pool = |route: &IpNet| pools.iter().any(|pool| is_same_family(pool, route));
        let routes = table.optional("routes", |all| {
            all.list(|value| match value.parse_with(AddressRule::parse_prefix)? {
                route if has_pool(&route) => Ok(route),
                _ => Err(value.error(
                    "no pool is of this route's family, so no client could use it",
                    "add one to `pool`, like 100.96.0.0/24 or fd00:96::/64",
                )),
            })
        })?;
        let routes = routes.unwrap_or_else(|| default_routes(policy).filter(has_pool).collect());
        if routes.len() > MAX_ROUTES {
            return Err(value
                .error("a VPN has at most 1,000 routes", "list fewer and wider ones in `routes`"));
        }
        let default_device = || {
            let name = format!("fs-{}", service.replace(|c: char| !c.is_ascii(), "_"));
            name.chars().take(MAX_DEVICE_NAME).collect()
        };
        let device = table
            .optional("dev", |value| value.parse_with(parse_device))?
            .unwrap_or_else(default_device);
        if earlier.iter().any(|vpn| vpn.device == device) {
            return Err(value.error(
                format!("another proxy's device is called {device}"),
                "name one of them with `dev`",
            ));
        }
        Ok(Arc::new(Self {
            client_to_client: table.optional("client_to_client", Value::boolean)?.unwrap_or(false),
            has_offloads: table.optional("offload", Value::boolean)?.unwrap_or(true),
            pools,
            routes,
            device,
        }))
    }
}

/// Parses one prefix of `pool`, which follows the `siblings` in the same list.
fn parse_pool(value: Value<'_>, siblings: &[IpNet], earlier: &[Arc<VpnConfig>]) -> Result<IpNet> {
    let pool = value.parse_with(AddressRule::parse_prefix)?;
    let mut taken = earlier.iter().flat_map(|vpn| &vpn.pools);
    let (problem, hint) = if pool.max_prefix_len() - pool.prefix_len() < 2 {
        ("this pool has no room for a client", "a /30 holds one, and a /24 holds 253")
    } else if is_local(pool.network()) || is_local(pool.broadcast()) {
        (
            "these addresses cannot be a client's",
            "take private ones, like 100.96.0.0/24 or fd00:96::/64",
        )
    } else if siblings.iter().any(|sibling| is_same_family(sibling, &pool)) {
        (
            "there is a pool of this family already",
            "give one for IPv4 and one for IPv6, each as large as it needs to be",
        )
    } else if taken.any(|&other| overlap(other, pool).is_some()) {
        ("another proxy's pool overlaps this one", "give each its own addresses")
    } else {
        return Ok(pool);
    };
    Err(value.error(problem, hint))
}

/// The default routes are all that the proxy's rules on addresses may open.
fn default_routes(policy: &TargetPolicy) -> impl Iterator<Item = IpNet> {
    address_grants(policy).into_iter().flat_map(|grant| match grant.public {
        true => vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())],
        false => grant.prefixes.iter().collect(),
    })
}

/// What `policy` allows on some port for a target that is an address, as every packet's is.
pub(crate) fn address_grants(policy: &TargetPolicy) -> Vec<AddressMatch> {
    DialPolicy::for_host([policy], &Host::Ip([0; 4].into()), None).allowed
}
