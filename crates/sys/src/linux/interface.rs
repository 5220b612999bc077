//! Setting a network interface up, by rtnetlink(7). All that is set here goes with the interface.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rustix::io::Errno;

use crate::netlink::{Netlink, attribute};

/// From linux/if_link.h.
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

pub struct Interface {
    pub name: String,
    index: u32,
    netlink: Netlink,
}

impl Interface {
    pub fn find(name: String) -> io::Result<Self> {
        Ok(Self {
            index: nix::net::if_::if_nametoindex(&*name)?,
            netlink: Netlink::open(libc::NETLINK_ROUTE)?,
            name,
        })
    }

    /// With no link-local address, so that the kernel looks for no routers on it.
    pub fn bring_up(&self, mtu: u32) -> io::Result<()> {
        let set = |flags: u32, attribute: Vec<u8>| {
            // An `ifinfomsg`.
            let header = [0, self.index, flags, flags].map(u32::to_ne_bytes).concat();
            self.netlink
                .request(libc::RTM_SETLINK, libc::NLM_F_ACK, &[header, attribute].concat())
                .map(drop)
        };
        let mode = attribute(
            libc::AF_INET6 as u16,
            &attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]),
        );
        // It fails in a kernel that lacks IPv6.
        let _ = set(0, attribute(libc::IFLA_AF_SPEC, &mode));
        set(libc::IFF_UP as u32, attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()))
    }

    pub fn has_ipv6(&self) -> bool {
        std::fs::read(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name))
            .is_ok_and(|it| it.starts_with(b"0"))
    }

    /// Adds `address` and a route to its prefix, or removes them. Either may be so already.
    pub fn set_address(&self, address: IpNet, is_wanted: bool) -> io::Result<()> {
        let (family, octets) = family_and_octets(address.addr());
        // An `ifaddrmsg`.
        let header =
            [family, address.prefix_len(), libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let body = [
            &header[..],
            &self.index.to_ne_bytes(),
            &attribute(libc::IFA_LOCAL, &octets),
            &attribute(libc::IFA_ADDRESS, &octets),
        ];
        self.change([libc::RTM_DELADDR, libc::RTM_NEWADDR], is_wanted, &body.concat())
    }

    /// The same for a route. It goes before another interface's to the same prefix, which stays.
    pub fn set_route(&self, prefix: IpNet, is_wanted: bool) -> io::Result<()> {
        let (family, octets) = family_and_octets(prefix.addr());
        // The best metric: to IPv6, zero means 1,024.
        let metric = u32::from(prefix.addr().is_ipv6());
        // An `rtmsg`.
        let header = [
            family,
            prefix.prefix_len(),
            0,
            0,
            libc::RT_TABLE_MAIN,
            libc::RTPROT_STATIC,
            libc::RT_SCOPE_LINK,
            libc::RTN_UNICAST,
            0,
            0,
            0,
            0,
        ];
        let body = [
            &header[..],
            &attribute(libc::RTA_DST, &octets),
            &attribute(libc::RTA_OIF, &self.index.to_ne_bytes()),
            &attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes()),
        ];
        self.change([libc::RTM_DELROUTE, libc::RTM_NEWROUTE], is_wanted, &body.concat())
    }

    fn change(&self, [remove, add]: [u16; 2], is_wanted: bool, body: &[u8]) -> io::Result<()> {
        let (kind, flags, done_already) = match is_wanted {
            true => (add, libc::NLM_F_CREATE, &[Errno::EXIST][..]),
            false => (remove, 0, &[Errno::SRCH, Errno::ADDRNOTAVAIL][..]),
        };
        match self.netlink.request(kind, libc::NLM_F_ACK | flags, body) {
            Err(error)
                if !Errno::from_io_error(&error).is_some_and(|it| done_already.contains(&it)) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn family_and_octets(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}
