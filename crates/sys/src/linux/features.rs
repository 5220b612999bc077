//! Probes for the features of the kernel and of the interfaces. No probe changes anything.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::set_option;

/// From linux/ethtool.h.
const ETHTOOL_GGSO: u32 = 0x23;
const ETHTOOL_GGRO: u32 = 0x2b;

/// Generic segmentation offload and generic receive offload.
pub struct Offloads {
    pub gso: bool,
    pub gro: bool,
}

/// Returns the offloads that the kernel has for UDP sockets.
pub fn udp_offloads() -> io::Result<Offloads> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let has = |option| set_option(&socket, libc::SOL_UDP, option, &1).is_ok();
    Ok(Offloads { gso: has(libc::UDP_SEGMENT), gro: has(libc::UDP_GRO) })
}

/// Returns the offloads that are on for each interface that is up, except loopback.
pub fn interface_offloads() -> io::Result<BTreeMap<String, Offloads>> {
    use nix::net::if_::InterfaceFlags as Flags;
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let is_on = |name: &str, command: u32| {
        // This is a `struct ethtool_value`.
        let mut value = [command, 0];
        let mut request = crate::tun::ifreq_for(name);
        request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
        // SAFETY: these commands read one `ifreq` and write one `ethtool_value`, which outlive the
        // call.
        unsafe {
            libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) == 0
                && value[1] != 0
        }
    };
    let mut interfaces = BTreeMap::new();
    for address in nix::ifaddrs::getifaddrs()? {
        if address.flags & (Flags::IFF_UP | Flags::IFF_LOOPBACK) == Flags::IFF_UP {
            interfaces.entry(address.interface_name).or_insert_with_key(|name| Offloads {
                gso: is_on(name, ETHTOOL_GGSO),
                gro: is_on(name, ETHTOOL_GGRO),
            });
        }
    }
    Ok(interfaces)
}

pub fn try_mptcp() -> io::Result<()> {
    Socket::new(Domain::IPV4, Type::STREAM, Some(socket2::Protocol::MPTCP)).map(drop)
}

pub fn has_bpf() -> bool {
    // SAFETY: there is no such command, and the attributes are empty.
    unsafe { libc::syscall(libc::SYS_bpf, -1, 0, 0) };
    Errno::from_io_error(&io::Error::last_os_error()) != Some(Errno::NOSYS)
}
