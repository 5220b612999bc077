//! The block lists, bans and flood rules that a client is checked against, as an immutable
//! snapshot.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farspan_model::{CloseCode, CloseReason, NodeName, Party, Sample, Stage};
use hashbrown::{HashMap, HashSet};
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::proto::prefixes::PrefixSet;
use crate::rule_table::{RuleEntry, RuleState};

#[derive(Default)]
pub(crate) struct RuleSnapshot {
    pub node: Option<NodeName>,
    pub is_sampling: bool,
    pub never_block: Arc<PrefixSet>,
    pub lists: Arc<PrefixSet>,
    /// The connections and datagrams that the lists have blocked.
    pub list_hits: Arc<AtomicU64>,
    pub bans: JointPrefixMap<IpNet, RuleEntry>,
    /// The flood rules of each service, with the enforced ones first.
    pub rules: HashMap<Arc<str>, Vec<RuleEntry>>,
}

/// Why a client is blocked. A ban or a rule is named by its ID.
#[derive(Debug, Clone, Copy)]
pub enum BlockReason {
    List,
    Ban(u32),
    Rule(u32),
}

impl RuleSnapshot {
    /// Checks whether `ip` is on a block list or is banned. Returns the reason, and the counter of
    /// its matches. The XDP filter makes the same check in the kernel.
    pub fn match_list_or_ban(&self, ip: IpAddr) -> Option<(BlockReason, &AtomicU64)> {
        if self.lists.contains(ip) {
            return Some((BlockReason::List, &self.list_hits));
        }
        self.bans.get_lpm(&ip.into()).map(|(_, ban)| (BlockReason::Ban(ban.rule.id), &*ban.matched))
    }

    /// Whether this snapshot may block a client that `previous` allowed.
    pub fn is_stricter_than(&self, previous: &Self) -> bool {
        let enforced = |snapshot: &Self| {
            let all = snapshot.bans.values().chain(snapshot.rules.values().flatten());
            all.filter(|entry| entry.state == RuleState::Enforced)
                .map(|entry| entry.rule.id)
                .collect::<HashSet<_>>()
        };
        !Arc::ptr_eq(&self.lists, &previous.lists)
            || !Arc::ptr_eq(&self.never_block, &previous.never_block)
            || !enforced(self).is_subset(&enforced(previous))
    }

    pub fn rules_of(&self, service: &str) -> &[RuleEntry] {
        self.rules.get(service).map_or(&[], Vec::as_slice)
    }

    /// Returns the first enforced or watched rule that matches.
    pub fn match_rule(&self, service: &str, stage: Stage, sample: &Sample) -> Option<&RuleEntry> {
        let mut active =
            self.rules_of(service).iter().take_while(|entry| entry.state <= RuleState::Watched);
        active.find(|entry| entry.rule.stage == Some(stage) && entry.rule.signature.matches(sample))
    }
}

impl From<BlockReason> for CloseReason {
    fn from(reason: BlockReason) -> Self {
        let close_reason = CloseCode::Blocked.by(Party::Node);
        match reason {
            BlockReason::List => close_reason.with_detail("its address is on a block list"),
            BlockReason::Ban(id) => close_reason.with_detail(format_args!("ban {id:08x}")),
            BlockReason::Rule(id) => close_reason.with_detail(format_args!("rule {id:08x}")),
        }
    }
}
