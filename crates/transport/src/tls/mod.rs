//! TLS over any stream end: terminating a client's, and speaking it to a target.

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
pub use certificate::{ByName, Certificate, Certified};
use channel::TlsChannel;
pub(crate) use error::explain_io;
use farspan_flow::{Budget, Stream};
use farspan_model::{CaFile, Ending, Host, Party, Reason};
pub use names::CertificateNames;
pub use pem::read as read_pem;
pub(crate) use pem::read_chain;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::server::ResolvesServerCert;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use verifier::Verifier;

use crate::quic::{ClientTls, ServerTls};

/// Speaks TLS 1.2 and 1.3 to clients.
#[derive(Clone)]
pub struct Terminator(Arc<ServerConfig>);

/// Speaks TLS to targets, and always verifies them.
pub struct Originator {
    config: Arc<ClientConfig>,
}

/// A stream whose handshake is complete.
pub struct Secured {
    pub stream: Stream,
    /// The two ends have agreed on it by ALPN.
    pub is_http2: bool,
}

impl Terminator {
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

    /// The same certificate, for HTTP/3. See [`ServerTls::new`] for `secret`.
    pub fn for_http3(&self, secret: &[u8]) -> std::io::Result<ServerTls> {
        let mut config = (*self.0).clone();
        config.alpn_protocols = vec![b"h3".into()];
        ServerTls::new(config, secret)
    }

    /// Completes the handshake that `client` began with `early`. The caller limits the time.
    pub async fn accept(
        &self,
        client: Stream,
        early: &[u8],
        budget: &Budget,
    ) -> Result<Secured, Ending> {
        let tls =
            ServerConnection::new(self.0.clone()).map_err(|error| failure(Party::Node, &error))?;
        TlsChannel::establish(tls.into(), client, Party::Client, early, budget).await
    }
}

impl Originator {
    /// Trusts the certificates in the file `ca`, or else the system's.
    pub fn new(ca: Option<&CaFile>, alpn: &[&str]) -> Result<Self> {
        Self::with(roots::from_file(ca)?, alpn)
    }

    /// The same for certificates that have been read, as PEM. See [`CaFile`] for `checks_name`.
    pub fn trusting(ca: Option<&[u8]>, checks_name: bool) -> Result<Self> {
        Self::with(roots::from_pem(ca)?.checking_name(checks_name), &[])
    }

    fn with(verifier: Verifier, alpn: &[&str]) -> Result<Self> {
        let mut config = verifier.into_config()?;
        config.alpn_protocols = alpn.iter().map(|&name| name.into()).collect();
        Ok(Self { config: config.into() })
    }

    /// The same trust, for a target that must speak HTTP/2.
    pub fn for_http2(&self) -> Self {
        let mut config = (*self.config).clone();
        config.alpn_protocols = vec![b"h2".into()];
        Self { config: config.into() }
    }

    /// The same trust, for HTTP/3.
    pub(crate) fn for_http3(&self) -> std::io::Result<ClientTls> {
        let mut config = (*self.config).clone();
        config.alpn_protocols = vec![b"h3".into()];
        ClientTls::new(config)
    }

    /// The target must prove to be `host`. The caller limits the time.
    pub async fn connect(
        &self,
        target: Stream,
        host: &Host,
        budget: &Budget,
    ) -> Result<Secured, Ending> {
        let name = server_name(host).map_err(|error| failure(Party::Node, &error))?;
        let tls = ClientConnection::new(self.config.clone(), name)
            .map_err(|error| failure(Party::Node, &error))?;
        TlsChannel::establish(tls.into(), target, Party::Target, &[], budget).await
    }
}

/// Trusts the certificates in the file `ca`, or else the system's.
pub(crate) fn client_config(ca: Option<&CaFile>) -> Result<ClientConfig> {
    roots::from_file(ca)?.into_config()
}

pub(crate) fn server_name(
    host: &Host,
) -> Result<ServerName<'static>, rustls::pki_types::InvalidDnsNameError> {
    match host {
        Host::Ip(ip) => Ok((*ip).into()),
        Host::Name(name) => name.to_string().try_into(),
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    // AES-128-GCM first: it is the fastest, and no weaker than the keys that authenticate it.
    provider
        .cipher_suites
        .sort_by_key(|suite| *suite != aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256);
    provider.into()
}

fn failure(by: Party, error: &dyn std::fmt::Display) -> Ending {
    Ending::new(Reason::TlsError, by)
        .because(farspan_model::printable(&format!("TLS failed: {error}")))
}
