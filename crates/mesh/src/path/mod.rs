//! A path is one connection to another node's worker: a trunk, or a circuit through transit nodes.
//!
//! A path accepts its session's frames at any time, and sends them only while it is the session's
//! current path. A trunk also carries gossip, and a hop session of its own for circuits.
//!
//! [`establish`] makes a path from a connection, [`mux`] moves its frames, [`PeerPath::dead_for`]
//! declares it dead, and [`selection`] chooses among the paths that are alive.

mod establish;
mod mux;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use farspan_model::{Generation, NodeName, TransportKind};
use farspan_quic::PathStats;
use parking_lot::Mutex;

use crate::link_state::GossipKey;
use crate::proto::frame::ControlFrame;
use crate::proto::liveness::Liveness;
use crate::proto::routing::{self, Cost, MinRttFilter};
use crate::session::{MemoryOverhead, Session};

/// An honest peer passes on a few, such as an advertisement whose certificate has expired.
const MAX_BAD_SIGNATURES: u32 = 256;

pub(crate) struct PeerPath {
    /// The ID is above zero, and higher for a later path.
    pub id: u64,
    pub info: PathInfo,
    pub created: Instant,
    pub session: Arc<Session>,
    /// The session whose flows are the circuits that cross this path. Only a trunk has one.
    pub hop_session: Option<Arc<Session>>,
    state: Mutex<PathState>,
}

/// The other end of a path, and how it is reached.
pub(crate) struct PathInfo {
    pub name: NodeName,
    pub key: [u8; 32],
    pub generation: Generation,
    pub is_draining: bool,
    /// The transport of a trunk.
    pub transport: Option<TransportKind>,
    /// The transit nodes of a circuit, the nearest first.
    pub via: Arc<[NodeName]>,
    /// Whether this node opened the connection.
    pub is_outbound: bool,
}

struct PathState {
    stats: PathStats,
    liveness: Liveness,
    min_rtt: MinRttFilter,
    /// Unsent frames of the kinds that a worker sends once in its life.
    announcements: Vec<ControlFrame>,
    /// Unsent gossip, with at most one frame for each member and each revoked key.
    gossip: BTreeMap<GossipKey, ControlFrame>,
    next_gossip: Instant,
    /// When the peer last sent the session anything on this path.
    last_used: Instant,
    /// Whether the hop session sends before the end-to-end session in the next poll.
    is_hop_first: bool,
    bad_signatures: u32,
    /// Once this is set, the transport closes with it as the reason.
    closed: Option<String>,
    waker: Option<Waker>,
}

impl PeerPath {
    fn new(
        id: u64,
        info: PathInfo,
        stats: PathStats,
        session: Arc<Session>,
        hop_session: Option<Arc<Session>>,
    ) -> Arc<Self> {
        let now = Instant::now();
        let state = PathState {
            stats,
            liveness: Liveness::new(now),
            min_rtt: MinRttFilter::new(now, stats.rtt),
            announcements: Vec::new(),
            gossip: BTreeMap::new(),
            next_gossip: now,
            last_used: now,
            is_hop_first: false,
            bad_signatures: 0,
            closed: None,
            waker: None,
        };
        if let Some(hop_session) = &hop_session {
            hop_session.migrate(id, &info.via);
        }
        Arc::new(Self { id, info, created: now, session, hop_session, state: state.into() })
    }

    pub fn is_trunk(&self) -> bool {
        self.hop_session.is_some()
    }

    pub fn transport(&self) -> Option<TransportKind> {
        self.info.transport
    }

    pub fn stats(&self) -> PathStats {
        self.state.lock().stats
    }

    pub fn cost(&self) -> Cost {
        let state = self.state.lock();
        routing::cost(state.min_rtt.get(), state.stats.loss)
    }

    /// For how long the path has been dead, or `None` if it is alive. A path is declared dead when
    /// it is closed, or from its [`Liveness`] timeout until the next acknowledgement.
    pub fn dead_for(&self, now: Instant) -> Option<Duration> {
        let state = self.state.lock();
        match state.closed {
            Some(_) => Some(Duration::MAX),
            None => state.liveness.dead_for(now, state.stats.rtt),
        }
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        self.dead_for(now).is_none()
    }

    /// The memory of the connection and its hop session. A closed path is about to free its own.
    pub fn overhead(&self) -> MemoryOverhead {
        let state = self.state.lock();
        if state.closed.is_some() {
            return MemoryOverhead::default();
        }
        let mut overhead = self.hop_session.as_ref().map(|hop| hop.overhead()).unwrap_or_default();
        overhead.buffers += state.stats.buffered;
        overhead
    }

    /// Migrates the session to this path.
    pub fn activate(&self) {
        self.session.migrate(self.id, &self.info.via);
        self.update(|_| {});
    }

    pub fn announce(&self, frame: ControlFrame) {
        self.update(|state| state.announcements.push(frame));
    }

    pub fn gossip(&self, frames: impl IntoIterator<Item = (GossipKey, ControlFrame)>) {
        self.update(|state| state.gossip.extend(frames));
    }

    /// Counts gossip that has failed its check, and closes the path after too much of it.
    pub fn on_bad_signature(&self) {
        self.update(|state| {
            state.bad_signatures += 1;
            if state.bad_signatures > MAX_BAD_SIGNATURES {
                state.closed = Some("it passes on what is not rightly signed".into());
            }
        });
    }

    pub fn close(&self, reason: &str) {
        self.update(|state| _ = state.closed.get_or_insert_with(|| reason.into()));
    }

    /// Applies `change`, and wakes the transport's task.
    fn update(&self, change: impl FnOnce(&mut PathState)) {
        let mut state = self.state.lock();
        change(&mut state);
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }
}
