//! Questions about the machine's sockets and what its kernel can do. None changes anything.

use std::io;
use std::os::fd::AsRawFd;

use farspan_model::Protocol;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::netlink::{Netlink, SOCK_DIAG_BY_FAMILY};
use crate::set_option;

/// From linux/ethtool.h.
const ETHTOOL_GGSO: u32 = 0x23;
const ETHTOOL_GGRO: u32 = 0x2b;

/// Hands `take` each datagram that lists the sockets of one family in this network namespace, for as
/// long as it asks for more.
pub fn dump_sockets(
    protocol: Protocol,
    is_ipv6: bool,
    extensions: u8,
    take: impl FnMut(&[u8]) -> io::Result<bool>,
) -> io::Result<()> {
    let family = if is_ipv6 { libc::AF_INET6 } else { libc::AF_INET };
    let protocol = if protocol == Protocol::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
    // An `inet_diag_req_v2`, for every state and address.
    let request = [&[family as u8, protocol as u8, extensions, 0][..], &[0xff; 4], &[0; 48]];
    Netlink::open(libc::NETLINK_SOCK_DIAG)?.dump(SOCK_DIAG_BY_FAMILY, &request.concat(), take)
}

/// Whether the kernel segments UDP, and whether it coalesces it.
pub fn udp_offloads() -> io::Result<[bool; 2]> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    Ok([libc::UDP_SEGMENT, libc::UDP_GRO]
        .map(|name| set_option(&socket, libc::SOL_UDP, name, &1).is_ok()))
}

/// The interfaces that are up but for loopback, and whether each has GSO and GRO switched on.
pub fn interface_offloads() -> io::Result<std::collections::BTreeMap<String, [bool; 2]>> {
    use nix::net::if_::InterfaceFlags as Flags;
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let is_on = |name: &str, command: u32| {
        // An `ethtool_value`.
        let mut value = [command, 0];
        let mut request = crate::tun::ifreq_for(name);
        request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
        // SAFETY: these commands read one `ifreq` and write one `ethtool_value`, which outlive the call.
        unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) == 0
                && value[1] != 0
        }
    };
    let up = nix::ifaddrs::getifaddrs()?
        .filter(|it| it.flags & (Flags::IFF_UP | Flags::IFF_LOOPBACK) == Flags::IFF_UP);
    let names: std::collections::BTreeSet<_> = up.map(|it| it.interface_name).collect();
    Ok(names
        .into_iter()
        .map(|name| {
            (name.clone(), [ETHTOOL_GGSO, ETHTOOL_GGRO].map(|command| is_on(&name, command)))
        })
        .collect())
}

pub fn try_mptcp() -> io::Result<()> {
    Socket::new(Domain::IPV4, Type::STREAM, Some(socket2::Protocol::MPTCP)).map(drop)
}

pub fn has_bpf() -> bool {
    // SAFETY: there is no such command, and the attributes are empty.
    unsafe { libc::syscall(libc::SYS_bpf, -1, 0, 0) };
    Errno::from_io_error(&io::Error::last_os_error()) != Some(Errno::NOSYS)
}
