//! Frames that wait for the transport, in three classes that share it fairly. Each class holds only
//! a few milliseconds at the path's rate. Beyond that, streams wait in their sources' sockets, and
//! datagrams are dropped.

use std::collections::VecDeque;
use std::task::{Context, Waker};

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_quic::{MAX_MESSAGE, PathStats};

use super::flow::SessionFlow;
use crate::proto::ProtocolViolation;
use crate::proto::fair_queue::FairQueue;
use crate::proto::frame::{FlowFrame, MAX_HEADER, MAX_PAYLOAD, TrunkFrame};
use crate::transport::Outgoing;

const _: () = assert!(MAX_HEADER + MAX_PAYLOAD <= MAX_MESSAGE);

/// Small frames share a message up to about one packet, where one loss delays them all anyway.
const COALESCE_SIZE: usize = 1200;
/// A peer that opens flows and reads none of the replies is cut off at this backlog.
const MAX_BACKLOG: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TrafficClass {
    /// Control frames, and the data of sparse flows.
    Express,
    Bulk,
    Datagrams,
}

pub(super) struct SendQueue {
    pub stats: PathStats,
    /// Each message starts with these bytes.
    prefix: &'static [u8],
    queues: FairQueue<Outgoing, 3>,
    /// The express message that is being filled.
    coalesced: Vec<u8>,
    /// The total bytes that have ever entered the queue of datagrams.
    datagram_total: u64,
    /// The charge for express frames and datagrams. Bulk data is charged to the flow that keeps it.
    charge: Charge,
    waker: Option<Waker>,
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
            waker: None,
        }
    }

    /// The most that a flow sends at once. It is a millisecond's worth, so that a frame queued
    /// behind it waits little.
    pub fn quantum(&self) -> usize {
        ((self.stats.rate / 1000.0) as usize).clamp(2 * COALESCE_SIZE, MAX_PAYLOAD)
    }

    /// How many more bytes `class` should take to last until the transport's next poll.
    pub fn space(&self, class: TrafficClass) -> usize {
        let depth = ((self.stats.rate * 0.003) as usize).clamp(2 * self.quantum(), 8 * MAX_PAYLOAD);
        depth.saturating_sub(self.queued(class))
    }

    /// The bytes of control frames and sparse flows that wait.
    pub fn backlog(&self) -> usize {
        self.queued(TrafficClass::Express)
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.coalesced.is_empty()
    }

    pub fn send_control(&mut self, flow: u64, body: FlowFrame) {
        self.send(TrafficClass::Express, flow, body);
    }

    pub fn send(&mut self, class: TrafficClass, flow: u64, body: FlowFrame) {
        let is_large =
            matches!(&body, FlowFrame::Data { payload, .. } if payload.len() > COALESCE_SIZE);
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
            let size = header.len() + payload.len();
            self.queues.push(class as usize, Outgoing::Message([header.into(), payload]), size);
        }
        self.wake_transport();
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
        self.wake_transport();
        true
    }

    /// Moves messages to `out` until `capacity` is used up.
    pub fn drain(
        &mut self,
        mut capacity: i64,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<(), ProtocolViolation> {
        self.flush_coalesced();
        // A small express message does not wait for the pacer to recover from the last bulk one.
        let overdraft = -((self.quantum() + 4 * COALESCE_SIZE) as i64);
        while let Some((outgoing, size)) = self.queues.pop(|class, size| {
            let is_urgent = class == TrafficClass::Express as usize && size < 2 * COALESCE_SIZE;
            capacity > if is_urgent { overdraft } else { 0 }
        }) {
            out.push_back(outgoing);
            capacity -= size as i64;
        }
        self.charge.set(self.queued(TrafficClass::Express) + self.queued(TrafficClass::Datagrams));
        if self.backlog() > MAX_BACKLOG {
            return Err(ProtocolViolation("it does not take what it is sent"));
        }
        Ok(())
    }

    /// Registers the transport's task, to be woken when there is more to send.
    pub fn set_waker(&mut self, cx: &Context<'_>) {
        self.waker = Some(cx.waker().clone());
    }

    pub fn clear_waker(&mut self) {
        self.waker = None;
    }

    pub fn wake_transport(&mut self) {
        if let Some(transport) = self.waker.take() {
            transport.wake();
        }
    }

    fn queued(&self, class: TrafficClass) -> usize {
        self.queues.queued(class as usize)
    }

    fn flush_coalesced(&mut self) {
        if !self.coalesced.is_empty() {
            let message = std::mem::take(&mut self.coalesced);
            let size = message.len();
            self.queues.push(
                TrafficClass::Express as usize,
                Outgoing::message(message.into()),
                size,
            );
        }
    }

    fn push_datagram(&mut self, flow: u64, body: impl FnOnce(Bytes) -> FlowFrame, payload: &[u8]) {
        let mut frame = Vec::with_capacity(MAX_HEADER + payload.len());
        TrunkFrame::Flow { flow, body: body(Bytes::copy_from_slice(payload)) }.encode(&mut frame);
        let size = frame.len();
        self.datagram_total += size as u64;
        self.queues.push(TrafficClass::Datagrams as usize, Outgoing::Datagram(frame.into()), size);
    }
}
