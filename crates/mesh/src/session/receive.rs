//! Handles flow frames from the peer. An error means that the peer is broken, and closes the path.

use std::time::Instant;

use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_quic::MAX_MESSAGE;

use super::SessionState;
use crate::proto::ProtocolViolation;
use crate::proto::frame::{
    CircuitMessage, FlowFrame, HOP_PREFIX, MAX_HEADER, OpenFrame, TrunkFrame,
};
use crate::proto::requests::kind::outlasts_outages;
use crate::proto::stream::{StreamCredit, StreamSegment};
use crate::transport::MuxError;

/// The most flows that may await their OPEN in one session while memory is under pressure.
const MIN_PENDING: usize = 256;
/// This leaves room for the longest header that the next hop may need.
const MAX_CIRCUIT_MESSAGE: usize = MAX_MESSAGE - HOP_PREFIX.len() - MAX_HEADER;

impl SessionState {
    /// Handles one message or datagram, and adds the flows that it opens to `opened`.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        mut message: Bytes,
        opened: &mut Vec<(u64, OpenFrame)>,
    ) -> Result<(), MuxError> {
        let message_size = message.len();
        while let Some(frame) = TrunkFrame::decode(&mut message)? {
            if let TrunkFrame::Flow { flow, body } = frame
                && self.closed.is_none()
            {
                self.on_flow_id(now, flow, matches!(body, FlowFrame::Open(_)));
                self.handle_frame(now, flow, body, message_size, opened)?;
            }
        }
        Ok(())
    }

    /// The first frame with a new ID creates the flow, even if that frame is not its OPEN.
    fn on_flow_id(&mut self, now: Instant, id: u64, is_opened: bool) {
        if self.is_local(id) || !self.seen.insert(id / 2) {
            return;
        }
        if !is_opened {
            self.await_open(now, id);
        }
        let charge = self.scheduler.budget.charge(size_of::<super::SessionFlow>());
        let usage = charge.budget().usage();
        let may_wait = usage.is_low_pressure() || self.pending < MIN_PENDING;
        let admitted = if usage.allowance(0) > 0 && (is_opened || may_wait) {
            Ok(())
        } else {
            Err(CloseCode::OutOfMemory.by(Party::Node))
        };
        match admitted.and_then(|()| self.insert(id)) {
            Ok(flow) => {
                flow.charge = Some(charge);
                self.pending += 1;
            }
            Err(close_reason) => {
                let reset = FlowFrame::Reset { close_reason, refused: true };
                self.scheduler.queue.send_control(id, reset);
            }
        }
    }

    /// `message_size` is the size of the message that the frame arrived in.
    fn handle_frame(
        &mut self,
        now: Instant,
        id: u64,
        body: FlowFrame,
        message_size: usize,
        opened: &mut Vec<(u64, OpenFrame)>,
    ) -> Result<(), ProtocolViolation> {
        let is_local = self.is_local(id);
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let budget = &self.scheduler.budget;
        // A flow is charged for its own bytes, so it must not keep a much larger message alive.
        let detach = |payload: Bytes| {
            if payload.len() + 64 < message_size / 2 {
                budget.track(payload.to_vec())
            } else {
                payload
            }
        };
        match body {
            FlowFrame::Open(open) if !flow.is_opened => {
                flow.is_opened = true;
                flow.outlasts_outages = outlasts_outages(open.kind, open.protocol);
                flow.charge = None;
                self.pending -= 1;
                opened.push((id, *open));
            }
            FlowFrame::Open(_) => {}
            FlowFrame::Connected => {
                flow.is_connected = true;
                flow.open = None;
                flow.wake();
            }
            FlowFrame::Data { offset, fin, is_incomplete, ack_now, payload } => {
                flow.peer_truncated |= fin && is_incomplete;
                let segment = StreamSegment { offset, data: detach(payload), fin };
                flow.receiver.receive(now, segment, ack_now)?;
                if flow.receiver.ready().next().is_some() || flow.receiver.is_at_end() {
                    flow.wake();
                }
            }
            FlowFrame::Credit { serial, delivered, limit, resend } => {
                let credit = StreamCredit { serial, delivered, limit, resend };
                flow.sender.on_credit(now, credit, self.scheduler.hold_time(flow))?;
                if flow.sender.is_acknowledged() {
                    flow.wake();
                }
            }
            FlowFrame::Reset { close_reason, refused } if flow.is_opened => {
                flow.was_refused |= refused && is_local && !flow.is_connected;
                flow.on_reset(CloseReason { by: close_reason.by.seen_from_peer(), ..close_reason })
            }
            FlowFrame::Reset { .. } => {
                self.remove(id);
                return Ok(());
            }
            FlowFrame::Message(_) if !self.carries_circuits => {
                return Err(ProtocolViolation("it sent a circuit's message on another flow"));
            }
            // The next hop would close its trunk to this node.
            FlowFrame::Message(message) if message.payload.len() > MAX_CIRCUIT_MESSAGE => {
                return Err(ProtocolViolation("it sent a circuit's message that is too long"));
            }
            FlowFrame::Message(_) if flow.reset.is_some() => {}
            FlowFrame::Message(message) => {
                let message = CircuitMessage { payload: detach(message.payload), ..message };
                let reason = match flow.may_hold_data(budget) {
                    true => flow.on_message(message, budget).err(),
                    false => Some(CloseCode::OutOfMemory.by(Party::Node)),
                };
                if let Some(reason) = reason {
                    self.reset_flow(id, reason);
                    return Ok(());
                }
            }
            FlowFrame::Datagram(_) | FlowFrame::Fragment { .. } if !flow.may_hold_data(budget) => {}
            FlowFrame::Datagram(datagram) => {
                flow.inbox.push(detach(datagram), budget);
                return Ok(());
            }
            // Without memory the fragment is lost, and with it the datagram.
            FlowFrame::Fragment { .. } if budget.allowance(0) == 0 => {}
            FlowFrame::Fragment { datagram, index, count, payload } => {
                if let Some(whole) =
                    flow.fragments.insert(now, datagram, index, count, detach(payload))
                {
                    flow.inbox.push(budget.track(whole), budget);
                }
            }
        }
        self.scheduler.reschedule(now, flow);
        Ok(())
    }
}
