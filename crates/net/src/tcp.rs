//! Accepting TCP flows on one core. When descriptors run out it turns clients away, and
//! does not leave them waiting in the backlog.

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

/// The pause after an error that accepting again at once would only repeat.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

/// A descriptor kept in hand, to give up for a moment when there is no other.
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

    /// The next client, with its socket or why it has been turned away.
    pub async fn accept(&self) -> (SocketAddr, Result<Socket, CloseReason>) {
        loop {
            let close_reason = match poll_fn(|cx| self.poll_accept(cx)).await {
                Ok((socket, client)) => {
                    let socket = if IS_SPARE_RELEASED.load(SeqCst) {
                        reclaim_spare(socket)
                    } else {
                        Ok(socket)
                    };
                    return (
                        client,
                        socket
                            .and_then(|socket| descriptors::admit(&socket).map(|()| socket))
                            .and_then(Socket::stream)
                            .map_err(|error| close_reason_for(&error, Party::Node)),
                    );
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => close_reason_for(&error, Party::Node),
            };
            match (close_reason.code == CloseCode::OutOfDescriptors)
                .then(|| self.refuse_one())
                .flatten()
            {
                Some(client) => return (client, Err(close_reason)),
                None => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    }

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(socket2::Socket, SocketAddr)>> {
        loop {
            let mut readable = ready!(self.socket.poll_readable(cx))?;
            if let Ok(outcome) = readable.try_io(|_| tcp::accept(self.socket.raw())) {
                return Poll::Ready(outcome);
            }
        }
    }

    /// Turns a waiting client away, if there is one.
    fn refuse_one(&self) -> Option<SocketAddr> {
        let mut spare = SPARE_FD.lock();
        IS_SPARE_RELEASED.store(true, SeqCst);
        *spare = None;
        let client = tcp::accept(self.socket.raw()).map(|(_, client)| client);
        reopen_spare(&mut spare);
        // The kernel says that descriptors are short before it looks whether anyone is waiting.
        if client.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            && let Poll::Ready(Ok(mut readable)) =
                self.socket.poll_readable(&mut Context::from_waker(Waker::noop()))
        {
            readable.clear_ready();
        }
        client.ok()
    }
}

/// While one thread has given the spare up, another may accept a client into its place.
fn reclaim_spare(socket: socket2::Socket) -> io::Result<socket2::Socket> {
    let mut spare = SPARE_FD.lock();
    if reopen_spare(&mut spare) {
        return Ok(socket);
    }
    drop(socket);
    reopen_spare(&mut spare);
    Err(Errno::MFILE.into())
}

/// Returns false if there is no descriptor for it.
fn reopen_spare(spare: &mut Option<File>) -> bool {
    let outcome = spare.take().map_or_else(|| File::open("/dev/null"), Ok);
    let is_out =
        outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::MFILE));
    *spare = outcome.ok();
    IS_SPARE_RELEASED.store(is_out, SeqCst);
    !is_out
}
