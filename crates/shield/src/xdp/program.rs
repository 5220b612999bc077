//! One loaded copy of `filter.c`. Its lists and settings are fixed, so new ones take a new copy,
//! which replaces this one on each interface in a single step. Ports and prefixes change in place.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, Map, MapData, PerCpuArray};
use aya::programs::Xdp;
use aya::{Ebpf, EbpfLoader, Pod};
use farspan_model::units::Rate;
use farspan_model::{Protocol, Stage};
use ipnet::IpNet;

use super::ProtectedPort;
use crate::book::RuleState;
use crate::guard::RuleSnapshot;
use crate::proto::prefixes::PrefixSet;

const OBJECT: &[u8] = aya::include_bytes_aligned!("filter.o");
const SCOPE_NEVER_BLOCK: u32 = 0;
const SCOPE_BANNED: u32 = 1;

/// These three are the program's structures of the same names.
type AddressKey = [u32; 5];
type PortKey = [u32; 6];
type PrefixKey = Key<[u32; 6]>;

pub(super) struct XdpProgram {
    pub lists: Arc<PrefixSet>,
    pub syn_limit: Rate,
    bpf: Ebpf,
    ports: MirroredMap<PortKey>,
    local_addresses: MirroredMap<AddressKey>,
    prefixes: LpmTrie<MapData, [u32; 6], u64>,
    /// What that has, by scope, with the count that was last read and whose matches those are.
    installed: HashMap<(u32, IpNet), (u64, Arc<AtomicU64>)>,
    scopes: HashMap<Arc<str>, u32>,
    drops: PerCpuArray<MapData, u64>,
    /// As they were last read.
    dropped: [u64; 3],
}

/// A hash map in the kernel, and what it holds.
struct MirroredMap<K>(aya::maps::HashMap<MapData, K, u32>, HashMap<K, u32>);

impl XdpProgram {
    pub fn load(lists: Arc<PrefixSet>, syn_limit: Rate) -> Result<Self> {
        ensure!(cfg!(target_endian = "little"), "the program is built for little-endian machines");
        let tries = [("list4", &lists.v4), ("list6", &lists.v6)];
        let mut loader = EbpfLoader::new();
        tries
            .iter()
            .for_each(|(name, trie)| _ = loader.map_max_entries(name, trie.nodes.len() as u32));
        let mut bpf = loader.btf(None).load(OBJECT)?;
        for (name, trie) in tries {
            let Some(Map::Array(array)) = bpf.map(name) else { bail!("it has no {name}") };
            farspan_sys::bpf::fill_array(array, &trie.nodes)?;
        }
        <&mut Xdp>::try_from(bpf.program_mut("filter").context("it has no filter")?)?.load()?;
        let mut take = |name| bpf.take_map(name).with_context(|| format!("it has no {name}"));
        let burst = syn_limit.period.as_nanos() as u64;
        let settings = [
            lists.v4.root_bits.into(),
            lists.v6.root_bits.into(),
            burst / u64::from(syn_limit.count),
            burst,
        ];
        Array::<_, [u64; 4]>::try_from(take("settings")?)?.set(0, settings, 0)?;
        Ok(Self {
            ports: MirroredMap(take("ports")?.try_into()?, HashMap::new()),
            local_addresses: MirroredMap(take("own_addresses")?.try_into()?, HashMap::new()),
            prefixes: take("prefixes")?.try_into()?,
            drops: take("drops")?.try_into()?,
            installed: HashMap::new(),
            scopes: HashMap::new(),
            dropped: [0; _],
            lists,
            syn_limit,
            bpf,
        })
    }

    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.bpf.program("filter").context("it has no filter")?.fd()?.as_fd())
    }

    /// A wildcard covers only these, so that packets which the machine routes onwards are left alone.
    pub fn set_local_addresses(&mut self, addresses: Vec<IpAddr>) -> Result<()> {
        self.local_addresses.set(addresses.into_iter().map(|ip| (address_key(ip), 0)).collect())
    }

    pub fn set_rules(
        &mut self,
        guard: &RuleSnapshot,
        never_block: &[IpNet],
        entrances: &[ProtectedPort],
    ) -> Result<()> {
        let mut ports = HashMap::new();
        for ProtectedPort { address, protocol, service } in entrances {
            let next = SCOPE_BANNED + 1 + self.scopes.len() as u32;
            let scope = *self.scopes.entry(service.clone()).or_insert(next);
            // `[::]` takes IPv4 too.
            let also = (address.is_ipv6() && address.ip().is_unspecified())
                .then_some(IpAddr::from([0; 4]));
            ports.extend(
                also.into_iter()
                    .chain([address.ip().to_canonical()])
                    .map(|ip| (port_key(ip, address.port(), *protocol), scope)),
            );
        }
        let exempt =
            never_block.iter().map(|&prefix| ((SCOPE_NEVER_BLOCK, prefix), Arc::default()));
        let bans =
            guard.bans.iter().map(|(prefix, ban)| ((SCOPE_BANNED, prefix), ban.matched.clone()));
        let rules = guard
            .rules
            .values()
            .flatten()
            .filter(|it| {
                it.state == RuleState::Enforced && it.rule.stage == Some(Stage::Connection)
            })
            .filter_map(|entry| {
                let scope = *self.scopes.get(entry.rule.service.as_ref()?)?;
                Some(((scope, entry.rule.signature.as_prefix()?), entry.matched.clone()))
            });
        let mut wanted = HashSet::new();
        for (place, matched) in
            exempt.chain(bans).chain(rules).filter(|(place, _)| wanted.insert(*place))
        {
            let read = match self.installed.get(&place) {
                Some(&(read, _)) => read,
                None => self.prefixes.insert(&prefix_key(place), 0, 0).map(|()| 0)?,
            };
            self.installed.insert(place, (read, matched));
        }
        self.installed
            .extract_if(|place, _| !wanted.contains(place))
            .try_for_each(|(place, _)| self.prefixes.remove(&prefix_key(place)))?;
        self.ports.set(ports)
    }

    /// Credits bans and rules with their drops, and returns those since the last call: by a list,
    /// by a ban or a rule, and by the limit on SYNs.
    pub fn collect_drops(&mut self) -> Result<[u64; 3]> {
        let mut fresh = [0; 3];
        for (cause, (fresh, read)) in (0..).zip(fresh.iter_mut().zip(&mut self.dropped)) {
            let total = self.drops.get(&cause, 0)?.iter().sum();
            *fresh = total - std::mem::replace(read, total);
        }
        for (&place, (read, matched)) in self.installed.iter_mut().filter(|_| fresh[1] > 0) {
            let total = self.prefixes.get(&prefix_key(place), 0)?;
            matched.fetch_add(total.saturating_sub(std::mem::replace(read, total)), Relaxed);
        }
        Ok(fresh)
    }
}

impl<K: Pod + Eq + std::hash::Hash> MirroredMap<K> {
    fn set(&mut self, wanted: HashMap<K, u32>) -> Result<()> {
        let Self(map, held) = self;
        held.keys().filter(|key| !wanted.contains_key(key)).try_for_each(|key| map.remove(key))?;
        wanted
            .iter()
            .filter(|(key, value)| held.get(key) != Some(value))
            .try_for_each(|(key, value)| map.insert(key, value, 0))?;
        *held = wanted;
        Ok(())
    }
}

fn address_key(ip: IpAddr) -> AddressKey {
    let octets = match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let word = |at: usize| u32::from_ne_bytes(octets.as_chunks().0[at]);
    [ip.is_ipv6().into(), word(0), word(1), word(2), word(3)]
}

fn port_key(ip: IpAddr, number: u16, protocol: Protocol) -> PortKey {
    let [family, a, b, c, d] = address_key(ip);
    [family, a, b, c, d, u32::from(number) | if protocol == Protocol::Tcp { 6 } else { 17 } << 16]
}

/// The scope and the family count towards its length.
fn prefix_key((scope, prefix): (u32, IpNet)) -> PrefixKey {
    let [family, a, b, c, d] = address_key(prefix.network());
    Key::new(64 + u32::from(prefix.prefix_len()), [scope, family, a, b, c, d])
}
