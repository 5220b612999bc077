//! What a TUN device with offloads reads and writes: a virtio header, one set of IP and transport
//! headers, and the payloads of one or more packets. Cutting and joining frames makes new headers,
//! and never copies or sums a payload.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use tun_rs::VIRTIO_NET_HDR_LEN;

pub const MAX_FRAME: usize = VIRTIO_NET_HDR_LEN + MAX_IP_LENGTH;
const MAX_IP_LENGTH: usize = 65_535;
/// The kernel's own coalescing stops here (`UDP_GRO_CNT_MAX`).
const MAX_PACKETS: usize = 64;

// The flag and the segmentation types of a virtio header (Virtio 1.3 §5.1.6).
const NEEDS_CHECKSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_UDP: u8 = 5;

const TCP: u8 = 6;
const UDP: u8 = 17;
const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

pub struct Frame {
    bytes: Vec<u8>,
    /// Where the transport header starts in the IP packet.
    transport_start: usize,
    /// The length of the IP and transport headers. It is 0 for what can be neither cut nor joined.
    header_length: usize,
    /// The payload of each packet but the last.
    segment_size: usize,
}

/// A part of a frame's payload: one packet, or several in a row.
pub struct Slice {
    frame: Arc<Frame>,
    range: Range<usize>,
}

/// Packets that are delivered as one frame, as a network card coalesces them.
#[derive(Default)]
pub struct Batch {
    slices: Vec<Slice>,
    packets: usize,
    segment_size: usize,
    payload_length: usize,
}

impl Frame {
    pub fn parse(bytes: Vec<u8>) -> Self {
        let field = |at: usize| usize::from(u16::from_ne_bytes([bytes[at], bytes[at + 1]]));
        let gso_size = field(4);
        let checksum_start = field(6);
        let mut frame = Self { bytes, transport_start: 0, header_length: 0, segment_size: 0 };
        frame.transport_start =
            if frame.is_ipv4() { usize::from(frame.ip()[0] & 0xf) * 4 } else { 40 };
        if frame.bytes[0] & NEEDS_CHECKSUM != 0 && checksum_start == frame.transport_start {
            frame.header_length = match frame.protocol() {
                TCP => frame.transport_start + usize::from(frame.transport()[12] >> 4) * 4,
                UDP => frame.transport_start + 8,
                _ => 0,
            };
        }
        let is_segmented = frame.bytes[1] != GSO_NONE && frame.header_length > 0;
        frame.segment_size = if is_segmented { gso_size } else { frame.payload().len().max(1) };
        frame
    }

    pub fn is_udp(&self) -> bool {
        self.protocol() == UDP
    }

    pub fn packets(self) -> impl Iterator<Item = Slice> {
        let length = self.payload().len();
        let size = self.segment_size;
        let frame = Arc::new(self);
        let starts = (0..length.max(1)).step_by(size);
        starts.map(move |start| Slice {
            frame: frame.clone(),
            range: start..length.min(start + size),
        })
    }

    fn ip(&self) -> &[u8] {
        &self.bytes[VIRTIO_NET_HDR_LEN..]
    }

    fn is_ipv4(&self) -> bool {
        self.ip()[0] >> 4 == 4
    }

    fn protocol(&self) -> u8 {
        self.ip()[if self.is_ipv4() { 9 } else { 6 }]
    }

    fn addresses(&self) -> &[u8] {
        &self.ip()[if self.is_ipv4() { 12..20 } else { 8..40 }]
    }

    fn transport(&self) -> &[u8] {
        &self.ip()[self.transport_start..]
    }

    fn payload(&self) -> &[u8] {
        &self.ip()[self.header_length..]
    }

    /// Whether one set of headers can stand for both frames', apart from TCP's sequence number.
    fn has_headers_of(&self, other: &Self) -> bool {
        let same =
            |range: Range<usize>| self.transport()[range.clone()] == other.transport()[range];
        let is_plain_data = |frame: &Self| frame.transport()[13] & !PSH == ACK;
        // The first two bytes of an IP header hold its version and its ECN bits.
        let is_same_flow = self.header_length == other.header_length
            && self.header_length > 0
            && self.ip()[..2] == other.ip()[..2]
            && self.protocol() == other.protocol()
            && self.addresses() == other.addresses()
            && same(0..4);
        is_same_flow
            && (self.is_udp()
                || is_plain_data(self)
                    && is_plain_data(other)
                    && same(8..12)
                    && same(14..16)
                    && same(20..self.header_length - self.transport_start))
    }
}

impl Slice {
    /// The size of the IP packet.
    pub fn size(&self) -> usize {
        self.frame.header_length + self.range.len()
    }

    /// The frame's buffer, if no other slice needs it.
    pub fn into_buffer(self) -> Option<Vec<u8>> {
        Arc::into_inner(self.frame).map(|frame| frame.bytes)
    }

    fn sequence_number(&self) -> u32 {
        let first = u32::from_be_bytes(self.frame.transport()[4..8].try_into().unwrap());
        first.wrapping_add(self.range.start as u32)
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.frame, &next.frame) && self.range.end == next.range.start
    }

    fn ends_frame(&self) -> bool {
        self.range.end == self.frame.payload().len()
    }
}

impl Batch {
    /// Whether `packet` can be pushed. A device takes joined UDP only from Linux 6.2 on.
    pub fn accepts(&self, packet: &Slice, joins_udp: bool) -> bool {
        let Some(last) = self.slices.last() else { return true };
        let fits = self.packets < MAX_PACKETS
            && self.payload_length == self.packets * self.segment_size
            && (1..=self.segment_size).contains(&packet.range.len())
            && self.payload_length + packet.size() <= MAX_IP_LENGTH;
        let is_next = || match packet.frame.protocol() {
            UDP => joins_udp,
            _ => {
                packet.sequence_number()
                    == last.sequence_number().wrapping_add(last.range.len() as u32)
            }
        };
        fits && (last.is_followed_by(packet)
            || last.frame.has_headers_of(&packet.frame) && is_next())
    }

    pub fn push(&mut self, packet: Slice) {
        if self.packets == 0 {
            self.segment_size = packet.range.len();
        }
        self.packets += 1;
        self.payload_length += packet.range.len();
        match self.slices.last_mut() {
            Some(last) if last.is_followed_by(&packet) => last.range.end = packet.range.end,
            _ => self.slices.push(packet),
        }
    }

    /// Passes the frame to `write`, if there is one, and empties the batch.
    pub fn flush(&mut self, write: impl FnOnce(&[IoSlice])) -> impl Iterator<Item = Slice> {
        match &self.slices[..] {
            [] => {}
            [only] if only.range.start == 0 && only.ends_frame() => {
                write(&[IoSlice::new(&only.frame.bytes)]);
            }
            slices => {
                let headers = self.headers();
                let payloads =
                    slices.iter().map(|slice| &slice.frame.payload()[slice.range.clone()]);
                let parts = [&headers[..]].into_iter().chain(payloads);
                write(&parts.map(IoSlice::new).collect::<Vec<_>>());
            }
        }
        self.packets = 0;
        self.payload_length = 0;
        self.slices.drain(..)
    }

    fn headers(&self) -> Vec<u8> {
        let first = &self.slices[0];
        let last = self.slices.last().unwrap();
        let frame = &*first.frame;
        let mut headers = frame.bytes[..VIRTIO_NET_HDR_LEN + frame.header_length].to_vec();
        let (virtio, packet) = headers.split_at_mut(VIRTIO_NET_HDR_LEN);
        let (ip, transport) = packet.split_at_mut(frame.transport_start);
        let transport_length = transport.len() + self.payload_length;

        virtio[1] = match frame.protocol() {
            _ if self.packets == 1 => GSO_NONE,
            UDP => GSO_UDP,
            _ if frame.is_ipv4() => GSO_TCPV4,
            _ => GSO_TCPV6,
        };
        virtio[2..4].copy_from_slice(&(frame.header_length as u16).to_ne_bytes());
        virtio[4..6].copy_from_slice(&(self.segment_size as u16).to_ne_bytes());

        if frame.is_ipv4() {
            let id = usize::from(u16::from_be_bytes([ip[4], ip[5]]));
            put(&mut ip[2..], frame.transport_start + transport_length);
            put(&mut ip[4..], id + first.range.start / frame.segment_size);
            put(&mut ip[10..], 0);
            let checksum = !sum(ip, 0);
            put(&mut ip[10..], checksum);
        } else {
            put(&mut ip[4..], transport_length);
        }

        // With `NEEDS_CHECKSUM`, the checksum field holds only the sum of the pseudo-header.
        let partial = sum(frame.addresses(), usize::from(frame.protocol()) + transport_length);
        if frame.is_udp() {
            put(&mut transport[4..], transport_length);
            put(&mut transport[6..], partial);
        } else {
            transport[4..8].copy_from_slice(&first.sequence_number().to_be_bytes());
            transport[13] &= !(FIN | PSH);
            if last.ends_frame() {
                transport[13] |= last.frame.transport()[13] & (FIN | PSH);
            }
            put(&mut transport[16..], partial);
        }
        headers
    }
}

/// Writes the low 16 bits of `value` at the start of `field`.
fn put(field: &mut [u8], value: usize) {
    field[..2].copy_from_slice(&(value as u16).to_be_bytes());
}

/// The one's complement sum of RFC 1071.
fn sum(bytes: &[u8], initial: usize) -> usize {
    let words = bytes.chunks(2).map(|word| usize::from(u16::from_be_bytes([word[0], word[1]])));
    let total = initial + words.sum::<usize>();
    let folded = (total & 0xffff) + (total >> 16);
    (folded & 0xffff) + (folded >> 16)
}
