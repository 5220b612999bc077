//! A PROXY header is parsed on its own bytes alone, and what it says survives being encoded again.

#![no_main]

use farspan_model::Protocol;
use farspan_model::codec::Parsed;
use farspan_net::proto::proxy_protocol::{ProxyVersion, encode, parse, strip};

fn check(input: &[u8]) {
    if let Some((_, payload)) = strip(input) {
        assert!(input.ends_with(payload));
    }
    match parse(input) {
        Ok(Parsed::Complete(header)) => {
            for version in [ProxyVersion::V1, ProxyVersion::V2] {
                let again = parse(&encode(version, Protocol::Tcp, header.addresses));
                assert!(
                    matches!(again, Ok(Parsed::Complete(again)) if again.addresses == header.addresses)
                );
            }
            assert_eq!(parse(&input[..header.length]), Ok(Parsed::Complete(header)));
        }
        Ok(Parsed::Incomplete(length)) => assert!(length > input.len()),
        Err(_) => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for signature in [&b""[..], b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"] {
        check(&[signature, input].concat());
    }
});
