//! Which addresses are on the public internet, by IANA's special-purpose registries (RFC 6890).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SPECIAL_V4: [([u8; 4], u32); 14] = [
    ([0, 0, 0, 0], 8),       // this network
    ([10, 0, 0, 0], 8),      // private
    ([100, 64, 0, 0], 10),   // carrier-grade NAT
    ([127, 0, 0, 0], 8),     // loopback
    ([169, 254, 0, 0], 16),  // link-local
    ([172, 16, 0, 0], 12),   // private
    ([192, 0, 0, 0], 24),    // protocol assignments
    ([192, 0, 2, 0], 24),    // documentation
    ([192, 88, 99, 0], 24),  // 6to4 relays
    ([192, 168, 0, 0], 16),  // private
    ([198, 18, 0, 0], 15),   // benchmarking
    ([198, 51, 100, 0], 24), // documentation
    ([203, 0, 113, 0], 24),  // documentation
    ([224, 0, 0, 0], 3),     // multicast, reserved and broadcast
];

/// Whether `ip` is a public unicast address. An IPv6 address that embeds IPv4 addresses is public
/// if they all are.
pub fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => is_public_v4(ip),
        IpAddr::V6(ip) => is_public_v6(ip),
    }
}

fn is_public_v4(ip: Ipv4Addr) -> bool {
    !SPECIAL_V4
        .iter()
        .any(|&(prefix, length)| (ip.to_bits() ^ u32::from_be_bytes(prefix)) >> (32 - length) == 0)
}

fn is_public_v6(ip: Ipv6Addr) -> bool {
    let mut inner = embedded_ipv4(ip.into()).peekable();
    match ip.segments() {
        _ if inner.peek().is_some() => inner.all(is_public),
        // These prefixes are for protocol assignments and documentation.
        [0x2001, 1..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

/// Returns the IPv4 addresses to which packets for an IPv6 address would be forwarded.
pub fn embedded_ipv4(ip: IpAddr) -> impl Iterator<Item = IpAddr> {
    let v4 =
        |high: u16, low: u16| Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into());
    let segments = match ip {
        IpAddr::V4(_) => [0; 8],
        IpAddr::V6(ip) => ip.segments(),
    };
    let addresses = match segments {
        // NAT64, RFC 6052 §2.1, and 6to4, RFC 3056 §2.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => [v4(high, low), None],
        // Teredo, RFC 4380 §4: the server, then the client with its bits inverted.
        [0x2001, 0, a, b, _, _, c, d] => [v4(a, b), v4(!c, !d)],
        _ => [None; 2],
    };
    addresses.into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_addresses_are_not_public_in_any_disguise() {
        let special = "0.0.0.0 10.1.2.3 100.127.0.1 127.0.0.1 169.254.1.1 172.31.0.1 192.168.1.1 \
            224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1 2001:db8::1 ::ffff:10.0.0.1 \
            ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001:0:101:101::f5ff:fffe";
        for ip in special.split_whitespace() {
            assert!(!is_public(ip.parse().unwrap()), "{ip}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        for ip in ["11.0.0.1", "100.128.0.1", "172.32.0.1", "2a00::1", "64:ff9b::b00:1"] {
            assert!(is_public(ip.parse().unwrap()), "{ip}");
        }
    }
}
