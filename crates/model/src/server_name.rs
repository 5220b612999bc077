//! Routing by the server name that a client asks for.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::ParseError;
use crate::address::{is_subdomain, parent_domains, parse_dns_name};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum NameRule {
    Exact(Arc<str>),
    /// Every name below this one, at any depth.
    Wildcard(Arc<str>),
    /// Any name that no other rule matches, and a client that sends no name.
    Default,
}

/// A value for each rule. An exact name wins, then the longest wildcard, and then the default.
#[derive(Debug, Clone)]
pub struct NameRoutes<T> {
    exact: HashMap<Arc<str>, T>,
    wildcard: HashMap<Arc<str>, T>,
    default: Option<T>,
}

impl<T> Default for NameRoutes<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), wildcard: HashMap::new(), default: None }
    }
}

impl<T> NameRoutes<T> {
    /// Returns the value that the rule had before.
    pub fn insert(&mut self, rule: &NameRule, value: T) -> Option<T> {
        match rule {
            NameRule::Exact(name) => self.exact.insert(name.clone(), value),
            NameRule::Wildcard(name) => self.wildcard.insert(name.clone(), value),
            NameRule::Default => self.default.replace(value),
        }
    }

    pub fn filter_map<U>(&self, map: impl Fn(&T) -> Option<U>) -> NameRoutes<U> {
        let map_all = |routes: &HashMap<Arc<str>, T>| {
            routes.iter().filter_map(|(name, value)| Some((name.clone(), map(value)?))).collect()
        };
        NameRoutes {
            exact: map_all(&self.exact),
            wildcard: map_all(&self.wildcard),
            default: self.default.as_ref().and_then(&map),
        }
    }

    /// Returns the value for `name`, which must be in lower case.
    pub fn get(&self, name: Option<&str>) -> Option<&T> {
        let by_name = name.and_then(|name| {
            self.exact
                .get(name)
                .or_else(|| parent_domains(name).find_map(|parent| self.wildcard.get(parent)))
        });
        by_name.or(self.default.as_ref())
    }
}

impl NameRule {
    /// Whether the rule matches `name`, which must be in lower case.
    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Exact(own) => **own == *name,
            Self::Wildcard(parent) => is_subdomain(name, parent),
            Self::Default => true,
        }
    }

    /// Whether this rule matches every name that `other` matches.
    pub fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => true,
            (_, Self::Exact(name)) | (Self::Wildcard(_) | Self::Default, Self::Wildcard(name)) => {
                self.matches(name)
            }
            _ => false,
        }
    }
}

impl FromStr for NameRule {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let rule = match text.strip_prefix("*.") {
            _ if text == "*" => Ok(Self::Default),
            Some(parent) => parse_dns_name(parent).map(Self::Wildcard),
            None => parse_dns_name(text).map(Self::Exact),
        };
        rule.map_err(|_| {
            let hint = "write it like app.example.com or *.example.com, in ASCII";
            ParseError::new(format!("{text:?} is not a server name"), hint)
        })
    }
}

impl fmt::Display for NameRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => f.write_str(name),
            Self::Wildcard(name) => write!(f, "*.{name}"),
            Self::Default => f.write_str("*"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_includes_those_whose_names_it_all_covers() {
        let widest_first = ["*", "*.test", "*.a.test", "b.a.test"];
        let includes = |own: &str, other: &str| {
            own.parse::<NameRule>().unwrap().includes(&other.parse().unwrap())
        };
        for (i, own) in widest_first.iter().enumerate() {
            for (j, other) in widest_first.iter().enumerate() {
                assert_eq!(includes(own, other), i <= j, "{own} and {other}");
            }
        }
        assert!(!includes("a.test", "*.a.test") && !includes("*.a.test", "a.test"));
    }

    #[test]
    fn the_most_specific_rule_wins() {
        let mut routes = NameRoutes::default();
        for rule in ["*", "*.example.com", "*.b.example.com", "A.b.example.com"] {
            routes.insert(&rule.parse().unwrap(), rule);
        }
        for (name, rule) in [
            (Some("a.b.example.com"), "A.b.example.com"),
            (Some("x.a.b.example.com"), "*.b.example.com"),
            (Some("b.example.com"), "*.example.com"),
            (Some("example.com"), "*"),
            (Some("badexample.com"), "*"),
            (None, "*"),
        ] {
            assert_eq!(routes.get(name), Some(&rule));
        }
    }
}
