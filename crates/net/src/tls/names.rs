//! The names and addresses that a certificate is for, matched as clients match them (RFC 9525).

use std::fmt;

use farspan_model::{NameRule, printable};

use super::{CertChain, CertResolver, x509};

/// The most names that a message lists.
const MAX_DISPLAYED: usize = 4;

/// The names of one or more certificates, in lower case.
#[derive(Debug, Default)]
pub struct CertificateNames(pub(super) Vec<String>);

impl CertResolver {
    /// Returns the names of all chains that are in use, or `None` if there is no chain.
    pub fn names(&self) -> Option<CertificateNames> {
        let chains = self.chains();
        let names = chains.iter().flat_map(|chain| chain.names.iter().cloned());
        (!chains.is_empty()).then(|| CertificateNames(names.collect()))
    }
}

impl CertChain {
    pub fn names(&self) -> CertificateNames {
        CertificateNames(self.names.to_vec())
    }
}

impl CertificateNames {
    pub fn covers(&self, host: &str) -> bool {
        x509::covers(&self.0, host)
    }

    /// Whether a client would accept the certificate for at least one of the names of `rule`.
    pub fn covers_any(&self, rule: &NameRule) -> bool {
        match rule {
            NameRule::Exact(host) => self.covers(host),
            NameRule::Wildcard(_) => self.0.iter().any(|name| rule.matches(name)),
            NameRule::Default => true,
        }
    }
}

impl fmt::Display for CertificateNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at(self.0.len().min(MAX_DISPLAYED)) {
            ([], _) => f.write_str("no name"),
            (shown, []) => f.write_str(&printable(&shown.join(", "))),
            (shown, rest) => write!(f, "{} and {} more", printable(&shown.join(", ")), rest.len()),
        }
    }
}
