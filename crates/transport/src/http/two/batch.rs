//! The stream beneath an HTTP/2 connection. The library flushes after every frame, which would cost
//! a TLS record and a system call each, so its frames gather here until its task has nothing left to do.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use farspan_flow::{FarEnd, Stream, StreamIo};
use farspan_model::{Ending, Party, Reason};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What TLS encrypts in one turn.
const FULL: usize = 128 << 10;

#[derive(Clone)]
pub(super) struct Batch(Arc<Mutex<State>>);

struct State {
    io: StreamIo,
    gathered: Vec<u8>,
}

impl Batch {
    pub fn new(stream: Stream) -> Self {
        Self(Arc::new(State { io: StreamIo(stream), gathered: Vec::new() }.into()))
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
}

impl State {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            let count = ready!(Pin::new(&mut self.io).poll_write(cx, &self.gathered))?;
            self.gathered.drain(..count);
        }
        self.gathered = Vec::new();
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

impl AsyncRead for Batch {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A peer that never pauses must not keep the thread from the flows that it feeds.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let outcome = ready!(Pin::new(&mut self.0.lock().io).poll_read(cx, buffer));
        turn.made_progress();
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Batch {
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
        let (state, length) = (&mut *self.0.lock(), data.iter().map(|piece| piece.len()).sum());
        if state.gathered.len() + length > FULL {
            ready!(state.poll_send(cx))?;
        }
        state.gathered.reserve(if length < FULL / 16 {
            length
        } else {
            FULL.saturating_sub(state.gathered.len())
        });
        data.iter().for_each(|piece| state.gathered.extend_from_slice(piece));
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
        state.io.0.close(&Ending::new(Reason::Finished, Party::Node));
        Poll::Ready(Ok(()))
    }
}
