//! Frames that wait for the carrier, in three lanes that share it fairly. The lanes are kept to
//! a few milliseconds of the trunk's rate: beyond that, streams wait in their sources' sockets,
//! and datagrams are dropped.

use std::collections::VecDeque;
use std::task::{Context, Waker};

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_logic::lanes::Lanes;
use farspan_transport::carrier::{MAX_MESSAGE, Parcel, Path};
use farspan_wire::trunk::{Body, Frame, MAX_HEADER, MAX_PAYLOAD};

use super::flow::Flow;

const _: () = assert!(MAX_HEADER + MAX_PAYLOAD <= MAX_MESSAGE);

/// Small frames share a message up to about one packet, where one loss delays them all anyway.
const SMALL: usize = 1200;
/// A peer that opens flows and takes none of our answers is cut off at this backlog.
const MAX_BACKLOG: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    /// Control frames, and the data of sparse flows.
    Express,
    Bulk,
    Datagrams,
}

pub(super) struct Outbox {
    pub path: Path,
    /// What each message starts with.
    mark: &'static [u8],
    lanes: Lanes<Parcel, 3>,
    /// The express message that is being filled.
    small: Vec<u8>,
    /// All bytes that have ever entered the datagram lane.
    datagram_total: u64,
    /// For the express and datagram lanes. Bulk data is charged by its sender, who keeps it.
    charge: Charge,
    carrier: Option<Waker>,
}

impl Outbox {
    pub fn new(budget: &Budget, path: Path, mark: &'static [u8]) -> Self {
        Self {
            path,
            mark,
            lanes: Lanes::default(),
            small: Vec::new(),
            datagram_total: 0,
            charge: budget.shared_charge(),
            carrier: None,
        }
    }

    /// The most that a flow sends in one turn: a millisecond's worth, so that whatever waits behind
    /// it waits little.
    pub fn quantum(&self) -> usize {
        ((self.path.rate / 1000.0) as usize).clamp(2 * SMALL, MAX_PAYLOAD)
    }

    /// How many more bytes `lane` should take. It holds enough to bridge the carrier's turns.
    pub fn space(&self, lane: Lane) -> usize {
        let depth = ((self.path.rate * 0.003) as usize).clamp(2 * self.quantum(), 8 * MAX_PAYLOAD);
        depth.saturating_sub(self.queued(lane))
    }

    /// The bytes of control frames and sparse flows that wait.
    pub fn backlog(&self) -> usize {
        self.queued(Lane::Express)
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty() && self.small.is_empty()
    }

    pub fn send_control(&mut self, flow: u64, body: Body) {
        self.send(Lane::Express, flow, body);
    }

    pub fn send(&mut self, lane: Lane, flow: u64, body: Body) {
        let is_large = matches!(&body, Body::Data { payload, .. } if payload.len() > SMALL);
        let frame = Frame::Flow { flow, body };
        if lane == Lane::Express && !is_large {
            if self.small.is_empty() {
                self.small.extend(self.mark);
            }
            frame.encode(&mut self.small);
            if self.small.len() >= SMALL {
                self.seal_small();
            }
        } else {
            let mut header = Vec::with_capacity(self.mark.len() + MAX_HEADER);
            header.extend(self.mark);
            let payload = frame.encode_header(&mut header);
            let size = header.len() + payload.len();
            self.lanes.push(lane as usize, Parcel::Message([header.into(), payload]), size);
        }
        self.wake_carrier();
    }

    /// Queues `datagram`, in pieces if it does not fit a packet, and returns whether there was room.
    pub fn send_datagram(&mut self, flow: &mut Flow, datagram: &[u8]) -> bool {
        // 25 ms of the trunk's rate. A flow with nothing in the lane is let in beyond that, so that
        // a flood on one flow drops only its own datagrams.
        let queued = self.queued(Lane::Datagrams);
        let capacity = ((self.path.rate * 0.025) as usize).clamp(256 << 10, 4 << 20);
        let is_queued = flow.datagram_mark > self.datagram_total - queued as u64;
        let piece = self.path.max_datagram.saturating_sub(MAX_HEADER).max(1);
        let Ok(count) = u8::try_from(datagram.len().div_ceil(piece)) else { return false };
        if queued >= if is_queued { capacity } else { 2 * capacity } {
            return false;
        }
        if count <= 1 {
            self.push_datagram(flow.id, Body::Datagram, datagram);
        } else {
            let number = flow.next_datagram;
            flow.next_datagram += 1;
            for (index, piece) in (0..count).zip(datagram.chunks(piece)) {
                self.push_datagram(
                    flow.id,
                    |payload| Body::Fragment { datagram: number, index, count, payload },
                    piece,
                );
            }
        }
        flow.datagram_mark = self.datagram_total;
        self.wake_carrier();
        true
    }

    /// Moves parcels to `out` until `room` is used up.
    pub fn drain(&mut self, mut room: i64, out: &mut VecDeque<Parcel>) -> Result<(), String> {
        self.seal_small();
        // A small express message does not wait for the pacer to pay off the last bulk one.
        let overdraft = -((self.quantum() + 4 * SMALL) as i64);
        while let Some((parcel, size)) = self.lanes.pop(|lane, size| {
            room > 0 || lane == Lane::Express as usize && size < 2 * SMALL && room > overdraft
        }) {
            out.push_back(parcel);
            room -= size as i64;
        }
        self.charge.set(self.queued(Lane::Express) + self.queued(Lane::Datagrams));
        if self.backlog() > MAX_BACKLOG {
            return Err("it does not take what it is sent".into());
        }
        Ok(())
    }

    /// Has the carrier woken when there is more.
    pub fn watch(&mut self, cx: &Context<'_>) {
        self.carrier = Some(cx.waker().clone());
    }

    pub fn unwatch(&mut self) {
        self.carrier = None;
    }

    pub fn wake_carrier(&mut self) {
        if let Some(carrier) = self.carrier.take() {
            carrier.wake();
        }
    }

    fn queued(&self, lane: Lane) -> usize {
        self.lanes.queued(lane as usize)
    }

    fn seal_small(&mut self) {
        if !self.small.is_empty() {
            let message = std::mem::take(&mut self.small);
            let size = message.len();
            self.lanes.push(
                Lane::Express as usize,
                Parcel::Message([message.into(), Bytes::new()]),
                size,
            );
        }
    }

    fn push_datagram(&mut self, flow: u64, body: impl FnOnce(Bytes) -> Body, payload: &[u8]) {
        let mut frame = Vec::with_capacity(MAX_HEADER + payload.len());
        Frame::Flow { flow, body: body(Bytes::copy_from_slice(payload)) }.encode(&mut frame);
        let size = frame.len();
        self.datagram_total += size as u64;
        self.lanes.push(Lane::Datagrams as usize, Parcel::Datagram(frame.into()), size);
    }
}
