//! The host names and addresses that a certificate is for, matched as clients match them (RFC 9525).

use std::fmt;
use std::net::IpAddr;

use farspan_model::{NameRule, printable};
use x509_parser::extensions::GeneralName;

use super::{Certificate, Certified};

/// The most names that a message lists.
const SHOWN: usize = 4;

/// Each name is in lower case, and an address is spelt as in a URL.
#[derive(Debug, Default)]
pub struct CertificateNames(Vec<String>);

impl Certificate {
    /// The names of the certificate that is in use, if there is one.
    pub fn names(&self) -> Option<CertificateNames> {
        self.current().as_ref().map(Certified::names)
    }
}

impl Certified {
    pub fn names(&self) -> CertificateNames {
        self.key.cert.first().and_then(|leaf| CertificateNames::parse(leaf)).unwrap_or_default()
    }
}

impl CertificateNames {
    /// The common name counts only where there is no alternative name, as it does for curl.
    fn parse(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let names = match certificate.subject_alternative_name().ok()? {
            Some(extension) => extension.value.general_names.iter().filter_map(as_host).collect(),
            None => {
                let common = certificate.subject().iter_common_name();
                common.filter_map(|name| name.as_str().ok()).map(str::to_ascii_lowercase).collect()
            }
        };
        Some(Self(names))
    }

    /// `host` is in lower case. A wildcard stands for exactly one label.
    pub fn covers(&self, host: &str) -> bool {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        self.0.iter().any(|name| {
            name == host || name.strip_prefix("*.").is_some_and(|rest| Some(rest) == parent)
        })
    }

    /// Whether a client would accept the certificate for at least one of the names of `rule`.
    pub fn covers_any(&self, rule: &NameRule) -> bool {
        match rule {
            NameRule::Exact(host) => self.covers(host),
            NameRule::Below(_) => self.0.iter().any(|name| rule.covers(name)),
            NameRule::Default => true,
        }
    }
}

impl fmt::Display for CertificateNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_at(self.0.len().min(SHOWN)) {
            ([], _) => f.write_str("no name"),
            (shown, []) => f.write_str(&printable(&shown.join(", "))),
            (shown, rest) => write!(f, "{} and {} more", printable(&shown.join(", ")), rest.len()),
        }
    }
}

fn as_host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d]).to_string()),
        GeneralName::IPAddress(bytes) => {
            Some(format!("[{}]", IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?)))
        }
        _ => None,
    }
}
