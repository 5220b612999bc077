//! The scope of an IP tunnel, and its routes (RFC 9484 §4.6 and §4.7.3).

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::{AddressRule, Host, ParseError};

/// The longest name of a network interface.
pub const MAX_DEVICE_NAME: usize = 15;

/// What a client has limited its tunnel to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct TunnelScope {
    pub target: ScopeTarget,
    /// The IP protocol number, or zero for every protocol.
    pub protocol: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum ScopeTarget {
    #[default]
    Any,
    Prefix(IpNet),
    Name(Arc<str>),
}

/// Address ranges, sorted by family, protocol and address. Those of one protocol do not overlap.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IpRoutes(Vec<IpRange>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpRange {
    pub first: IpAddr,
    pub last: IpAddr,
    /// The IP protocol number, or zero for every protocol.
    pub protocol: u8,
}

impl IpRoutes {
    /// Returns `None` if `ranges` are not valid, or not in that order.
    pub fn new(ranges: Vec<IpRange>) -> Option<Self> {
        let is_valid = |range: &IpRange| {
            range.first <= range.last && range.first.is_ipv4() == range.last.is_ipv4()
        };
        let is_sorted = ranges
            .is_sorted_by(|a, b| sort_key(a.last, a.protocol) < sort_key(b.first, b.protocol));
        (ranges.iter().all(is_valid) && is_sorted).then_some(Self(ranges))
    }

    pub fn from_prefixes(prefixes: impl IntoIterator<Item = IpNet>, protocol: u8) -> Self {
        let mut ranges: Vec<_> = prefixes
            .into_iter()
            .map(|prefix| IpRange { first: prefix.network(), last: prefix.broadcast(), protocol })
            .collect();
        ranges.sort_by_key(|range| range.first);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.first <= kept.last;
            if overlaps {
                kept.last = kept.last.max(next.last);
            }
            overlaps
        });
        Self(ranges)
    }

    pub fn ranges(&self) -> &[IpRange] {
        &self.0
    }

    pub fn intersect(self, prefix: IpNet) -> Self {
        let clamp = |range: IpRange| IpRange {
            first: range.first.max(prefix.network()),
            last: range.last.min(prefix.broadcast()),
            ..range
        };
        Self(self.0.into_iter().map(clamp).filter(|range| range.first <= range.last).collect())
    }

    /// Whether a route covers `ip`. With no `protocol`, as for ICMP, a route for any protocol
    /// counts.
    pub fn contains(&self, ip: IpAddr, protocol: Option<u8>) -> bool {
        let has = |protocol| {
            let index = self.0.partition_point(|range| {
                sort_key(range.last, range.protocol) < sort_key(ip, protocol)
            });
            self.0.get(index).is_some_and(|range| {
                sort_key(range.first, range.protocol) <= sort_key(ip, protocol)
            })
        };
        has(0) || protocol.map_or_else(|| (1..=u8::MAX).any(has), has)
    }

    /// Whether the routes cover most of the internet in IPv4 or in IPv6, as a default route does,
    /// even one that leaves out the private networks.
    pub fn is_full_tunnel(&self) -> bool {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let covers_most = |is_ipv6: bool, unicast: RangeInclusive<u128>| {
            let (low, high) = unicast.into_inner();
            let covered: u128 = self
                .0
                .iter()
                .filter(|range| range.protocol == 0 && range.first.is_ipv6() == is_ipv6)
                .map(|range| {
                    (bits(range.last).min(high) + 1).saturating_sub(bits(range.first).max(low))
                })
                .sum();
            covered > (high - low) / 4 * 3
        };
        // Unicast is everything below 224.0.0.0 in IPv4, and 2000::/3 in IPv6.
        covers_most(false, 0..=0xdfff_ffff)
            || covers_most(true, 0x2000 << 112..=(0x4000 << 112) - 1)
    }

    /// Returns the routes as prefixes, with a hole at `except`. None is a /0, so that each is
    /// preferred to a default route.
    pub fn prefixes(&self, except: Option<IpAddr>) -> impl Iterator<Item = IpNet> {
        let subnets = |range: &IpRange| match (range.first, range.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => {
                Some(IpSubnets::V4(Ipv4Subnets::new(first, last, 1)))
            }
            (IpAddr::V6(first), IpAddr::V6(last)) => {
                Some(IpSubnets::V6(Ipv6Subnets::new(first, last, 1)))
            }
            _ => None,
        };
        self.0
            .iter()
            .filter_map(subnets)
            .flatten()
            .flat_map(move |prefix| exclude_address(prefix, except))
    }
}

/// Returns the intersection of two prefixes, if they have one.
pub fn overlap(a: IpNet, b: IpNet) -> Option<IpNet> {
    a.contains(&b).then_some(b).or(b.contains(&a).then_some(a))
}

pub fn parse_device(name: &str) -> Result<String, ParseError> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    match is_plain
        && name.len() <= MAX_DEVICE_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
    {
        true => Ok(name.into()),
        false => Err(ParseError::new(
            format!("{name:?} is not a device's name"),
            "use up to 15 letters, digits, dots, dashes and underscores",
        )),
    }
}

fn sort_key(ip: IpAddr, protocol: u8) -> (bool, u8, IpAddr) {
    (ip.is_ipv6(), protocol, ip)
}

fn exclude_address(prefix: IpNet, except: Option<IpAddr>) -> Vec<IpNet> {
    if !except.is_some_and(|ip| prefix.contains(&ip)) {
        return vec![prefix];
    }
    let halves = prefix.subnets(prefix.prefix_len() + 1).into_iter().flatten();
    halves.flat_map(|half| exclude_address(half, except)).collect()
}

impl std::str::FromStr for ScopeTarget {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "*" => Ok(Self::Any),
            _ if text.contains('/') => AddressRule::parse_prefix(text).map(Self::Prefix),
            _ => text.parse().map(|host| match host {
                Host::Ip(ip) => Self::Prefix(ip.into()),
                Host::Name(name) => Self::Name(name),
            }),
        }
    }
}

impl fmt::Display for ScopeTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Prefix(prefix) => prefix.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for TunnelScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            0 => self.target.fmt(f),
            protocol => write!(f, "{} protocol {protocol}", self.target),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ip(last: u8) -> IpAddr {
        [255, 255, 255, last].into()
    }

    #[test]
    fn everything_becomes_halves_with_a_hole() {
        let all =
            IpRoutes::from_prefixes(["::/0", "0.0.0.0/0"].map(|text| text.parse().unwrap()), 0);
        let prefixes: Vec<_> = all.prefixes(Some(ip(1))).map(|prefix| prefix.to_string()).collect();
        assert_eq!(prefixes.len(), 32 + 2);
        let some = "fd00::/8".parse().unwrap();
        assert_eq!(all.intersect(some), IpRoutes::from_prefixes([some], 0));
        assert_eq!(
            [&prefixes[0], &prefixes[31], &prefixes[32]],
            ["0.0.0.0/1", "255.255.255.128/25", "::/1"]
        );
    }

    #[test]
    fn a_full_tunnel_has_most_of_one_family() {
        let is_full = |prefixes: &str| {
            IpRoutes::from_prefixes(prefixes.split(' ').map(|text| text.parse().unwrap()), 0)
                .is_full_tunnel()
        };
        for full in [
            "0.0.0.0/0",
            "::/0",
            "2000::/3",
            "0.0.0.0/5 11.0.0.0/8 16.0.0.0/4 32.0.0.0/3 64.0.0.0/2 128.0.0.0/1",
        ] {
            assert!(is_full(full), "{full}");
        }
        for split in ["10.0.0.0/8 fc00::/7", "0.0.0.0/1", "8000::/1", "2a00::/12"] {
            assert!(!is_full(split), "{split}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn routes_agree_with_a_scan(given in prop::collection::vec((any::<u8>(), 24..=32u8), 0..12), hole: u8) {
            let given: Vec<_> = given.iter().map(|&(last, length)| IpNet::new_assert(ip(last), length).trunc()).collect();
            let routes = IpRoutes::from_prefixes(given.clone(), 6);
            prop_assert!(IpRoutes::new(routes.ranges().into()).is_some());
            let table: Vec<_> = routes.prefixes(Some(ip(hole))).collect();
            for last in 0..=255 {
                let has = |prefixes: &[IpNet]| prefixes.iter().any(|prefix| prefix.contains(&ip(last)));
                let verdicts = [None, Some(6), Some(17)].map(|protocol| routes.contains(ip(last), protocol));
                prop_assert_eq!(verdicts, [has(&given), has(&given), false]);
                prop_assert_eq!(has(&table), has(&given) && last != hole);
            }
        }
    }
}
