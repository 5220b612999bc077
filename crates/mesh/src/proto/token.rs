//! The join token: where to enrol, how to recognise that node, and the secret to show it.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_model::codec::{Fixed, Inline, List, Message, Text};
use farspan_model::{AdvertisedAddress, NamePattern, NodeName, ParseError, message};

use super::enrol::JoinSecret;
use super::gossip::MAX_ADDRESSES;

message! {
    /// A token has no `Display`, so that it cannot reach a log by accident.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct JoinToken {
        /// The SHA-256 of the CA's certificate.
        ca_fingerprint: [u8; 32] as Fixed,
        secret: JoinSecret as Inline,
        /// The node that holds the CA. No other member is shown the secret.
        inviter: NodeName as Text,
        names: NamePattern as Text,
        addresses: Vec<AdvertisedAddress> as List<Text, MAX_ADDRESSES>,
    }
}

impl JoinToken {
    /// Every token starts with this, so that secret scanners and diagnostics can recognise one.
    pub const PREFIX: &str = "farspan1_";

    pub fn expose_secret(&self) -> String {
        format!("{}{}", Self::PREFIX, BASE64_URL_SAFE_NO_PAD.encode(self.encode()))
    }
}

impl FromStr for JoinToken {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let hint = "copy the whole token that `farspan mesh invite` printed";
        // Mail and chat programs wrap long lines, and some editors write a byte order mark.
        let text = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        // `invite` prints the token as part of a command.
        let text = text.strip_prefix("farspanmeshjoin").unwrap_or(&text);
        let Some(encoded) = text.strip_prefix(Self::PREFIX) else {
            let problem = format!("this is not a join token, which starts with {}", Self::PREFIX);
            return Err(ParseError::new(problem, hint));
        };
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok();
        bytes
            .and_then(|bytes| Self::decode(bytes.into()).ok())
            .filter(|token| !token.addresses.is_empty())
            .ok_or_else(|| ParseError::new("the join token is damaged or cut short", hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> JoinToken {
        JoinToken {
            ca_fingerprint: [1; 32],
            secret: JoinSecret([213; 16]),
            inviter: "ams".parse().unwrap(),
            names: "edge-*".parse().unwrap(),
            addresses: vec!["ams.example.com:7443".parse().unwrap(), "[::1]:1".parse().unwrap()],
        }
    }

    #[test]
    fn a_token_survives_being_wrapped() {
        let text = token().expose_secret();
        assert_eq!(format!("\u{feff} {}\r\n{}\n", &text[..40], &text[40..]).parse(), Ok(token()));
    }

    #[test]
    fn every_cut_is_noticed() {
        let text = token().expose_secret();
        assert!((0..text.len()).all(|length| text[..length].parse::<JoinToken>().is_err()));
    }

    #[test]
    fn debug_output_hides_the_secret() {
        assert!(!format!("{:?}", token()).contains("213"));
    }
}
