//! A filter parses, or is refused in words that cannot steer a terminal.

#![no_main]

use farspan_records::proto::filter::RecordFilter;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = text.parse::<RecordFilter>() {
        assert!(!error.to_string().contains(|c: char| c.is_control() && c != '\n'));
    }
});
