//! What a connection's task and its flows share, under one lock.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::proto::queue_delay::QueueDelay;
use farspan_flow::{Attribution, Budget, DatagramQueue, FlowHandle};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_quic::Disconnect;
use parking_lot::{Mutex, MutexGuard};

use super::inflow::RecvBuffer;
use crate::fate::ResetState;
use crate::proto::h3;
use crate::proto::h3::{Http3Code, Settings, Side};
use crate::stream_window;

/// A stream with no more than this to send goes before the others of its urgency.
const SPARSE_STREAM_BYTES: usize = 2 << 10;
/// One turn in this many goes to the less urgent, so that no tunnel stalls (RFC 9218 §11).
const FAIRNESS_INTERVAL: usize = 16;

pub(super) struct Http3Session {
    pub budget: Budget,
    state: Mutex<State>,
}

pub(super) struct State {
    pub side: Side,
    pub streams: HashMap<u64, RequestStream>,
    /// Streams that have something to send, by their urgency. Each is here at most once.
    ready: [VecDeque<u64>; 8],
    turns: usize,
    /// Streams that are to be read again, or that their flow has left.
    pub changed: Vec<u64>,
    pub datagrams: VecDeque<Bytes>,
    pub datagram_bytes: usize,
    pub queue_delay: QueueDelay,
    /// The peer's, once they have come.
    pub settings: Option<Settings>,
    pub max_datagram: usize,
    pub rtt: Duration,
    pub last_received: Instant,
    /// The lowest ID that no request has yet, and on a client the lowest that it may not use.
    pub next_id: u64,
    pub id_limit: u64,
    /// No more requests are to be made.
    pub is_closing: bool,

    pub driver: Option<Waker>,
}

pub(super) struct RequestStream {
    pub recv: RecvBuffer,
    /// Of an extended CONNECT.
    pub inbox: Option<DatagramQueue>,
    pub outgoing: VecDeque<Bytes>,
    pub unsent: usize,
    pub send_phase: SendPhase,
    /// It is in the queue of its urgency, or waits for the peer's window.
    pub is_scheduled: bool,
    /// A response has been sent or has come.
    pub has_response: bool,
    pub urgency: u8,
    pub reset_state: ResetState,
    pub owner: StreamOwner,
    pub deadline: Option<Instant>,
    pub waker: Option<Waker>,
    /// What the stream holds is its flow's while it has one, and otherwise the connection's.
    pub attribution: Attribution,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendPhase {
    Open,
    Finishing,
    /// All has been handed to QUIC.
    Finished,
    /// The peer has all of it, or will never have.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StreamOwner {
    /// The head of the request has yet to come.
    Unassigned,
    Flow,
    /// With the code to reset it by, unless it has finished.
    Released(Option<Http3Code>),
}

impl Http3Session {
    pub fn new(side: Side, budget: &Budget) -> Self {
        let (
            streams,
            ready,
            turns,
            changed,
            datagrams,
            datagram_bytes,
            settings,
            max_datagram,
            rtt,
            next_id,
            id_limit,
            driver,
        ) = Default::default();
        let state = State {
            side,
            streams,
            ready,
            turns,
            changed,
            datagrams,
            datagram_bytes,
            settings,
            max_datagram,
            rtt,
            last_received: Instant::now(),
            queue_delay: QueueDelay::default(),
            next_id,
            id_limit,
            is_closing: false,

            driver,
        };
        Self { budget: budget.clone(), state: state.into() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    /// Whom the peer stands for in a flow's ending.
    pub fn peer(&self) -> Party {
        if self.side == Side::Server { Party::Client } else { Party::Target }
    }

    pub fn has_capacity(&self) -> bool {
        self.next_id < self.id_limit
    }

    pub fn close(&mut self) {
        self.is_closing = true;
        self.wake();
    }

    pub fn wake(&mut self) {
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    /// Queues `pieces` on a stream. With none, it is only given another turn.
    pub fn push(&mut self, id: u64, pieces: impl IntoIterator<Item = Bytes>) {
        let Some(stream) =
            self.streams.get_mut(&id).filter(|stream| stream.send_phase != SendPhase::Closed)
        else {
            return;
        };
        for piece in pieces {
            stream.unsent += piece.len();
            stream.outgoing.push_back(piece);
        }
        if !std::mem::replace(&mut stream.is_scheduled, true) {
            let queue = &mut self.ready[usize::from(stream.urgency)];
            if stream.unsent <= SPARSE_STREAM_BYTES {
                queue.push_front(id)
            } else {
                queue.push_back(id)
            }
            self.wake();
        }
    }

    /// Puts a stream that has had its turn at the end of its queue.
    pub fn requeue(&mut self, id: u64, urgency: u8) {
        self.ready[usize::from(urgency)].push_back(id);
    }

    pub fn has_ready(&self) -> bool {
        self.ready.iter().any(|queue| !queue.is_empty())
    }

    pub fn next_ready(&mut self) -> Option<u64> {
        self.turns = self.turns.wrapping_add(1);
        let first = if self.turns.is_multiple_of(FAIRNESS_INTERVAL) {
            self.turns / FAIRNESS_INTERVAL
        } else {
            0
        };
        (0..8).find_map(|step| self.ready[(first + step) % 8].pop_front())
    }

    /// The connection is over.
    pub fn on_connection_lost(&mut self, why: &Disconnect) {
        let close_reason = CloseReason::new(CloseCode::Reset, self.peer())
            .with_detail(format_args!("its connection has closed: {why}"));
        self.is_closing = true;
        for stream in self.streams.values_mut() {
            stream.fail(close_reason.clone(), stream.recv.has_ended && stream.has_response);
        }
    }
}

impl RequestStream {
    pub fn new(side: Side, owner: StreamOwner) -> Self {
        let (inbox, outgoing, unsent, is_scheduled, reset_state, deadline, waker) =
            Default::default();
        Self {
            recv: RecvBuffer::new(side),
            inbox,
            outgoing,
            unsent,
            send_phase: SendPhase::Open,
            has_response: side == Side::Client,
            is_scheduled,
            urgency: h3::urgency(b""),
            reset_state,
            owner,
            deadline,
            waker,
            attribution: Attribution::new(FlowHandle::current()),
        }
    }

    /// Brings [`Self::attribution`] up to date. A flow is charged for `unsent` as it queues it.
    pub fn update_attribution(&mut self, budget: &Budget) {
        let in_library = if self.recv.is_paused { stream_window(budget) } else { 0 };
        let orphaned = if self.owner == StreamOwner::Flow { 0 } else { self.unsent };
        self.attribution.set(self.recv.buffered() + in_library + orphaned);
    }

    pub fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Nothing more is sent on it.
    pub fn fail(&mut self, close_reason: CloseReason, is_gentle: bool) {
        (self.outgoing, self.unsent, self.send_phase) = (VecDeque::new(), 0, SendPhase::Closed);
        self.reset_state.set(close_reason, is_gentle);
        self.wake();
    }
}
