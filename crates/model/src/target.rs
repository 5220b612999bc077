//! Where a flow goes, and which node dials it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::words::words;
use crate::{Authority, NodeName, ParseError, TunnelScope};

/// `host:port`, `host:port@NODE` or `unix:PATH`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Net {
        authority: Authority,
        /// The node that dials, or `None` for this node.
        exit: Option<NodeName>,
    },
    Unix(PathBuf),
    /// The `[[publish]]` called `service` on `node`. Only a claim creates this, and no text parses
    /// to it.
    Published {
        service: Arc<str>,
        node: NodeName,
    },
    /// The scope of an IP tunnel. No text parses to this.
    Network(Box<TunnelScope>),
}

words! {
    /// How a flow's target is chosen among several.
    Balance {
        LeastFlows = "least-flows",
        RoundRobin = "round-robin",
        ClientHash = "client-hash",
        Fastest = "fastest",
    }
}

impl Target {
    pub fn authority(&self) -> Option<&Authority> {
        match self {
            Self::Net { authority, .. } => Some(authority),
            Self::Unix(_) | Self::Published { .. } | Self::Network(_) => None,
        }
    }

    pub fn exit(&self) -> Option<&NodeName> {
        match self {
            Self::Net { exit, .. } => exit.as_ref(),
            Self::Published { node, .. } => Some(node),
            Self::Unix(_) | Self::Network(_) => None,
        }
    }

    /// Returns the same target with its port raised by `offset`.
    pub fn with_port_offset(&self, offset: u16) -> Self {
        let mut target = self.clone();
        if let Self::Net { authority, .. } = &mut target {
            authority.port = authority.port.saturating_add(offset);
        }
        target
    }
}

impl FromStr for Target {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Some(path) = text.strip_prefix("unix:") {
            if path.is_empty() || path.contains(|c: char| c == '@' || c.is_control()) {
                return Err(ParseError::new(
                    format!("{text:?} is not a socket's path on this node"),
                    "write it like unix:/run/app.sock, with no @",
                ));
            }
            return Ok(Self::Unix(path.into()));
        }
        let Some((authority, exit)) = text.split_once('@') else {
            return Ok(Self::Net { authority: text.parse()?, exit: None });
        };
        if exit.eq_ignore_ascii_case("auto") {
            return Err(ParseError::new(
                "@auto needs `exits` to choose among",
                "use it in a service of the file that lists them, or name a node",
            ));
        } else if exit.contains(':') {
            return Err(ParseError::new(
                format!("{text:?} has a port after the @"),
                "the node comes last, as in 127.0.0.1:22@home",
            ));
        }
        Ok(Self::Net { authority: authority.parse()?, exit: Some(exit.parse()?) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Net { authority, exit } => {
                authority.fmt(f)?;
                exit.as_ref().map_or(Ok(()), |exit| write!(f, "@{exit}"))
            }
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Published { service, node } => write!(f, "{service}@{node}"),
            Self::Network(scope) => scope.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_node_in_first_place_gets_a_hint() {
        assert!("home@127.0.0.1:22".parse::<Target>().unwrap_err().hint.contains("comes last"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_target_parses_back_from_how_it_is_shown(
            text in r"([a-zA-Z_][a-z0-9-]{0,8}\.?|\[::[0-9a-f]{1,4}\]|10\.0\.0\.[1-9]):[1-9][0-9]{0,3}(@n[a-z0-9]{0,5})?"
        ) {
            let target: Target = text.parse().unwrap();
            prop_assert_eq!(target.to_string().parse::<Target>().unwrap(), target);
        }

        #[test]
        fn errors_never_repeat_a_control_character(text in r"[\x00-\x1b\[\]:@.a1é]{0,12}") {
            if let Err(error) = text.parse::<Target>() {
                prop_assert!(!error.to_string().contains(char::is_control));
            }
        }
    }
}
