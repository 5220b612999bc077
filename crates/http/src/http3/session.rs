//! The state that a connection's task and its flows share, under one lock.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::proto::queue_delay::QueueDelay;
use farspan_flow::{Attribution, Budget, DatagramQueue, FlowHandle};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_quic::Disconnect;
use parking_lot::{Mutex, MutexGuard};

use super::recv::RecvBuffer;
use crate::proto::h3;
use crate::proto::h3::{Http3Code, Settings, Side};
use crate::reset::ResetState;
use crate::stream_window;

/// A stream with no more than this to send goes before the others of its urgency.
const SPARSE_STREAM_BYTES: usize = 2 << 10;
/// One turn in this many goes to less urgent streams, so that no tunnel stalls (RFC 9218 §11).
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
    /// The streams that must be read again, or that their flow has released.
    pub changed: Vec<u64>,
    pub datagrams: VecDeque<Bytes>,
    pub datagram_bytes: usize,
    pub queue_delay: QueueDelay,
    /// The peer's settings, once they have arrived.
    pub settings: Option<Settings>,
    pub max_datagram: usize,
    pub rtt: Duration,
    pub last_ack: Instant,
    /// A flow has asked the driver to send a PING.
    pub wants_ping: bool,
    /// The lowest stream ID that no request has used.
    pub next_id: u64,
    /// On a client, the lowest stream ID that the server has not yet allowed.
    pub id_limit: u64,
    /// The connection takes no more requests.
    pub is_closing: bool,
    pub driver: Option<Waker>,
}

pub(super) struct RequestStream {
    pub recv: RecvBuffer,
    /// The received datagrams, if the request is an extended CONNECT.
    pub inbox: Option<DatagramQueue>,
    pub outgoing: VecDeque<Bytes>,
    pub unsent: usize,
    pub send_phase: SendPhase,
    /// The stream is in the queue of its urgency, or waits for the peer's window.
    pub is_scheduled: bool,
    /// The server has sent its response. This is always true on a client.
    pub has_response: bool,
    pub urgency: u8,
    pub reset_state: ResetState,
    pub owner: StreamOwner,
    pub deadline: Option<Instant>,
    pub waker: Option<Waker>,
    /// The stream's memory counts against its flow, or against the connection if it has no flow.
    pub attribution: Attribution,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendPhase {
    Open,
    Finishing,
    /// All data and the FIN have been handed to QUIC.
    Finished,
    /// The peer has acknowledged everything, or the stream has been reset.
    Closed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StreamOwner {
    /// The head of the request has yet to come.
    Unassigned,
    Flow,
    /// The flow has ended. There is a code to reset the stream with, unless it has finished.
    Released(Option<Http3Code>),
}

impl Http3Session {
    pub fn new(side: Side, budget: &Budget) -> Self {
        let state = State {
            side,
            streams: HashMap::new(),
            ready: Default::default(),
            turns: 0,
            changed: Vec::new(),
            datagrams: VecDeque::new(),
            datagram_bytes: 0,
            queue_delay: QueueDelay::default(),
            settings: None,
            max_datagram: 0,
            rtt: Duration::ZERO,
            last_ack: Instant::now(),
            wants_ping: false,
            next_id: 0,
            id_limit: 0,
            is_closing: false,
            driver: None,
        };
        Self { budget: budget.clone(), state: state.into() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    /// The party that a close reason names for the peer.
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

    /// Queues `pieces` on a stream. With none, the stream only gets another turn.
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

    pub fn on_connection_lost(&mut self, disconnect: &Disconnect) {
        let reason = CloseCode::Reset
            .by(self.peer())
            .with_detail(format_args!("its connection has closed: {disconnect}"));
        self.is_closing = true;
        for stream in self.streams.values_mut() {
            stream.fail(reason.clone(), stream.recv.has_ended && stream.has_response);
        }
    }
}

impl RequestStream {
    pub fn new(side: Side, owner: StreamOwner) -> Self {
        Self {
            recv: RecvBuffer::new(side),
            inbox: None,
            outgoing: VecDeque::new(),
            unsent: 0,
            send_phase: SendPhase::Open,
            is_scheduled: false,
            has_response: side == Side::Client,
            urgency: h3::urgency(b""),
            reset_state: ResetState::default(),
            owner,
            deadline: None,
            waker: None,
            attribution: Attribution::new(FlowHandle::current()),
        }
    }

    /// Brings [`Self::attribution`] up to date. A flow is charged for `unsent` as it queues it.
    pub fn update_attribution(&mut self, budget: &Budget) {
        let in_quic = if self.recv.is_paused { stream_window(budget) } else { 0 };
        let orphaned = if self.owner == StreamOwner::Flow { 0 } else { self.unsent };
        self.attribution.set(self.recv.buffered() + in_quic + orphaned);
    }

    pub fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Discards the unsent data, and reports the failure to the flow.
    pub fn fail(&mut self, reason: CloseReason, is_graceful: bool) {
        self.outgoing = VecDeque::new();
        self.unsent = 0;
        self.send_phase = SendPhase::Closed;
        self.reset_state.set(reason, is_graceful);
        self.wake();
    }
}
