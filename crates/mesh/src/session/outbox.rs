//! Frames that wait for the carrier, in three lanes that share it fairly. The lanes are kept to
//! a few milliseconds of the trunk's rate: beyond that, streams wait in their sources' sockets,
//! and datagrams are dropped.

use std::collections::VecDeque;
use std::task::{Context, Waker};

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_quic::{MAX_MESSAGE, PathStats};

use super::flow::SessionFlow;
use crate::proto::fair_queue::FairQueue;
use crate::proto::frame::{FlowFrame, MAX_HEADER, MAX_PAYLOAD, TrunkFrame};
use crate::transport::Outgoing;

const _: () = assert!(MAX_HEADER + MAX_PAYLOAD <= MAX_MESSAGE);

/// Small frames share a message up to about one packet, where one loss delays them all anyway.
const COALESCE_SIZE: usize = 1200;
/// A peer that opens flows and takes none of our answers is cut off at this backlog.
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
    /// What each message starts with.
    prefix: &'static [u8],
    queues: FairQueue<Outgoing, 3>,
    /// The express message that is being filled.
    coalesced: Vec<u8>,
    /// All bytes that have ever entered the datagram lane.
    datagram_total: u64,
    /// For the express and datagram lanes. Bulk data is charged by its sender, who keeps it.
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

    /// The most that a flow sends in one turn: a millisecond's worth, so that whatever waits behind
    /// it waits little.
    pub fn quantum(&self) -> usize {
        ((self.stats.rate / 1000.0) as usize).clamp(2 * COALESCE_SIZE, MAX_PAYLOAD)
    }

    /// How many more bytes `lane` should take. It holds enough to bridge the carrier's turns.
    pub fn space(&self, lane: TrafficClass) -> usize {
        let depth = ((self.stats.rate * 0.003) as usize).clamp(2 * self.quantum(), 8 * MAX_PAYLOAD);
        depth.saturating_sub(self.queued(lane))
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

    pub fn send(&mut self, lane: TrafficClass, flow: u64, body: FlowFrame) {
        let is_large =
            matches!(&body, FlowFrame::Data { payload, .. } if payload.len() > COALESCE_SIZE);
        let frame = TrunkFrame::Flow { flow, body };
        if lane == TrafficClass::Express && !is_large {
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
            self.queues.push(lane as usize, Outgoing::Message([header.into(), payload]), size);
        }
        self.wake_transport();
    }

    /// Queues `datagram`, in pieces if it does not fit a packet, and returns whether there was room.
    pub fn send_datagram(&mut self, flow: &mut SessionFlow, datagram: &[u8]) -> bool {
        // 25 ms of the trunk's rate. A flow with nothing in the lane is let in beyond that, so that
        // a flood on one flow drops only its own datagrams.
        let queued = self.queued(TrafficClass::Datagrams);
        let capacity = ((self.stats.rate * 0.025) as usize).clamp(256 << 10, 4 << 20);
        let is_queued = flow.datagram_end > self.datagram_total - queued as u64;
        let piece = self.stats.max_datagram.saturating_sub(MAX_HEADER).max(1);
        let Ok(count) = u8::try_from(datagram.len().div_ceil(piece)) else { return false };
        if queued >= if is_queued { capacity } else { 2 * capacity } {
            return false;
        }
        if count <= 1 {
            self.push_datagram(flow.id, FlowFrame::Datagram, datagram);
        } else {
            let number = flow.next_datagram;
            flow.next_datagram += 1;
            for (index, piece) in (0..count).zip(datagram.chunks(piece)) {
                self.push_datagram(
                    flow.id,
                    |payload| FlowFrame::Fragment { datagram: number, index, count, payload },
                    piece,
                );
            }
        }
        flow.datagram_end = self.datagram_total;
        self.wake_transport();
        true
    }

    /// Moves parcels to `out` until `room` is used up.
    pub fn drain(&mut self, mut room: i64, out: &mut VecDeque<Outgoing>) -> Result<(), String> {
        self.flush_coalesced();
        // A small express message does not wait for the pacer to pay off the last bulk one.
        let overdraft = -((self.quantum() + 4 * COALESCE_SIZE) as i64);
        while let Some((outgoing, size)) = self.queues.pop(|lane, size| {
            room > 0
                || lane == TrafficClass::Express as usize
                    && size < 2 * COALESCE_SIZE
                    && room > overdraft
        }) {
            out.push_back(outgoing);
            room -= size as i64;
        }
        self.charge.set(self.queued(TrafficClass::Express) + self.queued(TrafficClass::Datagrams));
        if self.backlog() > MAX_BACKLOG {
            return Err("it does not take what it is sent".into());
        }
        Ok(())
    }

    /// Has the carrier woken when there is more.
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

    fn queued(&self, lane: TrafficClass) -> usize {
        self.queues.queued(lane as usize)
    }

    fn flush_coalesced(&mut self) {
        if !self.coalesced.is_empty() {
            let message = std::mem::take(&mut self.coalesced);
            let size = message.len();
            self.queues.push(
                TrafficClass::Express as usize,
                Outgoing::Message([message.into(), Bytes::new()]),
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
