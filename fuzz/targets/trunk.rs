//! What decodes as a trunk's frame, or as a request to dial, survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_wire::requests::{Dial, Request};
use farspan_wire::trunk::{Body, Frame};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Bytes::copy_from_slice(input);
    if let Ok(dial) = Dial::decode(input.clone()) {
        assert_eq!(Dial::decode(dial.encode()).map(|again| again.target), Ok(dial.target));
    }
    while let Ok(Some(frame)) = Frame::decode(&mut input) {
        let mut encoded = Vec::new();
        frame.clone().encode(&mut encoded);
        let again = Frame::decode(&mut encoded.into()).unwrap().unwrap();
        // Escaping can make a reset's words so long that they are cut.
        assert!(again == frame || matches!(again, Frame::Flow { body: Body::Reset { .. }, .. }));
    }
});
