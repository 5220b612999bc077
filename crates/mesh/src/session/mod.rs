//! The flow layer: every flow between this worker and one of a peer.
//!
//! A session knows nothing of its carrier but unordered messages and datagrams. Flow numbers,
//! offsets and credits are its own, so it can move to another carrier by saying everything again.
//! One lock guards it, taken by the carrier's task and by each flow's, and never held across a read
//! or a write.

mod channel;
mod flow;
mod handlers;
mod limits;
mod outbox;
mod receive;
mod resume;
mod schedule;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use bytes::Bytes;
pub use channel::MeshChannel;
use farspan_flow::Budget;
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol};
use farspan_quic::{PathStats, SendStatus};
use flow::SessionFlow;
pub(crate) use handlers::FlowHandlers;
pub use handlers::IncomingFlow;
use parking_lot::Mutex;
use resume::CloseFrames;
use schedule::FlowScheduler;
use tokio::sync::watch;

use crate::proto::frame::{FlowFrame, HOP_PREFIX, OpenFrame};
use crate::proto::requests::MeshRequest;
use crate::proto::used_ids::ReplayWindow;
use crate::transport::Outgoing;

/// The flows that each node may have open in one session. More are refused, with a record.
const MAX_FLOWS: usize = 100_000;
/// It must fit one message, or the peer would close the trunk under every flow.
const MAX_REQUEST: usize = 60 << 10;
/// And the circuits on one trunk.
const MAX_CIRCUITS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionScope {
    /// From entry to exit, over whichever way is best.
    EndToEnd,
    /// Of one trunk, for the circuits that cross it.
    Hop,
    /// The two ends of a connection between workers of one node, for a circuit of the earlier.
    ToSuccessor,
    FromPredecessor,
}

/// The memory that a peer makes this node spend apart from its open flows.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryOverhead {
    /// Frames that it does not take or finish, and flows that it does not open. The budget counts these.
    pub buffers: usize,
    /// What is remembered of its earlier flows.
    pub history: usize,
}

pub(crate) struct Session {
    this: std::sync::Weak<Self>,
    peer: NodeName,
    handlers: Arc<FlowHandlers>,
    /// Whether the peer's worker has a successor.
    pub is_draining: watch::Sender<bool>,
    state: Mutex<State>,
}

struct State {
    flows: HashMap<u64, Box<SessionFlow>>,
    /// The number of the next flow that this node opens. Its low bit never changes.
    next_flow: u64,
    /// The open flows that each node began, by the low bit of their numbers.
    counts: [usize; 2],
    max_flows: usize,
    /// Those of the peer's flows whose OPEN has not arrived.
    pending: usize,
    /// The peer's numbers, without their low bit.
    seen: ReplayWindow,
    scheduler: FlowScheduler,
    close_frames: CloseFrames,
    /// Flows that a frame has named before any has opened them, and since when.
    awaiting_open: VecDeque<(Instant, u64)>,
    /// The one carrier that may load, and the transit nodes on it.
    path_id: u64,
    via: Option<Arc<[NodeName]>>,
    /// Why the session is over.
    closed: Option<CloseReason>,
}

impl Session {
    /// The carrier that a session is on until it is moved.
    pub const INITIAL_PATH: u64 = 0;

    pub fn new(
        own_name: &NodeName,
        peer: NodeName,
        scope: SessionScope,
        budget: Budget,
        handlers: Arc<FlowHandlers>,
        path: PathStats,
    ) -> Arc<Self> {
        let (mark, max_flows) = match scope {
            SessionScope::EndToEnd => (&[][..], MAX_FLOWS),
            SessionScope::Hop => (HOP_PREFIX, MAX_CIRCUITS),
            SessionScope::ToSuccessor | SessionScope::FromPredecessor => (HOP_PREFIX, 1),
        };
        let state = Mutex::new(State {
            flows: HashMap::new(),
            // By name, not by who dialled, so that the numbers hold on any carrier.
            next_flow: u64::from(*own_name > peer || scope == SessionScope::FromPredecessor),
            counts: [0; 2],
            max_flows,
            pending: 0,
            seen: ReplayWindow::default(),
            scheduler: FlowScheduler::new(budget, path, mark),
            close_frames: CloseFrames::default(),
            awaiting_open: VecDeque::new(),
            path_id: Self::INITIAL_PATH,
            via: None,
            closed: None,
        });
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            peer,
            handlers,
            is_draining: watch::Sender::default(),
            state,
        })
    }

    /// It takes no round trip: a refusal comes later, as a reset.
    pub fn open<R: MeshRequest>(
        self: Arc<Self>,
        protocol: Protocol,
        request: &R,
    ) -> Result<MeshChannel, CloseReason> {
        let open = Box::new(OpenFrame { kind: R::KIND, protocol, request: request.encode() });
        if open.request.len() > MAX_REQUEST {
            return Err(CloseReason::new(CloseCode::Unsupported, Party::Node)
                .with_detail("its request is too large for a trunk"));
        }
        let mut state = self.state.lock();
        let id = state.next_flow;
        state.closed.clone().map_or(Ok(()), Err)?;
        let flow = state.insert(id)?;
        (flow.is_opened, flow.open) = (true, Some(open.clone()));
        state.next_flow += 2;
        state.scheduler.queue.send_control(id, FlowFrame::Open(open));
        drop(state);
        Ok(MeshChannel::new(self, id))
    }

    pub fn has_flows(&self) -> bool {
        self.state.lock().counts != [0; 2]
    }

    pub fn overhead(&self) -> MemoryOverhead {
        let state = self.state.lock();
        let unopened = state.awaiting_open.capacity() * size_of::<(Instant, u64)>();
        MemoryOverhead {
            buffers: state.scheduler.queue.backlog() + state.pending * size_of::<SessionFlow>(),
            history: state.seen.size() + state.close_frames.size() + unopened,
        }
    }

    /// Resets every flow, and opens no more.
    pub fn close(&self, why: &str) {
        self.state.lock().closed = Some(self.path_lost(why));
        self.reset_flows(why);
    }

    /// Takes what has arrived by any carrier. An error means that the peer is broken.
    pub fn receive(
        &self,
        now: Instant,
        mut arrivals: impl Iterator<Item = Bytes>,
    ) -> Result<(), String> {
        let mut state = self.state.lock();
        let mut opened = Vec::new();
        let outcome = arrivals.try_for_each(|arrival| state.receive(now, arrival, &mut opened));
        drop(state);
        if let Some(this) = self.this.upgrade() {
            opened.into_iter().for_each(|(id, open)| {
                self.handlers.dispatch(now, &self.peer, open, MeshChannel::new(this.clone(), id))
            });
        }
        outcome.inspect_err(|why| self.reset_flows(why))
    }

    /// One turn of the carrier `way`, which gets nothing unless the session is on it.
    pub fn transmit(
        &self,
        way: u64,
        cx: &Context<'_>,
        now: Instant,
        (path, room): (PathStats, i64),
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, String> {
        match &mut *self.state.lock() {
            State { flows, scheduler, path_id: own, .. } if *own == way => {
                scheduler.transmit(cx, now, flows, path, room, out)
            }
            _ => Ok(SendStatus { idle: true, ..SendStatus::default() }),
        }
    }

    fn path_lost(&self, why: &str) -> CloseReason {
        CloseReason::new(CloseCode::TrunkLost, Party::Peer)
            .with_detail(format_args!("lost the way to {}: {why}", self.peer))
    }
}

impl State {
    /// Whether this node opened the flow.
    fn is_local(&self, id: u64) -> bool {
        id % 2 == self.next_flow % 2
    }

    fn insert(&mut self, id: u64) -> Result<&mut SessionFlow, CloseReason> {
        let count = &mut self.counts[id as usize % 2];
        if *count >= self.max_flows {
            return Err(CloseReason::new(CloseCode::FlowLimit, Party::Node)
                .with_detail(format_args!("two nodes have at most {} flows", self.max_flows)));
        }
        *count += 1;
        Ok(self.flows.entry(id).insert_entry(Box::new(SessionFlow::new(id))).into_mut())
    }

    /// Forgets a flow. Whatever still arrives for it is ignored.
    fn remove(&mut self, id: u64) -> Option<Box<SessionFlow>> {
        let mut flow = self.flows.remove(&id)?;
        self.counts[id as usize % 2] -= 1;
        self.pending -= usize::from(!flow.is_opened);
        self.scheduler.return_grant(&mut flow);
        Some(flow)
    }
}
