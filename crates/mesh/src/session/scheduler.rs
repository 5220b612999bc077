//! Decides which flow may read next, when credit is sent, and what is shed when memory is short.
//!
//! Every change to a flow ends with [`FlowScheduler::reschedule`], which puts the flow on the lists
//! that it belongs on. An idle flow is on none, and costs no time.

use std::collections::{HashMap, VecDeque};
use std::task::Context;
use std::time::{Duration, Instant};

use farspan_flow::Budget;
use farspan_quic::{PathStats, SendStatus};

use super::flow::{Grant, QUEUED_CLASSES, SendGrant, SessionFlow};
use super::send_queue::{Eligibility, SendQueue};
use crate::proto::frame::{FlowFrame, TrafficClass};
use crate::proto::stream::{CreditUrgency, StreamSegment};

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
    /// For each of [`QUEUED_CLASSES`], the flows that have something to send, in their order.
    ready: [VecDeque<u64>; 2],
    /// The bytes that flows have been granted and have not sent yet, indexed by [`TrafficClass`].
    granted: [usize; 3],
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
            ready: Default::default(),
            granted: [0; 3],
            credits: Vec::new(),
            ticking: Vec::new(),
            next_tick: None,
        }
    }

    pub fn reschedule(&mut self, now: Instant, flow: &mut SessionFlow) {
        let allowance = self.receive_allowance(now, flow);
        flow.receiver.shed(allowance);
        let messages = flow.messages.as_ref().map_or(0, |queues| queues.size());
        flow.received.set(flow.receiver.buffered() + messages);
        if flow.receiver.is_starved() || flow.receiver.has_gap() {
            flow.receiver.extend_credit(allowance);
        }
        flow.receiver.revoke_unused_credit(now, self.queue.stats.rtt);
        let urgency = flow.receiver.urgency();
        if urgency == CreditUrgency::Now && !std::mem::replace(&mut flow.scheduled.for_credit, true)
        {
            self.credits.push(flow.id);
            self.queue.wakers.wake_lead();
        }
        let can_send = flow.sender.has_segment()
            || flow.grant == SendGrant::Requested && self.capacity(now, flow) > 0;
        for (index, class) in QUEUED_CLASSES.into_iter().enumerate() {
            let has_message = flow.messages.as_ref().is_some_and(|queues| queues.is_waiting(index));
            let is_ready = has_message || can_send && flow.queued_class() == class;
            if is_ready && !std::mem::replace(&mut flow.scheduled.for_send[index], true) {
                self.ready[index].push_back(flow.id);
                if self.space(class) > 0 {
                    self.queue.wakers.wake_for_bulk();
                }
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
                self.queue.wakers.wake_lead();
            }
        }
    }

    /// Grants `flow` capacity at once if that delays no other flow, and otherwise queues it.
    pub fn request_capacity(&mut self, now: Instant, flow: &mut SessionFlow) {
        flow.grant = SendGrant::Requested;
        if flow.sparse && flow.sender.buffered() == 0 {
            flow.transfer_size = 0;
        }
        let class = flow.queued_class();
        if flow.is_interactive() && self.has_turn(TrafficClass::Express) {
            self.grant(now, flow, TrafficClass::Express);
        } else if self.has_turn(class) {
            self.grant(now, flow, class);
        }
        if flow.grant == SendGrant::Requested {
            self.reschedule(now, flow);
        }
    }

    /// Whether a frame of `class` can be queued now without passing a flow that waits.
    pub fn has_turn(&self, class: TrafficClass) -> bool {
        let mut lists = QUEUED_CLASSES.iter().zip(&self.ready);
        self.space(class) > 0 && lists.all(|(&other, ready)| other != class || ready.is_empty())
    }

    /// Takes back the flow's grant, and returns it.
    pub fn return_grant(&mut self, flow: &mut SessionFlow) -> Option<Grant> {
        let SendGrant::Granted(grant) = std::mem::replace(&mut flow.grant, SendGrant::Idle) else {
            return None;
        };
        self.granted[grant.class as usize] -= grant.bytes;
        if self.waiting_flows() > 0 {
            self.queue.wakers.wake_for_bulk();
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

    /// Revisits the flows that wait for the tick, and queues the credits that are due.
    pub fn run_timers(&mut self, now: Instant, flows: &mut FlowMap) {
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.tick(now, flows);
        }
        while let Some(id) = self.credits.pop() {
            if let Some(flow) = flows.get_mut(&id) {
                flow.scheduled.for_credit = false;
                self.send_credit(flow);
            }
        }
    }

    /// Whether bulk data waits for the paths.
    pub fn has_backlog(&self) -> bool {
        self.queue.has_bulk() || self.waiting_flows() > 0
    }

    /// Wakes another connection, if the one that has run has left bulk data.
    pub fn pass_on_bulk(&mut self) {
        let mut lists = QUEUED_CLASSES.iter().zip(&self.ready);
        let can_serve = lists.any(|(&class, ready)| !ready.is_empty() && self.space(class) > 0);
        if self.queue.has_bulk() || can_serve {
            self.queue.wakers.wake_for_bulk();
        }
    }

    /// Ends a connection's poll. One that is not blocked is woken when there is more for it.
    pub fn wait(&mut self, cx: &Context<'_>, eligible: Eligibility) -> SendStatus {
        self.pass_on_bulk();
        let has_bulk = self.queue.has_bulk();
        let has_urgent = eligible.urgent && (self.queue.has_urgent() || !self.credits.is_empty());
        if eligible.urgent {
            self.queue.wakers.lead = Some(cx.waker().clone());
        }
        if eligible.bulk && !has_bulk {
            self.queue.wakers.wait_for_bulk(cx.waker());
        }
        SendStatus {
            blocked: has_urgent || eligible.bulk && has_bulk,
            idle: !has_urgent && !has_bulk && self.granted == [0; 3],
            wake_at: self.next_tick.filter(|_| eligible.urgent),
        }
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

    /// Refills the queue from the flows that are ready.
    pub fn serve_ready(&mut self, now: Instant, flows: &mut FlowMap) {
        for (index, class) in QUEUED_CLASSES.into_iter().enumerate() {
            while self.space(class) > 0
                && let Some(id) = self.ready[index].pop_front()
            {
                let Some(flow) = flows.get_mut(&id) else { continue };
                flow.scheduled.for_send[index] = false;
                if let Some(message) = flow.next_message(index, self.queue.depth()) {
                    self.queue.send(class, id, FlowFrame::Message(message));
                } else if flow.sender.has_segment() {
                    self.send_segment(now, flow, class);
                } else if flow.grant == SendGrant::Requested {
                    self.grant(now, flow, class);
                    flow.wake();
                }
                self.reschedule(now, flow);
            }
        }
    }

    fn waiting_flows(&self) -> usize {
        self.ready.iter().map(VecDeque::len).sum()
    }

    fn grant(&mut self, now: Instant, flow: &mut SessionFlow, class: TrafficClass) {
        // Every waiting flow should be served within about 50 ms.
        let share = (self.queue.stats.rate * 0.05) as usize / (self.waiting_flows() + 1);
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
