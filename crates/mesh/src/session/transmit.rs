//! Hands a session's frames to whichever of its connections has the capacity for them.

use std::collections::VecDeque;
use std::task::Context;

use farspan_quic::{DriveContext, SendStatus};

use super::send_queue::{Drained, Eligibility};
use super::{PathSender, Session, SessionState};
use crate::transport::{MuxError, Outgoing};

impl Session {
    /// Adds the queued frames that suit `sender` to `out`. The statistics in `context` are those of
    /// its whole path.
    pub fn transmit(
        &self,
        sender: PathSender,
        cx: &Context<'_>,
        DriveContext { now, stats, capacity }: DriveContext,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, MuxError> {
        let state = &mut *self.state.lock();
        state.scheduler.queue.wakers.remove(cx.waker());
        if let Some(lost) = state.paths.update(sender, stats) {
            state.on_paths_changed(&lost);
        }
        let is_lead = state.paths.lead().is_some_and(|lead| lead.id == sender.path);
        if is_lead {
            state.repeat_lost_frames(now);
        }
        let has_lost_frames = !state.lost_paths.is_empty();
        let SessionState { paths, scheduler, flows, .. } = state;
        scheduler.queue.stats = paths.combined_stats().unwrap_or(stats);

        let is_in_use = paths.get(sender.path).is_some_and(|path| path.is_in_use);
        let bulk_start = match is_lead {
            true => Some(now),
            false => paths.bulk_start(now, sender.path).filter(|_| is_in_use),
        };
        if bulk_start.is_none_or(|start| start > now) {
            scheduler.queue.wakers.park(cx.waker());
            scheduler.pass_on_bulk();
            return Ok(SendStatus { wake_at: bulk_start, ..SendStatus::IDLE });
        }

        let eligible = Eligibility { urgent: is_lead && sender.is_first, bulk: sender.takes_bulk };
        if eligible.urgent {
            scheduler.run_timers(now, flows);
        }
        let mut sent = 0;
        scheduler.queue.drain(capacity, eligible, |Drained { outgoing, segment }| {
            if let Some(segment) = segment
                && let Some(flow) = flows.get_mut(&segment.flow)
            {
                flow.sender.on_sent(segment.range, sender.path);
            }
            sent += outgoing.size();
            out.push_back(outgoing);
        })?;
        paths.get_mut(sender.path).into_iter().for_each(|path| path.on_sent(sent));
        if eligible.bulk && paths.set_backlog(now, scheduler.has_backlog()) {
            scheduler.queue.wakers.wake_parked();
        }
        scheduler.serve_ready(now, flows);
        if !eligible.urgent {
            // This connection's path may become the lead.
            scheduler.queue.wakers.park(cx.waker());
        }
        let status = scheduler.wait(cx, eligible);
        Ok(SendStatus { blocked: status.blocked || eligible.urgent && has_lost_frames, ..status })
    }
}
