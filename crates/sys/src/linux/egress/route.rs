//! Questions to the kernel's routing tables, by rtnetlink(7).

use std::io;
use std::net::IpAddr;

use rustix::io::Errno;

use crate::netlink::{Netlink, attribute};

/// Where `rtm_type` is in an `rtmsg`.
const ROUTE_TYPE: usize = 7;

/// Whether a packet that this machine sends to `ip` can arrive at its own sockets. That goes beyond
/// the addresses of its interfaces: a `local` route takes a whole prefix, and a broadcast, anycast
/// or multicast address may include this machine.
pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    let (family, octets) = match ip {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    // An `rtmsg` that gives only the family and the length of the destination.
    let mut request = vec![family as u8, 8 * octets.len() as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    request.extend(attribute(libc::RTA_DST, &octets));
    match Netlink::open(libc::NETLINK_ROUTE)?.request(libc::RTM_GETROUTE, 0, &request) {
        Ok(route) => Ok(route[ROUTE_TYPE] != libc::RTN_UNICAST),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::NETUNREACH | Errno::HOSTUNREACH) => Ok(false),
            _ => Err(error),
        },
    }
}
