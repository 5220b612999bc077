//! Node names. A name is one lower-case DNS label, so it fits a certificate and a file name.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::ParseError;

const MAX_LENGTH: usize = 63;
/// Words that mean something else where a node can be named.
const RESERVED: [&str; 2] = ["auto", "all"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeName(Arc<str>);

impl NodeName {
    /// Returns the valid node name that is nearest to a machine's host name.
    pub fn from_host_name(host: &str) -> Self {
        let first_label = host.split('.').next().unwrap_or_default();
        let sanitized = first_label.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        sanitized.trim_matches('-').parse().unwrap_or_else(|_| Self("node".into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NodeName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let name = text.to_ascii_lowercase();
        if RESERVED.contains(&name.as_str()) {
            return Err(ParseError::new(
                format!("{text:?} is reserved and names no node"),
                "use a node's own name",
            ));
        }
        if !is_valid_prefix(&name) || name.is_empty() || name.ends_with('-') {
            return Err(invalid(text));
        }
        Ok(Self(name.into()))
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The names that an invitation covers: one, or all that start a certain way (`edge-*`).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NamePattern {
    Exact(NodeName),
    Prefix(String),
}

impl NamePattern {
    pub fn matches(&self, name: &NodeName) -> bool {
        match self {
            Self::Exact(exact) => exact == name,
            Self::Prefix(prefix) => name.as_str().starts_with(prefix),
        }
    }
}

impl FromStr for NamePattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.strip_suffix('*') {
            Some(prefix) if is_valid_prefix(prefix) => {
                Ok(Self::Prefix(prefix.to_ascii_lowercase()))
            }
            Some(_) => Err(invalid(text)),
            None => text.parse().map(Self::Exact),
        }
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Prefix(prefix) => write!(f, "{prefix}*"),
        }
    }
}

fn is_valid_prefix(text: &str) -> bool {
    text.len() <= MAX_LENGTH
        && !text.starts_with('-')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn invalid(text: &str) -> ParseError {
    ParseError::new(
        format!("{text:?} is not a node name"),
        format!("use up to {MAX_LENGTH} letters, digits and inner hyphens, such as ams-1"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_escape_a_folder_or_mislead_are_refused() {
        for text in ["", "..", "a/b", "a.b", "-a", "a-", "auto", "ALL", &"a".repeat(64)] {
            assert!(text.parse::<NodeName>().is_err(), "{text}");
        }
    }

    #[test]
    fn any_host_name_yields_a_node_name() {
        assert_eq!(NodeName::from_host_name("Web_01.example.com").as_str(), "web-01");
        assert_eq!(NodeName::from_host_name("(none)").as_str(), "none");
        assert_eq!(NodeName::from_host_name("").as_str(), "node");
    }

    #[test]
    fn a_star_covers_every_name_with_that_start() {
        let covers = |pattern: &str, name: &str| {
            pattern.parse::<NamePattern>().unwrap().matches(&name.parse().unwrap())
        };
        assert!(covers("edge-*", "edge-7") && covers("*", "home") && covers("Home", "home"));
        assert!(!covers("edge-*", "home") && !covers("home", "home2"));
    }
}
