//! The datagram pump. It never waits for room: what the next hop cannot take is dropped and counted.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{DropCause, Ending, Party, Protocol, Reason};
use farspan_sys::udp::MAX_SEGMENTS;

use super::{Books, OnReached, PARTIES, Terms, give_way};
use crate::{Datagrams, End, FarEnd, Permit, ending_for, poll_batch};

/// Batches in one direction before the thread's other flows get a turn.
const TURN: usize = 2;
/// Within this, an ICMP error that comes before any reply counts as the target's refusal.
const YOUTH: Duration = Duration::from_secs(10);
/// Batches between two looks at what the ends have dropped.
const AUDIT: u32 = 256;

/// Carries datagrams both ways until an end fails or the flow is idle.
pub async fn carry_datagrams(
    permit: &Permit,
    [client, target]: [&Datagrams; 2],
    terms: &mut Terms,
    on_reached: OnReached<'_>,
) -> Result<(), Ending> {
    let mut books = Books::open(permit, client, target);
    // Its packets are judged one by one, and a refusal should show at once.
    let is_ip = permit.record().protocol == Protocol::Ip;
    let (idle_timeout, mut again) = (terms.idle_timeout, terms.early.clone());
    let mut pump =
        Pump { permit, ends: [client, target], terms, on_reached, batches: 0, has_answered: false };
    let ending = books.supervise(idle_timeout, |cx, _, active| {
        let before = pump.batches;
        if let Some(Err(ending)) = again.take().map(|first| pump.send(0, [&*first].into_iter())) {
            return Poll::Ready(ending);
        }
        for way in [0, 1] {
            if let Poll::Ready(ending) = pump.poll(cx, way) {
                return Poll::Ready(ending);
            }
        }
        *active = pump.batches != before;
        if is_ip {
            pump.audit();
        }
        Poll::Pending
    });
    let ending = ending.await;
    let is_unreachable = ending.by == Party::Target
        && matches!(ending.reason, Reason::ConnectionRefused | Reason::Unreachable);
    let was_refused =
        target.was_refused() || is_unreachable && !pump.has_answered && permit.age() < YOUTH;
    books.settle(ending, was_refused)
}

/// A `way` is 0 from the client and 1 from the target.
struct Pump<'a> {
    permit: &'a Permit,
    ends: [&'a Datagrams; 2],
    terms: &'a mut Terms,
    on_reached: OnReached<'a>,
    batches: u32,
    has_answered: bool,
}

impl Pump<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, way: usize) -> Poll<Ending> {
        for _ in 0..TURN {
            let outcome = match self.ends[way] {
                End::Socket(socket) => ready!(poll_batch(socket, cx, |batch| {
                    self.send(way, batch.messages().flat_map(|message| message.datagrams()))
                }))
                .unwrap_or_else(|error| Err(ending_for(&error, PARTIES[way]))),
                End::Boxed(channel) => {
                    let mut received: Vec<Bytes> = Vec::new();
                    ready!(channel.poll_receive(cx, &mut received));
                    if way == 0 && self.batches == 0 && self.terms.has_fallback {
                        self.terms.early = received.first().cloned();
                    }
                    self.send(way, received.iter().map(|datagram| &**datagram))
                }
            };
            if let Err(ending) = outcome {
                return Poll::Ready(ending);
            }
        }
        give_way(cx)
    }

    fn send<'d>(
        &mut self,
        way: usize,
        datagrams: impl Iterator<Item = &'d [u8]>,
    ) -> Result<(), Ending> {
        self.on_batch(way);
        let permit = self.permit;
        let mut datagrams = datagrams.filter(|datagram| {
            let passes = permit.throttles(way).all(|throttle| throttle.admits(datagram.len()));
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
            if let Err(ending) = self.send_batch(way, &batch[..count]) {
                permit.count_drops(DropCause::FlowEnded, datagrams.count() as u64);
                return Err(ending);
            }
        }
    }

    fn send_batch(&self, way: usize, batch: &[&[u8]]) -> Result<(), Ending> {
        let header = if way == 0 { &*self.terms.header } else { &[] };
        let sent = self.ends[1 - way].send_after(header, batch);
        let mut record = self.permit.record();
        let bytes = if way == 0 { &mut record.bytes_up } else { &mut record.bytes_down };
        *bytes += sent.bytes as u64;
        drop(record);
        let cause = if sent.error.is_some() { DropCause::FlowEnded } else { DropCause::QueueFull };
        self.permit.count_drops(cause, (batch.len() - sent.datagrams - sent.oversized) as u64);
        self.permit.count_drops(DropCause::TooLarge, sent.oversized as u64);
        sent.error.map_or(Ok(()), |error| Err(ending_for(&error, PARTIES[1 - way])))
    }

    fn on_batch(&mut self, way: usize) {
        self.batches = self.batches.wrapping_add(1);
        if way == 1 && !std::mem::replace(&mut self.has_answered, true) {
            self.terms.early = None;
            (self.on_reached)();
        }
        if self.batches.is_multiple_of(AUDIT) {
            self.audit();
        }
    }

    fn audit(&self) {
        for end in self.ends {
            end.report_drops(false, &mut |cause, count| self.permit.count_drops(cause, count));
        }
    }
}
