//! What a VPN needs of its host and of its rules. farspan changes neither forwarding nor the firewall.

use farspan_config::{Proxy, Role, Service};
use farspan_model::{Clearance, Host, is_public, overlap};
use ipnet::IpNet;

#[derive(Default)]
pub struct Advice {
    /// What is known to stop packets.
    pub warnings: Vec<String>,
    /// What cannot be checked from here.
    pub notes: Vec<String>,
}

impl Advice {
    pub fn on(service: &Service) -> Self {
        let Role::Proxy(plan) = &service.role else { return Self::default() };
        let (Self { warnings, notes }, named) =
            (Self::on_proxy(plan), |text| format!("service {}: {text}", service.name));
        Self {
            warnings: warnings.into_iter().map(named).collect(),
            notes: notes.into_iter().map(named).collect(),
        }
    }

    fn on_proxy(plan: &Proxy) -> Self {
        let mut advice = Self::default();
        let Some(vpn) = &plan.vpn else { return advice };
        let clearance = Clearance::on([&plan.policy], &Host::Ip([0; 4].into()), None);
        for route in &vpn.routes {
            let may_be_public = route.prefix_len() < 7
                || is_public(route.network())
                || is_public(route.broadcast());
            let is_open = clearance.allowed.iter().all(|grant| {
                (grant.public || plan.is_watching) && may_be_public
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
            let (leaves, dev) = (vpn.routes.iter().any(is_beyond), &vpn.device);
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
