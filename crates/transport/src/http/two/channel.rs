//! One HTTP/2 stream as a stream end. END_STREAM is FIN, and RST_STREAM a reset (RFC 9113 §8.5).

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use farspan_flow::{Budget, Charge, FarEnd, Owner, StreamChannel};
use farspan_model::{Ending, Party, Reason, printable};
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Response};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::http::fate::Fate;
use crate::http::{Bodiless, send_room};

/// Smaller frames are copied together, since each would keep the library's whole read buffer alive.
const SMALL_FRAME: usize = 4 << 10;
const PEEK: usize = 64;
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Channel(Arc<Mutex<State>>);

struct State {
    side: Party,
    /// What the stream is reset with when its flow fails.
    failure: h2::Reason,
    receiver: Receiver,
    sender: Sender,
    /// Frames are taken as they come, since unread ones count against the library's flood budget.
    received: VecDeque<Bytes>,
    small: BytesMut,
    held: usize,
    charge: Charge,
    /// Of what is queued to leave. On a server that is the connection, where it outlasts its flow.
    owner: Owner,
    has_ended: bool,
    is_finished: bool,
    fate: Fate,
    /// Those that have come on a client, and those to send on a server.
    trailers: Option<HeaderMap>,
    /// Among the open requests of its connection.
    _place: Arc<()>,
}

enum Receiver {
    Head(ResponseFuture),
    Body(RecvStream),
}

enum Sender {
    Head(SendResponse<Payload>),
    Body(SendStream<Payload>),
}

/// It lets go of its buffer once that has been sent. The library keeps a connection's last frame.
pub(super) struct Payload(Bytes);

impl Buf for Payload {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0
    }

    fn advance(&mut self, count: usize) {
        self.0 = self.0.slice(count..);
    }
}

impl Channel {
    pub(super) fn server(
        receiver: RecvStream,
        respond: SendResponse<Payload>,
        method: &http::Method,
        place: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let channel = Self::new(
            Party::Client,
            Receiver::Body(receiver),
            Sender::Head(respond),
            place,
            budget,
        );
        channel.0.lock().fate.is_plain_request = method != http::Method::CONNECT;
        // RFC 9113 §7.
        channel.0.lock().failure = if method == http::Method::CONNECT {
            h2::Reason::CONNECT_ERROR
        } else {
            h2::Reason::INTERNAL_ERROR
        };
        channel
    }

    pub(super) fn client(
        (response, sender): (ResponseFuture, SendStream<Payload>),
        has_body: bool,
        place: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let channel =
            Self::new(Party::Target, Receiver::Head(response), Sender::Body(sender), place, budget);
        channel.0.lock().is_finished = !has_body;
        channel
    }

    pub fn has_body(&self) -> bool {
        let state = self.0.lock();
        state.held > 0 || !matches!(&state.receiver, Receiver::Body(body) if body.is_end_stream())
    }

    /// A stream that takes no head has been reset, which shows when it is next polled.
    pub fn respond(&self, response: Response<()>) {
        let (state, is_all) =
            (&mut *self.0.lock(), response.extensions().get::<Bodiless>().is_some());
        match &mut state.sender {
            Sender::Head(respond) if response.status().is_informational() => {
                _ = respond.send_informational(response)
            }
            Sender::Head(respond) => {
                if let Ok(sender) = respond.send_response(response, is_all) {
                    (state.sender, state.is_finished) = (Sender::Body(sender), is_all);
                }
            }
            Sender::Body(_) => {}
        }
    }

    /// The next head of the response. A failure shows as a reset.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        let state = &mut *self.0.lock();
        let (Receiver::Head(response), None) = (&mut state.receiver, state.fate.ending()) else {
            return Poll::Pending;
        };
        if let Poll::Ready(Some(Ok(interim))) = response.poll_informational(cx) {
            return Poll::Ready(interim);
        }
        match ready!(Pin::new(response).poll(cx)).map(Response::into_parts) {
            Ok((mut head, body)) => {
                state.has_ended = body.is_end_stream();
                state.has_ended.then(|| head.extensions.insert(Bodiless));
                state.receiver = Receiver::Body(body);
                Poll::Ready(Response::from_parts(head, ()))
            }
            Err(error) => {
                state.fail(error, false);
                Poll::Pending
            }
        }
    }

    /// `why` is told whether more of the request's body is wanted.
    pub fn abort(&self, why: impl FnOnce(bool) -> Ending) {
        let state = &mut *self.0.lock();
        state.fate.seal(why(!state.is_finished), false);
    }

    fn new(
        side: Party,
        receiver: Receiver,
        sender: Sender,
        _place: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let (received, small, held, has_ended, is_finished, fate, trailers) = Default::default();
        let state = State {
            side,
            failure: h2::Reason::CANCEL,
            receiver,
            sender,
            received,
            small,
            held,
            charge: budget.charge(0),
            owner: Owner::current(),
            has_ended,
            is_finished,
            fate,
            trailers,
            _place,
        };
        Self(Arc::new(state.into()))
    }
}

impl State {
    /// Takes what has arrived, and notes a reset.
    fn watch(&mut self, cx: &mut Context<'_>) {
        while !self.has_ended
            && self.fate.ending().is_none()
            && let Receiver::Body(body) = &mut self.receiver
            && let Poll::Ready(frame) = body.poll_data(cx)
        {
            match frame {
                Some(Ok(data)) => self.keep(data),
                Some(Err(error)) => self.fail(error, false),
                None => {
                    self.has_ended = true;
                    if self.side == Party::Target
                        && let Poll::Ready(Ok(trailers)) = body.poll_trailers(cx)
                    {
                        self.trailers = trailers;
                    }
                }
            }
        }
        let reset = match &mut self.sender {
            Sender::Head(respond) => respond.poll_reset(cx),
            Sender::Body(sender) => sender.poll_reset(cx),
        };
        if let Poll::Ready(outcome) = reset {
            match outcome {
                Ok(reason) => self.fail(reason.into(), true),
                Err(error) => self.fail(error, false),
            }
        }
    }

    fn keep(&mut self, data: Bytes) {
        self.held += data.len();
        self.charge.set(self.held);
        if data.len() < SMALL_FRAME {
            return self.small.extend_from_slice(&data);
        }
        self.seal_small();
        self.received.push_back(data);
    }

    fn seal_small(&mut self) {
        if !self.small.is_empty() {
            self.received.push_back(std::mem::take(&mut self.small).freeze());
        }
    }

    /// The library also reports a GOAWAY as a reason, which `is_reset` cannot tell apart.
    fn fail(&mut self, error: h2::Error, is_reset: bool) {
        // A client's reset frees its place among the streams, so its flow must not outlive that.
        let is_orderly = error.reason().is_none_or(|reason| reason == h2::Reason::NO_ERROR)
            && matches!(self.sender, Sender::Body(_))
            && (self.side == Party::Target || !is_reset);
        let ending = match error.reason() {
            Some(h2::Reason::CONNECT_ERROR | h2::Reason::CANCEL) => {
                Ending::new(Reason::Reset, self.side)
            }
            _ => Ending::new(Reason::Reset, self.side).because(printable(&error.to_string())),
        };
        self.fate.seal(ending, is_orderly && self.has_ended);
    }

    fn reset(&mut self, reason: h2::Reason) {
        match &mut self.sender {
            Sender::Head(respond) => respond.send_reset(reason),
            Sender::Body(sender) => sender.send_reset(reason),
        }
    }
}

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        let mut state = self.0.lock();
        state.watch(cx);
        state.fate.poll_reset()
    }

    fn was_refused(&self) -> bool {
        matches!(self.0.lock().receiver, Receiver::Head(_))
    }

    /// The library resets an unfinished stream that is dropped.
    fn close(&self, ending: &Ending) {
        let mut state = self.0.lock();
        match (ending.reason, state.side) {
            // That would overtake our own END_STREAM, so the peer is given time to answer with its.
            (Reason::Finished, Party::Target) if !state.has_ended => {
                let state = self.0.clone();
                let answered = poll_fn(move |cx| {
                    let mut state = state.lock();
                    state.watch(cx);
                    if state.has_ended || state.fate.ending().is_some() {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                });
                let _ = tokio::runtime::Handle::try_current()
                    .map(|core| core.spawn(async { timeout(LINGER, answered).await }));
            }
            (Reason::Finished, _) => {}
            (Reason::BadRequest, Party::Client) => state.reset(h2::Reason::PROTOCOL_ERROR),
            _ => {
                let failure = state.failure;
                state.reset(failure)
            }
        }
    }
}

impl StreamChannel for Channel {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.0.lock();
        if let (None, Sender::Body(sender)) = (state.fate.ending(), &mut state.sender) {
            sender.reserve_capacity(send_room(state.charge.budget()));
            loop {
                if let room @ 1.. = sender.capacity() {
                    return Poll::Ready(room);
                } else if !matches!(ready!(sender.poll_capacity(cx)), Some(Ok(_))) {
                    break;
                }
            }
            state.watch(cx);
        }
        state.fate.room().unwrap_or(Poll::Pending)
    }

    fn send(&self, data: Vec<u8>) {
        let state = &mut *self.0.lock();
        let is_admitted = state.fate.admits(&data);
        if let Sender::Body(sender) = &mut state.sender {
            if is_admitted {
                let data = state.charge.budget().hold_for(state.owner.clone(), data);
                let _ = sender.send_data(Payload(data), false);
            }
            // What was not used is for the other streams.
            sender.reserve_capacity(0);
        }
    }

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.lock();
        if let Sender::Body(sender) = &mut state.sender
            && !std::mem::replace(&mut state.is_finished, true)
        {
            let _ = match state.trailers.take_if(|_| state.side == Party::Client) {
                Some(trailers) => sender.send_trailers(trailers),
                None => sender.send_data(Payload(Bytes::new()), true),
            };
        }
        state.fate.poll_finish()
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let mut state = self.0.lock();
        if state.received.is_empty() {
            state.watch(cx);
            state.seal_small();
        }
        out.extend(state.received.iter().take(PEEK).cloned());
        if state.held > 0 || state.has_ended { Poll::Ready(()) } else { Poll::Pending }
    }

    fn consume(&self, mut count: usize) {
        let state = &mut *self.0.lock();
        if let Receiver::Body(body) = &mut state.receiver {
            let _ = body.flow_control().release_capacity(count);
        }
        state.held -= count;
        state.charge.set(state.held);
        while let Some(first) = state.received.front_mut() {
            if count < first.len() {
                return first.advance(count);
            }
            count -= first.len();
            state.received.pop_front();
        }
    }

    fn take_trailers(&self) -> Option<HeaderMap> {
        let state = &mut *self.0.lock();
        state.trailers.take_if(|_| state.side == Party::Target)
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.0.lock().trailers = Some(trailers);
    }

    fn consume_end(&self) {
        self.0.lock().fate.is_end_consumed = true;
    }
}
