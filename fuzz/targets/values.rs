//! Addresses, rules, names and units: each parses or is refused in printable words, and what has
//! a spelling of its own parses back from it.

#![no_main]

use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::str::FromStr;

use farspan_model::{
    AddressRule, ClientRule, NamePattern, NameRule, ParseError, Signature, SourceAddress, Target,
    WithPortRange, parse_listen, units,
};

fn check<T>(outcome: Result<T, ParseError>) -> Option<T> {
    outcome.inspect_err(|error| assert!(!error.to_string().contains(char::is_control))).ok()
}

fn round_trip<T: FromStr<Err = ParseError> + Display + Debug + PartialEq>(text: &str) {
    if let Some(value) = check(text.parse::<T>()) {
        assert_eq!(value.to_string().parse(), Ok(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Target>(text);
    round_trip::<NamePattern>(text);
    round_trip::<farspan_model::AdvertisedAddress>(text);
    round_trip::<farspan_model::PublishTarget>(text);
    check(AddressRule::parse_deny(text));
    check(text.parse::<farspan_model::RelayUrl>());
    round_trip::<WithPortRange<Target>>(text);
    round_trip::<WithPortRange<SocketAddr>>(text);
    round_trip::<NameRule>(text);
    check(text.parse::<ClientRule>());
    check(text.parse::<SourceAddress>());
    check(parse_listen(text));
    check(units::parse_rate(text));
    check(units::parse_bandwidth(text));
    check(units::parse_duration(text));
    check(units::parse_size(text));
    // As another node tells it.
    let fields = ["ja4", "lead"].map(|field| serde_json::json!({ field: text }).to_string());
    for json in [text, &fields[0], &fields[1]] {
        if let Ok(signature) = serde_json::from_str::<Signature>(json) {
            assert!(!signature.to_string().contains(char::is_control));
            assert_eq!(serde_json::from_value(serde_json::json!(signature)).ok(), Some(signature));
        }
    }
});
