//! What becomes of flows while their session has no path. A client's TCP flow waits as a direct
//! connection would. Other flows, such as claims, end soon, so that others can take their place.

use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, Party};

use super::flow::SessionFlow;
use super::{Session, SessionState};
use crate::proto::frame::FlowFrame;

/// How long any other flow waits, and one that has not reached its target yet.
pub(crate) const SHORT_OUTAGE: Duration = Duration::from_secs(30);
/// How long data waits to be delivered. Linux's TCP gives up after about as long (`tcp_retries2`).
const UNDELIVERED_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// How long an idle flow waits. TCP's keepalive finds a vanished peer after about as long.
const IDLE_OUTAGE: Duration = Duration::from_secs(2 * 60 * 60);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Session {
    /// Resets the flows that have waited too long in an outage that began at `since`.
    pub fn on_outage(&self, now: Instant, since: Instant) {
        let state = &mut *self.state.lock();
        if state.last_outage_check.is_some_and(|time| now < time + CHECK_INTERVAL) {
            return;
        }
        state.last_outage_check = Some(now);
        let flows = state.flows.values_mut().filter(|flow| flow.reset.is_none());
        let expired = flows.filter_map(|flow| Some((flow.id, flow.expired_wait(now, since)?)));
        for (id, wait) in expired.collect::<Vec<_>>() {
            state.reset_flow(id, self.path_lost(&format!("none has worked for {wait:?}")));
        }
    }

    /// Resets every flow. The peer learns of that once there is a live path.
    pub fn reset_flows(&self, reason: &str) {
        let close_reason = self.path_lost(reason);
        let state = &mut *self.state.lock();
        let live_flows = state.flows.values().filter(|flow| flow.reset.is_none());
        for id in live_flows.map(|flow| flow.id).collect::<Vec<_>>() {
            state.reset_flow(id, close_reason.clone());
        }
    }

    pub(super) fn path_lost(&self, reason: &str) -> CloseReason {
        CloseCode::TrunkLost
            .by(Party::Peer)
            .with_detail(format_args!("lost the path to {}: {reason}", self.peer))
    }
}

impl SessionState {
    /// Resets a flow at both of its ends.
    pub(super) fn reset_flow(&mut self, id: u64, close_reason: CloseReason) {
        let for_peer = close_reason.code.by(Party::Node);
        match self.flows.get_mut(&id) {
            Some(flow) if flow.is_opened => flow.on_reset(close_reason),
            _ => _ = self.remove(id),
        }
        let reset = FlowFrame::Reset { close_reason: for_peer, refused: false };
        self.scheduler.queue.send_control(id, reset.clone());
        self.close_frames.push(id, reset);
    }
}

impl SessionFlow {
    /// The longest that this flow waits, if that has passed.
    fn expired_wait(&mut self, now: Instant, outage_start: Instant) -> Option<Duration> {
        let is_waiting = self.sender.buffered() > 0;
        let has_ended = self.sender.is_finished() && !self.sender.is_acknowledged();
        let (start, wait) = if !self.outlasts_outages || !self.is_connected {
            (outage_start, SHORT_OUTAGE)
        } else if is_waiting || has_ended {
            (*self.undelivered_since.get_or_insert(now), UNDELIVERED_TIMEOUT)
        } else {
            (outage_start, IDLE_OUTAGE)
        };
        (now > start + wait).then_some(wait)
    }
}
