//! One request stream as a stream end, and its QUIC datagrams.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::proto::memory::CHUNK_OVERHEAD;
use farspan_flow::{
    Channel, DatagramQueue, DropReport, StreamChannel, StreamRead, StreamWrite, Trailers,
};
use farspan_model::{CloseCode, CloseReason};
use farspan_sys::udp::SendOutcome;
use http::{HeaderMap, Response};

use super::session::{Http3Session, RequestStream, SendPhase, State, StreamOwner};
use crate::capsules::DatagramPolicy;
use crate::proto::h3;
use crate::proto::h3::{Http3Code, MessagePart, Side};
use crate::send_buffer_limit;

/// Datagrams that may wait for one connection. Past it they are dropped and counted.
const MAX_DATAGRAM_BYTES: usize = 1 << 20;
const MAX_PEEK_CHUNKS: usize = 64;

/// Its stream stays in the session for as long as this exists.
pub struct Http3Stream {
    handle: Http3Handle,
    /// What the stream is reset with when its flow fails (RFC 9114 §8.1).
    reset_code: Http3Code,
}

/// A way to a stream that does nothing once the channel has gone.
#[derive(Clone)]
pub struct Http3Handle {
    session: Arc<Http3Session>,
    id: u64,
}

impl Http3Stream {
    pub(super) fn new(session: &Arc<Http3Session>, id: u64, reset_code: Http3Code) -> Box<Self> {
        Box::new(Self { handle: Http3Handle { session: session.clone(), id }, reset_code })
    }

    /// Sends the head of a request, unless the connection takes no more.
    pub(super) fn open(
        session: &Arc<Http3Session>,
        head: Bytes,
        is_extended: bool,
    ) -> Option<Box<Self>> {
        let mut state =
            Some(session.lock()).filter(|state| state.has_capacity() && !state.is_closing)?;
        let id = state.next_id;
        state.next_id += 4;
        state.streams.insert(
            id,
            RequestStream {
                inbox: is_extended.then(DatagramQueue::default),
                ..RequestStream::new(Side::Client, StreamOwner::Flow)
            },
        );
        state.push(id, [head]);
        Some(Self::new(session, id, Http3Code::REQUEST_CANCELLED))
    }

    pub(super) async fn response(&self) -> Result<Box<Response<()>>, CloseReason> {
        poll_fn(|cx| {
            self.handle.poll(cx, |stream| {
                match (stream.recv.head.take(), stream.reset_state.poll_reset()) {
                    (Some(MessagePart::Response(response)), _) => Poll::Ready(Ok(response)),
                    (_, reset) => reset.map(Err),
                }
            })
        })
        .await
    }

    pub fn handle(&self) -> Http3Handle {
        self.handle.clone()
    }

    fn release(&self, code: Option<Http3Code>) {
        let mut state = self.handle.session.lock();
        if let Some(stream) = state
            .streams
            .get_mut(&self.handle.id)
            .filter(|stream| stream.owner == StreamOwner::Flow)
        {
            let unfinished =
                (stream.send_phase == SendPhase::Open).then_some(Http3Code::REQUEST_CANCELLED);
            stream.owner = StreamOwner::Released(code.or(unfinished));
            state.changed.push(self.handle.id);
            state.wake();
        }
    }
}

impl Http3Handle {
    pub fn has_body(&self) -> bool {
        self.with(|stream| !stream.recv.has_ended || !stream.recv.body.is_empty()) == Some(true)
    }

    pub fn respond(&self, response: &Response<()>) {
        let mut state = self.session.lock();
        state.streams.get_mut(&self.id).into_iter().for_each(|stream| stream.has_response = true);
        state.push(self.id, [h3::encode_response(response)]);
    }
    pub fn poll_datagrams(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with(|stream| Some(stream.inbox.as_mut()?.poll_take(cx, out)))
            .flatten()
            .unwrap_or(Poll::Pending)
    }

    /// The largest payload of a QUIC datagram, if the connection has those.
    pub fn max_payload(&self) -> Option<usize> {
        max_payload(&self.session.lock(), self.id)
    }

    /// Counts in `sent` what goes as QUIC datagrams or is too large, and leaves in `declined` what
    /// must go as capsules.
    pub(crate) fn send_datagrams<'a>(
        &self,
        payloads: &[&'a [u8]],
        carriage: DatagramPolicy,
        sent: &mut SendOutcome,
        declined: &mut Vec<&'a [u8]>,
    ) {
        let state = &mut *self.session.lock();
        let now = Instant::now();
        let Some(fit) = max_payload(state, self.id) else { return declined.extend(payloads) };
        let before = state.datagram_bytes;
        let room = MAX_DATAGRAM_BYTES.min(self.session.budget.allowance(0));
        let overhead = h3::datagram_overhead(self.id);
        let is_timely = state.queue_delay.head_delay(now, before) <= carriage.max_queue_delay;
        let mut all =
            Vec::with_capacity(payloads.iter().map(|it| it.len().min(fit) + overhead).sum());
        let mut sizes = Vec::with_capacity(payloads.len());
        for &payload in payloads {
            if payload.len() > fit.max(carriage.max_fallback_size) {
                sent.oversized += 1;
            } else if payload.len() > fit {
                declined.push(payload);
            } else if is_timely && state.datagram_bytes <= room {
                h3::encode_datagram(self.id, payload, &mut all);
                (sent.datagrams, sent.bytes) = (sent.datagrams + 1, sent.bytes + payload.len());
                state.datagram_bytes += overhead + payload.len() + CHUNK_OVERHEAD;
                sizes.push(overhead + payload.len());
            }
        }
        let mut all = Bytes::from(all);
        state.datagrams.extend(sizes.into_iter().map(|size| all.split_to(size)));
        state.queue_delay.on_enqueue(now, before, state.datagram_bytes);
        state.wake();
    }

    pub fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        let mut drops = Vec::new();
        self.with(|stream| {
            stream.inbox.as_mut().map(|inbox| {
                inbox.report_drops(is_last, &mut |cause, count| drops.push((cause, count)))
            })
        });
        drops.into_iter().for_each(|(cause, count)| report(cause, count));
    }

    fn with<T>(&self, act: impl FnOnce(&mut RequestStream) -> T) -> Option<T> {
        self.session.lock().streams.get_mut(&self.id).map(act)
    }

    fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut RequestStream) -> Poll<T>,
    ) -> Poll<T> {
        let outcome = self.with(|stream| {
            let outcome = step(stream);
            if outcome.is_pending()
                && !stream.waker.as_ref().is_some_and(|task| task.will_wake(cx.waker()))
            {
                stream.waker = Some(cx.waker().clone());
            }
            outcome
        });
        outcome.unwrap_or(Poll::Pending)
    }
}

impl Channel for Http3Stream {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.handle.poll(cx, |stream| {
            stream.attribution.attach();
            stream.update_attribution(&self.handle.session.budget);
            stream.inbox.iter_mut().for_each(DatagramQueue::attach);
            stream.reset_state.poll_reset()
        })
    }

    fn close(&self, close_reason: &CloseReason) {
        self.release(match close_reason.code {
            CloseCode::Finished => None,
            CloseCode::BadRequest => Some(Http3Code::MESSAGE_ERROR),
            _ => Some(self.reset_code),
        });
    }
}

impl StreamRead for Http3Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.handle.poll(cx, |RequestStream { recv, .. }| {
            out.extend(recv.body.iter().take(MAX_PEEK_CHUNKS).cloned());
            if recv.body.is_empty() && !recv.has_ended { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    fn consume(&self, count: usize) {
        let Http3Handle { session, id } = &self.handle;
        let mut state = session.lock();
        if state
            .streams
            .get_mut(id)
            .is_some_and(|stream| stream.recv.consume(count, &session.budget))
        {
            state.changed.push(*id);
            state.wake();
        }
    }

    fn consume_eof(&self) {
        self.handle.with(|stream| stream.reset_state.is_end_consumed = true);
    }
}

impl StreamWrite for Http3Stream {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let room = send_buffer_limit(&self.handle.session.budget);
        self.handle.poll(cx, |stream| {
            stream.reset_state.send_capacity().unwrap_or(if stream.unsent <= room / 2 {
                Poll::Ready(room - stream.unsent)
            } else {
                Poll::Pending
            })
        })
    }

    fn send(&self, data: Vec<u8>) {
        let Http3Handle { session, id } = &self.handle;
        let mut state = session.lock();
        if state.streams.get_mut(id).is_some_and(|stream| stream.reset_state.may_send(&data)) {
            state.push(*id, [h3::data_header(data.len()), session.budget.track(data)]);
        }
    }

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        let mut state = self.handle.session.lock();
        let Some(stream) = state.streams.get_mut(&self.handle.id) else { return Poll::Pending };
        let outcome = stream.reset_state.poll_finish();
        if stream.send_phase == SendPhase::Open {
            stream.send_phase = SendPhase::Finishing;
            state.push(self.handle.id, []);
        }
        outcome
    }
}

impl StreamChannel for Http3Stream {
    fn as_trailers(&self) -> Option<&dyn Trailers> {
        Some(self)
    }
}

impl Trailers for Http3Stream {
    fn take_trailers(&self) -> Option<HeaderMap> {
        None
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.handle.session.lock().push(self.handle.id, [h3::encode_trailers(&trailers)]);
    }
}

impl Drop for Http3Stream {
    fn drop(&mut self) {
        self.release(None);
    }
}

fn max_payload(state: &State, id: u64) -> Option<usize> {
    let fit = state.max_datagram.checked_sub(h3::datagram_overhead(id));
    fit.filter(|_| state.settings.is_some_and(|settings| settings.has_datagrams))
}
