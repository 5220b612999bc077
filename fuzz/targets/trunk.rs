//! What decodes as a trunk's frame, or as a request to dial, survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_mesh::proto::frame::{FlowFrame, TrunkFrame};
use farspan_mesh::proto::requests::DialRequest;
use farspan_model::codec::Message as _;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Bytes::copy_from_slice(input);
    if let Ok(dial) = DialRequest::decode(input.clone()) {
        assert_eq!(DialRequest::decode(dial.encode()).map(|again| again.target), Ok(dial.target));
    }
    while let Ok(Some(frame)) = TrunkFrame::decode(&mut input) {
        let mut encoded = Vec::new();
        frame.clone().encode(&mut encoded);
        let again = TrunkFrame::decode(&mut encoded.into()).unwrap().unwrap();
        // Escaping can make a reset's words so long that they are cut.
        assert!(
            again == frame
                || matches!(again, TrunkFrame::Flow { body: FlowFrame::Reset { .. }, .. })
        );
    }
});
