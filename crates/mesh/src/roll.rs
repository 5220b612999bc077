//! The mesh as the rest of the node sees it: who is there, and a way to open flows to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farspan_flow::{Budget, ServiceState};
use farspan_model::units::millis;
use farspan_model::{
    AdvertisedAddress, CloseCode, CloseReason, Generation, NodeName, Party, Protocol, TransportKind,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::link_state::LinkStateDb;
use crate::path::Path;
use crate::peer::MeshPeer;
use crate::proto::frame::ControlFrame;
use crate::proto::requests::MeshRequest;
use crate::proto::routing::{Advertiser, RouteTable};
use crate::session::{FlowHandlers, IncomingFlow, MeshChannel};

/// A way that has seemed dead for less than this still takes new flows, which move with the old.
const OVERDUE_GRACE: Duration = Duration::from_secs(3);
/// A flow to a node that none has asked for in this long has the ways looked at at once.
const WAKE_INTERVAL: Duration = Duration::from_secs(1);
/// For peers to hear that this node is stopping, beyond the round trips.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Mesh {
    name: NodeName,
    pub(crate) generation: Generation,
    pub(crate) budget: Budget,
    /// Where the circuits that cross this node are listed, so that they are closed when they hold too much.
    pub transit_state: OnceLock<Arc<ServiceState>>,
    pub(crate) handlers: Arc<FlowHandlers>,
    /// Taken before the lock of any way or session.
    pub(crate) state: Mutex<State>,
    /// Has the member look at its ways now, and not at its next tick.
    pub(crate) wakeup: Notify,
    /// For all who wait for a way.
    pub(crate) changed: Notify,
}

/// What a reload may change.
#[derive(Debug, Clone, Default)]
pub struct MeshSettings {
    pub addresses: Vec<AdvertisedAddress>,
    /// Those to dial by, in order of preference.
    pub transports: Vec<TransportKind>,
    pub is_transit: bool,
    /// The nodes that services name. The way to each is kept warm.
    pub wanted: BTreeSet<NodeName>,
}

#[derive(Default)]
pub(crate) struct State {
    pub settings: MeshSettings,
    pub peers: BTreeMap<NodeName, MeshPeer>,
    pub lsdb: LinkStateDb,
    pub advertiser: Advertiser,
    pub routes: RouteTable,
    /// Whether it has had the time to hear of every member.
    pub is_synced: bool,
    /// This worker has a successor.
    pub is_draining: bool,
    pub is_leaving: bool,
    pub last_path_id: u64,
}

/// One row of `farspan mesh nodes`. Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub up: bool,
    /// Of the first trunk on the way there.
    pub transport: Option<String>,
    pub rtt_ms: Option<f64>,
    /// From 0 to 1, on that trunk.
    pub loss: Option<f64>,
    /// The largest UDP payload that has passed there.
    pub mtu: Option<u16>,
    pub last_error: Option<String>,
    /// From this node to that one.
    pub path: Vec<String>,
}

/// What `farspan mesh route` reports. Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct RouteStatus {
    pub path: Vec<String>,
    pub rtt_ms: f64,
    pub hops: Vec<HopStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HopStatus {
    pub from: String,
    pub to: String,
    /// Its round trip, weighted by its loss.
    pub cost_ms: Option<f64>,
}

impl Mesh {
    pub fn new(name: NodeName, generation: Generation, budget: Budget) -> Arc<Self> {
        let (transit_state, handlers, state, wakeup, changed) = Default::default();
        Arc::new(Self { name, generation, budget, transit_state, handlers, state, wakeup, changed })
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    /// Has `handler` take the flows that peers open with an `R`. It runs on the carrier's core, and
    /// must not block.
    pub fn serve<R: MeshRequest>(&self, handler: impl Fn(IncomingFlow<R>) + Send + Sync + 'static) {
        self.handlers.add(handler);
    }

    pub fn configure(&self, settings: MeshSettings) {
        let mut state = self.state.lock();
        if (&settings.addresses, settings.is_transit)
            != (&state.settings.addresses, state.settings.is_transit)
        {
            state.advertiser.mark_stale();
        }
        state.settings = settings;
        self.wakeup.notify_one();
    }

    pub fn settings(&self) -> MeshSettings {
        self.state.lock().settings.clone()
    }

    /// Opens a flow to one of `exit`'s handlers. That takes no round trip: a refusal comes later,
    /// as a reset. If there is no way to `exit`, it waits for one for up to `patience`.
    pub async fn open<R: MeshRequest>(
        &self,
        exit: &NodeName,
        protocol: Protocol,
        request: &R,
        patience: Duration,
    ) -> Result<MeshChannel, CloseReason> {
        self.wait_for_path(exit, patience).await?.session.clone().open(protocol, request)
    }

    /// The way that flows to `exit` take, once there is one.
    pub async fn route(
        &self,
        exit: &NodeName,
        patience: Duration,
    ) -> Result<RouteStatus, CloseReason> {
        let way = self.wait_for_path(exit, patience).await?;
        let path: Vec<_> = [&self.name].into_iter().chain(&*way.info.via).chain([exit]).collect();
        let state = self.state.lock();
        let cost_to = |at: usize| match at {
            0 => Some(0),
            _ => state.lsdb.topology.cost(
                &self.name,
                state.advertiser.links(),
                &way.info.via[..at - 1],
                path[at],
            ),
        };
        let hop = |at: usize| HopStatus {
            from: path[at - 1].to_string(),
            to: path[at].to_string(),
            cost_ms: cost_to(at).zip(cost_to(at - 1)).map(|(to, from)| f64::from(to - from) / 1e3),
        };
        Ok(RouteStatus {
            hops: (1..path.len()).map(hop).collect(),
            path: path.iter().map(ToString::to_string).collect(),
            rtt_ms: millis(way.stats().rtt),
        })
    }

    /// Why a flow to `exit` would find no way now, if so.
    pub fn unreachable_reason(&self, exit: &NodeName) -> Option<CloseReason> {
        let state = self.state.lock();
        let Some(peer) = state.peers.get(exit) else {
            return Some(self.unknown_node(&state, exit));
        };
        (live_path(peer, Duration::ZERO).is_none() && state.routes.route(exit).is_none())
            .then(|| node_down(exit, peer))
    }

    /// Whether it has had the time to hear of every member.
    pub fn is_synced(&self) -> bool {
        let state = self.state.lock();
        state.is_synced || state.peers.is_empty()
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let state = self.state.lock();
        state.peers.iter().map(|(name, peer)| self.status(&state, name, peer)).collect()
    }

    /// Every trunk in the mesh.
    pub fn links(&self) -> Vec<HopStatus> {
        let state = self.state.lock();
        let hop = |([from, to], cost): ([&NodeName; 2], _)| HopStatus {
            from: from.to_string(),
            to: to.to_string(),
            cost_ms: Some(f64::from(cost) / 1e3),
        };
        state
            .lsdb
            .topology
            .links((&self.name, state.advertiser.links()))
            .into_iter()
            .map(hop)
            .collect()
    }

    /// How long the last frames of flows that have just ended need to reach every peer, even if
    /// they are lost once.
    pub fn linger_time(&self) -> Duration {
        let now = Instant::now();
        let state = self.state.lock();
        let rtts = state.paths().filter(|path| path.is_alive(now)).map(|path| path.stats().rtt);
        rtts.max().map_or(Duration::ZERO, |rtt| 3 * rtt + Duration::from_millis(50))
    }

    /// Tells every peer, now and later, that this worker has a successor.
    pub fn start_drain(&self) {
        let mut state = self.state.lock();
        state.is_draining = true;
        state.paths().for_each(|path| path.announce(ControlFrame::Draining));
    }

    /// Tells every peer that this worker is stopping, so that none waits for its flows to resume.
    pub async fn leave(&self) {
        self.state.lock().is_leaving = true;
        let _ = timeout(LEAVE_TIMEOUT + self.linger_time(), async {
            // Circuits first, since they run over the trunks.
            for of_trunks in [false, true] {
                let ways: Vec<_> = self
                    .state
                    .lock()
                    .paths()
                    .filter(|path| path.hop_session.is_some() == of_trunks)
                    .cloned()
                    .collect();
                ways.iter().for_each(|path| path.announce(ControlFrame::Leaving));
                while ways.iter().any(|path| path.is_alive(Instant::now())) {
                    sleep(Duration::from_millis(2)).await;
                }
            }
        })
        .await;
    }

    /// Notes that `name` is a member, so that flows to it wait for a way.
    pub fn add_peer(&self, name: NodeName) {
        self.state.lock().peers.entry(name).or_default();
    }

    /// Notes why `name` cannot be reached, and returns whether that is news.
    pub fn record_failure(&self, name: &NodeName, why: &String) -> bool {
        let mut state = self.state.lock();
        state
            .peers
            .get_mut(name)
            .is_some_and(|peer| peer.last_error.replace(why.clone()).as_ref() != Some(why))
    }

    /// Waits until `find` succeeds or `patience` has run out. Its flag says whether waiting can help.
    pub(crate) async fn wait_for<T>(
        &self,
        patience: Duration,
        mut find: impl FnMut(&mut State) -> Result<T, (CloseReason, bool)>,
    ) -> Result<T, CloseReason> {
        let deadline = Instant::now() + patience;
        loop {
            let changed = self.changed.notified();
            match find(&mut self.state.lock()) {
                Err((_, true)) if Instant::now() < deadline => {}
                outcome => return outcome.map_err(|(close_reason, _)| close_reason),
            }
            let _ = tokio::time::timeout_at(deadline.into(), changed).await;
        }
    }

    async fn wait_for_path(
        &self,
        exit: &NodeName,
        patience: Duration,
    ) -> Result<Arc<Path>, CloseReason> {
        self.wait_for(patience, |state| {
            let Some(peer) = state.peers.get_mut(exit) else {
                return Err((
                    self.unknown_node(state, exit),
                    !state.is_synced && *exit != self.name,
                ));
            };
            // Each tick wakes all who wait, so one for each new flow would cost the square of their rate.
            let is_news = peer
                .last_requested
                .replace(Instant::now())
                .is_none_or(|at| at.elapsed() > WAKE_INTERVAL);
            live_path(peer, OVERDUE_GRACE).cloned().ok_or_else(|| {
                if is_news {
                    self.wakeup.notify_one();
                }
                (node_down(exit, peer), true)
            })
        })
        .await
    }

    fn status(&self, state: &State, name: &NodeName, peer: &MeshPeer) -> NodeStatus {
        let way = live_path(peer, Duration::ZERO);
        let route = state.routes.route(name);
        let via = way.map(|way| &*way.info.via).or(route.map(|route| &route.via[..]));
        let next = via.and_then(|via| state.peers.get(via.first().unwrap_or(name)));
        let trunk = next.and_then(|next| next.active()?.best_trunk(&self.name, Instant::now()));
        let path = via.iter().flat_map(|via| [&self.name].into_iter().chain(*via).chain([name]));
        NodeStatus {
            name: name.to_string(),
            up: via.is_some(),
            transport: trunk
                .and_then(|trunk| trunk.transport())
                .map(|transport| transport.to_string()),
            rtt_ms: way
                .map(|way| millis(way.stats().rtt))
                .or(route.map(|route| f64::from(route.cost) / 1e3)),
            loss: trunk.map(|trunk| (trunk.stats().loss * 1e4).round() / 1e4),
            mtu: trunk.and_then(|trunk| trunk.stats().mtu),
            last_error: peer.last_error.clone(),
            path: path.map(NodeName::to_string).collect(),
        }
    }

    fn unknown_node(&self, state: &State, exit: &NodeName) -> CloseReason {
        if *exit == self.name {
            return CloseReason::new(CloseCode::UnknownNode, Party::Node)
                .with_detail(format_args!("{exit} is this node; name another"));
        }
        let known: Vec<_> = state.peers.keys().take(8).map(NodeName::as_str).collect();
        let known = if known.is_empty() { "no other node".into() } else { known.join(", ") };
        CloseReason::new(CloseCode::UnknownNode, Party::Node)
            .with_detail(format_args!("unknown node {exit}; {} knows {known}", self.name))
    }
}

impl State {
    pub fn paths(&self) -> impl Iterator<Item = &Arc<Path>> {
        self.peers.values().flat_map(MeshPeer::paths)
    }
}

/// The way that new flows take, unless it has seemed dead for more than `doubt`.
fn live_path(peer: &MeshPeer, doubt: Duration) -> Option<&Arc<Path>> {
    peer.active()?
        .current
        .as_ref()
        .filter(|path| path.overdue(Instant::now()).is_none_or(|overdue| overdue < doubt))
}

fn node_down(exit: &NodeName, peer: &MeshPeer) -> CloseReason {
    let why = peer.last_error.as_deref().unwrap_or(if peer.sessions.is_empty() {
        "it has not connected yet"
    } else {
        "it does not answer"
    });
    CloseReason::new(CloseCode::NodeDown, Party::Peer)
        .with_detail(format_args!("no way to {exit}: {why}"))
}
