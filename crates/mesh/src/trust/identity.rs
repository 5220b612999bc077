//! A node's membership of a mesh: its name, key and certificate, and the CA that it trusts.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use farspan_model::{AdvertisedAddress, NodeName};
use rcgen::KeyPair;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use x509_parser::extensions::GeneralName;

use super::sha256;

pub(super) const FILE: &str = "identity.json";
pub(super) const KEY_FILE: &str = "node.key";
/// The key with which a node joins again, until it has taken the place of the old one.
const NEXT_KEY_FILE: &str = "node.key.new";
/// A node's certificate names it under this domain, which RFC 2606 keeps out of the DNS.
const DOMAIN: &str = ".node.farspan.invalid";

pub struct NodeIdentity {
    pub name: NodeName,
    pub(crate) key: KeyPair,
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) ca: CertificateDer<'static>,
    /// This is absent on the node that holds the CA.
    pub inviter: Option<Inviter>,
}

/// The node that this one joined through, which holds the CA.
#[derive(Debug, Clone)]
pub struct Inviter {
    pub name: NodeName,
    pub addresses: Vec<AdvertisedAddress>,
    /// The ID of the invitation that this node joined by, if that was stored.
    pub invitation: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredIdentity {
    name: String,
    certificate: String,
    ca: String,
    inviter: Option<StoredInviter>,
    /// Whether the CA's roster has been written, so that its absence is a loss.
    #[serde(default)]
    has_roster: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredInviter {
    name: String,
    addresses: Vec<String>,
    invitation: Option<String>,
}

impl NodeIdentity {
    /// Loads the identity in the state `folder`, if the node has one.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let key_path = folder.join(KEY_FILE);
        let Some(stored) = farspan_state::read_json::<StoredIdentity>(&path)? else {
            return Ok(None);
        };
        let key = farspan_state::read_key(&key_path)?.with_context(|| {
            format!("{} is missing; restore it from a backup", key_path.display())
        })?;
        let mut identity =
            stored.decode(key).with_context(|| farspan_state::corrupt_message(&path))?;
        // A change of key was interrupted after the new certificate had been stored.
        if identity.certified_key().is_err()
            && let Some(next) = farspan_state::read_key(&folder.join(NEXT_KEY_FILE))?
        {
            identity.key = next;
        }
        ensure!(
            identity.certified_key().is_ok(),
            "the certificate in {} is not for the key in {}; restore both from one backup",
            path.display(),
            key_path.display()
        );
        Ok(Some(identity))
    }

    /// Whether the identity in `folder` was saved beside a roster.
    pub(super) fn has_roster(folder: &Path) -> Result<bool> {
        Ok(farspan_state::read_json::<StoredIdentity>(&folder.join(FILE))?
            .is_some_and(|stored| stored.has_roster))
    }

    /// Returns a key to rejoin with. It is stored, so an interrupted join can be repeated.
    pub(crate) fn next_key(&self, folder: &Path) -> Result<KeyPair> {
        let _lock = farspan_state::lock(folder)?;
        self.commit_key(folder)?;
        farspan_state::ensure_key(&folder.join(NEXT_KEY_FILE))
    }

    /// Replaces the old key file with the next one, if that holds this identity's key.
    pub(crate) fn commit_key(&self, folder: &Path) -> Result<()> {
        let path = folder.join(NEXT_KEY_FILE);
        if farspan_state::read_key(&path)?
            .is_some_and(|next| next.public_key_raw() == self.key.public_key_raw())
        {
            std::fs::rename(&path, folder.join(KEY_FILE))
                .with_context(|| format!("cannot rename {}", path.display()))?;
        }
        Ok(())
    }

    /// On the CA's node, the roster must have been written first.
    pub(crate) fn save(&self, folder: &Path) -> Result<()> {
        let stored = StoredIdentity {
            name: self.name.to_string(),
            certificate: BASE64_STANDARD.encode(&self.certificate),
            ca: BASE64_STANDARD.encode(&self.ca),
            inviter: self.inviter.as_ref().map(|inviter| StoredInviter {
                name: inviter.name.to_string(),
                addresses: inviter.addresses.iter().map(AdvertisedAddress::to_string).collect(),
                invitation: inviter.invitation.clone(),
            }),
            has_roster: self.inviter.is_none(),
        };
        farspan_state::write_json(&folder.join(FILE), &stored)
    }

    /// Fails unless the certificate matches the key. The chain includes the CA's certificate, since
    /// a joining node has only its fingerprint.
    pub(crate) fn certified_key(&self) -> Result<CertifiedKey> {
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(self.key.serialize_der());
        let chain = vec![self.certificate.clone(), self.ca.clone()];
        Ok(CertifiedKey::from_der(chain, key.into(), &farspan_net::tls::provider())?)
    }

    /// The start and the end of the certificate's validity.
    pub fn validity(&self) -> Option<[SystemTime; 2]> {
        CertSubject::parse(&self.certificate).map(|subject| [subject.not_before, subject.not_after])
    }

    /// The SHA-256 of the CA's certificate, which identifies the mesh.
    pub fn ca_fingerprint(&self) -> [u8; 32] {
        sha256(&self.ca)
    }
}

impl StoredIdentity {
    fn decode(self, key: KeyPair) -> Result<NodeIdentity> {
        let inviter = self.inviter.map(|StoredInviter { name, addresses, invitation }| {
            let addresses =
                addresses.iter().map(|address| address.parse()).collect::<Result<_, _>>()?;
            anyhow::Ok(Inviter { name: name.parse()?, addresses, invitation })
        });
        Ok(NodeIdentity {
            name: self.name.parse()?,
            key,
            certificate: BASE64_STANDARD.decode(self.certificate)?.into(),
            ca: BASE64_STANDARD.decode(self.ca)?.into(),
            inviter: inviter.transpose()?,
        })
    }
}

/// Loads or creates this node's key. It is stored at once, so an interrupted join can be repeated.
pub(crate) fn node_key(folder: &Path) -> Result<KeyPair> {
    let _lock = farspan_state::lock(folder)?;
    farspan_state::ensure_key(&folder.join(KEY_FILE))
}

/// The DNS name that stands for `node` in its certificate.
pub(crate) fn server_name(node: &NodeName) -> String {
    format!("{node}{DOMAIN}")
}

/// The unverified contents of a node's certificate.
pub(crate) struct CertSubject {
    pub name: NodeName,
    pub key: [u8; 32],
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl CertSubject {
    pub fn parse(certificate: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let names = &parsed.subject_alternative_name().ok()??.value.general_names;
        let name = names.iter().find_map(|name| match name {
            GeneralName::DNSName(name) => name.strip_suffix(DOMAIN)?.parse().ok(),
            _ => None,
        });
        Some(Self {
            name: name?,
            key: public_key_of(certificate)?,
            not_before: parsed.validity.not_before.to_datetime().into(),
            not_after: parsed.validity.not_after.to_datetime().into(),
        })
    }
}

pub(crate) fn public_key_of(certificate: &[u8]) -> Option<[u8; 32]> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    parsed.public_key().subject_public_key.data.as_ref().try_into().ok()
}
