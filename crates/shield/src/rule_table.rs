//! The bans and flood rules that a node knows, both its own and those from other nodes. Expiry uses
//! the monotonic clock, so a jump of the system clock changes no lifetime.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_model::{NodeName, ShieldMode, Stage};
use tracing::info;

use crate::ShieldConfig;
use crate::rule::{self, RuleKey, RuleKind, ShieldRule};
use crate::snapshot::RuleSnapshot;

/// These two limits apply to each node.
pub(crate) const MAX_BANS: usize = 10_000;
pub(crate) const MAX_RULES: usize = 1024;
/// The rules that one node may make for one service.
pub(crate) const MAX_RULES_PER_SERVICE: usize = 128;
/// The rules of all nodes that apply to one service. Every arrival is matched against them.
const MAX_ACTIVE: usize = 256;
/// A rule is renewed while its rate of matches is above this fraction of the overload threshold.
const RENEW_FRACTION: f64 = 0.1;
/// An entry's times are reported unchanged, unless the system clock has jumped by more than this.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct RuleEntry {
    pub rule: Arc<ShieldRule>,
    pub matched: Arc<AtomicU64>,
    pub state: RuleState,
    /// The time and the count of matches when the entry was last considered for renewal.
    checked_at: Instant,
    checked_matches: u64,
    deadline: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RuleState {
    Enforced,
    Watched,
    /// Another node's rule, which the detector has not compared with this node's baseline yet.
    Unverified,
    /// Another node's rule, which would match ordinary clients of this node.
    MatchesBaseline,
}

#[derive(Default)]
pub(crate) struct RuleTable {
    pub entries: BTreeMap<RuleKey, RuleEntry>,
}

impl RuleEntry {
    pub fn new(rule: ShieldRule, state: RuleState) -> Self {
        Self {
            matched: Arc::new(rule.matched.into()),
            state,
            checked_at: Instant::now(),
            checked_matches: rule.matched,
            deadline: rule.deadline(),
            rule: rule.into(),
        }
    }

    /// Returns the rule with its count of matches, and with its times by the current system clock.
    pub fn current(&self) -> ShieldRule {
        let mut rule = ShieldRule { matched: self.matched.load(Relaxed), ..(*self.rule).clone() };
        let expires = rule::now() + self.deadline.saturating_duration_since(Instant::now());
        let jump = expires.duration_since(rule.expires).unwrap_or_else(|back| back.duration());
        if jump > CLOCK_TOLERANCE {
            rule.created = expires - rule.expires.duration_since(rule.created).unwrap_or_default();
            rule.expires = expires;
        }
        rule
    }

    /// Returns the rule as it applies on this node.
    pub fn for_report(&self) -> ShieldRule {
        let remark = match self.state {
            RuleState::Enforced | RuleState::Watched => "",
            RuleState::Unverified => "; not applied here, for want of such a service",
            RuleState::MatchesBaseline => "; not applied here, where it is common in the baseline",
        };
        let why = format!("{}{remark}", self.rule.why);
        let enforced = self.state == RuleState::Enforced;
        ShieldRule { why, enforced, ..self.current() }
    }
}

impl RuleTable {
    pub fn insert(&mut self, entry: RuleEntry) {
        self.entries.insert(entry.rule.key(), entry);
    }

    /// Returns the bans of every node, ordered by key.
    pub fn bans(&self) -> impl Iterator<Item = &ShieldRule> {
        self.entries.values().map(|entry| &*entry.rule).filter(|rule| rule.is_ban())
    }

    pub fn by_node<'a>(
        &'a self,
        node: &NodeName,
        kind: RuleKind,
    ) -> impl Iterator<Item = &'a RuleEntry> + use<'a> {
        let all = self.entries.range((node.clone(), 0)..=(node.clone(), u32::MAX));
        all.map(|(_, entry)| entry).filter(move |entry| entry.rule.kind() == kind)
    }

    /// Replaces the `outdated` entries with `rules`. A rule that stays keeps its count and its
    /// state.
    pub fn replace(
        &mut self,
        outdated: impl Fn(&ShieldRule) -> bool,
        rules: impl IntoIterator<Item = ShieldRule>,
    ) {
        let mut previous: BTreeMap<_, _> =
            self.entries.extract_if(.., |_, entry| outdated(&entry.rule)).collect();
        for rule in rules {
            let same = |old: &RuleEntry| {
                (&old.rule.service, old.rule.stage, &old.rule.signature)
                    == (&rule.service, rule.stage, &rule.signature)
            };
            let entry = match previous.remove(&rule.key()).filter(same) {
                Some(entry) if entry.rule.expires == rule.expires => {
                    RuleEntry { rule: rule.into(), ..entry }
                }
                Some(entry) => RuleEntry { deadline: rule.deadline(), rule: rule.into(), ..entry },
                None if rule.is_ban() => {
                    RuleEntry::new(ShieldRule { matched: 0, ..rule }, RuleState::Enforced)
                }
                None => RuleEntry::new(ShieldRule { matched: 0, ..rule }, RuleState::Unverified),
            };
            self.insert(entry);
        }
    }

    /// Renews the rules of node `own` whose floods continue, and removes expired entries. Returns
    /// whether anything changed.
    pub fn renew_and_expire(
        &mut self,
        own: &NodeName,
        config: &ShieldConfig,
        now: Instant,
    ) -> bool {
        let before = self.entries.len();
        let mut is_renewed = false;
        self.entries.retain(|(node, id), entry| {
            let matched = entry.matched.load(Relaxed);
            let rule = &mut entry.rule;
            let previous = std::mem::replace(&mut entry.checked_matches, matched);
            let seconds =
                now.duration_since(std::mem::replace(&mut entry.checked_at, now)).as_secs_f64();
            let is_ongoing = rule.stage.is_some_and(|stage| {
                (matched - previous) as f64
                    > RENEW_FRACTION * overload_threshold(config, stage) * seconds
            });
            // Each renewal is sent to the other nodes, so it waits for a tenth of the timeout.
            if node == own && is_ongoing && entry.deadline < now + config.rule_timeout.mul_f64(0.9)
            {
                Arc::make_mut(rule).expires = rule::now() + config.rule_timeout;
                entry.deadline = now + config.rule_timeout;
                is_renewed = true;
            }
            if entry.deadline <= now {
                info!(
                    "{} {id:08x} has expired, after {matched} matches: {}",
                    if rule.is_ban() { "ban" } else { "rule" },
                    rule.signature
                );
            }
            entry.deadline > now
        });
        is_renewed || self.entries.len() < before
    }

    /// Applies `config` to the entries, and adds them to `snapshot`.
    pub fn fill_snapshot(
        &mut self,
        own: &NodeName,
        config: &ShieldConfig,
        snapshot: &mut RuleSnapshot,
    ) {
        self.entries.retain(|(node, _), entry| {
            (node == own || config.accept_from.as_ref().is_none_or(|nodes| nodes.contains(node)))
                && (entry.rule.is_ban() || config.mode != ShieldMode::Off)
        });
        for ((node, _), entry) in &mut self.entries {
            let Some(service) = entry.rule.service.clone() else {
                if let Some(prefix) = entry.rule.signature.client {
                    snapshot.bans.insert(prefix, entry.clone());
                }
                continue;
            };
            if entry.state <= RuleState::Watched {
                let is_enforced =
                    config.mode == ShieldMode::Enforce && (node == own || entry.rule.enforced);
                entry.state = if is_enforced { RuleState::Enforced } else { RuleState::Watched };
            }
            snapshot.rules.entry(service).or_default().push(entry.clone());
        }
        for rules in snapshot.rules.values_mut() {
            rules.sort_by_key(|entry| (entry.state, entry.rule.node != *own));
            rules.truncate(MAX_ACTIVE);
        }
    }
}

/// Returns the arrivals a second below which a stage is never overloaded.
pub(crate) fn overload_threshold(config: &ShieldConfig, stage: Stage) -> f64 {
    match stage {
        Stage::Hello | Stage::Connection | Stage::FirstDatagram => {
            config.overload_flows.per_second()
        }
        Stage::Datagram => config.overload_datagrams.per_second(),
        Stage::Request => config.overload_requests.per_second(),
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::Signature;

    use super::*;

    /// Returns an entry of node `node` that lasts for a minute.
    fn entry(node: &str, id: u32, stage: Option<Stage>) -> RuleEntry {
        let rule = ShieldRule {
            id,
            node: node.parse().unwrap(),
            service: stage.map(|_| "web".into()),
            stage,
            signature: Signature::from_prefix("192.0.2.0/24".parse().unwrap()),
            why: String::new(),
            enforced: false,
            matched: 0,
            created: rule::now(),
            expires: rule::now() + Duration::from_secs(60),
        };
        RuleEntry::new(rule, RuleState::Watched)
    }

    #[test]
    fn only_an_own_rule_whose_flood_continues_outlasts_its_timeout() {
        let config = ShieldConfig { rule_timeout: Duration::from_secs(60), ..Default::default() };
        let mut table = RuleTable::default();
        for (id, node, matched) in [(1, "ams", 1 << 30), (2, "ams", 1), (3, "fra", 1 << 30)] {
            let entry = entry(node, id, Some(Stage::Connection));
            entry.matched.store(matched, Relaxed);
            table.insert(entry);
        }
        let later = Instant::now() + Duration::from_secs(61);
        assert!(table.renew_and_expire(&"ams".parse().unwrap(), &config, later));
        assert_eq!(table.entries.values().map(|entry| entry.rule.id).collect::<Vec<_>>(), [1]);
    }

    #[test]
    fn a_ban_is_in_force_with_the_shield_off_unless_its_node_is_not_accepted() {
        for (accepted, is_banned) in [("fra", true), ("lon", false)] {
            let accept_from = Some(vec![accepted.parse().unwrap()]);
            let config = ShieldConfig { mode: ShieldMode::Off, accept_from, ..Default::default() };
            let mut table = RuleTable::default();
            table.insert(entry("fra", 1, None));
            table.insert(entry("ams", 2, Some(Stage::Connection)));
            let mut snapshot = RuleSnapshot::default();
            table.fill_snapshot(&"ams".parse().unwrap(), &config, &mut snapshot);
            assert_eq!(snapshot.match_list_or_ban([192, 0, 2, 7].into()).is_some(), is_banned);
            assert!(snapshot.match_list_or_ban([192, 0, 3, 7].into()).is_none());
            assert!(snapshot.rules.is_empty());
        }
    }
}
