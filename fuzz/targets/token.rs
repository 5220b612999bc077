//! What parses as a token survives being shown again.

#![no_main]

use farspan_wire::Token;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Enough for the fingerprint and the secret, which have no structure to explore.
    let start = "A".repeat(64);
    if let Ok(token) = format!("{}{start}{text}", Token::PREFIX).parse::<Token>() {
        assert_eq!(token.reveal().parse(), Ok(token));
    }
});
