//! What a VPN needs of its host and of its rules. farspan changes neither forwarding nor the firewall.

use farspan_config::{KindConfig, ProxyConfig, ServiceConfig};
use farspan_model::{DialPolicy, Host, is_public, overlap};
use ipnet::IpNet;

#[derive(Default)]
pub struct VpnAdvice {
    /// What is known to stop packets.
    pub warnings: Vec<String>,
    /// What cannot be checked from here.
    pub notes: Vec<String>,
}

impl VpnAdvice {
    pub fn for_service(service: &ServiceConfig) -> Self {
        let KindConfig::Proxy(config) = &service.kind else { return Self::default() };
        let Self { warnings, notes } = Self::for_proxy(config);
        let named = |text| format!("service {}: {text}", service.name);
        Self {
            warnings: warnings.into_iter().map(named).collect(),
            notes: notes.into_iter().map(named).collect(),
        }
    }

    fn for_proxy(config: &ProxyConfig) -> Self {
        let mut advice = Self::default();
        let Some(vpn) = &config.vpn else { return advice };
        let dial_policy = DialPolicy::for_host([&config.policy], &Host::Ip([0; 4].into()), None);
        for route in &vpn.routes {
            let may_be_public = route.prefix_len() < 7
                || is_public(route.network())
                || is_public(route.broadcast());
            let is_open = dial_policy.allowed.iter().all(|grant| {
                (grant.public || config.is_watch_mode) && may_be_public
                    || grant.prefixes.iter().any(|it| overlap(it, *route).is_some())
            });
            if !is_open {
                advice.warnings.push(format!("no rule on addresses opens the route {route}, so packets to it are refused; add \"{route}\" to `allow_targets`"));
            }
        }
        let own = farspan_sys::host::addresses().unwrap_or_default();
        for pool in &vpn.pools {
            let (version, family, switch) = match pool {
                IpNet::V4(_) => ("IPv4", "ip", "net.ipv4.ip_forward"),
                IpNet::V6(_) => ("IPv6", "ip6", "net.ipv6.conf.all.forwarding"),
            };
            let is_beyond = |route: &IpNet| {
                route.addr().is_ipv4() == pool.addr().is_ipv4()
                    && !pool.contains(route)
                    && !own.iter().any(|&ip| *route == ip.into())
            };
            let leaves = vpn.routes.iter().any(is_beyond);
            let dev = &vpn.device;
            let is_forwarding = std::fs::read(format!("/proc/sys/{}", switch.replace('.', "/")))
                .is_ok_and(|it| !it.starts_with(b"0"));
            if (leaves || vpn.client_to_client) && !is_forwarding {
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
