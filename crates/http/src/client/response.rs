//! The body of a response that a server is sending. Reading it also writes what is left of the
//! request's body.

use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_flow::{Channel, Stream, StreamChannel, StreamRead, Transit};
use farspan_model::CloseReason;
use http::{HeaderMap, Response, StatusCode};
use parking_lot::Mutex;

use super::Delivery;
use crate::body::BodyWriter;
use crate::http1::Http1Stream;
use crate::http2::Http2Stream;
use crate::{Body, BodyStream};

/// A response's body that still holds its connection.
pub struct ResponseBody {
    stream: ClientStream,
    upload: BodyWriter,
}

/// The stream of one request, on a client.
pub(super) enum ClientStream {
    Http1(Http1Stream),
    Http2(Http2Stream),
}

struct ResponseStream<F: FnOnce(Stream)> {
    stream: ClientStream,
    upload: Mutex<BodyWriter>,
    /// Dropped after `stream`, so that it is the connection's last holder.
    _release: Release<F>,
}

struct Release<F: FnOnce(Stream)> {
    connection: Option<Http1Stream>,
    on_reusable: Option<F>,
}

impl ResponseBody {
    pub(super) fn new(stream: ClientStream, upload: BodyWriter) -> Self {
        Self { stream, upload }
    }

    /// Returns a body that keeps `on_reusable` until it is dropped. It then passes the connection
    /// to that function, if it is one of HTTP/1.1 and can take another request.
    pub fn into_body(self, on_reusable: impl FnOnce(Stream) + Send + Sync + 'static) -> Body {
        let connection = match &self.stream {
            ClientStream::Http1(stream) => Some(stream.clone()),
            ClientStream::Http2(_) => None,
        };
        Body::from_stream(ResponseStream {
            stream: self.stream,
            upload: Mutex::new(self.upload),
            _release: Release { connection, on_reusable: Some(on_reusable) },
        })
    }

    /// Returns the connection of a response with the status 101.
    pub fn into_upgraded(self) -> Option<Stream> {
        match self.stream {
            ClientStream::Http1(stream) => stream.into_upgraded(),
            ClientStream::Http2(_) => None,
        }
    }
}

impl ClientStream {
    pub fn channel(&self) -> &dyn StreamChannel {
        match self {
            Self::Http1(stream) => stream,
            Self::Http2(stream) => stream,
        }
    }

    /// Returns the next head. A failure is reported as a reset of the channel.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        match self {
            Self::Http1(stream) => stream.poll_head(cx),
            Self::Http2(stream) => stream.poll_head(cx),
        }
    }

    /// Whether no further head follows one with `status`. Only HTTP/1.1 can switch protocols.
    pub fn is_final(&self, status: StatusCode) -> bool {
        !status.is_informational()
            || status == StatusCode::SWITCHING_PROTOCOLS && matches!(self, Self::Http1(_))
    }

    /// Whether the stream could take more of the request's body, if there were any.
    pub fn awaits_body(&self) -> bool {
        match self {
            Self::Http1(stream) => stream.awaits_body(),
            Self::Http2(stream) => stream.awaits_body(),
        }
    }

    /// How far a request got that has no final head.
    pub fn delivery(&self) -> Delivery {
        match self {
            Self::Http1(stream) if !stream.has_received_nothing() => Delivery::PartlyAnswered,
            _ => Delivery::Unanswered,
        }
    }
}

impl<F: FnOnce(Stream) + Send + Sync + 'static> BodyStream for ResponseStream<F> {
    fn is_empty(&self) -> bool {
        match &self.stream {
            ClientStream::Http1(stream) => !stream.has_body(),
            ClientStream::Http2(stream) => !stream.has_body(),
        }
    }

    fn take_trailers(&self) -> Option<HeaderMap> {
        self.stream.channel().as_trailers()?.take_trailers()
    }

    fn is_incomplete_close(&self) -> bool {
        self.stream.channel().as_close_notify().is_some_and(|stream| stream.is_incomplete_close())
    }
}

impl<F: FnOnce(Stream) + Send + Sync> Channel for ResponseStream<F> {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let mut upload = self.upload.lock();
        upload.write(cx, self.stream.channel());
        match upload.poll_reset(cx) {
            Poll::Pending => self.stream.channel().poll_reset(cx),
            reset => reset,
        }
    }

    fn close(&self, close_reason: &CloseReason) {
        self.stream.channel().close(close_reason);
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.stream.channel().as_transit()
    }
}

impl<F: FnOnce(Stream)> StreamRead for ResponseStream<F> {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        self.upload.lock().write(cx, self.stream.channel());
        self.stream.channel().poll_peek(cx, chunks)
    }

    fn consume(&self, count: usize) {
        self.stream.channel().consume(count);
    }

    fn consume_eof(&self) {
        self.stream.channel().consume_eof();
    }
}

impl<F: FnOnce(Stream)> Drop for Release<F> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().and_then(Http1Stream::into_reusable)
            && let Some(on_reusable) = self.on_reusable.take()
        {
            on_reusable(connection);
        }
    }
}
