//! A ClientHello asks for more only within bounds, and yields no name that could steer a terminal.

#![no_main]

use farspan_model::codec::Parsed;
use farspan_net::proto::client_hello::{MAX_HELLO, parse};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The second has the lengths of its record and its message right.
    let [_, a, b, c] = (input.len() as u32).to_be_bytes();
    let [d, e] = (input.len() as u16).wrapping_add(4).to_be_bytes();
    for input in [input, &[&[22, 3, 1, d, e, 1, a, b, c], input].concat()] {
        match parse(input) {
            Ok(Parsed::Complete(Some(hello))) => {
                assert!(!hello.server_name.is_some_and(|name| name.contains(char::is_control)));
            }
            Ok(Parsed::Incomplete(length)) => {
                assert!(length > input.len() && length <= 2 * MAX_HELLO)
            }
            Ok(Parsed::Complete(None)) | Err(_) => {}
        }
    }
});
