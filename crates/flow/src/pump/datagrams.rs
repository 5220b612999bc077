//! The datagram pump. It never waits for room: what the next hop cannot take is dropped and counted.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, DropCause, Party, Protocol};
use farspan_sys::udp::MAX_SEGMENTS;

use super::{OnConnected, PARTIES, PumpGuard, PumpOptions, poll_yield};
use crate::{Channel, Datagrams, EarlyData, End, Permit, close_reason_for, poll_batch};

/// Batches in one direction before the thread's other flows get a turn.
const BATCHES_PER_POLL: usize = 2;
/// Within this, an ICMP error that comes before any reply counts as the target's refusal.
const REFUSAL_WINDOW: Duration = Duration::from_secs(10);
/// Batches between two looks at what the ends have dropped.
const DROP_CHECK_BATCHES: u32 = 256;

/// Carries datagrams both ways until an end fails or the flow is idle.
pub async fn pump_datagrams(
    permit: &Permit,
    [client, target]: [&Datagrams; 2],
    terms: &mut PumpOptions,
    on_connected: OnConnected<'_>,
) -> Result<(), CloseReason> {
    let mut books = PumpGuard::new(permit, client, target);
    // Its packets are judged one by one, and a refusal should show at once.
    let is_ip = permit.record().protocol == Protocol::Ip;
    let idle_timeout = terms.idle_timeout;
    let mut again = terms.early_data.clone();
    let mut pump = DatagramPump {
        permit,
        ends: [client, target],
        terms,
        on_connected,
        batches: 0,
        has_reply: false,
    };
    let close_reason = books.run(idle_timeout, |cx, _, active| {
        let before = pump.batches;
        if let Some(Err(close_reason)) =
            again.take().map(|first| pump.send(0, [&*first].into_iter()))
        {
            return Poll::Ready(close_reason);
        }
        for way in [0, 1] {
            if let Poll::Ready(close_reason) = pump.poll(cx, way) {
                return Poll::Ready(close_reason);
            }
        }
        *active = pump.batches != before;
        if is_ip {
            pump.collect_drops();
        }
        Poll::Pending
    });
    let close_reason = close_reason.await;
    let is_unreachable = close_reason.by == Party::Target
        && matches!(close_reason.code, CloseCode::ConnectionRefused | CloseCode::Unreachable);
    let was_refused = target.as_early_data().is_some_and(EarlyData::was_refused)
        || is_unreachable && !pump.has_reply && permit.age() < REFUSAL_WINDOW;
    books.finish(close_reason, was_refused)
}

/// A `way` is 0 from the client and 1 from the target.
struct DatagramPump<'a> {
    permit: &'a Permit,
    ends: [&'a Datagrams; 2],
    terms: &'a mut PumpOptions,
    on_connected: OnConnected<'a>,
    batches: u32,
    has_reply: bool,
}

impl DatagramPump<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, way: usize) -> Poll<CloseReason> {
        for _ in 0..BATCHES_PER_POLL {
            let outcome = match self.ends[way] {
                End::Socket(socket) => ready!(poll_batch(socket, cx, |batch| {
                    self.send(way, batch.messages().flat_map(|message| message.datagrams()))
                }))
                .unwrap_or_else(|error| Err(close_reason_for(&error, PARTIES[way]))),
                End::Boxed(channel) => {
                    let mut received: Vec<Bytes> = Vec::new();
                    ready!(channel.poll_receive(cx, &mut received));
                    if way == 0 && self.batches == 0 && self.terms.has_fallback {
                        self.terms.early_data = received.first().cloned();
                    }
                    self.send(way, received.iter().map(|datagram| &**datagram))
                }
            };
            if let Err(close_reason) = outcome {
                return Poll::Ready(close_reason);
            }
        }
        poll_yield(cx)
    }

    fn send<'d>(
        &mut self,
        way: usize,
        datagrams: impl Iterator<Item = &'d [u8]>,
    ) -> Result<(), CloseReason> {
        self.on_batch(way);
        let permit = self.permit;
        let mut datagrams = datagrams.filter(|datagram| {
            let passes = permit.throttles(way).all(|throttle| throttle.try_consume(datagram.len()));
            permit.count_drops(DropCause::Bandwidth, u64::from(!passes));
            passes
        });
        let mut batch = [&[][..]; MAX_SEGMENTS];
        loop {
            let count = batch
                .iter_mut()
                .zip(&mut datagrams)
                .map(|(slot, datagram)| *slot = datagram)
                .count();
            if count == 0 {
                return Ok(());
            }
            if let Err(close_reason) = self.send_batch(way, &batch[..count]) {
                permit.count_drops(DropCause::FlowEnded, datagrams.count() as u64);
                return Err(close_reason);
            }
        }
    }

    fn send_batch(&self, way: usize, batch: &[&[u8]]) -> Result<(), CloseReason> {
        let header = if way == 0 { &*self.terms.header } else { &[] };
        let sent = self.ends[1 - way].send_after(header, batch);
        let mut record = self.permit.record();
        let bytes = if way == 0 { &mut record.bytes_up } else { &mut record.bytes_down };
        *bytes += sent.bytes as u64;
        drop(record);
        let cause = if sent.error.is_some() { DropCause::FlowEnded } else { DropCause::QueueFull };
        self.permit.count_drops(cause, (batch.len() - sent.datagrams - sent.oversized) as u64);
        self.permit.count_drops(DropCause::TooLarge, sent.oversized as u64);
        sent.error.map_or(Ok(()), |error| Err(close_reason_for(&error, PARTIES[1 - way])))
    }

    fn on_batch(&mut self, way: usize) {
        self.batches = self.batches.wrapping_add(1);
        if way == 1 && !std::mem::replace(&mut self.has_reply, true) {
            self.terms.early_data = None;
            (self.on_connected)();
        }
        if self.batches.is_multiple_of(DROP_CHECK_BATCHES) {
            self.collect_drops();
        }
    }

    fn collect_drops(&self) {
        for end in self.ends {
            end.report_drops(false, &mut |cause, count| self.permit.count_drops(cause, count));
        }
    }
}
