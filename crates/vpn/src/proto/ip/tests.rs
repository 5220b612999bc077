use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::coalesce::{GroSupport, coalesce};
use super::icmp::{IcmpError, ip_packet};
use super::segment::{GsoPacket, VirtioNetHeader};
use super::*;

const FULL_GRO: GroSupport = GroSupport { tcp: true, udp: true };

pub fn packet_between(source: &str, destination: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
    ip_packet(source.parse().unwrap(), destination.parse().unwrap(), protocol, payload).unwrap()
}

fn packet(is_v4: bool, protocol: u8, payload: &[u8]) -> Vec<u8> {
    match is_v4 {
        true => packet_between("10.0.0.1", "10.0.0.2", protocol, payload),
        false => packet_between("fd00::1", "fd00::2", protocol, payload),
    }
}

/// Builds the frame that the kernel would hand over for segments of `size` bytes.
fn frame(is_v4: bool, protocol: u8, port: u8, payload: &[u8], size: usize) -> Vec<u8> {
    let tcp =
        [0, port, 0, 80, 255, 255, 255, 0, 0, 0, 0, 7, 0x60, 0x18, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1];
    let l4_header = &tcp[..if protocol == TCP { 24 } else { 8 }];
    let mut bytes = packet(is_v4, protocol, &[l4_header, payload].concat());
    let copy = bytes.clone();
    let whole = IpPacket::parse(&copy).unwrap();
    whole.set_length(&mut bytes, copy.len());
    let mut offload = VirtioNetHeader::for_gso(&whole, whole.l4_offset + l4_header.len()).0;
    put(&mut offload, 4, (size as u16).to_ne_bytes());
    [&offload[..], &bytes].concat()
}

fn segments(frame: &[u8]) -> Vec<Vec<u8>> {
    let gso = GsoPacket::parse(frame).unwrap();
    let all: Vec<_> = gso.segment().chunks(gso.stride()).map(Vec::from).collect();
    assert_eq!(all.len(), gso.count());
    all
}

fn frames(packets: &[Vec<u8>], gro: GroSupport) -> Vec<Vec<u8>> {
    let packets = packets.iter().map(|bytes| IpPacket::parse(bytes).unwrap()).collect::<Vec<_>>();
    let mut frames = Vec::new();
    coalesce(&packets, gro, |slices, _| {
        frames.push(slices.iter().flat_map(|slice| slice.to_vec()).collect())
    });
    frames
}

/// Returns the packet as it is `hops` later, with its IPv4 ID zeroed.
fn aged(packet: &[u8], hops: u8) -> Vec<u8> {
    let mut packet = packet.to_vec();
    if packet[0] >> 4 == 4 {
        put_u16(&mut packet, v4::ID, 0);
        packet[v4::TTL] -= hops;
        checksum::update_v4_header(&mut packet[..v4::HEADER_LEN]);
    } else {
        packet[v6::HOP_LIMIT] -= hops;
    }
    packet
}

#[test]
fn the_checksum_is_that_of_rfc_1071() {
    let bytes = [0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7, 0x01];
    assert_eq!(
        [8, 9].map(|length| checksum::fold(checksum::sum(&bytes[..length]))),
        [[0xdd, 0xf2], [0xde, 0xf2]]
    );
}

#[test]
fn ports_are_found_behind_extensions_and_cannot_hide() {
    let udp = [0, 1, 0, 53, 0, 8, 0, 0];
    let port = |protocol, parts: &[&[u8]]| {
        IpPacket::parse(&packet(false, protocol, &parts.concat()))
            .map(|packet| packet.destination_port())
    };
    let options = [44, 0, 0, 0, 0, 0, 0, 0];
    let first = [UDP, 0, 0, 1, 0, 0, 0, 0];
    let later = [UDP, 0, 0, 8, 0, 0, 0, 0];
    assert_eq!(port(60, &[&options, &first, &udp]), Ok(Some(53)));
    assert_eq!(port(44, &[&later, &udp]), Ok(None));
    assert_eq!(port(47, &[]), Ok(Some(0)));
    assert_eq!(port(44, &[&first]), Err(TRUNCATED));
    assert_eq!(port(43, &[&first, &udp]), Err(SOURCE_ROUTE));
    assert!(port(44, &[&[44, 0, 0, 1, 0, 0, 0, 0], &later, &udp]).is_err());
    assert!(port(0, &[&[0; 80]]).is_err());

    let mut routed = packet(true, UDP, &[&[1, 131, 3, 4][..], &udp].concat());
    routed[0] = 0x46;
    checksum::update_v4_header(&mut routed[..24]);
    assert_eq!(IpPacket::parse(&routed).err(), Some(SOURCE_ROUTE));
}

#[test]
fn an_icmp_error_fits_any_link_and_causes_no_further_error() {
    for (is_v4, length) in [(true, 576), (false, MIN_MTU)] {
        let error = IpPacket::parse(&packet(is_v4, UDP, &[0; 1400]))
            .unwrap()
            .icmp_error(IcmpError::PacketTooBig { mtu: 1300 })
            .unwrap();
        let error = IpPacket::parse(&error).unwrap();
        assert_eq!((error.bytes.len(), read_u16(error.bytes, error.l4_offset + 6)), (length, 1300));
        assert_eq!(error.quoted_destination(), Some(error.source));
        assert!(error.is_icmp_error() && error.icmp_error(IcmpError::NoRoute).is_none());
    }
}

#[test]
fn a_probe_of_the_mtu_is_answered_at_its_size() {
    let mut probe = packet(false, 58, &[128; 1240]);
    assert_eq!(IpPacket::parse(&probe).unwrap().mtu_probe_reply(), None);
    put(&mut probe, 24, "ff02::1".parse::<std::net::Ipv6Addr>().unwrap().octets());
    let reply = IpPacket::parse(&probe).unwrap().mtu_probe_reply().unwrap();
    assert_eq!((reply[40], &reply[44..]), (129, &probe[44..]));
    assert!(IpPacket::parse(&reply).unwrap().has_valid_l4_checksum());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default() })]

    #[test]
    fn coalescing_undoes_segmentation(is_v4: bool, is_tcp: bool, size in 1..1000usize, count in 2..=64usize, short in 0..1000usize, seed: u8) {
        let payload: Vec<_> = (0..size * count - short % size).map(|at| (at as u8).wrapping_mul(seed)).collect();
        let given = frame(is_v4, if is_tcp { TCP } else { UDP }, 1, &payload, size);
        let packets = segments(&given);
        prop_assert_eq!(packets.len(), count);
        prop_assert!(packets.iter().all(|bytes| IpPacket::parse(bytes).unwrap().has_valid_l4_checksum()));
        let (offload, whole) = given.split_at(VirtioNetHeader::SIZE);
        prop_assert!(frames(&packets, FULL_GRO) == [[offload, &aged(whole, 1)].concat()]);
        prop_assert_eq!(frames(&packets, GroSupport::default()).len(), count);
    }

    /// Flows interleave, and packets are lost, repeated and damaged.
    #[test]
    fn segmentation_undoes_coalescing(
        flows in prop::collection::vec((any::<bool>(), any::<bool>(), 0..2u8, 1..6000usize, 500..502usize), 1..4),
        picks in prop::collection::vec((0..3usize, 0..12usize, 1..12usize, prop::option::weighted(0.3, 20..1000usize)), 1..12),
    ) {
        let flows: Vec<_> = flows.iter().map(|&(is_v4, is_tcp, port, length, size)| segments(&frame(is_v4, if is_tcp { TCP } else { UDP }, port, &vec![port + 1; length], size))).collect();
        let mut packets = Vec::new();
        for (flow, skip, take, damage) in picks {
            packets.extend(flows[flow % flows.len()].iter().skip(skip).take(take).cloned());
            if let Some((at, last)) = damage.zip(packets.last_mut()) {
                let at = at % last.len();
                last[at] ^= u8::from(at >= 20);
            }
        }
        let again = frames(&packets, FULL_GRO).iter().flat_map(|frame| segments(frame)).map(|packet| aged(&packet, 0)).collect::<Vec<_>>();
        prop_assert!(again == packets.iter().map(|packet| aged(packet, 1)).collect::<Vec<_>>());
    }
}
