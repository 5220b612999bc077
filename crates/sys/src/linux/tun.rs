//! The queues of a TUN device. Each read or write is a `virtio_net_hdr` and a packet. The device
//! exists until its last queue is closed, even by the death of the process.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

pub use farspan_sandbox::TUN as PATH;
use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TUN, IFF_TUN_EXCL, IFF_VNET_HDR};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offloads {
    None,
    /// Checksum offload and TCP segmentation.
    Tcp,
    /// The same with UDP segmentation, which needs Linux 6.2.
    TcpAndUdp,
}

/// Opens a queue, and returns it with the name of its device, in which the kernel has replaced any
/// `%d`. If the device `must_be_new`, `EBUSY` means that the name is taken.
pub fn open(name: &str, must_be_new: bool) -> io::Result<(File, String)> {
    let queue = open_unattached().or_else(|error| {
        farspan_sandbox::open_via_broker(error, farspan_sandbox::OpenRequest::Tun)
    })?;
    let mut request = ifreq_for(name);
    let flags = IFF_TUN
        | IFF_NO_PI
        | IFF_VNET_HDR
        | IFF_MULTI_QUEUE
        | if must_be_new { IFF_TUN_EXCL } else { 0 };
    request.ifr_ifru.ifru_flags = flags as _;
    // SAFETY: this call reads and writes one `ifreq`, which outlives it.
    if unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETIFF, &mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let name = request.ifr_name.iter().take_while(|&&byte| byte != 0);
    Ok((queue, name.map(|&byte| char::from(byte as u8)).collect()))
}

/// Returns an `ifreq` for the interface called `name`.
pub(crate) fn ifreq_for(name: &str) -> libc::ifreq {
    // SAFETY: a request is integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(slot, byte)| *slot = byte as _);
    request
}

/// Opens a queue that belongs to no device yet.
pub fn open_unattached() -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(PATH)
}

/// Sets the offloads of the whole device that `queue` belongs to.
pub fn set_offloads(queue: &File, offloads: Offloads) -> io::Result<()> {
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    let flags = match offloads {
        Offloads::None => 0,
        Offloads::Tcp => tcp,
        Offloads::TcpAndUdp => tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6,
    };
    // SAFETY: this call takes its argument by value.
    match unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags)) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Registers `queue` with the current thread's runtime.
pub fn register(queue: File) -> io::Result<AsyncFd<File>> {
    // SAFETY: a `File` owns its descriptor, and keeps it open and unchanged until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(queue, Interest::READABLE) }?)
}
