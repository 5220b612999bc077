//! The handle through which the rest of the node opens and accepts flows, and the state behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farspan_flow::{Budget, ServiceState};
use farspan_model::{
    AdvertisedAddress, CloseCode, CloseReason, Generation, NodeName, Party, Protocol,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout, timeout_at};

use crate::link_state::LinkStateDb;
use crate::path::PeerPath;
use crate::peer::MeshPeer;
use crate::proto::frame::ControlFrame;
use crate::proto::requests::MeshRequest;
use crate::proto::routing::{Advertiser, RouteTable};
use crate::session::{FlowHandlers, IncomingFlow, MeshChannel};
use crate::transport::TrunkDialer;

/// A path that has been dead for less than this still takes new flows, which migrate with the old.
const DEAD_PATH_GRACE: Duration = Duration::from_secs(3);
/// The first flow to a node after this long triggers path selection at once.
const WAKE_INTERVAL: Duration = Duration::from_secs(1);
/// The time, beyond the round trips, for peers to hear that this node is stopping.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A node has this even before it has an identity. A [`MeshMember`](crate::MeshMember) fills it.
pub struct Mesh {
    name: NodeName,
    pub(crate) generation: Generation,
    pub(crate) budget: Budget,
    /// Lists the circuits that cross this node, so that they can be closed when memory is short.
    pub transit_state: OnceLock<Arc<ServiceState>>,
    pub(crate) handlers: Arc<FlowHandlers>,
    /// This lock is taken before the lock of any path or session.
    pub(crate) state: Mutex<MeshState>,
    /// Makes the member run its next tick at once.
    pub(crate) wakeup: Notify,
    /// Wakes the tasks that wait for a path, after each tick.
    pub(crate) changed: Notify,
}

/// The settings that a reload may change.
#[derive(Clone, Default)]
pub struct MeshSettings {
    pub addresses: Vec<AdvertisedAddress>,
    /// Whether each of the addresses is on another uplink.
    pub is_multihomed: bool,
    pub dialer: TrunkDialer,
    pub is_transit: bool,
    /// The nodes that services name. A path to each is kept open.
    pub wanted: BTreeSet<NodeName>,
}

#[derive(Default)]
pub(crate) struct MeshState {
    pub settings: MeshSettings,
    pub peers: BTreeMap<NodeName, MeshPeer>,
    pub lsdb: LinkStateDb,
    pub advertiser: Advertiser,
    pub routes: RouteTable,
    /// Whether this node has had the time to hear of every member.
    pub is_synced: bool,
    /// Whether this worker has a successor.
    pub is_draining: bool,
    pub is_leaving: bool,
    pub last_path_id: u64,
}

/// Why a path cannot be had, and whether waiting can help.
pub(crate) enum Unavailable {
    Temporary(CloseReason),
    Permanent(CloseReason),
}

impl Mesh {
    pub fn new(name: NodeName, generation: Generation, budget: Budget) -> Arc<Self> {
        Arc::new(Self {
            name,
            generation,
            budget,
            transit_state: OnceLock::new(),
            handlers: Arc::default(),
            state: Mutex::default(),
            wakeup: Notify::new(),
            changed: Notify::new(),
        })
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    /// Registers `handler` for the flows that peers open with an `R`. The handler runs in the
    /// transport's task, and must not block.
    pub fn serve<R: MeshRequest>(&self, handler: impl Fn(IncomingFlow<R>) + Send + Sync + 'static) {
        self.handlers.add(handler);
    }

    pub fn configure(&self, settings: MeshSettings) {
        let mut state = self.state.lock();
        let old = &state.settings;
        if settings.addresses != old.addresses
            || settings.is_transit != old.is_transit
            || settings.is_multihomed != old.is_multihomed
        {
            state.advertiser.mark_stale();
        }
        state.settings = settings;
        self.wakeup.notify_one();
    }

    pub fn settings(&self) -> MeshSettings {
        self.state.lock().settings.clone()
    }

    /// Opens a flow to one of `exit`'s handlers, after waiting up to `timeout` for a path. Opening
    /// takes no round trip, so a refusal arrives later as a reset.
    pub async fn open<R: MeshRequest>(
        &self,
        exit: &NodeName,
        protocol: Protocol,
        request: &R,
        timeout: Duration,
    ) -> Result<MeshChannel, CloseReason> {
        self.wait_for_path(exit, timeout).await?.session.clone().open(protocol, request)
    }

    /// The reason why a flow to `exit` would find no path, or `None` if it would find one.
    pub fn unreachable_reason(&self, exit: &NodeName) -> Option<CloseReason> {
        let state = self.state.lock();
        let Some(peer) = state.peers.get(exit) else {
            return Some(self.unknown_node(&state, exit));
        };
        let is_down =
            peer.usable_path(Duration::ZERO).is_none() && state.routes.route(exit).is_none();
        is_down.then(|| node_down(exit, peer))
    }

    /// Whether this node has had the time to hear of every member.
    pub fn is_synced(&self) -> bool {
        let state = self.state.lock();
        state.is_synced || state.peers.is_empty()
    }

    /// How long the last frames of ended flows need to reach every peer, even if lost once.
    pub fn linger_time(&self) -> Duration {
        let now = Instant::now();
        let state = self.state.lock();
        let rtts = state.paths().filter(|path| path.is_alive(now)).map(|path| path.stats().rtt);
        rtts.max().map_or(Duration::ZERO, |rtt| 3 * rtt + Duration::from_millis(50))
    }

    /// Tells every present and future peer that this worker has a successor.
    pub fn start_drain(&self) {
        let mut state = self.state.lock();
        state.is_draining = true;
        state.paths().for_each(|path| path.announce(ControlFrame::Draining));
    }

    /// Tells every peer that this worker is stopping, so that none waits for its flows to resume.
    pub async fn leave(&self) {
        self.state.lock().is_leaving = true;
        let _ = timeout(LEAVE_TIMEOUT + self.linger_time(), async {
            // Circuits go first, since they run over the trunks.
            self.leave_paths(|path| !path.is_trunk()).await;
            self.leave_paths(PeerPath::is_trunk).await;
        })
        .await;
    }

    /// Notes that `name` is a member, so that flows to it wait for a path.
    pub fn add_peer(&self, name: NodeName) {
        self.state.lock().peers.entry(name).or_default();
    }

    /// Notes why `name` cannot be reached, and returns whether the reason is new and worth logging.
    pub fn record_failure(&self, name: &NodeName, reason: &str) -> bool {
        let mut state = self.state.lock();
        let peer = state.peers.get_mut(name);
        peer.is_some_and(|peer| peer.last_error.replace(reason.into()).as_deref() != Some(reason))
    }

    /// Calls `find` after each tick, until it succeeds, fails for good, or `timeout` has passed.
    pub(crate) async fn wait_for<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut MeshState) -> Result<T, Unavailable>,
    ) -> Result<T, CloseReason> {
        let deadline = Instant::now() + timeout;
        loop {
            let changed = self.changed.notified();
            match find(&mut self.state.lock()) {
                Ok(found) => return Ok(found),
                Err(Unavailable::Temporary(_)) if Instant::now() < deadline => {}
                Err(Unavailable::Temporary(reason) | Unavailable::Permanent(reason)) => {
                    return Err(reason);
                }
            }
            let _ = timeout_at(deadline.into(), changed).await;
        }
    }

    pub(crate) async fn wait_for_path(
        &self,
        exit: &NodeName,
        timeout: Duration,
    ) -> Result<Arc<PeerPath>, CloseReason> {
        self.wait_for(timeout, |state| {
            let Some(peer) = state.peers.get_mut(exit) else {
                let reason = self.unknown_node(state, exit);
                return Err(if state.is_synced || *exit == self.name {
                    Unavailable::Permanent(reason)
                } else {
                    Unavailable::Temporary(reason)
                });
            };
            let previous_request = peer.last_requested.replace(Instant::now());
            if let Some(path) = peer.usable_path(DEAD_PATH_GRACE) {
                return Ok(path.clone());
            }
            // A tick wakes every waiting flow, so one for each new flow would be quadratic.
            if previous_request.is_none_or(|time| time.elapsed() > WAKE_INTERVAL) {
                self.wakeup.notify_one();
            }
            Err(Unavailable::Temporary(node_down(exit, peer)))
        })
        .await
    }

    /// Announces the stop on the selected paths, and waits until their peers have closed them.
    async fn leave_paths(&self, is_selected: fn(&PeerPath) -> bool) {
        let paths: Vec<_> =
            self.state.lock().paths().filter(|path| is_selected(path)).cloned().collect();
        paths.iter().for_each(|path| path.announce(ControlFrame::Leaving));
        while paths.iter().any(|path| path.is_alive(Instant::now())) {
            sleep(Duration::from_millis(2)).await;
        }
    }

    fn unknown_node(&self, state: &MeshState, exit: &NodeName) -> CloseReason {
        let reason = CloseCode::UnknownNode.by(Party::Node);
        if *exit == self.name {
            return reason.with_detail(format_args!("{exit} is this node; name another"));
        }
        let known: Vec<_> = state.peers.keys().take(8).map(NodeName::as_str).collect();
        let known = if known.is_empty() { "no other node".into() } else { known.join(", ") };
        reason.with_detail(format_args!("unknown node {exit}; {} knows {known}", self.name))
    }
}

impl MeshState {
    pub fn paths(&self) -> impl Iterator<Item = &Arc<PeerPath>> {
        self.peers.values().flat_map(MeshPeer::paths)
    }
}

fn node_down(exit: &NodeName, peer: &MeshPeer) -> CloseReason {
    let cause = match &peer.last_error {
        Some(error) => error,
        None if peer.sessions.is_empty() => "it has not connected yet",
        None => "it does not answer",
    };
    CloseCode::NodeDown.by(Party::Peer).with_detail(format_args!("no path to {exit}: {cause}"))
}
