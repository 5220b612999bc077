//! The bans and the rules that a node knows of: its own, and those that it has taken on.
//! Each lasts for the time that it was given, whatever the machine's clock does meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use farspan_model::{NodeName, ShieldMode, Signature, Stage};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::guard::RuleSnapshot;

/// Of each node.
pub(crate) const MAX_BANS: usize = 10_000;
pub(crate) const MAX_RULES: usize = 1024;
/// Each node's for one service, and all that are active for one. Every arrival is tried against those.
pub(crate) const MAX_RULES_PER_SERVICE: usize = 128;
const MAX_ACTIVE: usize = 256;
/// A rule lives on while it matches this part of the floor for overload.
const RENEW_FRACTION: f64 = 0.1;
/// An entry's times are shown as they were made, unless the clock has since jumped by more than this.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// The node that made a rule or a ban, and its ID.
pub(crate) type RuleKey = (NodeName, u32);

/// A rule, or with no service and no stage a ban. Its JSON form is public, and is also what is
/// stored and what nodes tell each other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShieldRule {
    #[serde(with = "id")]
    pub id: u32,
    /// Where it was made.
    pub node: NodeName,
    pub service: Option<Arc<str>>,
    pub stage: Option<Stage>,
    pub signature: Signature,
    pub why: String,
    pub enforced: bool,
    /// On this node: connections, datagrams, and the packets that XDP has dropped.
    pub matched: u64,
    #[serde(with = "time")]
    pub created: SystemTime,
    #[serde(with = "time")]
    pub expires: SystemTime,
}

#[derive(Clone)]
pub(crate) struct RuleEntry {
    pub rule: Arc<ShieldRule>,
    pub matched: Arc<AtomicU64>,
    pub state: RuleState,
    /// When it was last seen to, and its matches then.
    last_check: (Instant, u64),
    deadline: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RuleState {
    Enforced,
    Watched,
    /// Another node's, until the detector has held it against this node's peacetime.
    Unverified,
    /// Another node's, which would match ordinary clients here.
    MatchesBaseline,
}

#[derive(Default)]
pub(crate) struct RuleTable {
    pub entries: BTreeMap<RuleKey, RuleEntry>,
}

impl ShieldRule {
    pub fn is_ban(&self) -> bool {
        self.service.is_none()
    }

    pub(crate) fn key(&self) -> RuleKey {
        (self.node.clone(), self.id)
    }

    /// When it expires. A clock that is behind adds nothing to its life.
    fn deadline(&self) -> Instant {
        let left = self.expires.duration_since(now().max(self.created));
        Instant::now() + left.unwrap_or_default()
    }
}

impl RuleEntry {
    pub fn new(rule: ShieldRule, state: RuleState) -> Self {
        Self {
            matched: Arc::new(rule.matched.into()),
            state,
            last_check: (Instant::now(), rule.matched),
            deadline: rule.deadline(),
            rule: rule.into(),
        }
    }

    /// The rule with its count, and with its times by the clock as it is set now.
    pub fn current(&self) -> ShieldRule {
        let mut rule = ShieldRule { matched: self.matched.load(Relaxed), ..(*self.rule).clone() };
        let expires = now() + self.deadline.saturating_duration_since(Instant::now());
        let jump = expires.duration_since(rule.expires).unwrap_or_else(|back| back.duration());
        if jump > CLOCK_TOLERANCE {
            rule.created = expires - rule.expires.duration_since(rule.created).unwrap_or_default();
            rule.expires = expires;
        }
        rule
    }

    /// As it stands on this node.
    pub fn for_report(&self) -> ShieldRule {
        let remark = match self.state {
            RuleState::Enforced | RuleState::Watched => "",
            RuleState::Unverified => "; not applied here, for want of such a service",
            RuleState::MatchesBaseline => "; not applied here, where it is common in peacetime",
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

    /// Those of every node, in the order of their keys.
    pub fn bans(&self) -> impl Iterator<Item = &ShieldRule> {
        self.entries.values().map(|entry| &*entry.rule).filter(|rule| rule.is_ban())
    }

    pub fn by_node<'a>(
        &'a self,
        node: &NodeName,
        are_bans: bool,
    ) -> impl Iterator<Item = &'a RuleEntry> + use<'a> {
        let all = self.entries.range((node.clone(), 0)..=(node.clone(), u32::MAX));
        all.map(|(_, entry)| entry).filter(move |entry| entry.rule.is_ban() == are_bans)
    }

    /// Puts `rules` in the place of the entries that are `outdated`. One that stays keeps its count and its standing.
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

    /// Renews `own` rules whose floods go on, and drops what has expired. Returns whether anything has changed.
    pub fn renew_and_expire(
        &mut self,
        own: &NodeName,
        config: &farspan_config::ShieldConfig,
        now: Instant,
    ) -> bool {
        let before = self.entries.len();
        let mut is_renewed = false;
        self.entries.retain(|(node, id), entry| {
            let matched = entry.matched.load(Relaxed);
            let rule = &mut entry.rule;
            let (then, previous) = std::mem::replace(&mut entry.last_check, (now, matched));
            let seconds = now.duration_since(then).as_secs_f64();
            let is_ongoing = rule.stage.is_some_and(|stage| {
                (matched - previous) as f64
                    > RENEW_FRACTION * overload_threshold(config, stage) * seconds
            });
            // Not at every look, since other nodes are told each time.
            if node == own && is_ongoing && entry.deadline < now + config.rule_timeout.mul_f64(0.9)
            {
                Arc::make_mut(rule).expires = self::now() + config.rule_timeout;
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

    /// Brings each entry in line with `plan`, and enters them all in `guard`.
    pub fn fill_snapshot(
        &mut self,
        own: &NodeName,
        config: &farspan_config::ShieldConfig,
        guard: &mut RuleSnapshot,
    ) {
        self.entries.retain(|(node, _), entry| {
            (node == own || config.accept_from.as_ref().is_none_or(|nodes| nodes.contains(node)))
                && (entry.rule.is_ban() || config.mode != ShieldMode::Off)
        });
        for ((node, _), entry) in &mut self.entries {
            let Some(service) = entry.rule.service.clone() else {
                entry.rule.signature.client.map(|prefix| guard.bans.insert(prefix, entry.clone()));
                continue;
            };
            if entry.state <= RuleState::Watched {
                let is_enforced =
                    config.mode == ShieldMode::Enforce && (node == own || entry.rule.enforced);
                entry.state = if is_enforced { RuleState::Enforced } else { RuleState::Watched };
            }
            guard.rules.entry(service).or_default().push(entry.clone());
        }
        for rules in guard.rules.values_mut() {
            rules.sort_by_key(|entry| (entry.state, entry.rule.node != *own));
            rules.truncate(MAX_ACTIVE);
        }
    }
}

/// The arrivals a second below which nothing is overload.
pub(crate) fn overload_threshold(config: &farspan_config::ShieldConfig, stage: Stage) -> f64 {
    match stage {
        Stage::Hello | Stage::Connection | Stage::FirstDatagram => {
            config.overload_flows.per_second()
        }
        Stage::Datagram => config.overload_datagrams.per_second(),
        Stage::Request => config.overload_requests.per_second(),
    }
}

/// To the millisecond, so that it is the same once it has been stored.
pub(crate) fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH
        + Duration::from_millis(farspan_model::unix_millis(SystemTime::now()) as u64)
}

mod id {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(id: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{id:08x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        u32::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(Error::custom)
    }
}

pub(crate) mod time {
    use std::time::SystemTime;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_str(&humantime::format_rfc3339_millis((*time).max(SystemTime::UNIX_EPOCH)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(Error::custom)
    }
}
