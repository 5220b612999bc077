//! TLS over any stream end, terminated for clients and originated towards targets.

mod certificate;
mod channel;
mod error;
mod names;
mod pem;
mod roots;
mod verifier;
mod x509;

use std::sync::Arc;

use anyhow::Result;
pub use certificate::{CertChain, CertResolver, SniResolver};
use channel::TlsChannel;
pub use error::describe_io;
use farspan_flow::{Budget, Stream};
use farspan_model::{CaFile, CloseCode, CloseReason, Host, Party};
pub use names::CertificateNames;
pub use pem::{read as read_pem, read_chain};
pub use roots::system_roots_version;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::server::ResolvesServerCert;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use verifier::ServerVerifier;

/// The server side of TLS 1.2 and 1.3.
#[derive(Clone)]
pub struct TlsTerminator(Arc<ServerConfig>);

/// The client side of TLS. It always verifies the target.
#[derive(Clone)]
pub struct TlsOriginator {
    config: Arc<ClientConfig>,
}

/// A stream whose handshake is complete.
pub struct SecuredStream {
    pub stream: Stream,
    /// Whether ALPN has selected HTTP/2.
    pub is_http2: bool,
}

impl TlsTerminator {
    /// With no `alpn`, a client's offer is ignored.
    pub fn new(
        certificate: Arc<dyn ResolvesServerCert>,
        alpn: &[impl AsRef<[u8]>],
    ) -> Result<Self> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificate);
        config.alpn_protocols = alpn.iter().map(|name| name.as_ref().into()).collect();
        config.ticketer = aws_lc_rs::Ticketer::new()?;
        Ok(Self(config.into()))
    }

    /// Returns the same configuration with the ALPN of HTTP/3.
    pub fn for_http3(&self) -> ServerConfig {
        let mut config = (*self.0).clone();
        config.alpn_protocols = vec![b"h3".into()];
        config
    }

    /// Completes a handshake, of which `early_data` has been read. The caller limits the time.
    pub async fn accept(
        &self,
        client: Stream,
        early_data: &[u8],
        budget: &Budget,
    ) -> Result<SecuredStream, CloseReason> {
        let tls = ServerConnection::new(self.0.clone())
            .map_err(|error| tls_error(Party::Node, &error))?;
        TlsChannel::handshake(tls.into(), client, Party::Client, early_data, budget).await
    }
}

impl TlsOriginator {
    /// Trusts the certificates in the file `ca`, or else the system's.
    pub fn new(ca: Option<&CaFile>, alpn: &[&str]) -> Result<Self> {
        Self::with_verifier(roots::from_file(ca)?, alpn)
    }

    /// Like [`Self::new`], for certificates in PEM form. [`CaFile`] explains `checks_name`.
    pub fn from_pem(ca: Option<&[u8]>, checks_name: bool) -> Result<Self> {
        Self::with_verifier(roots::from_pem(ca)?.with_name_check(checks_name), &[])
    }

    fn with_verifier(verifier: ServerVerifier, alpn: &[&str]) -> Result<Self> {
        let mut config = verifier.into_config()?;
        config.alpn_protocols = alpn.iter().map(|&name| name.into()).collect();
        Ok(Self { config: config.into() })
    }

    /// Presents `identity`, if there is one, to a server that asks for a client certificate.
    pub fn with_identity(mut self, identity: Option<CertChain>) -> Self {
        if let Some(identity) = identity {
            let resolver = rustls::sign::SingleCertAndKey::from(identity.key);
            Arc::make_mut(&mut self.config).client_auth_cert_resolver = Arc::new(resolver);
        }
        self
    }

    /// Returns the same configuration for a target that must speak HTTP/2.
    pub fn for_http2(&self) -> Self {
        let mut config = (*self.config).clone();
        config.alpn_protocols = vec![b"h2".into()];
        Self { config: config.into() }
    }

    /// Returns the same configuration with the ALPN of HTTP/3.
    pub fn for_http3(&self) -> ClientConfig {
        let mut config = (*self.config).clone();
        config.alpn_protocols = vec![b"h3".into()];
        config
    }

    /// Runs a handshake in which the target must prove that it is `host`. The caller limits the
    /// time.
    pub async fn connect(
        &self,
        target: Stream,
        host: &Host,
        budget: &Budget,
    ) -> Result<SecuredStream, CloseReason> {
        let name = server_name(host).map_err(|error| tls_error(Party::Node, &error))?;
        let tls = ClientConnection::new(self.config.clone(), name)
            .map_err(|error| tls_error(Party::Node, &error))?;
        TlsChannel::handshake(tls.into(), target, Party::Target, &[], budget).await
    }
}

/// Trusts the certificates in the file `ca`, or else the system's.
pub fn client_config(ca: Option<&CaFile>) -> Result<ClientConfig> {
    roots::from_file(ca)?.into_config()
}

pub fn server_name(
    host: &Host,
) -> Result<ServerName<'static>, rustls::pki_types::InvalidDnsNameError> {
    match host {
        Host::Ip(ip) => Ok((*ip).into()),
        Host::Name(name) => name.to_string().try_into(),
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    // AES-128-GCM goes first, because it is the fastest and no weaker than the keys that
    // authenticate it.
    provider
        .cipher_suites
        .sort_by_key(|suite| *suite != aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256);
    provider.into()
}

fn tls_error(by: Party, error: &dyn std::fmt::Display) -> CloseReason {
    CloseCode::TlsError
        .by(by)
        .with_detail(farspan_model::printable(&format!("TLS failed: {error}")))
}
