//! Mirrors the shield's snapshot into one loaded XDP filter, and credits rules with its drops.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use farspan_model::Stage;
use farspan_model::units::Rate;
use farspan_sys::xdp::{DropCounts, FilterPort, FlatTrie, Scope, ScopedPrefix, XdpFilter};
use ipnet::IpNet;

use super::ProtectedPort;
use crate::proto::prefixes::{PrefixSet, Trie};
use crate::rule_table::RuleState;
use crate::snapshot::RuleSnapshot;

pub(super) struct XdpProgram {
    pub filter: XdpFilter,
    pub lists: Arc<PrefixSet>,
    pub syn_limit: Rate,
    installed: HashMap<ScopedPrefix, InstalledPrefix>,
    scopes: HashMap<Arc<str>, Scope>,
}

struct InstalledPrefix {
    /// The kernel's count of drops when it was last read.
    credited: u64,
    /// The counter of the ban or the rule that has this prefix.
    matched: Arc<AtomicU64>,
}

impl XdpProgram {
    pub fn load(lists: Arc<PrefixSet>, syn_limit: Rate) -> Result<Self> {
        fn flat(trie: &Trie) -> FlatTrie<'_> {
            FlatTrie { nodes: &trie.nodes, root_bits: trie.root_bits }
        }
        let filter = XdpFilter::load(flat(&lists.v4), flat(&lists.v6), syn_limit)?;
        Ok(Self { filter, lists, syn_limit, installed: HashMap::new(), scopes: HashMap::new() })
    }

    pub fn set_rules(
        &mut self,
        snapshot: &RuleSnapshot,
        never_block: &[IpNet],
        ports: &[ProtectedPort],
    ) -> Result<()> {
        let mut scoped_ports = Vec::new();
        for &ProtectedPort { address, protocol, ref service } in ports {
            let next = Scope::service(self.scopes.len());
            let scope = *self.scopes.entry(service.clone()).or_insert(next);
            scoped_ports.push(FilterPort { address, protocol, scope });
            // A listener on `[::]` also takes IPv4.
            if address.is_ipv6() && address.ip().is_unspecified() {
                let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
                scoped_ports.push(FilterPort { address, protocol, scope });
            }
        }
        let exempt = never_block.iter().map(|&prefix| (Scope::NEVER_BLOCK, prefix, Arc::default()));
        let bans =
            snapshot.bans.iter().map(|(prefix, ban)| (Scope::BANNED, prefix, ban.matched.clone()));
        let rules = snapshot
            .rules
            .values()
            .flatten()
            .filter(|entry| {
                entry.state == RuleState::Enforced && entry.rule.stage == Some(Stage::Connection)
            })
            .filter_map(|entry| {
                let scope = *self.scopes.get(entry.rule.service.as_ref()?)?;
                Some((scope, entry.rule.signature.as_prefix()?, entry.matched.clone()))
            });
        let mut wanted = HashSet::new();
        for (scope, prefix, matched) in exempt.chain(bans).chain(rules) {
            let key = ScopedPrefix { scope, prefix };
            if wanted.insert(key) {
                let credited = match self.installed.get(&key) {
                    Some(installed) => installed.credited,
                    None => self.filter.insert_prefix(key).map(|()| 0)?,
                };
                self.installed.insert(key, InstalledPrefix { credited, matched });
            }
        }
        for (key, _) in self.installed.extract_if(|key, _| !wanted.contains(key)) {
            self.filter.remove_prefix(key)?;
        }
        self.filter.set_ports(&scoped_ports)
    }

    /// Credits bans and rules with their drops, and returns all drops since the last call.
    pub fn collect_drops(&mut self) -> Result<DropCounts> {
        let drops = self.filter.take_drops()?;
        if drops.rule > 0 {
            for (&key, InstalledPrefix { credited, matched }) in &mut self.installed {
                let total = self.filter.prefix_drops(key)?;
                matched
                    .fetch_add(total.saturating_sub(std::mem::replace(credited, total)), Relaxed);
            }
        }
        Ok(drops)
    }
}
