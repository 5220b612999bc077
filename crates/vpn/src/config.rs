//! `vpn` in a `[[proxy]]`.

use std::sync::Arc;

use farspan_config::reader::{Result, Value};
use farspan_model::{
    AddressRule, DialPolicy, Host, MAX_DEVICE_NAME, TargetPolicy, overlap, parse_device,
};
use ipnet::IpNet;

use crate::proto::ip::is_local;

/// They must fit one capsule.
const MAX_ROUTES: usize = 1000;

#[derive(Debug)]
pub struct VpnConfig {
    /// At most one of each family, that of IPv4 first.
    pub pools: Vec<ipnet::IpNet>,
    pub routes: Vec<ipnet::IpNet>,
    pub client_to_client: bool,
    pub device: String,
    pub has_offloads: bool,
}

impl VpnConfig {
    /// `earlier` are the VPNs of the proxies before this one.
    pub fn parse(
        value: Value<'_>,
        service: &str,
        policy: &TargetPolicy,
        earlier: &[Arc<Self>],
    ) -> Result<Arc<VpnConfig>> {
        let table =
            value.table("`vpn`", &["pool", "routes", "client_to_client", "dev", "offload"])?;
        let mut pools = Vec::<IpNet>::new();
        let previous = earlier.iter().flat_map(|it| &it.pools);
        table.require("pool", "100.96.0.0/24")?.nonempty_list(|value| {
            let pool = value.parse_with(AddressRule::parse_prefix)?;

            let (problem, hint) = match pool {
                _ if pool.max_prefix_len() - pool.prefix_len() < 2 => {
                    ("this pool has no room for a client", "a /30 holds one, and a /24 holds 253")
                }
                _ if is_local(pool.network()) || is_local(pool.broadcast()) => (
                    "these addresses cannot be a client's",
                    "take private ones, like 100.96.0.0/24 or fd00:96::/64",
                ),
                _ if pools.iter().any(|it| it.addr().is_ipv4() == pool.addr().is_ipv4()) => (
                    "there is a pool of this family already",
                    "give one for IPv4 and one for IPv6, each as large as it needs to be",
                ),
                _ if previous.clone().any(|&it| overlap(it, pool).is_some()) => {
                    ("another proxy's pool overlaps this one", "give each its own addresses")
                }
                _ => {
                    pools.push(pool);
                    return Ok(());
                }
            };
            Err(value.error(problem, hint))
        })?;
        pools.sort();
        let has_pool =
            |route: &IpNet| pools.iter().any(|it| it.addr().is_ipv4() == route.addr().is_ipv4());
        let routes = table.optional("routes", |all| {
            all.list(|value| match value.parse_with(AddressRule::parse_prefix)? {
                route if has_pool(&route) => Ok(route),
                _ => Err(value.error(
                    "no pool is of this route's family, so no client could use it",
                    "add one to `pool`, like 100.96.0.0/24 or fd00:96::/64",
                )),
            })
        })?;
        let routes =
            routes.unwrap_or_else(|| allowed(policy).into_iter().filter(has_pool).collect());
        if routes.len() > MAX_ROUTES {
            return Err(value
                .error("a VPN has at most 1,000 routes", "list fewer and wider ones in `routes`"));
        }
        let device = table.optional("dev", |value| value.parse_with(parse_device))?.unwrap_or(
            format!("fs-{}", service.replace(|c: char| !c.is_ascii(), "_"))
                .chars()
                .take(MAX_DEVICE_NAME)
                .collect(),
        );
        if earlier.iter().any(|it| it.device == device) {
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

/// All that the rules on addresses may open.
fn allowed(policy: &TargetPolicy) -> Vec<IpNet> {
    let dial_policy = DialPolicy::for_host([policy], &Host::Ip([0; 4].into()), None);
    let everything = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    dial_policy
        .allowed
        .into_iter()
        .flat_map(
            |grant| {
                if grant.public { everything.to_vec() } else { grant.prefixes.iter().collect() }
            },
        )
        .collect()
}
