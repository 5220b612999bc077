//! The networks that this machine is attached to, which tell a public address from a local one.
//! When they cannot be read, every address counts as local, which is the safe answer.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use farspan_model::{embedded_ipv4, is_public};
use farspan_sys::{host, route};
use ipnet::IpNet;

use crate::Dialer;

/// How long the addresses and routes are cached.
const CACHE_TTL: Duration = Duration::from_secs(1);
/// The most IPv6 routes that are cached. Further ones are looked up each time.
const MAX_ROUTES: usize = 4096;
/// A site's prefix length (RFC 6177). A wider route with no gateway is a tunnel or a PPP link to
/// the internet.
const MIN_LINK_PREFIX: u8 = 48;

pub(crate) struct LocalNetworks {
    read_at: Instant,
    /// The interfaces' addresses, each with its prefix length.
    addresses: Vec<IpNet>,
    on_link: HashMap<Ipv6Addr, bool>,
}

impl Dialer {
    /// Whether `ip` is on the public internet. The node's own addresses are not, because its
    /// services may trust what comes from them. Nor are its IPv6 neighbours, because a LAN has
    /// global addresses and relies on its router's firewall.
    pub fn is_public(&self, ip: IpAddr) -> bool {
        let is_on_link = |ip| self.check_networks(|networks| networks.is_on_link(ip));
        is_public(ip)
            && !self.is_local(ip)
            && !embedded_ipv4(ip).any(|ip| self.is_local(ip))
            && !matches!(ip.to_canonical(), IpAddr::V6(ip) if is_on_link(ip))
    }

    /// Whether `ip` is one of this machine's own addresses.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback()
            || ip.is_unspecified()
            || self.check_networks(|networks| networks.has_address(ip.to_canonical()))
    }

    /// Whether `ip` is a broadcast address of one of this machine's networks, or in IPv6 the
    /// Subnet-Router anycast address (RFC 4291 §2.6.1).
    pub fn is_broadcast(&self, ip: IpAddr) -> bool {
        self.check_networks(|networks| networks.is_broadcast(ip))
    }

    /// Returns the result of `check`, or true if the networks cannot be read.
    fn check_networks(&self, check: impl FnOnce(&mut LocalNetworks) -> bool) -> bool {
        let mut cached = self.local_networks.lock();
        if cached.as_ref().is_none_or(|networks| networks.read_at.elapsed() > CACHE_TTL) {
            *cached = host::networks(None).ok().map(LocalNetworks::new);
        }
        cached.as_mut().is_none_or(check)
    }
}

impl LocalNetworks {
    fn new(addresses: Vec<IpNet>) -> Self {
        Self { read_at: Instant::now(), addresses, on_link: HashMap::new() }
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.addr() == ip)
    }

    fn is_broadcast(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|network| {
            // A point-to-point prefix has no such address (RFC 3021, RFC 6164).
            network.prefix_len() + 1 < network.max_prefix_len()
                && ip != network.addr()
                && (ip == network.network() || ip.is_ipv4() && ip == network.broadcast())
        })
    }

    /// An address from DHCPv6 comes without a prefix, so the routing table is consulted too.
    fn is_on_link(&mut self, ip: Ipv6Addr) -> bool {
        if let Some(&is_on_link) = self.on_link.get(&ip) {
            return is_on_link;
        }
        // NAT64 stands for the IPv4 internet, whichever route leads to its translator.
        let is_nat64 = ip.segments()[..2] == [0x64, 0xff9b];
        let is_in_prefix = self.addresses.iter().any(|network| {
            network.prefix_len() >= MIN_LINK_PREFIX && network.contains(&IpAddr::V6(ip))
        });
        let has_direct_route = || match route::on_link_prefix_length(ip) {
            Ok(length) => length.is_some_and(|length| length >= MIN_LINK_PREFIX),
            Err(_) => true,
        };
        let is_on_link = !is_nat64 && (is_in_prefix || has_direct_route());
        if self.on_link.len() < MAX_ROUTES {
            self.on_link.insert(ip, is_on_link);
        }
        is_on_link
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_network_with_several_hosts_has_a_broadcast_address() {
        let addresses = ["192.0.2.7/24", "198.51.100.0/31", "2001:db8::7/64"];
        let networks = LocalNetworks::new(addresses.map(|text| text.parse().unwrap()).into());
        for (ip, expected) in [
            ("192.0.2.255", true),
            ("192.0.2.0", true),
            ("192.0.2.7", false),
            ("198.51.100.1", false),
            ("2001:db8::", true),
            ("2001:db8::ffff:ffff:ffff:ffff", false),
        ] {
            assert_eq!(networks.is_broadcast(ip.parse().unwrap()), expected, "{ip}");
        }
    }
}
