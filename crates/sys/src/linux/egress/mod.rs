//! Sockets towards targets. A source port is taken for one destination only, so the number of flows
//! is bounded by ports × destinations × source addresses, and not by the ports alone.

mod ports;
mod udp_diag;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::LazyLock;

use farspan_model::{SourceAddress, Uplink};
use ports::EphemeralPorts;
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{host, is_one_of, set_option, tcp, udp};

/// From linux/in.h, since 6.3.
const IP_LOCAL_PORT_RANGE: i32 = 51;
/// This many small port ranges are tried before the whole range.
const WINDOW_TRIES: usize = 4;

/// By default, `connect` scans all ports of one parity before it tries the others, which is slow
/// once half of the ports are in use. These are the ways to avoid that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PortSearch {
    /// From Linux 6.8, a socket that has its own port range is scanned in one pass.
    OwnRange,
    /// From Linux 6.3, a small range at least keeps the scan short.
    Windows,
    Plain,
}

static PORT_SEARCH: LazyLock<PortSearch> = LazyLock::new(|| match host::kernel_version() {
    version if version >= (6, 8) => PortSearch::OwnRange,
    version if version >= (6, 3) => PortSearch::Windows,
    _ => PortSearch::Plain,
});

/// Starts to connect. The socket becomes writable when the attempt has succeeded or failed.
/// `EADDRNOTAVAIL` means that no port is left for this destination.
pub fn tcp(address: SocketAddr, source: Option<&SourceAddress>, mptcp: bool) -> io::Result<Socket> {
    match source {
        Some(SourceAddress { ip, ports: Some(ports) }) => {
            first_free(ports::shuffled(ports.clone()), |port| {
                let socket = tcp::socket(address, mptcp)?;
                socket.set_reuse_address(true)?;
                bind(&socket, *ip, port)?;
                connect(socket, &address.into())
            })
        }
        _ => tcp_from_any_port(address, source.map(|source| source.ip), mptcp, *PORT_SEARCH),
    }
}

/// Like [`tcp()`], for a connection that must leave by `interface`.
pub fn tcp_by_interface(address: SocketAddr, interface: &str) -> io::Result<Socket> {
    let socket = tcp::socket(address, false)?;
    bind_to_interface(&socket, interface)?;
    connect(socket, &address.into())
}

/// Opens an unconnected UDP socket that can send to `peer`, by `uplink` if there is one.
pub fn udp_unconnected(peer: IpAddr, uplink: Option<&Uplink>) -> io::Result<Socket> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = udp::socket((any, 0).into())?;
    let source = match uplink {
        Some(Uplink::Interface(name)) => bind_to_interface(&socket, name).map(|()| any)?,
        Some(Uplink::Address(ip)) if ip.is_ipv4() == peer.is_ipv4() => *ip,
        Some(Uplink::Address(_)) => return Err(Errno::NETUNREACH.into()),
        None => any,
    };
    bind(&socket, source, 0).map(|()| socket)
}

/// Returns the source address of this machine's route to `ip`. Nothing is sent.
pub fn route_source(ip: IpAddr) -> io::Result<IpAddr> {
    let local = udp((ip.to_canonical(), 9).into(), None)?.local_addr()?;
    Ok(local.as_socket().ok_or(Errno::AFNOSUPPORT)?.ip())
}

/// Opens a socket that is connected to `address`. With a `source`, it shares its port with sockets
/// to other destinations. `EADDRNOTAVAIL` or `EAGAIN` means that no port is left.
pub fn udp(address: SocketAddr, source: Option<&SourceAddress>) -> io::Result<Socket> {
    let socket = match source {
        Some(SourceAddress { ip, ports }) if udp_diag::is_available() => {
            let ephemeral = EphemeralPorts::read();
            let candidates = ports::shuffled(ports.clone().unwrap_or(ephemeral.range.clone()));
            let candidates =
                candidates.filter(|&port| ports.is_some() || !ephemeral.is_reserved(port));
            first_free(candidates, |port| udp_on_shared_port((*ip, port).into(), address))?
        }
        Some(SourceAddress { ip, ports }) => {
            first_free(ports::shuffled(ports.clone().unwrap_or(0..=0)), |port| {
                let socket = udp::socket(address)?;
                bind(&socket, *ip, port)?;
                connect(socket, &address.into())
            })?
        }
        None => connect(udp::socket(address)?, &address.into())?,
    };
    // This allows [`udp_takeover`], and only to processes of the same user.
    socket.set_reuse_port(true).map(|()| socket)
}

/// Opens a second socket between the same two addresses as one from [`udp()`], perhaps in another
/// process. The new socket takes over, and the target sees no change.
pub fn udp_takeover(
    local: SocketAddr,
    address: SocketAddr,
    shares_port: bool,
) -> io::Result<Socket> {
    let socket = udp::socket(address)?;
    socket.set_reuse_port(true)?;
    socket.set_reuse_address(shares_port)?;
    bind(&socket, local.ip(), local.port())?;
    connect(socket, &address.into())
}

/// Connects to a Unix socket without waiting. `EAGAIN` means that the listener's backlog is full.
pub fn unix(path: &Path) -> io::Result<Socket> {
    connect(Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, &SockAddr::unix(path)?)
}

/// Returns the size of the kernel's range of ephemeral ports.
pub fn ephemeral_ports() -> usize {
    EphemeralPorts::read().range.len()
}

/// Returns the MTU of this machine's route to `ip`. Nothing is sent.
pub fn route_mtu(ip: IpAddr) -> io::Result<u32> {
    let socket = udp((ip.to_canonical(), 9).into(), None)?;
    Ok(match ip.to_canonical() {
        IpAddr::V4(_) => rustix::net::sockopt::ip_mtu(socket)?,
        IpAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(socket)?,
    })
}

/// Fails unless this machine can connect from `ip`.
pub fn check_source(ip: IpAddr) -> io::Result<()> {
    bind(&udp::socket((ip, 0).into())?, ip, 0)
}

/// Since Linux 5.7, this needs no privilege.
fn bind_to_interface(socket: &Socket, interface: &str) -> io::Result<()> {
    socket.bind_device(Some(interface.as_bytes())).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot use the interface {interface}: {error}"))
    })
}

fn tcp_from_any_port(
    address: SocketAddr,
    source: Option<IpAddr>,
    mptcp: bool,
    search: PortSearch,
) -> io::Result<Socket> {
    let attempt = |range: Option<RangeInclusive<u16>>| {
        let socket = tcp::socket(address, mptcp)?;
        // MPTCP refuses either option on some kernels, and then merely runs out of ports sooner.
        if let Some(range) = range {
            let bounds = u32::from(*range.end()) << 16 | u32::from(*range.start());
            let _ = set_option(&socket, libc::SOL_IP, IP_LOCAL_PORT_RANGE, &bounds);
        }
        if let Some(ip) = source {
            // The port is then chosen by `connect`, which knows the destination.
            let _ = set_option(&socket, libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, &1);
            bind(&socket, ip, 0)?;
        }
        connect(socket, &address.into())
    };
    match search {
        // The kernel narrows this range to `ip_local_port_range`.
        PortSearch::OwnRange => attempt(Some(1..=u16::MAX)),
        PortSearch::Windows => {
            let ephemeral = EphemeralPorts::read();
            first_free((0..WINDOW_TRIES).map(|_| Some(ephemeral.window())).chain([None]), attempt)
        }
        PortSearch::Plain => attempt(None),
    }
}

/// `SO_REUSEADDR` lets sockets share a port, but also lets a new one silently take the datagrams of
/// an old one with the same four-tuple. So the kernel is asked first who would get them.
fn udp_on_shared_port(local: SocketAddr, address: SocketAddr) -> io::Result<Socket> {
    let socket = udp::socket(address)?;
    socket.set_reuse_address(true)?;
    bind(&socket, local.ip(), local.port())?;
    // Clearing the option acts as a lock: nobody else can bind the port until it is set again.
    socket.set_reuse_address(false)?;
    if udp_diag::udp_receiver(local, address)? != socket.cookie()? {
        return Err(Errno::ADDRINUSE.into());
    }
    let socket = connect(socket, &address.into())?;
    socket.set_reuse_address(true).map(|()| socket)
}

/// Returns the result of the first `attempt` that does not find its candidate in use.
fn first_free<T>(
    candidates: impl Iterator<Item = T>,
    attempt: impl FnMut(T) -> io::Result<Socket>,
) -> io::Result<Socket> {
    let is_taken = |error: &io::Error| is_one_of(error, &[Errno::ADDRINUSE, Errno::ADDRNOTAVAIL]);
    let mut results = candidates.map(attempt);
    results
        .find(|result| !result.as_ref().is_err_and(is_taken))
        .unwrap_or(Err(Errno::ADDRNOTAVAIL.into()))
}

fn bind(socket: &Socket, ip: IpAddr, port: u16) -> io::Result<()> {
    socket.bind(&SocketAddr::new(ip, port).into()).map_err(|error| match error.kind() {
        // This error is replaced, because from `connect` it means that the ports have run out.
        io::ErrorKind::AddrNotAvailable => {
            io::Error::other(format!("this machine does not have the source address {ip}"))
        }
        _ => error,
    })
}

fn connect(socket: Socket, address: &SockAddr) -> io::Result<Socket> {
    match socket.connect(address) {
        Err(error) if !is_one_of(&error, &[Errno::INPROGRESS]) => Err(error),
        _ => Ok(socket),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    use super::*;

    fn local(socket: &Socket) -> SocketAddr {
        socket.local_addr().unwrap().as_socket().unwrap()
    }

    #[test]
    fn every_search_connects_from_the_source_and_an_ephemeral_port() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let source = [127, 0, 0, 9].into();
        for search in [PortSearch::OwnRange, PortSearch::Windows, PortSearch::Plain] {
            let _socket =
                tcp_from_any_port(listener.local_addr().unwrap(), Some(source), false, search)
                    .unwrap();
            let (_, seen) = listener.accept().unwrap();
            assert!(seen.ip() == source && EphemeralPorts::read().range.contains(&seen.port()));
        }
    }

    #[test]
    fn a_udp_port_is_shared_among_destinations_but_never_for_the_same_one() {
        let targets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let [one, other] = targets.each_ref().map(|target| target.local_addr().unwrap());
        let ip = [127, 0, 0, 9].into();
        let first = udp(one, Some(&SourceAddress { ip, ports: None })).unwrap();
        let same_port =
            SourceAddress { ip, ports: Some(local(&first).port()..=local(&first).port()) };
        assert_eq!(local(&udp(other, Some(&same_port)).unwrap()), local(&first));
        assert_eq!(udp(one, Some(&same_port)).unwrap_err().kind(), io::ErrorKind::AddrNotAvailable);
    }
}
