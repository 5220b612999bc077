//! One request and its response on a connection, as a stream end that has their bodies unframed.
//! Small writes gather, so that a head and its body leave together. Large ones pass straight through.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{
    Budget, Channel, CloseNotify, EarlyData, End, FileRange, Sendfile, Socket, Stream,
    StreamChannel, StreamRead, StreamWrite, Trailers, Transit, close_reason_for,
};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::{file, tcp};
use http::header::{CONNECTION, HeaderName, UPGRADE};
use http::{HeaderMap, Method, Request, Response, Version};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep};

use super::message::{Http1State, Role};
use crate::proto::h1;
use crate::proto::h1::{BodyDecoder, BodyFraming, has_token};
use crate::send_buffer_limit;

/// Up to here, a copy costs less than a write of its own.
const MAX_BUFFERED_WRITE: usize = 8 << 10;
const LARGE_FILE: u64 = 128 << 10;
/// A client that has closed its side may still be reading. With nothing to send it for this long,
/// which would tell, it is taken to have left.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Http1Stream(Arc<Shared>);

struct Shared {
    stream: Arc<Stream>,
    side: Party,
    state: Mutex<Http1State>,
    release_tx: Option<oneshot::Sender<ReleasedConnection>>,
    /// Runs once a client has closed its side.
    half_close_timer: Mutex<Option<Pin<Box<Sleep>>>>,
}

/// A server's connection, and the start of its next request if it may have one.
type ReleasedConnection = (Arc<Stream>, Option<Bytes>);

impl Http1Stream {
    /// The future yields the connection once a whole response has been sent.
    pub fn server(
        (stream, input): (Stream, Option<Bytes>),
        head: &Request<()>,
        framing: BodyFraming,
        is_last: bool,
        budget: &Budget,
    ) -> (Self, impl Future<Output = Option<(Stream, Option<Bytes>)>> + use<>) {
        const PROXY_CONNECTION: HeaderName = HeaderName::from_static("proxy-connection");
        let (back, returned) = oneshot::channel::<ReleasedConnection>();
        let version = head.version();
        let mut state =
            Http1State::new(head.method(), Role::Server { version, is_whole: false }, budget);
        (state.input, state.incoming) =
            (input.unwrap_or_default(), Some(BodyDecoder::new(framing)));
        state.must_close = is_last
            || version == Version::HTTP_10
            || [CONNECTION, PROXY_CONNECTION]
                .into_iter()
                .any(|name| has_token(head.headers(), name, "close"));
        let returned = async {
            let (mut stream, rest) = returned.await.ok()?;
            // The channel lets go of it just after it has sent it.
            loop {
                match Arc::try_unwrap(stream) {
                    Ok(stream) => return Some((stream, rest)),
                    Err(shared) => stream = shared,
                }
                tokio::task::yield_now().await;
            }
        };
        (Self::new(stream, Party::Client, state, Some(back)), returned)
    }

    pub fn client(
        stream: Stream,
        head: &Request<()>,
        framing: BodyFraming,
        budget: &Budget,
    ) -> Self {
        let mut state = Http1State::new(
            head.method(),
            Role::Client { may_switch: head.headers().contains_key(UPGRADE), heads: 0 },
            budget,
        );
        (state.outgoing, state.must_close) =
            (Some(framing), has_token(head.headers(), CONNECTION, "close"));
        h1::encode_request(head, &mut state.unsent);
        Self::new(stream, Party::Target, state, None)
    }

    /// A tunnel of which `input` has been read already.
    pub fn tunnel(stream: Stream, input: Bytes, budget: &Budget) -> Self {
        let mut state = Http1State::new(&Method::CONNECT, Role::Tunnel, budget);
        state.input = input;
        state.switch_to_tunnel();
        Self::new(stream, Party::Target, state, None)
    }

    pub fn has_body(&self) -> bool {
        !self.0.state.lock().is_complete()
    }

    pub fn respond(&self, response: Response<()>) {
        let mut state = self.0.state.lock();
        state.respond(response);
        if state.outgoing == Some(BodyFraming::UntilClose) {
            self.0.forbid_clean_close();
        }
    }

    /// The next head of the response. A failure shows as a reset.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        let state = &mut *self.0.state.lock();
        while state.error.is_none() && state.incoming.is_none() {
            state.error = match state.take_head() {
                Ok(Some(head)) => return Poll::Ready(head),
                Ok(None) => ready!(self.0.poll_fill(cx, state)).err(),
                Err(error) => Some(self.0.malformed(error)),
            };
        }
        Poll::Pending
    }

    pub fn received_nothing(&self) -> bool {
        let state = self.0.state.lock();
        matches!(state.role, Role::Client { heads: 0, .. }) && state.input.is_empty()
    }

    /// `why` is told whether more of the request's body is wanted.
    pub fn abort(&self, why: impl FnOnce(bool) -> CloseReason) {
        let state = &mut *self.0.state.lock();
        state.error.get_or_insert(why(!state.is_finished
            && state.unsent.is_empty()
            && !state.is_write_blocked));
    }

    /// A client's connection, if it can take another request or has switched protocols.
    pub fn into_connection(self) -> Option<Stream> {
        let state = self.0.state.lock();
        let is_tunnel = state.role == Role::Tunnel;
        let is_bare = state.input.is_empty();
        let is_reusable = state.is_reusable();
        drop(state);
        match is_tunnel && !is_bare {
            true => Some(End::Boxed(Box::new(self))),
            false => self.into_stream().filter(|_| is_tunnel || is_reusable),
        }
    }

    /// Sends `response`, and yields the connection with what has been read past the request.
    pub async fn into_tunnel(
        self,
        response: &Response<()>,
    ) -> Result<(Stream, Option<Bytes>), CloseReason> {
        let early = std::mem::take(&mut self.0.state.lock().input);
        let mut head = Vec::new();
        let stream = self.into_stream().ok_or(CloseReason::new(CloseCode::IoError, Party::Node))?;
        h1::encode_response(response, &mut head);
        stream.write_all(Party::Client, &head).await?;
        Ok((stream, Some(early).filter(|early| !early.is_empty())))
    }

    fn new(
        stream: Stream,
        side: Party,
        state: Http1State,
        release_tx: Option<oneshot::Sender<ReleasedConnection>>,
    ) -> Self {
        Self(Arc::new(Shared {
            stream: stream.into(),
            side,
            state: state.into(),
            release_tx,
            half_close_timer: None.into(),
        }))
    }

    fn into_stream(self) -> Option<Stream> {
        let stream = self.0.stream.clone();
        drop(self);
        Arc::into_inner(stream)
    }
}

impl Shared {
    /// A connection that has had a response closes cleanly, so that this arrives. One whose next
    /// response could look complete when it is not must go back to being reset.
    fn forbid_clean_close(&self) {
        self.stream.socket().inspect(|socket| _ = tcp::enable_reset_on_close(socket.raw()));
    }

    fn malformed(&self, Malformed(why): Malformed) -> CloseReason {
        CloseReason::new(
            if self.side == Party::Client { CloseCode::BadRequest } else { CloseCode::BadResponse },
            self.side,
        )
        .with_detail(why)
    }

    fn on_write_error(&self, state: &mut Http1State, error: &io::Error) {
        state.unsent.clear();
        match state.is_client() {
            // An origin may have answered before it stopped reading.
            true => {
                (state.outgoing, state.write_error) =
                    (None, Some(close_reason_for(error, self.side)))
            }
            false => _ = state.error.get_or_insert(close_reason_for(error, self.side)),
        }
    }

    fn poll_flush(&self, cx: &mut Context<'_>, state: &mut Http1State) -> Poll<()> {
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

    /// Has `write` send what is unsent and then some of a body whose length is known. It returns how much in all.
    fn poll_write_through(
        &self,
        state: &mut Http1State,
        mut write: impl FnMut(&[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<usize> {
        while state.error.is_none()
            && let Some(BodyFraming::Length(left)) = &mut state.outgoing
        {
            state.is_write_blocked = true;
            let outcome = ready!(write(&state.unsent));
            (state.is_write_blocked, state.made_progress) = (false, true);
            match outcome {
                Ok(0) => self.on_write_error(state, &io::Error::other("the file has shrunk")),
                Ok(count) => {
                    let body = count - state.unsent.drain(..count.min(state.unsent.len())).len();
                    *left -= body as u64;
                    if body > 0 {
                        return Poll::Ready(body);
                    }
                }
                Err(error) => self.on_write_error(state, &error),
            }
        }
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(0) }
    }

    /// Ready when a client that has sent its whole request has left.
    fn poll_client_abort(&self, cx: &mut Context<'_>, state: &mut Http1State) -> Poll<CloseReason> {
        let is_waiting = state.is_complete()
            && state.input.is_empty()
            && state.unsent.is_empty()
            && !state.is_write_blocked;
        if !is_waiting || state.method == Method::CONNECT {
            return Poll::Pending;
        } else if let Err(close_reason) = ready!(self.poll_fill(cx, state)) {
            return Poll::Ready(close_reason);
        } else if !state.input.is_empty() {
            return Poll::Pending;
        }
        let mut silence = self.half_close_timer.lock();
        if std::mem::take(&mut state.made_progress) {
            *silence = None;
        }
        ready!(
            silence.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_TIMEOUT))).as_mut().poll(cx)
        );
        Poll::Ready(CloseReason::new(CloseCode::Reset, Party::Client).with_detail("it has hung up"))
    }

    /// Reads once.
    fn poll_fill(
        &self,
        cx: &mut Context<'_>,
        state: &mut Http1State,
    ) -> Poll<Result<(), CloseReason>> {
        let chunk =
            ready!(self.stream.poll_chunk_up_to(cx, send_buffer_limit(state.charge.budget())))
                .map_err(|error| close_reason_for(&error, self.side))?;
        // Any other end lends a buffer that it has charged for.
        if let End::Socket(_) = *self.stream {
            state.copied = state.input.len() + chunk.len();
        }
        state.must_close |= chunk.is_empty();
        match &mut state.incoming {
            _ if chunk.is_empty() && state.write_error.is_some() => {
                state.write_error.clone().map_or(Ok(()), Err)?
            }
            Some(body) if chunk.is_empty() => {
                state.is_close_delimited |= body.is_until_close();
                body.on_eof().map_err(|error| self.malformed(error))?
            }
            None if chunk.is_empty() => {
                Err(self.malformed(Malformed("it hung up without an answer")))?
            }
            _ if state.input.is_empty() => state.input = chunk,
            _ => state.input = [&state.input[..], &chunk].concat().into(),
        }
        Poll::Ready(Ok(()))
    }
}

impl Channel for Http1Stream {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let state = &mut *self.0.state.lock();
        let _ = self.0.poll_flush(cx, state);
        match &state.error {
            Some(fault) => Poll::Ready(fault.clone()),
            None if state.is_client() && state.is_complete() => Poll::Pending,
            None => match self.0.stream.poll_reset(cx) {
                Poll::Pending if matches!(state.role, Role::Server { .. }) => {
                    self.0.poll_client_abort(cx, state)
                }
                reset => reset,
            },
        }
    }

    fn close(&self, close_reason: &CloseReason) {
        let state = &mut *self.0.state.lock();
        let is_finished = close_reason.code == CloseCode::Finished;
        let is_reusable = state.is_reusable();
        match &mut state.role {
            Role::Server { is_whole, .. } if is_finished => *is_whole = true,
            _ if is_finished && is_reusable => {}
            _ => {
                state.must_close = true;
                self.0.stream.close(close_reason);
            }
        }
    }

    /// An origin that has answered in full may close as it likes.
    fn socket(&self) -> Option<&Socket> {
        self.0.stream.socket().filter(|_| !self.0.state.lock().is_client())
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        Some(self)
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.0.stream.as_transit()
    }
}

impl StreamRead for Http1Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        while state.decoded.is_empty() {
            state.error = match &mut state.incoming {
                // Whoever waits for the head polls this again.
                None => return Poll::Pending,
                _ if state.error.is_some() => return Poll::Pending,
                Some(body) if body.is_complete() => return Poll::Ready(()),
                Some(_) if state.input.is_empty() => ready!(self.0.poll_fill(cx, state)).err(),
                Some(body) => body
                    .next(&mut state.input)
                    .map(|piece| state.decoded = piece)
                    .err()
                    .map(|error| self.0.malformed(error)),
            };
        }
        out.push(state.decoded.clone());
        Poll::Ready(())
    }

    fn consume(&self, count: usize) {
        let decoded = &mut self.0.state.lock().decoded;
        *decoded = decoded.slice(count..);
    }
}

impl StreamWrite for Http1Stream {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.0.state.lock();
        if state.unsent.len() > MAX_BUFFERED_WRITE || state.error.is_some() {
            ready!(self.0.poll_flush(cx, state));
        }
        Poll::Ready(send_buffer_limit(state.charge.budget()))
    }

    fn send(&self, data: Vec<u8>) {
        self.send_copy(&[IoSlice::new(&data)], data.len());
    }

    fn send_copy(&self, pieces: &[IoSlice<'_>], mut count: usize) {
        let mut state = self.0.state.lock();
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            let length = piece.len().min(count);
            (length > 0).then(|| state.encode(&piece[..length]));
            count -= length;
        }
    }

    fn poll_write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<usize> {
        let mut state = self.0.state.lock();
        let length = pieces.iter().map(|piece| piece.len()).sum();
        if length > MAX_BUFFERED_WRITE
            && matches!(state.outgoing, Some(BodyFraming::Length(left)) if left >= length as u64)
            && !(state.is_client() && state.is_complete())
        {
            return self.0.poll_write_through(&mut state, |unsent| {
                self.0.stream.poll_write(cx, &[&[IoSlice::new(unsent)], pieces].concat())
            });
        }
        drop(state);
        let count = ready!(self.poll_capacity(cx)).min(length);
        self.send_copy(pieces, count);
        Poll::Ready(count)
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        if !std::mem::replace(&mut state.is_finished, true) {
            state.encode(&[]);
        }
        if state.is_client() && state.is_complete() {
            return Poll::Ready(());
        }
        ready!(self.0.poll_flush(cx, state));
        if state.role == Role::Tunnel
            && let Err(error) = ready!(self.0.stream.poll_finish(cx))
        {
            state.error.get_or_insert(close_reason_for(&error, self.0.side));
        }
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl StreamChannel for Http1Stream {
    fn as_sendfile(&self) -> Option<&dyn Sendfile> {
        let can_sendfile = matches!(*self.0.stream, End::Socket(_))
            && matches!(self.0.state.lock().outgoing, Some(BodyFraming::Length(1..)));
        can_sendfile.then_some(self)
    }

    fn as_trailers(&self) -> Option<&dyn Trailers> {
        Some(self)
    }

    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        Some(self)
    }
}

impl EarlyData for Http1Stream {
    fn was_refused(&self) -> bool {
        self.0.state.lock().incoming.is_none()
    }
}

impl Sendfile for Http1Stream {
    fn poll_sendfile(
        &self,
        cx: &mut Context<'_>,
        FileRange { file, offset, length }: FileRange<'_>,
    ) -> Poll<usize> {
        let (state, End::Socket(socket)) = (&mut *self.0.state.lock(), &*self.0.stream) else {
            return Poll::Pending;
        };
        let Some(BodyFraming::Length(left)) = state.outgoing else { return Poll::Pending };
        if left > LARGE_FILE && !std::mem::replace(&mut state.has_large_sndbuf, true) {
            tcp::set_large_lowat(socket.raw(), true);
        }
        self.0.poll_write_through(state, |unsent| {
            socket.poll_write(cx, |raw| {
                if unsent.is_empty() {
                    file::sendfile(raw, file, offset, left.min(length as u64) as usize)
                } else {
                    tcp::write_more(raw, unsent)
                }
            })
        })
    }
}

impl Trailers for Http1Stream {
    /// Those of a request are dropped, since an origin might take them for its head.
    fn take_trailers(&self) -> Option<HeaderMap> {
        let state = self.0.state.lock();
        let mut trailers = state.incoming.as_ref().filter(|_| state.is_client())?.trailers()?;
        h1::strip_hop_by_hop(&mut trailers);
        Some(trailers)
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.0.state.lock().trailers = Some(trailers.into());
    }
}

impl CloseNotify for Http1Stream {
    /// RFC 9112 §9.8.
    fn is_incomplete_close(&self) -> bool {
        self.0.state.lock().is_close_delimited && self.0.stream.is_incomplete_close()
    }

    fn omit_close_notify(&self) {
        if self.0.state.lock().outgoing == Some(BodyFraming::UntilClose) {
            self.0.stream.omit_close_notify();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        self.stream
            .socket()
            .filter(|_| state.has_large_sndbuf)
            .inspect(|socket| tcp::set_large_lowat(socket.raw(), false));
        match (state.role, self.release_tx.take()) {
            (Role::Server { is_whole: true, .. }, Some(back)) => {
                _ = back.send((
                    self.stream.clone(),
                    (!state.must_close).then(|| std::mem::take(&mut state.input)),
                ))
            }
            (Role::Server { .. }, _) => self.forbid_clean_close(),
            _ => {}
        }
    }
}
