//! Shares one connection among a path's control frames, its session and its hop session.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_model::codec::Message;
use farspan_quic::{DriveContext, SendStatus};

use super::connections::{BulkShare, FIRST};
use super::{PathState, PeerPath};
use crate::MeshMember;
use crate::proto::frame::{ControlFrame, HOP_PREFIX, TrunkFrame};
use crate::session::{PathSender, Session};
use crate::transport::{Multiplexer, MuxError, Outgoing, STALLED};

/// Gossip is batched for this long, so that a flapping advertisement is flooded less often.
const GOSSIP_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct PathMux<'a> {
    pub path: &'a PeerPath,
    /// The number of the connection within the path.
    pub connection: usize,
    /// The member handles the control frames that arrive.
    pub member: &'a MeshMember,
}

impl Multiplexer for PathMux<'_> {
    fn receive(&self, now: Instant, messages: &mut Vec<Bytes>) -> Result<(), MuxError> {
        let Self { path, member, .. } = *self;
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
        let Self { path, connection: number, .. } = *self;
        let is_first = number == FIRST;
        let state = &mut *path.state.lock();
        state.check_open()?;
        state.connections.update(now, number, stats);
        if state.update_demand(&path.info, now, number)? {
            self.member.mesh.wakeup.notify_one();
        }
        let queued_before = out.len();
        let mut status = SendStatus::IDLE;
        if is_first {
            state.min_rtt.add(now, stats.rtt);
            state.is_stalled = state.stalls_at().is_some_and(|time| now >= time);
            status = state.transmit_control(now, &mut capacity, out);
        }

        let share = state.connections.bulk_share(now, number);
        if let BulkShare::AtMost(bytes) = share {
            capacity = capacity.min(bytes);
        }
        let takes_bulk = matches!(share, BulkShare::AtMost(_));
        let sender =
            PathSender { path: path.id, is_stalled: state.is_stalled, is_first, takes_bulk };
        let context = DriveContext { now, stats: state.connections.stats(), capacity };
        status = status.merge(state.transmit_sessions(path, sender, cx, context, out)?);
        if let bytes @ 1.. = out.range(queued_before..).map(Outgoing::size).sum() {
            state.connections.on_sent(now, number, bytes);
        }

        let mut share_at = None;
        if let BulkShare::NotBefore(time) = state.connections.bulk_share(now, number) {
            share_at = Some(time);
            status.blocked &= is_first;
        }
        let Some(connection) = state.connections.get_mut(number) else { return Ok(status) };
        connection.waker = Some(cx.waker().clone());
        // Pings would pile up in a stalled transport. They count as sent, so the path times out.
        if connection.liveness.take_ping(now) && capacity != STALLED {
            // A circuit times only its messages.
            let ping = if path.is_trunk() { Outgoing::datagram } else { Outgoing::message };
            out.push_back(ping(ControlFrame::Ping.encode()));
        }
        let ping_at = Some(connection.liveness.next_ping());
        let stall_at = state.stalls_at().filter(|&time| is_first && time > now);
        let wake_at = [ping_at, stall_at, share_at].into_iter().flatten().min();
        Ok(status.merge(SendStatus { wake_at, ..SendStatus::IDLE }))
    }
}

impl PathState {
    fn check_open(&self) -> Result<(), MuxError> {
        self.closed.clone().map_or(Ok(()), |reason| Err(MuxError::Closed(reason)))
    }

    fn stalls_at(&self) -> Option<Instant> {
        self.connections.first.liveness.stalls_at(self.min_rtt.get())
    }

    fn transmit_sessions(
        &mut self,
        path: &PeerPath,
        sender: PathSender,
        cx: &Context<'_>,
        mut context: DriveContext,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, MuxError> {
        let mut status = SendStatus::IDLE;
        let mut sessions = [Some(&path.session), path.hop_session.as_ref()];
        sessions.rotate_left(self.is_hop_first.into());
        for session in sessions.into_iter().flatten() {
            let is_hop = !Arc::ptr_eq(session, &path.session);
            // A hop session has no other path to move to, so it is not told of a stall.
            let own_path = PathSender { path: Session::OWN_PATH, is_stalled: false, ..sender };
            let start = out.len();
            let sender = if is_hop { own_path } else { sender };
            status = status.merge(session.transmit(sender, cx, context, out)?);
            let used = out.range(start..).map(Outgoing::size).sum::<usize>() as i64;
            // The session that uses up the capacity goes second in the next poll.
            if context.capacity > 0 && used >= context.capacity {
                self.is_hop_first = !is_hop;
            }
            context.capacity = context.capacity.saturating_sub(used);
        }
        Ok(status)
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
