//! Accepts TCP connections on one thread. When descriptors run out, the listener resets new clients
//! instead of leaving them to wait in the backlog.

use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use farspan_flow::{Socket, close_reason_for, descriptors};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::{Errno, tcp};
use parking_lot::Mutex;

/// The pause after an error that an immediate retry would only repeat.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

/// A spare descriptor, which is closed for a moment to accept and reset a client when none is free.
static SPARE_FD: Mutex<Option<File>> = Mutex::new(None);
static IS_SPARE_RELEASED: AtomicBool = AtomicBool::new(false);

pub struct TcpListener {
    socket: Socket,
}

impl TcpListener {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        reopen_spare(&mut SPARE_FD.lock());
        Ok(Self { socket: Socket::reader(socket)? })
    }

    /// Returns the next client's address, with its socket or the reason why it was refused.
    pub async fn accept(&self) -> (SocketAddr, Result<Socket, CloseReason>) {
        loop {
            let reason = match poll_fn(|cx| self.poll_accept(cx)).await {
                Ok((socket, client)) => {
                    let socket =
                        admit(socket).map_err(|error| close_reason_for(&error, Party::Node));
                    return (client, socket);
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => close_reason_for(&error, Party::Node),
            };
            if reason.code == CloseCode::OutOfDescriptors
                && let Some(client) = self.refuse_one()
            {
                return (client, Err(reason));
            }
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    }

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(socket2::Socket, SocketAddr)>> {
        loop {
            let mut readable = ready!(self.socket.poll_readable(cx))?;
            if let Ok(result) = readable.try_io(|_| tcp::accept(self.socket.raw())) {
                return Poll::Ready(result);
            }
        }
    }

    /// Accepts and resets a waiting client, if there is one.
    fn refuse_one(&self) -> Option<SocketAddr> {
        let mut spare = SPARE_FD.lock();
        IS_SPARE_RELEASED.store(true, SeqCst);
        *spare = None;
        let client = tcp::accept(self.socket.raw()).map(|(_, client)| client);
        reopen_spare(&mut spare);
        // The kernel reports `EMFILE` before it checks whether any client is waiting.
        if client.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && let Poll::Ready(Ok(mut readable)) =
                self.socket.poll_readable(&mut Context::from_waker(Waker::noop()))
        {
            readable.clear_ready();
        }
        client.ok()
    }
}

/// Registers an accepted socket, unless its descriptor is one that a client must not have.
fn admit(mut socket: socket2::Socket) -> io::Result<Socket> {
    if IS_SPARE_RELEASED.load(SeqCst) {
        socket = reclaim_spare(socket)?;
    }
    descriptors::admit(&socket)?;
    Socket::stream(socket)
}

/// While one thread has closed the spare, another may accept a client into its number. That client
/// is then reset, so that the spare is never lost.
fn reclaim_spare(socket: socket2::Socket) -> io::Result<socket2::Socket> {
    let mut spare = SPARE_FD.lock();
    if reopen_spare(&mut spare) {
        return Ok(socket);
    }
    drop(socket);
    reopen_spare(&mut spare);
    Err(Errno::MFILE.into())
}

/// Opens the spare if it is closed. Returns false if there is no free descriptor.
fn reopen_spare(spare: &mut Option<File>) -> bool {
    let result = spare.take().map_or_else(|| File::open("/dev/null"), Ok);
    let is_exhausted =
        result.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::MFILE));
    *spare = result.ok();
    IS_SPARE_RELEASED.store(is_exhausted, SeqCst);
    !is_exhausted
}
