//! Moves a session off a path that has failed. Whatever that path had taken may be lost, so every
//! frame that still matters is sent again. The peer accepts repeated frames from any path, so it
//! needs no warning, and each direction moves on its own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use farspan_model::{CloseCode, Party};

use super::{MAX_FLOWS, PathAssignment, Session, SessionState};
use crate::proto::frame::FlowFrame;

/// A frame has surely arrived if its path is still alive this long after taking it.
const CLOSE_FRAME_TTL: Duration = Duration::from_secs(5);

/// This is longer than a peer waits for a path, after which it would have repeated its OPEN.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Beyond this many, a reset is kept without its detail, whose length the peer can choose.
const MAX_DETAILED: usize = 256;
/// The most bytes of one detail, which may name a target and a service.
const DETAIL_SIZE: usize = 2 << 10;

/// The last frame of each flow that has recently ended here. If that frame were lost, the flow
/// would stay open at the peer.
#[derive(Default)]
pub(super) struct CloseFrames(VecDeque<CloseFrame>);

struct CloseFrame {
    sent: Instant,
    id: u64,
    body: FlowFrame,
}

pub(super) struct AwaitingOpen {
    since: Instant,
    id: u64,
}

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
        self.0.push_back(CloseFrame { sent: Instant::now(), id, body });
    }

    /// An upper bound on the memory that the frames take.
    pub fn size(&self) -> usize {
        self.0.len() * size_of::<CloseFrame>() + self.0.len().min(MAX_DETAILED) * DETAIL_SIZE
    }
}

impl Session {
    /// Sets the paths that the session may send on, the best first.
    pub fn assign_paths(&self, assignments: Vec<PathAssignment>) {
        let mut state = self.state.lock();
        if !state.paths.is_assigned(&assignments) {
            let lost = state.paths.assign(assignments);
            state.on_paths_changed(&lost);
        }
    }

    /// Notes that one of the connections of `path` has closed, with frames in it if `has_lost`.
    pub fn on_connection_closed(&self, path: u64, has_lost: bool) {
        self.state.lock().on_paths_changed(has_lost.then_some(path).as_slice());
    }

    /// Notes that the current path is alive, and expires what has waited for that.
    pub fn on_alive(&self, now: Instant) {
        let state = &mut *self.state.lock();
        if state.last_outage_check.take().is_some() {
            state.flows.values_mut().for_each(|flow| flow.undelivered_since = None);
        }
        if !state.lost_paths.is_empty() {
            return;
        }
        let frames = &mut state.close_frames.0;
        frames.drain(..frames.partition_point(|frame| frame.sent + CLOSE_FRAME_TTL < now));
        frames.shrink_to(2 * frames.len());
        while let Some(&AwaitingOpen { since, id }) = state.awaiting_open.front()
            && since + OPEN_TIMEOUT < now
        {
            state.awaiting_open.pop_front();
            if state.flows.get(&id).is_some_and(|flow| !flow.is_opened) {
                state.remove(id);
                let close_reason = CloseCode::TrunkLost
                    .by(Party::Node)
                    .with_detail("that node knows no such flow");
                let reset = FlowFrame::Reset { close_reason, refused: false };
                state.scheduler.queue.send_control(id, reset);
            }
        }
    }
}

impl SessionState {
    /// Has every connection look again, and notes the paths whose frames may be `lost`.
    pub(super) fn on_paths_changed(&mut self, lost: &[u64]) {
        self.scheduler.queue.wakers.wake_all();
        self.lost_paths.retain(|path| !lost.contains(path));
        self.lost_paths.extend(lost);
    }

    /// Repeats what the lost paths may have held. That takes a frame for each flow, so it waits until
    /// an earlier repetition has left, and then covers all failures since.
    pub(super) fn repeat_lost_frames(&mut self, now: Instant) {
        let Self { flows, scheduler, close_frames, next_flow, lost_paths, .. } = self;
        if lost_paths.is_empty() || scheduler.queue.backlog() > scheduler.queue.depth() {
            return;
        }
        let lost = std::mem::take(lost_paths);
        for flow in flows.values_mut().filter(|flow| flow.reset.is_none()) {
            if let Some(open) = &flow.open {
                scheduler.queue.send_control(flow.id, FlowFrame::Open(open.clone()));
            } else if flow.is_connected && flow.id % 2 != *next_flow % 2 {
                scheduler.queue.send_control(flow.id, FlowFrame::Connected);
            }
            scheduler.queue.send_control(flow.id, flow.receiver.full_credit().into());
            lost.iter().for_each(|&path| flow.sender.on_path_lost(path));
            scheduler.reschedule(now, flow);
        }
        for CloseFrame { sent, id, body } in &mut close_frames.0 {
            scheduler.queue.send_control(*id, body.clone());
            *sent = now;
        }
    }

    pub(super) fn await_open(&mut self, now: Instant, id: u64) {
        if self.awaiting_open.len() >= 2 * MAX_FLOWS {
            self.awaiting_open
                .retain(|entry| self.flows.get(&entry.id).is_some_and(|flow| !flow.is_opened));
        }
        self.awaiting_open.push_back(AwaitingOpen { since: now, id });
    }
}
