//! Frames that wait for a connection, in classes that share the paths fairly. Each class holds only
//! a few milliseconds at the paths' rate. Beyond that, streams wait in their sources' sockets, and
//! datagrams are dropped.

use std::ops::Range;

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_quic::{MAX_MESSAGE, PathStats};

use super::flow::SessionFlow;
use super::wakers::SenderWakers;
use crate::proto::ProtocolViolation;
use crate::proto::fair_queue::FairQueue;
use crate::proto::frame::{FlowFrame, MAX_HEADER, MAX_PAYLOAD, TrafficClass, TrunkFrame};
use crate::transport::Outgoing;

const _: () = assert!(MAX_HEADER + MAX_PAYLOAD <= MAX_MESSAGE);

/// Small frames share a message up to about one packet, where one loss delays them all anyway.
const COALESCE_SIZE: usize = 1200;
/// A peer that opens flows and reads none of the replies is cut off at this backlog.
const MAX_BACKLOG: usize = 32 << 20;

/// The classes that a connection takes.
#[derive(Clone, Copy)]
pub(super) struct Eligibility {
    /// Express frames and datagrams. One connection takes them all, so they stay in order.
    pub urgent: bool,
    /// Short and bulk data.
    pub bulk: bool,
}

pub(super) struct Drained {
    pub outgoing: Outgoing,
    /// The stream data in the message, if that is all that it holds.
    pub segment: Option<SegmentId>,
}

pub(super) struct SegmentId {
    pub flow: u64,
    pub range: Range<u64>,
}

pub(super) struct SendQueue {
    pub stats: PathStats,
    /// Each message starts with these bytes.
    prefix: &'static [u8],
    queues: FairQueue<Drained, 4>,
    /// The express message that is being filled.
    coalesced: Vec<u8>,
    /// The total bytes that have ever entered the queue of datagrams.
    datagram_total: u64,
    /// The charge for express frames and datagrams. Bulk data is charged to the flow that keeps it.
    charge: Charge,
    pub wakers: SenderWakers,
}

impl SendQueue {
    pub fn new(budget: &Budget, stats: PathStats, prefix: &'static [u8]) -> Self {
        Self {
            stats,
            prefix,
            queues: FairQueue::default(),
            coalesced: Vec::new(),
            datagram_total: 0,
            charge: budget.shared_charge(),
            wakers: SenderWakers::default(),
        }
    }

    /// The most that a flow sends at once. It is a millisecond's worth, so that a frame queued
    /// behind it waits little.
    pub fn quantum(&self) -> usize {
        ((self.stats.rate / 1000.0) as usize).clamp(2 * COALESCE_SIZE, MAX_PAYLOAD)
    }

    /// How many more bytes `class` should take to last until the transport's next poll.
    pub fn space(&self, class: TrafficClass) -> usize {
        self.depth().saturating_sub(self.queued(class))
    }

    pub fn depth(&self) -> usize {
        ((self.stats.rate * 0.003) as usize).clamp(2 * self.quantum(), 16 * MAX_PAYLOAD)
    }

    /// The bytes of control frames and sparse flows that wait.
    pub fn backlog(&self) -> usize {
        self.queued(TrafficClass::Express)
    }

    pub fn has_urgent(&self) -> bool {
        self.backlog() + self.queued(TrafficClass::Datagrams) + self.coalesced.len() > 0
    }

    pub fn has_bulk(&self) -> bool {
        self.queued(TrafficClass::Short) + self.queued(TrafficClass::Bulk) > 0
    }

    pub fn send_control(&mut self, flow: u64, body: FlowFrame) {
        self.send(TrafficClass::Express, flow, body);
    }

    pub fn send(&mut self, class: TrafficClass, flow: u64, body: FlowFrame) {
        let is_large = body.payload().is_some_and(|payload| payload.len() > COALESCE_SIZE);
        let segment = match &body {
            FlowFrame::Data { offset, payload, .. } => {
                Some(SegmentId { flow, range: *offset..offset + payload.len() as u64 })
            }
            _ => None,
        };
        let frame = TrunkFrame::Flow { flow, body };
        if class == TrafficClass::Express && !is_large {
            if self.coalesced.is_empty() {
                self.coalesced.extend(self.prefix);
            }
            frame.encode(&mut self.coalesced);
            if self.coalesced.len() >= COALESCE_SIZE {
                self.flush_coalesced();
            }
        } else {
            let mut header = Vec::with_capacity(self.prefix.len() + MAX_HEADER);
            header.extend(self.prefix);
            let payload = frame.encode_header(&mut header);
            self.push(Outgoing { class, pieces: [header.into(), payload] }, segment);
        }
        match class {
            TrafficClass::Express | TrafficClass::Datagrams => self.wakers.wake_lead(),
            TrafficClass::Short | TrafficClass::Bulk => self.wakers.wake_for_bulk(),
        }
    }

    /// Queues `datagram`, in fragments if it exceeds a packet. Returns whether there was space.
    pub fn send_datagram(&mut self, flow: &mut SessionFlow, datagram: &[u8]) -> bool {
        // The queue holds 25 ms at the path's rate. A flow with nothing queued is admitted beyond
        // that, so that a flood on one flow drops only its own datagrams.
        let queued = self.queued(TrafficClass::Datagrams);
        let capacity = ((self.stats.rate * 0.025) as usize).clamp(256 << 10, 4 << 20);
        let is_queued = flow.datagram_end > self.datagram_total - queued as u64;
        let fragment_size = self.stats.max_datagram.saturating_sub(MAX_HEADER).max(1);
        let Ok(count) = u8::try_from(datagram.len().div_ceil(fragment_size)) else { return false };
        if queued >= if is_queued { capacity } else { 2 * capacity } {
            return false;
        }
        if count <= 1 {
            self.push_datagram(flow.id, FlowFrame::Datagram, datagram);
        } else {
            let number = flow.next_datagram;
            flow.next_datagram += 1;
            for (index, fragment) in (0..count).zip(datagram.chunks(fragment_size)) {
                let body =
                    |payload| FlowFrame::Fragment { datagram: number, index, count, payload };
                self.push_datagram(flow.id, body, fragment);
            }
        }
        flow.datagram_end = self.datagram_total;
        self.wakers.wake_lead();
        true
    }

    /// Passes the `eligible` messages to `take`, until `capacity` is used up.
    pub fn drain(
        &mut self,
        mut capacity: i64,
        Eligibility { urgent, bulk }: Eligibility,
        mut take: impl FnMut(Drained),
    ) -> Result<(), ProtocolViolation> {
        if urgent {
            self.flush_coalesced();
        }
        let eligible = [urgent, bulk, bulk, urgent];
        // A small urgent message does not wait for the pacer to recover from the last bulk one.
        let overdraft = -((self.quantum() + 4 * COALESCE_SIZE) as i64);
        while let Some((drained, size)) = self.queues.pop(eligible, |class, size| {
            let is_bulk =
                class == TrafficClass::Short as usize || class == TrafficClass::Bulk as usize;
            capacity > if !is_bulk && size < 2 * COALESCE_SIZE { overdraft } else { 0 }
        }) {
            take(drained);
            capacity -= size as i64;
        }
        self.charge.set(self.queued(TrafficClass::Express) + self.queued(TrafficClass::Datagrams));
        if self.backlog() > MAX_BACKLOG {
            return Err(ProtocolViolation("it does not take what it is sent"));
        }
        Ok(())
    }

    fn queued(&self, class: TrafficClass) -> usize {
        self.queues.queued(class as usize)
    }

    fn push(&mut self, outgoing: Outgoing, segment: Option<SegmentId>) {
        let class = outgoing.class as usize;
        let size = outgoing.size();
        self.queues.push(class, Drained { outgoing, segment }, size);
    }

    fn flush_coalesced(&mut self) {
        if !self.coalesced.is_empty() {
            let message = std::mem::take(&mut self.coalesced);
            self.push(Outgoing::message(message.into()), None);
        }
    }

    fn push_datagram(&mut self, flow: u64, body: impl FnOnce(Bytes) -> FlowFrame, payload: &[u8]) {
        let mut frame = Vec::with_capacity(MAX_HEADER + payload.len());
        frame.extend(self.prefix);
        TrunkFrame::Flow { flow, body: body(Bytes::copy_from_slice(payload)) }.encode(&mut frame);
        self.datagram_total += frame.len() as u64;
        self.push(Outgoing::datagram(frame.into()), None);
    }
}
