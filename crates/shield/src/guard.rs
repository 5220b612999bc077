//! All that a client is judged by, as one snapshot that never changes.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farspan_model::{CloseCode, CloseReason, NodeName, Party, Sample, Stage};
use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::book::{RuleEntry, RuleState};
use crate::proto::prefixes::PrefixSet;

#[derive(Default)]
pub(crate) struct RuleSnapshot {
    pub node: Option<NodeName>,
    pub is_sampling: bool,
    pub never_block: Arc<PrefixSet>,
    pub lists: Arc<PrefixSet>,
    /// What the lists have stopped.
    pub list_hits: Arc<AtomicU64>,
    pub bans: JointPrefixMap<IpNet, RuleEntry>,
    /// By service, with those that are enforced first.
    pub rules: HashMap<Arc<str>, Vec<RuleEntry>>,
}

/// Why a client is stopped. A ban or a rule goes by its ID.
#[derive(Debug, Clone, Copy)]
pub enum BlockReason {
    List,
    Ban(u32),
    Rule(u32),
}

impl RuleSnapshot {
    /// The list or the ban that covers `ip`, and what counts its matches.
    pub fn match_list_or_ban(&self, ip: IpAddr) -> Option<(BlockReason, &AtomicU64)> {
        if self.lists.contains(ip) {
            return Some((BlockReason::List, &self.list_hits));
        }
        self.bans.get_lpm(&ip.into()).map(|(_, ban)| (BlockReason::Ban(ban.rule.id), &*ban.matched))
    }

    /// Whether it stops anyone that `earlier` did not.
    pub fn is_stricter_than(&self, previous: &Self) -> bool {
        let enforced = |guard: &Self| {
            let all = guard.bans.values().chain(guard.rules.values().flatten());
            all.filter(|it| it.state == RuleState::Enforced)
                .map(|it| it.rule.id)
                .collect::<HashSet<_>>()
        };
        !Arc::ptr_eq(&self.lists, &previous.lists)
            || !Arc::ptr_eq(&self.never_block, &previous.never_block)
            || !enforced(self).is_subset(&enforced(previous))
    }

    pub fn rules_of(&self, service: &str) -> &[RuleEntry] {
        self.rules.get(service).map_or(&[], Vec::as_slice)
    }

    /// The first that matches, among those that are enforced or watched.
    pub fn match_rule(&self, service: &str, stage: Stage, seen: &Sample) -> Option<&RuleEntry> {
        let mut active =
            self.rules_of(service).iter().take_while(|it| it.state <= RuleState::Watched);
        active.find(|it| it.rule.stage == Some(stage) && it.rule.signature.matches(seen))
    }
}

impl From<BlockReason> for CloseReason {
    fn from(cause: BlockReason) -> Self {
        let close_reason = Self::new(CloseCode::Blocked, Party::Node);
        match cause {
            BlockReason::List => close_reason.with_detail("its address is on a block list"),
            BlockReason::Ban(id) => close_reason.with_detail(format_args!("ban {id:08x}")),
            BlockReason::Rule(id) => close_reason.with_detail(format_args!("rule {id:08x}")),
        }
    }
}
