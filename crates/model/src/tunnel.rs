//! What an IP tunnel is for, and where it leads (RFC 9484 §4.6 and §4.7.3).

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::{AddressRule, Host, ParseError};

/// The longest name of a network interface.
pub const MAX_DEVICE_NAME: usize = 15;

/// What a client has limited its tunnel to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct TunnelScope {
    pub target: ScopeTarget,
    /// Zero is every protocol.
    pub protocol: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum ScopeTarget {
    #[default]
    Any,
    Prefix(IpNet),
    Name(Arc<str>),
}

/// Ranges in the order of their family, protocol and addresses, with no overlap within a protocol.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IpRoutes(Vec<IpRange>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpRange {
    pub first: IpAddr,
    pub last: IpAddr,
    /// Zero is every protocol.
    pub protocol: u8,
}

impl IpRoutes {
    /// Nothing if `spans` are not in order.
    pub fn new(spans: Vec<IpRange>) -> Option<Self> {
        let is_sound =
            |it: &IpRange| it.first <= it.last && it.first.is_ipv4() == it.last.is_ipv4();
        let is_sorted =
            spans.is_sorted_by(|a, b| sort_key(a.last, a.protocol) < sort_key(b.first, b.protocol));
        (spans.iter().all(is_sound) && is_sorted).then_some(Self(spans))
    }

    pub fn from_prefixes(prefixes: impl IntoIterator<Item = IpNet>, protocol: u8) -> Self {
        let mut spans: Vec<_> = prefixes
            .into_iter()
            .map(|it| IpRange { first: it.network(), last: it.broadcast(), protocol })
            .collect();
        spans.sort_by_key(|it| it.first);
        spans.dedup_by(|next, kept| {
            let overlaps = next.first <= kept.last;
            if overlaps {
                kept.last = kept.last.max(next.last);
            }
            overlaps
        });
        Self(spans)
    }

    pub fn ranges(&self) -> &[IpRange] {
        &self.0
    }

    pub fn intersect(self, prefix: IpNet) -> Self {
        let clamp = |it: IpRange| IpRange {
            first: it.first.max(prefix.network()),
            last: it.last.min(prefix.broadcast()),
            ..it
        };
        Self(self.0.into_iter().map(clamp).filter(|it| it.first <= it.last).collect())
    }

    /// With no `protocol`, as for ICMP, any will do.
    pub fn contains(&self, ip: IpAddr, protocol: Option<u8>) -> bool {
        let has = |protocol| {
            let at = self
                .0
                .partition_point(|it| sort_key(it.last, it.protocol) < sort_key(ip, protocol));
            self.0
                .get(at)
                .is_some_and(|it| sort_key(it.first, it.protocol) <= sort_key(ip, protocol))
        };
        has(0) || protocol.map_or_else(|| (1..=u8::MAX).any(has), has)
    }

    /// Whether they take most of the internet in IPv4 or in IPv6, as a default route does, even one
    /// that leaves the private networks out.
    pub fn is_full_tunnel(&self) -> bool {
        // The unicast addresses of each family, in numbers.
        let internet = [0..=0xdfff_ffff, 0x2000 << 112..=(0x4000 << 112) - 1];
        let bits = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let mut covered = [0_u128; 2];
        for span in self.0.iter().filter(|span| span.protocol == 0) {
            let family = usize::from(span.first.is_ipv6());
            let first = bits(span.first).max(*internet[family].start());
            let last = bits(span.last).min(*internet[family].end());
            covered[family] += (last + 1).saturating_sub(first);
        }
        covered.iter().zip(internet).any(|(&count, all)| count > (all.end() - all.start()) / 4 * 3)
    }

    /// As a routing table takes them. None is a /0, so that each is preferred to a default route.
    pub fn prefixes(&self, except: Option<IpAddr>) -> impl Iterator<Item = IpNet> {
        let subnets = |span: &IpRange| match (span.first, span.last) {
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

/// What `a` and `b` have in common.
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
        let all = IpRoutes::from_prefixes(["::/0", "0.0.0.0/0"].map(|it| it.parse().unwrap()), 0);
        let prefixes: Vec<_> = all.prefixes(Some(ip(1))).map(|it| it.to_string()).collect();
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
            IpRoutes::from_prefixes(prefixes.split(' ').map(|it| it.parse().unwrap()), 0)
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
                let has = |prefixes: &[IpNet]| prefixes.iter().any(|it| it.contains(&ip(last)));
                let verdicts = [None, Some(6), Some(17)].map(|protocol| routes.contains(ip(last), protocol));
                prop_assert_eq!(verdicts, [has(&given), has(&given), false]);
                prop_assert_eq!(has(&table), has(&given) && last != hole);
            }
        }
    }
}
