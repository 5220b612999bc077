//! Reads certificates. Unlike the parser in `rustls`, this one also reads the common name, and
//! X.509 version 1, which `openssl x509 -req` makes by default.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use rustls::pki_types::SignatureVerificationAlgorithm;
use rustls::sign::public_key_to_spki;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::x509::X509Version;

/// The end of the year 9999, in seconds since 1970. A later time cannot be printed.
const MAX_TIMESTAMP: i64 = 253_402_300_799;

pub(super) struct ParsedCert<'a>(X509Certificate<'a>);

impl<'a> ParsedCert<'a> {
    pub fn new(der: &'a [u8]) -> Option<Self> {
        x509_parser::parse_x509_certificate(der).ok().map(|(_, parsed)| Self(parsed))
    }

    pub fn validity(&self) -> RangeInclusive<SystemTime> {
        let time = |time: x509_parser::time::ASN1Time| {
            SystemTime::UNIX_EPOCH
                + Duration::from_secs(time.timestamp().clamp(0, MAX_TIMESTAMP).unsigned_abs())
        };
        time(self.0.validity.not_before)..=time(self.0.validity.not_after)
    }

    /// Returns the host names and addresses that the certificate is for, in lower case. The common
    /// name counts only if there is no alternative name (RFC 6125 §6.4.4).
    pub fn names(&self) -> Vec<String> {
        let extension = match self.0.subject_alternative_name() {
            Ok(Some(extension)) => extension,
            Ok(None) => {
                let common = self.0.subject().iter_common_name();
                return common
                    .filter_map(|name| name.as_str().ok())
                    .map(str::to_lowercase)
                    .collect();
            }
            Err(_) => return Vec::new(),
        };
        let names = extension.value.general_names.iter().filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
            GeneralName::IPAddress(octets) => address(octets).map(|ip| ip.to_string()),
            _ => None,
        });
        names.collect()
    }

    pub fn has_alternative_names(&self) -> bool {
        !matches!(self.0.subject_alternative_name(), Ok(None))
    }

    pub fn has_name_constraints(&self) -> bool {
        !matches!(self.0.name_constraints(), Ok(None))
    }

    pub fn is_version_1(&self) -> bool {
        self.0.version() == X509Version::V1
    }

    pub fn is_ca(&self) -> bool {
        self.0.is_ca()
    }

    /// A certificate that states no purpose may be used for any (RFC 5280 §4.2.1.12).
    pub fn allows_server_auth(&self) -> bool {
        self.0
            .extended_key_usage()
            .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.server_auth))
    }

    /// Whether the key may be used in a handshake, and every critical extension is one that is
    /// checked here (RFC 5280 §4.2 and §4.2.1.3).
    pub fn has_valid_extensions(&self) -> bool {
        use ParsedExtension::{
            BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName,
        };
        self.0.extensions().iter().all(|extension| match extension.parsed_extension() {
            KeyUsage(usage) => usage.digital_signature() || usage.key_encipherment(),
            BasicConstraints(_) | ExtendedKeyUsage(_) | SubjectAlternativeName(_) => true,
            _ => !extension.critical,
        })
    }

    pub fn is_self_issued(&self) -> bool {
        self.0.issuer().as_raw() == self.0.subject().as_raw()
    }

    pub fn issuer(&self) -> String {
        self.0.issuer().to_string()
    }

    /// Returns the SubjectPublicKeyInfo in DER form.
    pub fn public_key(&self) -> &[u8] {
        self.0.public_key().raw
    }

    pub fn has_issued(
        &self,
        other: &ParsedCert<'_>,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let signed = other.0.tbs_certificate.as_ref();
        other.0.issuer().as_raw() == self.0.subject().as_raw()
            && self.has_signed(signed, &other.0.signature_value.data, algorithms)
    }

    /// Whether this certificate's key has made `signature`, by one of `algorithms`.
    pub fn has_signed(
        &self,
        message: &[u8],
        signature: &[u8],
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let key = &self.0.public_key().subject_public_key.data;
        algorithms.iter().any(|algorithm| {
            let is_for_key =
                *public_key_to_spki(&algorithm.public_key_alg_id(), key) == *self.public_key();
            is_for_key && algorithm.verify_signature(key, message, signature).is_ok()
        })
    }
}

/// Whether one of a certificate's `names` stands for `host`. A wildcard stands for exactly one
/// label (RFC 9525 §6.3), and never for a part of an address.
pub(super) fn covers(names: &[String], host: &str) -> bool {
    let host = host.trim_end_matches('.').trim_matches(['[', ']']);
    let parent = host.split_once('.').filter(|_| host.parse::<IpAddr>().is_err());
    names.iter().any(|name| match name.strip_prefix("*.") {
        Some(domain) => parent.is_some_and(|(_, parent)| parent.eq_ignore_ascii_case(domain)),
        None => name.eq_ignore_ascii_case(host),
    })
}

/// Returns why a certificate with this `validity` is refused at `now`, if it is.
pub(super) fn validity_error(
    validity: &RangeInclusive<SystemTime>,
    now: SystemTime,
) -> Option<String> {
    let format = |time: &SystemTime| humantime::format_rfc3339_seconds(*time);
    if now > *validity.end() {
        Some(format!("expired on {}", format(validity.end())))
    } else if now < *validity.start() {
        Some(format!("is not valid before {}", format(validity.start())))
    } else {
        None
    }
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_one_label_and_no_address() {
        let names = ["*.apps.test", "shop.test", "*.0.0.1", "::1"].map(String::from);
        for host in ["a.apps.test", "A.Apps.Test.", "shop.test", "[::1]"] {
            assert!(covers(&names, host), "{host}");
        }
        for host in ["apps.test", "a.b.apps.test", "a.shop.test", "127.0.0.1", ""] {
            assert!(!covers(&names, host), "{host}");
        }
    }
}
