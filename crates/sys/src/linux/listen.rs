//! Listening sockets, one for each thread, that share an address by `SO_REUSEPORT`.

use std::io;
use std::net::SocketAddr;

use socket2::{SockFilter, Socket, Type};

use crate::{set_option, tcp, udp};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

#[derive(Debug, Clone, Copy)]
pub struct ListenOptions {
    pub count: usize,
    pub mptcp: bool,
    /// Whether this node already listens on an overlapping address, which these sockets replace.
    pub overlaps_own: bool,
}

impl ListenOptions {
    pub const ONE: Self = Self { count: 1, mptcp: false, overlaps_own: false };
}

/// Opens TCP listeners on one address. Accepted sockets inherit the options of [`tcp`](mod@tcp).
pub fn tcp(address: SocketAddr, options: ListenOptions) -> io::Result<Vec<Socket>> {
    let sockets = bind_group(address, options, || {
        let socket = tcp::socket(address, options.mptcp)?;
        socket.set_reuse_address(true).map(|()| socket)
    })?;
    sockets.iter().try_for_each(|socket| socket.listen(BACKLOG))?;
    Ok(sockets)
}

/// Opens UDP sockets on one address.
pub fn udp(address: SocketAddr, options: ListenOptions) -> io::Result<Vec<Socket>> {
    bind_group(address, options, || {
        let socket = udp::socket(address)?;
        udp::enable_pktinfo(&socket, address).map(|()| socket)
    })
}

/// Whether `error` says that the kernel has no IPv6, as after booting with `ipv6.disable=1`.
pub fn lacks_ipv6(address: SocketAddr, error: &io::Error) -> bool {
    address.is_ipv6() && error.raw_os_error() == Some(libc::EAFNOSUPPORT)
}

/// Sets this crate's usual options on a socket that another program has bound to `address`.
pub fn adopt(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    if socket.r#type()? == Type::STREAM {
        return tcp::configure(socket);
    }
    udp::configure(socket)?;
    udp::enable_pktinfo(socket, address)
}

/// Makes the kernel deliver each QUIC packet to the socket of the group whose index is the first
/// byte of the destination connection ID, modulo `count`. The default, a hash of the addresses,
/// would send a peer whose address has changed to a thread that does not know it.
pub fn steer_by_connection_id(socket: &Socket, count: usize) -> io::Result<()> {
    use libc::{
        BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JMP, BPF_JSET, BPF_LD, BPF_MOD, BPF_RET,
    };
    let op = |code: u32, if_true, if_false, k| SockFilter::new(code as u16, if_true, if_false, k);
    let load_byte = |offset| op(BPF_LD | BPF_B | BPF_ABS, 0, 0, offset);
    // RFC 8999 §5: the ID starts at byte 6 of a long header and at byte 1 of a short one.
    let program = [
        load_byte(0),
        op(BPF_JMP | BPF_JSET, 0, 2, 0x80),
        load_byte(6),
        op(BPF_JMP | BPF_JA, 0, 0, 1),
        load_byte(1),
        op(BPF_ALU | BPF_MOD, 0, 0, count as u32),
        op(BPF_RET | BPF_A, 0, 0, 0),
    ];
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut().cast() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

/// Undoes [`steer_by_connection_id`], in case the socket has joined a group that QUIC was using.
pub fn steer_by_address(socket: &Socket) {
    // The call fails if there is nothing to undo.
    let _ = set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_REUSEPORT_BPF, &0);
}

fn bind_group(
    mut address: SocketAddr,
    options: ListenOptions,
    new_socket: impl Fn() -> io::Result<Socket>,
) -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::with_capacity(options.count);
    for index in 0..options.count {
        let socket = new_socket()?;
        if address.is_ipv6() {
            // `[::]` means both families, whatever `net.ipv6.bindv6only` says.
            socket.set_only_v6(false)?;
        }
        // The first socket binds without sharing, so that a port which another process of this
        // user holds is reported as in use, and is not silently split with it.
        socket.set_reuse_port(index > 0 || options.overlaps_own)?;
        socket.bind(&address.into())?;
        socket.set_reuse_port(true)?;
        address = socket.local_addr()?.as_socket().unwrap_or(address);
        sockets.push(socket);
    }
    Ok(sockets)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    const THREE: ListenOptions = ListenOptions { count: 3, ..ListenOptions::ONE };

    fn address(group: &[Socket]) -> SocketAddr {
        group[0].local_addr().unwrap().as_socket().unwrap()
    }

    #[test]
    fn a_second_group_cannot_share_the_port() {
        for listen in [tcp, udp] {
            let first = listen("127.0.0.1:0".parse().unwrap(), THREE).unwrap();
            let error = listen(address(&first), THREE).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
        }
    }

    #[test]
    fn packets_follow_their_connection_id_whoever_sends_them() {
        let group = udp("127.0.0.1:0".parse().unwrap(), THREE).unwrap();
        steer_by_connection_id(&group[0], 3).unwrap();
        for id in 0..12u8 {
            let reader = UdpSocket::from(group[usize::from(id) % 3].try_clone().unwrap());
            reader.set_nonblocking(false).unwrap();
            reader.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
            for packet in [&[0x40, id][..], &[0xc0, 0, 0, 0, 1, 8, id]] {
                UdpSocket::bind("127.0.0.1:0").unwrap().send_to(packet, address(&group)).unwrap();
                assert_eq!(reader.recv(&mut [0; 16]).unwrap(), packet.len());
            }
        }
    }
}
