//! Keeping each session on its best way. A way that seems dead is left at once, and one that works
//! only for a clear and lasting gain. A circuit is in use only once it has been greeted.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::NodeName;
use tracing::info;

use crate::MeshMember;
use crate::path::Path;
use crate::peer::{MeshPeer, PeerSession};
use crate::proto::requests::MAX_TRANSIT;
use crate::proto::routing::{Cost, LinkCosts, MeshRoute, RouteTable, Topology};
use crate::roll::State;

/// How long flows wait for a way before they are reset.
const RESUME_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker that had a successor and has been out of reach for this long has surely ended.
const DRAINED_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a circuit is kept after its last flow, unless a service names the node.
const CIRCUIT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long one is kept that neither end sends by.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the transit nodes of a circuit that failed are avoided.
const AVOID_TIME: Duration = Duration::from_secs(10);
/// A flow that waits for a way asks for one again at each tick.
const REQUEST_TTL: Duration = Duration::from_secs(1);
/// What a way through the successor is taken to cost, in microseconds. It sets the time to open one.
const SUCCESSOR_COST: Cost = 1_000_000;

/// The trees of one tick, by the nodes and the link that they avoid. Peers behind one hub share theirs.
type DetourCache = RefCell<HashMap<(BTreeSet<NodeName>, Option<NodeName>), RouteTable>>;

/// The mesh as this node sees it, with one peer in mind.
struct PathSelector<'a> {
    local: &'a NodeName,
    to: &'a NodeName,
    topology: &'a Topology,
    links: &'a LinkCosts,
    shortest: Option<&'a MeshRoute>,
    /// Whether flows need a way, and this worker has a successor that may have one.
    may_use_successor: bool,
    avoided: &'a [(NodeName, Instant)],
    detours: &'a DetourCache,
    now: Instant,
}

impl MeshMember {
    pub(crate) fn select_paths(&self, state: &mut State, now: Instant) {
        let State { peers, lsdb, advertiser, routes, settings, is_draining, .. } = state;
        let detours = &DetourCache::default();
        for (name, peer) in peers {
            peer.close_sessions("it has ended", |peer_session| {
                peer_session.is_draining() && now > peer_session.last_alive + DRAINED_TIMEOUT
            });
            peer.limit_overhead(&self.mesh.budget);
            peer.drain_unreachable(now);
            peer.avoided.retain(|(_, until)| now < *until);
            let dead = peer
                .paths()
                .filter(|path| !path.is_alive(now))
                .flat_map(|path| path.info.via.to_vec());
            let dead: Vec<_> = dead.collect();
            dead.into_iter().for_each(|transit| peer.avoid(transit, now));

            let is_wanted = settings.wanted.contains(name)
                || peer.last_requested.is_some_and(|asked| now < asked + CIRCUIT_IDLE_TIMEOUT);
            let has_serving = peer.active().is_some();
            let may_use_successor = *is_draining
                && self.listen.is_some()
                && (peer.last_requested.is_some_and(|asked| now < asked + REQUEST_TTL)
                    || peer.sessions.iter().any(|peer_session| peer_session.session.has_flows()));
            let MeshPeer { sessions, avoided, pending_circuits, .. } = peer;
            let view = PathSelector {
                local: self.mesh.name(),
                to: name,
                topology: &lsdb.topology,
                links: advertiser.links(),
                shortest: routes.route(name),
                may_use_successor,
                avoided,
                detours,
                now,
            };
            let first =
                (is_wanted && !has_serving).then(|| Some((None, view.any_route()?))).flatten();
            let later = sessions.iter_mut().filter_map(|peer_session| {
                let is_active =
                    peer_session.session.has_flows() || is_wanted && !peer_session.is_draining();
                let generation = peer_session.is_draining().then_some(peer_session.generation);
                view.expire(peer_session, is_active);
                view.select(peer_session, is_active).map(|route| (generation, route))
            });
            for (generation, route) in later.chain(first) {
                if !pending_circuits.contains(&generation)
                    && let Some(this) = self.this.upgrade()
                {
                    pending_circuits.push(generation);
                    self.setup.runtimes.next().spawn(this.open_circuit(
                        name.clone(),
                        generation,
                        route,
                    ));
                }
            }
        }
    }
}

impl MeshPeer {
    pub(crate) fn avoid(&mut self, transit: NodeName, now: Instant) {
        self.avoided.retain(|(other, _)| *other != transit);
        self.avoided.push((transit, now + AVOID_TIME));
    }
}

impl PathSelector<'_> {
    /// Moves the session if it should be, and returns the route of a circuit that it lacks.
    fn select(&self, peer_session: &mut PeerSession, is_active: bool) -> Option<MeshRoute> {
        let trunk = peer_session.best_trunk(self.local, self.now).cloned();
        let is_circuit = |path: &&Arc<Path>| path.hop_session.is_none() && path.is_alive(self.now);
        let ways: Vec<_> =
            trunk.iter().chain(peer_session.paths.iter().filter(is_circuit)).cloned().collect();
        let by = |via: &[NodeName]| ways.iter().find(|path| *path.info.via == *via).cloned();

        let Some(current) = peer_session.current.clone().filter(|path| path.is_alive(self.now))
        else {
            if let Some(path) = ways.iter().min_by_key(|path| self.cost(path)) {
                self.switch(peer_session, path.clone());
            }
            return (is_active && ways.is_empty()).then(|| self.any_route()).flatten();
        };
        peer_session.last_alive = self.now;
        peer_session
            .paths
            .iter()
            .filter_map(|path| path.hop_session.as_ref())
            .chain([&peer_session.session])
            .for_each(|session| session.on_alive(self.now));
        if let (Some(trunk), true) = (&trunk, current.hop_session.is_some()) {
            peer_session.switch_path(trunk.clone());
        }
        // The map is of the workers that serve.
        if peer_session.is_draining() {
            return None;
        }
        let best = self.best_route(trunk.is_some())?;
        // A trunk spares a transit node, so it needs only to be no worse than a circuit.
        let cost = if best.via.is_empty() && current.hop_session.is_none() {
            Cost::MAX
        } else {
            self.cost(&current)
        };
        if !peer_session.hysteresis.should_switch(self.now, cost, best.cost) {
            return None;
        }
        by(&best.via)
            .map(|path| self.switch(peer_session, path))
            .is_none()
            .then_some(best)
            .filter(|_| is_active)
    }

    fn switch(&self, peer_session: &mut PeerSession, path: Arc<Path>) {
        if peer_session.current.as_ref().is_none_or(|current| current.info.via != path.info.via) {
            let via: Vec<_> = path.info.via.iter().map(NodeName::as_str).collect();
            info!(
                "flows to {} now go {}",
                self.to,
                if via.is_empty() { "direct".into() } else { format!("by {}", via.join(", ")) }
            );
        }
        peer_session.switch_path(path);
    }

    /// Resets flows that have waited too long, and closes this node's circuits that are of no use.
    fn expire(&self, peer_session: &PeerSession, is_active: bool) {
        if self.now > peer_session.last_alive + RESUME_TIMEOUT && !peer_session.is_alive(self.now) {
            peer_session.session.reset_flows(&format!("none has worked for {RESUME_TIMEOUT:?}"));
        }
        for path in peer_session
            .paths
            .iter()
            .filter(|path| path.info.is_outbound && path.hop_session.is_none())
        {
            let is_current =
                peer_session.current.as_ref().is_some_and(|current| current.id == path.id);
            let is_unused = self.now
                > path.last_used() + if is_current { CIRCUIT_IDLE_TIMEOUT } else { UNUSED_TIMEOUT }
                && !(is_current && is_active);
            if is_unused || !is_current && !path.is_alive(self.now) {
                path.close("it is not needed");
            }
        }
    }

    /// The route for a worker that has no way to the peer. One that starts with this node's own name
    /// leads through its successor.
    fn any_route(&self) -> Option<MeshRoute> {
        let by_successor = || MeshRoute { via: vec![self.local.clone()], cost: SUCCESSOR_COST };
        self.best_route(false).or_else(|| self.may_use_successor.then(by_successor))
    }

    /// The best route that avoids the shunned nodes, or failing that any. Unless it `has_trunk`, a
    /// link to the peer is to another worker of it, and is no help.
    fn best_route(&self, has_trunk: bool) -> Option<MeshRoute> {
        let is_shunned = |name: &NodeName| self.avoided.iter().any(|(shunned, _)| shunned == name);
        let usual = self.shortest?;
        if !usual.via.iter().any(is_shunned) && (has_trunk || !usual.via.is_empty()) {
            return Some(usual.clone());
        }
        let barred = (!has_trunk && self.links.contains_key(self.to)).then_some(self.to);
        let route = |avoided: BTreeSet<NodeName>| {
            let mut detours = self.detours.borrow_mut();
            let tree =
                detours.entry((avoided, barred.cloned())).or_insert_with_key(|(avoided, _)| {
                    let mut links = self.links.clone();
                    links.retain(|name, _| Some(name) != barred);
                    self.topology.shortest_paths(self.local, &links, MAX_TRANSIT, |name| {
                        avoided.contains(name)
                    })
                });
            tree.route(self.to).cloned()
        };
        route(self.avoided.iter().map(|(name, _)| name.clone()).collect())
            .or_else(|| route(BTreeSet::new()))
    }

    fn cost(&self, path: &Path) -> Cost {
        match self.topology.cost(self.local, self.links, &path.info.via, self.to) {
            Some(cost) => cost,
            None if path.hop_session.is_some() => path.cost(),
            None => Cost::MAX,
        }
    }
}
