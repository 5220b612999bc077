//! Reads and writes on the connection beneath an HTTP/1.1 request. Small writes are buffered, so
//! that a head and its body leave together. Large ones go straight to the connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{Channel, End, Stream, close_reason_for};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::tcp;
use http::Method;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep};

use super::state::{Http1State, Role};
use crate::proto::h1::BodyFraming;
use crate::send_buffer_limit;

/// A client that has closed its side may still be reading. Only a write would tell, so a client
/// that has been sent nothing for this long is taken to have left.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Http1Io {
    pub stream: Arc<Stream>,
    pub peer: Party,
    pub state: Mutex<Http1State>,
    /// Gives a server's connection back to its task, once the whole response has been sent.
    pub release: Option<oneshot::Sender<Released<Arc<Stream>>>>,
    pub half_close_timer: Mutex<Option<Pin<Box<Sleep>>>>,
}

/// A server's connection after a complete response.
pub struct Released<S> {
    pub stream: S,
    /// What has been read of the next request. It is absent if the connection must close.
    pub next_input: Option<Bytes>,
}

impl Http1Io {
    /// A connection that has had a response closes cleanly, so that the response arrives. It must
    /// go back to being reset whenever a truncated response could look complete.
    pub fn forbid_clean_close(&self) {
        self.stream.socket().inspect(|socket| _ = tcp::enable_reset_on_close(socket.raw()));
    }

    pub fn malformed(&self, Malformed(why): Malformed) -> CloseReason {
        let is_request = self.peer == Party::Client;
        let code = if is_request { CloseCode::BadRequest } else { CloseCode::BadResponse };
        code.by(self.peer).with_detail(why)
    }

    /// Writes out the buffer. This stays pending after a failure.
    pub fn poll_flush(&self, cx: &mut Context<'_>, state: &mut Http1State) -> Poll<()> {
        while !state.unsent.is_empty() {
            match self.stream.poll_write(cx, &[IoSlice::new(&state.unsent)]) {
                Poll::Ready(Ok(count)) => {
                    state.unsent.drain(..count);
                    state.made_progress = true;
                }
                Poll::Ready(Err(error)) => self.on_write_error(state, &error),
                Poll::Pending => {
                    state.charge_buffers();
                    return Poll::Pending;
                }
            }
        }
        state.unsent = Vec::new();
        state.charge_buffers();
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Sends part of a body of known length without buffering it, and returns the size of that
    /// part. `write` must send the buffer that it is given before any of the body.
    pub fn poll_write_through(
        &self,
        state: &mut Http1State,
        mut write: impl FnMut(&[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<usize> {
        while state.error.is_none()
            && let Some(BodyFraming::Length(remaining)) = &mut state.outgoing
        {
            state.is_write_blocked = true;
            let outcome = ready!(write(&state.unsent));
            state.is_write_blocked = false;
            state.made_progress = true;
            match outcome {
                Ok(0) => self.on_write_error(state, &io::Error::other("the file has shrunk")),
                Ok(count) => {
                    let buffered = count.min(state.unsent.len());
                    state.unsent.drain(..buffered);
                    if count > buffered {
                        *remaining -= (count - buffered) as u64;
                        return Poll::Ready(count - buffered);
                    }
                }
                Err(error) => self.on_write_error(state, &error),
            }
        }
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(0) }
    }

    /// Reads from the connection once.
    pub fn poll_fill(
        &self,
        cx: &mut Context<'_>,
        state: &mut Http1State,
    ) -> Poll<Result<(), CloseReason>> {
        let limit = send_buffer_limit(state.charge.budget());
        let chunk = ready!(self.stream.poll_chunk_up_to(cx, limit))
            .map_err(|error| close_reason_for(&error, self.peer))?;
        // A channel lends a buffer that it has already charged to the budget.
        if let End::Socket(_) = *self.stream {
            state.copied = state.input.len() + chunk.len();
        }
        if chunk.is_empty() {
            return Poll::Ready(self.on_eof(state));
        }
        state.input = match state.input.is_empty() {
            true => chunk,
            false => [&state.input[..], &chunk].concat().into(),
        };
        Poll::Ready(Ok(()))
    }

    /// Returns ready when a client that has sent its whole request has left.
    pub fn poll_client_abort(
        &self,
        cx: &mut Context<'_>,
        state: &mut Http1State,
    ) -> Poll<CloseReason> {
        let is_waiting = state.is_complete()
            && state.input.is_empty()
            && state.unsent.is_empty()
            && !state.is_write_blocked;
        if !is_waiting || state.method == Method::CONNECT {
            return Poll::Pending;
        }
        if let Err(close_reason) = ready!(self.poll_fill(cx, state)) {
            return Poll::Ready(close_reason);
        }
        if !state.input.is_empty() {
            return Poll::Pending;
        }
        let mut timer = self.half_close_timer.lock();
        if std::mem::take(&mut state.made_progress) {
            *timer = None;
        }
        ready!(timer.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_TIMEOUT))).as_mut().poll(cx));
        Poll::Ready(CloseCode::Reset.by(Party::Client).with_detail("it has hung up"))
    }

    fn on_eof(&self, state: &mut Http1State) -> Result<(), CloseReason> {
        state.must_close = true;
        if let Some(close_reason) = &state.write_error {
            return Err(close_reason.clone());
        }
        let Some(body) = &mut state.incoming else {
            return Err(self.malformed(Malformed("it hung up without an answer")));
        };
        state.is_close_delimited |= body.is_until_close();
        body.on_eof().map_err(|error| self.malformed(error))
    }

    fn on_write_error(&self, state: &mut Http1State, error: &io::Error) {
        let close_reason = close_reason_for(error, self.peer);
        state.unsent.clear();
        if state.is_client() {
            // An origin may have answered before it stopped reading, so reads go on.
            state.outgoing = None;
            state.write_error = Some(close_reason);
        } else {
            state.error.get_or_insert(close_reason);
        }
    }
}

impl Drop for Http1Io {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if let Some(socket) = self.stream.socket().filter(|_| state.has_large_lowat) {
            tcp::set_large_lowat(socket.raw(), false);
        }
        match (state.role, self.release.take()) {
            (Role::Server { is_response_complete: true, .. }, Some(release)) => {
                let next_input = (!state.must_close).then(|| std::mem::take(&mut state.input));
                let _ = release.send(Released { stream: self.stream.clone(), next_input });
            }
            (Role::Server { .. }, _) => self.forbid_clean_close(),
            _ => {}
        }
    }
}
