//! Capsules yield the same payloads wherever their stream is cut.

#![no_main]

use bytes::Bytes;
use farspan_wire::capsule::Decoder;

fn decode(stream: &[u8], cut: usize) -> (Vec<Bytes>, bool) {
    let (mut decoder, mut payloads) = (Decoder::default(), Vec::new());
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        payloads.extend(std::iter::from_fn(|| decoder.next(&mut piece)));
        assert!(piece.is_empty());
    }
    (payloads, decoder.is_between())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&cut, stream)) = input.split_first() else { return };
    assert_eq!(decode(stream, usize::from(cut) + 1), decode(stream, usize::MAX));
});
