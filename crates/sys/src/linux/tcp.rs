//! TCP sockets for flows. Closing one resets its peer, unless [`disable_reset_on_close`] has been
//! called, so a transfer that is cut off never looks complete, even after `kill -9`.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags};
use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

/// The most unsent data that a socket queues (`TCP_NOTSENT_LOWAT`). This keeps a slow reader's data
/// out of the kernel's memory, and leaves the buffer sizes to autotuning.
pub const NOTSENT_LOWAT: u32 = 128 << 10;

/// Creates a socket of the family of `address`. It is plain TCP if the kernel has no MPTCP.
pub(crate) fn socket(address: SocketAddr, mptcp: bool) -> io::Result<Socket> {
    let new =
        |protocol| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), protocol);
    let multipath = mptcp.then(|| new(Some(Protocol::MPTCP)).ok()).flatten();
    let socket = multipath.map_or_else(|| new(None), Ok)?;
    configure(&socket).map(|()| socket)
}

pub(crate) fn configure(socket: &Socket) -> io::Result<()> {
    // These two options only tune, and MPTCP refuses one or both on some kernels.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_notsent_lowat(NOTSENT_LOWAT);
    enable_reset_on_close(socket)
}

/// Raises the limit on unsent data, or restores it. A large limit suits `sendfile`, whose pages
/// take no memory of their own, and saves a wake-up for each [`NOTSENT_LOWAT`] bytes.
pub fn set_large_lowat(socket: &Socket, is_large: bool) {
    let _ = socket.set_tcp_notsent_lowat(if is_large { 16 * NOTSENT_LOWAT } else { NOTSENT_LOWAT });
}

/// Asks for BBR, which random loss does not slow. Without privilege, the kernel agrees only if
/// `net.ipv4.tcp_allowed_congestion_control` lists it.
pub fn prefer_bbr(socket: &Socket) -> bool {
    socket.set_tcp_congestion(b"bbr").is_ok()
}

/// Whether [`prefer_bbr`] works for this process.
pub fn allows_bbr() -> bool {
    Socket::new(Domain::IPV4, Type::STREAM, None).is_ok_and(|socket| prefer_bbr(&socket))
}

/// Makes a connection fail within two minutes of its peer vanishing, even while it is silent.
pub fn keep_alive(socket: &Socket) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(10))
        .with_retries(6);
    // The call fails for a Unix socket, which needs no probes.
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
    // For `sendmsg` the kernel copies a header and a vector, which is measurable on a small write.
    if let [only] = data {
        return write(socket, only);
    }
    Ok(net::sendmsg(socket, data, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
}

/// Like [`write()`], but the kernel holds back a partial segment for the data that follows.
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
    // These are indices into `struct tcp_info`, which not every C library declares this far.
    const RTT: usize = 17;
    const TOTAL_RETRANS: usize = 25;
    const SEGS_OUT: usize = 34;
    let info: [u32; SEGS_OUT + 1] = super::get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    Ok(TcpInfo {
        rtt: Duration::from_micros(info[RTT].into()),
        segments: info[SEGS_OUT],
        retransmitted: info[TOTAL_RETRANS],
    })
}
