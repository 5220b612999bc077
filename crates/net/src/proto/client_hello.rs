//! Reads a TLS ClientHello (RFC 8446 §4.1.2) without taking part in the handshake. The hello may
//! span several records, and be of any version that a server behind this node might speak.

use std::borrow::Cow;

use farspan_model::codec::{Malformed, Parsed};

/// The most bytes of a hello, with its record headers. One with a post-quantum key and a ticket is
/// under 4 KiB.
pub const MAX_HELLO: usize = 16 << 10;

const RECORD_HEADER_LEN: usize = 5;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
const SIGNATURE_ALGORITHMS: [u8; 2] = [0, 13];
const ALPN: [u8; 2] = [0, 16];
const SUPPORTED_VERSIONS: [u8; 2] = [0, 43];
/// The ALPN protocol of ACME's TLS challenge (RFC 8737 §6.2).
pub const ACME_ALPN: &[u8] = b"acme-tls/1";

const INVALID: Malformed = Malformed("its ClientHello is not valid");

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClientHelloInfo {
    /// The server name, which is printable and in lower case.
    pub server_name: Option<Box<str>>,
    /// The first protocol that the client offers, or empty if it offers none.
    pub alpn: Vec<u8>,
    /// The highest version that the client offers.
    pub version: u16,
    /// This list and the next two are in the client's order, without GREASE (RFC 8701).
    pub ciphers: Vec<u16>,
    pub extensions: Vec<u16>,
    pub signature_algorithms: Vec<u16>,
}

impl ClientHelloInfo {
    /// Whether a CA is asking for the answer to its challenge.
    pub fn is_acme(&self) -> bool {
        self.alpn == ACME_ALPN
    }
}

/// Parses the start of a stream. The value is `None` if the stream is not TLS at all.
pub fn parse(input: &[u8]) -> Result<Parsed<Option<ClientHelloInfo>>, Malformed> {
    const TOO_LONG: Malformed = Malformed("its ClientHello is longer than 16 KiB");
    if input.first().is_some_and(|&kind| kind != HANDSHAKE) {
        return Ok(Parsed::Complete(None));
    }
    let mut message = Cow::Borrowed(&[][..]);
    let mut offset = 0;
    loop {
        if let Some((&[kind, a, b, c], body)) = message.split_first_chunk() {
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            match body.get(..length) {
                _ if kind != CLIENT_HELLO => return Err(INVALID),
                _ if length > MAX_HELLO => return Err(TOO_LONG),
                Some(body) => {
                    return parse_body(body)
                        .map(|hello| Parsed::Complete(Some(hello)))
                        .ok_or(INVALID);
                }
                None => {}
            }
        }
        let end = match input[offset..] {
            [HANDSHAKE, 3, _, high, low, ..] if [high, low] != [0, 0] => {
                offset + RECORD_HEADER_LEN + usize::from(u16::from_be_bytes([high, low]))
            }
            [_, _, _, _, _, ..] => return Err(INVALID),
            _ => return Ok(Parsed::Incomplete(input.len() + 1)),
        };
        match input.get(offset + RECORD_HEADER_LEN..end) {
            _ if end > MAX_HELLO => return Err(TOO_LONG),
            None => return Ok(Parsed::Incomplete(end)),
            Some(record) if offset == 0 => message = record.into(),
            Some(record) => message.to_mut().extend(record),
        }
        offset = end;
    }
}

fn parse_body(mut body: &[u8]) -> Option<ClientHelloInfo> {
    // The version and the random precede the session ID, the cipher suites and the compression
    // methods.
    let version = u16::from_be_bytes(*body.split_off(..34)?.first_chunk()?);
    let _ = vector(&mut body, 1)?;
    let ciphers = vector(&mut body, 2)?;
    let _ = vector(&mut body, 1)?;
    let mut hello = ClientHelloInfo {
        version,
        ciphers: codes(ciphers).collect(),
        ..ClientHelloInfo::default()
    };
    let mut extensions = if body.is_empty() { body } else { vector(&mut body, 2)? };
    while !extensions.is_empty() {
        let kind = extensions.split_off(..2)?;
        let mut data = vector(&mut extensions, 2)?;
        hello.extensions.extend(codes(kind));
        if kind == SERVER_NAME {
            // Only one name is allowed (RFC 6066 §3). With two, this node and the server might each
            // read a different one.
            let mut list = vector(&mut data, 2)?.strip_prefix(&[0])?;
            let name = str::from_utf8(vector(&mut list, 2)?).ok()?;
            let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
            let is_printable =
                (1..=255).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic());
            if !is_printable || !list.is_empty() || hello.server_name.replace(name.into()).is_some()
            {
                return None;
            }
        } else if kind == ALPN {
            hello.alpn = vector(&mut vector(&mut data, 2)?, 1)?.into();
        } else if kind == SIGNATURE_ALGORITHMS {
            hello.signature_algorithms = codes(data.get(2..).unwrap_or_default()).collect();
        } else if kind == SUPPORTED_VERSIONS {
            hello.version = codes(data.get(1..).unwrap_or_default()).max().unwrap_or(version);
        }
    }
    Some(hello)
}

fn codes(list: &[u8]) -> impl Iterator<Item = u16> {
    let is_grease = |[high, low]: [u8; 2]| high == low && low & 0x0f == 0x0a;
    list.as_chunks().0.iter().copied().filter(move |&code| !is_grease(code)).map(u16::from_be_bytes)
}

/// Takes a vector whose length is in its first `width` bytes (RFC 8446 §3.4).
fn vector<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length =
        input.split_off(..width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    input.split_off(..length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn prefixed(width: usize, data: &[u8]) -> Vec<u8> {
        [&data.len().to_be_bytes()[8 - width..], data].concat()
    }

    fn name(name: &str) -> Vec<u8> {
        let entry = [&[0][..], &prefixed(2, name.as_bytes())].concat();
        [&SERVER_NAME[..], &prefixed(2, &prefixed(2, &entry))].concat()
    }

    fn bare() -> ClientHelloInfo {
        ClientHelloInfo { version: 0x303, ciphers: vec![0x1301], ..ClientHelloInfo::default() }
    }

    fn padding(length: usize) -> Vec<u8> {
        [&[0, 21][..], &prefixed(2, &vec![0; length])].concat()
    }

    fn hello(extensions: &[Vec<u8>], record: usize) -> Vec<u8> {
        let body =
            [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &prefixed(2, &extensions.concat())].concat();
        let message = [&[CLIENT_HELLO][..], &prefixed(3, &body)].concat();
        message
            .chunks(record)
            .flat_map(|piece| [&[HANDSHAKE, 3, 1][..], &prefixed(2, piece)].concat())
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() })]

        #[test]
        fn the_name_is_found_however_the_hello_is_split(pad in 0..2000usize, record in 1..3000usize) {
            let input = hello(&[padding(pad), name("App.Example.com.")], record);
            for cut in 0..input.len() {
                let Ok(Parsed::Incomplete(needed)) = parse(&input[..cut]) else { panic!("at {cut}") };
                prop_assert!(cut < needed && needed <= input.len());
            }
            let expected = ClientHelloInfo { server_name: Some("app.example.com".into()), extensions: vec![21, 0], ..bare() };
            prop_assert_eq!(parse(&input), Ok(Parsed::Complete(Some(expected))));
        }
    }

    #[test]
    fn a_hello_may_have_no_name_and_a_stream_may_not_be_tls() {
        assert_eq!(parse(&hello(&[], 100)), Ok(Parsed::Complete(Some(bare()))));
        assert_eq!(parse(b"S"), Ok(Parsed::Complete(None)));
    }

    #[test]
    fn ambiguous_unprintable_and_oversized_hellos_are_refused() {
        for input in [
            hello(&[name("a"), name("b")], 100),
            hello(&[name("a\n")], 100),
            hello(&[padding(20_000)], 100)[..105].into(),
            hello(&[padding(4000)], 1),
            vec![HANDSHAKE, 3, 1, 0, 0],
            vec![HANDSHAKE, 3, 1, 0xff, 0xff],
        ] {
            assert!(parse(&input).is_err());
        }
    }
}
