//! What parses as a token survives being shown again.

#![no_main]

use farspan_mesh::proto::token::JoinToken;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Enough for the fingerprint and the secret, which have no structure to explore.
    let start = "A".repeat(64);
    if let Ok(token) = format!("{}{start}{text}", JoinToken::PREFIX).parse::<JoinToken>() {
        assert_eq!(token.expose_secret().parse(), Ok(token));
    }
});
