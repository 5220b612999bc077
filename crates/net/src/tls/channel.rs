//! A TLS session over a stream end, as a stream end. It reads only when its plaintext has been
//! handed on, and takes more only when its records have left, so it holds one turn's worth.
//!
//! Many programs close without `close_notify`. Inside a record that is a reset. Between two, it
//! cannot be told from a cut, so the stream ends and reports an incomplete close (RFC 9112 §9.8).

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

/// What one turn reads or encrypts: eight full records.
const MAX_CHUNK: usize = 128 << 10;
/// A turn when memory is short.
const MIN_CHUNK: usize = 4 << 10;
/// A peer that asks for answers, such as key updates, and reads none is not read past this.
const MAX_UNSENT: usize = 2 * MAX_CHUNK;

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
    framing: RecordPosition,
    /// For the records that wait in `tls`.
    charge: Charge,
    unsent: usize,
    is_eof: bool,
    /// The peer has closed without `close_notify`.
    lacks_close_notify: bool,
    /// The peer is to get none.
    omits_close_notify: bool,
    error: Option<CloseReason>,
}

/// Where the incoming bytes stand in their record.
#[derive(Default)]
struct RecordPosition {
    /// Bytes of the five in the header that have come.
    header: u8,
    /// Of the body. While the header is incomplete, this gathers its last two bytes.
    remaining: u16,
}

impl TlsChannel {
    /// Runs the handshake on `inner`, which faces `side` and from which `early` has been read.
    pub async fn handshake(
        mut tls: Connection,
        inner: Stream,
        side: Party,
        early: &[u8],
        budget: &Budget,
    ) -> Result<SecuredStream, CloseReason> {
        tls.set_buffer_limit(None);
        let (plaintext, framing, unsent, is_eof, error) = Default::default();
        let state = State {
            tls,
            plaintext,
            framing,
            charge: budget.charge(0),
            unsent,
            is_eof,
            lacks_close_notify: false,
            omits_close_notify: false,
            error,
        };
        let channel = Box::new(Self { inner, side, budget: budget.clone(), state: state.into() });
        channel.feed(&mut channel.state.lock(), early);
        let outcome = poll_fn(|cx| {
            let state = &mut *channel.state.lock();
            loop {
                // After a failure this sends the alert, if it can.
                let flushed = channel.poll_flush(cx, state);
                if let Some(fault) = state.error.take() {
                    return Poll::Ready(Err(fault));
                } else if !state.tls.is_handshaking() {
                    return Poll::Ready(Ok(()));
                } else if state.is_eof {
                    return Poll::Ready(Err(tls_error(side, &"it hung up during the handshake")));
                } else if flushed.is_pending() || channel.poll_fill(cx, state).is_pending() {
                    return channel.inner.poll_reset(cx).map(Err);
                }
            }
        });
        match outcome.await {
            Ok(()) => {
                let is_http2 = channel.state.lock().tls.alpn_protocol() == Some(b"h2");
                Ok(SecuredStream { stream: End::Boxed(channel), is_http2 })
            }
            Err(close_reason) => {
                // No data has passed, so nothing can look complete, and a reset would eat the alert.
                channel.inner.close(&CloseReason::new(CloseCode::Finished, Party::Node));
                Err(close_reason)
            }
        }
    }

    fn chunk_size(&self) -> usize {
        self.budget.allowance(0).clamp(MIN_CHUNK, MAX_CHUNK)
    }

    /// Reads once. Ready means that something in `state` may have changed.
    fn poll_fill(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        // The stream beneath may be TLS too, and need a buffer of its own meanwhile.
        let mut scratch =
            SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; MAX_CHUNK].into());
        let outcome =
            self.inner.poll_read(cx, &mut scratch[..self.chunk_size()]).map(|read| match read {
                Ok(0) if state.framing.header == 0 => {
                    state.is_eof = true;
                    state.lacks_close_notify = true;
                }
                Ok(0) => state.fail(
                    CloseReason::new(CloseCode::Reset, self.side)
                        .with_detail("it hung up inside a TLS record"),
                ),
                Ok(count) => self.feed(state, &scratch[..count]),
                Err(error) => state.fail(close_reason_for(&error, self.side)),
            });
        SCRATCH.with_borrow_mut(|spare| spare.push(scratch));
        outcome
    }

    fn feed(&self, state: &mut State, mut input: &[u8]) {
        state.framing.advance(input);
        let mut plaintext = Vec::new();
        while !input.is_empty() && !state.is_eof && state.error.is_none() {
            let progress = state
                .tls
                .read_tls(&mut input)
                .and_then(|_| state.tls.process_new_packets().map_err(io::Error::other));
            match progress {
                Ok(progress) => {
                    (state.is_eof, state.unsent) =
                        (progress.peer_has_closed(), progress.tls_bytes_to_write());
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

    /// Ready when no record waits, or writing has failed.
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
    fn fail(&mut self, close_reason: CloseReason) {
        self.error.get_or_insert(close_reason);
    }
}

impl RecordPosition {
    fn advance(&mut self, mut input: &[u8]) {
        while let Some(&byte) = input.first() {
            if self.header < 5 {
                (self.header, self.remaining) =
                    (self.header + 1, self.remaining << 8 | u16::from(byte));
                input = &input[1..];
            } else {
                let count = input.len().min(self.remaining.into());
                self.remaining -= count as u16;
                input = &input[count..];
            }
            if self.header == 5 && self.remaining == 0 {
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

    fn close(&self, close_reason: &CloseReason) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()), &mut self.state.lock());
        self.inner.close(close_reason);
    }

    fn socket(&self) -> Option<&Socket> {
        self.inner.socket()
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        self.inner.as_early_data()
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.inner.as_transit()
    }
}

impl StreamRead for TlsChannel {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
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
        out.push(state.plaintext.clone());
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

    fn send_copy(&self, pieces: &[IoSlice<'_>], mut count: usize) {
        let state = &mut *self.state.lock();
        state.unsent += count;
        let pieces = pieces.iter().map(|piece| {
            let length = piece.len().min(count);
            count -= length;
            IoSlice::new(&piece[..length])
        });
        // With no limit on its buffer, it takes all.
        if let Err(error) = state.tls.writer().write_vectored(&pieces.collect::<Vec<_>>()) {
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
        // A peer that has said all and gone need not take the farewell.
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

/// Lets rustls write to an end.
struct StreamWriter<'a, 'cx>(&'a Stream, &'a mut Context<'cx>);

impl Write for StreamWriter<'_, '_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.poll_write(self.1, data) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
