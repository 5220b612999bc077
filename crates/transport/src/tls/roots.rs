//! Whom this node trusts when it is the TLS client.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::certificate::{read, read_chain, validity};
use super::provider;

/// Trusts the certificates in the file `ca`, or else the system's.
pub(crate) fn client_config(ca: Option<&Path>) -> Result<ClientConfig> {
    match ca {
        Some(path) => trusting(Some(&read(path)?)).with_context(|| path.display().to_string()),
        None => trusting(None),
    }
}

/// The same for the contents of such a file.
pub(super) fn trusting(ca: Option<&[u8]>) -> Result<ClientConfig> {
    let listed = match ca {
        Some(pem) => read_chain(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(listed.iter().cloned());
    ensure!(
        !roots.is_empty(),
        "found no CA certificate to trust; install the system's, or name a file as `ca`"
    );
    let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?;
    let verifier = Verifier { usual, pinned: if ca.is_some() { listed } else { Vec::new() } };
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// The usual checks, but a server may also show one of the listed certificates itself. That is
/// what `openssl req -x509` makes, and the usual checks refuse it for being a CA's.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    pinned: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.pinned.iter().any(|pinned| pinned == certificate) {
            return self.usual.verify_server_cert(certificate, chain, name, ocsp, now);
        }
        if !validity(certificate).is_ok_and(|period| period.contains(&std::time::SystemTime::now()))
        {
            return Err(CertificateError::Expired.into());
        }
        verify_server_name(&certificate.try_into()?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
