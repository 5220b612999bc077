//! The PROXY protocol, versions 1 and 2. Section numbers refer to HAProxy's `proxy-protocol.txt`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut};
use farspan_model::Protocol;
use farspan_model::codec::{Malformed, Parsed};

const V1_SIGNATURE: &[u8] = b"PROXY ";
/// The longest line of version 1 (§2.1).
const V1_MAX: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_HEADER_LEN: usize = 16;
/// The format allows four times this, but the largest fields in use, certificates, are far smaller.
const V2_MAX: usize = 16 << 10;
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const CRC32C: u8 = 0x03;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProxyVersion {
    V1,
    V2,
}

/// The two ends of the client's own connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ProxyAddresses {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ProxyHeader {
    /// This is `None` when the sender speaks for itself, or for a client that has no IP address.
    pub addresses: Option<ProxyAddresses>,
    pub length: usize,
}

/// Reads the header at the start of a stream.
pub fn parse(input: &[u8]) -> Result<Parsed<ProxyHeader>, Malformed> {
    let could_be = |start: &[u8]| input.iter().zip(start).all(|(a, b)| a == b);
    if could_be(V2_SIGNATURE) {
        parse_v2(input)
    } else if could_be(V1_SIGNATURE) {
        parse_v1(input)
    } else {
        Err(Malformed("it does not start with a PROXY header"))
    }
}

/// Splits a datagram into the addresses of its version 2 header and its payload.
pub fn strip(datagram: &[u8]) -> Option<(Option<ProxyAddresses>, &[u8])> {
    match parse_v2(datagram) {
        Ok(Parsed::Complete(header)) if datagram.starts_with(V2_SIGNATURE) => {
            Some((header.addresses, &datagram[header.length..]))
        }
        _ => None,
    }
}

/// Encodes a header. Without `addresses`, it says that the connection is the sender's own.
pub fn encode(
    version: ProxyVersion,
    protocol: Protocol,
    addresses: Option<ProxyAddresses>,
) -> Vec<u8> {
    match (version, addresses.map(ProxyAddresses::in_one_family)) {
        (ProxyVersion::V1, None) => b"PROXY UNKNOWN\r\n".into(),
        (ProxyVersion::V1, Some(ProxyAddresses { client, server })) => {
            let family = if client.is_ipv4() { 4 } else { 6 };
            format!(
                "PROXY TCP{family} {} {} {} {}\r\n",
                client.ip(),
                server.ip(),
                client.port(),
                server.port()
            )
            .into()
        }
        (ProxyVersion::V2, None) => [V2_SIGNATURE, &[LOCAL, 0, 0, 0]].concat(),
        (ProxyVersion::V2, Some(ProxyAddresses { client, server })) => {
            let family = if client.is_ipv4() { 0x10 } else { 0x20 };
            let transport = if protocol == Protocol::Tcp { 1 } else { 2 };
            let length = if client.is_ipv4() { 12 } else { 36 };
            let mut header = [V2_SIGNATURE, &[PROXY, family | transport, 0, length]].concat();
            for ip in [client.ip(), server.ip()] {
                match ip {
                    IpAddr::V4(ip) => header.extend(ip.octets()),
                    IpAddr::V6(ip) => header.extend(ip.octets()),
                }
            }
            header.put_u16(client.port());
            header.put_u16(server.port());
            header
        }
    }
}

impl ProxyAddresses {
    /// A header has only one address family, so a mixed pair is written as IPv6.
    fn in_one_family(self) -> Self {
        let is_ipv4 = |address: SocketAddr| address.ip().to_canonical().is_ipv4();
        let both_ipv4 = is_ipv4(self.client) && is_ipv4(self.server);
        let convert = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) if !both_ipv4 => {
                SocketAddr::new(ip.to_ipv6_mapped().into(), address.port())
            }
            ip => SocketAddr::new(ip, address.port()),
        };
        Self { client: convert(self.client), server: convert(self.server) }
    }
}

fn parse_v1(input: &[u8]) -> Result<Parsed<ProxyHeader>, Malformed> {
    const INVALID: Malformed = Malformed("its PROXY line is not valid");
    let Some(end) = input.iter().take(V1_MAX).position(|&byte| byte == b'\n') else {
        return match input.len() {
            ..V1_MAX => Ok(Parsed::Incomplete(input.len() + 1)),
            _ => Err(Malformed("its PROXY line is longer than 107 bytes")),
        };
    };
    let line = input[..end].strip_suffix(b"\r").ok_or(INVALID)?;
    let line = String::from_utf8_lossy(line);
    let addresses = match line.split(' ').collect::<Vec<_>>()[..] {
        ["PROXY", "UNKNOWN", ..] => None,
        ["PROXY", family @ ("TCP4" | "TCP6"), client, server, client_port, server_port] => {
            let address = |ip: &str, port: &str| {
                let ip = ip.parse().ok().filter(|ip: &IpAddr| ip.is_ipv4() == (family == "TCP4"));
                let port = port.parse().ok().filter(|number: &u16| number.to_string() == port);
                Ok(SocketAddr::new(ip.ok_or(INVALID)?.to_canonical(), port.ok_or(INVALID)?))
            };
            Some(ProxyAddresses {
                client: address(client, client_port)?,
                server: address(server, server_port)?,
            })
        }
        _ => return Err(INVALID),
    };
    Ok(Parsed::Complete(ProxyHeader { addresses, length: end + 1 }))
}

fn parse_v2(input: &[u8]) -> Result<Parsed<ProxyHeader>, Malformed> {
    let Some(&[.., command, family, high, low]) = input.first_chunk::<V2_HEADER_LEN>() else {
        return Ok(Parsed::Incomplete(input.len() + 1));
    };
    let length = V2_HEADER_LEN + usize::from(u16::from_be_bytes([high, low]));
    let addresses_len = match (command, family) {
        _ if length > V2_MAX => return Err(Malformed("its PROXY header is longer than 16 KiB")),
        (LOCAL, _) | (PROXY, 0x00) => None,
        (PROXY, 0x11 | 0x12) => Some(12),
        (PROXY, 0x21 | 0x22) => Some(36),
        (PROXY, 0x31 | 0x32) => Some(216),
        _ => return Err(Malformed("its PROXY header has an unknown version, command or family")),
    };
    let Some(header) = input.get(..length) else { return Ok(Parsed::Incomplete(length)) };
    let Some(addresses_len) = addresses_len else {
        return Ok(Parsed::Complete(ProxyHeader { addresses: None, length }));
    };
    check_tlvs(header, V2_HEADER_LEN + addresses_len)?;
    let mut body = &header[V2_HEADER_LEN..];
    let ips: Option<[IpAddr; 2]> = match family >> 4 {
        1 => Some([(); 2].map(|()| Ipv4Addr::from_bits(body.get_u32()).into())),
        2 => Some([(); 2].map(|()| Ipv6Addr::from_bits(body.get_u128()).to_canonical())),
        _ => None,
    };
    let pair = ips.map(|ips| ips.map(|ip| SocketAddr::new(ip, body.get_u16())));
    let addresses = pair.map(|[client, server]| ProxyAddresses { client, server });
    Ok(Parsed::Complete(ProxyHeader { addresses, length }))
}

/// Walks the fields (TLVs) that start at `at`, and verifies the checksum if one is among them.
fn check_tlvs(header: &[u8], mut at: usize) -> Result<(), Malformed> {
    const OVERRUN: Malformed = Malformed("a field runs past the end of its PROXY header");
    let mut checksum = None;
    while at != header.len() {
        let &[kind, high, low] = header.get(at..).and_then(<[u8]>::first_chunk).ok_or(OVERRUN)?;
        let value = at + 3..at + 3 + usize::from(u16::from_be_bytes([high, low]));
        header.get(value.clone()).ok_or(OVERRUN)?;
        at = value.end;
        if kind == CRC32C {
            checksum = Some(value);
        }
    }
    let Some(field) = checksum else { return Ok(()) };
    // The checksum covers the whole header, with zeros in its own place (§2.2.3).
    let pieces = [&header[..field.start], &[0; 4], &header[field.end..]];
    match pieces.into_iter().fold(0, crc32c::crc32c_append).to_be_bytes() == header[field] {
        true => Ok(()),
        false => Err(Malformed("the checksum of its PROXY header is wrong")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn end() -> impl Strategy<Value = SocketAddr> {
        any::<(IpAddr, u16)>().prop_map(|(ip, port)| (ip.to_canonical(), port).into())
    }

    /// A version 2 header from 1.2.3.4, with `fields` after its addresses.
    fn with_fields(command: u8, fields: &[u8]) -> Vec<u8> {
        let fixed = [command, 0x11, 0, 12 + fields.len() as u8];
        [V2_SIGNATURE, &fixed, &[1, 2, 3, 4, 5, 6, 7, 8, 0, 9, 0, 10], fields].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_header_parses_back_exactly_when_its_last_byte_is_there(
            version in select(&[ProxyVersion::V1, ProxyVersion::V2]),
            ends in prop::option::of((end(), end())),
        ) {
            let addresses = ends.map(|(client, server)| ProxyAddresses { client, server });
            let header = encode(version, Protocol::Tcp, addresses);
            for cut in 0..header.len() {
                let Ok(Parsed::Incomplete(needed)) = parse(&header[..cut]) else { panic!("at {cut}") };
                prop_assert!(cut < needed && needed <= header.len());
            }
            let expected = ProxyHeader { addresses, length: header.len() };
            prop_assert_eq!(parse(&[&header[..], b"data\r\n"].concat()), Ok(Parsed::Complete(expected)));
        }
    }

    #[test]
    fn unknown_fields_are_skipped_and_a_checksum_is_checked() {
        let mut header = with_fields(PROXY, b"\xe0\0\x02hi\x03\0\x04\0\0\0\0\x04\0\0");
        assert!(parse(&header).is_err());
        let checksum = crc32c::crc32c(&header).to_be_bytes();
        header[36..40].copy_from_slice(&checksum);
        let datagram = [&header[..], b"rest"].concat();
        let (ends, payload) = strip(&datagram).unwrap();
        assert_eq!((&*ends.unwrap().client.to_string(), payload), ("1.2.3.4:9", &b"rest"[..]));
    }

    #[test]
    fn local_and_unknown_are_consumed_whole_and_name_nobody() {
        for header in [with_fields(LOCAL, b"\xff"), b"PROXY UNKNOWN ::1 ::1 1 2\r\n".into()] {
            assert_eq!(
                parse(&header),
                Ok(Parsed::Complete(ProxyHeader { addresses: None, length: header.len() }))
            );
        }
    }

    #[test]
    fn what_is_not_a_header_is_refused_without_waiting() {
        for input in [
            b"G".to_vec(),
            b"PROXY TCP4 ::1 ::1 1 2\r\n".into(),
            b"PROXY TCP4 1.1.1.1 1.1.1.1 01 2\r\n".into(),
            b"PROXY TCP4 1.1.1.1 1.1.1.1 1 2\n".into(),
            format!("PROXY UNKNOWN {}\r\n", "x".repeat(92)).into(),
            [V2_SIGNATURE, &[PROXY, 0x11, 0xff, 0xff]].concat(),
            [V2_SIGNATURE, &[PROXY, 0x11, 0, 1, 0]].concat(),
            with_fields(0x22, b""),
            with_fields(PROXY, b"\x01\0\x09x"),
        ] {
            assert!(parse(&input).is_err(), "{}", input.escape_ascii());
        }
        assert_eq!(strip(b"PROXY UNKNOWN\r\n and more"), None);
    }
}
