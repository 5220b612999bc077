//! A body yields the same messages in any pieces, and framed again they are its start.

#![no_main]

use farspan_http::proto::grpc::{GrpcDecoder, frame};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [whole, pieces] = [usize::MAX, 3].map(|size| {
        let mut messages = GrpcDecoder::default();
        let mut again = Vec::new();
        for bytes in input.chunks(size) {
            messages.push(bytes);
            while let Ok(Some(message)) = messages.pop() {
                again.extend(frame(&message));
            }
        }
        again
    });
    assert!(whole == pieces && input.starts_with(&whole));
});
