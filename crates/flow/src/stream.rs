//! Plain reads and writes on either kind of stream end, for handshakes and for layers such as TLS.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_model::{CloseReason, Party};
use farspan_sys::tcp;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Channel, End, Stream, close_reason_for};

const MAX_CHUNK: usize = 64 << 10;

impl Stream {
    /// Reads into `buffer`, and returns zero at the end of the stream.
    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        match self {
            End::Socket(socket) => loop {
                let mut readable = ready!(socket.poll_readable(cx))?;
                if let Ok(result) = readable.try_io(|_| tcp::read(socket.raw(), buffer)) {
                    if matches!(result, Ok(count @ 1..) if count < buffer.len()) {
                        socket.on_short_read(readable);
                    }
                    return Poll::Ready(result);
                }
            },
            End::Boxed(channel) => {
                let mut chunks = Vec::new();
                let mut rest = buffer;
                let mut count = 0;
                ready!(channel.poll_peek(cx, &mut chunks));
                for chunk in &chunks {
                    count += io::Write::write(&mut rest, chunk)?;
                }
                if chunks.is_empty() {
                    channel.consume_eof()
                } else {
                    channel.consume(count)
                }
                Poll::Ready(Ok(count))
            }
        }
    }

    /// Takes up to 64 KiB of the next bytes. The chunk is empty at the end of the stream.
    pub fn poll_chunk(&self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        self.poll_chunk_up_to(cx, MAX_CHUNK)
    }

    /// Like [`Self::poll_chunk`], for at most `limit` bytes, which must not be zero.
    pub fn poll_chunk_up_to(&self, cx: &mut Context<'_>, limit: usize) -> Poll<io::Result<Bytes>> {
        let limit = limit.min(MAX_CHUNK);
        thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_CHUNK].into()));
        let End::Boxed(channel) = self else {
            return SCRATCH.with_borrow_mut(|scratch| {
                self.poll_read(cx, &mut scratch[..limit])
                    .map_ok(|count| Bytes::copy_from_slice(&scratch[..count]))
            });
        };
        let mut chunks = Vec::new();
        ready!(channel.poll_peek(cx, &mut chunks));
        let mut chunk = chunks.into_iter().next().unwrap_or_default();
        chunk.truncate(limit);
        if chunk.is_empty() {
            channel.consume_eof()
        } else {
            channel.consume(chunk.len())
        }
        Poll::Ready(Ok(chunk))
    }

    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self {
            End::Socket(socket) => socket.poll_write(cx, |raw| tcp::write_vectored(raw, data)),
            End::Boxed(channel) => channel.poll_write(cx, data).map(Ok),
        }
    }

    /// Ends the outgoing stream.
    pub fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            End::Socket(socket) => Poll::Ready(socket.raw().shutdown(Shutdown::Write)),
            End::Boxed(channel) => channel.poll_finish(cx).map(Ok),
        }
    }

    /// Polls `step` until it is ready or this end is reset. Errors are blamed on `side`.
    pub async fn drive<T>(
        &self,
        side: Party,
        mut step: impl FnMut(&mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Result<T, CloseReason> {
        poll_fn(|cx| match step(cx) {
            Poll::Ready(result) => {
                Poll::Ready(result.map_err(|error| close_reason_for(&error, side)))
            }
            Poll::Pending => self.poll_reset(cx).map(Err),
        })
        .await
    }

    /// Waits for `work`, or for this end to be reset.
    pub async fn unless_reset<T>(
        &self,
        work: impl Future<Output = Result<T, CloseReason>>,
    ) -> Result<T, CloseReason> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => self.poll_reset(cx).map(Err),
            result => result,
        })
        .await
    }

    pub async fn read(&self, side: Party, buffer: &mut [u8]) -> Result<usize, CloseReason> {
        self.drive(side, |cx| self.poll_read(cx, buffer)).await
    }

    pub async fn read_chunk(&self, side: Party) -> Result<Bytes, CloseReason> {
        self.drive(side, |cx| self.poll_chunk(cx)).await
    }

    pub async fn finish(&self, side: Party) -> Result<(), CloseReason> {
        self.drive(side, |cx| self.poll_finish(cx)).await
    }

    pub async fn write_all(&self, side: Party, mut data: &[u8]) -> Result<(), CloseReason> {
        while !data.is_empty() {
            let count = self.drive(side, |cx| self.poll_write(cx, &[IoSlice::new(data)])).await?;
            data = &data[count..];
        }
        Ok(())
    }
}

/// Adapts a stream end to Tokio's I/O traits. One task must do both the reading and the writing.
pub struct StreamIo(pub Stream);

impl StreamIo {
    /// Turns a pending `step` into an error that wraps the [`CloseReason`], if the end was reset.
    fn or_reset<T>(&self, cx: &mut Context<'_>, step: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if step.is_ready() {
            step
        } else {
            self.0.poll_reset(cx).map(|reason| Err(io::Error::other(reason)))
        }
    }
}

impl AsyncRead for StreamIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let step = self.0.poll_read(cx, buffer.initialize_unfilled());
        self.or_reset(cx, step).map_ok(|count| buffer.advance(count))
    }
}

impl AsyncWrite for StreamIo {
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
        let step = self.0.poll_write(cx, data);
        self.or_reset(cx, step)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Whatever the end cannot write now is written by the next call that has to wait.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = self.0.poll_reset(cx);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let step = self.0.poll_finish(cx);
        self.or_reset(cx, step)
    }
}
