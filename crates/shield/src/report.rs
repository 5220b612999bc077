//! How the shield stands, for `status`, the dashboard and the metrics. The JSON forms are public.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::book::RuleState;
use crate::xdp::XdpStatus;
use crate::{ListStatus, Shield, ShieldRule};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ShieldStatus {
    pub mode: String,
    pub lists: Vec<ListStatus>,
    /// The connections and datagrams that the lists have stopped in user space.
    pub listed: u64,
    pub bans: usize,
    /// Why the latest changes of the bans are not stored. They are in force until a restart.
    pub bans_error: Option<String>,
    pub services: Vec<ServiceShieldStatus>,
    pub xdp: XdpStatus,
    /// Why the bans and rules of a node in `accept_from` are not being heard, by its name.
    pub unheard: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceShieldStatus {
    pub name: String,
    /// It has had far more arrivals than usual for some seconds, which no rule explains.
    pub overloaded: bool,
    pub enforced_rules: usize,
    pub watched_rules: usize,
    /// By this worker, ever.
    pub rules_made: u64,
    /// Absent until there are records enough to train on and to score.
    pub anomaly: Option<Anomaly>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Anomaly {
    pub score: f64,
    pub threshold: f64,
    pub alert: bool,
    /// During an alert, the furthest first.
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
        let guard = self.snapshot.load_full();
        let anomalies = self.anomalies.load_full();
        let service = |shield: std::sync::Arc<crate::ShieldHandle>| {
            let count = |standing| {
                guard.rules_of(&shield.service).iter().filter(|it| it.state == standing).count()
            };
            ServiceShieldStatus {
                name: shield.service.to_string(),
                overloaded: shield.detector.is_overloaded.load(Relaxed),
                enforced_rules: count(RuleState::Enforced),
                watched_rules: count(RuleState::Watched),
                rules_made: shield.detector.rules_made.load(Relaxed),
                anomaly: anomalies.get(&*shield.service).cloned(),
            }
        };
        ShieldStatus {
            mode: self.config().mode.to_string(),
            lists: self.settings.load().lists.status(),
            listed: guard.list_hits.load(Relaxed),
            bans: guard.bans.len(),
            bans_error: self.unsaved_bans.lock().as_ref().map(|it| it.error.clone()),
            services: self.handles().into_iter().map(service).collect(),
            xdp: self.xdp_status.lock().clone(),
            unheard: self.peer_errors.lock().clone(),
        }
    }

    /// Rules and then bans, each with the newest first.
    pub fn rules(&self) -> Vec<ShieldRule> {
        let mut rules: Vec<_> =
            self.table.lock().entries.values().map(|entry| entry.for_report()).collect();
        rules.sort_by_key(|rule| (rule.is_ban(), std::cmp::Reverse(rule.created)));
        rules
    }
}

impl Anomaly {
    /// The features that have moved, in words.
    pub fn describe_shifts(&self) -> String {
        let moves = self.moved.iter().map(|FeatureShift { feature, usual, now }| {
            format!("{feature} from {usual:.2} to {now:.2}")
        });
        moves.collect::<Vec<_>>().join(", ")
    }
}
