//! This machine's name, kernel, addresses and limits.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the kernel's major and minor version, which compare in that order.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(0));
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
    super::procfs::ProcFs::local().sysctl_int(name).is_some_and(|value| value != 0)
}

/// Returns every address on this machine's interfaces.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    Ok(networks(None)?.iter().map(IpNet::addr).collect())
}

/// Returns the addresses with their prefix lengths, on one `interface` or on all.
pub fn networks(interface: Option<&str>) -> io::Result<Vec<IpNet>> {
    let entries = nix::ifaddrs::getifaddrs()?
        .filter(|entry| interface.is_none_or(|name| entry.interface_name == name));
    let networks = entries.filter_map(|entry| {
        let ip = ip_of(entry.address?)?;
        let network = entry.netmask.and_then(|mask| IpNet::with_netmask(ip, ip_of(mask)?).ok());
        Some(network.unwrap_or(ip.into()))
    });
    Ok(networks.collect())
}

/// Returns the source address that this machine would use for `ip`, if it has a route. Nothing is
/// sent.
pub fn source_for(ip: IpAddr) -> Option<IpAddr> {
    let address = SocketAddr::new(ip, 443);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).ok()?;
    socket.connect(&address.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}

fn ip_of(address: nix::sys::socket::SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// Returns the index of the interface called `name`, if its packets have an Ethernet header.
pub fn ethernet_index(name: &str) -> io::Result<u32> {
    let index = nix::net::if_::if_nametoindex(name)?;
    let mut links =
        nix::ifaddrs::getifaddrs()?.filter_map(|entry| entry.address?.as_link_addr().copied());
    match links.find(|link| link.ifindex() == index as usize).map(|link| link.hatype()) {
        Some(libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK) => Ok(index),
        _ => Err(io::Error::other("it is not an Ethernet interface")),
    }
}

/// Raises the soft limit on open descriptors, which is often 1,024, to the hard limit.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
