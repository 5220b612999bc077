//! HTTP/1.1, 2 and 3 behind one face. A request is its head and a stream end, on which its body
//! comes and that of its response goes, so tunnels and plain requests both run through the pump.

mod capsules;
mod exchange;
mod fate;
pub mod one;
mod reply;
pub mod three;
pub mod two;

use std::time::Duration;

pub use capsules::Capsules;
pub use exchange::{Exchange, Patience};
use farspan_flow::{Budget, Stream};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::masque::Kind;
use http::{Request, Response};
use reply::Conduct;
pub use reply::{Bodiless, Last, Reply, Responder};
use tokio::sync::watch;

/// The requests that a client may have open on one connection.
const MAX_STREAMS: u32 = 1000;
/// A server closes an HTTP/2 or HTTP/3 connection that has had no request for this long.
const IDLE: Duration = Duration::from_secs(300);

/// Takes each request. It must not block.
pub type Take<'a> = dyn FnMut(Request<()>, Reply) + Send + 'a;

/// What a server's connection needs of its service.
pub struct Host<'a> {
    pub take: &'a mut Take<'a>,
    pub budget: &'a Budget,
    /// Turns true when clients are to take their next requests elsewhere.
    pub is_stopping: watch::Receiver<bool>,
}

/// A request that a proxy has accepted, as its client sees it.
pub(crate) struct Tunnel {
    pub stream: Stream,
    /// On HTTP/3.
    datagrams: Option<three::Handle>,
}

/// Why a request has yielded no [`Tunnel`].
pub(crate) enum Failure {
    Refused(Box<Response<()>>),
    /// The proxy has no such kind of tunnel.
    Unable(Ending),
    /// There was no answer, and another connection may do better.
    Unanswered(Ending),
}

impl Tunnel {
    pub fn into_capsules(self, kind: Kind, budget: &Budget) -> Capsules {
        Capsules::new(self, None, kind, Party::Target, budget)
    }
}

impl Failure {
    fn no_datagrams() -> Self {
        Self::Unable(
            Ending::new(Reason::RelayError, Party::Peer).because("it carries neither UDP nor IP"),
        )
    }
}

impl From<Ending> for Failure {
    fn from(ending: Ending) -> Self {
        Self::Unanswered(ending)
    }
}

/// What one stream's peer may have under way: 1 Gbit/s over 175 ms, if `memory_limit` is 1 GiB or more.
fn stream_window(budget: &Budget) -> usize {
    (budget.usage().limit / 40).min(24 << 20)
}

/// What one stream may queue for its connection to send.
fn send_room(budget: &Budget) -> usize {
    budget.allowance(0).clamp(4 << 10, 256 << 10)
}
