//! The choice of a path from node `a` to node `z`, which is direct or through `b` or `c`.

use std::cell::RefCell;
use std::collections::BTreeSet;

use farspan_flow::Budget;

use super::selection::PathSelector;
use super::*;
use crate::peer::{MeshPeer, PeerSession};
use crate::proto::frame::VERSION;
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
    /// The uplink of the next trunk.
    next_uplink: u32,
    /// The transit node of the backup circuit that the last tick asked for.
    wanted_backup: Option<String>,
}

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

fn session(scope: SessionScope) -> Arc<Session> {
    Session::new(&name("a"), name("z"), scope, Budget::new(1 << 20), Arc::default(), stats())
}

impl Fixture {
    fn new(direct_ms: Cost) -> Self {
        Self {
            peer: MeshPeer::default(),
            direct_ms,
            start: Instant::now(),
            next_uplink: 0,
            wanted_backup: None,
        }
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
            version: VERSION,
            address: None,
            binding: TrunkBinding {
                uplink: self.next_uplink,
                uplinks: 2 * self.next_uplink.min(1),
                ..TrunkBinding::default()
            },
            target: None,
            scaling: ScalingPolicy::Single,
            congestion: None,
            socket: None,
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
            is_draining: false,
            avoided: &self.peer.avoided.clone(),
            detours: &RefCell::default(),
            now: self.start + Duration::from_secs(seconds),
        };
        let better = selector.select(self.worker(), true);
        let backup = selector.select_backup(self.worker(), true);
        self.wanted_backup = backup.map(|route| route.via[0].to_string());
        selector.close_unused(self.worker(), true);
        better.map(|route| route.via[0].to_string())
    }
}

#[test]
fn a_path_with_no_acknowledgement_is_dead_and_the_cheapest_live_one_takes_over() {
    let mut fixture = Fixture::new(10);
    let [trunk, _, through_b] = [DIRECT, "c", "b"].map(|via| fixture.connect(via));
    trunk.state.lock().connections.first.liveness.on_sent(fixture.start);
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
fn a_trunk_that_is_no_worse_replaces_a_circuit_which_stays_as_the_only_backup() {
    let mut fixture = Fixture::new(39);
    let [circuit, trunk, spare] = ["b", DIRECT, "c"].map(|via| fixture.connect(via));
    assert!(fixture.tick(0).is_none() && fixture.worker().is_current(&circuit));
    assert!(fixture.tick(3).is_none() && fixture.worker().is_current(&trunk));
    fixture.tick(3600);
    assert!(fixture.worker().is_assigned(&circuit) && !fixture.worker().backup.is_bonded);
    assert!(circuit.is_alive(fixture.start) && !spare.is_alive(fixture.start));
}

#[test]
fn a_backup_avoids_the_transit_node_of_the_current_path() {
    let mut fixture = Fixture::new(500);
    fixture.connect("b");
    fixture.tick(0);
    assert_eq!(fixture.wanted_backup.as_deref(), Some("c"));
}

#[test]
fn trunks_on_different_uplinks_are_used_together_and_replace_one_without() {
    let mut fixture = Fixture::new(10);
    let [plain, first, second, repeated] = [0, 1, 2, 2].map(|uplink| {
        fixture.next_uplink = uplink;
        fixture.connect(DIRECT)
    });
    fixture.tick(0);
    let worker = fixture.worker();
    assert!(worker.is_current(&first) && worker.is_assigned(&second) && worker.backup.is_bonded);
    assert!(!worker.is_assigned(&plain) && !worker.is_assigned(&repeated));
}

#[test]
fn one_path_too_many_closes_the_oldest_that_is_not_in_use() {
    let mut fixture = Fixture::new(10);
    let paths = [DIRECT; 17].map(|via| fixture.connect(via));
    let closed: Vec<_> = (0..17).filter(|&index| !paths[index].is_alive(fixture.start)).collect();
    assert_eq!(closed, [1]);
}
