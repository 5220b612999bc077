//! Chooses whose flows to close when a node is short of a resource that all of them share.
//!
//! The rule is max-min fairness at three levels: the entry node that holds the most, then its
//! network that holds the most, then the client in that network that holds the most. A member
//! cannot hide behind addresses that it makes up, nor a client behind its neighbours' addresses.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, HashMap};
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use farspan_model::{NodeName, client_key};

/// The client that a flow or a connection comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ClientKey {
    /// The node at which the flow entered the mesh, unless that is this node.
    entry: Option<NodeName>,
    address: IpAddr,
}

/// One flow or connection, and the amount of the resource that it holds.
#[derive(Debug)]
pub struct Consumer<T> {
    pub client: ClientKey,
    pub amount: usize,
    /// Among one client's consumers, the one with the highest priority is closed first.
    pub priority: u64,
    pub owner: T,
}

/// The consumers of one entry node, network or client.
struct UsageGroup<T> {
    total: usize,
    children: UsageChildren<T>,
}

enum UsageChildren<T> {
    Groups(BinaryHeap<UsageGroup<T>>),
    /// These are sorted, with the highest priority last.
    Consumers(Vec<Consumer<T>>),
}

impl ClientKey {
    pub fn new(entry: Option<NodeName>, address: IpAddr) -> Self {
        Self { entry, address: client_key(address) }
    }

    /// Returns the /24 or the /48, which is the smallest block that is routed across the internet.
    fn network(&self) -> IpAddr {
        match self.address {
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() >> 8 << 8).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 80 << 80).into(),
        }
    }
}

/// Returns the consumers to close so that `wanted` is freed, or as much of it as possible. A
/// network that holds no more than `floor` loses nothing.
pub fn select_victims<T>(
    consumers: Vec<Consumer<T>>,
    wanted: usize,
    floor: usize,
) -> Vec<Consumer<T>> {
    if wanted == 0 {
        return Vec::new();
    }
    let by_address =
        |consumers| UsageGroup::split(consumers, |client| client.address, UsageGroup::for_client);
    let by_network = |consumers| UsageGroup::split(consumers, ClientKey::network, by_address);
    let UsageChildren::Groups(mut entries) =
        UsageGroup::split(consumers, |client| client.entry.clone(), by_network).children
    else {
        return Vec::new();
    };
    let mut victims = Vec::new();
    let mut freed = 0;
    while freed < wanted
        && let Some(mut entry) = entries.pop()
    {
        if entry.largest().is_some_and(|network| network.total > floor)
            && let Some(victim) = entry.pop()
        {
            freed += victim.amount;
            victims.push(victim);
            entries.push(entry);
        }
    }
    victims
}

impl<T> UsageGroup<T> {
    fn for_client(mut consumers: Vec<Consumer<T>>) -> Self {
        consumers.sort_unstable_by_key(|consumer| consumer.priority);
        let total = consumers.iter().map(|consumer| consumer.amount).sum();
        Self { total, children: UsageChildren::Consumers(consumers) }
    }

    fn split<K: Hash + Eq>(
        consumers: Vec<Consumer<T>>,
        key: impl Fn(&ClientKey) -> K,
        group: impl Fn(Vec<Consumer<T>>) -> Self,
    ) -> Self {
        let mut parts = HashMap::<K, Vec<_>>::new();
        for consumer in consumers {
            parts.entry(key(&consumer.client)).or_default().push(consumer);
        }
        let groups: BinaryHeap<_> = parts.into_values().map(group).collect();
        let total = groups.iter().map(|group| group.total).sum();
        Self { total, children: UsageChildren::Groups(groups) }
    }

    fn largest(&self) -> Option<&Self> {
        match &self.children {
            UsageChildren::Groups(groups) => groups.peek(),
            UsageChildren::Consumers(_) => None,
        }
    }

    /// Returns the priority of the next consumer to close, which breaks ties between groups.
    fn priority(&self) -> Option<u64> {
        match &self.children {
            UsageChildren::Groups(groups) => groups.peek()?.priority(),
            UsageChildren::Consumers(consumers) => Some(consumers.last()?.priority),
        }
    }

    fn pop(&mut self) -> Option<Consumer<T>> {
        let consumer = match &mut self.children {
            UsageChildren::Groups(groups) => groups.peek_mut()?.pop()?,
            UsageChildren::Consumers(consumers) => consumers.pop()?,
        };
        self.total -= consumer.amount;
        Some(consumer)
    }
}

impl<T> Ord for UsageGroup<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.total.cmp(&other.total).then_with(|| self.priority().cmp(&other.priority()))
    }
}

impl<T> PartialOrd for UsageGroup<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for UsageGroup<T> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<T> Eq for UsageGroup<T> {}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each flow is an entry node or "", an address and an amount. Later ones go first.
    fn closed(flows: &[(&str, String, usize)], wanted: usize, floor: usize) -> Vec<usize> {
        let consumers =
            flows.iter().enumerate().map(|(index, (entry, address, amount))| Consumer {
                client: ClientKey::new(entry.parse().ok(), address.parse().unwrap()),
                amount: *amount,
                priority: index as u64,
                owner: index,
            });
        select_victims(consumers.collect(), wanted, floor)
            .into_iter()
            .map(|victim| victim.owner)
            .collect()
    }

    #[test]
    fn many_small_flows_of_one_client_go_before_a_large_one_of_another() {
        let mut flows = vec![("", "192.0.2.1".to_owned(), 10); 20];
        flows.push(("", "192.0.2.2".into(), 100));
        assert_eq!(closed(&flows, 25, 0), [19, 18, 17]);
    }

    #[test]
    fn spreading_over_a_network_or_over_invented_addresses_hides_nothing() {
        let neighbours = (0..20).map(|index| ("", format!("2001:db8:0:{index}::1"), 10));
        let invented = (0..20).map(|index| ("member", format!("10.{index}.0.1"), 10));
        for mut flows in [neighbours.collect::<Vec<_>>(), invented.collect()] {
            flows.push(("", "192.0.2.2".into(), 100));
            assert_eq!(closed(&flows, 20, 0), [19, 18]);
        }
    }

    #[test]
    fn a_network_keeps_its_floor() {
        let flows: Vec<_> = (0..6).map(|index| ("", format!("10.0.{}.1", index / 4), 1)).collect();
        assert_eq!(closed(&flows, 100, 2), [3, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_victim_is_of_the_client_that_holds_the_most_and_none_is_needless(
            amounts in prop::collection::vec((0..5usize, 1..100usize), 0..60),
            wanted in 0..4000usize,
        ) {
            let mut totals = [0; 5];
            amounts.iter().for_each(|&(client, amount)| totals[client] += amount);
            let flows: Vec<_> =
                amounts.iter().map(|&(client, amount)| ("", format!("10.0.0.{client}"), amount)).collect();
            let mut freed = 0;
            for index in closed(&flows, wanted, 0) {
                let (client, amount) = amounts[index];
                prop_assert!(freed < wanted);
                prop_assert_eq!(Some(&totals[client]), totals.iter().max());
                totals[client] -= amount;
                freed += amount;
            }
            prop_assert!(freed >= wanted || totals == [0; 5]);
        }
    }
}
