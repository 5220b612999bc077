//! What decodes as an enrolment message survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_mesh::proto::enrol::{EnrolReply, EnrolRequest};
use farspan_model::codec::Message as _;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let input = Bytes::copy_from_slice(input);
    if let Ok(request) = EnrolRequest::decode(input.clone()) {
        assert_eq!(EnrolRequest::decode(request.encode()), Ok(request));
    }
    if let Ok(reply) = EnrolReply::decode(input) {
        assert!(EnrolReply::decode(reply.encode()).is_ok());
    }
});
