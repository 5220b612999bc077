//! A running node's identity: what it shows and signs, and how it checks what others have signed.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use bytes::Bytes;
use farspan_transport::carrier::{ClientTls, ServerTls};
use farspan_wire::gossip::{Notice, Revocation, Signed};
use parking_lot::Mutex;
use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

use super::identity::key_in;
use super::tls::{self, Own};
use super::{Identity, Subject};

pub(crate) struct Credentials {
    pub client: ClientTls,
    pub server: ServerTls,
    identity: Mutex<Identity>,
    own: Arc<Own>,
    verifier: Arc<dyn ClientCertVerifier>,
    ca_key: [u8; 32],
}

impl Credentials {
    pub fn new(identity: Identity) -> Result<Self> {
        let own = Arc::new(Own(Arc::new(identity.certified()?).into()));
        Ok(Self {
            client: tls::client(&identity, own.clone())?,
            server: tls::server(&identity, own.clone())?,
            verifier: tls::verifier(&identity)?,
            ca_key: key_in(&identity.ca).context("the CA's certificate is damaged")?,
            identity: identity.into(),
            own,
        })
    }

    pub fn certificate(&self) -> Bytes {
        self.identity.lock().certificate.to_vec().into()
    }

    pub fn sign(&self, notice: &Notice) -> Result<Bytes> {
        sign(&self.identity.lock().key, Notice::CONTEXT, notice.encode())
    }

    /// The key that signed `notice`, if that is the member's which it names.
    pub fn signer(&self, notice: &Notice, signed: &Signed) -> Option<[u8; 32]> {
        let Subject { name, key, .. } = self.member(&notice.certificate)?;
        (name == notice.name && is_signed_by(&key, Notice::CONTEXT, signed)).then_some(key)
    }

    pub fn is_the_cas(&self, revocation: &Signed) -> bool {
        is_signed_by(&self.ca_key, Revocation::CONTEXT, revocation)
    }

    /// Shows a renewed certificate from now on.
    pub fn replace(&self, certificate: &[u8]) -> Result<()> {
        let subject = self
            .member(certificate)
            .context("the new certificate is not valid here; is this node's clock right?")?;
        let mut identity = self.identity.lock();
        ensure!(
            subject.name == identity.name && key_in(&identity.certificate) == Some(subject.key),
            "the new certificate is not this node's"
        );
        identity.certificate = certificate.to_vec().into();
        *self.own.0.lock() = identity.certified()?.into();
        Ok(())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        self.identity.lock().save(folder)
    }

    fn member(&self, certificate: &[u8]) -> Option<Subject> {
        self.verifier
            .verify_client_cert(&CertificateDer::from(certificate), &[], UnixTime::now())
            .ok()?;
        Subject::of(certificate)
    }
}

pub(super) fn sign(key: &KeyPair, context: &[u8], content: Bytes) -> Result<Bytes> {
    Ok(Signed { signature: key.sign(&[context, &content].concat())?.into(), content }.encode())
}

fn is_signed_by(key: &[u8; 32], context: &[u8], Signed { content, signature }: &Signed) -> bool {
    UnparsedPublicKey::new(&ED25519, key).verify(&[context, content].concat(), signature).is_ok()
}
