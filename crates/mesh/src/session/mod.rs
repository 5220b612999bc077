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
pub use channel::Channel;
use farspan_flow::Budget;
use farspan_logic::seen::Seen;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason};
use farspan_transport::carrier::{Loaded, Parcel, Path};
use farspan_wire::requests::Request;
use farspan_wire::trunk::{Body, HOP_MARK, Open};
use flow::Flow;
pub(crate) use handlers::Handlers;
pub use handlers::Incoming;
use parking_lot::Mutex;
use resume::Farewells;
use schedule::Schedule;
use tokio::sync::watch;

/// The flows that each node may have open in one session. More are refused, with a record.
const MAX_FLOWS: usize = 100_000;
/// It must fit one message, or the peer would close the trunk under every flow.
const MAX_REQUEST: usize = 60 << 10;
/// And the circuits on one trunk.
const MAX_CIRCUITS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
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
pub(crate) struct Overhead {
    /// Frames that it does not take or finish, and flows that it does not open. The budget counts these.
    pub buffers: usize,
    /// What is remembered of its earlier flows.
    pub history: usize,
}

pub(crate) struct Session {
    this: std::sync::Weak<Self>,
    peer: NodeName,
    handlers: Arc<Handlers>,
    /// Whether the peer's worker has a successor.
    pub is_retired: watch::Sender<bool>,
    state: Mutex<State>,
}

struct State {
    flows: HashMap<u64, Box<Flow>>,
    /// The number of the next flow that this node opens. Its low bit never changes.
    next_flow: u64,
    /// The open flows that each node began, by the low bit of their numbers.
    counts: [usize; 2],
    max_flows: usize,
    /// Those of the peer's flows whose OPEN has not arrived.
    unclaimed: usize,
    /// The peer's numbers, without their low bit.
    seen: Seen,
    schedule: Schedule,
    farewells: Farewells,
    /// Flows that a frame has named before any has opened them, and since when.
    unopened: VecDeque<(Instant, u64)>,
    /// The one carrier that may load, and the transit nodes on it.
    way: u64,
    via: Option<Arc<[NodeName]>>,
    /// Why the session is over.
    closed: Option<Ending>,
}

impl Session {
    /// The carrier that a session is on until it is moved.
    pub const FIRST_WAY: u64 = 0;

    pub fn new(
        own_name: &NodeName,
        peer: NodeName,
        scope: Scope,
        budget: Budget,
        handlers: Arc<Handlers>,
        path: Path,
    ) -> Arc<Self> {
        let (mark, max_flows) = match scope {
            Scope::EndToEnd => (&[][..], MAX_FLOWS),
            Scope::Hop => (HOP_MARK, MAX_CIRCUITS),
            Scope::ToSuccessor | Scope::FromPredecessor => (HOP_MARK, 1),
        };
        let state = Mutex::new(State {
            flows: HashMap::new(),
            // By name, not by who dialled, so that the numbers hold on any carrier.
            next_flow: u64::from(*own_name > peer || scope == Scope::FromPredecessor),
            counts: [0; 2],
            max_flows,
            unclaimed: 0,
            seen: Seen::default(),
            schedule: Schedule::new(budget, path, mark),
            farewells: Farewells::default(),
            unopened: VecDeque::new(),
            way: Self::FIRST_WAY,
            via: None,
            closed: None,
        });
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            peer,
            handlers,
            is_retired: watch::Sender::default(),
            state,
        })
    }

    /// It takes no round trip: a refusal comes later, as a reset.
    pub fn open<R: Request>(
        self: Arc<Self>,
        protocol: Protocol,
        request: &R,
    ) -> Result<Channel, Ending> {
        let open = Box::new(Open { kind: R::KIND, protocol, request: request.encode() });
        if open.request.len() > MAX_REQUEST {
            return Err(Ending::new(Reason::Unsupported, Party::Node)
                .because("its request is too large for a trunk"));
        }
        let mut state = self.state.lock();
        let id = state.next_flow;
        state.closed.clone().map_or(Ok(()), Err)?;
        let flow = state.insert(id)?;
        (flow.claimed, flow.open) = (true, Some(open.clone()));
        state.next_flow += 2;
        state.schedule.outbox.send_control(id, Body::Open(open));
        drop(state);
        Ok(Channel::new(self, id))
    }

    pub fn has_flows(&self) -> bool {
        self.state.lock().counts != [0; 2]
    }

    pub fn overhead(&self) -> Overhead {
        let state = self.state.lock();
        let unopened = state.unopened.capacity() * size_of::<(Instant, u64)>();
        Overhead {
            buffers: state.schedule.outbox.backlog() + state.unclaimed * size_of::<Flow>(),
            history: state.seen.size() + state.farewells.size() + unopened,
        }
    }

    /// Resets every flow, and opens no more.
    pub fn close(&self, why: &str) {
        self.state.lock().closed = Some(self.lost(why));
        self.abandon(why);
    }

    /// Takes what has arrived by any carrier. An error means that the peer is broken.
    pub fn unload(
        &self,
        now: Instant,
        mut arrivals: impl Iterator<Item = Bytes>,
    ) -> Result<(), String> {
        let (mut state, mut opened) = (self.state.lock(), Vec::new());
        let outcome = arrivals.try_for_each(|arrival| state.receive(now, arrival, &mut opened));
        drop(state);
        if let Some(this) = self.this.upgrade() {
            opened.into_iter().for_each(|(id, open)| {
                self.handlers.dispatch(now, &self.peer, open, Channel::new(this.clone(), id))
            });
        }
        outcome.inspect_err(|why| self.abandon(why))
    }

    /// One turn of the carrier `way`, which gets nothing unless the session is on it.
    pub fn load(
        &self,
        way: u64,
        cx: &Context<'_>,
        now: Instant,
        (path, room): (Path, i64),
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String> {
        match &mut *self.state.lock() {
            State { flows, schedule, way: own, .. } if *own == way => {
                schedule.load(cx, now, flows, path, room, out)
            }
            _ => Ok(Loaded { idle: true, ..Loaded::default() }),
        }
    }

    fn lost(&self, why: &str) -> Ending {
        Ending::new(Reason::TrunkLost, Party::Peer)
            .because(format_args!("lost the way to {}: {why}", self.peer))
    }
}

impl State {
    /// Whether this node opened the flow.
    fn is_ours(&self, id: u64) -> bool {
        id % 2 == self.next_flow % 2
    }

    fn insert(&mut self, id: u64) -> Result<&mut Flow, Ending> {
        let count = &mut self.counts[id as usize % 2];
        if *count >= self.max_flows {
            return Err(Ending::new(Reason::FlowLimit, Party::Node)
                .because(format_args!("two nodes have at most {} flows", self.max_flows)));
        }
        *count += 1;
        Ok(self.flows.entry(id).insert_entry(Box::new(Flow::new(id))).into_mut())
    }

    /// Forgets a flow. Whatever still arrives for it is ignored.
    fn remove(&mut self, id: u64) -> Option<Box<Flow>> {
        let mut flow = self.flows.remove(&id)?;
        self.counts[id as usize % 2] -= 1;
        self.unclaimed -= usize::from(!flow.claimed);
        self.schedule.return_grant(&mut flow);
        Some(flow)
    }
}
