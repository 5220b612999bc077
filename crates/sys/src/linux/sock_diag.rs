//! Lists the TCP and UDP sockets of this network namespace through sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use farspan_model::Protocol;
use farspan_model::codec::Malformed;

use crate::netlink::{Netlink, SOCK_DIAG_BY_FAMILY};

/// The sizes of an `nlmsghdr` and an `inet_diag_msg`.
const HEADER: usize = 16;
const SOCKET: usize = 72;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const AF_INET: u8 = 2;
/// From linux/inet_diag.h.
const INFO: u16 = 2;
const SKMEMINFO: u16 = 7;
/// A request sets these bits to get both attributes.
const EXTENSIONS: u8 = 1 << (INFO - 1) | 1 << (SKMEMINFO - 1);
/// Two of the values of [`SocketInfo::state`].
pub const TIME_WAIT: u8 = 6;
pub const LISTEN: u8 = 10;

const TRUNCATED: Malformed = Malformed("a netlink message is cut short");

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SocketInfo {
    pub state: u8,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub cookie: u64,
    pub inode: u32,
    /// The unread bytes. For a listener it is the waiting connections, of at most `backlog`.
    pub recv_queue: u32,
    pub backlog: u32,
    /// The memory that the unread bytes take, and its limit.
    pub rmem_alloc: u32,
    pub rcvbuf: u32,
    pub drops: u32,
    /// For TCP, all the bytes that were received, and how long ago the last arrived.
    pub received: u64,
    pub last_data_recv: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DumpProgress {
    More,
    Done,
    /// The value is an `errno`.
    Failed(i32),
}

pub fn list(protocol: Protocol) -> io::Result<Vec<SocketInfo>> {
    let protocol = if protocol == Protocol::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
    let mut sockets = Vec::new();
    let mut dump = |family: i32| {
        // This is a `struct inet_diag_req_v2` for every state and address.
        let request = [&[family as u8, protocol as u8, EXTENSIONS, 0][..], &[0xff; 4], &[0; 48]];
        let netlink = Netlink::open(libc::NETLINK_SOCK_DIAG)?;
        netlink.dump(SOCK_DIAG_BY_FAMILY, &request.concat(), |datagram| {
            match decode(datagram, &mut sockets).map_err(io::Error::other)? {
                DumpProgress::Failed(errno) => Err(io::Error::from_raw_os_error(errno)),
                progress => Ok(progress == DumpProgress::More),
            }
        })
    };
    dump(libc::AF_INET)?;
    // A kernel may lack IPv6.
    let _ = dump(libc::AF_INET6);
    Ok(sockets)
}

/// Appends the sockets that one datagram of a dump describes.
pub fn decode(
    mut datagram: &[u8],
    sockets: &mut Vec<SocketInfo>,
) -> Result<DumpProgress, Malformed> {
    while !datagram.is_empty() {
        let length = read_u32(datagram, 0) as usize;
        let kind = u16::from_ne_bytes(field(datagram, 4));
        let body = datagram.get(HEADER..length).ok_or(TRUNCATED)?;
        match (kind, read_u32(body, 0).cast_signed()) {
            (DONE | ERROR, error @ ..0) => return Ok(DumpProgress::Failed(error.saturating_neg())),
            (DONE | ERROR, _) => return Ok(DumpProgress::Done),
            _ => sockets.push(decode_socket(body)?),
        }
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(DumpProgress::More)
}

fn decode_socket(body: &[u8]) -> Result<SocketInfo, Malformed> {
    let mut attributes = body.get(SOCKET..).ok_or(TRUNCATED)?;
    let mut info = &[][..];
    let mut memory = &[][..];
    while !attributes.is_empty() {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)));
        let value = attributes.get(4..length).ok_or(TRUNCATED)?;
        match u16::from_ne_bytes(field(attributes, 2)) {
            INFO => info = value,
            SKMEMINFO => memory = value,
            _ => {}
        }
        attributes = attributes.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    let address = |port, ip| {
        let ip = if body[0] == AF_INET {
            IpAddr::from(field::<4>(body, ip))
        } else {
            field::<16>(body, ip).into()
        };
        SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(field(body, port)))
    };
    Ok(SocketInfo {
        state: body[1],
        local: address(4, 8),
        remote: address(6, 24),
        cookie: u64::from_ne_bytes(field(body, 44)),
        recv_queue: read_u32(body, 56),
        backlog: read_u32(body, 60),
        inode: read_u32(body, 68),
        // `SK_MEMINFO_RMEM_ALLOC`, `RCVBUF` and `DROPS`.
        rmem_alloc: read_u32(memory, 0),
        rcvbuf: read_u32(memory, 4),
        drops: read_u32(memory, 32),
        // `tcpi_bytes_received` and `tcpi_last_data_recv`.
        received: u64::from_ne_bytes(field(info, 128)),
        last_data_recv: Duration::from_millis(read_u32(info, 52).into()),
    })
}

fn read_u32(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(field(bytes, at))
}

/// Returns zeros past the end, since an older kernel's structure is shorter.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}
