//! Frames from the peer. An error here means that the peer is broken, and closes the trunk.

use std::time::Instant;

use bytes::Bytes;
use farspan_logic::stream::{Credit, Segment, Violation};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::trunk::{Body, Frame, Open};

use super::State;

/// The flows that may await their OPEN in one session while memory is not plentiful.
const MIN_UNCLAIMED: usize = 256;

impl State {
    /// Takes in one message or datagram, and adds the flows that it opens to `opened`.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        mut arrival: Bytes,
        opened: &mut Vec<(u64, Open)>,
    ) -> Result<(), String> {
        let size = arrival.len();
        while let Some(frame) = Frame::decode(&mut arrival).map_err(|error| error.to_string())? {
            if let Frame::Flow { flow, body } = frame
                && self.closed.is_none()
            {
                self.note_number(now, flow, matches!(body, Body::Open(_)));
                self.apply(now, flow, body, size, opened).map_err(|Violation(what)| what)?;
            }
        }
        Ok(())
    }

    /// The first frame with a new number makes the flow, whether or not it is the one that opens it.
    fn note_number(&mut self, now: Instant, id: u64, is_opened: bool) {
        if self.is_ours(id) || !self.seen.insert(id / 2) {
            return;
        }
        if !is_opened {
            self.await_open(now, id);
        }
        let charge = self.schedule.budget.charge(size_of::<super::Flow>());
        let usage = charge.budget().usage();
        let may_wait = usage.is_plentiful() || self.unclaimed < MIN_UNCLAIMED;
        let room = if usage.allowance(0) > 0 && (is_opened || may_wait) {
            Ok(())
        } else {
            Err(Ending::new(Reason::OutOfMemory, Party::Node))
        };
        match room.and_then(|()| self.insert(id)) {
            Ok(flow) => {
                flow.charge = Some(charge);
                self.unclaimed += 1;
            }
            Err(ending) => {
                self.schedule.outbox.send_control(id, Body::Reset { ending, refused: true })
            }
        }
    }

    /// `size` is that of the message which the frame came in.
    fn apply(
        &mut self,
        now: Instant,
        id: u64,
        body: Body,
        size: usize,
        opened: &mut Vec<(u64, Open)>,
    ) -> Result<(), Violation> {
        let is_ours = self.is_ours(id);
        let Some(flow) = self.flows.get_mut(&id) else { return Ok(()) };
        let budget = &self.schedule.budget;
        // A flow is charged for its own bytes, so it must not keep a much larger message alive.
        let keep = |payload: Bytes| {
            if payload.len() + 64 < size / 2 { budget.hold(payload.to_vec()) } else { payload }
        };
        match body {
            Body::Open(open) if !flow.claimed => {
                (flow.claimed, flow.charge) = (true, None);
                self.unclaimed -= 1;
                opened.push((id, *open));
            }
            Body::Open(_) => {}
            Body::Connected => {
                (flow.is_connected, flow.open) = (true, None);
                flow.wake();
            }
            Body::Data { offset, fin, is_incomplete, ack_now, payload } => {
                flow.lacks_farewell |= fin && is_incomplete;
                flow.receiver.receive(
                    now,
                    Segment { offset, data: keep(payload), fin },
                    ack_now,
                )?;
                if flow.receiver.ready().next().is_some() || flow.receiver.is_at_end() {
                    flow.wake();
                }
            }
            Body::Credit { serial, delivered, limit, resend } => {
                let stay = self.schedule.stay(flow);
                flow.sender.on_credit(now, Credit { serial, delivered, limit, resend }, stay)?;
                if flow.sender.is_acknowledged() {
                    flow.wake();
                }
            }
            Body::Reset { ending, refused } if flow.claimed => {
                flow.was_refused |= refused && is_ours && !flow.is_connected;
                flow.on_reset(Ending { by: ending.by.seen_from_peer(), ..ending })
            }
            Body::Reset { .. } => {
                self.remove(id);
                return Ok(());
            }
            Body::Datagram(_) | Body::Fragment { .. } if !flow.may_hold_data(budget) => {}
            Body::Datagram(datagram) => {
                flow.inbox.push(keep(datagram), budget);
                return Ok(());
            }
            // Without memory the piece is lost, and with it the datagram.
            Body::Fragment { .. } if budget.allowance(0) == 0 => {}
            Body::Fragment { datagram, index, count, payload } => {
                if let Some(whole) =
                    flow.fragments.insert(now, datagram, index, count, keep(payload))
                {
                    flow.inbox.push(budget.hold(whole), budget);
                }
            }
        }
        self.schedule.review(now, flow);
        Ok(())
    }
}
