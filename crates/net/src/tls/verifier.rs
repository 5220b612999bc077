//! Verifies a server's certificate. The system's CAs are held to the rules of the Web PKI. The
//! certificates in an operator's `ca` file also vouch for what private CAs and appliances commonly
//! issue, and OpenSSL accepts:
//!
//! - A server may present a listed certificate itself. Its name is checked only if it has
//!   alternative names and the file lists others.
//! - A certificate that a listed one has issued directly may be of version 1, be marked as a CA's,
//!   or have its name only as the common name.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    verify_server_cert_signed_by_trust_anchor as verify_chain, verify_server_name,
};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::error::VerifyError;
use super::x509::ParsedCert;
use super::{CertificateNames, provider, x509};

#[derive(Debug)]
pub(super) struct ServerVerifier {
    roots: Arc<RootCertStore>,
    /// The certificates in `ca`. With the system's CAs there are none.
    trusted: Vec<CertificateDer<'static>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// The certificates that a server has presented.
struct ServerChain<'a> {
    der: &'a CertificateDer<'a>,
    leaf: ParsedCert<'a>,
    intermediates: &'a [CertificateDer<'a>],
}

impl ServerVerifier {
    pub fn new(roots: Arc<RootCertStore>, trusted: Vec<CertificateDer<'static>>) -> Self {
        let algorithms = provider().signature_verification_algorithms;
        Self { roots, trusted, check_name: true, algorithms }
    }

    /// The system's CAs are never trusted without a name, whatever another node asks for.
    pub fn with_name_check(self, checks_name: bool) -> Self {
        Self { check_name: checks_name || self.trusted.is_empty(), ..self }
    }

    pub fn into_config(self) -> anyhow::Result<ClientConfig> {
        Ok(ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth())
    }

    fn verify(
        &self,
        chain: &ServerChain<'_>,
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), VerifyError> {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(now.as_secs());
        if let Some(why) = x509::validity_error(&chain.leaf.validity(), time) {
            return Err(VerifyError::OutsideValidity(why));
        }
        if self.trusted.contains(chain.der) {
            // Where one file lists several servers, their names tell them apart.
            let needs_name = self.trusted.len() > 1 && chain.leaf.has_alternative_names();
            return if self.check_name && needs_name {
                self.verify_name(chain, name)
            } else {
                Ok(())
            };
        }
        self.verify_issuer(chain, now)?;
        if self.check_name { self.verify_name(chain, name) } else { Ok(()) }
    }

    fn verify_issuer(&self, chain: &ServerChain<'_>, now: UnixTime) -> Result<(), VerifyError> {
        let leaf = &chain.leaf;
        if !leaf.allows_server_auth() {
            return Err(VerifyError::NotForServers);
        }
        let unknown = || match leaf.is_self_issued() {
            true => VerifyError::SelfSigned,
            false => VerifyError::UnknownIssuer(leaf.issuer()),
        };
        let is_irregular = leaf.is_version_1() || leaf.is_ca();
        if is_irregular && !leaf.has_valid_extensions() {
            return Err(VerifyError::NotForServers);
        } else if is_irregular {
            return self.has_issued(leaf).then_some(()).ok_or_else(unknown);
        }
        let Self { roots, algorithms, .. } = self;
        let result = ParsedCertificate::try_from(chain.der).and_then(|parsed| {
            verify_chain(&parsed, roots, chain.intermediates, now, algorithms.all)
        });
        result.map_err(|error| match error {
            // A CA that has the name of a trusted one, but another key, makes a bad signature.
            Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => unknown(),
            other => VerifyError::BadChain(other),
        })
    }

    fn verify_name(
        &self,
        chain: &ServerChain<'_>,
        name: &ServerName<'_>,
    ) -> Result<(), VerifyError> {
        let leaf = &chain.leaf;
        let is_named = if leaf.has_alternative_names() {
            let parsed = ParsedCertificate::try_from(chain.der).map_err(VerifyError::BadChain)?;
            verify_server_name(&parsed, name).is_ok()
        } else {
            x509::covers(&leaf.names(), &name.to_str()) && self.has_issued(leaf)
        };
        is_named.then_some(()).ok_or_else(|| VerifyError::NameMismatch {
            expected: name.to_str().into(),
            names: CertificateNames(leaf.names()),
            has_own_ca: !self.trusted.is_empty(),
        })
    }

    /// Whether a listed certificate has signed `leaf` itself. One with name constraints does not
    /// count, since only the Web PKI verifier enforces those.
    fn has_issued(&self, leaf: &ParsedCert<'_>) -> bool {
        let mut trusted = self.trusted.iter().filter_map(|der| ParsedCert::new(der));
        trusted.any(|ca| !ca.has_name_constraints() && ca.has_issued(leaf, self.algorithms.all))
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(&ServerChain { der, leaf: parse(der)?, intermediates }, name, now)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let offered = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = offered.map_or(&[][..], |(_, algorithms)| algorithms);
        match parse(certificate)?.has_signed(message, signed.signature(), algorithms) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(certificate)?;
        let key = leaf.public_key().into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &[u8]) -> Result<ParsedCert<'_>, Error> {
    ParsedCert::new(der).ok_or(CertificateError::BadEncoding.into())
}
