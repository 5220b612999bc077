//! Asks sock_diag(7) which UDP socket would receive a given datagram.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::OnceLock;

use rustix::io::Errno;

use crate::netlink::{Netlink, NetlinkReply, SOCK_DIAG_BY_FAMILY, family};

/// The offset of the cookie in an `inet_diag_msg`.
const COOKIE: usize = 4 + 40;

/// Whether the kernel answers, which needs `CONFIG_INET_UDP_DIAG`.
pub(super) fn is_available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    if let Some(&known) = AVAILABLE.get() {
        return known;
    }
    let probe = |socket: UdpSocket| socket.local_addr().and_then(|own| udp_receiver(own, own));
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map(probe) {
        Ok(Ok(_)) => *AVAILABLE.get_or_init(|| true),
        Ok(Err(error)) if Errno::from_io_error(&error) != Some(Errno::MFILE) => {
            *AVAILABLE.get_or_init(|| false)
        }
        // A lack of ports or descriptors says nothing about the kernel, so it is not remembered.
        _ => true,
    }
}

/// Returns the `SO_COOKIE` of the socket that receives what `remote` sends to `local`.
pub(super) fn udp_receiver(local: SocketAddr, remote: SocketAddr) -> io::Result<u64> {
    // The request is an `inet_diag_req_v2`.
    let request = [
        &[family(local.ip()), libc::IPPROTO_UDP as u8, 0, 0][..],
        // The socket may be in any state.
        &[0xff; 4],
        // For UDP, the source is that of the datagram.
        &remote.port().to_be_bytes(),
        &local.port().to_be_bytes(),
        &padded(remote.ip()),
        &padded(local.ip()),
        // The socket may be on any interface, and have any cookie.
        &[0; 4],
        &[0xff; 8],
    ];
    let reply = query(&request.concat())?;
    let word =
        |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    Ok(u64::from(word(COOKIE + 4)) << 32 | u64::from(word(COOKIE)))
}

fn query(request: &[u8]) -> io::Result<NetlinkReply> {
    thread_local!(static NETLINK: RefCell<Option<Netlink>> = const { RefCell::new(None) });
    NETLINK.with_borrow_mut(|cached| {
        let netlink = cached.take().map_or_else(|| Netlink::open(libc::NETLINK_SOCK_DIAG), Ok)?;
        cached.insert(netlink).request(SOCK_DIAG_BY_FAMILY, 0, request)
    })
}

fn padded(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}
