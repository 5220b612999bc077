//! Address rules, and lists of them. A target is checked in two steps: first by its name and port,
//! which yields an [`AddressMatch`], and then by each address that it resolves to.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::{is_subdomain, parent_domains, parse_dns_name};
use crate::ports::parse_ports;
use crate::{Authority, Host, IpNetSet, NodeName, ParseError};

/// A list of rules. An empty one matches nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TargetRules {
    by_name: HashMap<Arc<str>, Vec<MergedRule>>,
    by_address: Vec<MergedRule>,
}

/// The rules that share one condition, merged so that a flow checks it only once.
#[derive(Debug, Clone, PartialEq, Eq)]
struct MergedRule {
    condition: RuleCondition,
    addresses: AddressMatch,
}

/// The targets and entry nodes that a rule applies to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct RuleCondition {
    /// For an address rule, the hosts here are [`HostPattern::Any`], and the prefix is in the
    /// match.
    target: AddressRule,
    nodes: Option<Vec<NodeName>>,
}

/// Which names of a list may resolve to any address. The others must resolve to a public one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NameTrust {
    #[default]
    NoName,
    ExactNames,
    EveryName,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetRule {
    pub target: AddressRule,
    /// The entry nodes that may use the rule, or `None` for every node.
    pub nodes: Option<Vec<NodeName>>,
    /// The networks that the rule's name must resolve into.
    pub within: Option<Vec<IpNet>>,
}

/// `HOST[:PORTS]`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct AddressRule {
    hosts: HostPattern,
    ports: RangeInclusive<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum HostPattern {
    Any,
    Prefix(IpNet),
    Public,
    Name(Arc<str>),
    /// Every name below this one.
    Wildcard(Arc<str>),
}

/// The addresses of one target that a list matches.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AddressMatch {
    pub any: bool,
    pub public: bool,
    pub prefixes: IpNetSet,
    /// Whether a rule matches the target by its name.
    pub named: bool,
}

impl TargetRules {
    pub fn new(rules: impl IntoIterator<Item = TargetRule>, trust: NameTrust) -> Self {
        let mut merged = Vec::new();
        let mut indices = HashMap::new();
        for TargetRule { mut target, nodes, within } in rules {
            let hosts = target.hosts.clone();
            if !target.is_name_rule() {
                target.hosts = HostPattern::Any;
            }
            let index =
                *indices.entry(RuleCondition { target, nodes }).or_insert_with_key(|condition| {
                    let matched = AddressMatch {
                        named: condition.target.is_name_rule(),
                        ..AddressMatch::default()
                    };
                    merged.push((condition.clone(), matched, Vec::new()));
                    merged.len() - 1
                });
            let (_, matched, prefixes) = &mut merged[index];
            match (hosts, within, trust) {
                (HostPattern::Prefix(prefix), ..) => prefixes.push(prefix),
                (HostPattern::Public, ..) => matched.public = true,
                (_, Some(within), _) => prefixes.extend(within),
                (HostPattern::Any, ..)
                | (HostPattern::Name(_), _, NameTrust::ExactNames)
                | (.., NameTrust::EveryName) => matched.any = true,
                (HostPattern::Name(_) | HostPattern::Wildcard(_), ..) => matched.public = true,
            }
        }
        let mut list = Self::default();
        for (condition, matched, prefixes) in merged {
            let rules = match &condition.target.hosts {
                HostPattern::Name(name) | HostPattern::Wildcard(name) => {
                    list.by_name.entry(name.clone()).or_default()
                }
                _ => &mut list.by_address,
            };
            let addresses = AddressMatch { prefixes: prefixes.into_iter().collect(), ..matched };
            rules.push(MergedRule { condition, addresses });
        }
        list
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty() && self.by_address.is_empty()
    }

    /// Returns the most prefixes that one lookup could return.
    pub fn prefix_count(&self) -> usize {
        let all = self.by_name.values().flatten().chain(&self.by_address);
        all.map(|rule| rule.addresses.prefixes.iter().count()).sum()
    }

    /// Returns the addresses of `target` that the rules match, for a flow from the node `entry`.
    pub fn lookup(&self, entry: Option<&NodeName>, target: &Authority) -> AddressMatch {
        self.lookup_host(entry, &target.host, Some(target.port))
    }

    /// Like [`Self::lookup`], for one port or for any. Only a rule for every port matches port 0.
    pub(crate) fn lookup_host(
        &self,
        entry: Option<&NodeName>,
        host: &Host,
        port: Option<u16>,
    ) -> AddressMatch {
        self.lookup_where(entry, host, |rule| port.is_none_or(|port| rule.has_port(port)))
    }

    /// Like [`Self::lookup`], from only those rules whose port range passes `ports_apply`.
    pub fn lookup_by_ports(
        &self,
        entry: Option<&NodeName>,
        target: &Authority,
        ports_apply: impl Fn(&RangeInclusive<u16>) -> bool,
    ) -> AddressMatch {
        let applies = |rule: &AddressRule| rule.has_port(target.port) && ports_apply(&rule.ports);
        self.lookup_where(entry, &target.host, applies)
    }

    fn lookup_where(
        &self,
        entry: Option<&NodeName>,
        host: &Host,
        applies: impl Fn(&AddressRule) -> bool,
    ) -> AddressMatch {
        let name = match host {
            Host::Name(name) => &**name,
            Host::Ip(_) => "",
        };
        let suffixes = [name].into_iter().chain(parent_domains(name));
        let named = suffixes.filter_map(|suffix| self.by_name.get(suffix)).flatten();
        let mut matched = AddressMatch::default();
        let named = named.filter(|rule| rule.condition.target.hosts.matches_name(name));
        for rule in named.chain(&self.by_address) {
            let RuleCondition { target, nodes } = &rule.condition;
            if applies(target)
                && nodes
                    .as_ref()
                    .is_none_or(|nodes| entry.is_some_and(|entry| nodes.contains(entry)))
            {
                matched.merge(&rule.addresses);
            }
        }
        matched
    }
}

impl From<AddressRule> for TargetRule {
    fn from(target: AddressRule) -> Self {
        Self { target, nodes: None, within: None }
    }
}

impl AddressMatch {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.any |= other.any;
        self.public |= other.public;
        self.named |= other.named;
        self.prefixes.merge(&other.prefixes);
    }

    /// Whether `ip` matches. The caller supplies `is_public`, because only it knows the node's own
    /// addresses, which do not count as public.
    pub fn contains(&self, ip: IpAddr, is_public: impl FnOnce(IpAddr) -> bool) -> bool {
        let ip = ip.to_canonical();
        self.any || self.prefixes.contains(ip.into()) || self.public && is_public(ip)
    }

    /// Whether a rule covers the target's name. If none does, the client must not learn whether
    /// that name exists here.
    pub fn matches_name(&self) -> bool {
        self.named || self.public
    }
}

impl AddressRule {
    pub const PUBLIC: Self = Self { hosts: HostPattern::Public, ports: 0..=u16::MAX };

    /// Parses a rule of a deny list, where the host may be `*`.
    pub fn parse_deny(text: &str) -> Result<Self, ParseError> {
        match text.strip_prefix('*').filter(|ports| ports.is_empty() || ports.starts_with(':')) {
            Some(ports) => {
                Ok(Self { hosts: HostPattern::Any, ..format!("public{ports}").parse()? })
            }
            None => text.parse(),
        }
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port) && (port > 0 || *self.ports.end() == u16::MAX)
    }

    pub fn is_name_rule(&self) -> bool {
        matches!(self.hosts, HostPattern::Name(_) | HostPattern::Wildcard(_))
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
        // Addresses are compared in their IPv4 form, which a mapped prefix would never match.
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

impl HostPattern {
    fn matches_name(&self, name: &str) -> bool {
        match self {
            Self::Name(rule) => **rule == *name,
            Self::Wildcard(parent) => is_subdomain(name, parent),
            _ => false,
        }
    }
}

impl FromStr for HostPattern {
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
            parse_dns_name(parent).map(Self::Wildcard)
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

    fn rule(text: &str) -> TargetRule {
        text.parse::<AddressRule>().unwrap().into()
    }

    fn allows(rule: &TargetRule, target: &str, resolved: &str) -> bool {
        TargetRules::new([rule.clone()], NameTrust::ExactNames)
            .lookup(Some(&"ams".parse().unwrap()), &target.parse().unwrap())
            .contains(resolved.parse().unwrap(), is_public)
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
        let rule = TargetRule { within, ..rule("git.corp:443") };
        assert!(allows(&rule, "git.corp:443", "10.1.0.9"));
        assert!(!allows(&rule, "git.corp:443", "10.2.0.9"));
        assert!(!allows(&rule, "other.corp:443", "10.1.0.9"));
    }

    #[test]
    fn nodes_limits_a_rule_to_those_entries() {
        let only =
            |node: &str| TargetRule { nodes: Some(vec![node.parse().unwrap()]), ..rule("::1") };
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
