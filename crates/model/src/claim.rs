//! The ports and host names that one node claims on another, and the rules by which that node
//! offers them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use crate::address::parse_dns_name;
use crate::{NameRule, NodeName, ParseError};

/// One port or a range of them, none of which is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

/// What a claim is for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ClaimResource {
    Ports(PortRange),
    /// A host name under one of the node's sites.
    Host(Arc<str>),
}

/// The ports or host names that a rule offers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClaimScope {
    Ports(PortRange),
    Hosts(NameRule),
}

/// `NODE:PORTS` or `NODE:HOST`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PublishTarget {
    pub node: NodeName,
    pub resource: ClaimResource,
}

/// One rule of `accept_publish`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClaimRule {
    pub scope: ClaimScope,
    /// The nodes that may claim, or `None` for any member.
    pub nodes: Option<Vec<NodeName>>,
}

impl PortRange {
    pub fn range(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn contains(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

impl ClaimResource {
    pub fn ports(&self) -> Option<PortRange> {
        if let Self::Ports(ports) = self { Some(*ports) } else { None }
    }

    pub fn host(&self) -> Option<&Arc<str>> {
        if let Self::Host(host) = self { Some(host) } else { None }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self == other
            || self.ports().zip(other.ports()).is_some_and(|(own, other)| own.overlaps(other))
    }
}

impl ClaimRule {
    /// Returns the host names that the rule offers, unless it offers ports.
    pub fn hosts(&self) -> Option<&NameRule> {
        if let ClaimScope::Hosts(rule) = &self.scope { Some(rule) } else { None }
    }

    pub fn allows(&self, node: &NodeName, resource: &ClaimResource) -> bool {
        let is_within = match (&self.scope, resource) {
            (ClaimScope::Ports(all), ClaimResource::Ports(ports)) => all.contains(*ports),
            (ClaimScope::Hosts(rule), ClaimResource::Host(host)) => rule.matches(host),
            _ => false,
        };
        is_within && self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    /// Whether this rule withholds part of `resource` from `node`, although `wider` offers it. A
    /// rule for any member does not give away what a narrower rule reserves for the nodes that it
    /// lists.
    pub fn overrides(&self, wider: &Self, node: &NodeName, resource: &ClaimResource) -> bool {
        let is_inside = match (&self.scope, &wider.scope, resource) {
            (ClaimScope::Ports(own), ClaimScope::Ports(all), ClaimResource::Ports(ports)) => {
                all.contains(*own) && own.overlaps(*ports)
            }
            (ClaimScope::Hosts(own), ClaimScope::Hosts(all), ClaimResource::Host(host)) => {
                all.includes(own) && own.matches(host)
            }
            _ => false,
        };
        let lists_others = self.nodes.as_ref().is_some_and(|nodes| !nodes.contains(node));
        is_inside && self.scope != wider.scope && wider.nodes.is_none() && lists_others
    }

    /// Whether `nodes` may all hold `resource` at once, which needs one rule that lists them all.
    pub fn allows_sharing<'a>(
        &self,
        mut nodes: impl Iterator<Item = &'a NodeName>,
        resource: &ClaimResource,
    ) -> bool {
        self.nodes.is_some() && nodes.all(|node| self.allows(node, resource))
    }
}

impl FromStr for ClaimResource {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim_end_matches('.').contains('.') {
            true => parse_dns_name(text).map(Self::Host),
            false => text.parse().map(Self::Ports),
        }
    }
}

impl fmt::Display for ClaimResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ports(ports) => ports.fmt(f),
            Self::Host(host) => host.fmt(f),
        }
    }
}

impl FromStr for PortRange {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match crate::ports::parse_ports(text)?.into_inner() {
            (0, _) => Err(ParseError::new("port 0 cannot be published", "start at 1 or above")),
            (first, last) => Ok(Self { first, last }),
        }
    }
}

impl FromStr for PublishTarget {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (node, resource) = text.split_once(':').ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not a node with a port or a host name"),
                "write it like ams:20022, ams:27000-27050 or ams:app.example.com",
            )
        })?;
        Ok(Self { node: node.parse()?, resource: resource.parse()? })
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { first.fmt(f) } else { write!(f, "{first}-{last}") }
    }
}

impl fmt::Display for PublishTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.node, self.resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_needs_a_dot_that_its_spelling_keeps() {
        assert_eq!("ams:a.test.".parse::<PublishTarget>().unwrap().to_string(), "ams:a.test");
        assert!("ams:a.".parse::<PublishTarget>().is_err());
    }

    fn rule(ports: &str, nodes: &[&str]) -> ClaimRule {
        let nodes: Vec<_> = nodes.iter().map(|node| node.parse().unwrap()).collect();
        ClaimRule {
            scope: ClaimScope::Ports(ports.parse().unwrap()),
            nodes: Some(nodes).filter(|nodes| !nodes.is_empty()),
        }
    }

    #[test]
    fn a_narrow_rule_reserves_its_ports_against_a_rule_for_any_member() {
        let wide = rule("1000-2000", &[]);
        let narrow = rule("1500", &["home"]);
        let is_withheld = |node: &str, ports: &str| {
            narrow.overrides(&wide, &node.parse().unwrap(), &ports.parse().unwrap())
        };
        assert!(is_withheld("other", "1400-1600"));
        assert!(!is_withheld("other", "1400-1499") && !is_withheld("home", "1400-1600"));
    }

    #[test]
    fn only_nodes_that_one_rule_lists_may_share_a_port() {
        let nodes = ["a", "b"].map(|node| node.parse().unwrap());
        let may_share =
            |listed| rule("22", listed).allows_sharing(nodes.iter(), &"22".parse().unwrap());
        assert!(may_share(&["a", "b"]) && !may_share(&["a"]) && !may_share(&[]));
    }
}
