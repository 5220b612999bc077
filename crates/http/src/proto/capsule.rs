//! HTTP datagrams and the capsules that carry them on a stream (RFC 9297), with the context ID that
//! CONNECT-UDP and CONNECT-IP put first (RFC 9298 §5).

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, WireWriter};

use crate::proto::connect_ip::IpCapsule;
use crate::proto::masque::MasqueKind;
use crate::proto::tlv::{TlvAction, TlvDecoder};

const DATAGRAM: u64 = 0;
/// RFC 9298 §5.
pub const MAX_PAYLOAD: usize = 65_527;

/// Skips unknown capsules, and discards oversized datagrams without buffering them.
#[derive(Debug)]
pub struct CapsuleDecoder {
    tlv: TlvDecoder,
    kind: MasqueKind,
    /// Datagrams that were discarded for their size.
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

    /// Nothing means that `input` is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Capsule>, Malformed> {
        loop {
            let capsule = self.tlv.next(input, |kind, length| {
                let is_notice = self.kind == MasqueKind::Ip && IpCapsule::is_kind(kind);
                let fits = length <= MAX_PAYLOAD as u64 + 8;
                self.oversized += u64::from(kind == DATAGRAM && !fits);
                match (kind == DATAGRAM || is_notice) && fits {
                    true => Ok(TlvAction::Buffer),
                    false if is_notice => {
                        Err(Malformed("a list of addresses or routes is over 64 KiB"))
                    }
                    false => Ok(TlvAction::Skip),
                }
            });
            match capsule? {
                Some((DATAGRAM, value)) => {
                    if let Some(payload) = payload(value) {
                        return Ok(Some(Capsule::Datagram(payload)));
                    }
                }
                Some((kind, value)) => {
                    return IpCapsule::decode(kind, value).map(|it| Some(Capsule::Control(it)));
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

pub fn encode(payload: &[u8], out: &mut Vec<u8>) {
    WireWriter(out).varint(DATAGRAM).varint(payload.len() as u64 + 1).varint(0).array(payload);
}

/// The payload of an HTTP datagram, unless its context is unknown.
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
            prop_assert!(decoded.into_iter().eq(payloads.into_iter().map(|it| Capsule::Datagram(it.into())))
                && decoder.oversized == 1 && decoder.at_boundary());
        }
    }
}
