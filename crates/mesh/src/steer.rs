//! Keeping each session on its best way. A way that seems dead is left at once, and one that works
//! only for a clear and lasting gain. A circuit is in use only once it has been greeted.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_logic::routing::{Cost, Links, Map, Route, Tree};
use farspan_model::NodeName;
use farspan_wire::requests::MAX_TRANSIT;
use tracing::info;

use crate::Member;
use crate::peer::{Bond, Peer};
use crate::roll::State;
use crate::way::Way;

/// How long flows wait for a way before they are reset.
const RESUME_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker that had a successor and has been out of reach for this long has surely ended.
const FORGET: Duration = Duration::from_secs(600);
/// How long a circuit is kept after its last flow, unless a service names the node.
const WARM: Duration = Duration::from_secs(300);
/// How long one is kept that neither end sends by.
const SPARE: Duration = Duration::from_secs(10);
/// How long the transit nodes of a circuit that failed are avoided.
const SHUN: Duration = Duration::from_secs(10);
/// A flow that waits for a way asks for one again at each tick.
const AWAITED: Duration = Duration::from_secs(1);
/// What a way through the successor is taken to cost, in microseconds. It sets the time to open one.
const BY_SUCCESSOR: Cost = 1_000_000;

/// The trees of one tick, by the nodes and the link that they avoid. Peers behind one hub share theirs.
type Detours = RefCell<HashMap<(BTreeSet<NodeName>, Option<NodeName>), Tree>>;

/// The mesh as this node sees it, with one peer in mind.
struct View<'a> {
    own: &'a NodeName,
    to: &'a NodeName,
    map: &'a Map,
    links: &'a Links,
    usual: Option<&'a Route>,
    /// Whether flows need a way, and this worker has a successor that may have one.
    may_use_successor: bool,
    shunned: &'a [(NodeName, Instant)],
    detours: &'a Detours,
    now: Instant,
}

impl Member {
    pub(crate) fn steer(&self, state: &mut State, now: Instant) {
        let State { peers, board, advertiser, tree, settings, is_retiring, .. } = state;
        let detours = &Detours::default();
        for (name, peer) in peers {
            peer.sever("it has ended", |bond| bond.is_retired() && now > bond.alive + FORGET);
            peer.limit_overhead(&self.mesh.budget);
            peer.retire_the_silent(now);
            peer.shunned.retain(|(_, until)| now < *until);
            let dead =
                peer.ways().filter(|way| !way.works(now)).flat_map(|way| way.far.via.to_vec());
            let dead: Vec<_> = dead.collect();
            dead.into_iter().for_each(|transit| peer.shun(transit, now));

            let is_wanted = settings.wanted.contains(name)
                || peer.asked.is_some_and(|asked| now < asked + WARM);
            let has_serving = peer.serving().is_some();
            let may_use_successor = *is_retiring
                && self.listen.is_some()
                && (peer.asked.is_some_and(|asked| now < asked + AWAITED)
                    || peer.bonds.iter().any(|bond| bond.session.has_flows()));
            let Peer { bonds, shunned, opening, .. } = peer;
            let view = View {
                own: self.mesh.name(),
                to: name,
                map: &board.map,
                links: advertiser.links(),
                usual: tree.route(name),
                may_use_successor,
                shunned,
                detours,
                now,
            };
            let first =
                (is_wanted && !has_serving).then(|| Some((None, view.any_route()?))).flatten();
            let later = bonds.iter_mut().filter_map(|bond| {
                let is_active = bond.session.has_flows() || is_wanted && !bond.is_retired();
                let generation = bond.is_retired().then_some(bond.generation);
                view.tidy(bond, is_active);
                view.choose(bond, is_active).map(|route| (generation, route))
            });
            for (generation, route) in later.chain(first) {
                if !opening.contains(&generation)
                    && let Some(this) = self.this.upgrade()
                {
                    opening.push(generation);
                    self.setup.cores.next().spawn(this.open_circuit(
                        name.clone(),
                        generation,
                        route,
                    ));
                }
            }
        }
    }
}

impl Peer {
    pub(crate) fn shun(&mut self, transit: NodeName, now: Instant) {
        self.shunned.retain(|(other, _)| *other != transit);
        self.shunned.push((transit, now + SHUN));
    }
}

impl View<'_> {
    /// Moves the session if it should be, and returns the route of a circuit that it lacks.
    fn choose(&self, bond: &mut Bond, is_active: bool) -> Option<Route> {
        let trunk = bond.trunk(self.own, self.now).cloned();
        let is_circuit = |way: &&Arc<Way>| way.hop.is_none() && way.works(self.now);
        let ways: Vec<_> =
            trunk.iter().chain(bond.ways.iter().filter(is_circuit)).cloned().collect();
        let by = |via: &[NodeName]| ways.iter().find(|way| *way.far.via == *via).cloned();

        let Some(current) = bond.current.clone().filter(|way| way.works(self.now)) else {
            if let Some(way) = ways.iter().min_by_key(|way| self.cost(way)) {
                self.switch(bond, way.clone());
            }
            return (is_active && ways.is_empty()).then(|| self.any_route()).flatten();
        };
        bond.alive = self.now;
        bond.ways
            .iter()
            .filter_map(|way| way.hop.as_ref())
            .chain([&bond.session])
            .for_each(|session| session.on_alive(self.now));
        if let (Some(trunk), true) = (&trunk, current.hop.is_some()) {
            bond.switch(trunk.clone());
        }
        // The map is of the workers that serve.
        if bond.is_retired() {
            return None;
        }
        let best = self.best(trunk.is_some())?;
        // A trunk spares a transit node, so it needs only to be no worse than a circuit.
        let cost = if best.via.is_empty() && current.hop.is_none() {
            Cost::MAX
        } else {
            self.cost(&current)
        };
        if !bond.patience.is_over(self.now, cost, best.cost) {
            return None;
        }
        by(&best.via)
            .map(|way| self.switch(bond, way))
            .is_none()
            .then_some(best)
            .filter(|_| is_active)
    }

    fn switch(&self, bond: &mut Bond, way: Arc<Way>) {
        if bond.current.as_ref().is_none_or(|current| current.far.via != way.far.via) {
            let via: Vec<_> = way.far.via.iter().map(NodeName::as_str).collect();
            info!(
                "flows to {} now go {}",
                self.to,
                if via.is_empty() { "direct".into() } else { format!("by {}", via.join(", ")) }
            );
        }
        bond.switch(way);
    }

    /// Resets flows that have waited too long, and closes this node's circuits that are of no use.
    fn tidy(&self, bond: &Bond, is_active: bool) {
        if self.now > bond.alive + RESUME_TIMEOUT && !bond.works(self.now) {
            bond.session.abandon(&format!("none has worked for {RESUME_TIMEOUT:?}"));
        }
        for way in bond.ways.iter().filter(|way| way.far.is_ours && way.hop.is_none()) {
            let is_current = bond.current.as_ref().is_some_and(|current| current.id == way.id);
            let is_unused = self.now > way.last_used() + if is_current { WARM } else { SPARE }
                && !(is_current && is_active);
            if is_unused || !is_current && !way.works(self.now) {
                way.close("it is not needed");
            }
        }
    }

    /// The route for a worker that has no way to the peer. One that starts with this node's own name
    /// leads through its successor.
    fn any_route(&self) -> Option<Route> {
        let by_successor = || Route { via: vec![self.own.clone()], cost: BY_SUCCESSOR };
        self.best(false).or_else(|| self.may_use_successor.then(by_successor))
    }

    /// The best route that avoids the shunned nodes, or failing that any. Unless it `has_trunk`, a
    /// link to the peer is to another worker of it, and is no help.
    fn best(&self, has_trunk: bool) -> Option<Route> {
        let is_shunned = |name: &NodeName| self.shunned.iter().any(|(shunned, _)| shunned == name);
        let usual = self.usual?;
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
                    self.map.tree(self.own, &links, MAX_TRANSIT, |name| avoided.contains(name))
                });
            tree.route(self.to).cloned()
        };
        route(self.shunned.iter().map(|(name, _)| name.clone()).collect())
            .or_else(|| route(BTreeSet::new()))
    }

    fn cost(&self, way: &Way) -> Cost {
        match self.map.cost(self.own, self.links, &way.far.via, self.to) {
            Some(cost) => cost,
            None if way.hop.is_some() => way.cost(),
            None => Cost::MAX,
        }
    }
}
