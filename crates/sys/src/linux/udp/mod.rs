//! UDP in batches: many messages for each system call, and many datagrams in each message where
//! the kernel can coalesce (GRO) and segment (GSO) them.
//!
//! This serves both forwarded flows and trunks. `noq-udp` would not do: it forbids fragmentation,
//! which a forwarded datagram may need, and has no `sendmmsg`.

mod cmsg;
mod receive;
mod send;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub use receive::{RecvBatch, RecvMessage};
pub use send::{MAX_SEGMENTS, SendOutcome, send};
use socket2::{Domain, Socket, Type};

use super::{get_option, set_option};

/// A buffer of this size holds a burst of 30 ms at 1 Gbit/s. The kernel lowers it to
/// `net.core.rmem_max` or `wmem_max`, and uses memory only for what is queued.
pub const BUFFER_SIZE: usize = 4 << 20;

/// The two ends of a datagram on a socket that is not connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct UdpAddresses {
    pub remote: SocketAddr,
    /// The address that the remote end contacted, when the socket has more than one.
    pub local: Option<IpAddr>,
}

/// Creates a socket of the family of `address`, neither bound nor connected.
pub(crate) fn socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    configure(&socket).map(|()| socket)
}

/// Sets the Don't Fragment bit and leaves path MTU discovery to the caller (RFC 9000 §14).
pub fn set_dont_fragment(socket: &Socket) -> io::Result<()> {
    if socket.domain()? == Domain::IPV6 {
        set_option(socket, libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_PROBE)?;
        set_option(socket, libc::SOL_IPV6, libc::IPV6_DONTFRAG, &1)?;
    }
    set_option(socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_PROBE)
}

/// The bytes that the kernel queues for one socket, including its own overhead.
pub fn receive_buffer_size() -> io::Result<usize> {
    socket((Ipv4Addr::UNSPECIFIED, 0).into())?.recv_buffer_size()
}

/// Sends one datagram that crosses fewer than `hops` routers. Nothing else may send on `socket`
/// meanwhile.
pub fn send_with_hop_limit(
    socket: &Socket,
    to: SocketAddr,
    datagram: &[u8],
    hops: i32,
) -> io::Result<()> {
    let set_limit = |hops: i32| match to {
        SocketAddr::V4(_) => set_option(socket, libc::SOL_IP, libc::IP_TTL, &hops),
        SocketAddr::V6(_) => set_option(socket, libc::SOL_IPV6, libc::IPV6_UNICAST_HOPS, &hops),
    };
    set_limit(hops)?;
    let sent = socket.send_to(datagram, &to.into());
    // This value restores the route's default.
    set_limit(-1)?;
    sent.map(drop)
}

/// Returns the scope ID for the `zone` of a link-local address, which is an interface's name or
/// index.
pub fn scope_id(zone: &str) -> io::Result<u32> {
    nix::net::if_::if_nametoindex(zone).or_else(|errno| zone.parse().map_err(|_| errno.into()))
}

/// Returns how many messages the kernel has dropped because `socket` was full.
pub fn drop_count(socket: &Socket) -> u32 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    get_option::<{ DROPS + 1 }>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)
        .map_or(0, |info| info[DROPS])
}

/// Makes a socket on a wildcard `address` report each datagram's destination.
pub(crate) fn enable_pktinfo(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    match address {
        _ if !address.ip().is_unspecified() => Ok(()),
        SocketAddr::V4(_) => set_option(socket, libc::SOL_IP, libc::IP_PKTINFO, &1),
        // This reports IPv4 datagrams too, in their mapped form.
        SocketAddr::V6(_) => set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, &1),
    }
}

pub(crate) fn configure(socket: &Socket) -> io::Result<()> {
    socket.set_recv_buffer_size(BUFFER_SIZE)?;
    socket.set_send_buffer_size(BUFFER_SIZE)?;
    // Before Linux 5.0 this fails, and datagrams then arrive one to a message.
    let _ = set_option(socket, libc::SOL_UDP, libc::UDP_GRO, &1);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{egress, listen};

    fn socket_pair() -> (Socket, Socket) {
        let address = "127.0.0.1:0".parse().unwrap();
        let server = listen::udp(address, listen::ListenOptions::ONE).unwrap().remove(0);
        (egress::udp(server.local_addr().unwrap().as_socket().unwrap(), None).unwrap(), server)
    }

    fn receive(socket: &Socket, count: usize) -> Vec<Vec<u8>> {
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
        let mut batch = RecvBatch::default();
        let mut all = Vec::new();
        while all.len() < count {
            batch.receive(socket).unwrap();
            all.extend(batch.messages().flat_map(|message| message.datagrams()).map(Vec::from));
        }
        all
    }

    #[test]
    fn a_mixed_batch_keeps_its_sizes_and_order() {
        let (client, server) = socket_pair();
        let mut sizes = vec![0, 0, 5, 5, 3, 5, 9, 0, 1200, 1200, 65_507, 1];
        sizes.extend([100; 150]);
        let sent: Vec<_> = sizes.iter().enumerate().map(|(i, &size)| vec![i as u8; size]).collect();
        let slices: Vec<_> = sent.iter().map(Vec::as_slice).collect();
        assert_eq!(send(&client, None, &slices).datagrams, sent.len());
        assert!(receive(&server, sent.len()) == sent);
    }

    #[test]
    fn an_oversized_datagram_is_skipped_and_its_neighbours_go() {
        let (client, server) = socket_pair();
        let sent = send(&client, None, &[b"a", &[0; 65_508], b"bc"]);
        assert_eq!((sent.datagrams, sent.bytes, sent.oversized), (2, 3, 1));
        assert_eq!(receive(&server, 2)[1], b"bc");
    }
}
