//! The link-state database: the newest advertisement of each member, and every revocation. Only
//! frames with a valid signature enter it. It is stored, so that a node which starts while the CA's
//! node is down still knows whom to dial and whom to refuse.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use farspan_model::codec::{Malformed, Message};
use farspan_model::{AdvertisedAddress, Generation, NodeName};
use serde::{Deserialize, Serialize};

use crate::proto::frame::ControlFrame;
use crate::proto::gossip::{Advertisement, Revocation, Signed};
use crate::proto::routing::{LinkState, Topology};
use crate::trust::NodeCredentials;

const FILE: &str = "mesh.json";

#[derive(Default)]
pub(crate) struct LinkStateDb {
    pub topology: Topology,
    /// This rises whenever the topology changes.
    pub version: u64,
    pub advertisements: BTreeMap<NodeName, LsdbEntry>,
    revoked: BTreeMap<[u8; 32], Bytes>,
    pub is_dirty: bool,
}

pub(crate) struct LsdbEntry {
    pub addresses: Vec<AdvertisedAddress>,
    pub is_multihomed: bool,
    pub serial: u64,
    pub generation: Generation,
    key: [u8; 32],
    signed: Bytes,
}

/// The subject of a gossip frame. A later frame on a subject replaces one that is still queued.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GossipKey {
    Revocation([u8; 32], NodeName),
    Advertisement(NodeName),
}

pub(crate) enum Rejected {
    /// The frame is old or malformed, which costs no check of a signature.
    Ignored,
    /// The signature or the certificate is not valid, or the key is revoked.
    NotAuthentic,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredLsdb {
    /// The frames of the trunk protocol, in base64.
    frames: Vec<String>,
}

/// The members that the node with this state folder knew when it last ran.
pub fn stored_names(folder: &Path) -> Result<Vec<NodeName>> {
    let name = |frame| match frame {
        ControlFrame::Advertisement(signed) => {
            Some(Signed::peek::<Advertisement>(&signed).ok()?.name)
        }
        _ => None,
    };
    Ok(StoredLsdb::load(folder)?.frames().filter_map(name).collect())
}

impl LinkStateDb {
    /// Stores `frame` if it is new and authentic.
    pub fn insert(
        &mut self,
        credentials: &NodeCredentials,
        frame: &ControlFrame,
    ) -> Result<GossipKey, Rejected> {
        match frame {
            ControlFrame::Advertisement(signed) => self.insert_advertisement(credentials, signed),
            ControlFrame::Revocation(signed) => self.insert_revocation(credentials, signed),
            _ => Err(Rejected::Ignored),
        }
    }

    pub fn is_revoked(&self, key: &[u8; 32]) -> bool {
        self.revoked.contains_key(key)
    }

    /// Every frame in the database, for a new neighbour.
    pub fn all(&self) -> impl Iterator<Item = (GossipKey, ControlFrame)> {
        let revocations = self.revoked.iter().filter_map(|(key, signed)| {
            let name = Signed::peek::<Revocation>(signed).ok()?.name;
            Some((GossipKey::Revocation(*key, name), ControlFrame::Revocation(signed.clone())))
        });
        revocations.chain(self.advertisements.iter().map(|(name, entry)| {
            let frame = ControlFrame::Advertisement(entry.signed.clone());
            (GossipKey::Advertisement(name.clone()), frame)
        }))
    }

    /// Returns the database for storing, if members or their addresses have changed. A change of
    /// links alone is not worth a write.
    pub fn take_dirty(&mut self) -> Option<StoredLsdb> {
        let frames =
            || self.all().map(|(_, frame)| BASE64_STANDARD.encode(frame.encode())).collect();
        let stored = self.is_dirty.then(|| StoredLsdb { frames: frames() });
        self.is_dirty = false;
        stored
    }

    fn insert_advertisement(
        &mut self,
        credentials: &NodeCredentials,
        raw: &Bytes,
    ) -> Result<GossipKey, Rejected> {
        let signed = Signed::decode(raw.clone())?;
        let advertisement = Advertisement::decode(signed.content.clone())?;
        if !self.topology.is_newer(&advertisement.name, advertisement.serial) {
            return Err(Rejected::Ignored);
        }
        let key = credentials.verify_advertisement(&advertisement, &signed);
        let key = key.filter(|key| !self.is_revoked(key)).ok_or(Rejected::NotAuthentic)?;
        let Advertisement {
            name,
            serial,
            generation,
            is_transit,
            addresses,
            links,
            is_multihomed,
            ..
        } = advertisement;
        let old = self.advertisements.get(&name);
        self.is_dirty |=
            old.is_none_or(|old| old.addresses != addresses || old.generation != generation);
        let links = links.into_iter().collect();
        self.topology.insert(name.clone(), LinkState { serial, is_transit, links });
        let entry = LsdbEntry {
            addresses,
            is_multihomed,
            serial,
            generation,
            key,
            signed: raw.to_vec().into(),
        };
        self.advertisements.insert(name.clone(), entry);
        self.version += 1;
        Ok(GossipKey::Advertisement(name))
    }

    fn insert_revocation(
        &mut self,
        credentials: &NodeCredentials,
        raw: &Bytes,
    ) -> Result<GossipKey, Rejected> {
        let signed = Signed::decode(raw.clone())?;
        let Revocation { name, key } = Revocation::decode(signed.content.clone())?;
        if self.is_revoked(&key) {
            return Err(Rejected::Ignored);
        } else if !credentials.verify_revocation(&signed) {
            return Err(Rejected::NotAuthentic);
        }
        if self.advertisements.get(&name).is_some_and(|entry| entry.key == key) {
            self.advertisements.remove(&name);
            self.topology.remove(&name);
        }
        self.revoked.insert(key, raw.to_vec().into());
        self.version += 1;
        self.is_dirty = true;
        Ok(GossipKey::Revocation(key, name))
    }
}

impl From<Malformed> for Rejected {
    fn from(_: Malformed) -> Self {
        Self::Ignored
    }
}

impl StoredLsdb {
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(farspan_state::read_json(&folder.join(FILE))?.unwrap_or_default())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        farspan_state::write_json(&folder.join(FILE), self)
    }

    pub fn revocations(&self) -> impl Iterator<Item = ControlFrame> {
        self.frames().filter(|frame| matches!(frame, ControlFrame::Revocation(_)))
    }

    pub fn frames(&self) -> impl Iterator<Item = ControlFrame> {
        self.frames
            .iter()
            .filter_map(|text| ControlFrame::decode(BASE64_STANDARD.decode(text).ok()?.into()).ok())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use rcgen::PublicKeyData;

    use super::*;
    use crate::proto::enrol::{EnrolReply, JoinRequest};
    use crate::trust::{MeshCa, NodeIdentity, node_key};

    /// Returns the CA and the credentials of `ams` and `fra`.
    fn mesh(folder: &Path) -> (MeshCa, [NodeCredentials; 2]) {
        let founder = MeshCa::init(folder, "hub".parse().unwrap()).unwrap();
        let ca = MeshCa::load(folder, &founder).unwrap().unwrap();
        let expires = SystemTime::now() + Duration::from_secs(600);
        let secret = ca.invite("*".parse().unwrap(), 2, expires, Vec::new()).unwrap().secret;
        let members = ["ams", "fra"].map(|name| {
            let key = node_key(&folder.join(name)).unwrap();
            let name = name.parse::<NodeName>().unwrap();
            let request = JoinRequest {
                secret: secret.clone(),
                name: name.clone(),
                public_key: key.der_bytes().try_into().unwrap(),
            };
            let EnrolReply::Granted(certificate) = ca.enrol(&request).unwrap() else { panic!() };
            let certificate = certificate.to_vec().into();
            let ca = founder.ca.clone();
            NodeCredentials::new(NodeIdentity { name, key, certificate, ca, inviter: None })
                .unwrap()
        });
        (ca, members)
    }

    fn of_ams(
        serial: u64,
        certificate: &NodeCredentials,
        signer: &NodeCredentials,
    ) -> ControlFrame {
        let advertisement = Advertisement {
            name: "ams".parse().unwrap(),
            serial,
            generation: Generation { run: 1, number: 1 },
            is_transit: true,
            certificate: certificate.certificate(),
            addresses: Vec::new(),
            links: Vec::new(),
            is_multihomed: false,
        };
        ControlFrame::Advertisement(signer.sign(&advertisement).unwrap())
    }

    #[test]
    fn nobody_speaks_for_another_or_for_the_ca_and_nothing_old_comes_back() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [(ca, [ams, fra]), (other_ca, [stranger, _])] =
            folders.each_ref().map(|folder| mesh(folder.path()));
        let mut lsdb = LinkStateDb::default();
        let mut accepts = |frame| lsdb.insert(&fra, &frame).is_ok();
        for [certificate, signer] in [[&ams, &fra], [&fra, &fra], [&stranger, &stranger]] {
            assert!(!accepts(of_ams(9, certificate, signer)));
        }
        assert_eq!(
            [2, 2, 1, 3].map(|serial| accepts(of_ams(serial, &ams, &ams))),
            [true, false, false, true]
        );

        let revoked = [other_ca, ca].map(|ca| {
            ca.revoke(&"ams".parse().unwrap()).unwrap();
            accepts(ControlFrame::Revocation(ca.revocations().unwrap().remove(0)))
        });
        assert_eq!(revoked, [false, true]);
        assert!(!accepts(of_ams(4, &ams, &ams)) && lsdb.advertisements.is_empty());
    }
}
