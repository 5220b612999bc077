//! What decodes as an enrolment message survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_wire::enrol::{Inquiry, Reply, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let input = Bytes::copy_from_slice(input);
    if let Ok(request) = Request::decode(input.clone()) {
        assert_eq!(Request::decode(request.encode()), Ok(request));
    }
    if let Ok(inquiry) = Inquiry::decode(input.clone()) {
        assert_eq!(Inquiry::decode(inquiry.encode()), Ok(inquiry));
    }
    if let Ok(reply) = Reply::decode(input) {
        assert!(Reply::decode(reply.encode()).is_ok());
    }
});
