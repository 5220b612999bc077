//! A set of IP prefixes that is cheap to merge and to search, because each proxied flow does both.

use std::sync::Arc;

use ipnet::IpNet;

/// Merging shares the parts instead of copying them. Each part is sorted, is not empty, and has no
/// prefix inside another.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IpNetSet(Vec<Arc<[IpNet]>>);

impl IpNetSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = IpNet> + Clone {
        self.0.iter().flat_map(|part| part.iter().copied())
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// Whether one of the prefixes contains all of `inner`.
    pub fn contains(&self, inner: IpNet) -> bool {
        self.0.iter().any(|part| {
            let before = &part[..part.partition_point(|prefix| prefix.addr() <= inner.addr())];
            before.last().is_some_and(|nearest| nearest.contains(&inner))
        })
    }
}

impl FromIterator<IpNet> for IpNetSet {
    fn from_iter<T: IntoIterator<Item = IpNet>>(prefixes: T) -> Self {
        let mut part: Vec<_> = prefixes.into_iter().map(|prefix| prefix.trunc()).collect();
        part.sort_unstable_by_key(|prefix| (prefix.addr(), prefix.prefix_len()));
        part.dedup_by(|next, kept| kept.contains(&*next));
        Self(if part.is_empty() { Vec::new() } else { vec![part.into()] })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The prefixes are short, so that they often overlap.
    fn prefix() -> impl Strategy<Value = IpNet> {
        (any::<bool>(), any::<u8>(), 1..9u8).prop_map(|(is_v4, first, length)| match is_v4 {
            true => IpNet::new_assert(Ipv4Addr::new(first, 0, 0, 0).into(), length),
            false => IpNet::new_assert(Ipv6Addr::from(u128::from(first) << 120).into(), length),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_search_agrees_with_a_scan(
            parts in prop::collection::vec(prop::collection::vec(prefix(), 0..8), 0..3),
            inner in prefix(),
        ) {
            let mut set = IpNetSet::default();
            parts.iter().for_each(|part| set.merge(&part.iter().copied().collect()));
            prop_assert_eq!(set.contains(inner), parts.concat().iter().any(|prefix| prefix.contains(&inner)));
            prop_assert_eq!(set.is_empty(), parts.concat().is_empty());
        }
    }
}
