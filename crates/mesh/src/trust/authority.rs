//! The mesh's CA, on the node that founded it. Only commands and the CA's own process load it, and
//! never the process that faces the network. They share it through the state folder alone, so an
//! invitation works whether or not the node was running.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use farspan_model::codec::Message;
use farspan_model::units::unix_seconds;
use farspan_model::{AdvertisedAddress, NamePattern, NodeName};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;

use super::roster::Roster;
use super::{NodeIdentity, OpenInvitation, identity, node_key, server_name};
use crate::link_state::{StoredLsdb, stored_names};
use crate::proto::enrol::{EnrolReply, JoinRequest, JoinSecret};
use crate::proto::gossip::Revocation;
use crate::proto::token::JoinToken;

const KEY_FILE: &str = "ca.key";
const ROSTER_FILE: &str = "roster.json";
const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 30 * 365;
/// A node renews after a third of this, so it can be cut off from the CA's node for the rest.
const NODE_DAYS: u32 = 3 * 365;

pub struct MeshCa {
    folder: PathBuf,
    name: NodeName,
    node_key: Vec<u8>,
    fingerprint: [u8; 32],
    issuer: Issuer<'static, KeyPair>,
}

impl MeshCa {
    /// The files of the state folder that the process which faces the network may not read.
    pub const PRIVATE_FILES: [&str; 2] = [KEY_FILE, ROSTER_FILE];
    /// The files that this process may read but not change, since they identify the CA's node.
    pub const READ_ONLY_FILES: [&str; 2] = [identity::FILE, identity::KEY_FILE];

    /// Founds a mesh in the state `folder`, with this node as its first member.
    pub fn init(folder: &Path, name: NodeName) -> Result<NodeIdentity> {
        let key = node_key(folder)?;
        let _lock = farspan_state::lock(folder)?;
        if !folder.join(ROSTER_FILE).exists() {
            ensure!(!folder.join(KEY_FILE).exists(), missing_roster(folder));
            farspan_state::write_json(&folder.join(ROSTER_FILE), &Roster::default())?;
        }
        let ca_key = farspan_state::ensure_key(&folder.join(KEY_FILE))?;
        let ca = ca_params().self_signed(&ca_key)?.der().clone();
        let certificate = issue_certificate(&Issuer::new(ca_params(), ca_key), &name, &key)?;
        let identity = NodeIdentity { name, key, certificate, ca, inviter: None };
        identity.save(folder)?;
        Ok(identity)
    }

    /// Whether the node with this state `folder` holds the CA. The CA's key is not read.
    pub fn exists_in(folder: &Path) -> Result<bool> {
        Ok(folder.join(KEY_FILE).exists()
            && NodeIdentity::load(folder)?.is_some_and(|identity| identity.inviter.is_none()))
    }

    /// Loads the CA, if this is the node that holds it.
    pub fn load(folder: &Path, identity: &NodeIdentity) -> Result<Option<Self>> {
        if identity.inviter.is_some() {
            return Ok(None);
        }
        Ok(farspan_state::read_key(&folder.join(KEY_FILE))?.map(|key| Self {
            folder: folder.into(),
            name: identity.name.clone(),
            node_key: identity.key.public_key_raw().into(),
            fingerprint: identity.ca_fingerprint(),
            issuer: Issuer::new(ca_params(), key),
        }))
    }

    /// Makes a token for `uses` nodes, which will look for this node at `addresses`.
    pub fn invite(
        &self,
        names: NamePattern,
        uses: u32,
        expires: SystemTime,
        addresses: Vec<AdvertisedAddress>,
    ) -> Result<JoinToken> {
        let is_local = names == NamePattern::Exact(self.name.clone());
        ensure!(!is_local, "{names} is this node's own name; invite another");
        let secret = JoinSecret(farspan_net::random());
        let now = unix_seconds(SystemTime::now());
        self.edit(|roster| roster.invite(now, &secret, &names, uses, unix_seconds(expires)))?;
        let inviter = self.name.clone();
        Ok(JoinToken { ca_fingerprint: self.fingerprint, secret, inviter, names, addresses })
    }

    pub fn invitations(&self) -> Result<Vec<OpenInvitation>> {
        Ok(self.roster()?.open_invitations(unix_seconds(SystemTime::now())))
    }

    /// Cancels an invitation. The members that have joined by it stay. This is idempotent.
    pub fn cancel(&self, id: &str) -> Result<()> {
        // The ID is not shown, since a token may have been pasted in its place.
        let exists = self.edit(|roster| roster.cancel(id))?;
        ensure!(exists, "no invitation has that ID; `farspan mesh invites` lists them");
        Ok(())
    }

    /// Fails if the roster is lost or damaged, and otherwise ensures that a later loss is noticed.
    pub fn verify_roster(&self) -> Result<()> {
        self.roster()?;
        // A full disk must not keep the node from starting. The next start or change tries again.
        let _ = self.edit(|_| ());
        Ok(())
    }

    /// The nodes that have joined.
    pub fn members(&self) -> Result<Vec<NodeName>> {
        Ok(self.roster()?.members().collect())
    }

    /// Answers a joining node. The use of the token is on disk before the certificate exists.
    pub fn enrol(&self, request: &JoinRequest) -> Result<EnrolReply> {
        if request.public_key[..] == self.node_key {
            return Ok(EnrolReply::Refused("that key is the inviting node's own".into()));
        } else if request.name == self.name {
            let name = &self.name;
            return Ok(EnrolReply::Refused(format!("{name} is the inviting node's own name")));
        }
        let now = unix_seconds(SystemTime::now());
        if let Err(refusal) = self.edit(|roster| roster.redeem(now, request))? {
            return Ok(EnrolReply::Refused(refusal.to_string()));
        }
        let certificate =
            issue_certificate(&self.issuer, &request.name, &Ed25519PublicKey(&request.public_key))?;
        Ok(EnrolReply::Granted(certificate.to_vec().into()))
    }

    /// Issues a new certificate for the key that `name` is known by, which is useful only to that
    /// key's holder. This node's own certificate is also stored.
    pub fn renew(&self, name: &NodeName) -> Result<Vec<u8>> {
        if *name != self.name {
            let key = self.key_of(name)?.with_context(|| format!("{name} is no member"))?;
            return Ok(issue_certificate(&self.issuer, name, &Ed25519PublicKey(&key))?.to_vec());
        }
        let _lock = farspan_state::lock(&self.folder)?;
        self.store_roster(&self.roster()?)?;
        let mut identity = self.identity()?;
        identity.certificate = issue_certificate(&self.issuer, name, &identity.key)?;
        identity.save(&self.folder)?;
        Ok(identity.certificate.to_vec())
    }

    pub fn key_of(&self, name: &NodeName) -> Result<Option<[u8; 32]>> {
        Ok(self.roster()?.key_of(name))
    }

    /// Revokes the key of `name`. This is idempotent.
    pub fn revoke(&self, name: &NodeName) -> Result<()> {
        ensure!(*name != self.name, "{name} holds the mesh's CA, and cannot be revoked");
        let has_joined = self.edit(|roster| roster.revoke(name))?;
        ensure!(has_joined, "no node called {name} has joined; `farspan mesh nodes` lists them");
        Ok(())
    }

    /// Every revocation so far, signed.
    pub fn revocations(&self) -> Result<Vec<bytes::Bytes>> {
        self.roster()?
            .revoked()
            .map(|revocation| {
                super::sign(self.issuer.key(), Revocation::CONTEXT, revocation.encode())
            })
            .collect()
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> Result<T> {
        let _lock = farspan_state::lock(&self.folder)?;
        let mut roster = self.roster()?;
        let before = roster.clone();
        let outcome = change(&mut roster);
        if roster != before || !NodeIdentity::has_roster(&self.folder)? {
            self.store_roster(&roster)?;
        }
        Ok(outcome)
    }

    fn store_roster(&self, roster: &Roster) -> Result<()> {
        farspan_state::write_json(&self.folder.join(ROSTER_FILE), roster)?;
        if !NodeIdentity::has_roster(&self.folder)? {
            self.identity()?.save(&self.folder)?;
        }
        Ok(())
    }

    /// Without `has_roster`, a roster may never have existed. Any other absence is a loss.
    fn roster(&self) -> Result<Roster> {
        if let Some(roster) = farspan_state::read_json(&self.folder.join(ROSTER_FILE))? {
            return Ok(roster);
        }
        let was_written = NodeIdentity::has_roster(&self.folder)? || self.knows_other_nodes();
        ensure!(!was_written, missing_roster(&self.folder));
        Ok(Roster::default())
    }

    fn knows_other_nodes(&self) -> bool {
        stored_names(&self.folder).is_ok_and(|names| names.iter().any(|name| *name != self.name))
            || StoredLsdb::load(&self.folder).is_ok_and(|stored| stored.revocations().count() > 0)
    }

    fn identity(&self) -> Result<NodeIdentity> {
        let path = self.folder.join(identity::FILE);
        NodeIdentity::load(&self.folder)?
            .with_context(|| format!("{} is missing; restore it from a backup", path.display()))
    }
}

fn missing_roster(folder: &Path) -> String {
    format!(
        "{} is missing, and with it the list of members and revoked keys; put it back from a \
         backup with `farspan restore FILE`, or move {KEY_FILE} out of that folder to run on \
         without admitting, renewing or revoking nodes",
        folder.join(ROSTER_FILE).display()
    )
}

struct Ed25519PublicKey<'a>(&'a [u8; 32]);

impl PublicKeyData for Ed25519PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

/// This common name is the issuer of every stored certificate, and must never change.
fn ca_params() -> CertificateParams {
    let mut params = params("farspan mesh CA", CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![
        KeyUsagePurpose::KeyCertSign,
        KeyUsagePurpose::CrlSign,
        KeyUsagePurpose::DigitalSignature,
    ];
    params
}

fn issue_certificate(
    issuer: &Issuer<'_, KeyPair>,
    name: &NodeName,
    key: &impl PublicKeyData,
) -> Result<CertificateDer<'static>> {
    let mut params = params(name.as_str(), NODE_DAYS);
    params.subject_alt_names = vec![rcgen::SanType::DnsName(server_name(name).try_into()?)];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(params.signed_by(key, issuer)?.der().clone())
}

fn params(common_name: &str, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // The certificate is valid from yesterday, for peers whose clocks are behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params
}
