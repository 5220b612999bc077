//! The first packet from a client, which has no type byte.

use farspan_model::codec::{Malformed, Parsed};

use super::{FieldReader, MAX_SMALL, put, tag};

const VERSION_3: u32 = 3 << 16;
/// Version 3.2 differs from 3.0 only in allowing a longer cancel key.
const MAX_MINOR: u16 = 2;
const CANCEL_REQUEST: u32 = 80_877_102;
const SSL_REQUEST: u32 = 80_877_103;
const GSSENC_REQUEST: u32 = 80_877_104;
/// The prefix of the names of protocol extensions.
const EXTENSION: &[u8] = b"_pq_.";

/// A name and a value, in no known encoding.
pub type Parameter = (Vec<u8>, Vec<u8>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StartupPacket {
    SslRequest,
    GssEncRequest,
    /// A CancelRequest, with the body of the session's BackendKeyData.
    Cancel(Vec<u8>),
    Startup(Startup),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Startup {
    pub minor: u16,
    pub parameters: Vec<Parameter>,
}

impl StartupPacket {
    /// Parses the packet at the start of `input`, and returns it with its length.
    pub fn parse(input: &[u8]) -> Result<Parsed<(Self, usize)>, Malformed> {
        let length = match FieldReader(input).int32().map(|length| length as usize) {
            Ok(length @ 8..=MAX_SMALL) => length,
            Ok(_) => {
                return Err(Malformed(
                    "its first packet is not one of PostgreSQL's, or is over 10,000 bytes",
                ));
            }
            Err(_) => 8,
        };
        let Some(mut fields) = input.get(4..length).map(FieldReader) else {
            return Ok(Parsed::Incomplete(length));
        };
        let packet = match fields.int32()? {
            SSL_REQUEST => Self::SslRequest,
            GSSENC_REQUEST => Self::GssEncRequest,
            CANCEL_REQUEST => Self::Cancel(fields.0.into()),
            version if version >> 16 == 3 => {
                let mut parameters = Vec::new();
                while let name @ [_, ..] = fields.cstr()? {
                    parameters.push((name.into(), fields.cstr()?.into()));
                }
                Self::Startup(Startup { minor: version as u16, parameters })
            }
            _ => return Err(Malformed("it asks for a version of the protocol other than 3")),
        };
        Ok(Parsed::Complete((packet, length)))
    }

    pub fn encode(&self) -> Vec<u8> {
        let (code, body) = match self {
            Self::SslRequest => (SSL_REQUEST, Vec::new()),
            Self::GssEncRequest => (GSSENC_REQUEST, Vec::new()),
            Self::Cancel(key) => (CANCEL_REQUEST, key.clone()),
            Self::Startup(Startup { minor, parameters }) => {
                let pairs = parameters
                    .iter()
                    .flat_map(|(name, value)| [&name[..], &[0], value, &[0]].concat());
                (VERSION_3 | u32::from(*minor), pairs.chain([0]).collect())
            }
        };
        [&(8 + body.len() as u32).to_be_bytes()[..], &code.to_be_bytes(), &body].concat()
    }
}

impl Startup {
    /// Removes the parameter `name`, and returns its last value unless that is empty.
    pub fn take(&mut self, name: &str) -> Option<Vec<u8>> {
        let last = self.parameters.extract_if(.., |(key, _)| key == name.as_bytes()).last();
        last.map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    /// Declines a later version and every extension, if the client has asked for one.
    pub fn negotiate(&mut self, out: &mut Vec<u8>) {
        let declined: Vec<_> = self
            .parameters
            .extract_if(.., |(name, _)| name.starts_with(EXTENSION))
            .map(|(name, _)| [name, vec![0]].concat())
            .collect();
        if self.minor > MAX_MINOR || !declined.is_empty() {
            self.minor = self.minor.min(MAX_MINOR);
            let numbers =
                [VERSION_3 | u32::from(self.minor), declined.len() as u32].map(u32::to_be_bytes);
            put(
                out,
                tag::NEGOTIATE_PROTOCOL_VERSION,
                &[numbers.as_flattened(), &declined.concat()],
            );
        }
    }

    /// The length of a BackendKeyData's body in the negotiated version.
    pub fn key_length(&self) -> usize {
        if self.minor < MAX_MINOR { 8 } else { 36 }
    }

    /// Returns the remaining parameters as settings. Those in `options` come first, since the
    /// others override them.
    pub fn into_settings(mut self) -> Result<Vec<Parameter>, Malformed> {
        const BAD: Malformed =
            Malformed("`options` takes only -c name=value and --name=value here");
        let mut words = split_options(&self.take("options").unwrap_or_default()).into_iter();
        let mut settings = Vec::new();
        while let Some(word) = words.next() {
            let setting = match &word[..] {
                b"-c" => words.next().ok_or(BAD)?,
                [b'-', b'c' | b'-', setting @ ..] => setting.into(),
                _ => return Err(BAD),
            };
            let (name, value) =
                setting.split_at(setting.iter().position(|&byte| byte == b'=').ok_or(BAD)?);
            settings.push((
                name.iter().map(|&byte| if byte == b'-' { b'_' } else { byte }).collect(),
                value[1..].into(),
            ));
        }
        settings.append(&mut self.parameters);
        Ok(settings)
    }
}

/// Whether a startup packet may carry `parameter` as a setting. The server gives some names
/// another meaning there, and a zero byte would start the next parameter.
pub fn is_setting((name, value): &Parameter) -> bool {
    !matches!(&name[..], b"" | b"user" | b"database" | b"options" | b"replication")
        && !name.starts_with(EXTENSION)
        && !name.contains(&0)
        && !value.contains(&0)
}

/// Splits at white space that no backslash precedes.
fn split_options(text: &[u8]) -> Vec<Vec<u8>> {
    let mut words = Vec::new();
    let mut word = Vec::new();
    let mut bytes = text.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(words: &[(&str, &str)]) -> Vec<Parameter> {
        words.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn options_become_settings_and_extensions_are_declined() {
        let parameters =
            pairs(&[("a", "1"), ("_pq_.x", "1"), ("options", r" -c b=2\ 3  -cc= --d-e=\\")]);
        let mut startup = Startup { minor: 9, parameters };
        let mut out = Vec::new();
        let packet = StartupPacket::Startup(startup.clone()).encode();
        assert_eq!(
            StartupPacket::parse(&packet),
            Ok(Parsed::Complete((StartupPacket::Startup(startup.clone()), packet.len())))
        );
        startup.negotiate(&mut out);
        assert_eq!(out, b"v\0\0\0\x13\0\x03\0\x02\0\0\0\x01_pq_.x\0");
        assert_eq!(
            startup.into_settings(),
            Ok(pairs(&[("b", "2 3"), ("c", ""), ("d_e", "\\"), ("a", "1")]))
        );
    }
}
