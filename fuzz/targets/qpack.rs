//! A field section that decodes says the same when it is encoded again.

#![no_main]

use farspan_http::proto::h3::qpack::{Field, decode, encode};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(fields) = decode([&[0, 0], input].concat().into()) else { return };
    let named: Option<Vec<_>> = fields
        .iter()
        .map(|Field { name, value }| Some((str::from_utf8(name).ok()?, &value[..])))
        .collect();
    if let Some(named) = named {
        let mut again = Vec::new();
        encode(named, &mut again);
        assert_eq!(decode(again.into()), Ok(fields));
    }
});
