//! Checks whether a gateway's rules and host will let packets through. The result is only advice,
//! since farspan changes neither IP forwarding nor the firewall.

use farspan_model::{TargetPolicy, is_public, overlap};
use farspan_service::Advice;
use ipnet::IpNet;

use crate::config::{VpnConfig, address_grants};
use crate::proto::ip::is_same_family;

impl VpnConfig {
    /// `policy` and `is_watch_mode` are those of the VPN's proxy.
    pub fn advice(&self, policy: &TargetPolicy, is_watch_mode: bool) -> Advice {
        let mut advice = Advice::default();
        let grants = address_grants(policy);
        for route in &self.routes {
            // The widest private prefix is fc00::/7.
            let may_be_public = route.prefix_len() < 7
                || is_public(route.network())
                || is_public(route.broadcast());
            let is_open = grants.iter().all(|grant| {
                (grant.public || is_watch_mode) && may_be_public
                    || grant.prefixes.iter().any(|prefix| overlap(prefix, *route).is_some())
            });
            if !is_open {
                advice.warnings.push(format!("no rule on addresses opens the route {route}, so packets to it are refused; add \"{route}\" to `allow_targets`"));
            }
        }
        let host_addresses = farspan_sys::host::addresses().unwrap_or_default();
        for pool in &self.pools {
            let (version, family, sysctl) = match pool {
                IpNet::V4(_) => ("IPv4", "ip", "net.ipv4.ip_forward"),
                IpNet::V6(_) => ("IPv6", "ip6", "net.ipv6.conf.all.forwarding"),
            };
            let is_beyond_host = |route: &IpNet| {
                is_same_family(route, pool)
                    && !pool.contains(route)
                    && !host_addresses.iter().any(|&ip| *route == ip.into())
            };
            let has_remote_routes = self.routes.iter().any(is_beyond_host);
            let dev = &self.device;
            let is_forwarding = farspan_sys::host::is_sysctl_on(sysctl);
            if (has_remote_routes || self.client_to_client) && !is_forwarding {
                let caveat = if family == "ip6" {
                    ", after setting accept_ra=2 on an interface that learns its routes from a router"
                } else {
                    ""
                };
                advice.warnings.push(format!("this host does not forward {version}, so clients reach only its own addresses; run `sysctl -w {sysctl}=1`{caveat}"));
            }
            if has_remote_routes {
                advice.notes.push(format!(
                    "replies to {pool} must come back to this host: have its network route that prefix here, or translate it with \
                     `nft 'add table {family} farspan; add chain {family} farspan nat {{ type nat hook postrouting priority 100; }}; \
                     add rule {family} farspan nat {family} saddr {pool} oifname != \"{dev}\" masquerade'`; a firewall must also let {dev} forward"));
            }
        }
        advice
    }
}
