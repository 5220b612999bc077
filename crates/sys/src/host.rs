//! Facts about this machine and this process.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The major and minor number.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub fn is_own_user_or_root(user: u32) -> bool {
    user == 0 || user == rustix::process::geteuid().as_raw()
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
