//! The datagram pump. It never waits for room: it drops and counts what the next hop cannot take.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, DropCause, Party, Protocol};
use farspan_sys::udp::MAX_SEGMENTS;

use super::{OnConnected, PumpGuard, PumpOptions, poll_yield};
use crate::direction::Direction;
use crate::{
    Channel, DatagramChannel, Datagrams, EarlyData, End, Permit, close_reason_for, poll_batch,
};

/// One direction moves this many batches before it yields to the thread's other flows.
const BATCHES_PER_POLL: usize = 2;
/// An ICMP error that comes within this time, and before any reply, is the target's refusal.
const REFUSAL_WINDOW: Duration = Duration::from_secs(10);
/// The pump asks the ends what they have dropped once in this many batches.
const DROP_CHECK_BATCHES: u32 = 256;

/// Carries datagrams both ways until an end fails or the flow is idle.
pub async fn pump_datagrams(
    permit: &Permit,
    [client, target]: [&Datagrams; 2],
    options: &mut PumpOptions,
    on_connected: OnConnected<'_>,
) -> Result<(), CloseReason> {
    let mut guard = PumpGuard::new(permit, client, target);
    let is_ip_tunnel = permit.record().protocol == Protocol::Ip;
    let idle_timeout = options.idle_timeout;
    let mut early_data = options.early_data.clone();
    let mut pump =
        DatagramPump { guard: &guard, options, on_connected, batches: 0, has_reply: false };
    let reason = guard.run(idle_timeout, |cx, status| {
        let before = pump.batches;
        if let Some(first) = early_data.take()
            && let Err(reason) = pump.send(Direction::Up, std::iter::once(&*first))
        {
            return Poll::Ready(reason);
        }
        for direction in Direction::BOTH {
            if let Poll::Ready(reason) = pump.poll(cx, direction) {
                return Poll::Ready(reason);
            }
        }
        status.is_active = pump.batches != before;
        // A tunnel filters each packet, and the counters should show a refused one at once.
        if is_ip_tunnel {
            pump.collect_drops();
        }
        Poll::Pending
    });
    let reason = reason.await;
    let is_unreachable = reason.by == Party::Target
        && matches!(reason.code, CloseCode::ConnectionRefused | CloseCode::Unreachable);
    let was_refused = target.as_early_data().is_some_and(EarlyData::was_refused)
        || is_unreachable && !pump.has_reply && permit.age() < REFUSAL_WINDOW;
    guard.finish(reason, was_refused)
}

struct DatagramPump<'a> {
    guard: &'a PumpGuard<'a, dyn DatagramChannel>,
    options: &'a mut PumpOptions,
    on_connected: OnConnected<'a>,
    batches: u32,
    has_reply: bool,
}

impl DatagramPump<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, direction: Direction) -> Poll<CloseReason> {
        for _ in 0..BATCHES_PER_POLL {
            let result = match self.guard.source(direction) {
                End::Socket(socket) => ready!(poll_batch(socket, cx, |batch| {
                    self.send(direction, batch.messages().flat_map(|message| message.datagrams()))
                }))
                .unwrap_or_else(|error| Err(close_reason_for(&error, direction.sender()))),
                End::Boxed(channel) => {
                    let mut received: Vec<Bytes> = Vec::new();
                    ready!(channel.poll_receive(cx, &mut received));
                    if direction == Direction::Up && self.batches == 0 && self.options.has_fallback
                    {
                        self.options.early_data = received.first().cloned();
                    }
                    self.send(direction, received.iter().map(|datagram| &**datagram))
                }
            };
            if let Err(reason) = result {
                return Poll::Ready(reason);
            }
        }
        poll_yield(cx)
    }

    /// Sends the datagrams that the bandwidth limits allow.
    fn send<'d>(
        &mut self,
        direction: Direction,
        datagrams: impl Iterator<Item = &'d [u8]>,
    ) -> Result<(), CloseReason> {
        self.on_batch(direction);
        let permit = self.guard.permit;
        let mut datagrams = datagrams.filter(|datagram| {
            let is_allowed =
                permit.throttles(direction).all(|throttle| throttle.try_consume(datagram.len()));
            permit.count_drops(DropCause::Bandwidth, u64::from(!is_allowed));
            is_allowed
        });
        let mut batch = [&[][..]; MAX_SEGMENTS];
        loop {
            let mut count = 0;
            for (slot, datagram) in batch.iter_mut().zip(&mut datagrams) {
                *slot = datagram;
                count += 1;
            }
            if count == 0 {
                return Ok(());
            }
            if let Err(reason) = self.send_batch(direction, &batch[..count]) {
                permit.count_drops(DropCause::FlowEnded, datagrams.count() as u64);
                return Err(reason);
            }
        }
    }

    fn send_batch(&self, direction: Direction, batch: &[&[u8]]) -> Result<(), CloseReason> {
        let permit = self.guard.permit;
        let header = if direction == Direction::Up { &*self.options.header } else { &[] };
        let sent = self.guard.sink(direction).send_after(header, batch);
        match direction {
            Direction::Up => permit.record().bytes_up += sent.bytes as u64,
            Direction::Down => permit.record().bytes_down += sent.bytes as u64,
        }
        let cause = if sent.error.is_some() { DropCause::FlowEnded } else { DropCause::QueueFull };
        permit.count_drops(cause, (batch.len() - sent.datagrams - sent.oversized) as u64);
        permit.count_drops(DropCause::TooLarge, sent.oversized as u64);
        sent.error.map_or(Ok(()), |error| Err(close_reason_for(&error, direction.receiver())))
    }

    fn on_batch(&mut self, direction: Direction) {
        self.batches = self.batches.wrapping_add(1);
        if direction == Direction::Down && !self.has_reply {
            self.has_reply = true;
            self.options.early_data = None;
            (self.on_connected)();
        }
        if self.batches.is_multiple_of(DROP_CHECK_BATCHES) {
            self.collect_drops();
        }
    }

    fn collect_drops(&self) {
        let PumpGuard { permit, client, target, .. } = self.guard;
        for end in [client, target] {
            end.report_drops(false, &mut |cause, count| permit.count_drops(cause, count));
        }
    }
}
