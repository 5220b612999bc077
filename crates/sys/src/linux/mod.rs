//! The implementation for Linux.

pub mod bpf;
pub mod descriptors;
pub mod egress;
pub mod file;
pub mod host;
mod interface;
pub mod listen;
pub(crate) mod netlink;
mod pipe;
pub mod process;
pub mod sock_diag;
pub mod survey;
pub mod systemd;
pub mod tcp;
pub mod tun;
pub mod udp;

use std::io;
use std::os::fd::AsRawFd;

pub use interface::Interface;
pub use pipe::Pipe;
pub use rustix::io::Errno;
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) fn set_option<T>(socket: &Socket, level: i32, name: i32, value: &T) -> io::Result<()> {
    let pointer = std::ptr::from_ref(value).cast();
    let length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`, which the kernel only reads.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Registers `socket` with the current thread's runtime.
pub fn register(socket: Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, and keeps it open and unchanged until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
