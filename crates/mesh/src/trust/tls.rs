//! TLS 1.3 for trunks and enrolment. Only the mesh's CA is ever trusted.

use std::sync::Arc;

use anyhow::Result;
use farspan_net::tls::provider;
use farspan_quic::{ClientTls, ServerTls};
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};

use super::{NodeIdentity, sha256};
use crate::proto::{enrol, frame};

/// The node's own certificate, which is replaced when it has been renewed.
#[derive(Debug)]
pub(super) struct NodeCertResolver(pub Mutex<Arc<CertifiedKey>>);

impl ResolvesServerCert for NodeCertResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().clone())
    }
}

impl ResolvesClientCert for NodeCertResolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Accepts members, which present a certificate, and joining nodes, which have none yet. The caller
/// must tell the two apart.
pub(super) fn verifier(identity: &NodeIdentity) -> Result<Arc<dyn ClientCertVerifier>> {
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots(&identity.ca)?.into(), provider());
    Ok(verifier.allow_unauthenticated().build()?)
}

pub(super) fn server(
    identity: &NodeIdentity,
    resolver: Arc<NodeCertResolver>,
) -> Result<ServerTls> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier(identity)?)
        .with_cert_resolver(resolver);
    config.alpn_protocols = vec![frame::ALPN.into(), enrol::ALPN.into()];
    // Without resumption, every connection has its certificate checked.
    config.send_tls13_tickets = 0;
    Ok(ServerTls::new(config, identity.key.serialized_der())?)
}

pub(super) fn client(
    identity: &NodeIdentity,
    resolver: Arc<NodeCertResolver>,
) -> Result<ClientTls> {
    pinned_client(identity.ca_fingerprint(), Some(resolver), frame::ALPN)
}

pub(crate) fn join_client(ca_fingerprint: [u8; 32]) -> Result<ClientTls> {
    pinned_client(ca_fingerprint, None, enrol::ALPN)
}

/// The certificate in `chain` that has this fingerprint.
pub(crate) fn find_ca<'a, 'c>(
    chain: &'a [CertificateDer<'c>],
    fingerprint: [u8; 32],
) -> Option<&'a CertificateDer<'c>> {
    chain.iter().find(|certificate| sha256(certificate) == fingerprint)
}

fn pinned_client(
    fingerprint: [u8; 32],
    resolver: Option<Arc<NodeCertResolver>>,
    alpn: &[u8],
) -> Result<ClientTls> {
    let algorithms = provider().signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCaVerifier { fingerprint, algorithms }));
    let mut config = match resolver {
        Some(resolver) => builder.with_client_cert_resolver(resolver),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![alpn.into()];
    config.resumption = Resumption::disabled();
    // Anyone on the path can read the first packet, so it should not name a node.
    config.enable_sni = false;
    Ok(ClientTls::new(config)?)
}

fn roots(ca: &CertificateDer<'_>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.clone()).map(|()| roots)
}

/// Does the usual checks of a server's certificate, against the CA in its chain with a pinned hash.
#[derive(Debug)]
struct PinnedCaVerifier {
    fingerprint: [u8; 32],
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCaVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = find_ca(chain, self.fingerprint).ok_or(CertificateError::UnknownIssuer)?;
        let certificate = ParsedCertificate::try_from(certificate)?;
        let algorithms = self.algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots(ca)?, &[], now, algorithms)?;
        verify_server_name(&certificate, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
