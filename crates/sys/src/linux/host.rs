//! Facts about this machine and this process.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::netlink::{Netlink, attribute, attributes};

/// From linux/rtnetlink.h: the reply is the route as the table has it.
const RTM_F_FIB_MATCH: u32 = 0x2000;
/// The size of an `rtmsg`.
const ROUTE_HEADER: usize = 12;

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The major and minor number.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Returns the machine's ID, or else one that lasts until the next boot, as its file has it.
pub fn machine_id() -> Option<String> {
    ["/etc/machine-id", "/proc/sys/kernel/random/boot_id"]
        .iter()
        .find_map(|path| std::fs::read_to_string(path).ok().filter(|id| id.len() >= 32))
}

/// Returns a name for this process's network namespace, such as `net:[4026531840]`.
pub fn network_namespace() -> io::Result<String> {
    Ok(std::fs::read_link("/proc/self/ns/net")?.display().to_string())
}

/// Whether a sysctl such as `net.ipv4.ip_forward` can be read and is not zero.
pub fn is_sysctl_on(name: &str) -> bool {
    std::fs::read(format!("/proc/sys/{}", name.replace('.', "/")))
        .is_ok_and(|value| !value.starts_with(b"0"))
}

/// Every address on this machine's interfaces.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    Ok(networks(None)?.iter().map(IpNet::addr).collect())
}

/// The same with their prefix lengths, on one `interface` or all.
pub fn networks(interface: Option<&str>) -> io::Result<Vec<IpNet>> {
    let own = nix::ifaddrs::getifaddrs()?
        .filter(|it| interface.is_none_or(|name| it.interface_name == name));
    Ok(own
        .filter_map(|it| {
            let ip = ip_of(it.address?)?;
            Some(
                it.netmask
                    .and_then(|mask| IpNet::with_netmask(ip, ip_of(mask)?).ok())
                    .unwrap_or(ip.into()),
            )
        })
        .collect())
}

/// The address that this machine would now reach `ip` from, if it has a route. Nothing is sent.
pub fn source_for(ip: IpAddr) -> Option<IpAddr> {
    let address = std::net::SocketAddr::new(ip, 443);
    let socket =
        socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM, None)
            .ok()?;
    socket.connect(&address.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}

/// The prefix length of the route to `ip`, if that route has no gateway.
pub fn direct_route(ip: Ipv6Addr) -> io::Result<Option<u8>> {
    let header = [libc::AF_INET6 as u8, 128, 0, 0, 0, 0, 0, 0];
    let request =
        [&header[..], &RTM_F_FIB_MATCH.to_ne_bytes(), &attribute(libc::RTA_DST, &ip.octets())];
    let reply =
        match Netlink::open(libc::NETLINK_ROUTE)?.request(libc::RTM_GETROUTE, 0, &request.concat())
        {
            Ok(reply) => reply,
            Err(error) => {
                // No route, the three kinds of route that refuse, and a kernel without IPv6.
                let unrouted = [
                    Errno::NETUNREACH,
                    Errno::HOSTUNREACH,
                    Errno::ACCESS,
                    Errno::INVAL,
                    Errno::OPNOTSUPP,
                ];
                let is_unrouted =
                    Errno::from_io_error(&error).is_some_and(|it| unrouted.contains(&it));
                return if is_unrouted { Ok(None) } else { Err(error) };
            }
        };
    let [_, prefix_length, _, _, _, _, _, kind, ..] = reply;
    let has_gateway = attributes(&reply[ROUTE_HEADER..])
        .any(|kind| [libc::RTA_GATEWAY, libc::RTA_MULTIPATH].contains(&kind));
    let is_delivered = [libc::RTN_UNICAST, libc::RTN_LOCAL, libc::RTN_ANYCAST].contains(&kind);
    Ok((is_delivered && !has_gateway).then_some(prefix_length))
}

fn ip_of(address: nix::sys::socket::SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// The index of the interface called `name`, if its packets start with an Ethernet header.
pub fn ethernet_index(name: &str) -> io::Result<u32> {
    let index = nix::net::if_::if_nametoindex(name)?;
    let mut links =
        nix::ifaddrs::getifaddrs()?.filter_map(|it| it.address?.as_link_addr().copied());
    match links.find(|link| link.ifindex() == index as usize).map(|link| link.hatype()) {
        Some(libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK) => Ok(index),
        _ => Err(io::Error::other("it is not an Ethernet interface")),
    }
}

/// Lifts the limit on open descriptors, often 1,024, as far as the process may.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
