//! Keeps each session on its best path. A session leaves a dead path at once, and a live one only
//! for a clear and lasting gain. A new circuit is used only after its HELLO has arrived.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::NodeName;
use tracing::info;

use super::PeerPath;
use crate::MeshMember;
use crate::mesh::MeshState;
use crate::peer::{MeshPeer, PeerSession};
use crate::proto::liveness::PingIntervals;
use crate::proto::requests::MAX_TRANSIT;
use crate::proto::routing::{Cost, LinkCosts, MeshRoute, RouteTable, Topology, is_much_cheaper};
use crate::session::SHORT_OUTAGE;

/// After an outage, all of a peer's workers have reconnected within this time of the first.
const RECONNECT_TIME: Duration = Duration::from_secs(10);
/// The other paths to a worker that has hung up are found dead within this time.
const HANG_UP_TIME: Duration = Duration::from_secs(5);
/// A draining worker that has been unreachable for this long has surely ended.
const DRAINED_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a circuit is kept after its last flow, unless a service names the node.
const CIRCUIT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a circuit is kept while neither end sends on it.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(10);
/// A flow that waits for a path renews its request at each tick, so an older request is void.
const REQUEST_TTL: Duration = Duration::from_secs(1);
/// The assumed cost of a route through the successor, which sets the timeout for opening it.
const SUCCESSOR_COST: Cost = 1_000_000;

/// What a search for routes must leave out.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Exclusions {
    transit_nodes: BTreeSet<NodeName>,
    direct_link: Option<NodeName>,
}

/// The inputs of path selection for one peer in one tick.
pub(super) struct PathSelector<'a> {
    pub local: &'a NodeName,
    pub peer: &'a NodeName,
    pub topology: &'a Topology,
    pub local_links: &'a LinkCosts,
    pub shortest: Option<&'a MeshRoute>,
    /// Whether flows need a path, and this worker has a successor that may have one.
    pub may_use_successor: bool,
    /// Whether this worker has a successor.
    pub is_draining: bool,
    pub avoided: &'a BTreeMap<NodeName, Instant>,
    /// The searches of this tick. Peers behind the same transit node share one.
    pub detours: &'a RefCell<HashMap<Exclusions, RouteTable>>,
    pub now: Instant,
}

impl MeshMember {
    pub(crate) fn select_paths(self: &Arc<Self>, state: &mut MeshState, now: Instant) {
        let MeshState { peers, lsdb, advertiser, routes, settings, is_draining, .. } = state;
        let detours = &RefCell::default();
        let unused_pings = PingIntervals::unused(advertiser.links().len());
        for (name, peer) in peers {
            peer.close_sessions("it has ended", |worker| {
                worker.is_draining() && now > worker.last_alive + DRAINED_TIMEOUT
            });
            peer.limit_overhead(&self.mesh.budget);
            peer.drain_unreachable(now);
            peer.avoided.retain(|_, until| now < *until);
            let dead_paths = peer.paths().filter(|path| !path.is_alive(now));
            let suspects: Vec<_> = dead_paths.flat_map(|path| path.info.via.to_vec()).collect();
            peer.avoid(suspects, now);

            let requested_within = |age| peer.last_requested.is_some_and(|time| now < time + age);
            let is_wanted =
                settings.wanted.contains(name) || requested_within(CIRCUIT_IDLE_TIMEOUT);
            let has_flows = || peer.sessions.iter().any(|worker| worker.session.has_flows());
            let may_use_successor = *is_draining
                && self.listen.is_some()
                && (requested_within(REQUEST_TTL) || has_flows());
            let needs_session = is_wanted && peer.active().is_none();
            let is_reachable = peer
                .usable_path(Duration::ZERO)
                .is_some_and(|path| now > path.created + RECONNECT_TIME);
            if !*is_draining {
                self.punch_if_useful(name, peer, now);
            }
            let MeshPeer { sessions, avoided, pending_circuits, .. } = peer;
            let selector = PathSelector {
                local: self.mesh.name(),
                peer: name,
                topology: &lsdb.topology,
                local_links: advertiser.links(),
                shortest: routes.route(name),
                may_use_successor,
                is_draining: *is_draining,
                avoided,
                detours,
                now,
            };
            let mut open_circuit = |generation, route| {
                if !pending_circuits.contains(&generation) {
                    pending_circuits.push(generation);
                    let open = self.clone().open_circuit(name.clone(), generation, route);
                    self.setup.runtimes.next().spawn(open);
                }
            };
            for worker in sessions {
                let is_needed = worker.session.has_flows() || is_wanted && !worker.is_draining();
                selector.expire_flows(worker, is_reachable);
                let better = selector.select(worker, is_needed);
                let is_in_use = worker.backup.is_in_use(now, is_needed);
                let backup = selector.select_backup(worker, is_in_use);
                if let Some(route) = better.or(backup) {
                    open_circuit(worker.is_draining().then_some(worker.generation), route);
                }
                selector.close_unused(worker, is_needed);
                worker.set_ping_intervals(is_in_use, unused_pings);
            }
            if needs_session && let Some(route) = selector.any_route() {
                open_circuit(None, route);
            }
        }
    }
}

impl PathSelector<'_> {
    /// Moves the session to a better path if there is one. If the session `is_needed` and the
    /// better path would be a new circuit, this returns that circuit's route.
    pub fn select(&self, worker: &mut PeerSession, is_needed: bool) -> Option<MeshRoute> {
        let trunk = worker.best_trunk(self.local, self.now).cloned();
        let circuits =
            worker.paths.iter().filter(|path| !path.is_trunk() && path.is_alive(self.now));
        let candidates: Vec<_> = trunk.iter().chain(circuits).cloned().collect();

        let Some(current) = worker.current.clone().filter(|path| path.is_alive(self.now)) else {
            // The current path is dead, so the session fails over to the cheapest live one.
            let Some(cheapest) = candidates.iter().min_by_key(|path| self.cost(path)) else {
                return if is_needed { self.any_route() } else { None };
            };
            self.switch(worker, cheapest);
            return None;
        };
        worker.last_alive = self.now;
        let hop_sessions = worker.paths.iter().filter_map(|path| path.hop_session.as_ref());
        hop_sessions.chain([&worker.session]).for_each(|session| session.on_alive(self.now));
        if let Some(trunk) = trunk.as_ref().filter(|_| current.is_trunk()) {
            worker.switch_path(trunk.clone());
        }
        // The topology describes only the workers that serve.
        if worker.is_draining() {
            return None;
        }

        // Two nodes make a hole in their NATs in order to leave the transit node.
        if let Some(trunk) = trunk.as_ref().filter(|trunk| trunk.info.binding.is_punched)
            && !is_much_cheaper(self.cost(trunk), self.cost(&current))
            && self.now < trunk.created + UNUSED_TIMEOUT
        {
            self.switch(worker, trunk);
            return None;
        }
        let best = self.best_route(trunk.is_some())?;
        // A trunk relieves a transit node, so it only needs to be no worse than a circuit.
        let prefers_trunk = best.via.is_empty() && !current.is_trunk();
        let current_cost = if prefers_trunk { Cost::MAX } else { self.cost(&current) };
        if !worker.hysteresis.should_switch(self.now, current_cost, best.cost) {
            return None;
        }
        let Some(path) = candidates.iter().find(|path| *path.info.via == *best.via) else {
            return is_needed.then_some(best);
        };
        self.switch(worker, path);
        None
    }

    /// Resets the flows that have had no live path for too long. They wait long only if the network
    /// may be the cause. It is not if the worker has hung up, or if the peer `is_reachable` by
    /// another worker.
    pub fn expire_flows(&self, worker: &PeerSession, is_reachable: bool) {
        if self.now <= worker.last_alive + SHORT_OUTAGE || worker.is_alive(self.now) {
            return;
        }
        let has_hung_up =
            worker.hung_up_at.is_some_and(|time| worker.last_alive < time + HANG_UP_TIME);
        match is_reachable || has_hung_up {
            true => worker.session.reset_flows(&format!("none has worked for {SHORT_OUTAGE:?}")),
            false => worker.session.on_outage(self.now, worker.last_alive),
        }
    }

    /// Closes the circuits that this node opened and does not need.
    pub fn close_unused(&self, worker: &PeerSession, is_needed: bool) {
        for circuit in worker.paths.iter().filter(|path| path.info.is_outbound && !path.is_trunk())
        {
            let idle_time = self.now.saturating_duration_since(circuit.last_used());
            let is_useless = if worker.is_current(circuit) {
                !is_needed && idle_time > CIRCUIT_IDLE_TIMEOUT
            } else if worker.is_assigned(circuit) {
                false
            } else {
                idle_time > UNUSED_TIMEOUT || !circuit.is_alive(self.now)
            };
            if is_useless {
                circuit.close("it is not needed");
            }
        }
    }

    fn switch(&self, worker: &mut PeerSession, path: &Arc<PeerPath>) {
        if worker.current.as_ref().is_none_or(|current| current.info.via != path.info.via) {
            let via: Vec<_> = path.info.via.iter().map(NodeName::as_str).collect();
            let route =
                if via.is_empty() { "direct".into() } else { format!("by {}", via.join(", ")) };
            info!("flows to {} now go {route}", self.peer);
        }
        worker.switch_path(path.clone());
    }

    /// The route for a session that has no live path. A route that starts with this node's own name
    /// leads through this worker's successor.
    fn any_route(&self) -> Option<MeshRoute> {
        let by_successor = || MeshRoute { via: vec![self.local.clone()], cost: SUCCESSOR_COST };
        self.best_route(false).or_else(|| self.may_use_successor.then(by_successor))
    }

    /// The best route around the avoided nodes, or through them if there is no other. Unless the
    /// session `has_trunk`, a direct link leads to another worker of the peer, and is left out.
    fn best_route(&self, has_trunk: bool) -> Option<MeshRoute> {
        let shortest = self.shortest?;
        let crosses_avoided = shortest.via.iter().any(|node| self.avoided.contains_key(node));
        if !crosses_avoided && (has_trunk || !shortest.via.is_empty()) {
            return Some(shortest.clone());
        }
        let excludes_link = !has_trunk && self.local_links.contains_key(self.peer);
        let detour = |transit_nodes| {
            let direct_link = excludes_link.then(|| self.peer.clone());
            self.detour(Exclusions { transit_nodes, direct_link })
        };
        detour(self.avoided.keys().cloned().collect()).or_else(|| detour(BTreeSet::new()))
    }

    /// The best route through transit nodes that has none of `via`.
    pub fn disjoint_route(&self, via: &[NodeName]) -> Option<MeshRoute> {
        let transit_nodes = self.avoided.keys().chain(via).cloned().collect();
        let direct_link = self.local_links.contains_key(self.peer).then(|| self.peer.clone());
        self.detour(Exclusions { transit_nodes, direct_link })
    }

    fn detour(&self, exclusions: Exclusions) -> Option<MeshRoute> {
        let mut detours = self.detours.borrow_mut();
        let routes = detours.entry(exclusions).or_insert_with_key(|excluded| {
            let mut links = self.local_links.clone();
            links.retain(|name, _| Some(name) != excluded.direct_link.as_ref());
            self.topology.shortest_paths(self.local, &links, MAX_TRANSIT, &excluded.transit_nodes)
        });
        routes.route(self.peer).cloned()
    }

    fn cost(&self, path: &PeerPath) -> Cost {
        match self.topology.cost(self.local, self.local_links, &path.info.via, self.peer) {
            Some(cost) => cost,
            None if path.is_trunk() => path.cost(),
            None => Cost::MAX,
        }
    }
}
