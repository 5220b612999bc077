//! HTTP/1.1, 2 and 3 behind one face. A request is its head and a stream end, on which its body
//! comes and that of its response goes, so tunnels and plain requests both run through the pump.

mod capsules;
mod exchange;
mod fate;
pub mod fetch;
pub mod grpc;
pub mod http1;
pub mod http2;
pub mod http3;
pub mod proto;
mod reply;

use std::time::Duration;

pub use capsules::MasqueTunnel;
pub use exchange::{Exchange, ResponseTimer};
use farspan_flow::{Budget, Stream};
use farspan_model::{CloseCode, CloseReason, Party};
use http::{Request, Response};
use proto::masque::MasqueKind;
use reply::AbuseTracker;
pub use reply::{CloseConnection, NoBody, Responder, ServerStream};
use tokio::sync::watch;

/// The requests that a client may have open on one connection.
const MAX_STREAMS: u32 = 1000;
/// A server closes an HTTP/2 or HTTP/3 connection that has had no request for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// Takes each request. It must not block.
pub type OnRequest<'a> = dyn FnMut(Request<()>, ServerStream) + Send + 'a;

/// What a server's connection needs of its service.
pub struct ServeContext<'a> {
    pub on_request: &'a mut OnRequest<'a>,
    pub budget: &'a Budget,
    /// Turns true when clients are to take their next requests elsewhere.
    pub is_stopping: watch::Receiver<bool>,
}

/// A request that a proxy has accepted, as its client sees it.
pub struct Tunnel {
    pub stream: Stream,
    /// On HTTP/3.
    datagrams: Option<http3::Http3Handle>,
}

/// Why a request has yielded no [`Tunnel`].
pub enum TunnelError {
    Refused(Box<Response<()>>),
    /// The proxy has no such kind of tunnel.
    Unsupported(CloseReason),
    /// There was no answer, and another connection may do better.
    NoResponse(CloseReason),
}

impl Tunnel {
    pub fn into_capsules(self, kind: MasqueKind, budget: &Budget) -> MasqueTunnel {
        MasqueTunnel::new(self, None, kind, Party::Target, budget)
    }
}

impl TunnelError {
    fn no_datagrams() -> Self {
        Self::Unsupported(
            CloseReason::new(CloseCode::RelayError, Party::Peer)
                .with_detail("it carries neither UDP nor IP"),
        )
    }
}

impl From<CloseReason> for TunnelError {
    fn from(close_reason: CloseReason) -> Self {
        Self::NoResponse(close_reason)
    }
}

/// What one stream's peer may have under way: 1 Gbit/s over 175 ms, if `memory_limit` is 1 GiB or more.
fn stream_window(budget: &Budget) -> usize {
    (budget.usage().limit / 40).min(24 << 20)
}

/// What one stream may queue for its connection to send.
fn send_buffer_limit(budget: &Budget) -> usize {
    budget.allowance(0).clamp(4 << 10, 256 << 10)
}
