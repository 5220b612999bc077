//! What is flooded to every node: each member's link-state advertisement, and the CA's
//! revocations. Both are signed, so any node may pass them on.

use bytes::Bytes;
use farspan_model::codec::{
    Decoded, Fixed, Flag, Inline, List, Message, Prefixed, Text, Trailing, Varint,
};
use farspan_model::{AdvertisedAddress, Generation, NodeName, formats, message};

/// With these limits, an advertisement with the longest names and addresses fits one message.
pub const MAX_LINKS: usize = 768;
pub const MAX_ADDRESSES: usize = 16;

message! {
    /// A node's description of itself and its links.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct Advertisement {
        name: NodeName as Text,
        /// The advertisement with the highest serial replaces all others of the node.
        serial: u64 as Varint,
        generation: Generation as Inline,
        is_transit: bool as Flag,
        /// The node's certificate in DER, whose key signs the advertisement.
        certificate: Bytes as Prefixed,
        addresses: Vec<AdvertisedAddress> as KnownAddresses,
        /// The cost of the node's live trunk to each of its neighbours.
        links: Vec<(NodeName, u32)> as List<(Text, Varint), MAX_LINKS>,
        /// Each address is on another uplink, so a node that dials should use them all.
        is_multihomed: bool as Trailing<Flag>,
    }

    /// The CA's statement that a key belongs to no member.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct Revocation {
        name: NodeName as Text,
        key: [u8; 32] as Fixed,
    }

    /// An encoded advertisement or revocation, with its Ed25519 signature.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct Signed {
        content: Bytes as Prefixed,
        signature: Bytes as Prefixed,
    }
}

impl Advertisement {
    /// The signature covers this prefix, so that it is valid for no other kind of content.
    pub const CONTEXT: &[u8] = b"farspan notice\0";
}

impl Revocation {
    pub const CONTEXT: &[u8] = b"farspan revocation\0";
}

impl Signed {
    /// Decodes the content of an encoded `Signed` without checking its signature.
    pub fn peek<T: Message>(signed: &Bytes) -> Decoded<T> {
        T::decode(Self::decode(signed.clone())?.content)
    }
}

/// A list of addresses that skips those it cannot parse, since a later version may add kinds.
struct KnownAddresses;

formats! {
    Vec<AdvertisedAddress> as KnownAddresses {
        write(addresses, out) => out.list(addresses, Text::write),
        read(input) => {
            let texts: Vec<String> = input.list(MAX_ADDRESSES, Text::read)?;
            Ok(texts.iter().flat_map(|text| text.parse()).collect())
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_advertisement_fits_a_message() {
        let name: NodeName = "n".repeat(63).parse().unwrap();
        let address =
            format!("wss://{name}.{name}.{name}.{}:65535/{}", "n".repeat(61), "p".repeat(199));
        let advertisement = Advertisement {
            name: name.clone(),
            serial: 1 << 61,
            generation: Generation { run: u64::MAX, number: 7 },
            is_transit: true,
            certificate: vec![1; 1000].into(),
            addresses: vec![address.parse().unwrap(); MAX_ADDRESSES],
            links: vec![(name, u32::MAX); MAX_LINKS],
            is_multihomed: true,
        };
        let content = advertisement.encode();
        assert!(content.len() + 100 < crate::proto::frame::MAX_PAYLOAD);
        assert_eq!(Advertisement::decode(content), Ok(advertisement));
    }
}
