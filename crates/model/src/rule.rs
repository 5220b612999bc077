//! Address rules, and the `expose` list that is made of them. A target is judged in two steps:
//! by how it is named, which yields a [`Grant`], and then by each address that it resolves to.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::dns_name;
use crate::ports::parse_ports;
use crate::{Authority, Host, NodeName, ParseError};

/// The targets that this node dials for others. Empty allows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Expose(pub Vec<ExposeRule>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExposeRule {
    pub target: AddressRule,
    /// The entry nodes that may use the rule; every node when absent.
    pub nodes: Option<Vec<NodeName>>,
    /// Where the rule's name must resolve to.
    pub within: Option<Vec<IpNet>>,
}

/// `HOST[:PORTS]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AddressRule {
    hosts: Hosts,
    ports: RangeInclusive<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    Prefix(IpNet),
    Public,
    Name(Arc<str>),
    /// Every name below this one.
    Below(Arc<str>),
}

/// The addresses at which one target may be dialled.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Grant {
    any: bool,
    public: bool,
    prefixes: Vec<IpNet>,
    named: bool,
}

impl Expose {
    /// What the rules grant `entry` for `target`, or nothing if no address could pass.
    pub fn grant(&self, entry: &NodeName, target: &Authority) -> Option<Grant> {
        let mut grant = Grant::default();
        for rule in &self.0 {
            let for_entry = rule.nodes.as_ref().is_none_or(|nodes| nodes.contains(entry));
            if !for_entry || !rule.target.ports.contains(&target.port) {
                continue;
            }
            let named = rule.target.hosts.names(&target.host);
            grant.named |= named;
            match (&rule.target.hosts, &rule.within) {
                (Hosts::Prefix(prefix), _) => grant.prefixes.push(*prefix),
                (Hosts::Public, _) => grant.public = true,
                (Hosts::Name(_) | Hosts::Below(_), _) if !named => {}
                (Hosts::Name(_) | Hosts::Below(_), Some(within)) => grant.prefixes.extend(within),
                (Hosts::Name(_), None) => grant.any = true,
                (Hosts::Below(_), None) => grant.public = true,
            }
        }
        (grant != Grant::default()).then_some(grant)
    }
}

impl Grant {
    /// Whether `ip` may be dialled. Only the caller knows the node's own addresses, which do not
    /// count as public, so it supplies that judgement.
    pub fn permits(&self, ip: IpAddr, is_public: impl FnOnce(IpAddr) -> bool) -> bool {
        let ip = ip.to_canonical();
        self.any
            || self.prefixes.iter().any(|prefix| prefix.contains(&ip))
            || self.public && is_public(ip)
    }

    /// Whether a rule covers the target's name. If none does, the entry node must not learn
    /// whether that name exists here.
    pub fn covers_name(&self) -> bool {
        self.named || self.public
    }
}

impl AddressRule {
    pub fn is_for_names(&self) -> bool {
        matches!(self.hosts, Hosts::Name(_) | Hosts::Below(_))
    }

    /// Parses an address or a CIDR prefix.
    pub fn parse_prefix(text: &str) -> Result<IpNet, ParseError> {
        let bare = text.replace(['[', ']'], "");
        let prefix = bare.parse().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from));
        let prefix: IpNet = prefix.map_err(|_| {
            ParseError::new(
                format!("{text:?} is not an address prefix"),
                "write it like 10.0.0.0/8 or 2001:db8::/32",
            )
        })?;
        if prefix != prefix.trunc() {
            return Err(ParseError::new(
                format!("{text:?} has bits set past its prefix length"),
                format!(
                    "write {} for the network or {} for the host",
                    prefix.trunc(),
                    prefix.addr()
                ),
            ));
        }
        // Addresses are judged in their IPv4 form, which a mapped prefix would never match.
        Ok(match prefix.addr().to_canonical() {
            IpAddr::V4(ip) if prefix.addr().is_ipv6() => {
                IpNet::new_assert(ip.into(), prefix.prefix_len().saturating_sub(96))
            }
            _ => prefix,
        })
    }
}

impl FromStr for AddressRule {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (hosts, ports) = match text.rsplit_once(':') {
            Some((hosts, ports))
                if !hosts.contains(':') || hosts.starts_with('[') && !ports.contains(']') =>
            {
                (hosts, ports)
            }
            _ => (text, "*"),
        };
        Ok(Self {
            hosts: hosts.parse()?,
            ports: if ports == "*" { 0..=u16::MAX } else { parse_ports(ports)? },
        })
    }
}

impl Hosts {
    fn names(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(rule), Host::Name(name)) => rule == name,
            (Self::Below(parent), Host::Name(name)) => {
                name.strip_suffix(&**parent).is_some_and(|labels| labels.ends_with('.'))
            }
            _ => false,
        }
    }
}

impl FromStr for Hosts {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text == "*" {
            Err(ParseError::new(
                "\"*\" would allow every host",
                "name an address, a prefix such as 10.0.0.0/8, a host name, or \"public\"",
            ))
        } else if text.eq_ignore_ascii_case("public") {
            Ok(Self::Public)
        } else if let Some(parent) = text.strip_prefix("*.") {
            dns_name(parent).map(Self::Below)
        } else if text.contains('/') {
            AddressRule::parse_prefix(text).map(Self::Prefix)
        } else {
            Ok(match text.parse()? {
                Host::Ip(ip) => Self::Prefix(ip.into()),
                Host::Name(name) => Self::Name(name),
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::is_public;

    fn rule(text: &str) -> ExposeRule {
        ExposeRule { target: text.parse().unwrap(), nodes: None, within: None }
    }

    fn allows(rule: &ExposeRule, target: &str, resolved: &str) -> bool {
        Expose(vec![rule.clone()])
            .grant(&"ams".parse().unwrap(), &target.parse().unwrap())
            .is_some_and(|grant| grant.permits(resolved.parse().unwrap(), is_public))
    }

    #[test]
    fn a_target_passes_only_at_the_hosts_and_ports_of_a_rule() {
        for (text, target, resolved, allowed) in [
            ("127.0.0.1:22", "127.0.0.1:22", "127.0.0.1", true),
            ("127.0.0.1:22", "127.0.0.1:23", "127.0.0.1", false),
            ("127.0.0.1:22", "localhost:22", "127.0.0.1", true),
            ("127.0.0.1:22", "localhost:22", "::1", false),
            ("10.0.0.0/8:8000-8099", "10.1.1.1:8099", "10.1.1.1", true),
            ("10.0.0.0/8", "db:1", "::ffff:10.1.1.1", true),
            ("fd00::/8", "[fd00::1]:9", "fd00::1", true),
            ("[fd00::/8]:443", "[fd00::1]:9", "fd00::1", false),
            ("[fd00::]/8:443", "[fd00::1]:443", "fd00::1", true),
            ("[::1]", "[::1]:9", "::1", true),
            ("db.corp:5432", "DB.corp:5432", "10.0.0.1", true),
            ("db.corp:5432", "10.0.0.1:5432", "10.0.0.1", false),
            ("*.example.com", "a.b.example.com:1", "11.0.0.1", true),
            ("*.example.com", "a.example.com:1", "10.0.0.1", false),
            ("*.example.com", "example.com:1", "11.0.0.1", false),
            ("*.example.com", "badexample.com:1", "11.0.0.1", false),
            ("public:443", "anything:443", "11.0.0.1", true),
            ("public:443", "anything:443", "127.0.0.1", false),
        ] {
            assert_eq!(
                allows(&rule(text), target, resolved),
                allowed,
                "{text} {target} {resolved}"
            );
        }
    }

    #[test]
    fn within_pins_a_name_to_a_network() {
        let within = Some(vec!["10.1.0.0/16".parse().unwrap()]);
        let rule = ExposeRule { within, ..rule("git.corp:443") };
        assert!(allows(&rule, "git.corp:443", "10.1.0.9"));
        assert!(!allows(&rule, "git.corp:443", "10.2.0.9"));
        assert!(!allows(&rule, "other.corp:443", "10.1.0.9"));
    }

    #[test]
    fn nodes_limits_a_rule_to_those_entries() {
        let only =
            |node: &str| ExposeRule { nodes: Some(vec![node.parse().unwrap()]), ..rule("::1") };
        assert!(allows(&only("ams"), "[::1]:1", "::1"));
        assert!(!allows(&only("fra"), "[::1]:1", "::1"));
    }

    #[test]
    fn rules_that_say_more_than_was_meant_are_refused() {
        for text in ["*", "*:22", "10.0.0.1/8", "10.0.0.0/33", "a:90-80", "a:", "*.:1", "22", ""] {
            assert!(text.parse::<AddressRule>().is_err(), "{text}");
        }
    }
}
