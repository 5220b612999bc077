//! The links that every node has advertised, and the shortest paths over them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use farspan_model::NodeName;

use super::Cost;

pub type LinkCosts = BTreeMap<NodeName, Cost>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LinkState {
    pub serial: u64,
    pub is_transit: bool,
    pub links: LinkCosts,
}

#[derive(Debug, Default)]
pub struct Topology(HashMap<NodeName, LinkState>);

/// The best path to each node that has one.
#[derive(Debug, Default)]
pub struct RouteTable(HashMap<NodeName, MeshRoute>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MeshRoute {
    /// The transit nodes, in order.
    pub via: Vec<NodeName>,
    pub cost: Cost,
}

pub struct Link<'a> {
    pub from: &'a NodeName,
    pub to: &'a NodeName,
    pub cost: Cost,
}

impl Topology {
    pub fn is_newer(&self, name: &NodeName, serial: u64) -> bool {
        self.0.get(name).is_none_or(|known| serial > known.serial)
    }

    pub fn insert(&mut self, name: NodeName, state: LinkState) {
        self.0.insert(name, state);
    }

    /// Each link that both of its ends advertise, once, with the higher of their two costs.
    pub fn links<'a>(&'a self, local: &'a NodeName, local_links: &'a LinkCosts) -> Vec<Link<'a>> {
        let others = self.0.iter().map(|(name, state)| (name, &state.links));
        let all: BTreeMap<_, _> = others.chain([(local, local_links)]).collect();
        let halves = all
            .iter()
            .flat_map(|(&from, links)| links.iter().map(move |(to, cost)| (from, to, *cost)));
        halves
            .filter(|(from, to, _)| from < to)
            .filter_map(|(from, to, cost)| {
                Some(Link { from, to, cost: cost.max(*all.get(to)?.get(from)?) })
            })
            .collect()
    }

    pub fn remove(&mut self, name: &NodeName) {
        self.0.remove(name);
    }

    /// Runs Dijkstra's algorithm from `local`. A path has at most `max_transit` transit nodes, each
    /// of which offers transit and is not `avoided`.
    pub fn shortest_paths(
        &self,
        local: &NodeName,
        local_links: &LinkCosts,
        max_transit: usize,
        avoided: &BTreeSet<NodeName>,
    ) -> RouteTable {
        let mut routes: HashMap<NodeName, MeshRoute> = HashMap::new();
        let start = local_links
            .iter()
            .map(|(name, &cost)| Reverse((self.first_hop_cost(local, name, cost), name, None)));
        let mut frontier: BinaryHeap<Reverse<(Cost, &NodeName, Option<&NodeName>)>> =
            start.collect();
        while let Some(Reverse((cost, name, previous))) = frontier.pop() {
            if routes.contains_key(name) {
                continue;
            }
            let via: Vec<_> = previous
                .iter()
                .flat_map(|&previous| routes[previous].via.iter().chain([previous]))
                .cloned()
                .collect();
            if via.len() < max_transit && !avoided.contains(name) {
                let onward = self.0.get(name).into_iter().flat_map(|state| state.links.keys());
                for next in onward.filter(|&next| next != local && !routes.contains_key(next)) {
                    if let Some(hop) = self.link_cost(name, next) {
                        frontier.push(Reverse((cost.saturating_add(hop), next, Some(name))));
                    }
                }
            }
            routes.insert(name.clone(), MeshRoute { via, cost });
        }
        RouteTable(routes)
    }

    /// The cost of the path from `local` through `via` to `to`, if all of its links still exist.
    pub fn cost(
        &self,
        local: &NodeName,
        local_links: &LinkCosts,
        via: &[NodeName],
        to: &NodeName,
    ) -> Option<Cost> {
        let next = via.first().unwrap_or(to);
        let mut hops = via.iter().zip(via.iter().skip(1).chain([to]));
        hops.try_fold(
            self.first_hop_cost(local, next, *local_links.get(next)?),
            |sum, (from, to)| Some(sum.saturating_add(self.link_cost(from, to)?)),
        )
    }

    /// A link counts only if both ends advertise it, and at the higher of their costs. No node can
    /// therefore attract traffic by claiming more than it has.
    fn link_cost(&self, from: &NodeName, to: &NodeName) -> Option<Cost> {
        let there = self.0.get(from).filter(|state| state.is_transit)?.links.get(to)?;
        Some(*there.max(self.0.get(to)?.links.get(from)?))
    }

    /// A node's own trunk counts even if the other end has not advertised it.
    fn first_hop_cost(&self, local: &NodeName, next: &NodeName, cost: Cost) -> Cost {
        cost.max(self.0.get(next).and_then(|state| state.links.get(local)).copied().unwrap_or(0))
    }
}

impl RouteTable {
    pub fn route(&self, to: &NodeName) -> Option<&MeshRoute> {
        self.0.get(to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each advertisement is a node, a `!` if it offers no transit, a colon, and its links. Each
    /// link is a node and a cost.
    fn best(states: &str, to: &str) -> Option<(String, Cost)> {
        let name = |text: &str| text[..1].parse::<NodeName>().unwrap();
        let mut topology = Topology::default();
        for state in states.split(' ') {
            let links = state
                .split_once(':')
                .unwrap()
                .1
                .split(',')
                .map(|link| (name(link), link[1..].parse().unwrap()));
            topology.insert(
                name(state),
                LinkState { serial: 1, is_transit: !state.contains('!'), links: links.collect() },
            );
        }
        let local = name("a");
        let local_links = &topology.0[&name("a")].links;
        let MeshRoute { via, cost } = topology
            .shortest_paths(&local, local_links, 2, &[name("s")].into())
            .route(&name(to))?
            .clone();
        assert_eq!(topology.cost(&local, local_links, &via, &name(to)), Some(cost));
        Some((via.iter().map(NodeName::as_str).collect(), cost))
    }

    #[test]
    fn a_detour_counts_only_where_both_ends_agree_and_the_node_is_willing() {
        assert_eq!(best("a:b1,z9 b:a1,z1 z:a9,b1", "z"), Some(("b".into(), 2)));
        for states in [
            "a:b1,z9 b:a1,z1 z:a9",
            "a:b1,z9 b:a1,z0 z:a9,b9",
            "a:b1,z9 b!:a1,z1 z:a9,b1",
            "a:s1,z9 s:a1,z1 z:a9,s1",
        ] {
            assert_eq!(best(states, "z"), Some((String::new(), 9)), "{states}");
        }
        let chain = "a:b1 b:a1,c1 c:b1,d1 d:c1,e1 e:d1";
        assert_eq!([best(chain, "d"), best(chain, "e")], [Some(("bc".into(), 3)), None]);
    }
}
