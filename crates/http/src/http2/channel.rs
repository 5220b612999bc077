//! One HTTP/2 stream as a stream end. END_STREAM is FIN, and RST_STREAM a reset (RFC 9113 §8.5).

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use farspan_flow::{
    Budget, Channel, Charge, EarlyData, FlowHandle, StreamChannel, StreamRead, StreamWrite,
    Trailers,
};
use farspan_model::{CloseCode, CloseReason, Party, printable};
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Response};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::fate::ResetState;
use crate::{NoBody, send_buffer_limit};

/// Smaller frames are copied together, since each would keep the library's whole read buffer alive.
const SMALL_FRAME: usize = 4 << 10;
const MAX_PEEK_CHUNKS: usize = 64;
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Http2Stream(Arc<Mutex<State>>);

struct State {
    side: Party,
    /// What the stream is reset with when its flow fails.
    reset_code: h2::Reason,
    receiver: RecvState,
    sender: SendState,
    /// Frames are taken as they come, since unread ones count against the library's flood budget.
    received: VecDeque<Bytes>,
    small_frames: BytesMut,
    buffered: usize,
    charge: Charge,
    /// Of what is queued to leave. On a server that is the connection, where it outlasts its flow.
    owner: FlowHandle,
    has_ended: bool,
    is_finished: bool,
    reset_state: ResetState,
    /// Those that have come on a client, and those to send on a server.
    trailers: Option<HeaderMap>,
    /// Among the open requests of its connection.
    _stream_slot: Arc<()>,
}

enum RecvState {
    Head(ResponseFuture),
    Body(RecvStream),
}

enum SendState {
    Head(SendResponse<DataBuf>),
    Body(SendStream<DataBuf>),
}

/// It lets go of its buffer once that has been sent. The library keeps a connection's last frame.
pub(super) struct DataBuf(Bytes);

impl Buf for DataBuf {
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

impl Http2Stream {
    pub(super) fn server(
        receiver: RecvStream,
        respond: SendResponse<DataBuf>,
        method: &http::Method,
        place: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let channel = Self::new(
            Party::Client,
            RecvState::Body(receiver),
            SendState::Head(respond),
            place,
            budget,
        );
        channel.0.lock().reset_state.is_plain_request = method != http::Method::CONNECT;
        // RFC 9113 §7.
        channel.0.lock().reset_code = if method == http::Method::CONNECT {
            h2::Reason::CONNECT_ERROR
        } else {
            h2::Reason::INTERNAL_ERROR
        };
        channel
    }

    pub(super) fn client(
        (response, sender): (ResponseFuture, SendStream<DataBuf>),
        has_body: bool,
        place: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let channel = Self::new(
            Party::Target,
            RecvState::Head(response),
            SendState::Body(sender),
            place,
            budget,
        );
        channel.0.lock().is_finished = !has_body;
        channel
    }

    pub fn has_body(&self) -> bool {
        let state = self.0.lock();
        state.buffered > 0
            || !matches!(&state.receiver, RecvState::Body(body) if body.is_end_stream())
    }

    /// A stream that takes no head has been reset, which shows when it is next polled.
    pub fn respond(&self, response: Response<()>) {
        let state = &mut *self.0.lock();
        let is_all = response.extensions().get::<NoBody>().is_some();
        match &mut state.sender {
            SendState::Head(respond) if response.status().is_informational() => {
                _ = respond.send_informational(response)
            }
            SendState::Head(respond) => {
                if let Ok(sender) = respond.send_response(response, is_all) {
                    (state.sender, state.is_finished) = (SendState::Body(sender), is_all);
                }
            }
            SendState::Body(_) => {}
        }
    }

    /// The next head of the response. A failure shows as a reset.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        let state = &mut *self.0.lock();
        let (RecvState::Head(response), None) =
            (&mut state.receiver, state.reset_state.close_reason())
        else {
            return Poll::Pending;
        };
        if let Poll::Ready(Some(Ok(interim))) = response.poll_informational(cx) {
            return Poll::Ready(interim);
        }
        match ready!(Pin::new(response).poll(cx)).map(Response::into_parts) {
            Ok((mut head, body)) => {
                state.has_ended = body.is_end_stream();
                state.has_ended.then(|| head.extensions.insert(NoBody));
                state.receiver = RecvState::Body(body);
                Poll::Ready(Response::from_parts(head, ()))
            }
            Err(error) => {
                state.fail(error, false);
                Poll::Pending
            }
        }
    }

    /// `why` is told whether more of the request's body is wanted.
    pub fn abort(&self, why: impl FnOnce(bool) -> CloseReason) {
        let state = &mut *self.0.lock();
        state.reset_state.set(why(!state.is_finished), false);
    }

    fn new(
        side: Party,
        receiver: RecvState,
        sender: SendState,
        _stream_slot: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let (received, small_frames, buffered, has_ended, is_finished, reset_state, trailers) =
            Default::default();
        let state = State {
            side,
            reset_code: h2::Reason::CANCEL,
            receiver,
            sender,
            received,
            small_frames,
            buffered,
            charge: budget.charge(0),
            owner: FlowHandle::current(),
            has_ended,
            is_finished,
            reset_state,
            trailers,
            _stream_slot,
        };
        Self(Arc::new(state.into()))
    }
}

impl State {
    /// Takes what has arrived, and notes a reset.
    fn poll_events(&mut self, cx: &mut Context<'_>) {
        while !self.has_ended
            && self.reset_state.close_reason().is_none()
            && let RecvState::Body(body) = &mut self.receiver
            && let Poll::Ready(frame) = body.poll_data(cx)
        {
            match frame {
                Some(Ok(data)) => self.buffer_data(data),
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
            SendState::Head(respond) => respond.poll_reset(cx),
            SendState::Body(sender) => sender.poll_reset(cx),
        };
        if let Poll::Ready(outcome) = reset {
            match outcome {
                Ok(reason) => self.fail(reason.into(), true),
                Err(error) => self.fail(error, false),
            }
        }
    }

    fn buffer_data(&mut self, data: Bytes) {
        self.buffered += data.len();
        self.charge.set(self.buffered);
        if data.len() < SMALL_FRAME {
            return self.small_frames.extend_from_slice(&data);
        }
        self.flush_small();
        self.received.push_back(data);
    }

    fn flush_small(&mut self) {
        if !self.small_frames.is_empty() {
            self.received.push_back(std::mem::take(&mut self.small_frames).freeze());
        }
    }

    /// The library also reports a GOAWAY as a reason, which `is_reset` cannot tell apart.
    fn fail(&mut self, error: h2::Error, is_reset: bool) {
        // A client's reset frees its place among the streams, so its flow must not outlive that.
        let is_orderly = error.reason().is_none_or(|reason| reason == h2::Reason::NO_ERROR)
            && matches!(self.sender, SendState::Body(_))
            && (self.side == Party::Target || !is_reset);
        let close_reason = match error.reason() {
            Some(h2::Reason::CONNECT_ERROR | h2::Reason::CANCEL) => {
                CloseReason::new(CloseCode::Reset, self.side)
            }
            _ => CloseReason::new(CloseCode::Reset, self.side)
                .with_detail(printable(&error.to_string())),
        };
        self.reset_state.set(close_reason, is_orderly && self.has_ended);
    }

    fn reset(&mut self, reason: h2::Reason) {
        match &mut self.sender {
            SendState::Head(respond) => respond.send_reset(reason),
            SendState::Body(sender) => sender.send_reset(reason),
        }
    }
}

impl Channel for Http2Stream {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let mut state = self.0.lock();
        state.poll_events(cx);
        state.reset_state.poll_reset()
    }

    /// The library resets an unfinished stream that is dropped.
    fn close(&self, close_reason: &CloseReason) {
        let mut state = self.0.lock();
        match (close_reason.code, state.side) {
            // That would overtake our own END_STREAM, so the peer is given time to answer with its.
            (CloseCode::Finished, Party::Target) if !state.has_ended => {
                let state = self.0.clone();
                let answered = poll_fn(move |cx| {
                    let mut state = state.lock();
                    state.poll_events(cx);
                    if state.has_ended || state.reset_state.close_reason().is_some() {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                });
                let _ = tokio::runtime::Handle::try_current()
                    .map(|core| core.spawn(async { timeout(LINGER, answered).await }));
            }
            (CloseCode::Finished, _) => {}
            (CloseCode::BadRequest, Party::Client) => state.reset(h2::Reason::PROTOCOL_ERROR),
            _ => {
                let failure = state.reset_code;
                state.reset(failure)
            }
        }
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        Some(self)
    }
}

impl StreamRead for Http2Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let mut state = self.0.lock();
        if state.received.is_empty() {
            state.poll_events(cx);
            state.flush_small();
        }
        out.extend(state.received.iter().take(MAX_PEEK_CHUNKS).cloned());
        if state.buffered > 0 || state.has_ended { Poll::Ready(()) } else { Poll::Pending }
    }

    fn consume(&self, mut count: usize) {
        let state = &mut *self.0.lock();
        if let RecvState::Body(body) = &mut state.receiver {
            let _ = body.flow_control().release_capacity(count);
        }
        state.buffered -= count;
        state.charge.set(state.buffered);
        while let Some(first) = state.received.front_mut() {
            if count < first.len() {
                return first.advance(count);
            }
            count -= first.len();
            state.received.pop_front();
        }
    }

    fn consume_eof(&self) {
        self.0.lock().reset_state.is_end_consumed = true;
    }
}

impl StreamWrite for Http2Stream {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let state = &mut *self.0.lock();
        if let (None, SendState::Body(sender)) =
            (state.reset_state.close_reason(), &mut state.sender)
        {
            sender.reserve_capacity(send_buffer_limit(state.charge.budget()));
            loop {
                if let room @ 1.. = sender.capacity() {
                    return Poll::Ready(room);
                } else if !matches!(ready!(sender.poll_capacity(cx)), Some(Ok(_))) {
                    break;
                }
            }
            state.poll_events(cx);
        }
        state.reset_state.send_capacity().unwrap_or(Poll::Pending)
    }

    fn send(&self, data: Vec<u8>) {
        let state = &mut *self.0.lock();
        let is_admitted = state.reset_state.may_send(&data);
        if let SendState::Body(sender) = &mut state.sender {
            if is_admitted {
                let data = state.charge.budget().track_for(state.owner.clone(), data);
                let _ = sender.send_data(DataBuf(data), false);
            }
            // What was not used is for the other streams.
            sender.reserve_capacity(0);
        }
    }

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.lock();
        if let SendState::Body(sender) = &mut state.sender
            && !std::mem::replace(&mut state.is_finished, true)
        {
            let _ = match state.trailers.take_if(|_| state.side == Party::Client) {
                Some(trailers) => sender.send_trailers(trailers),
                None => sender.send_data(DataBuf(Bytes::new()), true),
            };
        }
        state.reset_state.poll_finish()
    }
}

impl StreamChannel for Http2Stream {
    fn as_trailers(&self) -> Option<&dyn Trailers> {
        Some(self)
    }
}

impl EarlyData for Http2Stream {
    fn was_refused(&self) -> bool {
        matches!(self.0.lock().receiver, RecvState::Head(_))
    }
}

impl Trailers for Http2Stream {
    fn take_trailers(&self) -> Option<HeaderMap> {
        let state = &mut *self.0.lock();
        state.trailers.take_if(|_| state.side == Party::Target)
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.0.lock().trailers = Some(trailers);
    }
}
