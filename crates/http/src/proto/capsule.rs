//! HTTP datagrams and the capsules that carry them on a stream (RFC 9297), with the context ID that
//! CONNECT-UDP and CONNECT-IP put first (RFC 9298 §5).

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, WireWriter};

use crate::proto::connect_ip::IpCapsule;
use crate::proto::masque::MasqueKind;
use crate::proto::tlv::{TlvAction, TlvDecoder};

const DATAGRAM: u64 = 0;
/// The largest UDP payload (RFC 9298 §5).
pub const MAX_PAYLOAD: usize = 65_527;

/// Skips unknown capsules, and discards oversized datagrams without buffering them.
#[derive(Debug)]
pub struct CapsuleDecoder {
    tlv: TlvDecoder,
    kind: MasqueKind,
    /// The number of datagrams that were discarded for their size.
    pub oversized: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Capsule {
    Datagram(Bytes),
    Control(IpCapsule),
}

impl CapsuleDecoder {
    pub fn new(kind: MasqueKind) -> Self {
        Self { tlv: TlvDecoder::default(), kind, oversized: 0 }
    }

    /// Returns `None` once `input` is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Capsule>, Malformed> {
        loop {
            let capsule = self.tlv.next(input, |kind, length| {
                let is_control = self.kind == MasqueKind::Ip && IpCapsule::is_kind(kind);
                let fits = length <= MAX_PAYLOAD as u64 + 8;
                self.oversized += u64::from(kind == DATAGRAM && !fits);
                if is_control && !fits {
                    return Err(Malformed("a list of addresses or routes is over 64 KiB"));
                }
                let is_wanted = is_control || kind == DATAGRAM && fits;
                Ok(if is_wanted { TlvAction::Buffer } else { TlvAction::Skip })
            });
            match capsule? {
                Some((DATAGRAM, value)) => {
                    if let Some(payload) = payload(value) {
                        return Ok(Some(Capsule::Datagram(payload)));
                    }
                }
                Some((kind, value)) => {
                    return Ok(Some(Capsule::Control(IpCapsule::decode(kind, value)?)));
                }
                None => return Ok(None),
            }
        }
    }

    /// Whether the stream could end here.
    pub fn at_boundary(&self) -> bool {
        self.tlv.at_boundary()
    }
}

/// Appends a DATAGRAM capsule with context ID 0.
pub fn encode(payload: &[u8], out: &mut Vec<u8>) {
    WireWriter(out).varint(DATAGRAM).varint(payload.len() as u64 + 1).varint(0).array(payload);
}

/// Returns the payload of an HTTP datagram, unless its context ID is unknown.
pub fn payload(datagram: Bytes) -> Option<Bytes> {
    let mut fields = WireReader(datagram);
    (fields.varint() == Ok(0)).then_some(fields.0)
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
            let payloads = sizes.iter().map(|&size| vec![size as u8; size]).collect::<Vec<_>>();
            let mut stream = Vec::new();
            for payload in &payloads {
                WireWriter(&mut stream).varint(0x29 * 1000 + 0x17).bytes(b"grease").varint(DATAGRAM).bytes(b"\x02other context");
                encode(payload, &mut stream);
            }
            encode(&[0; 70_000], &mut stream);
            let mut decoder = CapsuleDecoder::new(MasqueKind::Udp);
            let mut decoded = Vec::new();
            for piece in stream.chunks(cut) {
                let mut piece = Bytes::copy_from_slice(piece);
                decoded.extend(std::iter::from_fn(|| decoder.next(&mut piece).unwrap()));
            }
            prop_assert!(decoded.into_iter().eq(payloads.into_iter().map(|payload| Capsule::Datagram(payload.into()))));
            prop_assert!(decoder.oversized == 1 && decoder.at_boundary());
        }
    }
}
