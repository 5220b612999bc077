//! A TLS session as a channel over another stream end. It reads only when its plaintext has been
//! consumed, and takes more only when its records have been written, which bounds its buffers.
//!
//! Many programs close without `close_notify`. Inside a record, that counts as a reset. Between two
//! records it cannot be told from a truncation, so the stream ends and reports an incomplete close
//! (RFC 9112 §9.8).

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, BufRead, IoSlice, Write};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use farspan_flow::{
    Budget, Channel, Charge, CloseNotify, EarlyData, End, Socket, Stream, StreamChannel,
    StreamRead, StreamWrite, Transit, close_reason_for,
};
use farspan_model::{CloseCode, CloseReason, Party};
use parking_lot::Mutex;
use rustls::Connection;

use super::{SecuredStream, describe_io, tls_error};

/// The most that is read or encrypted at a time, which is eight full records.
const MAX_CHUNK: usize = 128 << 10;
/// The size of a chunk when memory is short.
const MIN_CHUNK: usize = 4 << 10;
/// Reading stops while this much is unsent. A peer could otherwise ask for replies, such as key
/// updates, and read none of them.
const MAX_UNSENT: usize = 2 * MAX_CHUNK;
/// RFC 8446 §5.1.
const RECORD_HEADER_LEN: u8 = 5;

thread_local! {
    static SCRATCH: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct TlsChannel {
    inner: Stream,
    side: Party,
    budget: Budget,
    state: Mutex<State>,
}

struct State {
    tls: Connection,
    plaintext: Bytes,
    record_position: RecordPosition,
    /// The charge for the records that wait in `tls`, whose size is `unsent`.
    charge: Charge,
    unsent: usize,
    is_eof: bool,
    /// Whether the peer has closed without `close_notify`.
    lacks_close_notify: bool,
    /// Whether the outgoing stream is to end without `close_notify`.
    omits_close_notify: bool,
    error: Option<CloseReason>,
}

/// The position of the incoming stream within its current record.
#[derive(Default)]
struct RecordPosition {
    /// The number of header bytes that have arrived.
    header: u8,
    /// The bytes that are left of the body. During the header, its length field shifts in here.
    remaining: u16,
}

impl TlsChannel {
    /// Runs the handshake on `inner`, which faces `side`. `early_data` has already been read from
    /// it.
    pub async fn handshake(
        mut tls: Connection,
        inner: Stream,
        side: Party,
        early_data: &[u8],
        budget: &Budget,
    ) -> Result<SecuredStream, CloseReason> {
        tls.set_buffer_limit(None);
        let state = State {
            tls,
            plaintext: Bytes::new(),
            record_position: RecordPosition::default(),
            charge: budget.charge(0),
            unsent: 0,
            is_eof: false,
            lacks_close_notify: false,
            omits_close_notify: false,
            error: None,
        };
        let channel = Box::new(Self { inner, side, budget: budget.clone(), state: state.into() });
        channel.feed(&mut channel.state.lock(), early_data);
        let result = poll_fn(|cx| {
            let state = &mut *channel.state.lock();
            loop {
                // After a failure this sends the alert, if it can.
                let flushed = channel.poll_flush(cx, state);
                if let Some(reason) = state.error.take() {
                    return Poll::Ready(Err(reason));
                } else if !state.tls.is_handshaking() {
                    return Poll::Ready(Ok(()));
                } else if state.is_eof {
                    return Poll::Ready(Err(tls_error(side, &"it hung up during the handshake")));
                } else if flushed.is_pending() || channel.poll_fill(cx, state).is_pending() {
                    return channel.inner.poll_reset(cx).map(Err);
                }
            }
        });
        match result.await {
            Ok(()) => {
                let is_http2 = channel.state.lock().tls.alpn_protocol() == Some(b"h2");
                Ok(SecuredStream { stream: End::Boxed(channel), is_http2 })
            }
            Err(reason) => {
                // A reset would discard the alert. No data has passed, so a clean close misleads
                // nobody.
                channel.inner.close(&CloseCode::Finished.by(Party::Node));
                Err(reason)
            }
        }
    }

    fn chunk_size(&self) -> usize {
        self.budget.allowance(0).clamp(MIN_CHUNK, MAX_CHUNK)
    }

    /// Reads once. A ready result means that `state` may have changed.
    fn poll_fill(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        // The inner stream may be TLS too, and then needs a buffer of its own during this read.
        let mut scratch =
            SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; MAX_CHUNK].into());
        let result =
            self.inner.poll_read(cx, &mut scratch[..self.chunk_size()]).map(|read| match read {
                Ok(0) if state.record_position.header == 0 => {
                    state.is_eof = true;
                    state.lacks_close_notify = true;
                }
                Ok(0) => state.fail(
                    CloseCode::Reset.by(self.side).with_detail("it hung up inside a TLS record"),
                ),
                Ok(count) => self.feed(state, &scratch[..count]),
                Err(error) => state.fail(close_reason_for(&error, self.side)),
            });
        SCRATCH.with_borrow_mut(|spare| spare.push(scratch));
        result
    }

    fn feed(&self, state: &mut State, mut input: &[u8]) {
        state.record_position.advance(input);
        let mut plaintext = Vec::new();
        while !input.is_empty() && !state.is_eof && state.error.is_none() {
            let progress = state
                .tls
                .read_tls(&mut input)
                .and_then(|_| state.tls.process_new_packets().map_err(io::Error::other));
            match progress {
                Ok(progress) => {
                    state.is_eof = progress.peer_has_closed();
                    state.unsent = progress.tls_bytes_to_write();
                    if progress.plaintext_bytes_to_read() > 0 {
                        plaintext.reserve(progress.plaintext_bytes_to_read() + input.len());
                    }
                }
                Err(error) => state.fail(tls_error(self.side, &describe_io(&error))),
            }
            let mut reader = state.tls.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                let length = chunk.len();
                plaintext.extend_from_slice(chunk);
                reader.consume(length);
            }
        }
        if !plaintext.is_empty() {
            state.plaintext = self.budget.track(plaintext);
        }
    }

    /// Returns ready once no record waits, or writing has failed.
    fn poll_flush(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        while state.tls.wants_write() {
            match state.tls.write_tls(&mut StreamWriter(&self.inner, cx)) {
                Ok(count) => state.unsent = state.unsent.saturating_sub(count),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    state.charge.set(state.unsent);
                    return Poll::Pending;
                }
                Err(error) => {
                    state.fail(close_reason_for(&error, self.side));
                    break;
                }
            }
        }
        state.unsent = 0;
        state.charge.set(0);
        Poll::Ready(())
    }
}

impl State {
    fn fail(&mut self, reason: CloseReason) {
        self.error.get_or_insert(reason);
    }
}

impl RecordPosition {
    fn advance(&mut self, mut input: &[u8]) {
        while let Some(&byte) = input.first() {
            if self.header < RECORD_HEADER_LEN {
                self.header += 1;
                self.remaining = self.remaining << 8 | u16::from(byte);
                input = &input[1..];
            } else {
                let count = input.len().min(self.remaining.into());
                self.remaining -= count as u16;
                input = &input[count..];
            }
            if self.header == RECORD_HEADER_LEN && self.remaining == 0 {
                self.header = 0;
            }
        }
    }
}

impl Channel for TlsChannel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let state = &mut *self.state.lock();
        let _ = self.poll_flush(cx, state);
        state.error.clone().map_or_else(|| self.inner.poll_reset(cx), Poll::Ready)
    }

    fn close(&self, reason: &CloseReason) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()), &mut self.state.lock());
        self.inner.close(reason);
    }

    fn socket(&self) -> Option<&Socket> {
        self.inner.socket()
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        Some(self)
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.inner.as_transit()
    }
}

/// A finished handshake shows that the target has accepted, and ciphertext must never be replayed.
impl EarlyData for TlsChannel {
    fn confirm_connected(&self) {
        self.inner.confirm_connected();
    }

    fn was_refused(&self) -> bool {
        false
    }
}

impl StreamRead for TlsChannel {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.state.lock();
        while state.plaintext.is_empty() {
            if state.error.is_some()
                || state.unsent > MAX_UNSENT && self.poll_flush(cx, state).is_pending()
            {
                return Poll::Pending;
            } else if state.is_eof {
                return Poll::Ready(());
            }
            ready!(self.poll_fill(cx, state));
        }
        chunks.push(state.plaintext.clone());
        Poll::Ready(())
    }

    fn consume(&self, count: usize) {
        let plaintext = &mut self.state.lock().plaintext;
        plaintext.advance(count);
        if plaintext.is_empty() {
            *plaintext = Bytes::new();
        }
    }
}

impl StreamWrite for TlsChannel {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.state.lock();
        ready!(self.poll_flush(cx, state));
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(self.chunk_size()) }
    }

    fn send(&self, data: Vec<u8>) {
        self.send_copy(&[IoSlice::new(&data)], data.len());
    }

    fn send_copy(&self, slices: &[IoSlice<'_>], mut count: usize) {
        let state = &mut *self.state.lock();
        state.unsent += count;
        let slices = slices.iter().map(|slice| {
            let length = slice.len().min(count);
            count -= length;
            IoSlice::new(&slice[..length])
        });
        // The session's buffer has no limit, so this takes everything.
        if let Err(error) = state.tls.writer().write_vectored(&slices.collect::<Vec<_>>()) {
            state.fail(tls_error(self.side, &error));
        }
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.poll_capacity(cx));
        let state = &mut *self.state.lock();
        if !state.omits_close_notify {
            state.tls.send_close_notify();
        }
        ready!(self.poll_flush(cx, state));
        if state.error.is_none()
            && let Err(error) = ready!(self.inner.poll_finish(cx))
        {
            state.fail(close_reason_for(&error, self.side));
        }
        // A peer that has finished and closed need not accept our `close_notify`.
        if state.is_eof && state.error.is_some() {
            state.error = None;
            let _ = state.tls.write_tls(&mut io::sink());
        }
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl StreamChannel for TlsChannel {
    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        Some(self)
    }
}

impl CloseNotify for TlsChannel {
    fn is_incomplete_close(&self) -> bool {
        self.state.lock().lacks_close_notify
    }

    fn omit_close_notify(&self) {
        self.state.lock().omits_close_notify = true;
        self.inner.omit_close_notify();
    }
}

/// Lets `rustls` write to a stream end.
struct StreamWriter<'a, 'cx>(&'a Stream, &'a mut Context<'cx>);

impl Write for StreamWriter<'_, '_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.poll_write(self.1, data) {
            Poll::Ready(result) => result,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_position_is_between_records_only_at_their_ends_however_they_are_split() {
        let records =
            [&[23, 3, 3, 1, 2][..], &[0; 258], &[23, 3, 3, 0, 0], &[23, 3, 3, 0, 1, 9]].concat();
        for size in [1, 2, 7, 263, 300] {
            let mut position = RecordPosition::default();
            let mut offset = 0;
            for chunk in records.chunks(size) {
                position.advance(chunk);
                offset += chunk.len();
                assert_eq!(position.header == 0, [263, 268, 274].contains(&offset), "at {offset}");
            }
        }
    }
}
