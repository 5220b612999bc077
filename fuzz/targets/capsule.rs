//! Capsules come out the same wherever their stream is cut, and control capsules survive a round trip.

#![no_main]

use bytes::Bytes;
use farspan_http::proto::capsule::{Capsule, CapsuleDecoder};
use farspan_http::proto::masque::MasqueKind;
use farspan_model::codec::Malformed;

fn decode(kind: MasqueKind, stream: &[u8], cut: usize) -> Result<(Vec<Capsule>, bool), Malformed> {
    let mut decoder = CapsuleDecoder::new(kind);
    let mut capsules = Vec::new();
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        while let Some(capsule) = decoder.next(&mut piece)? {
            capsules.push(capsule);
        }
        assert!(piece.is_empty());
    }
    Ok((capsules, decoder.at_boundary()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&cut, stream)) = input.split_first() else { return };
    for kind in MasqueKind::ALL {
        let whole = decode(kind, stream, usize::MAX);
        assert_eq!(decode(kind, stream, usize::from(cut) + 1), whole);
        for capsule in whole.into_iter().flat_map(|(capsules, _)| capsules) {
            let Capsule::Control(control) = &capsule else { continue };
            let mut again = Vec::new();
            control.encode(&mut again);
            assert_eq!(decode(kind, &again, usize::MAX), Ok((vec![capsule], true)));
        }
    }
    let _ = str::from_utf8(stream).map(|rest| {
        farspan_http::proto::masque::parse_ip_path(&format!("/.well-known/masque/ip/{rest}"))
    });
});
