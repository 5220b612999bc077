//! A SOCKS5 message is parsed on its own bytes alone, and survives being encoded again.

#![no_main]

use std::fmt::Debug;

use farspan_model::codec::{Malformed, Parsed};
use farspan_net::proto::socks::*;

type Outcome<T> = Result<Parsed<(T, usize)>, Malformed>;

fn check<T: Debug + PartialEq>(parse: fn(&[u8]) -> Outcome<T>, input: &[u8]) {
    match parse(input) {
        Ok(Parsed::Complete((value, length))) => {
            assert_eq!(parse(&input[..length]), Ok(Parsed::Complete((value, length))))
        }
        Ok(Parsed::Incomplete(length)) => assert!(length > input.len()),
        Err(_) => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(parse_methods, input);
    check(parse_login, input);
    check(parse_auth_reply, input);
    check(SocksMessage::parse, input);
    if let Some((target, payload)) = parse_datagram(input) {
        assert_eq!(
            parse_datagram(&[&datagram_header(&target), payload].concat()),
            Some((target, payload))
        );
    }
});
