//! Moving to another carrier. Whatever the last one had taken may be lost, so all that still matters
//! is said again. Every frame may be repeated, and so the peer needs no warning, and each direction
//! moves on its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, NodeName, Party};

use super::{MAX_FLOWS, Session, State};
use crate::proto::frame::FlowFrame;

/// A frame has surely arrived if its carrier still works this long after taking it.
const CLOSE_FRAME_TTL: Duration = Duration::from_secs(5);

/// Longer than a peer waits for a way, after which it would have said its OPEN again.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Past this many, a farewell is kept without its words, whose length the peer can choose.
const MAX_DETAILED: usize = 256;
/// What the words of one may take, with a target and a service's name in them.
const DETAIL_SIZE: usize = 2 << 10;

/// The last frame of each flow that has lately ended here, without which it would linger there.
#[derive(Default)]
pub(super) struct CloseFrames(VecDeque<(Instant, u64, FlowFrame)>);

impl CloseFrames {
    pub fn push(&mut self, id: u64, mut body: FlowFrame) {
        if let FlowFrame::Reset { close_reason, .. } = &mut body
            && self.0.len() >= MAX_DETAILED
        {
            close_reason.detail = None;
        }
        if self.0.len() == 2 * MAX_FLOWS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), id, body));
    }

    /// The most bytes that they take.
    pub fn size(&self) -> usize {
        self.0.len() * size_of::<(Instant, u64, FlowFrame)>()
            + self.0.len().min(MAX_DETAILED) * DETAIL_SIZE
    }
}

impl Session {
    /// From now on only the carrier `way` may load. The caller wakes it.
    pub fn migrate(&self, path: u64, via: &Arc<[NodeName]>) {
        let now = Instant::now();
        let state = &mut *self.state.lock();
        (state.path_id, state.via) = (path, (!via.is_empty()).then(|| via.clone()));
        let State { flows, scheduler, close_frames, next_flow, .. } = state;
        for flow in flows.values_mut().filter(|flow| flow.reset.is_none()) {
            if let Some(open) = &flow.open {
                scheduler.queue.send_control(flow.id, FlowFrame::Open(open.clone()));
            } else if flow.is_connected && flow.id % 2 != *next_flow % 2 {
                scheduler.queue.send_control(flow.id, FlowFrame::Connected);
            }
            scheduler
                .queue
                .send_control(flow.id, super::schedule::credit_frame(flow.receiver.full_credit()));
            flow.sender.rewind();
            scheduler.reschedule(now, flow);
        }
        for (sent, id, body) in &mut close_frames.0 {
            scheduler.queue.send_control(*id, body.clone());
            *sent = now;
        }
    }

    /// Notes that its carrier works.
    pub fn on_alive(&self, now: Instant) {
        let state = &mut *self.state.lock();
        let farewells = &mut state.close_frames.0;
        farewells.drain(..farewells.partition_point(|(sent, ..)| *sent + CLOSE_FRAME_TTL < now));
        farewells.shrink_to(2 * farewells.len());
        while let Some(&(_, id)) =
            state.awaiting_open.front().filter(|(since, _)| *since + OPEN_TIMEOUT < now)
        {
            state.awaiting_open.pop_front();
            if state.flows.get(&id).is_some_and(|flow| !flow.is_opened) {
                state.remove(id);
                let close_reason = CloseReason::new(CloseCode::TrunkLost, Party::Node)
                    .with_detail("that node knows no such flow");
                state
                    .scheduler
                    .queue
                    .send_control(id, FlowFrame::Reset { close_reason, refused: false });
            }
        }
    }

    /// Resets every flow. The peer learns of it if a carrier comes back.
    pub fn reset_flows(&self, why: &str) {
        let close_reason = self.path_lost(why);
        let state = &mut *self.state.lock();
        let told = CloseReason::new(close_reason.code, Party::Node);
        for id in state
            .flows
            .values()
            .filter(|flow| flow.reset.is_none())
            .map(|flow| flow.id)
            .collect::<Vec<_>>()
        {
            match state.flows.get_mut(&id) {
                Some(flow) if flow.is_opened => flow.on_reset(close_reason.clone()),
                _ => _ = state.remove(id),
            }
            let reset = FlowFrame::Reset { close_reason: told.clone(), refused: false };
            state.scheduler.queue.send_control(id, reset.clone());
            state.close_frames.push(id, reset);
        }
    }
}

impl State {
    pub(super) fn await_open(&mut self, now: Instant, id: u64) {
        if self.awaiting_open.len() >= 2 * MAX_FLOWS {
            self.awaiting_open
                .retain(|(_, id)| self.flows.get(id).is_some_and(|flow| !flow.is_opened));
        }
        self.awaiting_open.push_back((now, id));
    }
}
