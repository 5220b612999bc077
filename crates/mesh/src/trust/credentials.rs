//! A running node's credentials: what it presents and signs, and how it verifies what others sign.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use bytes::Bytes;
use farspan_model::codec::Message;
use farspan_quic::{ClientTls, ServerTls};
use parking_lot::Mutex;
use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

use super::identity::public_key_of;
use super::tls::NodeCertResolver;
use super::{CertSubject, NodeIdentity, tls};
use crate::proto::gossip::{Advertisement, Revocation, Signed};

pub(crate) struct NodeCredentials {
    pub client: ClientTls,
    pub server: ServerTls,
    identity: Mutex<NodeIdentity>,
    resolver: Arc<NodeCertResolver>,
    verifier: Arc<dyn ClientCertVerifier>,
    ca_key: [u8; 32],
}

impl NodeCredentials {
    pub fn new(identity: NodeIdentity) -> Result<Self> {
        let resolver = Arc::new(NodeCertResolver(Arc::new(identity.certified_key()?).into()));
        Ok(Self {
            client: tls::client(&identity, resolver.clone())?,
            server: tls::server(&identity, resolver.clone())?,
            verifier: tls::verifier(&identity)?,
            ca_key: public_key_of(&identity.ca).context("the CA's certificate is damaged")?,
            identity: identity.into(),
            resolver,
        })
    }

    pub fn certificate(&self) -> Bytes {
        self.identity.lock().certificate.to_vec().into()
    }

    pub fn sign(&self, advertisement: &Advertisement) -> Result<Bytes> {
        sign(&self.identity.lock().key, Advertisement::CONTEXT, advertisement.encode())
    }

    /// Returns the key that signed `advertisement`, if that belongs to the member that it names.
    pub fn verify_advertisement(
        &self,
        advertisement: &Advertisement,
        signed: &Signed,
    ) -> Option<[u8; 32]> {
        let CertSubject { name, key, .. } = self.verify_certificate(&advertisement.certificate)?;
        (name == advertisement.name && is_signed_by(&key, Advertisement::CONTEXT, signed))
            .then_some(key)
    }

    pub fn verify_revocation(&self, revocation: &Signed) -> bool {
        is_signed_by(&self.ca_key, Revocation::CONTEXT, revocation)
    }

    /// Verifies a renewed certificate, and presents it in later handshakes.
    pub fn set_certificate(&self, certificate: &[u8]) -> Result<()> {
        let subject = self
            .verify_certificate(certificate)
            .context("the new certificate is not valid here; is this node's clock right?")?;
        let mut identity = self.identity.lock();
        ensure!(
            subject.name == identity.name
                && public_key_of(&identity.certificate) == Some(subject.key),
            "the new certificate is not this node's"
        );
        identity.certificate = certificate.to_vec().into();
        *self.resolver.0.lock() = identity.certified_key()?.into();
        Ok(())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        self.identity.lock().save(folder)
    }

    fn verify_certificate(&self, certificate: &[u8]) -> Option<CertSubject> {
        self.verifier
            .verify_client_cert(&CertificateDer::from(certificate), &[], UnixTime::now())
            .ok()?;
        CertSubject::parse(certificate)
    }
}

pub(super) fn sign(key: &KeyPair, context: &[u8], content: Bytes) -> Result<Bytes> {
    Ok(Signed { signature: key.sign(&[context, &content].concat())?.into(), content }.encode())
}

fn is_signed_by(key: &[u8; 32], context: &[u8], Signed { content, signature }: &Signed) -> bool {
    UnparsedPublicKey::new(&ED25519, key).verify(&[context, content].concat(), signature).is_ok()
}
