//! The mesh as the rest of the node sees it: who is there, and a way to open flows to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farspan_flow::{Account, Budget};
use farspan_logic::routing::{Advertiser, Tree};
use farspan_model::units::millis;
use farspan_model::{Advertised, Ending, NodeName, Party, Protocol, Reason, Transport};
use farspan_wire::requests::Request;
use farspan_wire::trunk::{Frame, Generation};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::board::Board;
use crate::peer::Peer;
use crate::session::{Channel, Handlers, Incoming};
use crate::way::Way;

/// A way that has seemed dead for less than this still takes new flows, which move with the old.
const DOUBT: Duration = Duration::from_secs(3);
/// A flow to a node that none has asked for in this long has the ways looked at at once.
const NEWS: Duration = Duration::from_secs(1);
/// For peers to hear that this node is stopping, beyond the round trips.
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Mesh {
    name: NodeName,
    pub(crate) generation: Generation,
    pub(crate) budget: Budget,
    /// Where the circuits that cross this node are listed, so that they are closed when they hold too much.
    pub transit_account: OnceLock<Arc<Account>>,
    pub(crate) handlers: Arc<Handlers>,
    /// Taken before the lock of any way or session.
    pub(crate) state: Mutex<State>,
    /// Has the member look at its ways now, and not at its next tick.
    pub(crate) stir: Notify,
    /// For all who wait for a way.
    pub(crate) changed: Notify,
}

/// What a reload may change.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub addresses: Vec<Advertised>,
    /// Those to dial by, in order of preference.
    pub transports: Vec<Transport>,
    pub is_transit: bool,
    /// The nodes that services name. The way to each is kept warm.
    pub wanted: BTreeSet<NodeName>,
}

#[derive(Default)]
pub(crate) struct State {
    pub settings: Settings,
    pub peers: BTreeMap<NodeName, Peer>,
    pub board: Board,
    pub advertiser: Advertiser,
    pub tree: Tree,
    /// Whether it has had the time to hear of every member.
    pub is_informed: bool,
    /// This worker has a successor.
    pub is_retiring: bool,
    pub is_leaving: bool,
    pub last_way: u64,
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
    pub hops: Vec<Hop>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hop {
    pub from: String,
    pub to: String,
    /// Its round trip, weighted by its loss.
    pub cost_ms: Option<f64>,
}

impl Mesh {
    pub fn new(name: NodeName, generation: Generation, budget: Budget) -> Arc<Self> {
        let (transit_account, handlers, state, stir, changed) = Default::default();
        Arc::new(Self { name, generation, budget, transit_account, handlers, state, stir, changed })
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    /// Has `handler` take the flows that peers open with an `R`. It runs on the carrier's core, and
    /// must not block.
    pub fn serve<R: Request>(&self, handler: impl Fn(Incoming<R>) + Send + Sync + 'static) {
        self.handlers.add(handler);
    }

    pub fn configure(&self, settings: Settings) {
        let mut state = self.state.lock();
        if (&settings.addresses, settings.is_transit)
            != (&state.settings.addresses, state.settings.is_transit)
        {
            state.advertiser.touch();
        }
        state.settings = settings;
        self.stir.notify_one();
    }

    pub fn settings(&self) -> Settings {
        self.state.lock().settings.clone()
    }

    /// Opens a flow to one of `exit`'s handlers. That takes no round trip: a refusal comes later,
    /// as a reset. If there is no way to `exit`, it waits for one for up to `patience`.
    pub async fn open<R: Request>(
        &self,
        exit: &NodeName,
        protocol: Protocol,
        request: &R,
        patience: Duration,
    ) -> Result<Channel, Ending> {
        self.way(exit, patience).await?.session.clone().open(protocol, request)
    }

    /// The way that flows to `exit` take, once there is one.
    pub async fn route(&self, exit: &NodeName, patience: Duration) -> Result<RouteStatus, Ending> {
        let way = self.way(exit, patience).await?;
        let path: Vec<_> = [&self.name].into_iter().chain(&*way.far.via).chain([exit]).collect();
        let state = self.state.lock();
        let cost_to = |at: usize| match at {
            0 => Some(0),
            _ => state.board.map.cost(
                &self.name,
                state.advertiser.links(),
                &way.far.via[..at - 1],
                path[at],
            ),
        };
        let hop = |at: usize| Hop {
            from: path[at - 1].to_string(),
            to: path[at].to_string(),
            cost_ms: cost_to(at).zip(cost_to(at - 1)).map(|(to, from)| f64::from(to - from) / 1e3),
        };
        Ok(RouteStatus {
            hops: (1..path.len()).map(hop).collect(),
            path: path.iter().map(ToString::to_string).collect(),
            rtt_ms: millis(way.path().rtt),
        })
    }

    /// Why a flow to `exit` would find no way now, if so.
    pub fn obstacle(&self, exit: &NodeName) -> Option<Ending> {
        let state = self.state.lock();
        let Some(peer) = state.peers.get(exit) else { return Some(self.unknown(&state, exit)) };
        (working_way(peer, Duration::ZERO).is_none() && state.tree.route(exit).is_none())
            .then(|| down(exit, peer))
    }

    /// Whether it has had the time to hear of every member.
    pub fn is_informed(&self) -> bool {
        let state = self.state.lock();
        state.is_informed || state.peers.is_empty()
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let state = self.state.lock();
        state.peers.iter().map(|(name, peer)| self.status(&state, name, peer)).collect()
    }

    /// Every trunk in the mesh.
    pub fn links(&self) -> Vec<Hop> {
        let state = self.state.lock();
        let hop = |([from, to], cost): ([&NodeName; 2], _)| Hop {
            from: from.to_string(),
            to: to.to_string(),
            cost_ms: Some(f64::from(cost) / 1e3),
        };
        state.board.map.links((&self.name, state.advertiser.links())).into_iter().map(hop).collect()
    }

    /// How long the last frames of flows that have just ended need to reach every peer, even if
    /// they are lost once.
    pub fn settling_time(&self) -> Duration {
        let (now, state) = (Instant::now(), self.state.lock());
        let rtts = state.ways().filter(|way| way.works(now)).map(|way| way.path().rtt);
        rtts.max().map_or(Duration::ZERO, |rtt| 3 * rtt + Duration::from_millis(50))
    }

    /// Tells every peer, now and later, that this worker has a successor.
    pub fn retire(&self) {
        let mut state = self.state.lock();
        state.is_retiring = true;
        state.ways().for_each(|way| way.announce(Frame::Retiring));
    }

    /// Tells every peer that this worker is stopping, so that none waits for its flows to resume.
    pub async fn leave(&self) {
        self.state.lock().is_leaving = true;
        let _ = timeout(FAREWELL + self.settling_time(), async {
            // Circuits first, since they run over the trunks.
            for of_trunks in [false, true] {
                let ways: Vec<_> = self
                    .state
                    .lock()
                    .ways()
                    .filter(|way| way.hop.is_some() == of_trunks)
                    .cloned()
                    .collect();
                ways.iter().for_each(|way| way.announce(Frame::Leaving));
                while ways.iter().any(|way| way.works(Instant::now())) {
                    sleep(Duration::from_millis(2)).await;
                }
            }
        })
        .await;
    }

    /// Notes that `name` is a member, so that flows to it wait for a way.
    pub fn expect(&self, name: NodeName) {
        self.state.lock().peers.entry(name).or_default();
    }

    /// Notes why `name` cannot be reached, and returns whether that is news.
    pub fn note_failure(&self, name: &NodeName, why: &String) -> bool {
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
        mut find: impl FnMut(&mut State) -> Result<T, (Ending, bool)>,
    ) -> Result<T, Ending> {
        let deadline = Instant::now() + patience;
        loop {
            let changed = self.changed.notified();
            match find(&mut self.state.lock()) {
                Err((_, true)) if Instant::now() < deadline => {}
                outcome => return outcome.map_err(|(ending, _)| ending),
            }
            let _ = tokio::time::timeout_at(deadline.into(), changed).await;
        }
    }

    async fn way(&self, exit: &NodeName, patience: Duration) -> Result<Arc<Way>, Ending> {
        self.wait_for(patience, |state| {
            let Some(peer) = state.peers.get_mut(exit) else {
                return Err((self.unknown(state, exit), !state.is_informed && *exit != self.name));
            };
            // Each tick wakes all who wait, so one for each new flow would cost the square of their rate.
            let is_news = peer.asked.replace(Instant::now()).is_none_or(|at| at.elapsed() > NEWS);
            working_way(peer, DOUBT).cloned().ok_or_else(|| {
                if is_news {
                    self.stir.notify_one();
                }
                (down(exit, peer), true)
            })
        })
        .await
    }

    fn status(&self, state: &State, name: &NodeName, peer: &Peer) -> NodeStatus {
        let (way, route) = (working_way(peer, Duration::ZERO), state.tree.route(name));
        let via = way.map(|way| &*way.far.via).or(route.map(|route| &route.via[..]));
        let next = via.and_then(|via| state.peers.get(via.first().unwrap_or(name)));
        let trunk = next.and_then(|next| next.serving()?.trunk(&self.name, Instant::now()));
        let path = via.iter().flat_map(|via| [&self.name].into_iter().chain(*via).chain([name]));
        NodeStatus {
            name: name.to_string(),
            up: via.is_some(),
            transport: trunk
                .and_then(|trunk| trunk.transport())
                .map(|transport| transport.to_string()),
            rtt_ms: way
                .map(|way| millis(way.path().rtt))
                .or(route.map(|route| f64::from(route.cost) / 1e3)),
            loss: trunk.map(|trunk| (trunk.path().loss * 1e4).round() / 1e4),
            mtu: trunk.and_then(|trunk| trunk.path().mtu),
            last_error: peer.last_error.clone(),
            path: path.map(NodeName::to_string).collect(),
        }
    }

    fn unknown(&self, state: &State, exit: &NodeName) -> Ending {
        if *exit == self.name {
            return Ending::new(Reason::UnknownNode, Party::Node)
                .because(format_args!("{exit} is this node; name another"));
        }
        let known: Vec<_> = state.peers.keys().take(8).map(NodeName::as_str).collect();
        let known = if known.is_empty() { "no other node".into() } else { known.join(", ") };
        Ending::new(Reason::UnknownNode, Party::Node)
            .because(format_args!("unknown node {exit}; {} knows {known}", self.name))
    }
}

impl State {
    pub fn ways(&self) -> impl Iterator<Item = &Arc<Way>> {
        self.peers.values().flat_map(Peer::ways)
    }
}

/// The way that new flows take, unless it has seemed dead for more than `doubt`.
fn working_way(peer: &Peer, doubt: Duration) -> Option<&Arc<Way>> {
    peer.serving()?
        .current
        .as_ref()
        .filter(|way| way.overdue(Instant::now()).is_none_or(|overdue| overdue < doubt))
}

fn down(exit: &NodeName, peer: &Peer) -> Ending {
    let why = peer.last_error.as_deref().unwrap_or(if peer.bonds.is_empty() {
        "it has not connected yet"
    } else {
        "it does not answer"
    });
    Ending::new(Reason::NodeDown, Party::Peer).because(format_args!("no way to {exit}: {why}"))
}
