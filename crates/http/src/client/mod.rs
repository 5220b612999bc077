//! The HTTP client. [`Connection::send`] takes a request and returns its response, and
//! [`Connection::open_tunnel`] does the same for a CONNECT.
//!
//! The caller supplies the stream, because a flow reaches its target by its service's own route.
//! For the node's own requests, [`NodeClient`] dials.

mod exchange;
mod fetch;
pub mod grpc;
mod response;

use std::sync::Arc;
use std::task::{Context, Waker};

pub use exchange::{Delivery, ResponseTimer, SendError, SendOptions, has_body};
use farspan_flow::{Budget, Channel, Stream};
use farspan_model::{CloseCode, CloseReason, HttpVersion, Party};
pub use fetch::NodeClient;
use http::{Request, Response};
pub use response::ResponseBody;

use crate::http2::{ConnectionMode, Http2Client};
use crate::http3::Http3Client;
use crate::{Tunnel, http1};

/// A connection to an origin or a proxy.
pub enum Connection {
    /// It carries one request at a time, and the [`ResponseBody`] gives it back.
    Http1(Stream),
    Multiplexed(MultiplexedConnection),
}

/// A connection that many requests share. It closes once every clone has been dropped and its
/// requests have ended.
#[derive(Clone)]
pub enum MultiplexedConnection {
    Http2(Arc<Http2Client>),
    /// It carries only tunnels.
    Http3(Arc<Http3Client>),
}

/// Why a request has yielded no [`Tunnel`].
pub enum TunnelError {
    Refused(Box<Response<()>>),
    /// The proxy does not offer this kind of tunnel.
    Unsupported(CloseReason),
    /// The proxy did not answer, so another connection may do better.
    NoResponse(CloseReason),
}

impl Connection {
    /// Asks a proxy for the tunnel that `head` describes.
    pub async fn open_tunnel(
        self,
        head: Request<()>,
        budget: &Budget,
    ) -> Result<Tunnel, TunnelError> {
        match self {
            Self::Http1(stream) => http1::open_tunnel(stream, head, budget).await,
            Self::Multiplexed(MultiplexedConnection::Http2(client)) => {
                client.open_tunnel(head).await
            }
            Self::Multiplexed(MultiplexedConnection::Http3(client)) => {
                client.open_tunnel(head).await
            }
        }
    }

    /// Whether the connection is still open. On HTTP/1.1 a server has nothing to say between two
    /// requests, so any input means that it is closing.
    pub fn is_usable(&self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        match self {
            Self::Http1(stream) => {
                stream.poll_read(cx, &mut [0]).is_pending() && stream.poll_reset(cx).is_pending()
            }
            Self::Multiplexed(connection) => connection.is_usable(),
        }
    }
}

impl MultiplexedConnection {
    /// Starts HTTP/2 on `stream`. The connection keeps `guard` until it has closed.
    pub async fn http2(
        stream: Stream,
        mode: ConnectionMode,
        budget: &Budget,
        guard: impl Send + 'static,
    ) -> Result<Self, CloseReason> {
        Ok(Self::Http2(Http2Client::handshake(stream, mode, budget, Box::new(guard)).await?.into()))
    }

    pub fn version(&self) -> HttpVersion {
        match self {
            Self::Http2(_) => HttpVersion::Two,
            Self::Http3(_) => HttpVersion::Three,
        }
    }

    pub fn is_usable(&self) -> bool {
        match self {
            Self::Http2(client) => client.is_usable(),
            Self::Http3(client) => client.is_usable(),
        }
    }

    /// Whether the server's limit on streams allows another request.
    pub fn has_capacity(&self) -> bool {
        match self {
            Self::Http2(client) => client.has_capacity(),
            Self::Http3(client) => client.has_capacity(),
        }
    }
}

impl TunnelError {
    pub(crate) fn no_datagrams() -> Self {
        let close_reason = CloseCode::RelayError.by(Party::Peer);
        Self::Unsupported(close_reason.with_detail("it carries neither UDP nor IP"))
    }
}

impl From<CloseReason> for TunnelError {
    fn from(close_reason: CloseReason) -> Self {
        Self::NoResponse(close_reason)
    }
}
