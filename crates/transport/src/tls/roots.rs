//! Whom this node trusts when it is the TLS client.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::certificate::{read, read_chain, validity};
use super::provider;

/// The system's CAs take milliseconds to read, so the services of one reload share a reading.
const SYSTEM_LIFE: Duration = Duration::from_secs(1);

/// Trusts the certificates in the file `ca`, or else the system's.
pub(crate) fn client_config(ca: Option<&Path>) -> Result<ClientConfig> {
    match ca {
        Some(path) => trusting(Some(&read(path)?)).with_context(|| path.display().to_string()),
        None => trusting(None),
    }
}

/// The same for the contents of such a file.
pub(super) fn trusting(ca: Option<&[u8]>) -> Result<ClientConfig> {
    let verifier = match ca {
        Some(pem) => {
            let listed = read_chain(pem)?;
            Verifier { usual: verifier_of(&listed)?, pinned: listed }
        }
        None => Verifier { usual: system_verifier()?, pinned: Vec::new() },
    };
    Ok(ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

fn system_verifier() -> Result<Arc<WebPkiServerVerifier>> {
    static LAST: Mutex<Option<(Instant, Arc<WebPkiServerVerifier>)>> = Mutex::new(None);
    match &mut *LAST.lock() {
        Some((read_at, verifier)) if read_at.elapsed() < SYSTEM_LIFE => Ok(verifier.clone()),
        stale => {
            let verifier = verifier_of(&rustls_native_certs::load_native_certs().certs)?;
            Ok(stale.insert((Instant::now(), verifier)).1.clone())
        }
    }
}

fn verifier_of(cas: &[CertificateDer<'static>]) -> Result<Arc<WebPkiServerVerifier>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(cas.iter().cloned());
    ensure!(
        !roots.is_empty(),
        "found no CA certificate to trust; install the system's, or name a file as `ca`"
    );
    Ok(WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build()?)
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
