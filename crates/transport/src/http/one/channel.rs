//! One request and its response on a connection, as a stream end that has their bodies unframed.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Charge, FarEnd, Socket, Stream, StreamChannel, ending_for};
use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_wire::http1::{self, Body, Framing, has_token};
use farspan_wire::{Malformed, Parsed};
use http::header::{CONNECTION, CONTENT_LENGTH, HeaderName, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::http::{Responder, send_room};

/// Interim responses pass on without waiting for the client, so their number bounds what they hold.
const MAX_INTERIM: u8 = 16;

/// Marks a response after which nothing more is to be read as a request.
#[derive(Clone)]
pub struct Last;

pub struct Channel {
    stream: Arc<Stream>,
    side: Party,
    state: Arc<Mutex<State>>,
}

/// A server's connection, and the start of its next request if it may have one.
type Returned = (Arc<Stream>, Option<Bytes>);

struct State {
    method: Method,
    role: Role,
    /// Read, and not yet decoded.
    input: Bytes,
    /// Absent until the head of the response has come.
    incoming: Option<Body>,
    decoded: Bytes,
    /// Absent when nothing is to be sent, or nothing more.
    outgoing: Option<Framing>,
    unsent: Vec<u8>,
    charge: Charge,
    is_finished: bool,
    /// It has used up the socket's error, so a read now ends as if cleanly.
    write_error: Option<Ending>,
    interim: u8,
    fault: Option<Ending>,
}

enum Role {
    Server {
        version: Version,
        is_last: bool,
        is_whole: bool,
        back: Option<oneshot::Sender<Returned>>,
    },
    Client(Responder),
    Unframed,
}

impl Channel {
    /// The future yields the connection once a whole response has been sent.
    pub fn server(
        stream: Stream,
        input: Option<Bytes>,
        head: &Request<()>,
        framing: Framing,
        budget: &Budget,
    ) -> (Box<Self>, impl Future<Output = Option<(Stream, Option<Bytes>)>> + use<>) {
        let ((back, returned), version) = (oneshot::channel::<Returned>(), head.version());
        let is_closing = [CONNECTION, HeaderName::from_static("proxy-connection")]
            .into_iter()
            .any(|name| has_token(head.headers(), name, "close"));
        let role = Role::Server {
            version,
            is_last: is_closing || version == Version::HTTP_10,
            is_whole: false,
            back: Some(back),
        };
        let state = State {
            input: input.unwrap_or_default(),
            incoming: Some(Body::new(framing)),
            ..State::new(head.method(), role, budget)
        };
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
        (Self::new(stream, Party::Client, state), returned)
    }

    pub fn client(
        stream: Stream,
        head: &Request<()>,
        framing: Framing,
        respond: Responder,
        budget: &Budget,
    ) -> Box<Self> {
        let mut state = State {
            outgoing: Some(framing),
            ..State::new(head.method(), Role::Client(respond), budget)
        };
        http1::encode_request(head, &mut state.unsent);
        Self::new(stream, Party::Target, state)
    }

    /// A tunnel of which `input` has been read already.
    pub fn unframed(stream: Stream, input: Bytes, budget: &Budget) -> Box<Self> {
        let (incoming, outgoing) =
            (Some(Body::new(Framing::UntilClose)), Some(Framing::UntilClose));
        Self::new(
            stream,
            Party::Target,
            State {
                input,
                incoming,
                outgoing,
                ..State::new(&Method::CONNECT, Role::Unframed, budget)
            },
        )
    }

    pub fn has_body(&self) -> bool {
        !self.state.lock().is_complete()
    }

    pub fn responder(&self) -> Responder {
        let state = self.state.clone();
        Box::new(move |response| state.lock().respond(response))
    }

    /// Sends `response`, and yields the connection with what has been read past the request.
    pub async fn into_tunnel(
        self,
        response: &Response<()>,
    ) -> Result<(Stream, Option<Bytes>), Ending> {
        let (early, stream, mut head) =
            (std::mem::take(&mut self.state.lock().input), self.stream.clone(), Vec::new());
        drop(self);
        http1::encode_response(response, &mut head);
        stream.write_all(Party::Client, &head).await?;
        let stream = Arc::into_inner(stream).ok_or(Ending::new(Reason::IoError, Party::Node))?;
        Ok((stream, Some(early).filter(|early| !early.is_empty())))
    }

    fn new(stream: Stream, side: Party, state: State) -> Box<Self> {
        Box::new(Self { stream: stream.into(), side, state: Arc::new(state.into()) })
    }

    fn poll_flush(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        while !state.unsent.is_empty() {
            state.charge.set(state.unsent.capacity());
            match ready!(self.stream.poll_write(cx, &[IoSlice::new(&state.unsent)])) {
                Ok(count) => _ = state.unsent.drain(..count),
                Err(error) => {
                    state.unsent.clear();
                    match state.role {
                        // An origin may have answered before it stopped reading.
                        Role::Client(_) => {
                            (state.outgoing, state.write_error) =
                                (None, Some(ending_for(&error, self.side)))
                        }
                        _ => _ = state.fault.get_or_insert(ending_for(&error, self.side)),
                    }
                }
            }
        }
        state.unsent = Vec::new();
        state.charge.set(0);
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Reads once, and decodes what it can.
    fn poll_decode(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<Result<(), Ending>> {
        let reason =
            if self.side == Party::Client { Reason::BadRequest } else { Reason::BadResponse };
        let bad = |Malformed(why)| Ending::new(reason, self.side).because(why);
        let has_new_head = state.incoming.is_none() && state.take_head().map_err(bad)?;
        match &mut state.incoming {
            _ if has_new_head => {}
            Some(body) if !state.input.is_empty() => {
                state.decoded = body.next(&mut state.input).map_err(bad)?
            }

            _ => {
                let chunk = ready!(self.stream.poll_chunk(cx))
                    .map_err(|error| ending_for(&error, self.side))?;
                match &mut state.incoming {
                    _ if chunk.is_empty() && state.write_error.is_some() => {
                        state.write_error.clone().map_or(Ok(()), Err)?
                    }
                    Some(body) if chunk.is_empty() => body.end().map_err(bad)?,
                    None if chunk.is_empty() => {
                        Err(bad(Malformed("it hung up without an answer")))?
                    }
                    _ if state.input.is_empty() => state.input = chunk,
                    _ => state.input = [&state.input[..], &chunk].concat().into(),
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl State {
    fn new(method: &Method, role: Role, budget: &Budget) -> Self {
        let (input, incoming, decoded, outgoing, unsent, is_finished, write_error, interim, fault) =
            Default::default();
        Self {
            method: method.clone(),
            role,
            input,
            incoming,
            decoded,
            outgoing,
            unsent,
            charge: budget.charge(0),
            is_finished,
            write_error,
            interim,
            fault,
        }
    }

    fn is_complete(&self) -> bool {
        self.incoming.as_ref().is_some_and(Body::is_complete)
    }

    fn respond(&mut self, mut response: Response<()>) {
        let (is_complete, status) = (self.is_complete(), response.status());
        let Role::Server { version, is_last, .. } = &mut self.role else { return };
        if !status.is_informational() {
            *is_last |= !is_complete || response.extensions().get::<Last>().is_some();
            let headers = response.headers_mut();
            self.outgoing = match Framing::length(headers) {
                _ if Framing::is_bodiless(status, &self.method) => None,
                Ok(Some(length)) => {
                    headers.insert(CONTENT_LENGTH, length.into());
                    Some(Framing::Length(length))
                }
                _ if *version == Version::HTTP_10 => Some(Framing::UntilClose),
                _ => {
                    headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                    Some(Framing::Chunked)
                }
            };
            headers.extend(is_last.then_some((CONNECTION, HeaderValue::from_static("close"))));
        } else if *version == Version::HTTP_10 {
            return;
        }
        http1::encode_response(&response, &mut self.unsent);
    }

    /// Returns whether a head was there.
    fn take_head(&mut self) -> Result<bool, Malformed> {
        let Parsed::Complete((response, length)) = http1::parse_response(&self.input)? else {
            return Ok(false);
        };
        self.input.advance(length);
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(Malformed("it switched protocols, and was not asked to"));
            }
            status if status.is_informational() => {
                self.interim += 1;
                if self.interim > MAX_INTERIM {
                    return Err(Malformed("it sent over 16 interim responses"));
                }
            }
            _ => self.incoming = Some(Body::new(Framing::of_response(&response, &self.method)?)),
        }
        if let Role::Client(respond) = &self.role {
            respond(response);
        }
        Ok(true)
    }

    /// Empty `data` ends the body.
    fn encode(&mut self, data: &[u8]) {
        let is_unheard = matches!(self.role, Role::Client(_)) && self.is_complete();
        if let Some(framing) = self.outgoing.as_mut().filter(|_| !is_unheard)
            && let Err(Malformed(why)) = framing.encode(data, &mut self.unsent)
        {
            self.fault.get_or_insert(Ending::new(Reason::BadRequest, Party::Client).because(why));
        }
    }
}

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        let state = &mut *self.state.lock();
        let _ = self.poll_flush(cx, state);
        state.fault.clone().map_or_else(|| self.stream.poll_reset(cx), Poll::Ready)
    }

    fn close(&self, ending: &Ending) {
        match &mut self.state.lock().role {
            Role::Server { is_whole, .. } if ending.reason == Reason::Finished => *is_whole = true,
            _ => self.stream.close(ending),
        }
    }

    fn was_refused(&self) -> bool {
        self.state.lock().incoming.is_none()
    }

    fn via(&self) -> Option<Arc<[NodeName]>> {
        self.stream.via()
    }

    /// An origin that has answered in full may close as it likes.
    fn carrier(&self) -> Option<&Socket> {
        self.stream.carrier().filter(|_| !matches!(self.state.lock().role, Role::Client(_)))
    }
}

impl StreamChannel for Channel {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.state.lock();
        self.poll_flush(cx, state).map(|()| send_room(state.charge.budget()))
    }

    fn send(&self, data: Vec<u8>) {
        if !data.is_empty() {
            self.state.lock().encode(&data);
        }
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.state.lock();
        if !std::mem::replace(&mut state.is_finished, true) {
            state.encode(&[]);
        }
        match state.role {
            Role::Client(_) if state.is_complete() => return Poll::Ready(()),
            _ => ready!(self.poll_flush(cx, state)),
        }
        match state.role {
            // The rest of the request is of no use now, which `poll_peek` is to say.
            Role::Server { .. } if !state.is_complete() => cx.waker().wake_by_ref(),
            Role::Unframed => {
                if let Err(error) = ready!(self.stream.poll_finish(cx)) {
                    state.fault.get_or_insert(ending_for(&error, self.side));
                }
            }
            _ => {}
        }
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.state.lock();
        while state.decoded.is_empty() {
            if state.fault.is_some() {
                return Poll::Pending;
            } else if state.is_complete()
                || state.is_finished && matches!(state.role, Role::Server { .. })
            {
                return Poll::Ready(());
            }
            state.fault = ready!(self.poll_decode(cx, state)).err();
        }
        out.push(state.decoded.clone());
        Poll::Ready(())
    }

    fn consume(&self, count: usize) {
        let decoded = &mut self.state.lock().decoded;
        *decoded = decoded.slice(count..);
    }

    fn consume_end(&self) {}
}

impl Drop for Channel {
    fn drop(&mut self) {
        let State { role, input, .. } = &mut *self.state.lock();
        if let Role::Server { is_whole, is_last, back, .. } = role
            && let Some(back) = back.take().filter(|_| *is_whole)
        {
            let _ = back.send((self.stream.clone(), (!*is_last).then(|| std::mem::take(input))));
        }
    }
}
