//! Any frame of a TUN device is refused or segments into packets, and those merge with no byte lost.

#![no_main]

use farspan_vpn::proto::ip::IpPacket;
use farspan_vpn::proto::ip::coalesce::{GroSupport, coalesce};
use farspan_vpn::proto::ip::icmp::IcmpError;
use farspan_vpn::proto::ip::segment::{GsoPacket, VirtioNetHeader};

/// A fuzzer would seldom find the length and checksum that it takes to get further.
fn repair(packet: &mut [u8]) {
    let length = packet.len() as u16;
    match *packet {
        [0x60..0x70, ..] if length >= 40 => {
            packet[4..6].copy_from_slice(&(length - 40).to_be_bytes())
        }
        [first @ 0x45..0x50, ..] if length >= u16::from(first & 15) * 4 => {
            packet[2..4].copy_from_slice(&length.to_be_bytes());
            packet[10..12].fill(0);
            let words = packet[..usize::from(first & 15) * 4].chunks(2);
            let sum: u32 =
                words.map(|bytes| u32::from(u16::from_be_bytes([bytes[0], bytes[1]]))).sum();
            packet[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        }
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut frame = input.to_vec();
    frame.get_mut(VirtioNetHeader::SIZE..).into_iter().for_each(repair);
    let Ok(gso) = GsoPacket::parse(&frame) else { return };
    let packet = &gso.packet;
    let _ = (packet.destination_port(), packet.quoted_destination(), packet.may_be_fragmented());
    for answer in
        [packet.icmp_error(IcmpError::TimeExceeded), packet.mtu_probe_reply()].iter().flatten()
    {
        assert!(IpPacket::parse(answer).unwrap().is_icmp());
    }
    let all = gso.segment();
    let packets: Vec<_> =
        all.chunks(gso.stride()).map(|bytes| IpPacket::parse(bytes).unwrap()).collect();
    assert_eq!(packets.len(), gso.count());
    coalesce(&packets, GroSupport { tcp: true, udp: true }, |pieces, run| {
        let frame: Vec<_> = pieces.iter().flat_map(|piece| piece.to_vec()).collect();
        let length: usize = run.iter().map(|packet| packet.bytes().len()).sum();
        assert_eq!(GsoPacket::parse(&frame).unwrap().segment().len(), length);
    });
});
