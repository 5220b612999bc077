//! The HTTP server. [`serve_tcp`] and [`Http3Connection::serve`] read the requests of a
//! connection, and [`ServerStream::serve`] takes each one through a handler to its response.
//!
//! [`Http3Connection::serve`]: crate::http3::Http3Connection::serve

mod abuse;
mod date;
mod request;
mod stream;
mod tunnel;

use std::pin::Pin;

pub(crate) use abuse::AbuseTracker;
pub use date::{current_date, http_date};
use farspan_flow::{Budget, Stream};
use farspan_model::CloseReason;
use farspan_net::ReadAhead;
use http::Request;
pub use request::rejection;
pub(crate) use stream::RequestStream;
pub use stream::ServerStream;
use tokio::sync::watch;
pub use tunnel::Upgrade;

use crate::http2::ConnectionMode;
use crate::{http1, http2};

/// A request that its connection's task must run before it reads the next one.
pub type InlineRequest = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Starts a request, usually by [`ServerStream::serve`]. This must not block.
pub type OnRequest<'a> =
    dyn Fn(Request<()>, ServerStream) -> Option<InlineRequest> + Send + Sync + 'a;

/// What a connection needs from its service.
pub struct ServeContext<'a> {
    pub on_request: &'a OnRequest<'a>,
    pub budget: &'a Budget,
    /// Becomes true when clients should send their next requests elsewhere.
    pub is_stopping: watch::Receiver<bool>,
}

/// Serves a TCP connection until it closes. An error says what the client did wrong.
///
/// `is_http2` is the version, if that is settled. Otherwise the first bytes tell it, because a
/// client of HTTP/2 starts with its preface (RFC 9113 §3.3).
pub async fn serve_tcp(
    stream: Stream,
    mut read_ahead: ReadAhead,
    is_http2: Option<bool>,
    mode: ConnectionMode,
    context: ServeContext<'_>,
) -> Result<(), CloseReason> {
    let is_http2 = match is_http2 {
        Some(is_http2) => is_http2,
        None => http2::has_preface(&stream, &mut read_ahead).await?,
    };
    if is_http2 {
        let stream = http1::with_read_ahead(stream, read_ahead, context.budget);
        // The box keeps HTTP/2's state out of the task of an HTTP/1.1 connection.
        Box::pin(http2::serve(stream, mode, context)).await
    } else {
        http1::serve(stream, read_ahead, context).await
    }
}
