//! What a router says of a packet that it drops (RFC 792, RFC 1812 §4.3 and RFC 4443).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{
    FragmentKind, IpPacket, MIN_MTU, V4_HEADER, V6_HEADER, checksum, put, read_array,
    set_v4_checksum,
};

const ICMP_V4: u8 = 1;
const ICMP_V6: u8 = 58;
const HEADER: usize = 8;
/// The most that an error takes in IPv4 (RFC 1812 §4.3.2.3).
const MAX_V4_ERROR: usize = 576;
const TTL: u8 = 64;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IcmpError {
    BadSource,
    NoRoute,
    Prohibited,
    TimeExceeded,
    /// With the size that fits.
    PacketTooBig(usize),
}

impl IpPacket<'_> {
    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.is_v4() { ICMP_V4 } else { ICMP_V6 }
    }

    /// A redirect does not count: it has no business on another link.
    pub fn is_icmp_error(&self) -> bool {
        matches!((self.is_v4(), self.icmp_type()), (true, Some(3 | 11 | 12)) | (false, Some(1..=4)))
    }

    /// Of an error, whom the packet that it is about was for. One that quotes too little has a zero address.
    pub fn quoted_destination(&self) -> Option<IpAddr> {
        let quote = self.is_icmp_error().then(|| &self.bytes[self.l4_offset + HEADER..])?;
        Some(if self.is_v4() {
            read_array::<4>(quote, 16).into()
        } else {
            read_array::<16>(quote, 24).into()
        })
    }

    pub fn is_redirect(&self) -> bool {
        matches!((self.is_v4(), self.icmp_type()), (true, Some(5)) | (false, Some(137)))
    }

    /// The error for its sender, unless none may be sent.
    pub fn icmp_error(&self, complaint: IcmpError) -> Option<Vec<u8>> {
        if self.is_local() || self.fragment == FragmentKind::Later || self.is_icmp_error() {
            return None;
        }
        let ([v4, v6], value) = match complaint {
            IcmpError::BadSource => ([[3, 13], [1, 5]], 0),
            IcmpError::NoRoute => ([[3, 0], [1, 0]], 0),
            IcmpError::Prohibited => ([[3, 13], [1, 1]], 0),
            IcmpError::TimeExceeded => ([[11, 0], [3, 0]], 0),
            IcmpError::PacketTooBig(mtu) => ([[3, 4], [2, 0]], mtu as u32),
        };
        let (kind, room) =
            if self.is_v4() { (v4, MAX_V4_ERROR - V4_HEADER) } else { (v6, MIN_MTU - V6_HEADER) };
        // A host drops what comes from its own address or against its routes, so the destination
        // speaks. To traceroute that would be the last hop; it gets the addresses that RFC 7600 and
        // RFC 9780 keep for a router that has none.
        let from = match (complaint, self.is_v4()) {
            (IcmpError::TimeExceeded, true) => Ipv4Addr::new(192, 0, 0, 8).into(),
            (IcmpError::TimeExceeded, false) => Ipv6Addr::new(0x100, 0, 0, 1, 0, 0, 0, 1).into(),
            _ => self.destination,
        };
        let quote = &self.bytes[..self.bytes.len().min(room - HEADER)];
        build_icmp(from, self.source, kind, &[&value.to_be_bytes(), quote])
    }

    /// The reply, if this is the echo request to all nodes by which a peer tests the tunnel's MTU
    /// (RFC 9484 §7.2).
    pub fn mtu_probe_reply(&self) -> Option<Vec<u8>> {
        let is_probe = self.destination == ALL_NODES
            && self.fragment == FragmentKind::Unfragmented
            && self.icmp_type() == Some(128);
        let from = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into();
        is_probe.then(|| {
            build_icmp(from, self.source, [129, 0], &[&self.bytes[self.l4_offset + 4..]])
        })?
    }

    fn icmp_type(&self) -> Option<u8> {
        (self.is_icmp() && self.fragment != FragmentKind::Later).then(|| self.bytes[self.l4_offset])
    }
}

/// `body` is what follows the checksum.
fn build_icmp(from: IpAddr, to: IpAddr, kind: [u8; 2], body: &[&[u8]]) -> Option<Vec<u8>> {
    let mut bytes = ip_header(
        from,
        to,
        if to.is_ipv4() { ICMP_V4 } else { ICMP_V6 },
        4 + body.iter().map(|it| it.len()).sum::<usize>(),
    )?;
    let start = bytes.len();
    bytes.extend([&kind[..], &[0; 2], &body.concat()].concat());
    let packet = IpPacket::parse(&bytes).ok()?;
    let pseudo = if packet.is_v4() { 0 } else { packet.pseudo_header_sum(bytes.len() - start) };
    let value = checksum::finish(pseudo + checksum::sum(&bytes[start..]));
    put(&mut bytes, start + 2, value);
    Some(bytes)
}

/// For `length` bytes of `protocol`.
pub(super) fn ip_header(from: IpAddr, to: IpAddr, protocol: u8, length: usize) -> Option<Vec<u8>> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let length = u16::try_from(V4_HEADER + length).ok()?.to_be_bytes();
            let mut header = [
                &[0x45, 0][..],
                &length,
                &[0, 0, 0x40, 0, TTL, protocol, 0, 0],
                &from.octets(),
                &to.octets(),
            ]
            .concat();
            set_v4_checksum(&mut header);
            Some(header)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let length = u16::try_from(length).ok()?.to_be_bytes();
            Some(
                [&[0x60, 0, 0, 0][..], &length, &[protocol, TTL], &from.octets(), &to.octets()]
                    .concat(),
            )
        }
        _ => None,
    }
}
