//! The state that a session keeps for one flow. Frames can overtake a flow's OPEN, so the state
//! covers a byte stream, datagrams and a circuit's messages. The unused parts stay empty.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use farspan_flow::{Attribution, Budget, DatagramQueue};
use farspan_model::CloseReason;

use super::limits::RequestSlot;
use super::messages::MessageQueues;
use crate::proto::fragments::Reassembler;
use crate::proto::frame::{OpenFrame, TrafficClass};
use crate::proto::stream::{ReceiveBuffer, SendBuffer};

/// The classes in which flows wait for their turn. One that finds the express class full uses these.
pub(super) const QUEUED_CLASSES: [TrafficClass; 2] = [TrafficClass::Short, TrafficClass::Bulk];
/// A transfer counts as short for this many bytes, which most web pages and their parts are within.
const SHORT_TRANSFER: usize = 128 << 10;
/// A flow with more than this in flight is a transfer, even if its source delivers in small pieces.
const MAX_INTERACTIVE: usize = 256 << 10;

#[derive(Default)]
pub(super) struct SessionFlow {
    pub id: u64,
    /// The flow has been opened, so a channel owns it and will remove it.
    pub is_opened: bool,
    /// The charge for this struct, until the flow is opened and its service counts it.
    pub charge: Option<farspan_flow::Charge>,
    /// Counts a flow that the peer opened against the limit for its kind.
    pub slot: Option<RequestSlot>,
    /// The OPEN of a flow that this node opened, kept for a migration until the flow is connected.
    pub open: Option<Box<OpenFrame>>,
    pub reset: Option<CloseReason>,
    /// The reset said that the target was never reached.
    pub was_refused: bool,
    pub is_connected: bool,
    /// The peer's source has ended without a TLS `close_notify`.
    pub peer_truncated: bool,
    /// This node's source has ended without a TLS `close_notify`, which the FIN will report.
    pub local_truncated: bool,
    waker: Option<Waker>,

    pub sender: SendBuffer,
    pub receiver: ReceiveBuffer,
    /// Attributes the receive buffer to the flow's task, though the transport's task allocated it.
    pub received: Attribution,
    pub grant: SendGrant,
    /// The flow's last read emptied its source, so it may use the express class.
    pub sparse: bool,
    /// The bytes that the flow has read since it last had nothing to send and nothing in flight.
    pub transfer_size: usize,
    pub scheduled: Scheduled,
    /// Whether the flow waits for a path for as long as TCP would.
    pub outlasts_outages: bool,
    /// Since when the flow has had data to deliver during an outage.
    pub undelivered_since: Option<Instant>,

    pub inbox: DatagramQueue,
    pub fragments: Reassembler,
    pub next_datagram: u64,
    /// The position in the queue of datagrams at which this flow's latest one ends.
    pub datagram_end: u64,

    pub messages: Option<Box<MessageQueues>>,
}

/// The state of a flow's request to read more from its source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum SendGrant {
    #[default]
    Idle,
    Requested,
    Granted(Grant),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Grant {
    pub class: TrafficClass,
    pub bytes: usize,
}

/// Which of the scheduler's lists the flow is on, so that it is on each at most once.
#[derive(Default)]
pub(super) struct Scheduled {
    pub for_send: [bool; QUEUED_CLASSES.len()],
    pub for_credit: bool,
    pub for_tick: bool,
}

impl SessionFlow {
    pub fn new(id: u64) -> Self {
        Self { id, sparse: true, ..Self::default() }
    }

    pub fn is_interactive(&self) -> bool {
        self.sparse && self.sender.buffered() < MAX_INTERACTIVE
    }

    /// The class of the flow's stream data when that cannot go express.
    pub fn queued_class(&self) -> TrafficClass {
        if self.transfer_size < SHORT_TRANSFER { TrafficClass::Short } else { TrafficClass::Bulk }
    }

    /// Any member can name flows and never open them, so such flows get only spare memory.
    pub fn may_hold_data(&self, budget: &Budget) -> bool {
        self.is_opened || budget.usage().is_low_pressure()
    }

    /// One task drives both directions of a flow, so one waker serves every wait.
    pub fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.waker.as_ref().is_some_and(|task| task.will_wake(cx.waker())) {
            self.waker = Some(cx.waker().clone());
            self.received.attach();
            self.inbox.attach();
        }
        Poll::Pending
    }

    pub fn wake(&mut self) {
        if let Some(task) = self.waker.take() {
            task.wake();
        }
    }

    pub fn on_reset(&mut self, reason: CloseReason) {
        self.reset.get_or_insert(reason);
        self.wake();
    }
}
