//! The choice of a path from node `a` to node `z`, which is direct or through `b` or `c`.

use std::cell::RefCell;
use std::collections::BTreeSet;

use farspan_flow::Budget;

use super::selection::PathSelector;
use super::*;
use crate::peer::{MeshPeer, PeerSession};
use crate::proto::routing::{LinkCosts, LinkState, Topology};
use crate::session::SessionScope;
use crate::session::tests::stats;

const GENERATION: Generation = Generation { run: 1, number: 0 };
const DIRECT: &str = "";

struct Fixture {
    peer: MeshPeer,
    /// The round-trip time of the direct link in milliseconds. The routes through `b` and `c` take
    /// 40 and 60.
    direct_ms: Cost,
    start: Instant,
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

fn session(scope: SessionScope) -> Arc<Session> {
    Session::new(&name("a"), name("z"), scope, Budget::new(1 << 20), Arc::default(), stats())
}

impl Fixture {
    fn new(direct_ms: Cost) -> Self {
        Self { peer: MeshPeer::default(), direct_ms, start: Instant::now() }
    }

    fn worker(&mut self) -> &mut PeerSession {
        self.peer.session_for(GENERATION, || session(SessionScope::EndToEnd))
    }

    fn connect(&mut self, via: &str) -> Arc<PeerPath> {
        let info = PathInfo {
            name: name("z"),
            key: [0; 32],
            generation: GENERATION,
            is_draining: false,
            transport: (via == DIRECT).then_some(TransportKind::Quic),
            via: via.parse().into_iter().collect(),
            is_outbound: true,
        };
        let worker = self.worker();
        let id = worker.paths.len() as u64 + 1;
        let hop_session = (via == DIRECT).then(|| session(SessionScope::Hop));
        let path = PeerPath::new(id, info, stats(), worker.session.clone(), hop_session);
        worker.add_path(path.clone(), path.created);
        path
    }

    /// Runs a tick `seconds` after the start, and returns the transit node of the circuit to open.
    fn tick(&mut self, seconds: u64) -> Option<String> {
        let links = |costs: &[(&str, Cost)]| -> LinkCosts {
            costs.iter().map(|&(node, millis)| (name(node), millis * 1000)).collect()
        };
        let local_links = &links(&[("b", 20), ("c", 30), ("z", self.direct_ms)]);
        let mut topology = Topology::default();
        for (node, links) in [
            ("b", links(&[("a", 20), ("z", 20)])),
            ("c", links(&[("a", 30), ("z", 30)])),
            ("z", links(&[("b", 20), ("c", 30)])),
        ] {
            topology.insert(name(node), LinkState { serial: 1, is_transit: true, links });
        }
        let routes = topology.shortest_paths(&name("a"), local_links, 7, &BTreeSet::new());
        let selector = PathSelector {
            local: &name("a"),
            peer: &name("z"),
            topology: &topology,
            local_links,
            shortest: routes.route(&name("z")),
            may_use_successor: false,
            avoided: &self.peer.avoided.clone(),
            detours: &RefCell::default(),
            now: self.start + Duration::from_secs(seconds),
        };
        selector.expire(self.worker(), true);
        selector.select(self.worker(), true).map(|route| route.via[0].to_string())
    }
}

#[test]
fn a_path_with_no_acknowledgement_is_dead_and_the_cheapest_live_one_takes_over() {
    let mut fixture = Fixture::new(10);
    let [trunk, _, through_b] = [DIRECT, "c", "b"].map(|via| fixture.connect(via));
    trunk.state.lock().liveness.on_sent(fixture.start);
    assert!(fixture.tick(0).is_none() && fixture.worker().is_current(&trunk));
    assert!(fixture.tick(1).is_none() && fixture.worker().is_current(&through_b));
}

#[test]
fn with_no_live_path_a_circuit_is_opened_around_the_avoided_nodes_or_else_through_them() {
    let mut fixture = Fixture::new(10);
    fixture.connect(DIRECT).close("cut");
    for (avoided, expected) in [("x", "b"), ("b", "c"), ("c", "b")] {
        fixture.peer.avoid([name(avoided)], fixture.start);
        assert_eq!(fixture.tick(0).unwrap(), expected);
    }
}

#[test]
fn a_live_trunk_is_left_only_for_a_clear_gain_that_lasts() {
    let mut fixture = Fixture::new(50);
    let trunk = fixture.connect(DIRECT);
    assert_eq!([0, 4].map(|seconds| fixture.tick(seconds)), [None, None]);
    fixture.direct_ms = 100;
    assert_eq!([5, 7, 8].map(|seconds| fixture.tick(seconds)), [None, None, Some("b".into())]);
    let circuit = fixture.connect("b");
    assert!(fixture.worker().is_current(&trunk));
    assert!(fixture.tick(9).is_none() && fixture.worker().is_current(&circuit));
}

#[test]
fn a_trunk_that_is_no_worse_replaces_a_circuit_which_is_then_closed() {
    let mut fixture = Fixture::new(39);
    let [circuit, trunk] = ["b", DIRECT].map(|via| fixture.connect(via));
    assert!(fixture.tick(0).is_none() && fixture.worker().is_current(&circuit));
    assert!(fixture.tick(3).is_none() && fixture.worker().is_current(&trunk));
    assert!(circuit.is_alive(fixture.start));
    fixture.tick(3600);
    assert!(!circuit.is_alive(fixture.start));
}

#[test]
fn a_ninth_path_closes_the_oldest_that_is_not_in_use() {
    let mut fixture = Fixture::new(10);
    let paths = [DIRECT; 9].map(|via| fixture.connect(via));
    let closed: Vec<_> = (0..9).filter(|&index| !paths[index].is_alive(fixture.start)).collect();
    assert_eq!(closed, [1]);
}
