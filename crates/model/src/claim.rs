//! Ports that one node claims on another, and the rules by which that one offers them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{NodeName, ParseError};

/// One port or a range of them, none of which is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

/// `NODE:PORTS`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Berth {
    pub node: NodeName,
    pub ports: Ports,
}

/// One rule of `accept_publish`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    pub ports: Ports,
    /// Any member when absent.
    pub nodes: Option<Vec<NodeName>>,
}

impl Ports {
    pub fn range(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    pub fn overlap(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

impl Offer {
    pub fn admits(&self, node: &NodeName, ports: Ports) -> bool {
        self.ports.first <= ports.first
            && ports.last <= self.ports.last
            && self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    /// Only nodes that are named together may hold the same ports at once.
    pub fn lets_share<'a>(
        &self,
        mut nodes: impl Iterator<Item = &'a NodeName>,
        ports: Ports,
    ) -> bool {
        self.nodes.is_some() && nodes.all(|node| self.admits(node, ports))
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
        let (node, ports) = text.split_once(':').ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not a node and a port"),
                "write it like ams:20022 or ams:27000-27050",
            )
        })?;
        Ok(Self { node: node.parse()?, ports: ports.parse()? })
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
        write!(f, "{}:{}", self.node, self.ports)
    }
}
