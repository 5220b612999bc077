//! An immutable set of address prefixes. It is a path-compressed multibit trie whose nodes find
//! their children by counting bits, as in Poptrie (Asai and Ohara, 2015). The trie is one flat
//! array, so the XDP filter walks the same nodes.

use std::net::IpAddr;

use ipnet::IpNet;

/// The bits of an address that one branch consumes.
const STRIDE: u32 = 6;
/// With this many, the first node of a lookup resolves a /24.
const MAX_ROOT_BITS: u32 = 18;
const SKIP: u64 = 1 << 63;

/// A node in the form that `filter.c` in `farspan-sys` also reads.
///
/// - A branch has a bitmap of the slots that have a child, a bitmap of the slots that are wholly in
///   the set, and the index of its first child.
/// - A skip has the two halves of a prefix. Its third word has [`SKIP`], the prefix's length from
///   bit 32, and the index of the branch below it. With no branch, the prefix is in the set.
pub type TrieNode = [u64; 3];

/// The prefixes that a set is built from.
#[derive(Debug, Clone, Default)]
pub struct PrefixList {
    v4: Vec<Prefix<u32>>,
    v6: Vec<Prefix<u128>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix<K> {
    key: K,
    length: u8,
}

#[derive(Debug)]
pub struct PrefixSet {
    pub v4: Trie,
    pub v6: Trie,
}

#[derive(Debug)]
pub struct Trie {
    /// The array starts with a root branch for each value of an address's first `root_bits`.
    pub nodes: Vec<TrieNode>,
    pub root_bits: u32,
    /// The non-empty slots of each root branch. This settles most lookups, and stays in the cache
    /// because it is a third of the size of those branches.
    occupied: Vec<u64>,
}

/// The bits of an address of either family.
trait TrieKey: Copy + Ord + Into<u128> {
    /// Returns the bits aligned to the top of a `u128`.
    fn aligned(self) -> u128 {
        self.into() << (128 - 8 * size_of::<Self>())
    }
}

impl TrieKey for u32 {}
impl TrieKey for u128 {}

impl PrefixList {
    pub fn push(&mut self, prefix: IpNet) {
        let length = prefix.prefix_len();
        match prefix.network() {
            IpAddr::V4(ip) => self.v4.push(Prefix { key: ip.to_bits(), length }),
            IpAddr::V6(ip) => self.v6.push(Prefix { key: ip.to_bits(), length }),
        }
    }

    pub fn append(&mut self, other: &Self) {
        self.v4.extend(&other.v4);
        self.v6.extend(&other.v6);
    }

    pub fn count(&self) -> usize {
        self.v4.len() + self.v6.len()
    }
}

impl PrefixSet {
    pub fn new(PrefixList { v4, v6 }: PrefixList) -> Self {
        Self { v4: Trie::new(v4), v6: Trie::new(v6) }
    }

    /// An IPv4 address must not be in its IPv6-mapped form.
    #[inline]
    pub fn contains(&self, ip: IpAddr) -> bool {
        match ip {
            IpAddr::V4(ip) => self.v4.contains(ip.to_bits().aligned()),
            IpAddr::V6(ip) => self.v6.contains(ip.to_bits()),
        }
    }
}

impl Default for PrefixSet {
    fn default() -> Self {
        Self::new(PrefixList::default())
    }
}

impl FromIterator<IpNet> for PrefixSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(all: I) -> Self {
        let mut prefixes = PrefixList::default();
        all.into_iter().for_each(|prefix| prefixes.push(prefix));
        Self::new(prefixes)
    }
}

impl Trie {
    fn new<K: TrieKey>(mut prefixes: Vec<Prefix<K>>) -> Self {
        prefixes.sort_unstable();
        prefixes.dedup_by(|next, kept| {
            common_prefix_len(next.key.aligned(), kept.key.aligned()) >= kept.length.into()
        });
        let root_bits =
            ((prefixes.len() + 1).ilog2() / STRIDE * STRIDE).clamp(STRIDE, MAX_ROOT_BITS);
        // Each prefix adds at most a leaf, a branch and a skip. Unused capacity is never paged in.
        let mut nodes = Vec::with_capacity((1 << root_bits) + 3 * prefixes.len());
        nodes.resize(1 << root_bits, [0; 3]);
        let mut trie = Self { nodes, root_bits, occupied: Vec::new() };
        let root = |key: K| (key.aligned() >> (128 - root_bits)) as usize;
        for group in prefixes.chunk_by(|one, next| root(one.key) == root(next.key)) {
            let index = root(group[0].key);
            match root_bits.checked_sub(group[0].length.into()) {
                Some(spare) => trie.nodes[index..index + (1 << spare)].fill([0, u64::MAX, 0]),
                None => trie.build_branch(index, group, root_bits),
            }
        }
        trie.occupied = trie.nodes[..1 << root_bits]
            .iter()
            .map(|[children, members, _]| children | members)
            .collect();
        trie
    }

    #[inline]
    fn contains(&self, key: u128) -> bool {
        let top = (key >> 64) as u64 >> (64 - self.root_bits - STRIDE);
        self.occupied[(top >> STRIDE) as usize] >> (top % 64) & 1 != 0 && self.walk(key)
    }

    fn walk(&self, key: u128) -> bool {
        let mut index = (key >> (128 - self.root_bits)) as usize;
        let mut depth = self.root_bits;
        loop {
            let [first, second, link] = self.nodes[index];
            index = link as u32 as usize;
            if link & SKIP == 0 {
                let bit = 1 << slot(key, depth);
                if first & bit == 0 {
                    return second & bit != 0;
                }
                index += (first & (bit - 1)).count_ones() as usize;
                depth += STRIDE;
            } else {
                depth = u32::from((link >> 32) as u8);
                let is_inside =
                    common_prefix_len(key, u128::from(first) << 64 | u128::from(second)) >= depth;
                if !is_inside || index == 0 {
                    return is_inside;
                }
            }
        }
    }

    /// `prefixes` are sorted, disjoint and longer than `depth`, and share their first `depth` bits.
    fn build_branch<K: TrieKey>(&mut self, index: usize, prefixes: &[Prefix<K>], depth: u32) {
        let slot = |key: K| slot(key.aligned(), depth);
        let groups = prefixes.chunk_by(|one, next| slot(one.key) == slot(next.key));
        let mut children = 0;
        let mut members = 0;
        let first = self.nodes.len();
        for &Prefix { key, length } in groups.clone().filter_map(<[_]>::first) {
            match (depth + STRIDE).checked_sub(length.into()) {
                Some(spare) => members |= u64::MAX >> (64 - (1 << spare)) << slot(key),
                None => children |= 1u64 << slot(key),
            }
        }
        self.nodes[index] = [children, members, first as u64];
        self.nodes.resize(first + children.count_ones() as usize, [0; 3]);
        for (child, group) in
            (first..).zip(groups.filter(|group| children >> slot(group[0].key) & 1 != 0))
        {
            self.build_child(child, group, depth + STRIDE);
        }
    }

    fn build_child<K: TrieKey>(&mut self, index: usize, prefixes: &[Prefix<K>], depth: u32) {
        let key = prefixes[0].key.aligned();
        let length = prefixes[0].length;
        let skip = |length: u32, next: usize| {
            [(key >> 64) as u64, key as u64, SKIP | u64::from(length) << 32 | next as u64]
        };
        match prefixes[1..].last().map(|last| common_prefix_len(key, last.key.aligned())) {
            None => self.nodes[index] = skip(length.into(), 0),
            Some(common) if common < depth + STRIDE => self.build_branch(index, prefixes, depth),
            Some(common) => {
                let next = self.nodes.len();
                self.nodes[index] = skip(common, next);
                self.nodes.push([0; 3]);
                self.build_branch(next, prefixes, common);
            }
        }
    }
}

#[inline]
fn slot(key: u128, depth: u32) -> u32 {
    (key << depth >> (128 - STRIDE)) as u32
}

#[inline]
fn common_prefix_len(one: u128, other: u128) -> u32 {
    (one ^ other).leading_zeros()
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn address(bits: u128, is_v6: bool) -> IpAddr {
        if is_v6 {
            Ipv6Addr::from_bits(bits).into()
        } else {
            Ipv4Addr::from_bits((bits >> 96) as u32).into()
        }
    }

    /// Each prefix is near an earlier one at a random depth, so they nest, touch and share long
    /// paths.
    fn related(seed: u64, count: usize, shortest: u8) -> Vec<(u128, IpNet)> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut all = Vec::<(u128, IpNet)>::new();
        for _ in 0..count {
            let is_v6 = rng.bool();
            let near = rng.choice(&all).map_or(0, |entry| entry.0);
            let width = if is_v6 { 128 } else { 32 };
            let bits = near ^ rng.u128(..) >> rng.u8(..width);
            all.push((
                bits,
                IpNet::new_assert(address(bits, is_v6), rng.u8(shortest..=width)).trunc(),
            ));
        }
        all
    }

    fn check(all: &[(u128, IpNet)], probes: usize) {
        let set: PrefixSet = all.iter().map(|entry| entry.1).collect();
        for &(bits, prefix) in all.iter().take(probes) {
            let is_v6 = prefix.addr().is_ipv6();
            let length = u32::from(prefix.prefix_len());
            let rest = u128::MAX.checked_shr(length).unwrap_or(0);
            let first = bits & !rest;
            let last = bits | rest;
            for bits in [bits, first, last, first.wrapping_sub(1), last.wrapping_add(1), !bits] {
                let ip = address(bits, is_v6);
                assert_eq!(set.contains(ip), all.iter().any(|entry| entry.1.contains(&ip)), "{ip}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_trie_agrees_with_a_linear_scan(seed: u64, count in 0..300usize, shortest in 0..=32u8) {
            check(&related(seed, count, shortest), count);
        }
    }

    #[test]
    fn the_trie_agrees_with_a_linear_scan_at_each_size_of_root() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, root_bits) in [(5000, 12), (280_000, 18)] {
            let mut all = related(1, 40, 8);
            all.extend(
                (0..count).map(|_| rng.u128(..)).map(|bits| (bits, address(bits, false).into())),
            );
            assert_eq!(
                all.iter().map(|entry| entry.1).collect::<PrefixSet>().v4.root_bits,
                root_bits
            );
            check(&all, 50);
        }
    }

    #[test]
    fn lone_ipv6_addresses_take_under_two_nodes_each() {
        let mut rng = fastrand::Rng::with_seed(1);
        let hosts =
            (0..50_000).map(|_| address(0x2001_0db8 << 96 | rng.u128(..) >> 32, true).into());
        assert!(hosts.collect::<PrefixSet>().v6.nodes.len() < 100_000);
    }
}
