//! Where a flow goes, and which node dials it.

use std::fmt;
use std::str::FromStr;

use crate::{Authority, NodeName, ParseError};

/// `host:port` or `host:port@NODE`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub authority: Authority,
    /// The node that dials; this one when absent.
    pub exit: Option<NodeName>,
}

impl FromStr for Target {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let Some((authority, exit)) = text.split_once('@') else {
            return Ok(Self { authority: text.parse()?, exit: None });
        };
        if exit.contains(':') {
            return Err(ParseError::new(
                format!("{text:?} has a port after the @"),
                "the node comes last, as in 127.0.0.1:22@home",
            ));
        }
        Ok(Self { authority: authority.parse()?, exit: Some(exit.parse()?) })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.exit {
            Some(exit) => write!(f, "{}@{exit}", self.authority),
            None => self.authority.fmt(f),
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
