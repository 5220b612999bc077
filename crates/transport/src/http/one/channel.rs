//! One request and its response on a connection, as a stream end that has their bodies unframed.
//! Small writes gather, so that a head and its body leave together. Large ones pass straight through.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{Budget, End, Extent, FarEnd, Socket, Stream, StreamChannel, ending_for};
use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_sys::{file, tcp};
use farspan_wire::Malformed;
use farspan_wire::http1::{self, Body, Framing, has_token};
use http::header::{CONNECTION, HeaderName, UPGRADE};
use http::{HeaderMap, Method, Request, Response, Version};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep};

use super::message::{Messages, Role};
use crate::http::send_room;

/// Up to here, a copy costs less than a write of its own.
const SMALL: usize = 8 << 10;
const LARGE_FILE: u64 = 128 << 10;
/// A client that has closed its side may still be reading. With nothing to send it for this long,
/// which would tell, it is taken to have left.
const HALF_CLOSED: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Channel(Arc<Shared>);

struct Shared {
    stream: Arc<Stream>,
    side: Party,
    state: Mutex<Messages>,
    back: Option<oneshot::Sender<Returned>>,
    /// Runs once a client has closed its side.
    silence: Mutex<Option<Pin<Box<Sleep>>>>,
}

/// A server's connection, and the start of its next request if it may have one.
type Returned = (Arc<Stream>, Option<Bytes>);

impl Channel {
    /// The future yields the connection once a whole response has been sent.
    pub fn server(
        (stream, input): (Stream, Option<Bytes>),
        head: &Request<()>,
        framing: Framing,
        is_last: bool,
        budget: &Budget,
    ) -> (Self, impl Future<Output = Option<(Stream, Option<Bytes>)>> + use<>) {
        const OF_A_PROXY: HeaderName = HeaderName::from_static("proxy-connection");
        let ((back, returned), version) = (oneshot::channel::<Returned>(), head.version());
        let mut state =
            Messages::new(head.method(), Role::Server { version, is_whole: false }, budget);
        (state.input, state.incoming) = (input.unwrap_or_default(), Some(Body::new(framing)));
        state.is_last = is_last
            || version == Version::HTTP_10
            || [CONNECTION, OF_A_PROXY]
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

    pub fn client(stream: Stream, head: &Request<()>, framing: Framing, budget: &Budget) -> Self {
        let mut state = Messages::new(
            head.method(),
            Role::Client { may_switch: head.headers().contains_key(UPGRADE), heads: 0 },
            budget,
        );
        (state.outgoing, state.is_last) =
            (Some(framing), has_token(head.headers(), CONNECTION, "close"));
        http1::encode_request(head, &mut state.unsent);
        Self::new(stream, Party::Target, state, None)
    }

    /// A tunnel of which `input` has been read already.
    pub fn unframed(stream: Stream, input: Bytes, budget: &Budget) -> Self {
        let mut state = Messages::new(&Method::CONNECT, Role::Unframed, budget);
        state.input = input;
        state.unframe();
        Self::new(stream, Party::Target, state, None)
    }

    pub fn has_body(&self) -> bool {
        !self.0.state.lock().is_complete()
    }

    pub fn respond(&self, response: Response<()>) {
        let mut state = self.0.state.lock();
        state.respond(response);
        if state.outgoing == Some(Framing::UntilClose) {
            self.0.forbid_clean_close();
        }
    }

    /// The next head of the response. A failure shows as a reset.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        let state = &mut *self.0.state.lock();
        while state.fault.is_none() && state.incoming.is_none() {
            state.fault = match state.take_head() {
                Ok(Some(head)) => return Poll::Ready(head),
                Ok(None) => ready!(self.0.poll_fill(cx, state)).err(),
                Err(error) => Some(self.0.malformed(error)),
            };
        }
        Poll::Pending
    }

    pub fn is_unheard(&self) -> bool {
        let state = self.0.state.lock();
        matches!(state.role, Role::Client { heads: 0, .. }) && state.input.is_empty()
    }

    /// `why` is told whether more of the request's body is wanted.
    pub fn abort(&self, why: impl FnOnce(bool) -> Ending) {
        let state = &mut *self.0.state.lock();
        state
            .fault
            .get_or_insert(why(!state.is_finished && state.unsent.is_empty() && !state.is_held_up));
    }

    /// A client's connection, if it can take another request or has switched protocols.
    pub fn into_connection(self) -> Option<Stream> {
        let state = self.0.state.lock();
        let (is_tunnel, is_bare, is_reusable) =
            (state.role == Role::Unframed, state.input.is_empty(), state.is_reusable());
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
    ) -> Result<(Stream, Option<Bytes>), Ending> {
        let (early, mut head) = (std::mem::take(&mut self.0.state.lock().input), Vec::new());
        let stream = self.into_stream().ok_or(Ending::new(Reason::IoError, Party::Node))?;
        http1::encode_response(response, &mut head);
        stream.write_all(Party::Client, &head).await?;
        Ok((stream, Some(early).filter(|early| !early.is_empty())))
    }

    fn new(
        stream: Stream,
        side: Party,
        state: Messages,
        back: Option<oneshot::Sender<Returned>>,
    ) -> Self {
        Self(Arc::new(Shared {
            stream: stream.into(),
            side,
            state: state.into(),
            back,
            silence: None.into(),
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
        self.stream.carrier().inspect(|socket| _ = tcp::forbid_clean_close(socket.raw()));
    }

    fn malformed(&self, Malformed(why): Malformed) -> Ending {
        Ending::new(
            if self.side == Party::Client { Reason::BadRequest } else { Reason::BadResponse },
            self.side,
        )
        .because(why)
    }

    fn on_write_error(&self, state: &mut Messages, error: &io::Error) {
        state.unsent.clear();
        match state.is_client() {
            // An origin may have answered before it stopped reading.
            true => {
                (state.outgoing, state.write_error) = (None, Some(ending_for(error, self.side)))
            }
            false => _ = state.fault.get_or_insert(ending_for(error, self.side)),
        }
    }

    fn poll_flush(&self, cx: &mut Context<'_>, state: &mut Messages) -> Poll<()> {
        while !state.unsent.is_empty() {
            match self.stream.poll_write(cx, &[IoSlice::new(&state.unsent)]) {
                Poll::Ready(Ok(count)) => {
                    state.unsent.drain(..count);
                    state.has_moved = true;
                }
                Poll::Ready(Err(error)) => self.on_write_error(state, &error),
                Poll::Pending => {
                    state.charge_backlog();
                    return Poll::Pending;
                }
            }
        }
        state.unsent = Vec::new();
        state.charge_backlog();
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Has `write` send what is unsent and then some of a body whose length is known. It returns how much in all.
    fn poll_through(
        &self,
        state: &mut Messages,
        mut write: impl FnMut(&[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<usize> {
        while state.fault.is_none()
            && let Some(Framing::Length(left)) = &mut state.outgoing
        {
            state.is_held_up = true;
            let outcome = ready!(write(&state.unsent));
            (state.is_held_up, state.has_moved) = (false, true);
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
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(0) }
    }

    /// Ready when a client that has sent its whole request has left.
    fn poll_departure(&self, cx: &mut Context<'_>, state: &mut Messages) -> Poll<Ending> {
        let is_waiting = state.is_complete()
            && state.input.is_empty()
            && state.unsent.is_empty()
            && !state.is_held_up;
        if !is_waiting || state.method == Method::CONNECT {
            return Poll::Pending;
        } else if let Err(ending) = ready!(self.poll_fill(cx, state)) {
            return Poll::Ready(ending);
        } else if !state.input.is_empty() {
            return Poll::Pending;
        }
        let mut silence = self.silence.lock();
        if std::mem::take(&mut state.has_moved) {
            *silence = None;
        }
        ready!(silence.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED))).as_mut().poll(cx));
        Poll::Ready(Ending::new(Reason::Reset, Party::Client).because("it has hung up"))
    }

    /// Reads once.
    fn poll_fill(&self, cx: &mut Context<'_>, state: &mut Messages) -> Poll<Result<(), Ending>> {
        let chunk = ready!(self.stream.poll_chunk_up_to(cx, send_room(state.charge.budget())))
            .map_err(|error| ending_for(&error, self.side))?;
        // Any other end lends a buffer that it has charged for.
        if let End::Socket(_) = *self.stream {
            state.copied = state.input.len() + chunk.len();
        }
        state.is_last |= chunk.is_empty();
        match &mut state.incoming {
            _ if chunk.is_empty() && state.write_error.is_some() => {
                state.write_error.clone().map_or(Ok(()), Err)?
            }
            Some(body) if chunk.is_empty() => {
                state.was_ended_by_close |= body.is_until_close();
                body.end().map_err(|error| self.malformed(error))?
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

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        let state = &mut *self.0.state.lock();
        let _ = self.0.poll_flush(cx, state);
        match &state.fault {
            Some(fault) => Poll::Ready(fault.clone()),
            None if state.is_client() && state.is_complete() => Poll::Pending,
            None => match self.0.stream.poll_reset(cx) {
                Poll::Pending if matches!(state.role, Role::Server { .. }) => {
                    self.0.poll_departure(cx, state)
                }
                reset => reset,
            },
        }
    }

    fn close(&self, ending: &Ending) {
        let (state, is_finished) = (&mut *self.0.state.lock(), ending.reason == Reason::Finished);
        let is_reusable = state.is_reusable();
        match &mut state.role {
            Role::Server { is_whole, .. } if is_finished => *is_whole = true,
            _ if is_finished && is_reusable => {}
            _ => {
                state.is_last = true;
                self.0.stream.close(ending);
            }
        }
    }

    fn was_refused(&self) -> bool {
        self.0.state.lock().incoming.is_none()
    }

    fn via(&self) -> Option<Arc<[NodeName]>> {
        self.0.stream.via()
    }

    /// An origin that has answered in full may close as it likes.
    fn carrier(&self) -> Option<&Socket> {
        self.0.stream.carrier().filter(|_| !self.0.state.lock().is_client())
    }
}

impl StreamChannel for Channel {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.0.state.lock();
        if state.unsent.len() > SMALL || state.fault.is_some() {
            ready!(self.0.poll_flush(cx, state));
        }
        Poll::Ready(send_room(state.charge.budget()))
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
        let (mut state, length) =
            (self.0.state.lock(), pieces.iter().map(|piece| piece.len()).sum());
        if length > SMALL
            && matches!(state.outgoing, Some(Framing::Length(left)) if left >= length as u64)
            && !(state.is_client() && state.is_complete())
        {
            return self.0.poll_through(&mut state, |unsent| {
                self.0.stream.poll_write(cx, &[&[IoSlice::new(unsent)], pieces].concat())
            });
        }
        drop(state);
        let count = ready!(self.poll_room(cx)).min(length);
        self.send_copy(pieces, count);
        Poll::Ready(count)
    }

    fn takes_extents(&self) -> bool {
        matches!(*self.0.stream, End::Socket(_))
            && matches!(self.0.state.lock().outgoing, Some(Framing::Length(1..)))
    }

    fn poll_send_extent(
        &self,
        cx: &mut Context<'_>,
        Extent { file, offset, length }: Extent<'_>,
    ) -> Poll<usize> {
        let (state, End::Socket(socket)) = (&mut *self.0.state.lock(), &*self.0.stream) else {
            return Poll::Pending;
        };
        let Some(Framing::Length(left)) = state.outgoing else { return Poll::Pending };
        if left > LARGE_FILE && !std::mem::replace(&mut state.is_widened, true) {
            tcp::widen(socket.raw(), true);
        }
        self.0.poll_through(state, |unsent| {
            socket.poll_write(cx, |raw| {
                if unsent.is_empty() {
                    file::send(raw, file, offset, left.min(length as u64) as usize)
                } else {
                    tcp::write_more(raw, unsent)
                }
            })
        })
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
        if state.role == Role::Unframed
            && let Err(error) = ready!(self.0.stream.poll_finish(cx))
        {
            state.fault.get_or_insert(ending_for(&error, self.0.side));
        }
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        while state.decoded.is_empty() {
            state.fault = match &mut state.incoming {
                // Whoever waits for the head polls this again.
                None => return Poll::Pending,
                _ if state.fault.is_some() => return Poll::Pending,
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

    fn consume_end(&self) {}

    /// RFC 9112 §9.8.
    fn lacks_farewell(&self) -> bool {
        self.0.state.lock().was_ended_by_close
            && self.0.stream.channel().is_some_and(StreamChannel::lacks_farewell)
    }

    fn omit_farewell(&self) {
        if self.0.state.lock().outgoing == Some(Framing::UntilClose) {
            self.0.stream.channel().inspect(|stream| stream.omit_farewell());
        }
    }

    /// Those of a request are dropped, since an origin might take them for its head.
    fn take_trailers(&self) -> Option<HeaderMap> {
        let state = self.0.state.lock();
        let mut trailers = state.incoming.as_ref().filter(|_| state.is_client())?.trailers()?;
        http1::strip_hop_by_hop(&mut trailers);
        Some(trailers)
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.0.state.lock().trailers = Some(trailers.into());
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        self.stream
            .carrier()
            .filter(|_| state.is_widened)
            .inspect(|socket| tcp::widen(socket.raw(), false));
        match (state.role, self.back.take()) {
            (Role::Server { is_whole: true, .. }, Some(back)) => {
                _ = back.send((
                    self.stream.clone(),
                    (!state.is_last).then(|| std::mem::take(&mut state.input)),
                ))
            }
            (Role::Server { .. }, _) => self.forbid_clean_close(),
            _ => {}
        }
    }
}
