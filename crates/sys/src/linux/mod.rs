//! The implementation for Linux.

pub mod descriptors;
pub mod egress;
pub mod features;
pub mod file;
pub mod host;
mod interface;
pub mod listen;
pub(crate) mod netlink;
mod pipe;
pub mod process;
pub mod procfs;
pub mod route;
pub mod sock_diag;
pub mod systemd;
pub mod tcp;
pub mod tun;
pub mod udp;
pub mod xdp;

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

/// Reads a socket option that is a structure of 32-bit words. Words that an older kernel does not
/// have stay zero.
fn get_option<const N: usize>(socket: &Socket, level: i32, name: i32) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    let pointer = words.as_mut_ptr().cast();
    let mut length = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the pointer and length describe `words`, for which any bytes are valid.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, pointer, &mut length) } {
        0 => Ok(words),
        _ => Err(io::Error::last_os_error()),
    }
}

fn is_one_of(error: &io::Error, errnos: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|errno| errnos.contains(&errno))
}

/// Registers `socket` with the current thread's runtime.
pub fn register(socket: Socket, interest: Interest) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, and keeps it open and unchanged until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
