//! Gossip, requests, a CA's challenge and the records of a stream: what decodes survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_wire::acme::{Validation, parse_http_challenge};
use farspan_wire::framed::Record;
use farspan_wire::gossip::{Notice, Revocation, Signed};
use farspan_wire::probe::{self, Probe};
use farspan_wire::requests::{Challenge, Claim, Relay, Request, Speedtest, Tail, Visit};

fn request<R: Request>(input: &Bytes) {
    if let Ok(request) = R::decode(input.clone()) {
        assert!(R::decode(request.encode()).is_ok());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut rest, input) = (input, Bytes::copy_from_slice(input));
    while let Ok(Some(record)) = Record::decode(&mut rest, 1 << 16) {
        let mut again = Vec::new();
        record.encode(&[], &mut again);
        assert_eq!(Record::decode(&mut &again[..], 1 << 16), Ok(Some(record)));
    }
    if let Ok(notice) = Notice::decode(input.clone()) {
        assert_eq!(Notice::decode(notice.encode()), Ok(notice));
    }
    if let Ok(revocation) = Revocation::decode(input.clone()) {
        assert_eq!(Revocation::decode(revocation.encode()), Ok(revocation));
    }
    if let Ok(signed) = Signed::decode(input.clone()) {
        assert_eq!(Signed::decode(signed.encode()), Ok(signed));
    }
    assert!(parse_http_challenge(&input).is_ok());
    if let Ok(steps) = probe::decode_steps(input.clone()) {
        assert!(probe::decode_steps(probe::encode_steps(steps)).is_ok());
    }
    for check in [
        request::<Challenge>,
        request::<Claim>,
        request::<Probe>,
        request::<Relay>,
        request::<Speedtest>,
        request::<Tail>,
        request::<Validation>,
        request::<Visit>,
    ] {
        check(&input);
    }
});
