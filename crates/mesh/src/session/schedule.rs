//! Which flow may read next, when credit goes out, and what gives way when memory is short.
//!
//! Whatever changes a flow ends with [`Schedule::review`], which puts it on the lists that it now
//! belongs on. A flow that needs nothing is on none, and costs no time.

use std::collections::{HashMap, VecDeque};
use std::task::Context;
use std::time::{Duration, Instant};

use farspan_flow::Budget;
use farspan_logic::stream::{Credit, Segment, Urgency};
use farspan_transport::carrier::{Loaded, Parcel, Path};
use farspan_wire::trunk::Body;

use super::flow::{Flow, Turn};
use super::outbox::{Lane, Outbox};

/// How often flows that wait for memory, hold some, or owe a lazy credit are looked at again.
const TICK: Duration = Duration::from_millis(25);
/// The most that a sparse flow sends without queueing. Turns shrink to this when many flows wait.
const SHORT_TURN: usize = 16 << 10;
/// A flow with data under way waits until it has this much room, to keep its segments large.
const MIN_ROOM: usize = 4 << 10;

type Flows = HashMap<u64, Box<Flow>>;

pub(super) struct Schedule {
    pub budget: Budget,
    pub outbox: Outbox,
    /// Flows that have something to send, in the order in which they will.
    turns: VecDeque<u64>,
    /// Room that flows have been given and have not filled yet, by lane.
    granted: [usize; 2],
    credits: Vec<u64>,
    ticking: Vec<u64>,
    next_tick: Option<Instant>,
}

impl Schedule {
    pub fn new(budget: Budget, path: Path, mark: &'static [u8]) -> Self {
        let (turns, granted, credits, ticking, next_tick) = Default::default();
        Self {
            outbox: Outbox::new(&budget, path, mark),
            budget,
            turns,
            granted,
            credits,
            ticking,
            next_tick,
        }
    }

    pub fn review(&mut self, now: Instant, flow: &mut Flow) {
        let allowance = self.receive_allowance(now, flow);
        flow.receiver.shed(allowance);
        flow.received.set(flow.receiver.held());
        if flow.receiver.is_starved() || flow.receiver.has_gap() {
            flow.receiver.extend_credit(allowance);
        }
        let urgency = flow.receiver.urgency();
        if urgency == Urgency::Now && !std::mem::replace(&mut flow.listed.for_credit, true) {
            self.credits.push(flow.id);
            self.outbox.wake_carrier();
        }
        let can_send =
            flow.sender.has_segment() || flow.turn == Turn::Wanted && self.room(now, flow) > 0;
        if can_send && !std::mem::replace(&mut flow.listed.for_turn, true) {
            self.turns.push_back(flow.id);
            if self.space(Lane::Bulk) > 0 {
                self.outbox.wake_carrier();
            }
        }
        let needs_tick = urgency == Urgency::Soon
            || flow.receiver.held() > 0
            || flow.receiver.is_starved()
            || !flow.fragments.is_empty()
            || flow.turn == Turn::Wanted && !can_send;
        if needs_tick && !std::mem::replace(&mut flow.listed.for_tick, true) {
            self.ticking.push(flow.id);
            if self.next_tick.is_none() {
                self.next_tick = Some(now + TICK);
                self.outbox.wake_carrier();
            }
        }
    }

    /// Grants `flow` room at once if nobody else is kept waiting by that, and else queues it.
    pub fn request_room(&mut self, now: Instant, flow: &mut Flow) {
        flow.turn = Turn::Wanted;
        if flow.sparse && self.space(Lane::Express) > 0 {
            self.grant(now, flow, Lane::Express);
        } else if self.turns.is_empty() && self.space(Lane::Bulk) > 0 {
            self.grant(now, flow, Lane::Bulk);
        }
        if flow.turn == Turn::Wanted {
            self.review(now, flow);
        }
    }

    /// Ends the flow's turn, and returns what it had been granted.
    pub fn return_grant(&mut self, flow: &mut Flow) -> Option<(Lane, usize)> {
        let Turn::Granted(lane, bytes) = std::mem::replace(&mut flow.turn, Turn::Idle) else {
            return None;
        };
        self.granted[lane as usize] -= bytes;
        if !self.turns.is_empty() {
            self.outbox.wake_carrier();
        }
        Some((lane, bytes))
    }

    /// Sends the flow's next segment, if its credit allows one.
    pub fn send_segment(&mut self, now: Instant, flow: &mut Flow, lane: Lane) {
        if let Some(Segment { offset, data, fin }) = flow.sender.next_segment() {
            let ack_now = flow.sender.held() >= self.send_allowance(now, flow) / 2;
            let is_incomplete = fin && flow.omits_farewell;
            let body = Body::Data { offset, fin, is_incomplete, ack_now, payload: data };
            self.outbox.send(lane, flow.id, body);
        }
    }

    fn send_credit(&mut self, flow: &mut Flow) {
        if let Some(credit) = flow.receiver.next_credit() {
            self.outbox.send_control(flow.id, credit_frame(credit));
        }
    }

    pub fn receive_allowance(&self, now: Instant, flow: &Flow) -> usize {
        if !flow.may_hold_data(&self.budget) {
            return 0;
        }
        self.budget.allowance(flow.receiver.need(now, self.outbox.path.rtt))
    }

    /// One turn of the carrier.
    pub fn load(
        &mut self,
        cx: &Context<'_>,
        now: Instant,
        flows: &mut Flows,
        path: Path,
        room: i64,
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String> {
        self.outbox.unwatch();
        self.outbox.path = path;
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.tick(now, flows);
        }
        while let Some(id) = self.credits.pop() {
            if let Some(flow) = flows.get_mut(&id) {
                flow.listed.for_credit = false;
                self.send_credit(flow);
            }
        }
        self.outbox.drain(room, out)?;
        self.serve_turns(now, flows);
        self.outbox.watch(cx);
        let waiting = !self.outbox.is_empty() || !self.credits.is_empty();
        Ok(Loaded { waiting, idle: !waiting && self.granted == [0; 2], wake_at: self.next_tick })
    }

    fn tick(&mut self, now: Instant, flows: &mut Flows) {
        for id in std::mem::take(&mut self.ticking) {
            if let Some(flow) = flows.get_mut(&id) {
                flow.listed.for_tick = false;
                flow.fragments.expire(now);
                self.send_credit(flow);
                self.review(now, flow);
            }
        }
    }

    fn serve_turns(&mut self, now: Instant, flows: &mut Flows) {
        while self.space(Lane::Bulk) > 0
            && let Some(id) = self.turns.pop_front()
        {
            let Some(flow) = flows.get_mut(&id) else { continue };
            flow.listed.for_turn = false;
            if flow.sender.has_segment() {
                self.send_segment(now, flow, Lane::Bulk);
            } else if flow.turn == Turn::Wanted {
                self.grant(now, flow, Lane::Bulk);
                flow.wake();
            }
            self.review(now, flow);
        }
    }

    fn grant(&mut self, now: Instant, flow: &mut Flow, lane: Lane) {
        // All waiting flows should get a turn within about 50 ms.
        let share = (self.outbox.path.rate * 0.05) as usize / (self.turns.len() + 1);
        let length = if lane == Lane::Express { SHORT_TURN } else { share.max(SHORT_TURN) };
        let bytes = self.room(now, flow).min(self.outbox.quantum()).min(length);
        if bytes > 0 {
            self.granted[lane as usize] += bytes;
            flow.turn = Turn::Granted(lane, bytes);
        }
    }

    /// How much more the flow may read, by its credit and its share of memory.
    fn room(&self, now: Instant, flow: &Flow) -> usize {
        let room = flow.sender.room(self.send_allowance(now, flow));
        let is_worth_it = room >= MIN_ROOM || flow.sender.held() == 0;
        if is_worth_it && !flow.sender.has_segment() { room } else { 0 }
    }

    fn send_allowance(&self, now: Instant, flow: &Flow) -> usize {
        self.budget.allowance(flow.sender.need(now, self.stay(flow)))
    }

    pub fn stay(&self, flow: &Flow) -> Duration {
        flow.sender.stay(self.outbox.path.rtt, self.outbox.path.loss)
    }

    fn space(&self, lane: Lane) -> usize {
        self.outbox.space(lane).saturating_sub(self.granted[lane as usize])
    }
}

pub(super) fn credit_frame(Credit { serial, delivered, limit, resend }: Credit) -> Body {
    Body::Credit { serial, delivered, limit, resend }
}
