//! A PROXY header is judged on its own bytes alone, and what it says survives being encoded again.

#![no_main]

use farspan_model::Protocol;
use farspan_wire::Parsed;
use farspan_wire::proxy::{Version, encode, parse, strip};

fn check(input: &[u8]) {
    if let Some((_, payload)) = strip(input) {
        assert!(input.ends_with(payload));
    }
    match parse(input) {
        Ok(Parsed::Complete(header)) => {
            for version in [Version::V1, Version::V2] {
                let again = parse(&encode(version, Protocol::Tcp, header.ends));
                assert!(matches!(again, Ok(Parsed::Complete(again)) if again.ends == header.ends));
            }
            assert_eq!(parse(&input[..header.length]), Ok(Parsed::Complete(header)));
        }
        Ok(Parsed::Needs(length)) => assert!(length > input.len()),
        Err(_) => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for signature in [&b""[..], b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"] {
        check(&[signature, input].concat());
    }
});
