//! Configures a network interface by rtnetlink(7). Everything that is set here disappears with the
//! interface.

use std::io;

use ipnet::IpNet;
use rustix::io::Errno;

use super::is_one_of;
use super::netlink::{Netlink, address_attribute, attribute, family};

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

    /// Brings the interface up with no link-local address, so the kernel solicits no routers on it.
    pub fn bring_up(&self, mtu: u32) -> io::Result<()> {
        let set = |flags: u32, attribute: Vec<u8>| {
            let ifinfomsg = [0, self.index, flags, flags].map(u32::to_ne_bytes).concat();
            self.netlink
                .request(libc::RTM_SETLINK, libc::NLM_F_ACK, &[ifinfomsg, attribute].concat())
                .map(drop)
        };
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let mode = attribute(libc::AF_INET6 as u16, &mode);
        // This request fails in a kernel that lacks IPv6.
        let _ = set(0, attribute(libc::IFLA_AF_SPEC, &mode));
        set(libc::IFF_UP as u32, attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()))
    }

    pub fn has_ipv6(&self) -> bool {
        std::fs::read(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name))
            .is_ok_and(|value| value.starts_with(b"0"))
    }

    /// Adds `address` and a route to its prefix, or removes them. Doing either twice is no error.
    pub fn set_address(&self, address: IpNet, is_wanted: bool) -> io::Result<()> {
        let ip = address.addr();
        let ifaddrmsg =
            [family(ip), address.prefix_len(), libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let body = [
            &ifaddrmsg[..],
            &self.index.to_ne_bytes(),
            &address_attribute(libc::IFA_LOCAL, ip),
            &address_attribute(libc::IFA_ADDRESS, ip),
        ];
        match is_wanted {
            true => self.add(libc::RTM_NEWADDR, &body.concat()),
            false => self.remove(libc::RTM_DELADDR, &body.concat()),
        }
    }

    /// Adds a route or removes it. It takes precedence over another interface's route to the same
    /// prefix, which stays in the table.
    pub fn set_route(&self, prefix: IpNet, is_wanted: bool) -> io::Result<()> {
        let ip = prefix.addr();
        // This is the best metric of each family. IPv6 takes zero to mean 1,024.
        let metric = u32::from(ip.is_ipv6());
        // The first three parts are an `rtmsg`.
        let body = [
            &[family(ip), prefix.prefix_len(), 0, 0][..],
            &[libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_LINK, libc::RTN_UNICAST],
            &[0; 4],
            &address_attribute(libc::RTA_DST, ip),
            &attribute(libc::RTA_OIF, &self.index.to_ne_bytes()),
            &attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes()),
        ];
        match is_wanted {
            true => self.add(libc::RTM_NEWROUTE, &body.concat()),
            false => self.remove(libc::RTM_DELROUTE, &body.concat()),
        }
    }

    fn add(&self, kind: u16, body: &[u8]) -> io::Result<()> {
        match self.netlink.request(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, body) {
            Err(error) if !is_one_of(&error, &[Errno::EXIST]) => Err(error),
            _ => Ok(()),
        }
    }

    fn remove(&self, kind: u16, body: &[u8]) -> io::Result<()> {
        match self.netlink.request(kind, libc::NLM_F_ACK, body) {
            Err(error) if !is_one_of(&error, &[Errno::SRCH, Errno::ADDRNOTAVAIL]) => Err(error),
            _ => Ok(()),
        }
    }
}
