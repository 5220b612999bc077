//! Enrolment: one request from the joiner, and one reply from the node that holds the CA.

use std::fmt;

use bytes::Bytes;
use farspan_model::{NodeName, printable};

use crate::Malformed;
use crate::fields::{Reader, Writer};

pub const ALPN: &[u8] = b"farspan-enrol/1";

const REQUEST: u64 = 1;
const GRANTED: u64 = 2;
const REFUSED: u64 = 3;
const INQUIRY: u64 = 4;
const STANDING: u64 = 5;

/// The part of a token that proves an invitation. It never prints.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub [u8; 16]);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub secret: Secret,
    pub name: NodeName,
    /// An Ed25519 key. Its private half never leaves the joiner.
    pub public_key: [u8; 32],
}

/// Asks whether a key is still that member's. It needs no token, and changes nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Inquiry {
    pub name: NodeName,
    pub public_key: [u8; 32],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// The joiner's certificate, in DER.
    Granted(Bytes),
    Refused(String),
    /// The answer to an [`Inquiry`].
    Standing {
        is_member: bool,
    },
}

impl Request {
    pub fn encode(&self) -> Bytes {
        message(REQUEST, |out| {
            _ = out.array(&self.secret.0).text(&self.name).array(&self.public_key)
        })
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match Reader(message).frame()? {
            (REQUEST, mut fields) => Ok(Self {
                secret: Secret(fields.array()?),
                name: fields.text()?,
                public_key: fields.array()?,
            }),
            _ => Err(Malformed("it is not a request to join")),
        }
    }
}

impl Inquiry {
    pub fn encode(&self) -> Bytes {
        message(INQUIRY, |out| _ = out.text(&self.name).array(&self.public_key))
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match Reader(message).frame()? {
            (INQUIRY, mut fields) => Ok(Self { name: fields.text()?, public_key: fields.array()? }),
            _ => Err(Malformed("it is not an inquiry about a member")),
        }
    }
}

impl Reply {
    pub fn encode(&self) -> Bytes {
        match self {
            Self::Granted(certificate) => message(GRANTED, |out| _ = out.bytes(certificate)),
            Self::Refused(why) => message(REFUSED, |out| _ = out.text(why)),
            Self::Standing { is_member } => {
                message(STANDING, |out| _ = out.number(u64::from(*is_member)))
            }
        }
    }

    pub fn decode(message: Bytes) -> Result<Self, Malformed> {
        match Reader(message).frame()? {
            (GRANTED, mut fields) => fields.bytes().map(Self::Granted),
            (REFUSED, mut fields) => Ok(Self::Refused(printable(&fields.text::<String>()?))),
            (STANDING, mut fields) => Ok(Self::Standing { is_member: fields.number()? != 0 }),
            _ => Err(Malformed("it is not a reply to a request to join")),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

fn message(kind: u64, fields: impl FnOnce(&mut Writer<'_>)) -> Bytes {
    crate::fields::encoded(|out| out.frame(kind, 0, fields))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_a_round_trip_and_are_not_taken_for_each_other() {
        let request =
            Request { secret: Secret([7; 16]), name: "home".parse().unwrap(), public_key: [9; 32] };
        assert!(Reply::decode(request.encode()).is_err());
        assert_eq!(Request::decode(request.encode()), Ok(request));
        let inquiry = Inquiry { name: "home".parse().unwrap(), public_key: [9; 32] };
        assert!(Request::decode(inquiry.encode()).is_err());
        assert_eq!(Inquiry::decode(inquiry.encode()), Ok(inquiry));
        for reply in [
            Reply::Granted("der".into()),
            Reply::Refused("no".into()),
            Reply::Standing { is_member: true },
            Reply::Standing { is_member: false },
        ] {
            assert!(Inquiry::decode(reply.encode()).is_err());
            assert!(Request::decode(reply.encode()).is_err());
            assert_eq!(Reply::decode(reply.encode()), Ok(reply));
        }
    }
}
