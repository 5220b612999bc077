//! HTTP datagrams and the capsules that carry them on a stream (RFC 9297), with the context ID that
//! CONNECT-UDP puts first (RFC 9298 §5).

use std::convert::Infallible;

use bytes::Bytes;

use crate::fields::{Reader, Writer};
use crate::tlv::{Splitter, Treatment};

const DATAGRAM: u64 = 0;
/// RFC 9298 §5.
pub const MAX_PAYLOAD: usize = 65_527;

/// Skips unknown capsules, and discards oversized ones without buffering them.
#[derive(Debug, Default)]
pub struct Decoder {
    splitter: Splitter,
    /// Datagrams that were discarded for their size.
    pub oversized: u64,
}

impl Decoder {
    /// The next payload. Nothing means that `input` is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Option<Bytes> {
        loop {
            let Ok(capsule) = self.splitter.next(input, |kind, length| {
                let fits = length <= MAX_PAYLOAD as u64 + 8;
                self.oversized += u64::from(kind == DATAGRAM && !fits);
                Ok::<_, Infallible>(if kind == DATAGRAM && fits {
                    Treatment::Gather
                } else {
                    Treatment::Skip
                })
            });
            if let Some(payload) = payload(capsule?.1) {
                return Some(payload);
            }
        }
    }

    /// Whether the stream could end here.
    pub fn is_between(&self) -> bool {
        self.splitter.is_between()
    }
}

pub fn encode(payload: &[u8], out: &mut Vec<u8>) {
    Writer(out).number(DATAGRAM).number(payload.len() as u64 + 1).number(0).array(payload);
}

/// The payload of an HTTP datagram, unless its context is unknown.
pub fn payload(datagram: Bytes) -> Option<Bytes> {
    let mut fields = Reader(datagram);
    (fields.number() == Ok(0)).then_some(fields.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn payloads_come_whole_among_what_is_skipped(sizes in prop::collection::vec(0..3000usize, 0..8), cut in 1..5000usize) {
            let (payloads, mut stream) = (sizes.iter().map(|&size| vec![size as u8; size]).collect::<Vec<_>>(), Vec::new());
            for payload in &payloads {
                Writer(&mut stream).number(0x29 * 1000 + 0x17).bytes(b"grease").number(DATAGRAM).bytes(b"\x02other context");
                encode(payload, &mut stream);
            }
            encode(&[0; 70_000], &mut stream);
            let (mut decoder, mut decoded) = (Decoder::default(), Vec::new());
            for piece in stream.chunks(cut) {
                let mut piece = Bytes::copy_from_slice(piece);
                decoded.extend(std::iter::from_fn(|| decoder.next(&mut piece)));
            }
            prop_assert!(decoded == payloads && decoder.oversized == 1 && decoder.is_between());
        }
    }
}
