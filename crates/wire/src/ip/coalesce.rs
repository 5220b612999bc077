//! The way back: neighbours of one TCP or UDP flow go to a TUN device as one packet, which crosses
//! the kernel's stack once. Only the headers are copied, and no packet overtakes another.

use std::io::IoSlice;

use super::segment::{Offload, PSH};
use super::{DONT_FRAGMENT, Packet, TCP, UDP, V4_HEADER, V6_HEADER, array, checksum, short};

/// The kernel's `UDP_MAX_SEGMENTS`.
const MAX_RUN: usize = 64;
/// IPv6, and TCP with all its options.
const MAX_HEADERS: usize = V6_HEADER + 60;
const ACK: u8 = 0x10;

/// What a device takes merged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Merging {
    pub tcp: bool,
    pub udp: bool,
}

/// Calls `write` with the pieces of each frame, and the packets that it stands for.
pub fn coalesce(
    mut packets: &[Packet<'_>],
    merging: Merging,
    mut write: impl FnMut(&[IoSlice<'_>], &[Packet<'_>]),
) {
    while let Some(first) = packets.first() {
        let (headers, run) = (mergeable(first, merging), packets);
        let run = &run[..headers.map_or(1, |headers| run_length(run, headers))];
        packets = &packets[run.len()..];
        let (Some(headers), [_, .., last]) = (headers, run) else {
            write(&[&Offload::default().0, first.bytes].map(IoSlice::new), run);
            continue;
        };
        let mut merged = [0; MAX_HEADERS];
        let (merged, offload) = (&mut merged[..headers], Offload::merged(first, headers));
        merged.copy_from_slice(&first.bytes[..headers]);
        if first.protocol == TCP {
            merged[first.start + 13] = flags(last);
        }
        first
            .resize(merged, headers + run.iter().map(|it| it.bytes.len() - headers).sum::<usize>());
        let mut pieces = [IoSlice::new(&[]); 2 + MAX_RUN];
        let all =
            [&offload.0[..], merged].into_iter().chain(run.iter().map(|it| &it.bytes[headers..]));
        pieces.iter_mut().zip(all).for_each(|(slot, piece)| *slot = IoSlice::new(piece));
        write(&pieces[..2 + run.len()], run);
    }
}

/// Where its payload starts, if it has one and could be part of a run.
fn mergeable(packet: &Packet<'_>, merging: Merging) -> Option<usize> {
    let headers = packet.payload_start().filter(|&headers| headers < packet.bytes.len())?;
    let is_plain = match packet.protocol {
        TCP => merging.tcp && flags(packet) & !PSH == ACK,
        UDP => {
            merging.udp
                && short(packet.bytes, packet.start + 6) != 0
                && usize::from(short(packet.bytes, packet.start + 4))
                    == packet.bytes.len() - packet.start
        }
        _ => false,
    };
    (is_plain && packet.start == if packet.is_v4() { V4_HEADER } else { V6_HEADER })
        .then_some(headers)
}

fn run_length(packets: &[Packet<'_>], headers: usize) -> usize {
    let (first, mut total, mut count) = (&packets[0], packets[0].bytes.len(), 1);
    while let Some(next) = packets.get(count).filter(|_| count < MAX_RUN)
        && mergeable(next, Merging { tcp: true, udp: true }) == Some(headers)
        && packets[count - 1].bytes.len() == first.bytes.len()
        && next.bytes.len() <= first.bytes.len()
        && total + next.bytes.len() - headers <= u16::MAX.into()
        && follows(&packets[count - 1], next, headers)
        // The kernel takes a merged packet's checksum on trust.
        && (count > 1 || is_intact(first))
        && is_intact(next)
    {
        (total, count) = (total + next.bytes.len() - headers, count + 1);
    }
    count
}

/// Whether segmenting would make `next` after `last`.
fn follows(last: &Packet<'_>, next: &Packet<'_>, headers: usize) -> bool {
    let (a, b, start) = (last.bytes, next.bytes, last.start);
    let same = |from: usize, to: usize| a[from..to] == b[from..to];
    let has_same_ip = match last.is_v4() {
        // The ID of a packet that is never fragmented means nothing (RFC 6864 §4.1).
        true => {
            same(0, 2)
                && same(6, 10)
                && same(12, start)
                && (short(a, 6) & DONT_FRAGMENT != 0 || short(a, 4).wrapping_add(1) == short(b, 4))
        }
        false => same(0, 4) && same(6, start),
    };
    let sequence = |bytes| u32::from_be_bytes(array(bytes, start + 4));
    has_same_ip
        && same(start, start + 4)
        && (last.protocol == UDP
            || flags(last) == ACK
                && sequence(a).wrapping_add((a.len() - headers) as u32) == sequence(b)
                && same(start + 8, start + 13)
                && same(start + 14, start + 16)
                && same(start + 18, headers))
}

fn flags(tcp: &Packet<'_>) -> u8 {
    tcp.bytes[tcp.start + 13]
}

pub(super) fn is_intact(packet: &Packet<'_>) -> bool {
    let covered = &packet.bytes[packet.start..];
    checksum::holds(packet.pseudo_sum(covered.len()) + checksum::sum(covered))
}
