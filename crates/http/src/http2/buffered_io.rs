//! The stream beneath an HTTP/2 connection. `h2` flushes after every frame, which would cost a TLS
//! record and a system call each, so frames are buffered here until its task has nothing left to do.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use farspan_flow::{Budget, Channel, Charge, Stream, StreamIo, poll_yield};
use farspan_model::{CloseCode, Party};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// TLS encrypts this much in one turn.
const MAX_BUFFERED: usize = 128 << 10;
/// From this size on, a separate write costs less than the copy.
const MIN_DIRECT_WRITE: usize = 32 << 10;

const LINGER: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct BufferedIo(Arc<Mutex<State>>);

struct State {
    io: StreamIo,
    buffer: Vec<u8>,
    /// The budget is charged for `buffer` while the stream has no room for it.
    charge: Charge,
    received: usize,
}

impl BufferedIo {
    pub fn new(stream: Stream, budget: &Budget) -> Self {
        let io = StreamIo(stream);
        Self(Arc::new(
            State { io, buffer: Vec::new(), charge: budget.charge(0), received: 0 }.into(),
        ))
    }

    pub fn received(&self) -> usize {
        self.0.lock().received
    }

    /// Polls `step` until it is ready, and flushes after each poll.
    pub async fn drive<T>(&self, mut step: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        poll_fn(|cx| {
            let outcome = step(cx);
            // A write error is ignored here, since the next read reports it too.
            let _ = self.0.lock().poll_send(cx);
            outcome
        })
        .await
    }

    /// Returns whether the buffer could be sent in full.
    pub fn try_flush(&self, cx: &mut Context<'_>) -> bool {
        self.0.lock().poll_send(cx).is_ready()
    }

    /// Makes a drop of the socket end in a FIN and not a reset. An idle connection may be dropped.
    pub fn allow_clean_close(&self) {
        self.0.lock().io.0.close(&CloseCode::Finished.by(Party::Node));
    }

    /// Closes a connection whose handshake has failed.
    pub async fn close(mut self) {
        let _ =
            tokio::time::timeout(LINGER, poll_fn(|cx| Pin::new(&mut self).poll_shutdown(cx))).await;
        self.linger().await;
    }

    /// Reads until the peer has closed too. Data sent to a closed socket causes a reset, which
    /// would destroy whatever the peer has yet to receive.
    pub async fn linger(&self) {
        let drain = poll_fn(|cx| {
            let stream = &self.0.lock().io.0;
            match stream.poll_chunk(cx) {
                Poll::Ready(Ok(chunk)) if !chunk.is_empty() => poll_yield(cx),
                Poll::Ready(_) => Poll::Ready(()),
                Poll::Pending => stream.poll_reset(cx).map(drop),
            }
        });
        let _ = tokio::time::timeout(LINGER, drain).await;
    }
}

impl State {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.buffer.is_empty() {
            let Poll::Ready(count) = Pin::new(&mut self.io).poll_write(cx, &self.buffer)? else {
                self.charge.set(self.buffer.capacity());
                return Poll::Pending;
            };
            self.buffer.drain(..count);
        }
        self.buffer = Vec::new();
        self.charge.set(0);
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

impl AsyncRead for BufferedIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A peer that never pauses must not keep the thread from the flows that it feeds.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let state = &mut *self.0.lock();
        let before = buffer.filled().len();
        let outcome = ready!(Pin::new(&mut state.io).poll_read(cx, buffer));
        state.received = state.received.saturating_add(buffer.filled().len() - before);
        turn.made_progress();
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for BufferedIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.lock();
        let length = data.iter().map(|piece| piece.len()).sum();
        if length >= MIN_DIRECT_WRITE || state.buffer.len() + length > MAX_BUFFERED {
            ready!(state.poll_send(cx))?;
        }
        if length >= MIN_DIRECT_WRITE {
            return Pin::new(&mut state.io).poll_write_vectored(cx, data);
        }
        data.iter().for_each(|piece| state.buffer.extend_from_slice(piece));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        ready!(state.poll_send(cx))?;
        ready!(Pin::new(&mut state.io).poll_shutdown(cx))?;
        state.io.0.close(&CloseCode::Finished.by(Party::Node));
        Poll::Ready(Ok(()))
    }
}
