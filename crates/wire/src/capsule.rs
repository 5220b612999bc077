//! HTTP datagrams and the capsules that carry them on a stream (RFC 9297), with the context ID that
//! CONNECT-UDP and CONNECT-IP put first (RFC 9298 §5).

use bytes::Bytes;

use crate::Malformed;
use crate::fields::{Reader, Writer};
use crate::ip::notice::Notice;
use crate::masque::Kind;
use crate::tlv::{Splitter, Treatment};

const DATAGRAM: u64 = 0;
/// RFC 9298 §5.
pub const MAX_PAYLOAD: usize = 65_527;

/// Skips unknown capsules, and discards oversized datagrams without buffering them.
#[derive(Debug)]
pub struct Decoder {
    splitter: Splitter,
    kind: Kind,
    /// Datagrams that were discarded for their size.
    pub oversized: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Capsule {
    Payload(Bytes),
    Notice(Notice),
}

impl Decoder {
    pub fn new(kind: Kind) -> Self {
        Self { splitter: Splitter::default(), kind, oversized: 0 }
    }

    /// Nothing means that `input` is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Capsule>, Malformed> {
        loop {
            let capsule = self.splitter.next(input, |kind, length| {
                let is_notice = self.kind == Kind::Ip && Notice::is_kind(kind);
                let fits = length <= MAX_PAYLOAD as u64 + 8;
                self.oversized += u64::from(kind == DATAGRAM && !fits);
                match (kind == DATAGRAM || is_notice) && fits {
                    true => Ok(Treatment::Gather),
                    false if is_notice => {
                        Err(Malformed("a list of addresses or routes is over 64 KiB"))
                    }
                    false => Ok(Treatment::Skip),
                }
            });
            match capsule? {
                Some((DATAGRAM, value)) => {
                    if let Some(payload) = payload(value) {
                        return Ok(Some(Capsule::Payload(payload)));
                    }
                }
                Some((kind, value)) => {
                    return Notice::decode(kind, value).map(|it| Some(Capsule::Notice(it)));
                }
                None => return Ok(None),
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
            let (mut decoder, mut decoded) = (Decoder::new(Kind::Udp), Vec::new());
            for piece in stream.chunks(cut) {
                let mut piece = Bytes::copy_from_slice(piece);
                decoded.extend(std::iter::from_fn(|| decoder.next(&mut piece).unwrap()));
            }
            prop_assert!(decoded.into_iter().eq(payloads.into_iter().map(|it| Capsule::Payload(it.into())))
                && decoder.oversized == 1 && decoder.is_between());
        }
    }
}
