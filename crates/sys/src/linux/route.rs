//! Lookups in the kernel's routing tables, by rtnetlink(7).

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use rustix::io::Errno;

use super::netlink::{Netlink, NetlinkReply, address_attribute, attribute_kinds, family};

/// From linux/rtnetlink.h. It asks for the table's entry, and not for the resolved route.
const RTM_F_FIB_MATCH: u32 = 0x2000;
/// The size of an `rtmsg`, and the offsets of its `rtm_dst_len` and `rtm_type`.
const RTMSG_LEN: usize = 12;
const PREFIX_LENGTH: usize = 1;
const ROUTE_TYPE: usize = 7;

/// Whether a packet that this machine sends to `ip` can arrive at its own sockets. That goes beyond
/// the addresses of its interfaces: a `local` route takes a whole prefix, and a broadcast, anycast
/// or multicast address may include this machine.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    let route = lookup(ip, 0, &[Errno::NETUNREACH, Errno::HOSTUNREACH])?;
    Ok(route.is_some_and(|route| route[ROUTE_TYPE] != libc::RTN_UNICAST))
}

/// Returns the prefix length of the route to `ip`, if that route has no gateway.
pub fn on_link_prefix_length(ip: Ipv6Addr) -> io::Result<Option<u8>> {
    // These mean no route; an unreachable, prohibit or blackhole route; and a kernel without IPv6.
    let no_route =
        [Errno::NETUNREACH, Errno::HOSTUNREACH, Errno::ACCESS, Errno::INVAL, Errno::OPNOTSUPP];
    let Some(route) = lookup(ip.into(), RTM_F_FIB_MATCH, &no_route)? else { return Ok(None) };
    let has_gateway = attribute_kinds(&route[RTMSG_LEN..])
        .any(|kind| matches!(kind, libc::RTA_GATEWAY | libc::RTA_MULTIPATH));
    let delivers =
        matches!(route[ROUTE_TYPE], libc::RTN_UNICAST | libc::RTN_LOCAL | libc::RTN_ANYCAST);
    Ok((delivers && !has_gateway).then_some(route[PREFIX_LENGTH]))
}

/// Returns the route to `ip`, or `None` if the kernel answers with one of the errors in `no_route`.
fn lookup(ip: IpAddr, flags: u32, no_route: &[Errno]) -> io::Result<Option<NetlinkReply>> {
    let rtmsg = [family(ip), if ip.is_ipv4() { 32 } else { 128 }, 0, 0, 0, 0, 0, 0];
    let request = [&rtmsg[..], &flags.to_ne_bytes(), &address_attribute(libc::RTA_DST, ip)];
    match Netlink::open(libc::NETLINK_ROUTE)?.request(libc::RTM_GETROUTE, 0, &request.concat()) {
        Err(error) if super::is_one_of(&error, no_route) => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_whole_loopback_prefix_is_local() {
        assert!(super::is_local([127, 1, 2, 3].into()).unwrap());
    }
}
