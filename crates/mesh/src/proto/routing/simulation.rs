//! Two hundred nodes that choose neighbours, advertise and flood as the mesh does, through
//! restarts and a partition. `cargo test -p farspan-logic simulation -- --nocapture` prints its traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use farspan_model::NodeName;

use super::*;

const NODES: usize = 200;
const STEP: Duration = Duration::from_millis(100);
/// A notice on the wire with its certificate and signature, and each of its links.
const ADVERTISEMENT_BYTES: usize = 500;
const LINK_BYTES: usize = 9;

#[derive(Default)]
struct SimNode {
    topology: Topology,
    known: BTreeMap<usize, Rc<LinkState>>,
    advertiser: Advertiser,
    /// By neighbour, the nodes whose adverts wait to go to it.
    trunks: BTreeMap<usize, BTreeSet<usize>>,
    failing: BTreeSet<usize>,
    chosen: Vec<usize>,
}

struct SimMesh {
    names: Vec<NodeName>,
    positions: Vec<[f64; 2]>,
    nodes: Vec<SimNode>,
    /// Nodes reach each other only on the same side.
    partitions: Vec<u8>,
    now: Instant,
    steps: u64,
    bytes: usize,
    rng: fastrand::Rng,
}

/// The others are behind NAT.
fn listens(node: usize) -> bool {
    node.is_multiple_of(4)
}

impl SimMesh {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            names: (0..NODES).map(|node| format!("n{node:03}").parse().unwrap()).collect(),
            positions: (0..NODES).map(|_| [rng.f64(), rng.f64()]).collect(),
            nodes: (0..NODES).map(|_| SimNode::default()).collect(),
            partitions: vec![0; NODES],
            now: Instant::now(),
            steps: 0,
            bytes: 0,
            rng,
        }
    }

    fn run(&mut self, seconds: u64) -> usize {
        let before = self.bytes;
        for _ in 0..seconds * 10 {
            (self.now, self.steps) = (self.now + STEP, self.steps + 1);
            (0..NODES).for_each(|node| self.step(node));
        }
        (self.bytes - before) / NODES
    }

    fn step(&mut self, own: usize) {
        if (self.steps + own as u64).is_multiple_of(10) {
            self.dial(own);
        }
        let measure = |other: usize, jitter: f64| {
            let [[a, b], [c, d]] = [self.positions[own], self.positions[other]];
            (
                self.names[other].clone(),
                cost(Duration::from_secs_f64((a - c).hypot(b - d) * 0.2 * jitter), 0.0),
            )
        };
        let node = &mut self.nodes[own];
        node.advertiser.update_links(
            node.trunks.keys().map(|&other| measure(other, 1.0 + self.rng.f64() * 0.05)).collect(),
        );
        if node.advertiser.take_due(self.now) {
            let advert = LinkState {
                serial: self.steps,
                is_transit: listens(own),
                links: node.advertiser.links().clone(),
            };
            self.receive(own, own, own, advert.into());
        }
        let waiting: Vec<_> =
            self.nodes[own].trunks.iter_mut().map(|(&to, of)| (to, std::mem::take(of))).collect();
        for (to, of) in
            waiting.into_iter().flat_map(|(to, all)| all.into_iter().map(move |of| (to, of)))
        {
            let advert = self.nodes[own].known[&of].clone();
            self.bytes += ADVERTISEMENT_BYTES + LINK_BYTES * advert.links.len();
            self.receive(to, own, of, advert);
        }
    }

    fn receive(&mut self, own: usize, from: usize, of: usize, advert: Rc<LinkState>) {
        let node = &mut self.nodes[own];
        if node.topology.is_newer(&self.names[of], advert.serial) {
            node.topology.insert(self.names[of].clone(), LinkState::clone(&advert));
            node.known.insert(of, advert.clone());
            node.trunks.values_mut().for_each(|waiting| _ = waiting.insert(of));
        }
        if node.known[&of].serial == advert.serial {
            node.trunks.get_mut(&from).map(|waiting| waiting.remove(&of));
        }
    }

    /// Every node starts out knowing the first, which invited it.
    fn dial(&mut self, own: usize) {
        let node = &self.nodes[own];
        let known: BTreeSet<_> =
            node.known.keys().copied().chain([0]).filter(|&it| it != own && listens(it)).collect();
        let chosen = select_neighbours(
            &self.names[own],
            known.iter().map(|it| (&self.names[*it], node.failing.contains(it))),
        );
        self.nodes[own].chosen =
            chosen.iter().map(|name| name.as_str()[1..].parse().unwrap()).collect();
        for other in 0..NODES {
            let is_chosen = self.nodes[own].chosen.contains(&other);
            let is_reachable = self.partitions[own] == self.partitions[other];
            if is_chosen {
                let failing = &mut self.nodes[own].failing;
                _ = if is_reachable { failing.remove(&other) } else { failing.insert(other) };
            }
            let is_wanted = is_reachable && (is_chosen || self.nodes[other].chosen.contains(&own));
            for (one, other) in [(own, other), (other, own)] {
                let SimNode { trunks, known, .. } = &mut self.nodes[one];
                match is_wanted {
                    true => {
                        _ = trunks.entry(other).or_insert_with(|| known.keys().copied().collect())
                    }
                    false => _ = trunks.remove(&other),
                }
            }
        }
    }

    fn restart(&mut self, own: usize) {
        self.nodes.iter_mut().for_each(|node| _ = node.trunks.remove(&own));
        self.nodes[own] = SimNode::default();
    }

    /// Checks that no path of some nodes has a loop. Once it has `settled`, they also reach exactly
    /// their side, over trunks that exist.
    fn check(&mut self, settled: bool) {
        for own in (self.rng.usize(..10)..NODES).step_by(10) {
            let node = &self.nodes[own];
            let tree =
                node.topology
                    .shortest_paths(&self.names[own], node.advertiser.links(), 7, |_| false);
            for to in (0..NODES).filter(|&to| to != own) {
                let route = tree.route(&self.names[to]);
                assert!(
                    !settled || route.is_some() == (self.partitions[own] == self.partitions[to]),
                    "{own} to {to}"
                );
                let Some(route) = route else { continue };
                let via = route.via.iter().map(|name| name.as_str()[1..].parse().unwrap());
                let path: Vec<usize> = [own].into_iter().chain(via).chain([to]).collect();
                assert_eq!(BTreeSet::from_iter(&path).len(), path.len(), "{path:?}");
                assert!(
                    !settled
                        || path
                            .windows(2)
                            .all(|hop| self.nodes[hop[0]].trunks.contains_key(&hop[1]))
                );
            }
            assert!(
                node.chosen.iter().filter(|it| node.trunks.contains_key(it)).count() <= NEIGHBOURS
                    || !settled
            );
        }
    }

    /// Returns the bytes that each node has sent meanwhile, on average.
    fn converge(&mut self) -> usize {
        let unsettled = (0..8).map(|_| (self.run(1), self.check(false)).0).sum();
        self.check(true);
        unsettled
    }
}

#[test]
fn two_hundred_nodes_converge_without_loops_and_then_fall_silent() {
    let mut world = SimMesh::new(1);
    let start = world.converge();
    world.restart(4);
    let restart = world.converge();
    world.partitions = (0..NODES).map(|_| world.rng.u8(..2)).collect();
    let partition = world.converge();
    world.partitions = vec![0; NODES];
    (1..NODES).step_by(9).for_each(|node| world.restart(node));
    let healing = world.converge();
    assert_eq!(world.run(3), 0, "jitter is not advertised");

    let most = world.nodes.iter().map(|node| node.trunks.len()).max().unwrap();
    println!(
        "bytes for each node: start {start}, one restart {restart}, partition {partition}, healing {healing}"
    );
    println!("the most trunks of one node: {most}");
    assert!(most < 100);
}
