//! The ICMP errors that a router sends about a packet that it drops (RFC 792, RFC 1812 §4.3 and
//! RFC 4443).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::header::{put, put_u16, read_array, v4, v6};
use super::{FragmentKind, IpPacket, MIN_MTU, checksum};

const ICMP_V4: u8 = 1;
const ICMP_V6: u8 = 58;
const HEADER_LEN: usize = 8;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;
/// The largest ICMP error in IPv4 (RFC 1812 §4.3.2.3).
const MAX_V4_ERROR: usize = 576;
const TTL: u8 = 64;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const LINK_LOCAL_SOURCE: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
/// RFC 7600 and RFC 9780 reserve these source addresses for a router that has none.
const DUMMY_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
const DUMMY_V6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 1, 0, 0, 0, 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IcmpError {
    BadSource,
    NoRoute,
    Prohibited,
    TimeExceeded,
    PacketTooBig { mtu: usize },
}

impl IpPacket<'_> {
    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.is_v4() { ICMP_V4 } else { ICMP_V6 }
    }

    /// A redirect does not count as an error, since it means nothing on another link.
    pub fn is_icmp_error(&self) -> bool {
        matches!((self.is_v4(), self.icmp_type()), (true, Some(3 | 11 | 12)) | (false, Some(1..=4)))
    }

    pub fn is_redirect(&self) -> bool {
        matches!((self.is_v4(), self.icmp_type()), (true, Some(5)) | (false, Some(137)))
    }

    /// The destination of the packet that this ICMP error quotes. It is the unspecified address if
    /// the quote is too short.
    pub fn quoted_destination(&self) -> Option<IpAddr> {
        let quote = self.is_icmp_error().then(|| &self.l4()[HEADER_LEN..])?;
        Some(match self.is_v4() {
            true => read_array::<4>(quote, v4::DESTINATION).into(),
            false => read_array::<16>(quote, v6::DESTINATION).into(),
        })
    }

    /// Builds the error for this packet's sender, unless the RFCs forbid one.
    pub fn icmp_error(&self, error: IcmpError) -> Option<Vec<u8>> {
        if self.is_local() || self.fragment == FragmentKind::Later || self.is_icmp_error() {
            return None;
        }
        let type_and_code = match (error, self.is_v4()) {
            (IcmpError::BadSource | IcmpError::Prohibited, true) => [3, 13],
            (IcmpError::BadSource, false) => [1, 5],
            (IcmpError::Prohibited, false) => [1, 1],
            (IcmpError::NoRoute, true) => [3, 0],
            (IcmpError::NoRoute, false) => [1, 0],
            (IcmpError::TimeExceeded, true) => [11, 0],
            (IcmpError::TimeExceeded, false) => [3, 0],
            (IcmpError::PacketTooBig { .. }, true) => [3, 4],
            (IcmpError::PacketTooBig { .. }, false) => [2, 0],
        };
        // A host drops packets from its own address or from outside its routes, so an error comes
        // from the packet's destination. Traceroute would take that for the last hop, though.
        let source = match (error, self.is_v4()) {
            (IcmpError::TimeExceeded, true) => DUMMY_V4.into(),
            (IcmpError::TimeExceeded, false) => DUMMY_V6.into(),
            _ => self.destination,
        };
        let mtu = if let IcmpError::PacketTooBig { mtu } = error { mtu as u32 } else { 0 };
        let room =
            if self.is_v4() { MAX_V4_ERROR - v4::HEADER_LEN } else { MIN_MTU - v6::HEADER_LEN };
        let quote = &self.bytes[..self.bytes.len().min(room - HEADER_LEN)];
        let message = [&type_and_code[..], &[0; 2], &mtu.to_be_bytes(), quote].concat();
        icmp_packet(source, self.source, &message)
    }

    /// Builds the reply if this is an echo request to all nodes, by which a peer tests the
    /// tunnel's MTU (RFC 9484 §7.2).
    pub fn mtu_probe_reply(&self) -> Option<Vec<u8>> {
        let is_probe = self.destination == ALL_NODES
            && self.fragment == FragmentKind::Unfragmented
            && self.icmp_type() == Some(ECHO_REQUEST_V6);
        let reply = is_probe.then(|| [&[ECHO_REPLY_V6, 0, 0, 0], &self.l4()[4..]].concat())?;
        icmp_packet(LINK_LOCAL_SOURCE.into(), self.source, &reply)
    }

    fn icmp_type(&self) -> Option<u8> {
        (self.is_icmp() && self.fragment != FragmentKind::Later).then(|| self.l4()[0])
    }
}

/// Wraps an ICMP `message`, whose checksum is still zero, in an IP packet.
fn icmp_packet(source: IpAddr, destination: IpAddr, message: &[u8]) -> Option<Vec<u8>> {
    let protocol = if source.is_ipv4() { ICMP_V4 } else { ICMP_V6 };
    let mut bytes = ip_packet(source, destination, protocol, message)?;
    let packet = IpPacket::parse(&bytes).ok()?;
    let field = packet.l4_offset + 2;
    let pseudo_header = if packet.is_v4() { 0 } else { packet.pseudo_header_sum(message.len()) };
    put(&mut bytes, field, checksum::finish(pseudo_header + checksum::sum(message)));
    Some(bytes)
}

/// Returns `None` if the addresses differ in family, or the payload is too long.
pub(super) fn ip_packet(
    source: IpAddr,
    destination: IpAddr,
    protocol: u8,
    payload: &[u8],
) -> Option<Vec<u8>> {
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let start = [0x45, 0, 0, 0, 0, 0, 0x40, 0, TTL, protocol, 0, 0];
            let mut bytes = [&start[..], &source.octets(), &destination.octets(), payload].concat();
            let length = bytes.len().try_into().ok()?;
            put_u16(&mut bytes, v4::TOTAL_LENGTH, length);
            checksum::update_v4_header(&mut bytes[..v4::HEADER_LEN]);
            Some(bytes)
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let [high, low] = u16::try_from(payload.len()).ok()?.to_be_bytes();
            let start = [0x60, 0, 0, 0, high, low, protocol, TTL];
            Some([&start[..], &source.octets(), &destination.octets(), payload].concat())
        }
        _ => None,
    }
}
