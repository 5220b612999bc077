//! From what a TUN device hands over to packets for the wire. With offloads, the kernel leaves
//! checksums unfinished, and gives up to 64 KiB of TCP or UDP as one packet.

use farspan_model::codec::Malformed;

use super::{IpPacket, TCP, UDP, checksum, put, read_array, read_u16, set_v4_checksum};

const FIN: u8 = 0x01;
pub(super) const PSH: u8 = 0x08;
const CWR: u8 = 0x80;

/// Before each packet of a TUN device: a `virtio_net_hdr`, in the host's byte order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct VirtioNetHeader(pub [u8; VirtioNetHeader::SIZE]);

/// A packet from the device, which may stand for several.
#[derive(Clone, Copy)]
pub struct GsoPacket<'a> {
    pub packet: IpPacket<'a>,
    /// What each of them repeats, and the most that it carries behind that.
    header_len: usize,
    gso_size: usize,
    /// Where an unfinished checksum starts to cover, and where it is.
    partial_checksum: Option<(usize, usize)>,
}

impl VirtioNetHeader {
    pub const SIZE: usize = 10;
    const NEEDS_CHECKSUM: u8 = 1;

    /// For `first` and the packets that have been merged into it.
    pub(super) fn for_gso(first: &IpPacket<'_>, headers: usize) -> Self {
        let kind = match (first.protocol, first.is_v4()) {
            (TCP, true) => 1,
            (TCP, false) => 4,
            _ => 5,
        };
        let mut header = [Self::NEEDS_CHECKSUM, kind, 0, 0, 0, 0, 0, 0, 0, 0];
        let fields =
            [headers, first.bytes.len() - headers, first.l4_offset, first.checksum_offset()];
        for (at, field) in (2..).step_by(2).zip(fields) {
            put(&mut header, at, (field as u16).to_ne_bytes());
        }
        Self(header)
    }
}

impl<'a> GsoPacket<'a> {
    /// `frame` is one read of the device.
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let malformed = Malformed("a packet does not suit its offloads");
        let (offload, bytes) =
            frame.split_first_chunk::<{ VirtioNetHeader::SIZE }>().ok_or(malformed)?;
        let packet = IpPacket::parse(bytes)?;
        // The header's own `hdr_len` is only a hint, and wrong for a forwarded packet.
        let [size, start, offset] =
            [4, 6, 8].map(|at| usize::from(u16::from_ne_bytes(read_array(offload, at))));
        let (header_len, gso_size, partial_checksum) = match (offload[1], packet.protocol) {
            (0, _) if offload[0] & VirtioNetHeader::NEEDS_CHECKSUM == 0 => (bytes.len(), 0, None),
            (0, _) if start >= packet.l4_offset && start + offset + 2 <= bytes.len() => {
                (bytes.len(), 0, Some((start, start + offset)))
            }
            (1 | 4, TCP) | (5, UDP) if size > 0 => {
                let headers = packet
                    .payload_start()
                    .filter(|&headers| headers < bytes.len())
                    .ok_or(malformed)?;
                (
                    headers,
                    size.min(bytes.len() - headers),
                    Some((packet.l4_offset, packet.l4_offset + packet.checksum_offset())),
                )
            }
            _ => return Err(malformed),
        };
        Ok(Self { packet, header_len, gso_size, partial_checksum })
    }

    /// The size of each packet but the last, which may be shorter.
    pub fn stride(&self) -> usize {
        self.header_len + self.gso_size
    }

    pub fn count(&self) -> usize {
        (self.packet.bytes.len() - self.header_len).div_ceil(self.gso_size.max(1)).max(1)
    }

    /// The packets, one after another, each with one hop less to live.
    pub fn segment(&self) -> Vec<u8> {
        let packet = &self.packet;
        let count = self.count();
        let (headers, payload) = packet.bytes.split_at(self.header_len);
        let mut out = Vec::with_capacity(count * headers.len() + payload.len());
        let pieces =
            payload.chunks(self.gso_size.max(1)).chain(payload.is_empty().then_some(payload));
        for (index, piece) in pieces.enumerate() {
            let at = out.len();
            out.extend_from_slice(headers);
            out.extend_from_slice(piece);
            let own = &mut out[at..];
            own[if packet.is_v4() { 8 } else { 7 }] = packet.ttl().saturating_sub(1);
            if self.gso_size > 0 {
                self.set_sequence(own, index, index + 1 == count);
                packet.set_length(own, own.len());
            } else if packet.is_v4() {
                set_v4_checksum(&mut own[..packet.l4_offset]);
            }
            if let Some((start, field)) = self.partial_checksum {
                // To UDP, zero would mean that there is none.
                let value = checksum::finish(checksum::sum(&own[start..]));
                put(
                    own,
                    field,
                    if value == [0; 2] && packet.protocol != TCP { [0xff; 2] } else { value },
                );
            }
        }
        out
    }

    /// Gives a copy of the headers its place in the sequence.
    fn set_sequence(&self, own: &mut [u8], index: usize, is_last: bool) {
        let start = self.packet.l4_offset;
        if self.packet.is_v4() {
            put(own, 4, read_u16(own, 4).wrapping_add(index as u16).to_be_bytes());
        }
        if self.packet.protocol == TCP {
            let sequence = u32::from_be_bytes(read_array(own, start + 4))
                .wrapping_add((index * self.gso_size) as u32);
            put(own, start + 4, sequence.to_be_bytes());
            own[start + 13] &=
                !(if is_last { 0 } else { FIN | PSH } | if index == 0 { 0 } else { CWR });
        }
    }
}
