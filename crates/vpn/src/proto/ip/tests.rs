use bytes::Bytes;
use farspan_http::proto::capsule::{Capsule, CapsuleDecoder};
use farspan_http::proto::connect_ip::{AssignedAddress, IpCapsule};
use farspan_http::proto::masque::MasqueKind;
use farspan_model::IpRoutes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::coalesce::{GroSupport, coalesce, has_valid_checksum};
use super::icmp::{IcmpError, ip_header};
use super::segment::{GsoPacket, VirtioNetHeader};
use super::*;

const BOTH: GroSupport = GroSupport { tcp: true, udp: true };

fn packet(is_v4: bool, protocol: u8, body: &[u8]) -> Vec<u8> {
    let [from, to] = if is_v4 { ["10.0.0.1", "10.0.0.2"] } else { ["fd00::1", "fd00::2"] }
        .map(|it| it.parse().unwrap());
    [&ip_header(from, to, protocol, body.len()).unwrap(), body].concat()
}

/// What the kernel would hand over, for segments of `size`.
fn frame(is_v4: bool, protocol: u8, port: u8, payload: &[u8], size: usize) -> Vec<u8> {
    let tcp =
        [0, port, 0, 80, 255, 255, 255, 0, 0, 0, 0, 7, 0x60, 0x18, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1];
    let own = &tcp[..if protocol == TCP { 24 } else { 8 }];
    let mut bytes = packet(is_v4, protocol, &[own, payload].concat());
    let copy = bytes.clone();
    let whole = IpPacket::parse(&copy).unwrap();
    whole.set_length(&mut bytes, copy.len());
    let mut offload = VirtioNetHeader::for_gso(&whole, whole.l4_offset + own.len()).0;
    put(&mut offload, 4, (size as u16).to_ne_bytes());
    [&offload[..], &bytes].concat()
}

fn segments(frame: &[u8]) -> Vec<Vec<u8>> {
    let bundle = GsoPacket::parse(frame).unwrap();
    let all: Vec<_> = bundle.segment().chunks(bundle.stride()).map(Vec::from).collect();
    assert_eq!(all.len(), bundle.count());
    all
}

fn frames(packets: &[Vec<u8>], merging: GroSupport) -> Vec<Vec<u8>> {
    let packets = packets.iter().map(|it| IpPacket::parse(it).unwrap()).collect::<Vec<_>>();
    let mut frames = Vec::new();
    coalesce(&packets, merging, |pieces, _| {
        frames.push(pieces.iter().flat_map(|it| it.to_vec()).collect())
    });
    frames
}

/// One hop later, with an IPv4 packet's ID left out.
fn aged(packet: &[u8], hops: u8) -> Vec<u8> {
    let mut packet = packet.to_vec();
    if packet[0] >> 4 == 4 {
        (packet[4], packet[5], packet[8]) = (0, 0, packet[8] - hops);
        set_v4_checksum(&mut packet[..V4_HEADER]);
    } else {
        packet[7] -= hops;
    }
    packet
}

fn decode(capsule: &[u8]) -> Result<Option<Capsule>, Malformed> {
    CapsuleDecoder::new(MasqueKind::Ip).next(&mut Bytes::copy_from_slice(capsule))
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
        IpPacket::parse(&packet(false, protocol, &parts.concat())).map(|it| it.destination_port())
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
    set_v4_checksum(&mut routed[..24]);
    assert_eq!(IpPacket::parse(&routed).err(), Some(SOURCE_ROUTE));
}

#[test]
fn an_error_fits_any_link_and_gets_none_in_turn() {
    for (is_v4, length) in [(true, 576), (false, MIN_MTU)] {
        let error = IpPacket::parse(&packet(is_v4, UDP, &[0; 1400]))
            .unwrap()
            .icmp_error(IcmpError::PacketTooBig(1300))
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
    assert!(
        reply[40] == 129
            && reply[44..] == probe[44..]
            && has_valid_checksum(&IpPacket::parse(&reply).unwrap())
    );
}

#[test]
fn every_request_is_answered_and_nothing_held_is_left_out() {
    let address =
        |request_id, prefix: &str| AssignedAddress { request_id, prefix: prefix.parse().unwrap() };
    let held = ["10.0.0.2/32", "fd00::2/128"].map(|it| it.parse().unwrap());
    let notice = IpCapsule::assign(&held, &[address(7, "0.0.0.0/24"), address(8, "fd00::9/128")]);
    assert_eq!(
        notice,
        IpCapsule::AddressAssign(vec![
            address(7, "10.0.0.2/32"),
            address(8, "::/128"),
            address(0, "fd00::2/128")
        ])
    );
    let routes =
        IpRoutes::from_prefixes(["fd00::/8", "10.0.0.0/8"].map(|it| it.parse().unwrap()), 6);
    for notice in [
        notice,
        IpCapsule::AddressAssign(Vec::new()),
        IpCapsule::AddressRequest(vec![AssignedAddress::unspecified(1, true)]),
        IpCapsule::RouteAdvertisement(routes),
    ] {
        let mut capsule = Vec::new();
        notice.encode(&mut capsule);
        assert_eq!(decode(&capsule), Ok(Some(Capsule::Control(notice))));
    }
}

#[test]
fn malformed_notices_are_errors() {
    let span = |first, last| [4, 10, 0, 0, first, 10, 0, 0, last, 0];
    let routes = |spans: &[[u8; 10]]| [&[3, 10 * spans.len() as u8][..], &spans.concat()].concat();
    assert!(decode(&routes(&[span(1, 2), span(3, 3)])).is_ok());
    for capsule in [
        routes(&[span(2, 1)]),
        routes(&[span(1, 2), span(2, 3)]),
        vec![2, 0],
        vec![2, 7, 0, 4, 0, 0, 0, 0, 32],
        vec![1, 7, 0, 5, 0, 0, 0, 0, 32],
        vec![1, 7, 0, 4, 0, 0, 0, 1, 24],
        vec![1, 7, 0, 4, 0, 0, 0, 0, 33],
        vec![1, 2, 0, 4],
        vec![3, 0x80, 2, 0, 0],
    ] {
        assert!(decode(&capsule).is_err(), "{capsule:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..Default::default() })]

    #[test]
    fn coalescing_undoes_segmentation(is_v4: bool, is_tcp: bool, size in 1..1000usize, count in 2..=64usize, short in 0..1000usize, seed: u8) {
        let payload: Vec<_> = (0..size * count - short % size).map(|at| (at as u8).wrapping_mul(seed)).collect();
        let given = frame(is_v4, if is_tcp { TCP } else { UDP }, 1, &payload, size);
        let packets = segments(&given);
        prop_assert!(packets.len() == count && packets.iter().all(|it| has_valid_checksum(&IpPacket::parse(it).unwrap())));
        let (offload, whole) = given.split_at(VirtioNetHeader::SIZE);
        prop_assert!(frames(&packets, BOTH) == [[offload, &aged(whole, 1)].concat()]);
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
        let again = frames(&packets, BOTH).iter().flat_map(|it| segments(it)).map(|it| aged(&it, 0)).collect::<Vec<_>>();
        prop_assert!(again == packets.iter().map(|it| aged(it, 1)).collect::<Vec<_>>());
    }
}
