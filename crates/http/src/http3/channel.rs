//! One HTTP/3 request as a byte stream, with its QUIC datagrams.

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

/// The bytes of datagrams that one connection may queue. More are dropped and counted.
const MAX_DATAGRAM_BYTES: usize = 1 << 20;
const MAX_PEEK_CHUNKS: usize = 64;

/// Owns a request's stream, which stays in the session until this is closed or dropped.
pub struct Http3Stream {
    handle: Http3Handle,
    /// The code that resets the stream when its flow fails (RFC 9114 §8.1).
    reset_code: Http3Code,
}

/// A handle to a stream. It does nothing once the [`Http3Stream`] has been dropped.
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

    pub fn send_head(&self, head: &Response<()>) {
        let mut state = self.session.lock();
        state.streams.get_mut(&self.id).into_iter().for_each(|stream| stream.has_response = true);
        state.push(self.id, [h3::encode_response(head)]);
    }

    pub fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.poll(cx, |stream| {
            stream.attribution.attach();
            stream.update_attribution(&self.session.budget);
            stream.inbox.iter_mut().for_each(DatagramQueue::attach);
            stream.reset_state.poll_reset()
        })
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

    /// Queues `payloads` as QUIC datagrams, and counts them in `sent`, as it does those that are too
    /// large. The payloads that must go as capsules are appended to `declined`.
    pub(crate) fn send_datagrams<'a>(
        &self,
        payloads: &[&'a [u8]],
        policy: DatagramPolicy,
        sent: &mut SendOutcome,
        declined: &mut Vec<&'a [u8]>,
    ) {
        let state = &mut *self.session.lock();
        let now = Instant::now();
        let Some(max_size) = max_payload(state, self.id) else { return declined.extend(payloads) };
        let before = state.datagram_bytes;
        let capacity = MAX_DATAGRAM_BYTES.min(self.session.budget.allowance(0));
        let overhead = h3::datagram_overhead(self.id);
        let is_timely = state.queue_delay.head_delay(now, before) <= policy.max_queue_delay;
        let mut encoded = Vec::with_capacity(
            payloads.iter().map(|payload| payload.len().min(max_size) + overhead).sum(),
        );
        let mut sizes = Vec::with_capacity(payloads.len());
        for &payload in payloads {
            if payload.len() > max_size.max(policy.max_fallback_size) {
                sent.oversized += 1;
            } else if payload.len() > max_size {
                declined.push(payload);
            } else if is_timely && state.datagram_bytes <= capacity {
                h3::encode_datagram(self.id, payload, &mut encoded);
                sent.datagrams += 1;
                sent.bytes += payload.len();
                state.datagram_bytes += overhead + payload.len() + CHUNK_OVERHEAD;
                sizes.push(overhead + payload.len());
            }
        }
        let mut encoded = Bytes::from(encoded);
        state.datagrams.extend(sizes.into_iter().map(|size| encoded.split_to(size)));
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

    fn with<T>(&self, access: impl FnOnce(&mut RequestStream) -> T) -> Option<T> {
        self.session.lock().streams.get_mut(&self.id).map(access)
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
        self.handle.poll_reset(cx)
    }

    fn close(&self, close_reason: &CloseReason) {
        self.release(match close_reason.code {
            CloseCode::Finished => None,
            CloseCode::BadRequest => Some(Http3Code::MESSAGE_ERROR),
            _ => Some(self.reset_code),
        });
    }
}

impl StreamRead for Http3Handle {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.poll(cx, |RequestStream { recv, .. }| {
            out.extend(recv.body.iter().take(MAX_PEEK_CHUNKS).cloned());
            if recv.body.is_empty() && !recv.has_ended { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    fn consume(&self, count: usize) {
        let Self { session, id } = self;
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
        self.with(|stream| stream.reset_state.is_end_consumed = true);
    }
}

impl StreamRead for Http3Stream {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        self.handle.poll_peek(cx, chunks)
    }

    fn consume(&self, count: usize) {
        self.handle.consume(count);
    }

    fn consume_eof(&self) {
        self.handle.consume_eof();
    }
}

impl StreamWrite for Http3Stream {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let capacity = send_buffer_limit(&self.handle.session.budget);
        self.handle.poll(cx, |stream| {
            stream.reset_state.send_capacity().unwrap_or(if stream.unsent <= capacity / 2 {
                Poll::Ready(capacity - stream.unsent)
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
    let max_size = state.max_datagram.checked_sub(h3::datagram_overhead(id));
    max_size.filter(|_| state.settings.is_some_and(|settings| settings.has_datagrams))
}
