//! Moving to another carrier. Whatever the last one had taken may be lost, so all that still matters
//! is said again. Every frame may be repeated, and so the peer needs no warning, and each direction
//! moves on its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_wire::trunk::Body;

use super::{MAX_FLOWS, Session, State};

/// A frame has surely arrived if its carrier still works this long after taking it.
const FAREWELL_LIFE: Duration = Duration::from_secs(5);

/// Longer than a peer waits for a way, after which it would have said its OPEN again.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Past this many, a farewell is kept without its words, whose length the peer can choose.
const MAX_DETAILED: usize = 256;
/// What the words of one may take, with a target and a service's name in them.
const DETAIL: usize = 2 << 10;

/// The last frame of each flow that has lately ended here, without which it would linger there.
#[derive(Default)]
pub(super) struct Farewells(VecDeque<(Instant, u64, Body)>);

impl Farewells {
    pub fn push(&mut self, id: u64, mut body: Body) {
        if let Body::Reset { ending, .. } = &mut body
            && self.0.len() >= MAX_DETAILED
        {
            ending.detail = None;
        }
        if self.0.len() == 2 * MAX_FLOWS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), id, body));
    }

    /// The most bytes that they take.
    pub fn size(&self) -> usize {
        self.0.len() * size_of::<(Instant, u64, Body)>() + self.0.len().min(MAX_DETAILED) * DETAIL
    }
}

impl Session {
    /// From now on only the carrier `way` may load. The caller wakes it.
    pub fn move_to(&self, way: u64, via: &Arc<[NodeName]>) {
        let (now, state) = (Instant::now(), &mut *self.state.lock());
        (state.way, state.via) = (way, (!via.is_empty()).then(|| via.clone()));
        let State { flows, schedule, farewells, next_flow, .. } = state;
        for flow in flows.values_mut().filter(|flow| flow.reset.is_none()) {
            if let Some(open) = &flow.open {
                schedule.outbox.send_control(flow.id, Body::Open(open.clone()));
            } else if flow.is_connected && flow.id % 2 != *next_flow % 2 {
                schedule.outbox.send_control(flow.id, Body::Connected);
            }
            schedule
                .outbox
                .send_control(flow.id, super::schedule::credit_frame(flow.receiver.full_credit()));
            flow.sender.rewind();
            schedule.review(now, flow);
        }
        for (sent, id, body) in &mut farewells.0 {
            schedule.outbox.send_control(*id, body.clone());
            *sent = now;
        }
    }

    /// Notes that its carrier works.
    pub fn on_alive(&self, now: Instant) {
        let state = &mut *self.state.lock();
        let farewells = &mut state.farewells.0;
        farewells.drain(..farewells.partition_point(|(sent, ..)| *sent + FAREWELL_LIFE < now));
        farewells.shrink_to(2 * farewells.len());
        while let Some(&(_, id)) =
            state.unopened.front().filter(|(since, _)| *since + OPEN_TIMEOUT < now)
        {
            state.unopened.pop_front();
            if state.flows.get(&id).is_some_and(|flow| !flow.claimed) {
                state.remove(id);
                let ending = Ending::new(Reason::TrunkLost, Party::Node)
                    .because("that node knows no such flow");
                state.schedule.outbox.send_control(id, Body::Reset { ending, refused: false });
            }
        }
    }

    /// Resets every flow. The peer learns of it if a carrier comes back.
    pub fn abandon(&self, why: &str) {
        let (ending, state) = (self.lost(why), &mut *self.state.lock());
        let told = Ending::new(ending.reason, Party::Node);
        for id in state
            .flows
            .values()
            .filter(|flow| flow.reset.is_none())
            .map(|flow| flow.id)
            .collect::<Vec<_>>()
        {
            match state.flows.get_mut(&id) {
                Some(flow) if flow.claimed => flow.on_reset(ending.clone()),
                _ => _ = state.remove(id),
            }
            let reset = Body::Reset { ending: told.clone(), refused: false };
            state.schedule.outbox.send_control(id, reset.clone());
            state.farewells.push(id, reset);
        }
    }
}

impl State {
    pub(super) fn await_open(&mut self, now: Instant, id: u64) {
        if self.unopened.len() >= 2 * MAX_FLOWS {
            self.unopened.retain(|(_, id)| self.flows.get(id).is_some_and(|flow| !flow.claimed));
        }
        self.unopened.push_back((now, id));
    }
}
