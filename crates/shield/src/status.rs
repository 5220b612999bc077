//! The shield's state for `status`, the dashboard and the metrics. The JSON forms are public.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::rule_table::RuleState;
use crate::xdp::XdpStatus;
use crate::{ListStatus, Shield, ShieldRule};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ShieldStatus {
    pub mode: String,
    pub lists: Vec<ListStatus>,
    /// The connections and datagrams that the lists have blocked in user space.
    pub listed: u64,
    pub bans: usize,
    /// Why the latest changes to the bans are not stored. They stay in force until a restart.
    pub bans_error: Option<String>,
    pub services: Vec<ServiceShieldStatus>,
    pub xdp: XdpStatus,
    /// For each node in `accept_from` whose bans and rules cannot be received, the reason.
    pub unheard: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceShieldStatus {
    pub name: String,
    /// The service has had far more arrivals than usual for several seconds, and no rule matches
    /// them.
    pub overloaded: bool,
    pub enforced_rules: usize,
    pub watched_rules: usize,
    /// The rules that this worker has made since it started.
    pub rules_made: u64,
    /// `None` until there are enough records to train on and to score.
    pub anomaly: Option<Anomaly>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Anomaly {
    pub score: f64,
    pub threshold: f64,
    pub alert: bool,
    /// During an alert, the features that moved, with the largest shift first.
    pub moved: Vec<FeatureShift>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeatureShift {
    pub feature: String,
    pub usual: f64,
    pub now: f64,
}

impl Shield {
    pub fn status(&self) -> ShieldStatus {
        let snapshot = self.snapshot.load_full();
        let anomalies = self.anomalies.load_full();
        let service = |handle: std::sync::Arc<crate::ShieldHandle>| {
            let count = |state| {
                snapshot
                    .rules_of(&handle.service)
                    .iter()
                    .filter(|entry| entry.state == state)
                    .count()
            };
            ServiceShieldStatus {
                name: handle.service.to_string(),
                overloaded: handle.detector.is_overloaded.load(Relaxed),
                enforced_rules: count(RuleState::Enforced),
                watched_rules: count(RuleState::Watched),
                rules_made: handle.detector.rules_made.load(Relaxed),
                anomaly: anomalies.get(&*handle.service).cloned(),
            }
        };
        ShieldStatus {
            mode: self.config().mode.to_string(),
            lists: self.settings.load().lists.status(),
            listed: snapshot.list_hits.load(Relaxed),
            bans: snapshot.bans.len(),
            bans_error: self.unsaved_bans.lock().as_ref().map(|unsaved| unsaved.error.clone()),
            services: self.handles().into_iter().map(service).collect(),
            xdp: self.xdp_status.lock().clone(),
            unheard: self.peer_errors.lock().clone(),
        }
    }

    /// Returns the rules and then the bans, each with the newest first.
    pub fn rules(&self) -> Vec<ShieldRule> {
        let mut rules: Vec<_> =
            self.table.lock().entries.values().map(|entry| entry.for_report()).collect();
        rules.sort_by_key(|rule| (rule.is_ban(), std::cmp::Reverse(rule.created)));
        rules
    }
}

impl Anomaly {
    /// Describes the features that have moved.
    pub fn describe_shifts(&self) -> String {
        let moves = self.moved.iter().map(|FeatureShift { feature, usual, now }| {
            format!("{feature} from {usual:.2} to {now:.2}")
        });
        moves.collect::<Vec<_>>().join(", ")
    }
}
