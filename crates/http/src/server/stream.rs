//! The server's side of one request, which hides the version of HTTP from the code above.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_flow::{Channel, End, Stream, StreamChannel, StreamRead};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::HANDSHAKE_TIMEOUT;
use http::header::CONTENT_LENGTH;
use http::{Method, Response, StatusCode};
use tokio::time::timeout;

use super::abuse::{AbuseTracker, StrikeGuard};
use crate::{Body, BodyStream, http1, http2, http3};

/// A request whose head has been read, and that has no response yet.
pub struct ServerStream {
    /// Reads the body of the request, and writes that of the response.
    pub(super) end: Stream,
    pub(super) handle: RequestStream,
    strike: StrikeGuard,
}

/// A handle to the stream of a request, for what an [`End`] cannot do.
#[derive(Clone)]
pub(crate) enum RequestStream {
    Http1(http1::Http1Stream),
    Http2(http2::Http2Stream),
    Http3(http3::Http3Handle),
}

/// The body of a client's request.
struct RequestBody {
    stream: RequestStream,
    abuse: Option<Arc<AbuseTracker>>,
}

impl ServerStream {
    /// `channel` and `handle` are the same stream. HTTP/1.1 needs no `abuse` tracker, because it
    /// has one request at a time.
    pub(crate) fn new(
        channel: Box<dyn StreamChannel>,
        handle: RequestStream,
        abuse: Option<Arc<AbuseTracker>>,
    ) -> Self {
        Self { end: End::Boxed(channel), handle, strike: StrikeGuard(abuse) }
    }

    pub(super) fn request_body(&self, method: &Method) -> Body {
        // What follows the head of a CONNECT belongs to its tunnel.
        if method == Method::CONNECT {
            return Body::default();
        }
        if !self.handle.has_body() {
            self.handle.reader().consume_eof();
            return Body::default();
        }
        Body::from_stream(RequestBody { stream: self.handle.clone(), abuse: self.strike.0.clone() })
    }

    pub(super) fn trust_client(&self) {
        if let Some(abuse) = &self.strike.0 {
            abuse.trust();
        }
    }

    /// Sends the final head. If `is_last`, neither a body nor trailers follow it.
    pub(super) fn send_head(&mut self, head: Response<()>, is_last: bool) {
        let is_unauthorized = matches!(
            head.status(),
            StatusCode::UNAUTHORIZED | StatusCode::PROXY_AUTHENTICATION_REQUIRED
        );
        if let Some(abuse) = self.strike.0.take().filter(|_| is_unauthorized) {
            abuse.strike();
        }
        self.handle.send_head(head, is_last);
    }

    /// Sends a whole short response, and returns whether it left in time.
    pub(crate) async fn send_whole(mut self, head: Response<()>, body: &[u8]) -> bool {
        self.send_head(head, body.is_empty());
        let end = &self.end;
        let send = async {
            end.write_all(Party::Client, body).await?;
            end.finish(Party::Client).await
        };
        let is_sent = matches!(timeout(HANDSHAKE_TIMEOUT, send).await, Ok(Ok(())));
        if is_sent {
            end.close(&CloseCode::Finished.by(Party::Node));
        }
        is_sent
    }

    /// Makes an HTTP/1.1 connection close after this request.
    pub fn disable_keep_alive(&self) {
        if let RequestStream::Http1(stream) = &self.handle {
            stream.disable_keep_alive();
        }
    }
}

impl RequestStream {
    /// Sends an interim head or the final one.
    pub fn send_head(&self, mut head: Response<()>, is_last: bool) {
        // RFC 9110 §8.6 forbids the field here, and clients of HTTP/2 fail the whole response.
        if head.status().is_informational() {
            head.headers_mut().remove(CONTENT_LENGTH);
        }
        match self {
            Self::Http1(stream) => stream.send_head(head, is_last),
            Self::Http2(stream) => stream.send_head(head, is_last),
            Self::Http3(stream) => stream.send_head(&head),
        }
    }

    pub fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        match self {
            Self::Http1(stream) => stream.poll_reset(cx),
            Self::Http2(stream) => stream.poll_reset(cx),
            Self::Http3(stream) => stream.poll_reset(cx),
        }
    }

    fn reader(&self) -> &dyn StreamRead {
        match self {
            Self::Http1(stream) => stream,
            Self::Http2(stream) => stream,
            Self::Http3(stream) => stream,
        }
    }

    /// Returns false if the request is known to have no body.
    fn has_body(&self) -> bool {
        match self {
            Self::Http1(stream) => stream.has_body(),
            Self::Http2(stream) => stream.has_body(),
            Self::Http3(stream) => stream.has_body(),
        }
    }
}

/// The trailers of a request are dropped, because an origin might take them for part of its head.
impl BodyStream for RequestBody {}

impl Channel for RequestBody {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.stream.poll_reset(cx)
    }

    /// The response goes on the same stream, so only the server closes it.
    fn close(&self, _: &CloseReason) {}
}

impl StreamRead for RequestBody {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        // A handler that reads the body has accepted the request.
        if let Some(abuse) = &self.abuse {
            abuse.trust();
        }
        self.stream.reader().poll_peek(cx, chunks)
    }

    fn consume(&self, count: usize) {
        self.stream.reader().consume(count);
    }

    fn consume_eof(&self) {
        self.stream.reader().consume_eof();
    }
}
