//! Enrolment: one request from the joining node, and one reply from the node that holds the CA.

use std::fmt;

use bytes::Bytes;
use farspan_model::codec::{Fixed, Inline, Prefixed, Printable, Text, Varint};
use farspan_model::{NodeName, message};

pub const ALPN: &[u8] = b"farspan-enrol/1";

message! {
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub enum EnrolRequest {
        Join(request: JoinRequest as Inline) = 1,
        /// Asks whether a key still belongs to a member. It needs no token and changes nothing.
        Membership { name: NodeName as Text, public_key: [u8; 32] as Fixed } = 4,
        _ = "it is not a request to join",
    }

    #[derive(Debug, Clone, PartialEq, Eq)]
    pub enum EnrolReply {
        /// The joining node's certificate, in DER.
        Granted(certificate: Bytes as Prefixed) = 2,
        Refused(reason: String as Printable) = 3,
        Membership { is_member: bool as Varint } = 5,
        _ = "it is not a reply to a request to join",
    }

    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct JoinRequest {
        secret: JoinSecret as Inline,
        name: NodeName as Text,
        /// An Ed25519 key, whose private half never leaves the joining node.
        public_key: [u8; 32] as Fixed,
    }

    /// The part of a token that proves an invitation. Its `Debug` output hides it.
    #[derive(Clone, PartialEq, Eq)]
    pub struct JoinSecret(secret: [u8; 16] as Fixed);
}

impl fmt::Debug for JoinSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JoinSecret(..)")
    }
}
