//! What this node has heard of the mesh: the newest notice of each member, and every revocation.
//! Only what is rightly signed gets on the board. It is stored, so that a node which starts while
//! the CA's node is down still knows whom to dial and whom to refuse.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use farspan_logic::routing::{Advert, Map};
use farspan_model::{Advertised, NodeName};
use farspan_wire::gossip::{Notice, Revocation, Signed};
use farspan_wire::trunk::{Frame, Generation};
use serde::{Deserialize, Serialize};

use crate::trust::Credentials;

const FILE: &str = "mesh.json";

#[derive(Default)]
pub(crate) struct Board {
    pub map: Map,
    /// Rises whenever the map changes.
    pub version: u64,
    pub notices: BTreeMap<NodeName, Pinned>,
    revoked: BTreeMap<[u8; 32], Bytes>,
    pub is_unsaved: bool,
    /// How many frames have needed their signatures checked.
    pub checked: u64,
}

pub(crate) struct Pinned {
    pub addresses: Vec<Advertised>,
    pub serial: u64,
    pub generation: Generation,
    key: [u8; 32],
    signed: Bytes,
}

/// Later news on a topic replaces what still waits to be sent.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    Revocation([u8; 32], NodeName),
    Notice(NodeName),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Stored {
    /// The frames of the trunk protocol, in base64.
    frames: Vec<String>,
}

/// The members that the node with this state folder knew when it last ran.
pub fn stored_names(folder: &Path) -> Result<Vec<NodeName>> {
    let name = |frame| match frame {
        Frame::Notice(signed) => {
            Some(Signed::decode(signed).and_then(|it| Notice::decode(it.content)).ok()?.name)
        }
        _ => None,
    };
    Ok(Stored::load(folder)?.frames().filter_map(name).collect())
}

impl Board {
    /// Returns the topic of `frame` if it is news, and true.
    pub fn pin(&mut self, credentials: &Credentials, frame: &Frame) -> Option<Topic> {
        match frame {
            Frame::Notice(signed) => self.pin_notice(credentials, signed),
            Frame::Revocation(signed) => self.pin_revocation(credentials, signed),
            _ => None,
        }
    }

    pub fn is_revoked(&self, key: &[u8; 32]) -> bool {
        self.revoked.contains_key(key)
    }

    /// Everything, for a new neighbour.
    pub fn all(&self) -> impl Iterator<Item = (Topic, Frame)> {
        let revocations = self.revoked.iter().filter_map(|(key, signed)| {
            let name = Signed::decode(signed.clone())
                .and_then(|it| Revocation::decode(it.content))
                .ok()?
                .name;
            Some((Topic::Revocation(*key, name), Frame::Revocation(signed.clone())))
        });
        revocations.chain(
            self.notices
                .iter()
                .map(|(name, it)| (Topic::Notice(name.clone()), Frame::Notice(it.signed.clone()))),
        )
    }

    /// What to store, if members or their addresses have changed. Links are not worth a write.
    pub fn take_unsaved(&mut self) -> Option<Stored> {
        let frames =
            || self.all().map(|(_, frame)| BASE64_STANDARD.encode(frame.into_message())).collect();
        let stored = self.is_unsaved.then(|| Stored { frames: frames() });
        self.is_unsaved = false;
        stored
    }

    fn pin_notice(&mut self, credentials: &Credentials, raw: &Bytes) -> Option<Topic> {
        let signed = Signed::decode(raw.clone()).ok()?;
        let notice = Notice::decode(signed.content.clone())
            .ok()
            .filter(|it| self.map.is_news(&it.name, it.serial))?;
        self.checked += 1;
        let key = credentials.signer(&notice, &signed).filter(|key| !self.is_revoked(key))?;
        let Notice { name, serial, generation, is_transit, addresses, links, .. } = notice;
        self.is_unsaved |= self
            .notices
            .get(&name)
            .is_none_or(|old| old.addresses != addresses || old.generation != generation);
        self.map.insert(
            name.clone(),
            Advert { serial, is_transit, links: links.into_iter().collect() },
        );
        self.notices.insert(
            name.clone(),
            Pinned { addresses, serial, generation, key, signed: raw.to_vec().into() },
        );
        self.version += 1;
        Some(Topic::Notice(name))
    }

    fn pin_revocation(&mut self, credentials: &Credentials, raw: &Bytes) -> Option<Topic> {
        let signed = Signed::decode(raw.clone()).ok()?;
        let Revocation { name, key } = Revocation::decode(signed.content.clone()).ok()?;
        self.checked += u64::from(!self.is_revoked(&key));
        if self.is_revoked(&key) || !credentials.is_the_cas(&signed) {
            return None;
        }
        if self.notices.get(&name).is_some_and(|notice| notice.key == key) {
            self.notices.remove(&name);
            self.map.remove(&name);
        }
        self.revoked.insert(key, raw.to_vec().into());
        (self.version, self.is_unsaved) = (self.version + 1, true);
        Some(Topic::Revocation(key, name))
    }
}

impl Stored {
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(farspan_store::read_json(&folder.join(FILE))?.unwrap_or_default())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        farspan_store::write_json(&folder.join(FILE), self)
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        self.frames.iter().filter_map(|text| {
            Frame::decode(&mut BASE64_STANDARD.decode(text).ok()?.into()).ok()?
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use farspan_wire::enrol::{Reply, Request};
    use rcgen::PublicKeyData;

    use super::*;
    use crate::trust::{Authority, Identity, node_key};

    /// The CA, and the credentials of `ams` and `fra`.
    fn mesh(folder: &Path) -> (Authority, [Credentials; 2]) {
        let founder = Authority::found(folder, "hub".parse().unwrap()).unwrap();
        let authority = Authority::load(folder, &founder).unwrap().unwrap();
        let expires = SystemTime::now() + Duration::from_secs(600);
        let secret = authority.invite("*".parse().unwrap(), 2, expires, Vec::new()).unwrap().secret;
        let members = ["ams", "fra"].map(|name| {
            let (key, name) =
                (node_key(&folder.join(name)).unwrap(), name.parse::<NodeName>().unwrap());
            let request = Request {
                secret: secret.clone(),
                name: name.clone(),
                public_key: key.der_bytes().try_into().unwrap(),
            };
            let Reply::Granted(certificate) = authority.answer(&request).unwrap() else { panic!() };
            let (certificate, ca) = (certificate.to_vec().into(), founder.ca.clone());
            Credentials::new(Identity { name, key, certificate, ca, inviter: None }).unwrap()
        });
        (authority, members)
    }

    fn of_ams(serial: u64, certificate: &Credentials, signer: &Credentials) -> Frame {
        let notice = Notice {
            name: "ams".parse().unwrap(),
            serial,
            generation: Generation { run: 1, number: 1 },
            is_transit: true,
            certificate: certificate.certificate(),
            addresses: Vec::new(),
            links: Vec::new(),
        };
        Frame::Notice(signer.sign(&notice).unwrap())
    }

    #[test]
    fn nobody_speaks_for_another_or_for_the_ca_and_nothing_old_comes_back() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [(authority, [ams, fra]), (other_ca, [stranger, _])] =
            folders.each_ref().map(|it| mesh(it.path()));
        let mut board = Board::default();
        let mut pins = |frame| board.pin(&fra, &frame).is_some();
        for [certificate, signer] in [[&ams, &fra], [&fra, &fra], [&stranger, &stranger]] {
            assert!(!pins(of_ams(9, certificate, signer)));
        }
        assert_eq!(
            [2, 2, 1, 3].map(|serial| pins(of_ams(serial, &ams, &ams))),
            [true, false, false, true]
        );

        let revoked = [other_ca, authority].map(|ca| {
            ca.revoke(&"ams".parse().unwrap()).unwrap();
            pins(Frame::Revocation(ca.revocations().unwrap().remove(0)))
        });
        assert_eq!(revoked, [false, true]);
        assert!(!pins(of_ams(4, &ams, &ams)) && board.notices.is_empty());
    }
}
