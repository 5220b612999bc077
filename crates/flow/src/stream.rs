//! Plain reads and writes on either kind of stream end, for handshakes and for layers such as TLS.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::task::{Context, Poll, ready};

use farspan_model::{Ending, Party};
use farspan_sys::tcp;

use crate::{End, FarEnd, Stream, ending_for};

impl Stream {
    /// Zero means the end of the stream.
    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        match self {
            End::Socket(socket) => loop {
                let mut readable = ready!(socket.poll_readable(cx))?;
                if let Ok(outcome) = readable.try_io(|_| tcp::read(socket.raw(), buffer)) {
                    if matches!(outcome, Ok(count @ 1..) if count < buffer.len()) {
                        socket.on_short_read(readable);
                    }
                    return Poll::Ready(outcome);
                }
            },
            End::Boxed(channel) => {
                let (mut chunks, mut rest, mut count) = (Vec::new(), buffer, 0);
                ready!(channel.poll_peek(cx, &mut chunks));
                for chunk in &chunks {
                    count += io::Write::write(&mut rest, chunk)?;
                }
                if chunks.is_empty() {
                    channel.consume_end()
                } else {
                    channel.consume(count)
                }
                Poll::Ready(Ok(count))
            }
        }
    }

    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self {
            End::Socket(socket) => socket.poll_write(cx, |raw| tcp::write_vectored(raw, data)),
            End::Boxed(channel) => {
                let room = ready!(channel.poll_room(cx));
                let count = room.min(data.iter().map(|piece| piece.len()).sum());
                let mut joined = Vec::with_capacity(count);
                for piece in data {
                    joined.extend_from_slice(&piece[..piece.len().min(count - joined.len())]);
                }
                channel.send(joined);
                Poll::Ready(Ok(count))
            }
        }
    }

    /// Ends the direction that leads to this end.
    pub fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            End::Socket(socket) => Poll::Ready(socket.raw().shutdown(Shutdown::Write)),
            End::Boxed(channel) => channel.poll_finish(cx).map(Ok),
        }
    }

    /// Waits for `step`, or for this end, which faces `side`, to fail.
    pub async fn attend<T>(
        &self,
        side: Party,
        mut step: impl FnMut(&mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Result<T, Ending> {
        poll_fn(|cx| match step(cx) {
            Poll::Ready(outcome) => Poll::Ready(outcome.map_err(|error| ending_for(&error, side))),
            Poll::Pending => self.poll_reset(cx).map(Err),
        })
        .await
    }

    pub async fn write_all(&self, side: Party, mut data: &[u8]) -> Result<(), Ending> {
        while !data.is_empty() {
            data =
                &data[self.attend(side, |cx| self.poll_write(cx, &[IoSlice::new(data)])).await?..];
        }
        Ok(())
    }
}
