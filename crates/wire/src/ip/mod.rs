//! IP packets, as far as a tunnel must know them. What [`Packet::parse`] accepts has all the headers
//! that the rest of this module reads.

mod checksum;
pub mod coalesce;
pub mod icmp;
pub mod notice;
pub mod segment;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use crate::Malformed;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
/// Those and DCCP, SCTP and UDP-Lite, which all start with two ports.
const WITH_PORTS: [u8; 5] = [TCP, UDP, 33, 132, 136];
/// IPv6's hop-by-hop options, routing header, fragment header and destination options.
pub const EXTENSIONS: [u8; 4] = [0, 43, 44, 60];
/// RFC 8200 §4.1 allows for five.
const MAX_EXTENSIONS: usize = 8;
/// Every link must carry this much of IPv6 (RFC 8200 §5).
pub const MIN_MTU: usize = 1280;

const V4_HEADER: usize = 20;
const V6_HEADER: usize = 40;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;

const SHORT: Malformed = Malformed("a packet ends inside a header");
/// It would carry a packet on past the address that was judged.
const SOURCE_ROUTE: Malformed = Malformed("a packet has a source route");

#[derive(Debug, Clone, Copy)]
pub struct Packet<'a> {
    bytes: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The first that is no extension.
    pub protocol: u8,
    /// Where that protocol's header is.
    start: usize,
    part: Part,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Part {
    Whole,
    First,
    Later,
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let packet = match bytes.first().map(|first| first >> 4) {
            Some(4) => Self::v4(bytes)?,
            Some(6) => Self::v6(bytes)?,
            _ => return Err(Malformed("a packet is neither IPv4 nor IPv6")),
        };
        // A first fragment too short for its ports would slip past the rules (RFC 1858 §3).
        let is_read = packet.part != Part::Later
            && (packet.is_icmp() || WITH_PORTS.contains(&packet.protocol));
        if bytes.len() < packet.start + if is_read { 8 } else { 0 } {
            Err(SHORT)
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
        (self.part != Part::Later && !self.is_icmp_error())
            .then(|| if has_ports { short(self.bytes, self.start + 2) } else { 0 })
    }

    pub fn ttl(&self) -> u8 {
        self.bytes[if self.is_v4() { 8 } else { 7 }]
    }

    pub fn may_be_fragmented(&self) -> bool {
        self.is_v4() && short(self.bytes, 6) & DONT_FRAGMENT == 0
    }

    pub fn is_local(&self) -> bool {
        is_local(self.source) || is_local(self.destination)
    }

    fn is_v4(&self) -> bool {
        self.source.is_ipv4()
    }

    fn v4(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let start = usize::from(bytes[0] & 15) * 4;
        let header = bytes.get(..start).filter(|_| start >= V4_HEADER).ok_or(SHORT)?;
        if usize::from(short(header, 2)) != bytes.len() || !checksum::holds(checksum::sum(header)) {
            return Err(Malformed("a packet has a wrong length or checksum"));
        }
        let mut options = &header[V4_HEADER..];
        loop {
            options = match *options {
                [] | [0, ..] => break,
                [1, ..] => &options[1..],
                [131 | 137, ..] => return Err(SOURCE_ROUTE),
                [_, length @ 2..=255, ..] => options.get(length.into()..).ok_or(SHORT)?,
                _ => return Err(SHORT),
            };
        }
        let fragment = short(header, 6);
        let [source, destination] = [12, 16].map(|at| array::<4>(header, at).into());
        Ok(Self {
            bytes,
            source,
            destination,
            protocol: header[9],
            start,
            part: Part::of(fragment & 0x1fff, fragment & MORE_FRAGMENTS),
        })
    }

    fn v6(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = bytes.get(..V6_HEADER).ok_or(SHORT)?;
        if V6_HEADER + usize::from(short(header, 4)) != bytes.len() {
            return Err(Malformed("a packet has a wrong length"));
        }
        let [source, destination] = [8, 24].map(|at| array::<16>(header, at).into());
        let mut packet = Self {
            bytes,
            source,
            destination,
            protocol: header[6],
            start: V6_HEADER,
            part: Part::Whole,
        };
        for _ in 0..=MAX_EXTENSIONS {
            if !EXTENSIONS.contains(&packet.protocol) || packet.part == Part::Later {
                return Ok(packet);
            }
            let extension = bytes.get(packet.start..packet.start + 8).ok_or(SHORT)?;
            packet.start += match packet.protocol {
                43 => return Err(SOURCE_ROUTE),
                44 if packet.part == Part::First => {
                    return Err(Malformed("a fragment holds another"));
                }
                44 => {
                    packet.part = Part::of(short(extension, 2) >> 3, short(extension, 2) & 1);
                    8
                }
                _ => 8 + 8 * usize::from(extension[1]),
            };
            packet.protocol = extension[0];
        }
        Err(Malformed("a packet has too many extensions"))
    }

    /// The sum of the pseudo-header, for `length` bytes of its protocol.
    fn pseudo_sum(&self, length: usize) -> u64 {
        let addresses =
            if self.is_v4() { &self.bytes[12..V4_HEADER] } else { &self.bytes[8..V6_HEADER] };
        let [high, low] = (length as u16).to_be_bytes();
        checksum::sum(addresses) + checksum::sum(&[0, self.protocol, high, low])
    }

    /// Where the payload of a whole TCP or UDP packet starts.
    fn payload_start(&self) -> Option<usize> {
        let length = match (self.part, self.protocol) {
            (Part::Whole, TCP) => Some(usize::from(self.bytes.get(self.start + 12)? >> 4) * 4)
                .filter(|&it| it >= 20)?,
            (Part::Whole, UDP) => 8,
            _ => return None,
        };
        Some(self.start + length).filter(|&end| end <= self.bytes.len())
    }

    /// Where the checksum is in the header of TCP or UDP.
    fn checksum_offset(&self) -> usize {
        if self.protocol == TCP { 16 } else { 6 }
    }

    /// Makes `headers`, a copy of this one's, those of a packet of `length` bytes. They then have
    /// the sum of the pseudo-header, for the checksum of TCP or UDP to be completed from.
    fn resize(&self, headers: &mut [u8], length: usize) {
        if self.is_v4() {
            put(headers, 2, (length as u16).to_be_bytes());
            seal_v4(&mut headers[..self.start]);
        } else {
            put(headers, 4, ((length - V6_HEADER) as u16).to_be_bytes());
        }
        if self.protocol == UDP {
            put(headers, self.start + 4, ((length - self.start) as u16).to_be_bytes());
        }
        put(
            headers,
            self.start + self.checksum_offset(),
            checksum::fold(self.pseudo_sum(length - self.start)),
        );
    }
}

impl Part {
    fn of(offset: u16, more: u16) -> Self {
        match (offset, more) {
            (0, 0) => Self::Whole,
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
fn seal_v4(header: &mut [u8]) {
    put(header, 10, [0; 2]);
    put(header, 10, checksum::of(checksum::sum(header)));
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn short(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
