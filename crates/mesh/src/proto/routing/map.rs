//! Every node's links, as each has advertised them, and the best paths over those.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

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

impl Topology {
    pub fn is_newer(&self, name: &NodeName, serial: u64) -> bool {
        self.0.get(name).is_none_or(|known| serial > known.serial)
    }

    pub fn insert(&mut self, name: NodeName, advert: LinkState) {
        self.0.insert(name, advert);
    }

    /// Each link that both of its ends name, once, with the higher of their two costs.
    pub fn links<'a>(
        &'a self,
        own: (&'a NodeName, &'a LinkCosts),
    ) -> Vec<([&'a NodeName; 2], Cost)> {
        let others = self.0.iter().map(|(name, advert)| (name, &advert.links));
        let all: BTreeMap<_, _> = others.chain([own]).collect();
        let halves = all
            .iter()
            .flat_map(|(&from, links)| links.iter().map(move |(to, cost)| (from, to, *cost)));
        halves
            .filter(|(from, to, _)| from < to)
            .filter_map(|(from, to, cost)| Some(([from, to], cost.max(*all.get(to)?.get(from)?))))
            .collect()
    }

    pub fn remove(&mut self, name: &NodeName) {
        self.0.remove(name);
    }

    /// Dijkstra's algorithm from `own`, whose links are `first`. A path has at most `most` transit
    /// nodes, each of which is willing and not `shunned`.
    pub fn shortest_paths(
        &self,
        own: &NodeName,
        first: &LinkCosts,
        most: usize,
        shunned: impl Fn(&NodeName) -> bool,
    ) -> RouteTable {
        let mut routes: HashMap<NodeName, MeshRoute> = HashMap::new();
        let start = first
            .iter()
            .map(|(name, &cost)| Reverse((self.first_hop_cost(own, name, cost), name, None)));
        let mut frontier: BinaryHeap<Reverse<(Cost, &NodeName, Option<&NodeName>)>> =
            start.collect();
        while let Some(Reverse((cost, name, before))) = frontier.pop() {
            if routes.contains_key(name) {
                continue;
            }
            let via: Vec<_> = before
                .iter()
                .flat_map(|&before| routes[before].via.iter().chain([before]))
                .cloned()
                .collect();
            if via.len() < most && !shunned(name) {
                let onward = self.0.get(name).into_iter().flat_map(|advert| advert.links.keys());
                for next in onward.filter(|&next| next != own && !routes.contains_key(next)) {
                    frontier.extend(
                        self.link_cost(name, next)
                            .map(|hop| Reverse((cost.saturating_add(hop), next, Some(name)))),
                    );
                }
            }
            routes.insert(name.clone(), MeshRoute { via, cost });
        }
        RouteTable(routes)
    }

    /// What the path from `own` by `via` to `to` costs, if all of its links still count.
    pub fn cost(
        &self,
        own: &NodeName,
        first: &LinkCosts,
        via: &[NodeName],
        to: &NodeName,
    ) -> Option<Cost> {
        let next = via.first().unwrap_or(to);
        let mut hops = via.iter().zip(via.iter().skip(1).chain([to]));
        hops.try_fold(self.first_hop_cost(own, next, *first.get(next)?), |sum, (from, to)| {
            Some(sum.saturating_add(self.link_cost(from, to)?))
        })
    }

    /// A link counts only if both ends list it, and at the higher of their costs. No node can thus
    /// draw traffic by claiming more than it has.
    fn link_cost(&self, from: &NodeName, to: &NodeName) -> Option<Cost> {
        let there = self.0.get(from).filter(|advert| advert.is_transit)?.links.get(to)?;
        Some(*there.max(self.0.get(to)?.links.get(from)?))
    }

    /// A node needs nobody's word that its own trunk is there.
    fn first_hop_cost(&self, own: &NodeName, next: &NodeName, cost: Cost) -> Cost {
        cost.max(self.0.get(next).and_then(|advert| advert.links.get(own)).copied().unwrap_or(0))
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

    /// Each advert is a node, a `!` if it is no transit, a colon, and a node and a digit for each link.
    fn best(adverts: &str, to: &str) -> Option<(String, Cost)> {
        let name = |text: &str| text[..1].parse::<NodeName>().unwrap();
        let mut map = Topology::default();
        for advert in adverts.split(' ') {
            let links = advert
                .split_once(':')
                .unwrap()
                .1
                .split(',')
                .map(|link| (name(link), link[1..].parse().unwrap()));
            map.insert(
                name(advert),
                LinkState { serial: 1, is_transit: !advert.contains('!'), links: links.collect() },
            );
        }
        let own = name("a");
        let first = &map.0[&name("a")].links;
        let MeshRoute { via, cost } =
            map.shortest_paths(&own, first, 2, |it| it.as_str() == "s").route(&name(to))?.clone();
        assert_eq!(map.cost(&own, first, &via, &name(to)), Some(cost));
        Some((via.iter().map(NodeName::as_str).collect(), cost))
    }

    #[test]
    fn a_detour_counts_only_where_both_ends_agree_and_the_node_is_willing() {
        assert_eq!(best("a:b1,z9 b:a1,z1 z:a9,b1", "z"), Some(("b".into(), 2)));
        for adverts in [
            "a:b1,z9 b:a1,z1 z:a9",
            "a:b1,z9 b:a1,z0 z:a9,b9",
            "a:b1,z9 b!:a1,z1 z:a9,b1",
            "a:s1,z9 s:a1,z1 z:a9,s1",
        ] {
            assert_eq!(best(adverts, "z"), Some((String::new(), 9)), "{adverts}");
        }
        let chain = "a:b1 b:a1,c1 c:b1,d1 d:c1,e1 e:d1";
        assert_eq!([best(chain, "d"), best(chain, "e")], [Some(("bc".into(), 3)), None]);
    }
}
