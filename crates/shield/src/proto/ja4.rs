//! JA4 fingerprints of TLS clients, following FoxIO's specification (BSD-3-Clause).

use aws_lc_rs::digest::{SHA256, digest};
use farspan_model::Ja4;
use farspan_net::proto::client_hello::ClientHelloInfo;

const SERVER_NAME: u16 = 0;
const STATUS_REQUEST: u16 = 5;
const ALPN: u16 = 16;
const CERTIFICATE_TIMESTAMP: u16 = 18;
const COMPRESS_CERTIFICATE: u16 = 27;
const DELEGATED_CREDENTIAL: u16 = 34;

pub(crate) fn ja4(hello: &ClientHelloInfo) -> Option<Ja4> {
    let version = match hello.version {
        0x304 => *b"13",
        0x303 => *b"12",
        0x302 => *b"11",
        0x301 => *b"10",
        0x300 => *b"s3",
        0x002 => *b"s2",
        _ => *b"00",
    };
    let alpn = match hello.alpn.first().zip(hello.alpn.last()) {
        Some((&first, &last)) if first.is_ascii_alphanumeric() && last.is_ascii_alphanumeric() => {
            [first, last]
        }
        Some((&first, &last)) => [hex(first)[0], hex(last)[1]],
        None => *b"00",
    };
    let mut ciphers = hello.ciphers.clone();
    let mut extensions = hello.extensions.clone();
    let counts = [&ciphers, &extensions]
        .map(|all| all.len().min(99) as u8)
        .map(|count| [b'0' + count / 10, b'0' + count % 10]);
    extensions.retain(|code| ![SERVER_NAME, ALPN].contains(code));
    ciphers.sort_unstable();
    extensions.sort_unstable();
    let name = if hello.server_name.is_some() { b"d" } else { b"i" };
    let cipher_hash = hash(&ciphers, &[]);
    let extension_hash = hash(&extensions, &hello.signature_algorithms);
    let text = [
        &b"t"[..],
        &version,
        name,
        counts.as_flattened(),
        &alpn,
        b"_",
        cipher_hash.as_flattened(),
        b"_",
        extension_hash.as_flattened(),
    ];
    Ja4::new(str::from_utf8(&text.concat()).ok()?)
}

/// Each release of a browser may have a new JA4, but all send extensions that libraries do not.
/// This looks only at what the JA4 covers, so clients with the same JA4 get the same answer.
pub(crate) fn is_browser(hello: &ClientHelloInfo) -> bool {
    let has = |codes: &[u16]| codes.iter().all(|code| hello.extensions.contains(code));
    // The first set is that of Chromium and Safari, and the second is Firefox's.
    has(&[STATUS_REQUEST, CERTIFICATE_TIMESTAMP, COMPRESS_CERTIFICATE])
        || has(&[STATUS_REQUEST, DELEGATED_CREDENTIAL])
}

/// Returns twelve hex digits of the SHA-256 of the two lists, written like `002f,0035_0403`.
fn hash(codes: &[u16], more: &[u16]) -> [[u8; 2]; 6] {
    if codes.is_empty() {
        return [*b"00"; 6];
    }
    let mut text = Vec::with_capacity(5 * (codes.len() + more.len()));
    for (index, code) in codes.iter().chain(more).enumerate() {
        text.push(if index == codes.len() { b'_' } else { b',' });
        text.extend(code.to_be_bytes().map(hex).as_flattened());
    }
    let digest = digest(&SHA256, &text[1..]);
    std::array::from_fn(|at| hex(digest.as_ref()[at]))
}

fn hex(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_specification_come_out() {
        let mut hello = ClientHelloInfo {
            server_name: Some("a.test".into()),
            alpn: b"h2".into(),
            version: 0x304,
            ciphers: vec![
                0x1301, 0x1302, 0x1303, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8, 0xc013,
                0xc014, 0x9c, 0x9d, 0x2f, 0x35,
            ],
            extensions: vec![
                0x1b, 0, 0x33, 0x10, 0x4469, 0x17, 0x2d, 0xd, 5, 0x23, 0x12, 0x2b, 0xff01, 0xb,
                0xa, 0x15,
            ],
            signature_algorithms: vec![0x403, 0x804, 0x401, 0x503, 0x805, 0x501, 0x806, 0x601],
        };
        assert_eq!(ja4(&hello).unwrap().to_string(), "t13d1516h2_8daaf6152771_e5627efa2ab1");
        assert!(is_browser(&hello));
        hello.signature_algorithms.clear();
        hello.alpn = vec![0x30, 0xab];
        assert_eq!(ja4(&hello).unwrap().to_string(), "t13d15163b_8daaf6152771_6d807ffa2a79");
        assert_eq!(
            ja4(&ClientHelloInfo::default()).unwrap().to_string(),
            "t00i000000_000000000000_000000000000"
        );
    }
}
