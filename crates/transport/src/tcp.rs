//! Accepting TCP flows on one core. When descriptors run out it turns clients away, with a
//! record each, and does not leave them waiting in the backlog.

use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use farspan_flow::{Account, End, Permit, Socket, Stream, ending_for};
use farspan_model::{Party, Protocol, Reason};
use farspan_sys::tcp;
use parking_lot::Mutex;

/// The pause after an error that accepting again at once would only repeat.
const PAUSE: Duration = Duration::from_millis(20);

/// A descriptor kept in hand, to give up for a moment when there is no other.
static SPARE: Mutex<Option<File>> = Mutex::new(None);

pub struct TcpListener {
    socket: Socket,
    account: Arc<Account>,
}

impl TcpListener {
    pub fn new(socket: socket2::Socket, account: Arc<Account>) -> io::Result<Self> {
        restock(&mut SPARE.lock());
        Ok(Self { socket: Socket::reader(socket)?, account })
    }

    /// The next flow that is admitted.
    pub async fn accept(&self) -> (Permit, Stream) {
        loop {
            match poll_fn(|cx| self.poll_accept(cx)).await {
                Ok((socket, client)) => {
                    let permit = self.account.open(Protocol::Tcp, client);
                    let watch = |()| {
                        Socket::stream(socket).map_err(|error| ending_for(&error, Party::Node))
                    };
                    match permit.admit().and_then(watch) {
                        Ok(socket) => return (permit, End::Socket(socket)),
                        Err(ending) => permit.end(ending),
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !self.refuse_one(&error) {
                        tokio::time::sleep(PAUSE).await;
                    }
                }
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

    /// Returns whether a waiting client was turned away.
    fn refuse_one(&self, error: &io::Error) -> bool {
        let ending = ending_for(error, Party::Node);
        if ending.reason != Reason::OutOfDescriptors {
            return false;
        }
        let mut spare = SPARE.lock();
        *spare = None;
        let client = tcp::accept(self.socket.raw()).map(|(_, client)| client);
        restock(&mut spare);
        client.map(|client| self.account.open(Protocol::Tcp, client).end(ending)).is_ok()
    }
}

fn restock(spare: &mut Option<File>) {
    if spare.is_none() {
        *spare = File::open("/dev/null").ok();
    }
}
