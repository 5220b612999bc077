//! TCP sockets for flows. Each one resets its peer when it is closed, until [`allow_clean_close`]
//! says otherwise, so a transfer that is cut off never looks complete, even after `kill -9`.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags};
use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

/// The most that waits in a socket beyond what is in flight. It keeps a slow reader's data out of
/// the kernel's memory, and leaves the receive buffer to autotuning.
pub const NOTSENT_LOWAT: u32 = 128 << 10;

/// A socket of the family of `address`. It is plain TCP where the kernel has no MPTCP.
pub(crate) fn socket(address: SocketAddr, mptcp: bool) -> io::Result<Socket> {
    let new =
        |protocol| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), protocol);
    let multipath = mptcp.then(|| new(Some(Protocol::MPTCP)).ok()).flatten();
    let socket = multipath.map_or_else(|| new(None), Ok)?;
    configure(&socket).map(|()| socket)
}

pub(crate) fn configure(socket: &Socket) -> io::Result<()> {
    // These two only tune, and MPTCP refuses one or both on some kernels.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_notsent_lowat(NOTSENT_LOWAT);
    enable_reset_on_close(socket)
}

/// Lets more wait while `is_wide`. That is for pages of a file, which take no memory of their own,
/// and spares a wake-up for each [`NOTSENT_LOWAT`] of them.
pub fn set_large_lowat(socket: &Socket, is_wide: bool) {
    let _ = socket.set_tcp_notsent_lowat(if is_wide { 16 * NOTSENT_LOWAT } else { NOTSENT_LOWAT });
}

/// Has a connection fail within two minutes of its peer vanishing, even while it is silent.
pub fn keep_alive(socket: &Socket) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(10))
        .with_retries(6);
    // It fails for a Unix socket, which needs none.
    let _ = socket.set_tcp_keepalive(&probes);
}

pub fn enable_reset_on_close(socket: &Socket) -> io::Result<()> {
    socket.set_linger(Some(Duration::ZERO))
}

/// Lets the kernel deliver what is still queued after the socket is closed.
pub fn disable_reset_on_close(socket: &Socket) -> io::Result<()> {
    socket.set_linger(None)
}

pub fn accept(listener: &Socket) -> io::Result<(Socket, SocketAddr)> {
    let (socket, peer) =
        net::acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
    let peer = SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?;
    Ok((socket.into(), peer))
}

pub fn read(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(net::recv(socket, buffer, RecvFlags::empty())?.0)
}

/// Appends up to `limit` bytes to `buffer`, without first zeroing the space.
pub fn read_into(socket: impl AsFd, buffer: &mut Vec<u8>, limit: usize) -> io::Result<usize> {
    buffer.reserve_exact(limit);
    let space = &mut buffer.spare_capacity_mut()[..limit];
    let ((filled, _), _) = net::recv(socket, space, RecvFlags::empty())?;
    let count = filled.len();
    // SAFETY: the kernel initialised `count` bytes at the start of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

/// Reads without taking the bytes out of the socket.
pub fn peek(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(net::recv(socket, buffer, RecvFlags::PEEK)?.0)
}

pub fn write(socket: impl AsFd, data: &[u8]) -> io::Result<usize> {
    Ok(net::send(socket, data, SendFlags::NOSIGNAL)?)
}

pub fn write_vectored(socket: impl AsFd, data: &[IoSlice<'_>]) -> io::Result<usize> {
    // The kernel copies in a header and a vector for `sendmsg`, which a small write notices.
    if let [only] = data {
        return write(socket, only);
    }
    Ok(net::sendmsg(socket, data, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
}

/// As [`write`], but the kernel holds a part of a segment back for what is about to follow.
pub fn write_more(socket: impl AsFd, data: &[u8]) -> io::Result<usize> {
    Ok(net::send(socket, data, SendFlags::NOSIGNAL | SendFlags::MORE)?)
}

/// What the kernel has measured on a connection.
#[derive(Debug, Clone, Copy)]
pub struct TcpInfo {
    pub rtt: Duration,
    pub segments: u32,
    pub retransmitted: u32,
}

pub fn info(socket: &Socket) -> io::Result<TcpInfo> {
    // `struct tcp_info` up to `tcpi_segs_out`, which not every C library declares.
    let mut words = [0u32; 35];
    let fd = std::os::fd::AsRawFd::as_raw_fd(socket);
    let mut length = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `words`, for which any bytes are valid.
    match unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            words.as_mut_ptr().cast(),
            &mut length,
        )
    } {
        0 => Ok(TcpInfo {
            rtt: Duration::from_micros(words[17].into()),
            segments: words[34],
            retransmitted: words[25],
        }),
        _ => Err(io::Error::last_os_error()),
    }
}
