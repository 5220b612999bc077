//! The stream beneath an HTTP/2 connection. The library flushes after every frame, which would cost
//! a TLS record and a system call each, so its frames gather here until its task has nothing left to do.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use farspan_flow::{Budget, Channel, Charge, Stream, StreamIo, poll_yield};
use farspan_model::{CloseCode, CloseReason, Party};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What TLS encrypts in one turn.
const MAX_BUFFERED: usize = 128 << 10;
/// From this size on, a write of its own costs less than the copy.
const MIN_DIRECT_WRITE: usize = 32 << 10;

const LINGER: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct BufferedIo(Arc<Mutex<State>>);

struct State {
    io: StreamIo,
    buffer: Vec<u8>,
    /// For `gathered`, while the stream has no room for it.
    charge: Charge,
    received: usize,
}

impl BufferedIo {
    pub fn new(stream: Stream, budget: &Budget) -> Self {
        Self(Arc::new(
            State {
                io: StreamIo(stream),
                buffer: Vec::new(),
                charge: budget.charge(0),
                received: 0,
            }
            .into(),
        ))
    }

    pub fn received(&self) -> usize {
        self.0.lock().received
    }

    /// Polls `step` until it is ready, and each time sends what it has written.
    pub async fn drive<T>(&self, mut step: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        poll_fn(|cx| {
            let outcome = step(cx);
            // A stream that has failed also says so when it is read.
            let _ = self.0.lock().poll_send(cx);
            outcome
        })
        .await
    }

    /// Sends what has gathered, and returns whether none of it is left.
    pub fn try_flush(&self, cx: &mut Context<'_>) -> bool {
        self.0.lock().poll_send(cx).is_ready()
    }

    /// Has what was sent arrive even if the task is dropped, as that of an idle connection may be.
    pub fn allow_clean_close(&self) {
        self.0.lock().io.0.close(&CloseReason::new(CloseCode::Finished, Party::Node));
    }

    /// Ends a connection that the library has given up on before it began.
    pub async fn close(mut self) {
        let _ =
            tokio::time::timeout(LINGER, poll_fn(|cx| Pin::new(&mut self).poll_shutdown(cx))).await;
        self.linger().await;
    }

    /// Reads until the peer has closed too. What it sent to a closed socket would be answered by a
    /// reset, which takes with it whatever has yet to arrive there.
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
        state.io.0.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        Poll::Ready(Ok(()))
    }
}
