//! Coalescing (GRO): consecutive packets of one TCP or UDP flow go to a TUN device as one packet,
//! which crosses the kernel's stack once. Only the headers are copied, and the order is kept.

use std::io::IoSlice;
use std::ops::Range;

use super::header::{read_array, read_u16, tcp, udp, v4, v6};
use super::segment::VirtioNetHeader;
use super::{IpPacket, TCP, UDP};

/// The kernel's `UDP_MAX_SEGMENTS`.
const MAX_SEGMENTS: usize = 64;
/// An IPv6 header and a TCP header with all its options.
const MAX_HEADER_LEN: usize = v6::HEADER_LEN + 60;

/// The protocols for which a device accepts coalesced packets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GroSupport {
    pub tcp: bool,
    pub udp: bool,
}

/// Calls `write` with the slices of each frame for the device, and the packets that the frame holds.
pub fn coalesce(
    mut packets: &[IpPacket<'_>],
    gro: GroSupport,
    mut write: impl FnMut(&[IoSlice<'_>], &[IpPacket<'_>]),
) {
    while let Some(first) = packets.first() {
        let header_len = coalescible_header_len(first, gro);
        let (run, rest) = packets.split_at(header_len.map_or(1, |len| run_len(packets, len, gro)));
        packets = rest;
        let (Some(header_len), [_, .., last]) = (header_len, run) else {
            write(&[&VirtioNetHeader::default().0, first.bytes].map(IoSlice::new), run);
            continue;
        };
        let payloads = run.iter().map(|packet| &packet.bytes[header_len..]);
        let headers = &mut [0; MAX_HEADER_LEN][..header_len];
        headers.copy_from_slice(&first.bytes[..header_len]);
        if first.protocol == TCP {
            headers[first.l4_offset + tcp::FLAGS] = last.l4()[tcp::FLAGS];
        }
        first.set_length(headers, header_len + payloads.clone().map(<[u8]>::len).sum::<usize>());
        let virtio = VirtioNetHeader::for_gso(first, header_len);
        let parts = [&virtio.0[..], headers].into_iter().chain(payloads);
        let mut slices = [IoSlice::new(&[]); 2 + MAX_SEGMENTS];
        slices.iter_mut().zip(parts).for_each(|(slice, part)| *slice = IoSlice::new(part));
        write(&slices[..2 + run.len()], run);
    }
}

/// Returns the length of the packet's headers, if the packet could be part of a run.
fn coalescible_header_len(packet: &IpPacket<'_>, gro: GroSupport) -> Option<usize> {
    let header_len = packet.payload_offset()?;
    let l4 = packet.l4();
    let is_plain_data = match packet.protocol {
        TCP => gro.tcp && l4[tcp::FLAGS] & !tcp::PSH == tcp::ACK,
        _ => {
            let has_checksum = read_u16(l4, udp::CHECKSUM) != 0;
            gro.udp && has_checksum && usize::from(read_u16(l4, udp::LENGTH)) == l4.len()
        }
    };
    let bare_ip_header_len = if packet.is_v4() { v4::HEADER_LEN } else { v6::HEADER_LEN };
    (is_plain_data && packet.l4_offset == bare_ip_header_len).then_some(header_len)
}

/// Counts the packets at the start of `packets` that can go as one.
fn run_len(packets: &[IpPacket<'_>], header_len: usize, gro: GroSupport) -> usize {
    let first = &packets[0];
    let mut total = first.bytes.len();
    let mut count = 1;
    while let Some(next) = packets.get(count).filter(|_| count < MAX_SEGMENTS)
        && coalescible_header_len(next, gro) == Some(header_len)
        && packets[count - 1].bytes.len() == first.bytes.len()
        && next.bytes.len() <= first.bytes.len()
        && total + next.bytes.len() - header_len <= u16::MAX.into()
        && is_next_segment(&packets[count - 1], next, header_len)
        // The kernel does not verify the checksum of a coalesced packet.
        && (count > 1 || first.has_valid_l4_checksum())
        && next.has_valid_l4_checksum()
    {
        total += next.bytes.len() - header_len;
        count += 1;
    }
    count
}

/// Whether segmentation would produce `next` right after `last`.
fn is_next_segment(last: &IpPacket<'_>, next: &IpPacket<'_>, header_len: usize) -> bool {
    let l4 = last.l4_offset;
    let same = |range: Range<usize>| last.bytes[range.clone()] == next.bytes[range];
    let same_l4 = |range: Range<usize>| same(l4 + range.start..l4 + range.end);
    let id = |packet: &IpPacket<'_>| read_u16(packet.bytes, v4::ID);
    let sequence =
        |packet: &IpPacket<'_>| u32::from_be_bytes(read_array(packet.l4(), tcp::SEQUENCE));
    let has_same_ip_header = if last.is_v4() {
        same(0..v4::TOTAL_LENGTH)
            && same(v4::FLAGS..v4::CHECKSUM)
            && same(v4::SOURCE..l4)
            // The ID of a packet that is never fragmented means nothing (RFC 6864 §4.1).
            && (!last.may_be_fragmented() || id(last).wrapping_add(1) == id(next))
    } else {
        same(0..v6::PAYLOAD_LENGTH) && same(v6::NEXT_HEADER..l4)
    };
    let ports = 0..4;
    has_same_ip_header
        && same_l4(ports)
        && (last.protocol == UDP
            || last.l4()[tcp::FLAGS] == tcp::ACK
                && sequence(last).wrapping_add((last.bytes.len() - header_len) as u32)
                    == sequence(next)
                && same_l4(tcp::ACKNOWLEDGMENT..tcp::FLAGS)
                && same_l4(tcp::WINDOW..tcp::CHECKSUM)
                && same(l4 + tcp::URGENT_POINTER..header_len))
}
