//! Decides which flow may read next, when credit is sent, and what is shed when memory is short.
//!
//! Every change to a flow ends with [`FlowScheduler::reschedule`], which puts the flow on the lists
//! that it belongs on. An idle flow is on none, and costs no time.

use std::collections::{HashMap, VecDeque};
use std::task::Context;
use std::time::{Duration, Instant};

use farspan_flow::Budget;
use farspan_quic::{DriveContext, PathStats, SendStatus};

use super::flow::{Grant, SendGrant, SessionFlow};
use super::send_queue::{SendQueue, TrafficClass};
use crate::proto::ProtocolViolation;
use crate::proto::frame::FlowFrame;
use crate::proto::stream::{CreditUrgency, StreamSegment};
use crate::transport::Outgoing;

/// How often the scheduler revisits flows that wait for memory, hold some, or owe a delayed credit.
const TICK: Duration = Duration::from_millis(25);
/// The most that a sparse flow sends without queueing. Grants shrink to this when many flows wait.
const MIN_QUANTUM: usize = 16 << 10;
/// A flow with data in flight waits until it has this much capacity, to keep its segments large.
const MIN_CAPACITY: usize = 4 << 10;

type FlowMap = HashMap<u64, Box<SessionFlow>>;

pub(super) struct FlowScheduler {
    pub budget: Budget,
    pub queue: SendQueue,
    /// Flows that have something to send, in the order in which they will.
    ready: VecDeque<u64>,
    /// The bytes that flows have been granted and have not sent yet, indexed by [`TrafficClass`].
    granted: [usize; 2],
    /// Flows that owe a credit at once.
    credits: Vec<u64>,
    /// Flows to revisit at the next tick.
    ticking: Vec<u64>,
    next_tick: Option<Instant>,
}

impl FlowScheduler {
    pub fn new(budget: Budget, stats: PathStats, prefix: &'static [u8]) -> Self {
        Self {
            queue: SendQueue::new(&budget, stats, prefix),
            budget,
            ready: VecDeque::new(),
            granted: [0; 2],
            credits: Vec::new(),
            ticking: Vec::new(),
            next_tick: None,
        }
    }

    pub fn reschedule(&mut self, now: Instant, flow: &mut SessionFlow) {
        let allowance = self.receive_allowance(now, flow);
        flow.receiver.shed(allowance);
        flow.received.set(flow.receiver.buffered());
        if flow.receiver.is_starved() || flow.receiver.has_gap() {
            flow.receiver.extend_credit(allowance);
        }
        let urgency = flow.receiver.urgency();
        if urgency == CreditUrgency::Now && !std::mem::replace(&mut flow.scheduled.for_credit, true)
        {
            self.credits.push(flow.id);
            self.queue.wake_transport();
        }
        let can_send = flow.sender.has_segment()
            || flow.grant == SendGrant::Requested && self.capacity(now, flow) > 0;
        if can_send && !std::mem::replace(&mut flow.scheduled.for_send, true) {
            self.ready.push_back(flow.id);
            if self.space(TrafficClass::Bulk) > 0 {
                self.queue.wake_transport();
            }
        }
        let needs_tick = urgency == CreditUrgency::Soon
            || flow.receiver.buffered() > 0
            || flow.receiver.is_starved()
            || !flow.fragments.is_empty()
            || flow.grant == SendGrant::Requested && !can_send;
        if needs_tick && !std::mem::replace(&mut flow.scheduled.for_tick, true) {
            self.ticking.push(flow.id);
            if self.next_tick.is_none() {
                self.next_tick = Some(now + TICK);
                self.queue.wake_transport();
            }
        }
    }

    /// Grants `flow` capacity at once if that delays no other flow, and otherwise queues it.
    pub fn request_capacity(&mut self, now: Instant, flow: &mut SessionFlow) {
        flow.grant = SendGrant::Requested;
        if flow.sparse && self.space(TrafficClass::Express) > 0 {
            self.grant(now, flow, TrafficClass::Express);
        } else if self.ready.is_empty() && self.space(TrafficClass::Bulk) > 0 {
            self.grant(now, flow, TrafficClass::Bulk);
        }
        if flow.grant == SendGrant::Requested {
            self.reschedule(now, flow);
        }
    }

    /// Takes back the flow's grant, and returns it.
    pub fn return_grant(&mut self, flow: &mut SessionFlow) -> Option<Grant> {
        let SendGrant::Granted(grant) = std::mem::replace(&mut flow.grant, SendGrant::Idle) else {
            return None;
        };
        self.granted[grant.class as usize] -= grant.bytes;
        if !self.ready.is_empty() {
            self.queue.wake_transport();
        }
        Some(grant)
    }

    /// Sends the flow's next segment, if its credit allows one.
    pub fn send_segment(&mut self, now: Instant, flow: &mut SessionFlow, class: TrafficClass) {
        if let Some(StreamSegment { offset, data, fin }) = flow.sender.next_segment() {
            let ack_now = flow.sender.buffered() >= self.send_allowance(now, flow) / 2;
            let is_incomplete = fin && flow.local_truncated;
            let body = FlowFrame::Data { offset, fin, is_incomplete, ack_now, payload: data };
            self.queue.send(class, flow.id, body);
        }
    }

    fn send_credit(&mut self, flow: &mut SessionFlow) {
        if let Some(credit) = flow.receiver.next_credit() {
            self.queue.send_control(flow.id, credit.into());
        }
    }

    pub fn receive_allowance(&self, now: Instant, flow: &SessionFlow) -> usize {
        if !flow.may_hold_data(&self.budget) {
            return 0;
        }
        self.budget.allowance(flow.receiver.memory_demand(now, self.queue.stats.rtt))
    }

    /// Moves queued frames to `out`, and refills the queue from the flows that are ready.
    pub fn transmit(
        &mut self,
        cx: &Context<'_>,
        DriveContext { now, stats, capacity }: DriveContext,
        flows: &mut FlowMap,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, ProtocolViolation> {
        self.queue.clear_waker();
        self.queue.stats = stats;
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.tick(now, flows);
        }
        while let Some(id) = self.credits.pop() {
            if let Some(flow) = flows.get_mut(&id) {
                flow.scheduled.for_credit = false;
                self.send_credit(flow);
            }
        }
        self.queue.drain(capacity, out)?;
        self.serve_ready(now, flows);
        self.queue.set_waker(cx);
        let blocked = !self.queue.is_empty() || !self.credits.is_empty();
        Ok(SendStatus {
            blocked,
            idle: !blocked && self.granted == [0; 2],
            wake_at: self.next_tick,
        })
    }

    fn tick(&mut self, now: Instant, flows: &mut FlowMap) {
        for id in std::mem::take(&mut self.ticking) {
            if let Some(flow) = flows.get_mut(&id) {
                flow.scheduled.for_tick = false;
                flow.fragments.expire(now);
                self.send_credit(flow);
                self.reschedule(now, flow);
            }
        }
    }

    fn serve_ready(&mut self, now: Instant, flows: &mut FlowMap) {
        while self.space(TrafficClass::Bulk) > 0
            && let Some(id) = self.ready.pop_front()
        {
            let Some(flow) = flows.get_mut(&id) else { continue };
            flow.scheduled.for_send = false;
            if flow.sender.has_segment() {
                self.send_segment(now, flow, TrafficClass::Bulk);
            } else if flow.grant == SendGrant::Requested {
                self.grant(now, flow, TrafficClass::Bulk);
                flow.wake();
            }
            self.reschedule(now, flow);
        }
    }

    fn grant(&mut self, now: Instant, flow: &mut SessionFlow, class: TrafficClass) {
        // Every waiting flow should be served within about 50 ms.
        let share = (self.queue.stats.rate * 0.05) as usize / (self.ready.len() + 1);
        let length =
            if class == TrafficClass::Express { MIN_QUANTUM } else { share.max(MIN_QUANTUM) };
        let bytes = self.capacity(now, flow).min(self.queue.quantum()).min(length);
        if bytes > 0 {
            self.granted[class as usize] += bytes;
            flow.grant = SendGrant::Granted(Grant { class, bytes });
        }
    }

    /// How much more the flow may read, by its credit and its share of memory.
    fn capacity(&self, now: Instant, flow: &SessionFlow) -> usize {
        let capacity = flow.sender.capacity(self.send_allowance(now, flow));
        let is_worth_it = capacity >= MIN_CAPACITY || flow.sender.buffered() == 0;
        if is_worth_it && !flow.sender.has_segment() { capacity } else { 0 }
    }

    fn send_allowance(&self, now: Instant, flow: &SessionFlow) -> usize {
        self.budget.allowance(flow.sender.memory_demand(now, self.hold_time(flow)))
    }

    pub fn hold_time(&self, flow: &SessionFlow) -> Duration {
        flow.sender.hold_time(self.queue.stats.rtt, self.queue.stats.loss)
    }

    fn space(&self, class: TrafficClass) -> usize {
        self.queue.space(class).saturating_sub(self.granted[class as usize])
    }
}
