//! What every node comes to know: each member's notice, and the CA's revocations. Both are signed,
//! so it does not matter who passes them on.

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, encoded};
use farspan_model::{AdvertisedAddress, Generation, NodeName};

/// With the longest names and addresses, a notice then still fits one message.
pub const MAX_LINKS: usize = 768;
pub const MAX_ADDRESSES: usize = 16;

const FLAG_TRANSIT: u64 = 1;

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Advertisement {
    pub name: NodeName,
    /// The highest replaces all others.
    pub serial: u64,
    pub generation: Generation,
    pub is_transit: bool,
    /// In DER. Its key signs the notice.
    pub certificate: Bytes,
    pub addresses: Vec<AdvertisedAddress>,
    /// The nodes that it has a working trunk to, and what each costs.
    pub links: Vec<(NodeName, u32)>,
}

/// The CA's word that a key belongs to no member.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Revocation {
    pub name: NodeName,
    pub key: [u8; 32],
}

/// An encoded notice or revocation, and an Ed25519 signature of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Signed {
    pub content: Bytes,
    pub signature: Bytes,
}

impl Advertisement {
    /// It precedes the content in what is signed, so that a signature has this one meaning.
    pub const CONTEXT: &[u8] = b"farspan notice\0";

    pub fn encode(&self) -> Bytes {
        encoded(|out| {
            self.generation.encode(out.text(&self.name).varint(self.serial));
            out.varint(u64::from(self.is_transit) * FLAG_TRANSIT).bytes(&self.certificate);
            out.texts(&self.addresses).varint(self.links.len() as u64);
            self.links.iter().for_each(|(name, cost)| _ = out.text(name).varint((*cost).into()));
        })
    }

    pub fn decode(content: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(content);
        Ok(Self {
            name: fields.text()?,
            serial: fields.varint()?,
            generation: Generation::decode(fields)?,
            is_transit: fields.varint()? & FLAG_TRANSIT != 0,
            certificate: fields.bytes()?,
            // A later version may have more kinds of address.
            addresses: fields
                .list(MAX_ADDRESSES, WireReader::text::<String>)?
                .iter()
                .flat_map(|text| text.parse())
                .collect(),
            links: fields.list(MAX_LINKS, |link| {
                Ok((link.text()?, link.varint()?.try_into().unwrap_or(u32::MAX)))
            })?,
        })
    }
}

impl Revocation {
    pub const CONTEXT: &[u8] = b"farspan revocation\0";

    pub fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.name).array(&self.key))
    }

    pub fn decode(content: Bytes) -> Result<Self, Malformed> {
        let mut fields = WireReader(content);
        Ok(Self { name: fields.text()?, key: fields.array()? })
    }
}

impl Signed {
    pub fn encode(&self) -> Bytes {
        encoded(|out| _ = out.bytes(&self.content).bytes(&self.signature))
    }

    pub fn decode(signed: Bytes) -> Result<Self, Malformed> {
        let mut fields = WireReader(signed);
        Ok(Self { content: fields.bytes()?, signature: fields.bytes()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_notice_fits_a_message_and_every_cut_of_it_is_noticed() {
        let name: NodeName = "n".repeat(63).parse().unwrap();
        let address =
            format!("wss://{name}.{name}.{name}.{}:65535/{}", "n".repeat(61), "p".repeat(199));
        let notice = Advertisement {
            name: name.clone(),
            serial: 1 << 61,
            generation: Generation { run: u64::MAX, number: 7 },
            is_transit: true,
            certificate: vec![1; 1000].into(),
            addresses: vec![address.parse().unwrap(); MAX_ADDRESSES],
            links: vec![(name, u32::MAX); MAX_LINKS],
        };
        let content = notice.encode();
        assert!(content.len() + 100 < crate::proto::frame::MAX_PAYLOAD);
        assert!(
            (0..content.len())
                .step_by(97)
                .all(|cut| Advertisement::decode(content.slice(..cut)).is_err())
        );
        assert_eq!(
            Advertisement::decode([&content[..], b"later fields"].concat().into()),
            Ok(notice)
        );
    }
}
