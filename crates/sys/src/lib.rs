//! Linux system calls that the standard library lacks, and all of the project's `unsafe`.
//! Every socket and pipe made here is non-blocking and closed on `exec`.

#![allow(unsafe_code, reason = "this crate exists to contain it")]

pub mod host;
pub mod listen;
mod pipe;
pub mod tcp;
pub mod udp;

pub use pipe::Pipe;
pub use rustix::io::Errno;
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers `socket` with the current thread's runtime.
pub fn watch(socket: Socket, interest: Interest) -> std::io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, and keeps it open and unchanged until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
