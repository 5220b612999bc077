//! IP packets, as far as a tunnel must understand them. A packet that [`IpPacket::parse`] accepts
//! has every header that the rest of this module indexes.

mod checksum;
pub mod coalesce;
mod header;
pub mod icmp;
pub mod segment;
#[cfg(test)]
pub(crate) mod tests;

use std::net::IpAddr;

use farspan_http::proto::masque::IPV6_EXTENSION_HEADERS;
use farspan_model::codec::Malformed;
use header::{put, put_u16, read_array, read_u16, tcp, udp, v4, v6};
use ipnet::IpNet;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
/// TCP, UDP, DCCP, SCTP and UDP-Lite all start with two ports.
const PROTOCOLS_WITH_PORTS: [u8; 5] = [TCP, UDP, 33, 132, 136];
const IPV6_ROUTING: u8 = 43;
const IPV6_FRAGMENT: u8 = 44;
/// RFC 8200 §4.1 expects at most five.
const MAX_EXTENSION_HEADERS: usize = 8;
/// Every link must carry an IPv6 packet of this size (RFC 8200 §5).
pub const MIN_MTU: usize = 1280;

const TRUNCATED: Malformed = Malformed("a packet ends inside a header");
/// A source route would carry a packet beyond the destination that was authorized.
const SOURCE_ROUTE: Malformed = Malformed("a packet has a source route");

#[derive(Debug, Clone, Copy)]
pub struct IpPacket<'a> {
    bytes: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The upper-layer protocol, behind any extension headers.
    pub protocol: u8,
    /// Where the header of `protocol` starts.
    l4_offset: usize,
    fragment: FragmentKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FragmentKind {
    Unfragmented,
    First,
    Later,
}

impl<'a> IpPacket<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let packet = match bytes.first().map(|first| first >> 4) {
            Some(4) => Self::parse_v4(bytes)?,
            Some(6) => Self::parse_v6(bytes)?,
            _ => return Err(Malformed("a packet is neither IPv4 nor IPv6")),
        };
        // A first fragment too short for its ports would slip past the rules (RFC 1858 §3).
        let needs_l4_header = packet.fragment != FragmentKind::Later
            && (packet.is_icmp() || PROTOCOLS_WITH_PORTS.contains(&packet.protocol));
        let min_len = packet.l4_offset + if needs_l4_header { 8 } else { 0 };
        if bytes.len() < min_len { Err(TRUNCATED) } else { Ok(packet) }
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Returns 0 for a protocol without ports, and `None` for a packet that only follows earlier
    /// ones: a later fragment or an ICMP error.
    pub fn destination_port(&self) -> Option<u16> {
        let has_ports = PROTOCOLS_WITH_PORTS.contains(&self.protocol);
        (self.fragment != FragmentKind::Later && !self.is_icmp_error())
            .then(|| if has_ports { read_u16(self.l4(), udp::DESTINATION_PORT) } else { 0 })
    }

    pub fn ttl(&self) -> u8 {
        self.bytes[self.ttl_offset()]
    }

    pub fn may_be_fragmented(&self) -> bool {
        self.is_v4() && read_u16(self.bytes, v4::FLAGS) & v4::DONT_FRAGMENT == 0
    }

    pub fn is_local(&self) -> bool {
        is_local(self.source) || is_local(self.destination)
    }

    fn parse_v4(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let l4_offset = usize::from(bytes[0] & 15) * 4;
        let header = bytes.get(..l4_offset).ok_or(TRUNCATED)?;
        let mut options = header.get(v4::HEADER_LEN..).ok_or(TRUNCATED)?;
        if usize::from(read_u16(header, v4::TOTAL_LENGTH)) != bytes.len()
            || !checksum::is_valid(checksum::sum(header))
        {
            return Err(Malformed("a packet has a wrong length or checksum"));
        }
        loop {
            // The options are End of List, No Operation, and Loose and Strict Source Route.
            options = match *options {
                [] | [0, ..] => break,
                [1, ..] => &options[1..],
                [131 | 137, ..] => return Err(SOURCE_ROUTE),
                [_, length @ 2..=255, ..] => options.get(length.into()..).ok_or(TRUNCATED)?,
                _ => return Err(TRUNCATED),
            };
        }
        let flags = read_u16(header, v4::FLAGS);
        Ok(Self {
            bytes,
            source: read_array::<4>(header, v4::SOURCE).into(),
            destination: read_array::<4>(header, v4::DESTINATION).into(),
            protocol: header[v4::PROTOCOL],
            l4_offset,
            fragment: FragmentKind::new(flags & 0x1fff, flags & v4::MORE_FRAGMENTS != 0),
        })
    }

    fn parse_v6(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = bytes.get(..v6::HEADER_LEN).ok_or(TRUNCATED)?;
        if v6::HEADER_LEN + usize::from(read_u16(header, v6::PAYLOAD_LENGTH)) != bytes.len() {
            return Err(Malformed("a packet has a wrong length"));
        }
        let mut packet = Self {
            bytes,
            source: read_array::<16>(header, v6::SOURCE).into(),
            destination: read_array::<16>(header, v6::DESTINATION).into(),
            protocol: header[v6::NEXT_HEADER],
            l4_offset: v6::HEADER_LEN,
            fragment: FragmentKind::Unfragmented,
        };
        for _ in 0..=MAX_EXTENSION_HEADERS {
            if !IPV6_EXTENSION_HEADERS.contains(&packet.protocol)
                || packet.fragment == FragmentKind::Later
            {
                return Ok(packet);
            }
            let extension = bytes.get(packet.l4_offset..packet.l4_offset + 8).ok_or(TRUNCATED)?;
            packet.l4_offset += match packet.protocol {
                IPV6_ROUTING => return Err(SOURCE_ROUTE),
                IPV6_FRAGMENT if packet.fragment == FragmentKind::First => {
                    return Err(Malformed("a fragment holds another"));
                }
                IPV6_FRAGMENT => {
                    let field = read_u16(extension, 2);
                    packet.fragment = FragmentKind::new(field >> 3, field & 1 != 0);
                    8
                }
                _ => 8 + 8 * usize::from(extension[1]),
            };
            packet.protocol = extension[0];
        }
        Err(Malformed("a packet has too many extensions"))
    }

    fn is_v4(&self) -> bool {
        self.source.is_ipv4()
    }

    /// The upper-layer header and its payload.
    fn l4(&self) -> &'a [u8] {
        &self.bytes[self.l4_offset..]
    }

    fn ttl_offset(&self) -> usize {
        if self.is_v4() { v4::TTL } else { v6::HOP_LIMIT }
    }

    /// Where the checksum is within the TCP or UDP header.
    fn checksum_offset(&self) -> usize {
        if self.protocol == TCP { tcp::CHECKSUM } else { udp::CHECKSUM }
    }

    /// Where the payload starts, if this is an unfragmented TCP or UDP packet that has one.
    fn payload_offset(&self) -> Option<usize> {
        let l4_header_len = match (self.fragment, self.protocol) {
            (FragmentKind::Unfragmented, TCP) => {
                let length = usize::from(self.l4().get(tcp::DATA_OFFSET)? >> 4) * 4;
                (length >= tcp::HEADER_LEN).then_some(length)?
            }
            (FragmentKind::Unfragmented, UDP) => udp::HEADER_LEN,
            _ => return None,
        };
        Some(self.l4_offset + l4_header_len).filter(|&offset| offset < self.bytes.len())
    }

    fn pseudo_header_sum(&self, l4_len: usize) -> u64 {
        let addresses =
            if self.is_v4() { v4::SOURCE..v4::HEADER_LEN } else { v6::SOURCE..v6::HEADER_LEN };
        let [high, low] = (l4_len as u16).to_be_bytes();
        checksum::sum(&self.bytes[addresses]) + checksum::sum(&[0, self.protocol, high, low])
    }

    fn has_valid_l4_checksum(&self) -> bool {
        checksum::is_valid(self.pseudo_header_sum(self.l4().len()) + checksum::sum(self.l4()))
    }

    /// Rewrites `headers`, a copy of this packet's, for a packet of `length` bytes. The TCP or UDP
    /// checksum is left partial: it holds the sum of the pseudo-header.
    fn set_length(&self, headers: &mut [u8], length: usize) {
        let (ip_header, l4_header) = headers.split_at_mut(self.l4_offset);
        let l4_len = length - self.l4_offset;
        if self.is_v4() {
            put_u16(ip_header, v4::TOTAL_LENGTH, length as u16);
            checksum::update_v4_header(ip_header);
        } else {
            put_u16(ip_header, v6::PAYLOAD_LENGTH, (length - v6::HEADER_LEN) as u16);
        }
        if self.protocol == UDP {
            put_u16(l4_header, udp::LENGTH, l4_len as u16);
        }
        put(l4_header, self.checksum_offset(), checksum::fold(self.pseudo_header_sum(l4_len)));
    }
}

impl FragmentKind {
    fn new(offset: u16, has_more: bool) -> Self {
        match (offset, has_more) {
            (0, false) => Self::Unfragmented,
            (0, true) => Self::First,
            _ => Self::Later,
        }
    }
}

pub(crate) fn is_same_family(a: &IpNet, b: &IpNet) -> bool {
    a.addr().is_ipv4() == b.addr().is_ipv4()
}

/// Whether `ip` belongs to one host or link, or names many hosts. No tunnel carries such an address.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    ip.is_unspecified()
        || ip.is_loopback()
        || ip.is_multicast()
        || match ip {
            IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
        }
}
