//! Enrolment: one request from the joiner, and one reply from the node that holds the CA.

use std::fmt;

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, WireWriter};
use farspan_model::{NodeName, printable};

pub const ALPN: &[u8] = b"farspan-enrol/1";

const REQUEST: u64 = 1;
const GRANTED: u64 = 2;
const REFUSED: u64 = 3;
const MEMBERSHIP_REQUEST: u64 = 4;
const MEMBERSHIP_REPLY: u64 = 5;

/// The part of a token that proves an invitation. It never prints.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinSecret(pub [u8; 16]);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JoinRequest {
    pub secret: JoinSecret,
    pub name: NodeName,
    /// An Ed25519 key. Its private half never leaves the joiner.
    pub public_key: [u8; 32],
}

/// Asks whether a key is still that member's. It needs no token, and changes nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MembershipRequest {
    pub name: NodeName,
    pub public_key: [u8; 32],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EnrolReply {
    /// The joiner's certificate, in DER.
    Granted(Bytes),
    Refused(String),
    /// The answer to an [`MembershipRequest`].
    Membership {
        is_member: bool,
    },
}

impl JoinRequest {
    pub fn encode(&self) -> Bytes {
        message(REQUEST, |out| {
            _ = out.array(&self.secret.0).text(&self.name).array(&self.public_key)
        })
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match WireReader(message).frame()? {
            (REQUEST, mut fields) => Ok(Self {
                secret: JoinSecret(fields.array()?),
                name: fields.text()?,
                public_key: fields.array()?,
            }),
            _ => Err(Malformed("it is not a request to join")),
        }
    }
}

impl MembershipRequest {
    pub fn encode(&self) -> Bytes {
        message(MEMBERSHIP_REQUEST, |out| _ = out.text(&self.name).array(&self.public_key))
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match WireReader(message).frame()? {
            (MEMBERSHIP_REQUEST, mut fields) => {
                Ok(Self { name: fields.text()?, public_key: fields.array()? })
            }
            _ => Err(Malformed("it is not an inquiry about a member")),
        }
    }
}

impl EnrolReply {
    pub fn encode(&self) -> Bytes {
        match self {
            Self::Granted(certificate) => message(GRANTED, |out| _ = out.bytes(certificate)),
            Self::Refused(why) => message(REFUSED, |out| _ = out.text(why)),
            Self::Membership { is_member } => {
                message(MEMBERSHIP_REPLY, |out| _ = out.varint(u64::from(*is_member)))
            }
        }
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match WireReader(message).frame()? {
            (GRANTED, mut fields) => fields.bytes().map(Self::Granted),
            (REFUSED, mut fields) => Ok(Self::Refused(printable(&fields.text::<String>()?))),
            (MEMBERSHIP_REPLY, mut fields) => {
                Ok(Self::Membership { is_member: fields.varint()? != 0 })
            }
            _ => Err(Malformed("it is not a reply to a request to join")),
        }
    }
}

impl fmt::Debug for JoinSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

fn message(kind: u64, fields: impl FnOnce(&mut WireWriter<'_>)) -> Bytes {
    farspan_model::codec::encoded(|out| out.frame(kind, 0, fields))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_a_round_trip_and_are_not_taken_for_each_other() {
        let request = JoinRequest {
            secret: JoinSecret([7; 16]),
            name: "home".parse().unwrap(),
            public_key: [9; 32],
        };
        assert!(EnrolReply::decode(request.encode()).is_err());
        assert_eq!(JoinRequest::decode(request.encode()), Ok(request));
        let inquiry = MembershipRequest { name: "home".parse().unwrap(), public_key: [9; 32] };
        assert!(JoinRequest::decode(inquiry.encode()).is_err());
        assert_eq!(MembershipRequest::decode(inquiry.encode()), Ok(inquiry));
        for reply in [
            EnrolReply::Granted("der".into()),
            EnrolReply::Refused("no".into()),
            EnrolReply::Membership { is_member: true },
            EnrolReply::Membership { is_member: false },
        ] {
            assert!(MembershipRequest::decode(reply.encode()).is_err());
            assert!(JoinRequest::decode(reply.encode()).is_err());
            assert_eq!(EnrolReply::decode(reply.encode()), Ok(reply));
        }
    }
}
