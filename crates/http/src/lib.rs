//! HTTP/1.1, 2 and 3 as one server and one client.
//!
//! The [`server`] reads requests from a connection of any version, passes each to a [`Handler`],
//! and writes the response that it returns. The [`client`] sends a request on a connection and
//! returns the response. Both kinds of message carry a [`Body`]. Beneath them, `http1`, `http2` and
//! `http3` each present one request as a byte stream, which lets the flow's pump carry it.

mod body;
mod capsules;
pub mod client;
mod handler;
pub mod http1;
pub mod http2;
pub mod http3;
pub mod proto;
mod reset;

pub mod server;

use std::time::Duration;

pub use body::{Body, BodyReader, BodyStream, DiskReadCounter, FileBody};
pub use capsules::MasqueTunnel;
use farspan_flow::{Budget, Stream};
use farspan_model::Party;
pub use handler::{Handler, HandlerResult, Layer, Layered, LocalReply, RequestContext};
use proto::masque::MasqueKind;

/// The most requests that a client may have open on one connection.
const MAX_STREAMS: u32 = 1000;
/// A server closes an HTTP/2 or HTTP/3 connection that has had no request for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// One side of an accepted CONNECT or upgrade.
pub struct Tunnel {
    pub stream: Stream,
    /// Carries the tunnel's QUIC datagrams, on HTTP/3.
    datagrams: Option<http3::Http3Handle>,
}

impl Tunnel {
    /// Turns the client's side of a CONNECT-UDP or CONNECT-IP into a datagram channel.
    pub fn into_capsules(self, kind: MasqueKind, budget: &Budget) -> MasqueTunnel {
        MasqueTunnel::new(self, None, kind, Party::Target, budget)
    }
}

/// The receive window of one stream. It fills 1 Gbit/s over 175 ms if `memory_limit` is at least
/// 1 GiB.
fn stream_window(budget: &Budget) -> usize {
    (budget.usage().limit / 40).min(24 << 20)
}

/// How many bytes one stream may queue for its connection to send.
fn send_buffer_limit(budget: &Budget) -> usize {
    budget.allowance(0).clamp(4 << 10, 256 << 10)
}
