//! Two hundred nodes that choose neighbours, advertise and flood as the mesh does, through restarts
//! and a partition. `cargo test -p farspan-mesh simulation -- --nocapture` prints their traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use farspan_model::NodeName;

use super::*;

const NODES: usize = 200;
const STEP: Duration = Duration::from_millis(100);
/// The size of an advertisement with its certificate and signature, and of each of its links.
const ADVERTISEMENT_BYTES: usize = 500;
const LINK_BYTES: usize = 9;

#[derive(Default)]
struct SimNode {
    topology: Topology,
    known: BTreeMap<usize, Rc<LinkState>>,
    advertiser: Advertiser,
    /// For each neighbour, the nodes whose advertisements are queued for it.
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

/// Every fourth node listens, and the others are behind NAT.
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
            self.now += STEP;
            self.steps += 1;
            (0..NODES).for_each(|node| self.step(node));
        }
        (self.bytes - before) / NODES
    }

    fn step(&mut self, local: usize) {
        if (self.steps + local as u64).is_multiple_of(10) {
            self.dial(local);
        }
        let measure = |other: usize, jitter: f64| {
            let [x, y] = self.positions[local];
            let [other_x, other_y] = self.positions[other];
            let rtt = Duration::from_secs_f64((x - other_x).hypot(y - other_y) * 0.2 * jitter);
            (self.names[other].clone(), cost(rtt, 0.0))
        };
        let members = self.nodes.len();
        let node = &mut self.nodes[local];
        node.advertiser.update_links(
            node.trunks.keys().map(|&other| measure(other, 1.0 + self.rng.f64() * 0.05)).collect(),
        );
        if node.advertiser.take_due(self.now, members) {
            let state = LinkState {
                serial: self.steps,
                is_transit: listens(local),
                links: node.advertiser.links().clone(),
            };
            self.receive(local, local, local, state.into());
        }
        let waiting: Vec<_> = self.nodes[local]
            .trunks
            .iter_mut()
            .map(|(&to, origin)| (to, std::mem::take(origin)))
            .collect();
        for (to, origin) in waiting
            .into_iter()
            .flat_map(|(to, all)| all.into_iter().map(move |origin| (to, origin)))
        {
            let state = self.nodes[local].known[&origin].clone();
            self.bytes += ADVERTISEMENT_BYTES + LINK_BYTES * state.links.len();
            self.receive(to, local, origin, state);
        }
    }

    fn receive(&mut self, local: usize, from: usize, origin: usize, state: Rc<LinkState>) {
        let node = &mut self.nodes[local];
        if node.topology.is_newer(&self.names[origin], state.serial) {
            node.topology.insert(self.names[origin].clone(), LinkState::clone(&state));
            node.known.insert(origin, state.clone());
            node.trunks.values_mut().for_each(|waiting| _ = waiting.insert(origin));
        }
        if node.known[&origin].serial == state.serial {
            node.trunks.get_mut(&from).map(|waiting| waiting.remove(&origin));
        }
    }

    /// Every node starts out knowing the first, which invited it.
    fn dial(&mut self, local: usize) {
        let node = &self.nodes[local];
        let known: BTreeSet<_> = node
            .known
            .keys()
            .copied()
            .chain([0])
            .filter(|&other| other != local && listens(other))
            .collect();
        let chosen = select_neighbours(
            &self.names[local],
            known.iter().map(|other| (&self.names[*other], node.failing.contains(other))),
        );
        self.nodes[local].chosen =
            chosen.iter().map(|name| name.as_str()[1..].parse().unwrap()).collect();
        for other in 0..NODES {
            let is_chosen = self.nodes[local].chosen.contains(&other);
            let is_reachable = self.partitions[local] == self.partitions[other];
            if is_chosen {
                let failing = &mut self.nodes[local].failing;
                _ = if is_reachable { failing.remove(&other) } else { failing.insert(other) };
            }
            let is_wanted =
                is_reachable && (is_chosen || self.nodes[other].chosen.contains(&local));
            for (one, other) in [(local, other), (other, local)] {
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

    fn restart(&mut self, local: usize) {
        self.nodes.iter_mut().for_each(|node| _ = node.trunks.remove(&local));
        self.nodes[local] = SimNode::default();
    }

    /// Checks for a sample of nodes that no route has a loop. Once the mesh has `settled`, they
    /// also reach exactly their side of a partition, over trunks that exist.
    fn check(&mut self, settled: bool) {
        for local in (self.rng.usize(..10)..NODES).step_by(10) {
            let node = &self.nodes[local];
            let routes = node.topology.shortest_paths(
                &self.names[local],
                node.advertiser.links(),
                7,
                &BTreeSet::new(),
            );
            for to in (0..NODES).filter(|&to| to != local) {
                let route = routes.route(&self.names[to]);
                assert!(
                    !settled || route.is_some() == (self.partitions[local] == self.partitions[to]),
                    "{local} to {to}"
                );
                let Some(route) = route else { continue };
                let via = route.via.iter().map(|name| name.as_str()[1..].parse().unwrap());
                let path: Vec<usize> = [local].into_iter().chain(via).chain([to]).collect();
                assert_eq!(BTreeSet::from_iter(&path).len(), path.len(), "{path:?}");
                assert!(
                    !settled
                        || path
                            .windows(2)
                            .all(|hop| self.nodes[hop[0]].trunks.contains_key(&hop[1]))
                );
            }
            assert!(
                node.chosen.iter().filter(|other| node.trunks.contains_key(other)).count()
                    <= NEIGHBOURS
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
    let mut mesh = SimMesh::new(1);
    let start = mesh.converge();
    mesh.restart(4);
    let restart = mesh.converge();
    mesh.partitions = (0..NODES).map(|_| mesh.rng.u8(..2)).collect();
    let partition = mesh.converge();
    mesh.partitions = vec![0; NODES];
    (1..NODES).step_by(9).for_each(|node| mesh.restart(node));
    let healing = mesh.converge();
    assert_eq!(mesh.run(3), 0, "jitter is not advertised");

    let most = mesh.nodes.iter().map(|node| node.trunks.len()).max().unwrap();
    println!("bytes for each node: start {start}, one restart {restart}");
    println!("bytes for each node: partition {partition}, healing {healing}");
    println!("the most trunks of one node: {most}");
    assert!(most < 100);
}
