//! Capsules come out the same wherever their stream is cut, and notices survive a round trip.

#![no_main]

use bytes::Bytes;
use farspan_wire::Malformed;
use farspan_wire::capsule::{Capsule, Decoder};
use farspan_wire::masque::Kind;

fn decode(kind: Kind, stream: &[u8], cut: usize) -> Result<(Vec<Capsule>, bool), Malformed> {
    let (mut decoder, mut capsules) = (Decoder::new(kind), Vec::new());
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        while let Some(capsule) = decoder.next(&mut piece)? {
            capsules.push(capsule);
        }
        assert!(piece.is_empty());
    }
    Ok((capsules, decoder.is_between()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&cut, stream)) = input.split_first() else { return };
    for kind in Kind::ALL {
        let whole = decode(kind, stream, usize::MAX);
        assert_eq!(decode(kind, stream, usize::from(cut) + 1), whole);
        for capsule in whole.into_iter().flat_map(|(capsules, _)| capsules) {
            let (Capsule::Notice(notice), mut again) = (&capsule, Vec::new()) else { continue };
            notice.encode(&mut again);
            assert_eq!(decode(kind, &again, usize::MAX), Ok((vec![capsule], true)));
        }
    }
    let _ = str::from_utf8(stream)
        .map(|rest| farspan_wire::masque::scope(&format!("/.well-known/masque/ip/{rest}")));
});
