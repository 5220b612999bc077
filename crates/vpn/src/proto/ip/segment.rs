//! Segmentation (GSO): turns one read of a TUN device into packets for the wire. With offloads on,
//! the kernel leaves checksums partial, and hands over up to 64 KiB of TCP or UDP as one packet.

use farspan_model::codec::Malformed;

use super::header::{put, put_u16, read_array, read_u16, tcp, v4};
use super::{IpPacket, TCP, UDP, checksum};

// These are the `VIRTIO_NET_HDR_` constants of the virtio specification, §5.1.6.
const NEEDS_CSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_UDP_L4: u8 = 5;

/// The `virtio_net_hdr` that precedes each packet of a TUN device, in the host's byte order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct VirtioNetHeader(pub [u8; VirtioNetHeader::SIZE]);

/// A packet from the device, which may stand for several segments.
#[derive(Clone, Copy)]
pub struct GsoPacket<'a> {
    pub packet: IpPacket<'a>,
    /// The bytes that each segment repeats. Without segmentation, that is the whole packet.
    header_len: usize,
    /// The most payload in one segment, or 0 without segmentation.
    gso_size: usize,
    partial_checksum: Option<PartialChecksum>,
}

/// A checksum that the kernel has left for the reader to finish.
#[derive(Clone, Copy)]
struct PartialChecksum {
    /// The checksum covers the packet from here on.
    start: usize,
    /// The position of the checksum field, counted from `start`.
    offset: usize,
}

impl VirtioNetHeader {
    pub const SIZE: usize = 10;

    /// Describes a packet that was coalesced from `first` and the segments after it.
    pub(super) fn for_gso(first: &IpPacket<'_>, header_len: usize) -> Self {
        let gso_type = match (first.protocol, first.is_v4()) {
            (TCP, true) => GSO_TCPV4,
            (TCP, false) => GSO_TCPV6,
            _ => GSO_UDP_L4,
        };
        let gso_size = first.bytes.len() - header_len;
        let mut header = [NEEDS_CSUM, gso_type, 0, 0, 0, 0, 0, 0, 0, 0];
        let fields = [header_len, gso_size, first.l4_offset, first.checksum_offset()];
        for (at, field) in (2..).step_by(2).zip(fields) {
            put(&mut header, at, (field as u16).to_ne_bytes());
        }
        Self(header)
    }
}

impl<'a> GsoPacket<'a> {
    /// Parses one read of the device.
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let malformed = Malformed("a packet does not suit its offloads");
        let (header, bytes) =
            frame.split_first_chunk::<{ VirtioNetHeader::SIZE }>().ok_or(malformed)?;
        let packet = IpPacket::parse(bytes)?;
        let [flags, gso_type, ..] = *header;
        // `hdr_len` is skipped: it is only a hint, and wrong for a forwarded packet.
        let [gso_size, start, offset] =
            [4, 6, 8].map(|at| usize::from(u16::from_ne_bytes(read_array(header, at))));
        let single = Self { packet, header_len: bytes.len(), gso_size: 0, partial_checksum: None };
        match (gso_type, packet.protocol) {
            (GSO_NONE, _) if flags & NEEDS_CSUM == 0 => Ok(single),
            (GSO_NONE, _) if start >= packet.l4_offset && start + offset + 2 <= bytes.len() => {
                Ok(Self { partial_checksum: Some(PartialChecksum { start, offset }), ..single })
            }
            (GSO_TCPV4 | GSO_TCPV6, TCP) | (GSO_UDP_L4, UDP) if gso_size > 0 => {
                let header_len = packet.payload_offset().ok_or(malformed)?;
                let gso_size = gso_size.min(bytes.len() - header_len);
                let partial =
                    PartialChecksum { start: packet.l4_offset, offset: packet.checksum_offset() };
                Ok(Self { packet, header_len, gso_size, partial_checksum: Some(partial) })
            }
            _ => Err(malformed),
        }
    }

    /// The size of each segment but the last, which may be shorter.
    pub fn stride(&self) -> usize {
        self.header_len + self.gso_size
    }

    pub fn count(&self) -> usize {
        (self.packet.bytes.len() - self.header_len).div_ceil(self.gso_size.max(1)).max(1)
    }

    /// Returns the segments back to back, each with its TTL decremented and its checksums complete.
    pub fn segment(&self) -> Vec<u8> {
        let packet = &self.packet;
        let count = self.count();
        let (headers, payload) = packet.bytes.split_at(self.header_len);
        let mut out = Vec::with_capacity(count * headers.len() + payload.len());
        let mut chunks = payload.chunks(self.gso_size.max(1));
        for index in 0..count {
            let at = out.len();
            out.extend_from_slice(headers);
            out.extend_from_slice(chunks.next().unwrap_or_default());
            let segment = &mut out[at..];
            segment[packet.ttl_offset()] = packet.ttl().saturating_sub(1);
            if self.gso_size > 0 {
                self.set_sequence(segment, index, index + 1 == count);
                packet.set_length(segment, segment.len());
            } else if packet.is_v4() {
                checksum::update_v4_header(&mut segment[..packet.l4_offset]);
            }
            if let Some(PartialChecksum { start, offset }) = self.partial_checksum {
                let value = match checksum::finish(checksum::sum(&segment[start..])) {
                    // In UDP, zero means that there is no checksum.
                    [0, 0] if packet.protocol != TCP => [0xff; 2],
                    value => value,
                };
                put(segment, start + offset, value);
            }
        }
        out
    }

    /// Sets the IP ID, and the TCP sequence number and flags, of the segment at `index`.
    fn set_sequence(&self, segment: &mut [u8], index: usize, is_last: bool) {
        if self.packet.is_v4() {
            put_u16(segment, v4::ID, read_u16(segment, v4::ID).wrapping_add(index as u16));
        }
        if self.packet.protocol == TCP {
            let header = &mut segment[self.packet.l4_offset..];
            let first = u32::from_be_bytes(read_array(header, tcp::SEQUENCE));
            let sequence = first.wrapping_add((index * self.gso_size) as u32);
            put(header, tcp::SEQUENCE, sequence.to_be_bytes());
            header[tcp::FLAGS] &= if is_last { !0 } else { !(tcp::FIN | tcp::PSH) };
            header[tcp::FLAGS] &= if index == 0 { !0 } else { !tcp::CWR };
        }
    }
}
