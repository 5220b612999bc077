//! The way back: neighbours of one TCP or UDP flow go to a TUN device as one packet, which crosses
//! the kernel's stack once. Only the headers are copied, and no packet overtakes another.

use std::io::IoSlice;

use super::segment::{PSH, VirtioNetHeader};
use super::{
    DONT_FRAGMENT, IpPacket, TCP, UDP, V4_HEADER, V6_HEADER, checksum, read_array, read_u16,
};

/// The kernel's `UDP_MAX_SEGMENTS`.
const MAX_SEGMENTS: usize = 64;
/// IPv6, and TCP with all its options.
const MAX_HEADERS: usize = V6_HEADER + 60;
const ACK: u8 = 0x10;

/// What a device takes merged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GroSupport {
    pub tcp: bool,
    pub udp: bool,
}

/// Calls `write` with the pieces of each frame, and the packets that it stands for.
pub fn coalesce(
    mut packets: &[IpPacket<'_>],
    merging: GroSupport,
    mut write: impl FnMut(&[IoSlice<'_>], &[IpPacket<'_>]),
) {
    while let Some(first) = packets.first() {
        let headers = mergeable(first, merging);
        let run = packets;
        let run = &run[..headers.map_or(1, |headers| run_length(run, headers))];
        packets = &packets[run.len()..];
        let (Some(headers), [_, .., last]) = (headers, run) else {
            write(&[&VirtioNetHeader::default().0, first.bytes].map(IoSlice::new), run);
            continue;
        };
        let mut merged = [0; MAX_HEADERS];
        let merged = &mut merged[..headers];
        let offload = VirtioNetHeader::for_gso(first, headers);
        merged.copy_from_slice(&first.bytes[..headers]);
        if first.protocol == TCP {
            merged[first.l4_offset + 13] = tcp_flags(last);
        }
        first.set_length(
            merged,
            headers + run.iter().map(|it| it.bytes.len() - headers).sum::<usize>(),
        );
        let mut pieces = [IoSlice::new(&[]); 2 + MAX_SEGMENTS];
        let all =
            [&offload.0[..], merged].into_iter().chain(run.iter().map(|it| &it.bytes[headers..]));
        pieces.iter_mut().zip(all).for_each(|(slot, piece)| *slot = IoSlice::new(piece));
        write(&pieces[..2 + run.len()], run);
    }
}

/// Where its payload starts, if it has one and could be part of a run.
fn mergeable(packet: &IpPacket<'_>, merging: GroSupport) -> Option<usize> {
    let headers = packet.payload_start().filter(|&headers| headers < packet.bytes.len())?;
    let is_plain = match packet.protocol {
        TCP => merging.tcp && tcp_flags(packet) & !PSH == ACK,
        UDP => {
            merging.udp
                && read_u16(packet.bytes, packet.l4_offset + 6) != 0
                && usize::from(read_u16(packet.bytes, packet.l4_offset + 4))
                    == packet.bytes.len() - packet.l4_offset
        }
        _ => false,
    };
    (is_plain && packet.l4_offset == if packet.is_v4() { V4_HEADER } else { V6_HEADER })
        .then_some(headers)
}

fn run_length(packets: &[IpPacket<'_>], headers: usize) -> usize {
    let first = &packets[0];
    let mut total = packets[0].bytes.len();
    let mut count = 1;
    while let Some(next) = packets.get(count).filter(|_| count < MAX_SEGMENTS)
        && mergeable(next, GroSupport { tcp: true, udp: true }) == Some(headers)
        && packets[count - 1].bytes.len() == first.bytes.len()
        && next.bytes.len() <= first.bytes.len()
        && total + next.bytes.len() - headers <= u16::MAX.into()
        && follows(&packets[count - 1], next, headers)
        // The kernel takes a merged packet's checksum on trust.
        && (count > 1 || has_valid_checksum(first))
        && has_valid_checksum(next)
    {
        (total, count) = (total + next.bytes.len() - headers, count + 1);
    }
    count
}

/// Whether segmenting would make `next` after `last`.
fn follows(last: &IpPacket<'_>, next: &IpPacket<'_>, headers: usize) -> bool {
    let a = last.bytes;
    let b = next.bytes;
    let start = last.l4_offset;
    let same = |from: usize, to: usize| a[from..to] == b[from..to];
    let has_same_ip = match last.is_v4() {
        // The ID of a packet that is never fragmented means nothing (RFC 6864 §4.1).
        true => {
            same(0, 2)
                && same(6, 10)
                && same(12, start)
                && (read_u16(a, 6) & DONT_FRAGMENT != 0
                    || read_u16(a, 4).wrapping_add(1) == read_u16(b, 4))
        }
        false => same(0, 4) && same(6, start),
    };
    let sequence = |bytes| u32::from_be_bytes(read_array(bytes, start + 4));
    has_same_ip
        && same(start, start + 4)
        && (last.protocol == UDP
            || tcp_flags(last) == ACK
                && sequence(a).wrapping_add((a.len() - headers) as u32) == sequence(b)
                && same(start + 8, start + 13)
                && same(start + 14, start + 16)
                && same(start + 18, headers))
}

fn tcp_flags(tcp: &IpPacket<'_>) -> u8 {
    tcp.bytes[tcp.l4_offset + 13]
}

pub(super) fn has_valid_checksum(packet: &IpPacket<'_>) -> bool {
    let covered = &packet.bytes[packet.l4_offset..];
    checksum::is_valid(packet.pseudo_header_sum(covered.len()) + checksum::sum(covered))
}
