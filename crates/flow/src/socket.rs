//! A socket that the runtime watches. Unlike Tokio's own types it leaves readiness to the caller,
//! who knows when a short read or batch has emptied the socket and can save a system call.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use farspan_sys::udp::RecvBatch;
use farspan_sys::{Errno, udp};
use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use crate::descriptors;

#[derive(Debug)]
pub struct Socket {
    fd: AsyncFd<socket2::Socket>,
    is_stream: bool,
    /// The kernel's count of drops, when it was last taken.
    last_drops: AtomicU32,
}

/// The state of a wait for a socket's failure, while there has to be one.
pub(crate) type ErrorWatch<'a> = Option<Pin<Box<dyn Future<Output = io::Error> + Send + 'a>>>;

pub type ReadyGuard<'a> = AsyncFdReadyGuard<'a, socket2::Socket>;

impl Socket {
    /// For a socket that is both read and written.
    pub fn stream(socket: socket2::Socket) -> io::Result<Self> {
        descriptors::admit_if_owned(&socket)?;
        let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        Ok(Self {
            fd: farspan_sys::register(socket, interest)?,
            is_stream: true,
            last_drops: 0.into(),
        })
    }

    /// For a socket that is never waited on to write. A UDP socket that is watched for room wakes
    /// its thread after every datagram that it sends.
    pub fn reader(socket: socket2::Socket) -> io::Result<Self> {
        descriptors::admit_if_owned(&socket)?;
        Ok(Self {
            fd: farspan_sys::register(socket, Interest::READABLE)?,
            is_stream: false,
            last_drops: 0.into(),
        })
    }

    pub fn raw(&self) -> &socket2::Socket {
        self.fd.get_ref()
    }

    /// The datagrams that have found the socket full since the last call.
    pub fn take_drops(&self) -> u64 {
        let total = udp::drop_count(self.raw());
        total.wrapping_sub(self.last_drops.swap(total, Relaxed)).into()
    }

    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<ReadyGuard<'_>>> {
        self.fd.poll_read_ready(cx)
    }

    pub fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<ReadyGuard<'_>>> {
        self.fd.poll_write_ready(cx)
    }

    /// Notes that a read did not fill its buffer, so that no call is spent on finding the socket
    /// empty. A read also stops short of TCP urgent data, so a socket that has had any is exempt.
    pub(crate) fn on_short_read(&self, mut readable: ReadyGuard<'_>) {
        if self.fd.try_io(Interest::PRIORITY, |_| Ok(())).is_err() {
            readable.clear_ready();
        }
    }

    /// Tries `write` whenever there may be room, until it does not block.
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

    /// [`Self::failed`], at no cost in memory for a stream that has nothing to read.
    pub(crate) fn poll_failure<'a>(
        &'a self,
        cx: &mut Context<'_>,
        watch: &mut ErrorWatch<'a>,
    ) -> Poll<io::Error> {
        // A reset also makes a stream readable, so one that is not needs no watch of its own.
        if self.is_stream && self.poll_readable(cx).is_pending() {
            *watch = None;
            return Poll::Pending;
        }
        watch.get_or_insert_with(|| Box::pin(self.failed())).as_mut().poll(cx)
    }

    /// Waits for a reset or an ICMP error, which comes whether or not anyone is reading.
    pub async fn failed(&self) -> io::Error {
        loop {
            match self.fd.ready(Interest::ERROR).await {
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

/// Reads one batch of datagrams from `socket` into the thread's buffers, and lends it to `take`,
/// which must not read another.
pub fn poll_batch<T>(
    socket: &Socket,
    cx: &mut Context<'_>,
    take: impl FnOnce(&RecvBatch) -> T,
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
                    return Poll::Ready(Ok(take(batch)));
                }
                Ok(Err(error)) if !is_mtu_error(&error) => return Poll::Ready(Err(error)),
                Ok(Err(_)) | Err(_) => {}
            }
        }
    })
}

/// A router asked for smaller packets, and the kernel has taken note.
fn is_mtu_error(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::MSGSIZE)
}
