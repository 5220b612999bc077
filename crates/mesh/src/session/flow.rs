//! What a session keeps for one flow. Frames can overtake the one that opens a flow, so it has room
//! for a byte stream and for datagrams before it knows which it carries; the unused half is empty.

use std::task::{Context, Poll, Waker};

use farspan_flow::{Attribution, Budget, Inbox};
use farspan_logic::fragments::Reassembly;
use farspan_logic::stream::{Receiver, Sender};
use farspan_model::Ending;
use farspan_wire::trunk::Open;

use super::limits::Slot;
use super::outbox::Lane;

pub(super) struct Flow {
    pub id: u64,
    /// A [`Channel`](super::Channel) owns it, and will remove it.
    pub claimed: bool,
    /// For the flow itself, until it is claimed and its service counts it.
    pub charge: Option<farspan_flow::Charge>,
    /// Of a flow that the peer opened, if its kind has a limit.
    pub slot: Option<Slot>,
    /// Of a flow that this node opened, until it is connected.
    pub open: Option<Box<Open>>,
    pub reset: Option<Ending>,
    /// The reset said that the target was never reached.
    pub was_refused: bool,
    pub is_connected: bool,
    /// The peer's source has ended without proof of its end.
    pub lacks_farewell: bool,
    /// This node's source has, and the peer is to hear so with the FIN.
    pub omits_farewell: bool,
    task: Option<Waker>,

    pub sender: Sender,
    pub receiver: Receiver,
    /// Counts what the receiver holds against the flow's task, though the carrier's has charged it.
    pub received: Attribution,
    pub turn: Turn,
    /// Its last read emptied its source, so it is no bulk flow and may skip the queue.
    pub sparse: bool,
    pub listed: Listed,

    pub inbox: Inbox,
    pub fragments: Reassembly,
    pub next_datagram: u64,
    /// Where its latest datagram ends in the datagram lane.
    pub datagram_mark: u64,
}

/// Where a flow stands with its wish to read more from its source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Idle,
    Wanted,
    Granted(Lane, usize),
}

/// Which of the schedule's lists the flow is on, so that it is on each at most once.
#[derive(Default)]
pub(super) struct Listed {
    pub for_turn: bool,
    pub for_credit: bool,
    pub for_tick: bool,
}

impl Flow {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            claimed: false,
            charge: None,
            slot: None,
            open: None,
            reset: None,
            was_refused: false,
            is_connected: false,
            lacks_farewell: false,
            omits_farewell: false,
            task: None,
            sender: Sender::default(),
            receiver: Receiver::default(),
            received: Attribution::default(),
            turn: Turn::Idle,
            sparse: true,
            listed: Listed::default(),
            inbox: Inbox::default(),
            fragments: Reassembly::default(),
            next_datagram: 0,
            datagram_mark: 0,
        }
    }

    /// Any member can name flows and never open them, so those get only memory that is to spare.
    pub fn may_hold_data(&self, budget: &Budget) -> bool {
        self.claimed || budget.usage().is_plentiful()
    }

    /// One task drives both directions of a flow, so one waker serves every wait.
    pub fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.task.as_ref().is_some_and(|task| task.will_wake(cx.waker())) {
            self.task = Some(cx.waker().clone());
            self.received.attach();
            self.inbox.attach();
        }
        Poll::Pending
    }

    pub fn wake(&mut self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    pub fn on_reset(&mut self, ending: Ending) {
        self.reset.get_or_insert(ending);
        self.wake();
    }
}
