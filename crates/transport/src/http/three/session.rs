//! What a connection's task and its flows share, under one lock.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Attribution, Budget, Inbox, Owner};
use farspan_logic::sojourn::Sojourn;
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http3::{self, Code, Settings, Side};
use parking_lot::{Mutex, MutexGuard};

use super::inflow::Inflow;
use crate::carrier::Closed;
use crate::http::fate::Fate;
use crate::http::stream_window;

/// A stream with no more than this to send goes before the others of its urgency.
const SPARSE: usize = 2 << 10;
/// One turn in this many goes to the less urgent, so that no tunnel stalls (RFC 9218 §11).
const MERCY: usize = 16;

pub(super) struct Session {
    pub budget: Budget,
    state: Mutex<State>,
}

pub(super) struct State {
    pub side: Side,
    pub streams: HashMap<u64, Stream>,
    /// Streams that have something to send, by their urgency. Each is here at most once.
    ready: [VecDeque<u64>; 8],
    turns: usize,
    /// Streams that are to be read again, or that their flow has left.
    pub changed: Vec<u64>,
    pub datagrams: VecDeque<Bytes>,
    pub in_datagrams: usize,
    pub sojourn: Sojourn,
    /// The peer's, once they have come.
    pub settings: Option<Settings>,
    pub max_datagram: usize,
    pub rtt: Duration,
    pub heard: Instant,
    /// The lowest ID that no request has yet, and on a client the lowest that it may not use.
    pub next_id: u64,
    pub id_limit: u64,
    /// No more requests are to be made.
    pub is_closing: bool,

    pub driver: Option<Waker>,
}

pub(super) struct Stream {
    pub inflow: Inflow,
    /// Of an extended CONNECT.
    pub inbox: Option<Inbox>,
    pub outgoing: VecDeque<Bytes>,
    pub unsent: usize,
    pub sending: Sending,
    /// It is in the queue of its urgency, or waits for the peer's window.
    pub is_scheduled: bool,
    /// A response has been sent or has come.
    pub is_answered: bool,
    pub urgency: u8,
    pub fate: Fate,
    pub holder: Holder,
    pub deadline: Option<Instant>,
    pub task: Option<Waker>,
    /// What the stream holds is its flow's while it has one, and otherwise the connection's.
    pub attribution: Attribution,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sending {
    Open,
    Finishing,
    /// All has been handed to QUIC.
    Finished,
    /// The peer has all of it, or will never have.
    Over,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    /// The head of the request has yet to come.
    Nobody,
    Flow,
    /// With the code to reset it by, unless it has finished.
    Left(Option<Code>),
}

impl Session {
    pub fn new(side: Side, budget: &Budget) -> Self {
        let (
            streams,
            ready,
            turns,
            changed,
            datagrams,
            in_datagrams,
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
            in_datagrams,
            settings,
            max_datagram,
            rtt,
            heard: Instant::now(),
            sojourn: Sojourn::default(),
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

    pub fn has_room(&self) -> bool {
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
            self.streams.get_mut(&id).filter(|stream| stream.sending != Sending::Over)
        else {
            return;
        };
        for piece in pieces {
            stream.unsent += piece.len();
            stream.outgoing.push_back(piece);
        }
        if !std::mem::replace(&mut stream.is_scheduled, true) {
            let queue = &mut self.ready[usize::from(stream.urgency)];
            if stream.unsent <= SPARSE {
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
        let first = if self.turns.is_multiple_of(MERCY) { self.turns / MERCY } else { 0 };
        (0..8).find_map(|step| self.ready[(first + step) % 8].pop_front())
    }

    /// The connection is over.
    pub fn lose(&mut self, why: &Closed) {
        let ending = Ending::new(Reason::Reset, self.peer())
            .because(format_args!("its connection has closed: {why}"));
        self.is_closing = true;
        for stream in self.streams.values_mut() {
            stream.fail(ending.clone(), stream.inflow.has_ended && stream.is_answered);
        }
    }
}

impl Stream {
    pub fn new(side: Side, holder: Holder) -> Self {
        let (inbox, outgoing, unsent, is_scheduled, fate, deadline, task) = Default::default();
        Self {
            inflow: Inflow::new(side),
            inbox,
            outgoing,
            unsent,
            sending: Sending::Open,
            is_answered: side == Side::Client,
            is_scheduled,
            urgency: http3::urgency(b""),
            fate,
            holder,
            deadline,
            task,
            attribution: Attribution::to(Owner::current()),
        }
    }

    /// Brings [`Self::attribution`] up to date. A flow is charged for `unsent` as it queues it.
    pub fn attribute(&mut self, budget: &Budget) {
        let in_library = if self.inflow.is_paused { stream_window(budget) } else { 0 };
        let orphaned = if self.holder == Holder::Flow { 0 } else { self.unsent };
        self.attribution.set(self.inflow.held() + in_library + orphaned);
    }

    pub fn wake(&mut self) {
        self.task.take().into_iter().for_each(Waker::wake);
    }

    /// Nothing more is sent on it.
    pub fn fail(&mut self, ending: Ending, is_gentle: bool) {
        (self.outgoing, self.unsent, self.sending) = (VecDeque::new(), 0, Sending::Over);
        self.fate.seal(ending, is_gentle);
        self.wake();
    }
}
