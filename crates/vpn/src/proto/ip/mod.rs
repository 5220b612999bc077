//! IP packets, as far as a tunnel must know them. What [`IpPacket::parse`] accepts has all the headers
//! that the rest of this module reads.

mod checksum;
pub mod coalesce;
pub mod icmp;
pub mod segment;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use farspan_http::proto::masque::EXTENSIONS;
use farspan_model::codec::Malformed;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
/// Those and DCCP, SCTP and UDP-Lite, which all start with two ports.
const WITH_PORTS: [u8; 5] = [TCP, UDP, 33, 132, 136];
/// RFC 8200 §4.1 allows for five.
const MAX_EXTENSIONS: usize = 8;
/// Every link must carry this much of IPv6 (RFC 8200 §5).
pub const MIN_MTU: usize = 1280;

const V4_HEADER: usize = 20;
const V6_HEADER: usize = 40;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;

const TRUNCATED: Malformed = Malformed("a packet ends inside a header");
/// It would carry a packet on past the address that was judged.
const SOURCE_ROUTE: Malformed = Malformed("a packet has a source route");

#[derive(Debug, Clone, Copy)]
pub struct IpPacket<'a> {
    bytes: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The first that is no extension.
    pub protocol: u8,
    /// Where that protocol's header is.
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
        let is_read = packet.fragment != FragmentKind::Later
            && (packet.is_icmp() || WITH_PORTS.contains(&packet.protocol));
        if bytes.len() < packet.l4_offset + if is_read { 8 } else { 0 } {
            Err(TRUNCATED)
        } else {
            Ok(packet)
        }
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Zero for a protocol that has no ports. Nothing for what only follows other packets: a later
    /// fragment, or an ICMP error.
    pub fn destination_port(&self) -> Option<u16> {
        let has_ports = WITH_PORTS.contains(&self.protocol);
        (self.fragment != FragmentKind::Later && !self.is_icmp_error())
            .then(|| if has_ports { read_u16(self.bytes, self.l4_offset + 2) } else { 0 })
    }

    pub fn ttl(&self) -> u8 {
        self.bytes[if self.is_v4() { 8 } else { 7 }]
    }

    pub fn may_be_fragmented(&self) -> bool {
        self.is_v4() && read_u16(self.bytes, 6) & DONT_FRAGMENT == 0
    }

    pub fn is_local(&self) -> bool {
        is_local(self.source) || is_local(self.destination)
    }

    fn is_v4(&self) -> bool {
        self.source.is_ipv4()
    }

    fn parse_v4(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let l4_offset = usize::from(bytes[0] & 15) * 4;
        let header = bytes.get(..l4_offset).filter(|_| l4_offset >= V4_HEADER).ok_or(TRUNCATED)?;
        if usize::from(read_u16(header, 2)) != bytes.len()
            || !checksum::is_valid(checksum::sum(header))
        {
            return Err(Malformed("a packet has a wrong length or checksum"));
        }
        let mut options = &header[V4_HEADER..];
        loop {
            options = match *options {
                [] | [0, ..] => break,
                [1, ..] => &options[1..],
                [131 | 137, ..] => return Err(SOURCE_ROUTE),
                [_, length @ 2..=255, ..] => options.get(length.into()..).ok_or(TRUNCATED)?,
                _ => return Err(TRUNCATED),
            };
        }
        let fragment = read_u16(header, 6);
        let [source, destination] = [12, 16].map(|at| read_array::<4>(header, at).into());
        Ok(Self {
            bytes,
            source,
            destination,
            protocol: header[9],
            l4_offset,
            fragment: FragmentKind::of(fragment & 0x1fff, fragment & MORE_FRAGMENTS),
        })
    }

    fn parse_v6(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = bytes.get(..V6_HEADER).ok_or(TRUNCATED)?;
        if V6_HEADER + usize::from(read_u16(header, 4)) != bytes.len() {
            return Err(Malformed("a packet has a wrong length"));
        }
        let [source, destination] = [8, 24].map(|at| read_array::<16>(header, at).into());
        let mut packet = Self {
            bytes,
            source,
            destination,
            protocol: header[6],
            l4_offset: V6_HEADER,
            fragment: FragmentKind::Unfragmented,
        };
        for _ in 0..=MAX_EXTENSIONS {
            if !EXTENSIONS.contains(&packet.protocol) || packet.fragment == FragmentKind::Later {
                return Ok(packet);
            }
            let extension = bytes.get(packet.l4_offset..packet.l4_offset + 8).ok_or(TRUNCATED)?;
            packet.l4_offset += match packet.protocol {
                43 => return Err(SOURCE_ROUTE),
                44 if packet.fragment == FragmentKind::First => {
                    return Err(Malformed("a fragment holds another"));
                }
                44 => {
                    packet.fragment =
                        FragmentKind::of(read_u16(extension, 2) >> 3, read_u16(extension, 2) & 1);
                    8
                }
                _ => 8 + 8 * usize::from(extension[1]),
            };
            packet.protocol = extension[0];
        }
        Err(Malformed("a packet has too many extensions"))
    }

    /// The sum of the pseudo-header, for `length` bytes of its protocol.
    fn pseudo_header_sum(&self, length: usize) -> u64 {
        let addresses =
            if self.is_v4() { &self.bytes[12..V4_HEADER] } else { &self.bytes[8..V6_HEADER] };
        let [high, low] = (length as u16).to_be_bytes();
        checksum::sum(addresses) + checksum::sum(&[0, self.protocol, high, low])
    }

    /// Where the payload of a whole TCP or UDP packet starts.
    fn payload_start(&self) -> Option<usize> {
        let length = match (self.fragment, self.protocol) {
            (FragmentKind::Unfragmented, TCP) => {
                Some(usize::from(self.bytes.get(self.l4_offset + 12)? >> 4) * 4)
                    .filter(|&it| it >= 20)?
            }
            (FragmentKind::Unfragmented, UDP) => 8,
            _ => return None,
        };
        Some(self.l4_offset + length).filter(|&end| end <= self.bytes.len())
    }

    /// Where the checksum is in the header of TCP or UDP.
    fn checksum_offset(&self) -> usize {
        if self.protocol == TCP { 16 } else { 6 }
    }

    /// Makes `headers`, a copy of this one's, those of a packet of `length` bytes. They then have
    /// the sum of the pseudo-header, for the checksum of TCP or UDP to be completed from.
    fn set_length(&self, headers: &mut [u8], length: usize) {
        if self.is_v4() {
            put(headers, 2, (length as u16).to_be_bytes());
            set_v4_checksum(&mut headers[..self.l4_offset]);
        } else {
            put(headers, 4, ((length - V6_HEADER) as u16).to_be_bytes());
        }
        if self.protocol == UDP {
            put(headers, self.l4_offset + 4, ((length - self.l4_offset) as u16).to_be_bytes());
        }
        put(
            headers,
            self.l4_offset + self.checksum_offset(),
            checksum::fold(self.pseudo_header_sum(length - self.l4_offset)),
        );
    }
}

impl FragmentKind {
    fn of(offset: u16, more: u16) -> Self {
        match (offset, more) {
            (0, 0) => Self::Unfragmented,
            (0, _) => Self::First,
            _ => Self::Later,
        }
    }
}

/// Whether `ip` is for one link or for many hosts, and so for no tunnel.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_unspecified()
        || ip.is_loopback()
        || ip.is_multicast()
        || match ip {
            IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
        }
}

/// Sets the checksum of an IPv4 header.
fn set_v4_checksum(header: &mut [u8]) {
    put(header, 10, [0; 2]);
    put(header, 10, checksum::finish(checksum::sum(header)));
}

fn read_array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn read_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(read_array(bytes, at))
}

fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
