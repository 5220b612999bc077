//! A path leads to another node's worker. It is a trunk of one or more connections, or a circuit
//! through transit nodes.
//!
//! A path accepts its session's frames at any time, and sends them only while the session uses it.
//! A trunk also carries gossip, and a hop session of its own for circuits.
//!
//! | Module | Does |
//! |---|---|
//! | [`establish`] | makes a path from a connection |
//! | [`connections`], [`additional`] | spread a busy trunk over more connections, and dial those |
//! | [`mux`] | moves frames, and finds that the path has stalled |
//! | [`selection`], [`backup`] | choose the best path that is alive, and those to use beside it |

mod additional;
mod backup;
mod connections;
mod establish;
mod mux;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use additional::ConnectionDemand;
pub(crate) use backup::BackupState;
use connections::Connections;
pub(crate) use establish::PathOrigin;
use farspan_model::{Generation, NodeName, TransportKind};
use farspan_quic::{ClientSocket, PathStats, SharedCongestion};
use parking_lot::Mutex;

use crate::link_state::GossipKey;
use crate::proto::frame::{ControlFrame, TrunkBinding};
use crate::proto::liveness::PingIntervals;
use crate::proto::routing::{self, Cost, MinRttFilter};
use crate::proto::scaling::ScalingPolicy;
use crate::session::{MemoryOverhead, PathAssignment, Session};
use crate::transport::DialTarget;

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
    /// The version of the protocol that the peer speaks.
    pub version: u64,
    /// The transport of a trunk.
    pub transport: Option<TransportKind>,
    /// The address at the other end of a trunk.
    pub address: Option<SocketAddr>,
    /// The transit nodes of a circuit, the nearest first.
    pub via: Arc<[NodeName]>,
    /// Whether this node opened the connection.
    pub is_outbound: bool,
    pub binding: TrunkBinding,
    /// How this node dialled the trunk, if it can dial more connections in the same way.
    pub target: Option<DialTarget>,
    pub scaling: ScalingPolicy,
    /// The controller that the connections of a QUIC trunk share.
    pub congestion: Option<SharedCongestion>,
    /// The socket of a QUIC trunk that does not run on the mesh port.
    pub socket: Option<ClientSocket>,
}

struct PathState {
    connections: Connections,
    demand: ConnectionDemand,
    min_rtt: MinRttFilter,
    is_stalled: bool,
    /// Unsent frames of the kinds that are rare.
    announcements: Vec<ControlFrame>,
    /// Unsent gossip, with at most one frame for each member and each revoked key.
    gossip: BTreeMap<GossipKey, ControlFrame>,
    next_gossip: Instant,
    /// When the peer last sent the session anything on this path.
    last_used: Instant,
    /// Whether the hop session sends before the end-to-end session in the next poll.
    is_hop_first: bool,
    bad_signatures: u32,
    /// Once this is set, the connections close with it as the reason.
    closed: Option<String>,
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
            connections: Connections::new(now, stats, info.scaling),
            demand: ConnectionDemand::default(),
            is_stalled: false,
            min_rtt: MinRttFilter::new(now, stats.rtt),
            announcements: Vec::new(),
            gossip: BTreeMap::new(),
            next_gossip: now,
            last_used: now,
            is_hop_first: false,
            bad_signatures: 0,
            closed: None,
        };
        Arc::new(Self { id, info, created: now, session, hop_session, state: state.into() })
    }

    pub fn is_trunk(&self) -> bool {
        self.hop_session.is_some()
    }

    pub fn transport(&self) -> Option<TransportKind> {
        self.info.transport
    }

    pub fn stats(&self) -> PathStats {
        self.state.lock().connections.stats()
    }

    pub fn connection_count(&self) -> usize {
        self.state.lock().connections.count()
    }

    pub fn min_rtt(&self) -> Duration {
        self.state.lock().min_rtt.get()
    }

    /// When the peer last sent the session anything on this path.
    pub fn last_used(&self) -> Instant {
        self.state.lock().last_used
    }

    pub fn cost(&self) -> Cost {
        let state = self.state.lock();
        routing::cost(state.min_rtt.get(), state.connections.first.stats.loss)
    }

    /// For how long the path has been dead, or `None` if it is alive. A path is declared dead when
    /// it is closed, or from its [timeout](crate::proto::liveness) until the next acknowledgement.
    pub fn dead_for(&self, now: Instant) -> Option<Duration> {
        let state = self.state.lock();
        match state.closed {
            Some(_) => Some(Duration::MAX),
            None => state.connections.first.dead_for(now),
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
        // What a circuit's transport holds is its replay windows.
        let part = if self.is_trunk() { &mut overhead.buffers } else { &mut overhead.history };
        *part += state.connections.stats().buffered;
        overhead
    }

    pub fn assignment(&self, is_standby: bool) -> PathAssignment {
        PathAssignment { id: self.id, via: self.info.via.clone(), stats: self.stats(), is_standby }
    }

    pub fn set_ping_intervals(&self, intervals: PingIntervals) {
        let connections = &mut self.state.lock().connections;
        if std::mem::replace(&mut connections.ping_intervals, intervals) != intervals {
            connections.first.wake();
        }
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
        let mut state = self.state.lock();
        state.closed.get_or_insert_with(|| reason.into());
        state.connections.wake_all();
    }

    /// Applies `change`, and wakes the first connection's task.
    fn update(&self, change: impl FnOnce(&mut PathState)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.connections.first.wake();
    }
}
