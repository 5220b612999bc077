//! Listening sockets, one for each thread, that share an address by `SO_REUSEPORT`.

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, SockFilter, Socket, Type};

use crate::{tcp, udp};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// `count` TCP listeners on one address. Accepted sockets inherit [`tcp::prepare`].
pub fn tcp(address: SocketAddr, count: usize) -> io::Result<Vec<Socket>> {
    let sockets = group(address, count, Type::STREAM, |socket| {
        socket.set_reuse_address(true)?;
        tcp::prepare(socket)
    })?;
    sockets.iter().try_for_each(|socket| socket.listen(BACKLOG))?;
    Ok(sockets)
}

/// `count` UDP sockets on one address.
pub fn udp(address: SocketAddr, count: usize) -> io::Result<Vec<Socket>> {
    group(address, count, Type::DGRAM, |socket| udp::prepare_listener(socket, address))
}

/// Makes the kernel deliver each QUIC packet to the socket of the group whose index is the first
/// byte of the destination connection ID, modulo `count`. The default, a hash of the addresses,
/// would send a peer whose address has changed to a thread that does not know it.
pub fn steer_by_connection_id(member: &Socket, count: usize) -> io::Result<()> {
    use libc::{
        BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JA, BPF_JMP, BPF_JSET, BPF_LD, BPF_MOD, BPF_RET,
    };
    let op = |code: u32, yes, no, k| SockFilter::new(code as u16, yes, no, k);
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
    udp::set_option(member, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
}

fn group(
    mut address: SocketAddr,
    count: usize,
    kind: Type,
    prepare: impl Fn(&Socket) -> io::Result<()>,
) -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::with_capacity(count);
    for index in 0..count {
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if address.is_ipv6() {
            // `[::]` means both families, whatever `net.ipv6.bindv6only` says.
            socket.set_only_v6(false)?;
        }
        prepare(&socket)?;
        // The first socket binds without sharing, so that a port which another process of this
        // user holds is reported as in use, and is not silently split with it.
        socket.set_reuse_port(index > 0)?;
        socket.bind(&address.into())?;
        socket.set_reuse_port(count > 1)?;
        address = socket.local_addr()?.as_socket().unwrap_or(address);
        sockets.push(socket);
    }
    Ok(sockets)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    fn address(group: &[Socket]) -> SocketAddr {
        group[0].local_addr().unwrap().as_socket().unwrap()
    }

    #[test]
    fn a_second_group_cannot_share_the_port() {
        for listen in [tcp, udp] {
            let first = listen("127.0.0.1:0".parse().unwrap(), 3).unwrap();
            let error = listen(address(&first), 3).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
        }
    }

    #[test]
    fn packets_follow_their_connection_id_whoever_sends_them() {
        let group = udp("127.0.0.1:0".parse().unwrap(), 3).unwrap();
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
