//! What a session keeps for one flow. Frames can overtake the one that opens a flow, so it has room
//! for a byte stream and for datagrams before it knows which it carries; the unused half is empty.

use std::task::{Context, Poll, Waker};

use farspan_flow::{Attribution, Budget, DatagramQueue};
use farspan_model::CloseReason;

use super::limits::RequestSlot;
use super::outbox::TrafficClass;
use crate::proto::fragments::Reassembler;
use crate::proto::frame::OpenFrame;
use crate::proto::stream::{ReceiveBuffer, SendBuffer};

pub(super) struct SessionFlow {
    pub id: u64,
    /// A [`Channel`](super::Channel) owns it, and will remove it.
    pub is_opened: bool,
    /// For the flow itself, until it is claimed and its service counts it.
    pub charge: Option<farspan_flow::Charge>,
    /// Of a flow that the peer opened, if its kind has a limit.
    pub slot: Option<RequestSlot>,
    /// Of a flow that this node opened, until it is connected.
    pub open: Option<Box<OpenFrame>>,
    pub reset: Option<CloseReason>,
    /// The reset said that the target was never reached.
    pub was_refused: bool,
    pub is_connected: bool,
    /// The peer's source has ended without proof of its end.
    pub peer_truncated: bool,
    /// This node's source has, and the peer is to hear so with the FIN.
    pub local_truncated: bool,
    waker: Option<Waker>,

    pub sender: SendBuffer,
    pub receiver: ReceiveBuffer,
    /// Counts what the receiver holds against the flow's task, though the carrier's has charged it.
    pub received: Attribution,
    pub grant: SendGrant,
    /// Its last read emptied its source, so it is no bulk flow and may skip the queue.
    pub sparse: bool,
    pub scheduled: Scheduled,

    pub inbox: DatagramQueue,
    pub fragments: Reassembler,
    pub next_datagram: u64,
    /// Where its latest datagram ends in the datagram lane.
    pub datagram_end: u64,
}

/// Where a flow stands with its wish to read more from its source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SendGrant {
    Idle,
    Requested,
    Granted(TrafficClass, usize),
}

/// Which of the schedule's lists the flow is on, so that it is on each at most once.
#[derive(Default)]
pub(super) struct Scheduled {
    pub for_send: bool,
    pub for_credit: bool,
    pub for_tick: bool,
}

impl SessionFlow {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            is_opened: false,
            charge: None,
            slot: None,
            open: None,
            reset: None,
            was_refused: false,
            is_connected: false,
            peer_truncated: false,
            local_truncated: false,
            waker: None,
            sender: SendBuffer::default(),
            receiver: ReceiveBuffer::default(),
            received: Attribution::default(),
            grant: SendGrant::Idle,
            sparse: true,
            scheduled: Scheduled::default(),
            inbox: DatagramQueue::default(),
            fragments: Reassembler::default(),
            next_datagram: 0,
            datagram_end: 0,
        }
    }

    /// Any member can name flows and never open them, so those get only memory that is to spare.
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

    pub fn on_reset(&mut self, close_reason: CloseReason) {
        self.reset.get_or_insert(close_reason);
        self.wake();
    }
}
