//! Parquet's packed numbers decode to as many as were asked for, or not at all.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, u16, &[u8])| {
    let (width, count, packed) = input;
    let mut values = Vec::new();
    if farspan_records::proto::rle_hybrid::decode(packed, width, count.into(), &mut values)
        .is_some()
    {
        assert_eq!(values.len(), usize::from(count));
    }
});
