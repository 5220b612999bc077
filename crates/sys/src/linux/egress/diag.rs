//! One question to sock_diag(7): which socket would get this datagram?

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::OnceLock;

use rustix::io::Errno;

use crate::netlink::{Netlink, NetlinkReply, SOCK_DIAG_BY_FAMILY};

/// Where the cookie is in an `inet_diag_msg`.
const COOKIE: usize = 4 + 40;

/// Whether the kernel answers. It needs `CONFIG_INET_UDP_DIAG`.
pub(super) fn is_available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    if let Some(&known) = AVAILABLE.get() {
        return known;
    }
    let own = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0));
    match own
        .as_ref()
        .map(|own| own.local_addr().and_then(|address| udp_receiver(address, address)))
    {
        Ok(Ok(_)) => *AVAILABLE.get_or_init(|| true),
        Ok(Err(error)) if Errno::from_io_error(&error) != Some(Errno::MFILE) => {
            *AVAILABLE.get_or_init(|| false)
        }
        // Out of ports or descriptors, which says nothing of the kernel.
        _ => true,
    }
}

/// The `SO_COOKIE` of the socket that gets what `remote` sends to `local`.
pub(super) fn udp_receiver(local: SocketAddr, remote: SocketAddr) -> io::Result<u64> {
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    // An `inet_diag_req_v2`.
    let request = [
        &[family as u8, libc::IPPROTO_UDP as u8, 0, 0][..],
        // In every state.
        &[0xff; 4],
        // For UDP, the source is that of the datagram.
        &remote.port().to_be_bytes(),
        &local.port().to_be_bytes(),
        &padded(remote.ip()),
        &padded(local.ip()),
        // On any interface, and with any cookie.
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
    NETLINK.with_borrow_mut(|kept| {
        let netlink = kept.take().map_or_else(|| Netlink::open(libc::NETLINK_SOCK_DIAG), Ok)?;
        kept.insert(netlink).request(SOCK_DIAG_BY_FAMILY, 0, request)
    })
}

fn padded(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}
