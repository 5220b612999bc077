//! One request stream as a stream end, and its QUIC datagrams.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{DropReport, FarEnd, Inbox, StreamChannel};
use farspan_logic::memory::PIECE_OVERHEAD;
use farspan_model::{Ending, Reason};
use farspan_sys::udp::Sent;
use farspan_wire::http3::{self, Code, Item, Side};
use http::{HeaderMap, Response};

use super::session::{Holder, Sending, Session, State, Stream};
use crate::http::capsules::Carriage;
use crate::http::send_room;

/// Datagrams that may wait for one connection. Past it they are dropped and counted.
const MAX_DATAGRAMS: usize = 1 << 20;
const PEEK: usize = 64;

/// Its stream stays in the session for as long as this exists.
pub struct Channel {
    handle: Handle,
    /// What the stream is reset with when its flow fails (RFC 9114 §8.1).
    failure: Code,
}

/// A way to a stream that does nothing once the channel has gone.
#[derive(Clone)]
pub struct Handle {
    session: Arc<Session>,
    id: u64,
}

impl Channel {
    pub(super) fn new(session: &Arc<Session>, id: u64, failure: Code) -> Box<Self> {
        Box::new(Self { handle: Handle { session: session.clone(), id }, failure })
    }

    /// Sends the head of a request, unless the connection takes no more.
    pub(super) fn open(
        session: &Arc<Session>,
        head: Bytes,
        is_extended: bool,
    ) -> Option<Box<Self>> {
        let mut state =
            Some(session.lock()).filter(|state| state.has_room() && !state.is_closing)?;
        let id = state.next_id;
        state.next_id += 4;
        state.streams.insert(
            id,
            Stream {
                inbox: is_extended.then(Inbox::default),
                ..Stream::new(Side::Client, Holder::Flow)
            },
        );
        state.push(id, [head]);
        Some(Self::new(session, id, Code::REQUEST_CANCELLED))
    }

    pub(super) async fn response(&self) -> Result<Box<Response<()>>, Ending> {
        poll_fn(|cx| {
            self.handle.poll(cx, |stream| {
                match (stream.inflow.head.take(), stream.fate.poll_reset()) {
                    (Some(Item::Response(response)), _) => Poll::Ready(Ok(response)),
                    (_, reset) => reset.map(Err),
                }
            })
        })
        .await
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    fn leave(&self, code: Option<Code>) {
        let mut state = self.handle.session.lock();
        if let Some(stream) =
            state.streams.get_mut(&self.handle.id).filter(|stream| stream.holder == Holder::Flow)
        {
            let unfinished = (stream.sending == Sending::Open).then_some(Code::REQUEST_CANCELLED);
            stream.holder = Holder::Left(code.or(unfinished));
            state.changed.push(self.handle.id);
            state.wake();
        }
    }
}

impl Handle {
    pub fn has_body(&self) -> bool {
        self.with(|stream| !stream.inflow.has_ended || !stream.inflow.body.is_empty()) == Some(true)
    }

    pub fn respond(&self, response: &Response<()>) {
        let mut state = self.session.lock();
        state.streams.get_mut(&self.id).into_iter().for_each(|stream| stream.is_answered = true);
        state.push(self.id, [http3::encode_response(response)]);
    }
    pub fn poll_datagrams(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with(|stream| Some(stream.inbox.as_mut()?.poll_take(cx, out)))
            .flatten()
            .unwrap_or(Poll::Pending)
    }

    /// The largest payload of a QUIC datagram, if the connection has those.
    pub fn fit(&self) -> Option<usize> {
        fit(&self.session.lock(), self.id)
    }

    /// Counts in `sent` what goes as QUIC datagrams or is too large, and leaves in `declined` what
    /// must go as capsules.
    pub(in crate::http) fn send_datagrams<'a>(
        &self,
        payloads: &[&'a [u8]],
        carriage: Carriage,
        sent: &mut Sent,
        declined: &mut Vec<&'a [u8]>,
    ) {
        let (state, now) = (&mut *self.session.lock(), Instant::now());
        let Some(fit) = fit(state, self.id) else { return declined.extend(payloads) };
        let (before, room) =
            (state.in_datagrams, MAX_DATAGRAMS.min(self.session.budget.allowance(0)));
        let overhead = http3::datagram_overhead(self.id);
        let is_timely = state.sojourn.wait(now, before) <= carriage.patience;
        let (mut all, mut sizes) = (
            Vec::with_capacity(payloads.iter().map(|it| it.len().min(fit) + overhead).sum()),
            Vec::with_capacity(payloads.len()),
        );
        for &payload in payloads {
            if payload.len() > fit.max(carriage.guaranteed) {
                sent.oversized += 1;
            } else if payload.len() > fit {
                declined.push(payload);
            } else if is_timely && state.in_datagrams <= room {
                http3::encode_datagram(self.id, payload, &mut all);
                (sent.datagrams, sent.bytes) = (sent.datagrams + 1, sent.bytes + payload.len());
                state.in_datagrams += overhead + payload.len() + PIECE_OVERHEAD;
                sizes.push(overhead + payload.len());
            }
        }
        let mut all = Bytes::from(all);
        state.datagrams.extend(sizes.into_iter().map(|size| all.split_to(size)));
        state.sojourn.arrive(now, before, state.in_datagrams);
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

    fn with<T>(&self, act: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        self.session.lock().streams.get_mut(&self.id).map(act)
    }

    fn poll<T>(&self, cx: &mut Context<'_>, step: impl FnOnce(&mut Stream) -> Poll<T>) -> Poll<T> {
        let outcome = self.with(|stream| {
            let outcome = step(stream);
            if outcome.is_pending()
                && !stream.task.as_ref().is_some_and(|task| task.will_wake(cx.waker()))
            {
                stream.task = Some(cx.waker().clone());
            }
            outcome
        });
        outcome.unwrap_or(Poll::Pending)
    }
}

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        self.handle.poll(cx, |stream| {
            stream.attribution.attach();
            stream.attribute(&self.handle.session.budget);
            stream.inbox.iter_mut().for_each(Inbox::attach);
            stream.fate.poll_reset()
        })
    }

    fn close(&self, ending: &Ending) {
        self.leave(match ending.reason {
            Reason::Finished => None,
            Reason::BadRequest => Some(Code::MESSAGE_ERROR),
            _ => Some(self.failure),
        });
    }
}

impl StreamChannel for Channel {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let room = send_room(&self.handle.session.budget);
        self.handle.poll(cx, |stream| {
            stream.fate.room().unwrap_or(if stream.unsent <= room / 2 {
                Poll::Ready(room - stream.unsent)
            } else {
                Poll::Pending
            })
        })
    }

    fn send(&self, data: Vec<u8>) {
        let Handle { session, id } = &self.handle;
        let mut state = session.lock();
        if state.streams.get_mut(id).is_some_and(|stream| stream.fate.admits(&data)) {
            state.push(*id, [http3::data_header(data.len()), session.budget.hold(data)]);
        }
    }

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        let mut state = self.handle.session.lock();
        let Some(stream) = state.streams.get_mut(&self.handle.id) else { return Poll::Pending };
        let outcome = stream.fate.poll_finish();
        if stream.sending == Sending::Open {
            stream.sending = Sending::Finishing;
            state.push(self.handle.id, []);
        }
        outcome
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.handle.poll(cx, |Stream { inflow, .. }| {
            out.extend(inflow.body.iter().take(PEEK).cloned());
            if inflow.body.is_empty() && !inflow.has_ended {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
    }

    fn consume(&self, count: usize) {
        let Handle { session, id } = &self.handle;
        let mut state = session.lock();
        if state
            .streams
            .get_mut(id)
            .is_some_and(|stream| stream.inflow.consume(count, &session.budget))
        {
            state.changed.push(*id);
            state.wake();
        }
    }

    fn set_trailers(&self, trailers: HeaderMap) {
        self.handle.session.lock().push(self.handle.id, [http3::encode_trailers(&trailers)]);
    }

    fn consume_end(&self) {
        self.handle.with(|stream| stream.fate.is_end_consumed = true);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.leave(None);
    }
}

fn fit(state: &State, id: u64) -> Option<usize> {
    let fit = state.max_datagram.checked_sub(http3::datagram_overhead(id));
    fit.filter(|_| state.settings.is_some_and(|settings| settings.has_datagrams))
}
