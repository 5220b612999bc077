//! Ports and host names that one node claims on another, and the rules by which that one offers them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use crate::address::dns_name;
use crate::{NameRule, NodeName, ParseError};

/// One port or a range of them, none of which is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

/// What a claim is for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Plot {
    Ports(Ports),
    /// Under one of the node's sites.
    Host(Arc<str>),
}

/// What plots must lie within.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Offered {
    Ports(Ports),
    Hosts(NameRule),
}

/// `NODE:PORTS` or `NODE:HOST`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Berth {
    pub node: NodeName,
    pub plot: Plot,
}

/// One rule of `accept_publish`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    pub plots: Offered,
    /// Any member when absent.
    pub nodes: Option<Vec<NodeName>>,
}

impl Ports {
    pub fn range(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    fn overlap(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn include(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

impl Plot {
    pub fn ports(&self) -> Option<Ports> {
        if let Self::Ports(ports) = self { Some(*ports) } else { None }
    }

    pub fn host(&self) -> Option<&Arc<str>> {
        if let Self::Host(host) = self { Some(host) } else { None }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self == other
            || self.ports().zip(other.ports()).is_some_and(|(own, other)| own.overlap(other))
    }
}

impl Offer {
    /// The rule for host names, unless it offers ports.
    pub fn hosts(&self) -> Option<&NameRule> {
        if let Offered::Hosts(rule) = &self.plots { Some(rule) } else { None }
    }

    pub fn admits(&self, node: &NodeName, plot: &Plot) -> bool {
        let is_within = match (&self.plots, plot) {
            (Offered::Ports(all), Plot::Ports(ports)) => all.include(*ports),
            (Offered::Hosts(rule), Plot::Host(host)) => rule.covers(host),
            _ => false,
        };
        is_within && self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    /// Whether it keeps some of `plot` from `node`, although `wider` offers that. A rule for any
    /// member does not give away what a narrower rule sets aside for the nodes that it lists.
    pub fn overrides(&self, wider: &Self, node: &NodeName, plot: &Plot) -> bool {
        let is_inside = match (&self.plots, &wider.plots, plot) {
            (Offered::Ports(own), Offered::Ports(all), Plot::Ports(ports)) => {
                all.include(*own) && own.overlap(*ports)
            }
            (Offered::Hosts(own), Offered::Hosts(all), Plot::Host(host)) => {
                all.includes(own) && own.covers(host)
            }
            _ => false,
        };
        let lists_others = self.nodes.as_ref().is_some_and(|nodes| !nodes.contains(node));
        is_inside && self.plots != wider.plots && wider.nodes.is_none() && lists_others
    }

    /// Only nodes that are named together may hold the same plot at once.
    pub fn lets_share<'a>(
        &self,
        mut nodes: impl Iterator<Item = &'a NodeName>,
        plot: &Plot,
    ) -> bool {
        self.nodes.is_some() && nodes.all(|node| self.admits(node, plot))
    }
}

impl FromStr for Plot {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim_end_matches('.').contains('.') {
            true => dns_name(text).map(Self::Host),
            false => text.parse().map(Self::Ports),
        }
    }
}

impl fmt::Display for Plot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ports(ports) => ports.fmt(f),
            Self::Host(host) => host.fmt(f),
        }
    }
}

impl FromStr for Ports {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match crate::ports::parse_ports(text)?.into_inner() {
            (0, _) => Err(ParseError::new("port 0 cannot be published", "start at 1 or above")),
            (first, last) => Ok(Self { first, last }),
        }
    }
}

impl FromStr for Berth {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (node, plot) = text.split_once(':').ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not a node with a port or a host name"),
                "write it like ams:20022, ams:27000-27050 or ams:app.example.com",
            )
        })?;
        Ok(Self { node: node.parse()?, plot: plot.parse()? })
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { first.fmt(f) } else { write!(f, "{first}-{last}") }
    }
}

impl fmt::Display for Berth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.node, self.plot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_needs_a_dot_that_its_spelling_keeps() {
        assert_eq!("ams:a.test.".parse::<Berth>().unwrap().to_string(), "ams:a.test");
        assert!("ams:a.".parse::<Berth>().is_err());
    }
}
