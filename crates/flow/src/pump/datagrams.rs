//! The datagram pump. It never waits for room: it drops and counts what the next hop cannot take.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, Party, Protocol};

use super::{DatagramMeter, FastPath, OnConnected, PumpGuard, PumpOptions, poll_yield};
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
    let mut pump = DatagramPump {
        guard: &guard,
        options,
        on_connected,
        meter: permit.datagram_meter(),
        fast_path: None,
        batches: 0,
        has_reply: false,
    };
    let reason = guard.run(idle_timeout, |cx, status| {
        if let Some(fast_path) = &pump.fast_path {
            if let Some(reason) = fast_path.failure() {
                return Poll::Ready(reason.clone());
            }
            status.last_bypassed = Some(fast_path.last_used());
        }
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
    meter: DatagramMeter,
    fast_path: Option<Arc<FastPath>>,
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
        let header = if direction == Direction::Up { &*self.options.header } else { &[] };
        let sink = self.guard.sink(direction);
        self.meter.send(direction, datagrams, |batch| sink.send_after(header, batch))
    }

    fn on_batch(&mut self, direction: Direction) {
        self.batches = self.batches.wrapping_add(1);
        if direction == Direction::Down && !self.has_reply {
            self.has_reply = true;
            self.options.early_data = None;
            (self.on_connected)();
            self.offer_fast_path();
        }
        if self.batches.is_multiple_of(DROP_CHECK_BATCHES) {
            self.collect_drops();
        }
    }

    /// This waits for the first reply, since until then a datagram may be needed for another target.
    fn offer_fast_path(&mut self) {
        if let End::Boxed(client) = self.guard.client
            && let End::Socket(target) = self.guard.target
            && self.options.header.is_empty()
            && let Some(target) = target.share()
        {
            let fast_path = Arc::new(FastPath::new(target, self.guard.permit.datagram_meter()));
            if client.accept_fast_path(Arc::downgrade(&fast_path)) {
                self.fast_path = Some(fast_path);
            }
        }
    }

    fn collect_drops(&self) {
        let PumpGuard { permit, client, target, .. } = self.guard;
        for end in [client, target] {
            end.report_drops(false, &mut |cause, count| permit.count_drops(cause, count));
        }
    }
}
