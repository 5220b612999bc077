//! A dump of sockets is read or refused, and no socket comes of nothing.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut sockets = Vec::new();
    let _ = farspan_sys::sock_diag::decode(input, &mut sockets);
    assert!(sockets.len() <= input.len() / 88);
});
