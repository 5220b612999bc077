//! A socket that is registered with the runtime. Unlike Tokio's own types, it leaves readiness to
//! the caller, who knows when a short read has emptied the socket and can save a system call.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use farspan_sys::udp::RecvBatch;
use farspan_sys::{Errno, udp};
use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use crate::descriptors;

#[derive(Debug)]
pub struct Socket(Kind);

#[derive(Debug)]
enum Kind {
    Stream(AsyncFd<socket2::Socket>),
    Reader(Arc<Reader>),
}

#[derive(Debug)]
struct Reader {
    fd: AsyncFd<socket2::Socket>,
    /// The kernel's count of drops at the last call of [`Socket::take_drops`].
    last_drops: AtomicU32,
}

/// The future that waits for a socket's failure, while one is needed.
pub(crate) type ErrorWatch<'a> = Option<Pin<Box<dyn Future<Output = io::Error> + Send + 'a>>>;

type ReadyGuard<'a> = AsyncFdReadyGuard<'a, socket2::Socket>;

impl Socket {
    /// Registers a stream socket, for both reading and writing.
    pub fn stream(socket: socket2::Socket) -> io::Result<Self> {
        let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        Ok(Self(Kind::Stream(register(socket, interest)?)))
    }

    /// Registers a socket for reading only. A UDP socket that is also registered for writing wakes
    /// its thread after every datagram that it sends.
    pub fn reader(socket: socket2::Socket) -> io::Result<Self> {
        let fd = register(socket, Interest::READABLE)?;
        Ok(Self(Kind::Reader(Arc::new(Reader { fd, last_drops: 0.into() }))))
    }

    /// Returns a second owner of a socket that is registered for reading only.
    pub(crate) fn share(&self) -> Option<Self> {
        match &self.0 {
            Kind::Stream(_) => None,
            Kind::Reader(reader) => Some(Self(Kind::Reader(reader.clone()))),
        }
    }

    fn fd(&self) -> &AsyncFd<socket2::Socket> {
        match &self.0 {
            Kind::Stream(fd) => fd,
            Kind::Reader(reader) => &reader.fd,
        }
    }

    pub fn raw(&self) -> &socket2::Socket {
        self.fd().get_ref()
    }

    /// Returns how many datagrams the kernel has dropped at the full socket since the last call.
    pub fn take_drops(&self) -> u64 {
        let Kind::Reader(reader) = &self.0 else { return 0 };
        let total = udp::drop_count(self.raw());
        total.wrapping_sub(reader.last_drops.swap(total, Relaxed)).into()
    }

    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<ReadyGuard<'_>>> {
        self.fd().poll_read_ready(cx)
    }

    pub fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<ReadyGuard<'_>>> {
        self.fd().poll_write_ready(cx)
    }

    /// Notes that a read did not fill its buffer, so no system call is spent on finding the socket
    /// empty. A read also stops short at TCP urgent data, so a socket that has had any is exempt.
    pub(crate) fn on_short_read(&self, mut readable: ReadyGuard<'_>) {
        if self.fd().try_io(Interest::PRIORITY, |_| Ok(())).is_err() {
            readable.clear_ready();
        }
    }

    /// Calls `write` whenever the socket is writable, until the call does not block.
    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&socket2::Socket) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Ok(result) = ready!(self.poll_writable(cx))?.try_io(|_| write(self.raw())) {
                return Poll::Ready(result);
            }
        }
    }

    /// Polls [`Self::failed`], and allocates nothing for a stream that has nothing to read.
    pub(crate) fn poll_failure<'a>(
        &'a self,
        cx: &mut Context<'_>,
        watch: &mut ErrorWatch<'a>,
    ) -> Poll<io::Error> {
        // A reset also makes a stream readable, so an unreadable stream needs no separate watch.
        if matches!(self.0, Kind::Stream(_)) && self.poll_readable(cx).is_pending() {
            *watch = None;
            return Poll::Pending;
        }
        watch.get_or_insert_with(|| Box::pin(self.failed())).as_mut().poll(cx)
    }

    /// Waits for a reset or an ICMP error, which comes whether or not anyone is reading.
    pub async fn failed(&self) -> io::Error {
        loop {
            match self.fd().ready(Interest::ERROR).await {
                Ok(mut ready) => match self.raw().take_error() {
                    Ok(Some(error)) if is_mtu_error(&error) => {}
                    Ok(Some(error)) | Err(error) => return error,
                    Ok(None) => ready.clear_ready(),
                },
                Err(error) => return error,
            }
        }
    }
}

fn register(socket: socket2::Socket, interest: Interest) -> io::Result<AsyncFd<socket2::Socket>> {
    descriptors::admit_if_owned(&socket)?;
    farspan_sys::register(socket, interest)
}

/// Reads one batch of datagrams from `socket` into the thread's buffers, and lends it to `handle`,
/// which must not read another batch.
pub fn poll_batch<T>(
    socket: &Socket,
    cx: &mut Context<'_>,
    handle: impl FnOnce(&RecvBatch) -> T,
) -> Poll<io::Result<T>> {
    thread_local!(static BATCH: RefCell<RecvBatch> = RefCell::default());
    BATCH.with_borrow_mut(|batch| {
        loop {
            let mut readable = ready!(socket.poll_readable(cx))?;
            match readable.try_io(|_| batch.receive(socket.raw())) {
                Ok(Ok(())) => {
                    if !batch.is_full() {
                        readable.clear_ready();
                    }
                    return Poll::Ready(Ok(handle(batch)));
                }
                Ok(Err(error)) if !is_mtu_error(&error) => return Poll::Ready(Err(error)),
                Ok(Err(_)) | Err(_) => {}
            }
        }
    })
}

/// Whether `error` only says that the path MTU has shrunk, which the kernel has already noted.
fn is_mtu_error(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::MSGSIZE)
}
