//! Streaming bodies. A source implements [`BodyStream`], and a consumer holds a [`BodyReader`].
//! A layer wraps a body by implementing the first around the second.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use farspan_flow::{
    Channel, CloseNotify, End, FileSource, Stream, StreamChannel, StreamRead, StreamWrite,
    Trailers, Transit, close_reason_for,
};
use farspan_model::{CloseCode, CloseReason, Party};
use futures_util::StreamExt;
use http::HeaderMap;
use parking_lot::Mutex;

/// The source of a streaming body. It reports a failure from [`Channel::poll_reset`], and learns
/// how its message ended from [`Channel::close`].
pub trait BodyStream: Channel + StreamRead + 'static {
    /// Whether the body is known, before any of it is read, to have neither bytes nor trailers.
    fn is_empty(&self) -> bool {
        false
    }

    /// Returns the trailers, once the body has been read to its end.
    fn take_trailers(&self) -> Option<HeaderMap> {
        None
    }

    /// Whether the body ended with a TLS connection that sent no `close_notify`, so that it may
    /// have been truncated (RFC 9112 §9.8).
    fn is_incomplete_close(&self) -> bool {
        false
    }

    fn as_file_source(&self) -> Option<&dyn FileSource> {
        None
    }
}

/// Reads a streaming body.
pub struct BodyReader {
    stream: Stream,
    is_empty: bool,
}

/// Presents a body to the pump as the target's end of a flow. What is written to it is discarded.
struct ReadOnly<S>(S);

/// A body whose chunks come from a `futures` stream.
pub(super) struct ChunkStream<S>(Mutex<Chunks<S>>);

struct Chunks<S> {
    /// Absent once the stream has ended.
    source: Option<S>,
    unconsumed: Bytes,
}

impl BodyReader {
    pub(super) fn new(source: impl BodyStream) -> Self {
        Self { is_empty: source.is_empty(), stream: End::Boxed(Box::new(ReadOnly(source))) }
    }

    /// Returns the next chunk, or `None` at the end of the body.
    pub async fn chunk(&self) -> Result<Option<Bytes>, CloseReason> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    pub fn poll_chunk(&self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, CloseReason>> {
        let Poll::Ready(chunk) = self.stream.poll_chunk(cx) else {
            return self.stream.poll_reset(cx).map(Err);
        };
        let chunk = chunk.map_err(|error| close_reason_for(&error, Party::Target))?;
        if !chunk.is_empty() {
            return Poll::Ready(Ok(Some(chunk)));
        }
        if self.stream.is_incomplete_close() {
            return Poll::Ready(Err(CloseCode::IncompleteClose.by(Party::Target)));
        }
        Poll::Ready(Ok(None))
    }

    /// Returns the trailers, once the body has been read to its end.
    pub fn take_trailers(&self) -> Option<HeaderMap> {
        self.stream.as_trailers()?.take_trailers()
    }

    /// Whether the body is known to have neither bytes nor trailers.
    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Whether the end of the body is the next thing to read.
    pub(crate) fn is_at_end(&self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        let mut chunks = Vec::new();
        self.stream.channel().is_some_and(|body| body.poll_peek(cx, &mut chunks).is_ready())
            && chunks.is_empty()
    }

    /// Returns the body as an end of a flow, which can be peeked at, watched for a reset or closed.
    pub fn as_end(&self) -> &Stream {
        &self.stream
    }
}

impl<S: BodyStream> Channel for ReadOnly<S> {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.0.poll_reset(cx)
    }

    fn close(&self, close_reason: &CloseReason) {
        self.0.close(close_reason);
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.0.as_transit()
    }
}

impl<S: BodyStream> StreamRead for ReadOnly<S> {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        self.0.poll_peek(cx, chunks)
    }

    fn consume(&self, count: usize) {
        self.0.consume(count);
    }

    fn consume_eof(&self) {
        self.0.consume_eof();
    }
}

impl<S> StreamWrite for ReadOnly<S> {
    fn poll_capacity(&self, _: &mut Context<'_>) -> Poll<usize> {
        Poll::Ready(128 << 10)
    }

    fn send(&self, _: Vec<u8>) {}

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl<S: BodyStream> StreamChannel for ReadOnly<S> {
    fn as_file_source(&self) -> Option<&dyn FileSource> {
        self.0.as_file_source()
    }

    fn as_trailers(&self) -> Option<&dyn Trailers> {
        Some(self)
    }

    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        Some(self)
    }
}

impl<S: BodyStream> Trailers for ReadOnly<S> {
    fn take_trailers(&self) -> Option<HeaderMap> {
        self.0.take_trailers()
    }

    fn set_trailers(&self, _: HeaderMap) {}
}

impl<S: BodyStream> CloseNotify for ReadOnly<S> {
    fn is_incomplete_close(&self) -> bool {
        self.0.is_incomplete_close()
    }

    fn omit_close_notify(&self) {}
}

impl<S> ChunkStream<S> {
    pub fn new(source: S) -> Self {
        Self(Mutex::new(Chunks { source: Some(source), unconsumed: Bytes::new() }))
    }
}

impl<S: futures_util::Stream<Item = Bytes> + Send + Unpin + 'static> BodyStream for ChunkStream<S> {}

impl<S: Send> Channel for ChunkStream<S> {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        Poll::Pending
    }

    fn close(&self, _: &CloseReason) {}
}

impl<S: futures_util::Stream<Item = Bytes> + Unpin> StreamRead for ChunkStream<S> {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.0.lock();
        while state.unconsumed.is_empty() {
            let Some(source) = &mut state.source else { return Poll::Ready(()) };
            match ready!(source.poll_next_unpin(cx)) {
                Some(chunk) => state.unconsumed = chunk,
                None => state.source = None,
            }
        }
        chunks.push(state.unconsumed.clone());
        Poll::Ready(())
    }

    fn consume(&self, count: usize) {
        let unconsumed = &mut self.0.lock().unconsumed;
        *unconsumed = unconsumed.slice(count..);
    }
}
