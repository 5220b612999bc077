//! The flow layer: every flow between this node and one peer.
//!
//! A session knows nothing of its carrier but [`Cargo`]: unordered messages and datagrams. Flow
//! numbers, offsets and credits are the session's own. One lock guards it, taken by the carrier's
//! task and by each flow's, and never held across a read or a write.

mod channel;
mod flow;
mod outbox;
mod receive;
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
use farspan_transport::quic::{Cargo, Loaded, Parcel, Path};
use farspan_wire::trunk::{Body, Frame, Open};
use flow::Flow;
use outbox::Lane;
use parking_lot::Mutex;
use schedule::Schedule;
use tokio::sync::watch;

/// The flows that each node may have open on one trunk. More are refused, with a record.
const MAX_FLOWS: usize = 100_000;

/// Takes the flows of one kind that peers open. It runs on the trunk's core, and must not block.
pub type Handler = Box<dyn Fn(Incoming) + Send + Sync>;
/// By [`Open::kind`].
pub type Handlers = HashMap<u64, Handler>;

/// A flow that a peer has opened.
pub struct Incoming {
    /// Authenticated by its certificate.
    pub entry: NodeName,
    pub protocol: Protocol,
    pub request: Bytes,
    pub channel: Channel,
}

pub(crate) struct Session {
    this: std::sync::Weak<Self>,
    peer: NodeName,
    handlers: Arc<Handlers>,
    state: Mutex<State>,
}

struct State {
    flows: HashMap<u64, Box<Flow>>,
    /// The number of the next flow that this node opens. Its low bit never changes.
    next_flow: u64,
    /// The open flows that each node began, by the low bit of their numbers.
    counts: [usize; 2],
    /// The peer's numbers, without their low bit.
    seen: Seen,
    schedule: Schedule,
    peer_is_retiring: watch::Sender<bool>,
    /// Why the session is over.
    closed: Option<String>,
}

impl Session {
    pub fn new(
        own_name: &NodeName,
        peer: NodeName,
        budget: Budget,
        handlers: Arc<Handlers>,
        path: Path,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            flows: HashMap::new(),
            // By name, not by who dialled, so that the numbers hold on any carrier.
            next_flow: u64::from(*own_name > peer),
            counts: [0; 2],
            seen: Seen::default(),
            schedule: Schedule::new(budget, path),
            peer_is_retiring: watch::Sender::default(),
            closed: None,
        });
        Arc::new_cyclic(|this| Self { this: this.clone(), peer, handlers, state })
    }

    pub fn open(self: Arc<Self>, open: Open) -> Result<Channel, Ending> {
        let mut state = self.state.lock();
        let id = state.next_flow;
        if let Some(why) = &state.closed {
            return Err(self.lost(why));
        }
        state.insert(id)?.claimed = true;
        state.next_flow += 2;
        state.schedule.outbox.send_control(id, Body::Open(Box::new(open)));
        drop(state);
        Ok(Channel::new(self, id))
    }

    pub fn path(&self) -> Path {
        self.state.lock().schedule.outbox.path
    }

    /// Tells the peer to open its next flows with this worker's successor.
    pub fn retire(&self) {
        self.state.lock().schedule.outbox.send_frame(Lane::Express, Frame::Retiring);
    }

    pub fn peer_is_retiring(&self) -> watch::Receiver<bool> {
        self.state.lock().peer_is_retiring.subscribe()
    }

    /// Resets every flow, and has the carrier close.
    pub fn close(&self, why: String) {
        let mut state = self.state.lock();
        let ending = self.lost(state.closed.get_or_insert(why));
        state.flows.retain(|_, flow| flow.claimed);
        state.flows.values_mut().for_each(|flow| flow.on_reset(ending.clone()));
        state.schedule.outbox.wake_carrier();
    }

    fn lost(&self, why: &str) -> Ending {
        Ending::new(Reason::TrunkLost, Party::Peer)
            .because(format_args!("lost the trunk to {}: {why}", self.peer))
    }

    fn dispatch(&self, id: u64, Open { kind, protocol, request }: Open) {
        let Some(channel) = self.this.upgrade().map(|this| Channel::new(this, id)) else { return };
        match self.handlers.get(&kind) {
            Some(handler) => {
                handler(Incoming { entry: self.peer.clone(), protocol, request, channel })
            }
            None => farspan_flow::FarEnd::close(
                &channel,
                &Ending::new(Reason::Unsupported, Party::Node)
                    .because("the exit node is too old for this kind of flow"),
            ),
        }
    }
}

impl Cargo for Session {
    fn unload(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String> {
        if arrivals.is_empty() {
            return Ok(());
        }
        let mut opened = Vec::new();
        let mut state = self.state.lock();
        let outcome =
            arrivals.drain(..).try_for_each(|arrival| state.receive(now, arrival, &mut opened));
        drop(state);
        opened.into_iter().for_each(|(id, open)| self.dispatch(id, open));
        outcome
    }

    fn load(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: Path,
        room: i64,
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String> {
        let State { flows, schedule, closed, .. } = &mut *self.state.lock();
        match closed {
            Some(why) => Err(why.clone()),
            None => schedule.load(cx, now, flows, path, room, out),
        }
    }
}

impl State {
    /// Whether this node opened the flow.
    fn is_ours(&self, id: u64) -> bool {
        id % 2 == self.next_flow % 2
    }

    fn insert(&mut self, id: u64) -> Result<&mut Flow, Ending> {
        let count = &mut self.counts[id as usize % 2];
        if *count >= MAX_FLOWS {
            return Err(Ending::new(Reason::FlowLimit, Party::Node)
                .because(format_args!("a trunk carries at most {MAX_FLOWS} flows")));
        }
        *count += 1;
        Ok(self.flows.entry(id).insert_entry(Box::new(Flow::new(id))).into_mut())
    }

    /// Forgets a flow. Whatever still arrives for it is ignored.
    fn remove(&mut self, id: u64) -> Option<Box<Flow>> {
        let mut flow = self.flows.remove(&id)?;
        self.counts[id as usize % 2] -= 1;
        self.schedule.return_grant(&mut flow);
        Some(flow)
    }
}
