//! One HTTP/2 stream as a byte stream. END_STREAM is a FIN, and RST_STREAM is a reset (RFC 9113 §8.5).

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use farspan_flow::{
    Budget, Channel, Charge, FlowHandle, StreamChannel, StreamRead, StreamWrite, Trailers,
};
use farspan_model::{CloseCode, CloseReason, Party, printable};
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Response};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::reset::ResetState;
use crate::send_buffer_limit;

/// Smaller frames are copied together, since each would keep `h2`'s whole read buffer alive.
const SMALL_FRAME: usize = 4 << 10;
const MAX_PEEK_CHUNKS: usize = 64;
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Http2Stream(Arc<Mutex<State>>);

struct State {
    peer: Party,
    /// The code that resets the stream when its flow fails.
    reset_code: Reason,
    receiver: RecvState,
    sender: SendState,
    /// Frames are taken as they come, since unread ones count against `h2`'s flood budget.
    received: VecDeque<Bytes>,
    small_frames: BytesMut,
    buffered: usize,
    charge: Charge,
    /// Whose memory the queued frames are. On a server it is the connection, which outlives the flow.
    owner: FlowHandle,
    has_ended: bool,
    is_finished: bool,
    reset_state: ResetState,
    /// The received trailers on a client, and the trailers to send on a server.
    trailers: Option<HeaderMap>,
    /// The connection counts its open requests by the references to this.
    _slot: Arc<()>,
}

enum RecvState {
    Head(ResponseFuture),
    Body(RecvStream),
}

enum SendState {
    Head(SendResponse<DataBuf>),
    Body(SendStream<DataBuf>),
}

/// A buffer that is freed as soon as it has been sent. `h2` keeps a connection's last frame, and
/// with plain `Bytes` would keep its memory too.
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
        body: RecvStream,
        respond: SendResponse<DataBuf>,
        is_connect: bool,
        slot: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let receiver = RecvState::Body(body);
        let mut state = State::new(Party::Client, receiver, SendState::Head(respond), slot, budget);
        state.reset_state.is_plain_request = !is_connect;
        // RFC 9113 §7.
        state.reset_code = if is_connect { Reason::CONNECT_ERROR } else { Reason::INTERNAL_ERROR };
        Self(Arc::new(state.into()))
    }

    pub(super) fn client(
        response: ResponseFuture,
        body: SendStream<DataBuf>,
        has_body: bool,
        slot: Arc<()>,
        budget: &Budget,
    ) -> Self {
        let receiver = RecvState::Head(response);
        let mut state = State::new(Party::Target, receiver, SendState::Body(body), slot, budget);
        state.is_finished = !has_body;
        Self(Arc::new(state.into()))
    }

    /// Whether any of the incoming body, or its trailers, has yet to be read.
    pub fn has_body(&self) -> bool {
        let state = self.0.lock();
        state.buffered > 0
            || !matches!(&state.receiver, RecvState::Body(body) if body.is_end_stream())
    }

    /// Whether the outgoing body is unfinished.
    pub fn awaits_body(&self) -> bool {
        !self.0.lock().is_finished
    }

    /// Sends a head of the response. This fails only on a stream that has been reset, which the
    /// next poll reports.
    pub fn send_head(&self, head: Response<()>, is_last: bool) {
        let state = &mut *self.0.lock();
        let SendState::Head(respond) = &mut state.sender else { return };
        if head.status().is_informational() {
            let _ = respond.send_informational(head);
        } else if let Ok(sender) = respond.send_response(head, is_last) {
            state.sender = SendState::Body(sender);
            state.is_finished = is_last;
        }
    }

    /// Returns the next head of the response. A failure is reported as a reset.
    pub fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        let state = &mut *self.0.lock();
        let RecvState::Head(response) = &mut state.receiver else { return Poll::Pending };
        if state.reset_state.close_reason().is_some() {
            return Poll::Pending;
        }
        if let Poll::Ready(Some(Ok(interim))) = response.poll_informational(cx) {
            return Poll::Ready(interim);
        }
        match ready!(Pin::new(response).poll(cx)).map(Response::into_parts) {
            Ok((head, body)) => {
                state.has_ended = body.is_end_stream();
                state.receiver = RecvState::Body(body);
                Poll::Ready(Response::from_parts(head, ()))
            }
            Err(error) => {
                state.fail(error, false);
                Poll::Pending
            }
        }
    }
}

impl State {
    fn new(
        peer: Party,
        receiver: RecvState,
        sender: SendState,
        slot: Arc<()>,
        budget: &Budget,
    ) -> Self {
        Self {
            peer,
            reset_code: Reason::CANCEL,
            receiver,
            sender,
            received: VecDeque::new(),
            small_frames: BytesMut::new(),
            buffered: 0,
            charge: budget.charge(0),
            owner: FlowHandle::current(),
            has_ended: false,
            is_finished: false,
            reset_state: ResetState::default(),
            trailers: None,
            _slot: slot,
        }
    }

    /// Buffers the frames that have arrived, and notes a reset.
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
                    if self.peer == Party::Target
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

    /// `is_reset` is true for a RST_STREAM, and also for a GOAWAY, which `h2` reports in the same way.
    fn fail(&mut self, error: h2::Error, is_reset: bool) {
        // A client's reset frees a slot under the stream limit, so the flow must end at once.
        let is_graceful = error.reason().is_none_or(|reason| reason == Reason::NO_ERROR)
            && matches!(self.sender, SendState::Body(_))
            && (self.peer == Party::Target || !is_reset);
        let close_reason = match error.reason() {
            Some(Reason::CONNECT_ERROR | Reason::CANCEL) => CloseCode::Reset.by(self.peer),
            _ => CloseCode::Reset.by(self.peer).with_detail(printable(&error.to_string())),
        };
        self.reset_state.set(close_reason, is_graceful && self.has_ended);
    }

    fn reset(&mut self, reason: Reason) {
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

    /// `h2` resets an unfinished stream when it is dropped.
    fn close(&self, close_reason: &CloseReason) {
        let mut state = self.0.lock();
        match (close_reason.code, state.peer) {
            // That reset would overtake our END_STREAM, so the peer gets time to send its own.
            (CloseCode::Finished, Party::Target) if !state.has_ended => {
                let state = self.0.clone();
                let peer_end = poll_fn(move |cx| {
                    let mut state = state.lock();
                    state.poll_events(cx);
                    if state.has_ended || state.reset_state.close_reason().is_some() {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                });
                let _ = tokio::runtime::Handle::try_current()
                    .map(|runtime| runtime.spawn(async { timeout(LINGER, peer_end).await }));
            }
            (CloseCode::Finished, _) => {}
            (CloseCode::BadRequest, Party::Client) => state.reset(Reason::PROTOCOL_ERROR),
            _ => {
                let code = state.reset_code;
                state.reset(code)
            }
        }
    }
}

impl StreamRead for Http2Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        let mut state = self.0.lock();
        if state.received.is_empty() {
            state.poll_events(cx);
            state.flush_small();
        }
        chunks.extend(state.received.iter().take(MAX_PEEK_CHUNKS).cloned());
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
                if let capacity @ 1.. = sender.capacity() {
                    return Poll::Ready(capacity);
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
        let may_send = state.reset_state.may_send(&data);
        if let SendState::Body(sender) = &mut state.sender {
            if may_send {
                let data = state.charge.budget().track_for(state.owner.clone(), data);
                let _ = sender.send_data(DataBuf(data), false);
            }
            // Unused capacity goes back to the other streams.
            sender.reserve_capacity(0);
        }
    }

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.lock();
        if let SendState::Body(sender) = &mut state.sender
            && !std::mem::replace(&mut state.is_finished, true)
        {
            let _ = match state.trailers.take_if(|_| state.peer == Party::Client) {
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

impl Trailers for Http2Stream {
    fn take_trailers(&self) -> Option<HeaderMap> {
        let state = &mut *self.0.lock();
        state.trailers.take_if(|_| state.peer == Party::Target)
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.0.lock().trailers = Some(trailers);
    }
}
