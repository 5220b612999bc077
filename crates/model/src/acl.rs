//! Which clients a service admits, its limits, and what counts as one client.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::units::Rate;
use crate::{AddressRule, ParseError, is_public};

/// Among the rules that cover an address, the longest prefix wins, and `deny` wins a tie.
/// `public` counts as longer than `/0` and shorter than any other prefix.
#[derive(Debug, Clone, Default)]
pub struct ClientAcl {
    prefixes: JointPrefixMap<IpNet, bool>,
    public: Option<bool>,
    /// Whether an address that no rule covers is denied.
    default_deny: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientRule {
    Prefix(IpNet),
    Public,
    Everyone,
}

/// The limits of one service or user.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub flows: Option<usize>,
    pub flows_per_client: Option<usize>,
    pub new_flows_per_client: Option<Rate>,
    /// The limit in bytes a second, for each direction of all flows together.
    pub bandwidth: Option<u64>,
}

impl ClientAcl {
    /// If `allow` is empty, every client that is not denied is allowed.
    pub fn new(allow: &[ClientRule], deny: &[ClientRule]) -> Self {
        let mut acl = Self { default_deny: !allow.is_empty(), ..Self::default() };
        for (rules, is_allowed) in [(allow, true), (deny, false)] {
            for rule in rules {
                match *rule {
                    ClientRule::Prefix(prefix) => _ = acl.prefixes.insert(prefix, is_allowed),
                    ClientRule::Public => acl.public = Some(is_allowed),
                    ClientRule::Everyone => acl.default_deny = !is_allowed,
                }
            }
        }
        acl
    }

    pub fn allows(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        match (self.prefixes.get_lpm(&ip.into()), self.public.filter(|_| is_public(ip))) {
            (Some((prefix, _)), Some(is_allowed)) if prefix.prefix_len() == 0 => is_allowed,
            (Some((_, &is_allowed)), _) | (None, Some(is_allowed)) => is_allowed,
            (None, None) => !self.default_deny,
        }
    }
}

impl FromStr for ClientRule {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text {
            "*" => Ok(Self::Everyone),
            _ if text.eq_ignore_ascii_case("public") => Ok(Self::Public),
            _ => AddressRule::parse_prefix(text).map(Self::Prefix),
        }
    }
}

/// Returns the key that limits count a client by: its IPv4 address, or the /64 of its IPv6 address,
/// because a single host can choose from all of that.
pub fn client_key(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_wins_and_deny_wins_a_tie() {
        for (allow, deny, ip, admitted) in [
            ("", "", "10.0.0.1", true),
            ("", "10.0.0.0/8", "11.0.0.1", true),
            ("", "10.0.0.0/8", "::ffff:10.0.0.1", false),
            ("", "::ffff:10.0.0.1", "10.0.0.1", false),
            ("10.0.0.0/8", "", "11.0.0.1", false),
            ("10.0.0.0/8", "10.1.0.0/16", "10.1.0.1", false),
            ("10.0.0.0/8 10.1.0.1", "10.1.0.0/16", "10.1.0.1", true),
            ("10.0.0.1", "10.0.0.1/32", "10.0.0.1", false),
            ("0.0.0.0/0", "", "::1", false),
            ("fd00::/8", "*", "fd00::1", true),
            ("", "*", "fd00::1", false),
            ("0.0.0.0/0", "public", "11.0.0.1", false),
            ("11.0.0.0/8", "public", "11.0.0.1", true),
            ("public", "", "10.0.0.1", false),
        ] {
            let [allowed, denied]: [Vec<ClientRule>; 2] = [allow, deny]
                .map(|rules| rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect());
            let is_allowed = ClientAcl::new(&allowed, &denied).allows(ip.parse().unwrap());
            assert_eq!(is_allowed, admitted, "allow {allow}, deny {deny}: {ip}");
        }
    }
}
