//! What a VPN needs of its host and of its rules. farspan changes neither forwarding nor the firewall.

use farspan_model::{DialPolicy, Host, TargetPolicy, is_public, overlap};
use farspan_service::Advice;
use ipnet::IpNet;

use crate::VpnConfig;

impl VpnConfig {
    /// `policy` and `is_watch_mode` are those of the VPN's proxy.
    pub fn advice(&self, policy: &TargetPolicy, is_watch_mode: bool) -> Advice {
        let mut advice = Advice::default();
        let dial_policy = DialPolicy::for_host([policy], &Host::Ip([0; 4].into()), None);
        for route in &self.routes {
            let may_be_public = route.prefix_len() < 7
                || is_public(route.network())
                || is_public(route.broadcast());
            let is_open = dial_policy.allowed.iter().all(|grant| {
                (grant.public || is_watch_mode) && may_be_public
                    || grant.prefixes.iter().any(|it| overlap(it, *route).is_some())
            });
            if !is_open {
                advice.warnings.push(format!("no rule on addresses opens the route {route}, so packets to it are refused; add \"{route}\" to `allow_targets`"));
            }
        }
        let own = farspan_sys::host::addresses().unwrap_or_default();
        for pool in &self.pools {
            let (version, family, switch) = match pool {
                IpNet::V4(_) => ("IPv4", "ip", "net.ipv4.ip_forward"),
                IpNet::V6(_) => ("IPv6", "ip6", "net.ipv6.conf.all.forwarding"),
            };
            let is_beyond = |route: &IpNet| {
                route.addr().is_ipv4() == pool.addr().is_ipv4()
                    && !pool.contains(route)
                    && !own.iter().any(|&ip| *route == ip.into())
            };
            let leaves = self.routes.iter().any(is_beyond);
            let dev = &self.device;
            let is_forwarding = std::fs::read(format!("/proc/sys/{}", switch.replace('.', "/")))
                .is_ok_and(|it| !it.starts_with(b"0"));
            if (leaves || self.client_to_client) && !is_forwarding {
                let caveat = if family == "ip6" {
                    ", after setting accept_ra=2 on an interface that learns its routes from a router"
                } else {
                    ""
                };
                advice.warnings.push(format!("this host does not forward {version}, so clients reach only its own addresses; run `sysctl -w {switch}=1`{caveat}"));
            }
            if leaves {
                advice.notes.push(format!(
                    "replies to {pool} must come back to this host: have its network route that prefix here, or translate it with \
                     `nft 'add table {family} farspan; add chain {family} farspan nat {{ type nat hook postrouting priority 100; }}; \
                     add rule {family} farspan nat {family} saddr {pool} oifname != \"{dev}\" masquerade'`; a firewall must also let {dev} forward"));
            }
        }
        advice
    }
}
