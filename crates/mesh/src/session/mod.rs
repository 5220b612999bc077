//! A session holds every flow between this worker and one worker of a peer.
//!
//! A session needs only unordered messages and datagrams from a path. It has its own flow IDs,
//! offsets and credits, so it can send on several paths at once, and leave one by repeating whatever
//! that may have lost. One lock guards it. The task of each connection and of each flow takes that
//! lock for bookkeeping only, and never across encryption, a read or a write.

mod channel;
mod flow;
mod handlers;
mod limits;
mod messages;
mod migration;
mod outage;
mod paths;
mod receive;
mod scheduler;
mod send_queue;
#[cfg(test)]
pub mod tests;
mod transmit;
mod wakers;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use channel::MeshChannel;
use farspan_flow::Budget;
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol};
use farspan_quic::PathStats;
use flow::SessionFlow;
pub(crate) use handlers::FlowHandlers;
pub use handlers::IncomingFlow;
use migration::{AwaitingOpen, CloseFrames};
pub(crate) use outage::SHORT_OUTAGE;
use parking_lot::Mutex;
use paths::SessionPaths;
pub(crate) use paths::{PathAssignment, PathSender};
use scheduler::FlowScheduler;
use tokio::sync::watch;

use crate::proto::frame::{FlowFrame, HOP_PREFIX, OpenFrame};
use crate::proto::replay_window::{RELIABLE_LEAD, ReplayWindow};
use crate::proto::requests::MeshRequest;
use crate::proto::requests::kind::outlasts_outages;
use crate::transport::MuxError;

/// The most flows that each node may open in one session. More are refused, with a record.
const MAX_FLOWS: usize = 100_000;
/// A request must fit one message, or the peer would close the trunk with all of its flows.
const MAX_REQUEST: usize = 60 << 10;
/// The most circuits that each node may open on one trunk.
const MAX_CIRCUITS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionScope {
    /// The session between an entry and an exit, which uses the best paths.
    EndToEnd,
    /// The session of one trunk, for the circuits that cross it.
    Hop,
    /// A draining worker's end of a connection to its successor, which carries one circuit.
    ToSuccessor,
    /// The successor's end of that connection.
    FromPredecessor,
}

/// The memory that a peer makes this node spend apart from its open flows.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryOverhead {
    /// Frames that the peer does not read or finish, and flows that it does not open. The memory
    /// budget counts these.
    pub buffers: usize,
    /// What is remembered of the peer's earlier flows and messages.
    pub history: usize,
}

pub(crate) struct Session {
    this: std::sync::Weak<Self>,
    peer: NodeName,
    handlers: Arc<FlowHandlers>,
    /// Whether the peer's worker has a successor.
    is_draining: watch::Sender<bool>,
    state: Mutex<SessionState>,
}

struct SessionState {
    flows: HashMap<u64, Box<SessionFlow>>,
    /// The ID of the next flow that this node opens. Its low bit never changes.
    next_flow: u64,
    /// The number of open flows that each node began, indexed by the low bit of their IDs.
    counts: [usize; 2],
    max_flows: usize,
    /// The number of the peer's flows whose OPEN has not arrived.
    pending: usize,
    /// The IDs that the peer has used, without their low bit.
    seen: ReplayWindow,
    scheduler: FlowScheduler,
    close_frames: CloseFrames,
    /// The flows that a frame has named before their OPEN arrived, oldest first.
    awaiting_open: VecDeque<AwaitingOpen>,
    paths: SessionPaths,
    /// The paths that have failed since their frames were last repeated.
    lost_paths: Vec<u64>,
    /// Whether the flows are the hops of circuits.
    carries_circuits: bool,
    /// When the flows were last checked, if the session has had no live path since.
    last_outage_check: Option<Instant>,
    /// Why the session has ended.
    closed: Option<CloseReason>,
}

impl Session {
    /// The ID of the one path of a session that carries circuits, and so ends with its trunk.
    pub const OWN_PATH: u64 = 0;

    pub fn new(
        local: &NodeName,
        peer: NodeName,
        scope: SessionScope,
        budget: Budget,
        handlers: Arc<FlowHandlers>,
        stats: PathStats,
    ) -> Arc<Self> {
        let (prefix, max_flows) = match scope {
            SessionScope::EndToEnd => (&[][..], MAX_FLOWS),
            SessionScope::Hop => (HOP_PREFIX, MAX_CIRCUITS),
            SessionScope::ToSuccessor | SessionScope::FromPredecessor => (HOP_PREFIX, 1),
        };
        let carries_circuits = scope != SessionScope::EndToEnd;
        let mut paths = SessionPaths::default();
        if carries_circuits {
            let id = Self::OWN_PATH;
            paths.assign(vec![PathAssignment { id, via: [].into(), stats, is_standby: false }]);
        }
        let state = Mutex::new(SessionState {
            flows: HashMap::new(),
            // The names decide the parity, not who dialled, so that IDs hold on every path.
            next_flow: u64::from(*local > peer || scope == SessionScope::FromPredecessor),
            counts: [0; 2],
            max_flows,
            pending: 0,
            seen: ReplayWindow::new(RELIABLE_LEAD),
            scheduler: FlowScheduler::new(budget, stats, prefix),
            close_frames: CloseFrames::default(),
            awaiting_open: VecDeque::new(),
            paths,
            lost_paths: Vec::new(),
            carries_circuits,
            last_outage_check: None,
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

    /// Opens a flow. That takes no round trip, so a refusal arrives later as a reset.
    pub fn open<R: MeshRequest>(
        self: Arc<Self>,
        protocol: Protocol,
        request: &R,
    ) -> Result<MeshChannel, CloseReason> {
        let open = Box::new(OpenFrame { kind: R::KIND, protocol, request: request.encode() });
        if open.request.len() > MAX_REQUEST {
            return Err(CloseCode::Unsupported
                .by(Party::Node)
                .with_detail("its request is too large for a trunk"));
        }
        let mut state = self.state.lock();
        let id = state.next_flow;
        state.closed.clone().map_or(Ok(()), Err)?;
        let flow = state.insert(id)?;
        flow.is_opened = true;
        flow.outlasts_outages = outlasts_outages(R::KIND, protocol);
        flow.open = Some(open.clone());
        state.next_flow += 2;
        state.scheduler.queue.send_control(id, FlowFrame::Open(open));
        drop(state);
        Ok(MeshChannel::new(self, id))
    }

    pub fn is_draining(&self) -> bool {
        *self.is_draining.borrow()
    }

    pub fn set_draining(&self) {
        self.is_draining.send_replace(true);
    }

    pub fn has_flows(&self) -> bool {
        self.state.lock().counts != [0; 2]
    }

    /// The total bytes that the session has sent on `path` since it was assigned.
    pub fn sent_on(&self, path: u64) -> u64 {
        self.state.lock().paths.get(path).map_or(0, |path| path.sent)
    }

    /// Whether bulk data has waited for the paths within the last `period`.
    pub fn is_backlogged(&self, now: Instant, period: Duration) -> bool {
        self.state.lock().paths.backlog_since(now, period).is_some()
    }

    pub fn overhead(&self) -> MemoryOverhead {
        let state = self.state.lock();
        let unopened = state.awaiting_open.capacity() * size_of::<AwaitingOpen>();
        MemoryOverhead {
            buffers: state.scheduler.queue.backlog() + state.pending * size_of::<SessionFlow>(),
            history: state.seen.size() + state.close_frames.size() + unopened,
        }
    }

    /// Resets every flow, and opens no more.
    pub fn close(&self, reason: &str) {
        self.state.lock().closed = Some(self.path_lost(reason));
        self.reset_flows(reason);
    }

    /// Takes messages that have arrived on any path. An error means that the peer is broken.
    pub fn receive(
        &self,
        now: Instant,
        mut messages: impl Iterator<Item = Bytes>,
    ) -> Result<(), MuxError> {
        let mut state = self.state.lock();
        let mut opened = Vec::new();
        let outcome = messages.try_for_each(|message| state.receive(now, message, &mut opened));
        drop(state);
        if let Some(this) = self.this.upgrade() {
            for (id, open) in opened {
                self.handlers.dispatch(now, &self.peer, open, MeshChannel::new(this.clone(), id));
            }
        }
        outcome.inspect_err(|error| self.reset_flows(&error.to_string()))
    }
}

impl SessionState {
    /// Whether this node opened the flow.
    fn is_local(&self, id: u64) -> bool {
        id % 2 == self.next_flow % 2
    }

    fn insert(&mut self, id: u64) -> Result<&mut SessionFlow, CloseReason> {
        let count = &mut self.counts[id as usize % 2];
        if *count >= self.max_flows {
            return Err(CloseCode::FlowLimit
                .by(Party::Node)
                .with_detail(format_args!("two nodes have at most {} flows", self.max_flows)));
        }
        *count += 1;
        Ok(self.flows.entry(id).insert_entry(Box::new(SessionFlow::new(id))).into_mut())
    }

    /// Forgets a flow. Frames that still arrive for it are ignored.
    fn remove(&mut self, id: u64) -> Option<Box<SessionFlow>> {
        let mut flow = self.flows.remove(&id)?;
        self.counts[id as usize % 2] -= 1;
        self.pending -= usize::from(!flow.is_opened);
        self.scheduler.return_grant(&mut flow);
        Some(flow)
    }
}
