//! All that a client is judged by, as one snapshot that never changes.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farspan_logic::prefixes::PrefixSet;
use farspan_model::{Ending, NodeName, Party, Reason, Sighting, Stage};
use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::book::{Entry, Standing};

#[derive(Default)]
pub(crate) struct Guard {
    pub node: Option<NodeName>,
    pub is_sampling: bool,
    pub never_block: Arc<PrefixSet>,
    pub lists: Arc<PrefixSet>,
    /// What the lists have stopped.
    pub listed: Arc<AtomicU64>,
    pub bans: JointPrefixMap<IpNet, Entry>,
    /// By service, with those that are enforced first.
    pub rules: HashMap<Arc<str>, Vec<Entry>>,
}

/// Why a client is stopped. A ban or a rule goes by its ID.
#[derive(Debug, Clone, Copy)]
pub enum Cause {
    List,
    Ban(u32),
    Rule(u32),
}

impl Guard {
    /// The list or the ban that covers `ip`, and what counts its matches.
    pub fn bar(&self, ip: IpAddr) -> Option<(Cause, &AtomicU64)> {
        if self.lists.contains(ip) {
            return Some((Cause::List, &self.listed));
        }
        self.bans.get_lpm(&ip.into()).map(|(_, ban)| (Cause::Ban(ban.rule.id), &*ban.matched))
    }

    /// Whether it stops anyone that `earlier` did not.
    pub fn is_stricter_than(&self, earlier: &Self) -> bool {
        let enforced = |guard: &Self| {
            let all = guard.bans.values().chain(guard.rules.values().flatten());
            all.filter(|it| it.standing == Standing::Enforced)
                .map(|it| it.rule.id)
                .collect::<HashSet<_>>()
        };
        !Arc::ptr_eq(&self.lists, &earlier.lists)
            || !Arc::ptr_eq(&self.never_block, &earlier.never_block)
            || !enforced(self).is_subset(&enforced(earlier))
    }

    pub fn rules_of(&self, service: &str) -> &[Entry] {
        self.rules.get(service).map_or(&[], Vec::as_slice)
    }

    /// The first that matches, among those that are enforced or watched.
    pub fn rule(&self, service: &str, stage: Stage, seen: &Sighting) -> Option<&Entry> {
        let mut active =
            self.rules_of(service).iter().take_while(|it| it.standing <= Standing::Watched);
        active.find(|it| it.rule.stage == Some(stage) && it.rule.signature.matches(seen))
    }
}

impl From<Cause> for Ending {
    fn from(cause: Cause) -> Self {
        let ending = Self::new(Reason::Blocked, Party::Node);
        match cause {
            Cause::List => ending.because("its address is on a block list"),
            Cause::Ban(id) => ending.because(format_args!("ban {id:08x}")),
            Cause::Rule(id) => ending.because(format_args!("rule {id:08x}")),
        }
    }
}
