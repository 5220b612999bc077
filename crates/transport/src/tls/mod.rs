//! TLS over any stream end: terminating a client's, and speaking it to a target.

mod certificate;
mod channel;
mod roots;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
pub(crate) use certificate::read_chain;
pub use certificate::{Certificate, Certified};
use channel::TlsChannel;
use farspan_flow::{Budget, Stream};
use farspan_model::{Ending, Host, Party, Reason};
pub(crate) use roots::client_config;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

/// Speaks TLS 1.2 and 1.3 to clients.
#[derive(Clone)]
pub struct Terminator(Arc<ServerConfig>);

/// Speaks TLS to targets, and always verifies them.
pub struct Originator {
    config: Arc<ClientConfig>,
}

impl Terminator {
    /// With no `alpn`, a client's offer is ignored.
    pub fn new(certificate: Arc<Certificate>, alpn: &[impl AsRef<[u8]>]) -> Result<Self> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificate);
        config.alpn_protocols = alpn.iter().map(|name| name.as_ref().into()).collect();
        config.ticketer = aws_lc_rs::Ticketer::new()?;
        Ok(Self(config.into()))
    }

    /// Completes the handshake that `client` began with `early`. The caller limits the time.
    pub async fn accept(
        &self,
        client: Stream,
        early: &[u8],
        budget: &Budget,
    ) -> Result<Stream, Ending> {
        let tls =
            ServerConnection::new(self.0.clone()).map_err(|error| failure(Party::Node, &error))?;
        TlsChannel::establish(tls.into(), client, Party::Client, early, budget).await
    }
}

impl Originator {
    /// Trusts the certificates in the file `ca`, or else the system's.
    pub fn new(ca: Option<&Path>) -> Result<Self> {
        Ok(Self { config: client_config(ca).context("`target_tls`")?.into() })
    }

    /// The target must prove to be `host`. The caller limits the time.
    pub async fn connect(
        &self,
        target: Stream,
        host: &Host,
        budget: &Budget,
    ) -> Result<Stream, Ending> {
        let name = server_name(host).map_err(|error| failure(Party::Node, &error))?;
        let tls = ClientConnection::new(self.config.clone(), name)
            .map_err(|error| failure(Party::Node, &error))?;
        TlsChannel::establish(tls.into(), target, Party::Target, &[], budget).await
    }
}

pub(crate) fn server_name(
    host: &Host,
) -> Result<ServerName<'static>, rustls::pki_types::InvalidDnsNameError> {
    match host {
        Host::Ip(ip) => Ok((*ip).into()),
        Host::Name(name) => name.to_string().try_into(),
    }
}

fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

fn failure(by: Party, error: &dyn std::fmt::Display) -> Ending {
    Ending::new(Reason::TlsError, by)
        .because(farspan_model::printable(&format!("TLS failed: {error}")))
}
