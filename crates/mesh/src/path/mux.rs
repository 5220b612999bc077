//! Shares one transport among a path's control frames, its session and its hop session.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_model::codec::Message;
use farspan_quic::{DriveContext, SendStatus};

use super::{PathState, PeerPath};
use crate::MeshMember;
use crate::proto::frame::{ControlFrame, HOP_PREFIX, TrunkFrame};
use crate::transport::{Multiplexer, MuxError, Outgoing, STALLED};

/// Gossip is batched for this long, so that a flapping advertisement is flooded less often.
const GOSSIP_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct PathMux<'a> {
    pub path: &'a PeerPath,
    /// The member handles the control frames that arrive.
    pub member: &'a MeshMember,
}

impl Multiplexer for PathMux<'_> {
    fn receive(&self, now: Instant, messages: &mut Vec<Bytes>) -> Result<(), MuxError> {
        let Self { path, member } = *self;
        let control: Vec<_> =
            messages.extract_if(.., |message| TrunkFrame::is_control(message)).collect();
        if let Some(hop) = &path.hop_session
            && !messages.is_empty()
        {
            hop.receive(now, messages.extract_if(.., |message| message.starts_with(HOP_PREFIX)))?;
        }
        if !messages.is_empty() {
            path.state.lock().last_used = now;
            path.session.receive(now, messages.drain(..))?;
        }
        for mut message in control {
            while let Some(frame) = TrunkFrame::decode(&mut message)? {
                path.state.lock().check_open()?;
                if let TrunkFrame::Control(frame) = frame {
                    member.handle_control(now, path, frame)?;
                }
            }
        }
        Ok(())
    }

    fn transmit(
        &self,
        cx: &mut Context<'_>,
        DriveContext { now, stats, mut capacity }: DriveContext,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, MuxError> {
        let path = self.path;
        let queued_before = out.len();
        let state = &mut *path.state.lock();
        state.check_open()?;
        state.stats = stats;
        state.waker = Some(cx.waker().clone());
        state.min_rtt.add(now, stats.rtt);
        state.liveness.on_ack(stats.last_ack);
        let mut status = state.transmit_control(now, &mut capacity, out);

        let mut sessions = [Some(&path.session), path.hop_session.as_ref()];
        sessions.rotate_left(state.is_hop_first.into());
        for session in sessions.into_iter().flatten() {
            let start = out.len();
            let context = DriveContext { now, stats, capacity };
            status = status.merge(session.transmit(path.id, cx, context, out)?);
            let used = out.range(start..).map(Outgoing::size).sum::<usize>() as i64;
            // The session that uses up the capacity goes second in the next poll.
            if capacity > 0 && used >= capacity {
                state.is_hop_first = Arc::ptr_eq(session, &path.session);
            }
            capacity = capacity.saturating_sub(used);
        }

        if out.len() > queued_before {
            state.liveness.on_sent(now);
        }
        // Pings would pile up in a stalled transport. They count as sent, so the path times out.
        if state.liveness.take_ping(now) && capacity != STALLED {
            out.push_back(Outgoing::Datagram(ControlFrame::Ping.encode()));
        }
        Ok(status
            .merge(SendStatus { wake_at: Some(state.liveness.next_ping()), ..SendStatus::IDLE }))
    }
}

impl PathState {
    fn check_open(&self) -> Result<(), MuxError> {
        self.closed.clone().map_or(Ok(()), |reason| Err(MuxError::Closed(reason)))
    }

    fn transmit_control(
        &mut self,
        now: Instant,
        capacity: &mut i64,
        out: &mut VecDeque<Outgoing>,
    ) -> SendStatus {
        out.extend(self.announcements.drain(..).map(|frame| Outgoing::message(frame.encode())));
        if self.gossip.is_empty() {
            return SendStatus::IDLE;
        } else if now < self.next_gossip {
            return SendStatus { wake_at: Some(self.next_gossip), ..SendStatus::IDLE };
        }
        while *capacity > 0
            && let Some((_, frame)) = self.gossip.pop_first()
        {
            let message = Outgoing::message(frame.encode());
            *capacity -= message.size() as i64;
            out.push_back(message);
        }
        if !self.gossip.is_empty() {
            return SendStatus { blocked: true, idle: false, wake_at: None };
        }
        self.next_gossip = now + GOSSIP_INTERVAL;
        SendStatus::IDLE
    }
}
