//! The messages of SCRAM (RFC 5802 §7), with no channel binding.

use std::num::NonZeroU32;

use base64::prelude::*;
use farspan_model::codec::Malformed;

use super::FieldReader;

pub const MECHANISM: &[u8] = b"SCRAM-SHA-256";
const INVALID: Malformed = Malformed("its SCRAM message is not valid");

#[derive(Debug, PartialEq, Eq)]
pub struct ClientFirst<'a> {
    gs2_header: &'a str,
    /// The `client-first-message-bare`, which the proof covers.
    pub bare: &'a str,
    pub nonce: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ClientFinal<'a> {
    /// The `client-final-message-without-proof`, which the proof covers.
    pub bare: &'a str,
    pub proof: [u8; 32],
}

#[derive(Debug, PartialEq, Eq)]
pub struct ServerFirst<'a> {
    /// The whole message, which the proof covers.
    pub bare: &'a str,
    pub nonce: &'a str,
    pub salt: Vec<u8>,
    pub iterations: NonZeroU32,
}

impl<'a> ServerFirst<'a> {
    /// The server's nonce must start with `client_nonce`.
    pub fn parse(data: &'a [u8], client_nonce: &str) -> Result<Self, Malformed> {
        let bare = str::from_utf8(data).map_err(|_| INVALID)?;
        let mut attributes = bare.split(',');
        let mut next = |name: &str| {
            attributes.next().and_then(|attribute| attribute.strip_prefix(name)).ok_or(INVALID)
        };
        let nonce = next("r=")?;
        let salt = BASE64_STANDARD.decode(next("s=")?).map_err(|_| INVALID)?;
        let iterations = next("i=")?.parse().map_err(|_| INVALID)?;
        let is_ours = nonce.starts_with(client_nonce);
        is_ours.then_some(Self { bare, nonce, salt, iterations }).ok_or(INVALID)
    }
}

impl<'a> ClientFirst<'a> {
    /// Parses the body of a SASLInitialResponse.
    pub fn parse(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = FieldReader(body);
        if fields.cstr()? != MECHANISM {
            return Err(Malformed("it has chosen a mechanism other than SCRAM-SHA-256"));
        }
        let text = fields.int32().and_then(|_| str::from_utf8(fields.0).map_err(|_| INVALID))?;
        let (gs2_header, bare) = text
            .split_at_checked(3)
            .filter(|&(header, _)| matches!(header, "n,," | "y,,"))
            .ok_or(INVALID)?;
        let nonce =
            bare.strip_prefix("n=").and_then(|rest| rest.split(',').nth(1)?.strip_prefix("r="));
        let nonce = nonce.filter(|nonce| nonce.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(Self { gs2_header, bare, nonce: nonce.ok_or(INVALID)? })
    }

    /// Parses the body of the SASLResponse that follows, which must repeat the whole `nonce`.
    pub fn parse_final<'b>(
        &self,
        body: &'b [u8],
        nonce: &str,
    ) -> Result<ClientFinal<'b>, Malformed> {
        let (bare, proof) =
            str::from_utf8(body).ok().and_then(|text| text.rsplit_once(",p=")).ok_or(INVALID)?;
        let expected =
            [format!("c={}", BASE64_STANDARD.encode(self.gs2_header)), format!("r={nonce}")];
        let proof = BASE64_STANDARD.decode(proof).ok().and_then(|proof| proof.try_into().ok());
        Ok(ClientFinal {
            bare,
            proof: proof.filter(|_| bare.split(',').take(2).eq(&expected)).ok_or(INVALID)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_must_repeat_the_nonce_and_ask_for_some_iterations() {
        let challenge = ServerFirst::parse(b"r=abcd,s=AQI=,i=600000", "ab").unwrap();
        assert_eq!((challenge.salt, challenge.iterations.get()), (vec![1, 2], 600_000));
        for data in ["r=xbcd,s=AQI=,i=1", "r=abcd,s=AQI=,i=0", "m=x,r=abcd,s=AQI=,i=1", "r=abcd"] {
            assert!(ServerFirst::parse(data.as_bytes(), "ab").is_err(), "{data}");
        }
    }
}
