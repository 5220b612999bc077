//! One request and its response on an HTTP/1.1 connection, as a byte stream of their unframed
//! bodies. The server and the client use the same type, in different roles.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    Budget, Channel, CloseNotify, End, FileRange, Sendfile, Socket, Stream, StreamChannel,
    StreamRead, StreamWrite, Trailers, Transit, close_reason_for,
};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::{file, tcp};
use http::header::{CONNECTION, HeaderName, UPGRADE};
use http::{HeaderMap, Method, Request, Response, Version};
use tokio::sync::oneshot;

use super::io::{Http1Io, Released};
use super::state::{Http1State, Role};
use crate::proto::h1::{self, BodyDecoder, BodyFraming, has_token};
use crate::send_buffer_limit;

/// Up to this size, a copy costs less than a write of its own.
const MAX_BUFFERED_WRITE: usize = 8 << 10;
/// A larger file is sent with a higher `TCP_NOTSENT_LOWAT`, which takes fewer calls.
const LARGE_FILE: u64 = 128 << 10;
const PROXY_CONNECTION: HeaderName = HeaderName::from_static("proxy-connection");

#[derive(Clone)]
pub struct Http1Stream(Arc<Http1Io>);

impl Http1Stream {
    /// `input` is what has been read past `head`. The future yields the connection once the whole
    /// response has been sent and every clone of the stream has been dropped.
    pub(super) fn server(
        stream: Stream,
        input: Bytes,
        head: &Request<()>,
        framing: BodyFraming,
        budget: &Budget,
    ) -> (Self, impl Future<Output = Option<Released<Stream>>> + use<>) {
        let version = head.version();
        let role = Role::Server { version, is_response_complete: false };
        let mut state = Http1State::new(head.method(), role, budget);
        state.input = input;
        state.incoming = Some(BodyDecoder::new(framing));
        state.must_close = version == Version::HTTP_10
            || has_token(head.headers(), CONNECTION, "close")
            || has_token(head.headers(), PROXY_CONNECTION, "close");
        let (release, released) = oneshot::channel();
        let released = async {
            let Released { mut stream, next_input } = released.await.ok()?;
            // A sender on another thread drops its own reference just after it has sent this one.
            loop {
                match Arc::try_unwrap(stream) {
                    Ok(stream) => return Some(Released { stream, next_input }),
                    Err(shared) => stream = shared,
                }
                tokio::task::yield_now().await;
            }
        };
        (Self::new(stream, Party::Client, state, Some(release)), released)
    }

    /// Buffers the head of `request`.
    pub fn client<B>(
        stream: Stream,
        request: &Request<B>,
        framing: BodyFraming,
        budget: &Budget,
    ) -> Self {
        let role = Role::Client { may_switch: request.headers().contains_key(UPGRADE), heads: 0 };
        let mut state = Http1State::new(request.method(), role, budget);
        state.outgoing = Some(framing);
        state.must_close = has_token(request.headers(), CONNECTION, "close");
        h1::encode_request(request, &mut state.unsent);
        Self::new(stream, Party::Target, state, None)
    }

    /// Returns a tunnel from which `input` has already been read.
    pub fn tunnel(stream: Stream, input: Bytes, budget: &Budget) -> Self {
        let mut state = Http1State::new(&Method::CONNECT, Role::Tunnel, budget);
        state.input = input;
        state.switch_to_tunnel();
        Self::new(stream, Party::Target, state, None)
    }

    /// Whether any of the incoming body has yet to be read.
    pub fn has_body(&self) -> bool {
        !self.0.state.lock().is_complete()
    }

    pub fn disable_keep_alive(&self) {
        self.0.state.lock().must_close = true;
    }

    /// Buffers a head of the response. If `is_last`, no body follows it.
    pub fn send_head(&self, head: Response<()>, is_last: bool) {
        let mut state = self.0.state.lock();
        state.encode_head(head, is_last);
        if state.outgoing == Some(BodyFraming::UntilClose) {
            self.0.forbid_clean_close();
        }
    }

    /// Takes what a client has sent behind its request.
    pub fn take_input(&self) -> Option<Bytes> {
        Some(std::mem::take(&mut self.0.state.lock().input)).filter(|input| !input.is_empty())
    }

    /// Sends `head`, and returns the bare connection. No other clone of the stream may exist.
    pub async fn switch_protocols(self, head: &Response<()>) -> Result<Stream, CloseReason> {
        let stream = self.into_stream().ok_or(CloseCode::IoError.by(Party::Node))?;
        let mut encoded = Vec::new();
        h1::encode_response(head, &mut encoded);
        stream.write_all(Party::Client, &encoded).await?;
        Ok(stream)
    }

    /// Returns the next head of the response. A failure is reported as a reset.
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

    pub fn has_received_nothing(&self) -> bool {
        let state = self.0.state.lock();
        matches!(state.role, Role::Client { heads: 0, .. }) && state.input.is_empty()
    }

    /// Whether the outgoing body is unfinished although the connection has room for it.
    pub fn awaits_body(&self) -> bool {
        let state = self.0.state.lock();
        !state.is_finished && state.unsent.is_empty() && !state.is_write_blocked
    }

    /// Returns a client's connection, if it can take another request.
    pub fn into_reusable(self) -> Option<Stream> {
        let is_reusable = self.0.state.lock().is_reusable();
        self.into_stream().filter(|_| is_reusable)
    }

    /// Returns a client's connection after a 101. It is the bare one, which can be spliced, unless
    /// something has been read past the head.
    pub fn into_upgraded(self) -> Option<Stream> {
        let has_input = !self.0.state.lock().input.is_empty();
        if has_input { Some(End::Boxed(Box::new(self))) } else { self.into_stream() }
    }

    fn new(
        stream: Stream,
        peer: Party,
        state: Http1State,
        release: Option<oneshot::Sender<Released<Arc<Stream>>>>,
    ) -> Self {
        let stream = Arc::new(stream);
        let half_close_timer = None.into();
        Self(Arc::new(Http1Io { stream, peer, state: state.into(), release, half_close_timer }))
    }

    fn into_stream(self) -> Option<Stream> {
        let stream = self.0.stream.clone();
        drop(self);
        Arc::into_inner(stream)
    }
}

impl Channel for Http1Stream {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let state = &mut *self.0.state.lock();
        let _ = self.0.poll_flush(cx, state);
        match &state.error {
            Some(error) => Poll::Ready(error.clone()),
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
            Role::Server { is_response_complete, .. } if is_finished => {
                *is_response_complete = true
            }
            _ if is_finished && is_reusable => {}
            _ => {
                state.must_close = true;
                self.0.stream.close(close_reason);
            }
        }
    }

    /// An origin that has answered in full may reset its connection, so its socket is not watched.
    fn socket(&self) -> Option<&Socket> {
        self.0.stream.socket().filter(|_| !self.0.state.lock().is_client())
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        self.0.stream.as_transit()
    }
}

impl StreamRead for Http1Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        while state.decoded.is_empty() {
            state.error = match &mut state.incoming {
                // The body cannot be read before the head.
                None => return Poll::Pending,
                _ if state.error.is_some() => return Poll::Pending,
                Some(body) if body.is_complete() => return Poll::Ready(()),
                Some(_) if state.input.is_empty() => ready!(self.0.poll_fill(cx, state)).err(),
                Some(body) => body
                    .next(&mut state.input)
                    .map(|data| state.decoded = data)
                    .err()
                    .map(|error| self.0.malformed(error)),
            };
        }
        chunks.push(state.decoded.clone());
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

    fn send_copy(&self, slices: &[IoSlice<'_>], mut count: usize) {
        let mut state = self.0.state.lock();
        for slice in slices.iter().filter(|slice| !slice.is_empty()) {
            let length = slice.len().min(count);
            if length > 0 {
                state.encode_body(&slice[..length]);
            }
            count -= length;
        }
    }

    fn poll_write(&self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<usize> {
        let mut state = self.0.state.lock();
        let length = slices.iter().map(|slice| slice.len()).sum();
        if length > MAX_BUFFERED_WRITE
            && matches!(state.outgoing, Some(BodyFraming::Length(remaining)) if remaining >= length as u64)
            && !(state.is_client() && state.is_complete())
        {
            return self.0.poll_write_through(&mut state, |unsent| {
                self.0.stream.poll_write(cx, &[&[IoSlice::new(unsent)], slices].concat())
            });
        }
        drop(state);
        let count = ready!(self.poll_capacity(cx)).min(length);
        self.send_copy(slices, count);
        Poll::Ready(count)
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        if !std::mem::replace(&mut state.is_finished, true) {
            state.encode_body(&[]);
        }
        if state.is_client() && state.is_complete() {
            return Poll::Ready(());
        }
        ready!(self.0.poll_flush(cx, state));
        if state.role == Role::Tunnel
            && let Err(error) = ready!(self.0.stream.poll_finish(cx))
        {
            state.error.get_or_insert(close_reason_for(&error, self.0.peer));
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

impl Sendfile for Http1Stream {
    fn poll_sendfile(
        &self,
        cx: &mut Context<'_>,
        FileRange { file, offset, length }: FileRange<'_>,
    ) -> Poll<usize> {
        let End::Socket(socket) = &*self.0.stream else { return Poll::Pending };
        let state = &mut *self.0.state.lock();
        let Some(BodyFraming::Length(remaining)) = state.outgoing else { return Poll::Pending };
        if remaining > LARGE_FILE && !std::mem::replace(&mut state.has_large_lowat, true) {
            tcp::set_large_lowat(socket.raw(), true);
        }
        self.0.poll_write_through(state, |unsent| {
            socket.poll_write(cx, |raw| {
                if unsent.is_empty() {
                    file::sendfile(raw, file, offset, remaining.min(length as u64) as usize)
                } else {
                    tcp::write_more(raw, unsent)
                }
            })
        })
    }
}

impl Trailers for Http1Stream {
    /// Only a response's trailers are kept.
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
