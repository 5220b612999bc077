//! Any text loads or is refused, and no error can steer a terminal.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = farspan_config::parse(text, "/nowhere/farspan.toml".as_ref()) {
        assert!(!error.to_string().contains('\u{1b}'));
    }
});
