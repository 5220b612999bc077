//! How the shield stands, for `status`, the dashboard and the metrics. The JSON forms are public.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::book::Standing;
use crate::xdp::XdpStatus;
use crate::{ListStatus, Rule, Shield};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub mode: String,
    pub lists: Vec<ListStatus>,
    /// The connections and datagrams that the lists have stopped in user space.
    pub listed: u64,
    pub bans: usize,
    /// Why the latest changes of the bans are not stored. They are in force until a restart.
    pub bans_error: Option<String>,
    pub services: Vec<ServiceReport>,
    pub xdp: XdpStatus,
    /// Why the bans and rules of a node in `accept_from` are not being heard, by its name.
    pub unheard: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceReport {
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
    pub moved: Vec<Move>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Move {
    pub feature: String,
    pub usual: f64,
    pub now: f64,
}

impl Shield {
    pub fn report(&self) -> Report {
        let (guard, anomalies) = (self.guard.load_full(), self.anomalies.load_full());
        let service = |sentry: std::sync::Arc<crate::Sentry>| {
            let count = |standing| {
                guard.rules_of(&sentry.service).iter().filter(|it| it.standing == standing).count()
            };
            ServiceReport {
                name: sentry.service.to_string(),
                overloaded: sentry.lookout.is_overloaded.load(Relaxed),
                enforced_rules: count(Standing::Enforced),
                watched_rules: count(Standing::Watched),
                rules_made: sentry.lookout.rules_made.load(Relaxed),
                anomaly: anomalies.get(&*sentry.service).cloned(),
            }
        };
        Report {
            mode: self.plan().mode.to_string(),
            lists: self.settings.load().lists.status(),
            listed: guard.listed.load(Relaxed),
            bans: guard.bans.len(),
            bans_error: self.unsaved_bans.lock().as_ref().map(|it| it.error.clone()),
            services: self.sentries().into_iter().map(service).collect(),
            xdp: self.xdp_status.lock().clone(),
            unheard: self.unheard.lock().clone(),
        }
    }

    /// Rules and then bans, each with the newest first.
    pub fn rules(&self) -> Vec<Rule> {
        let mut rules: Vec<_> =
            self.book.lock().entries.values().map(|entry| entry.shown()).collect();
        rules.sort_by_key(|rule| (rule.is_ban(), std::cmp::Reverse(rule.created)));
        rules
    }
}

impl Anomaly {
    /// The features that have moved, in words.
    pub fn moves(&self) -> String {
        let moves = self
            .moved
            .iter()
            .map(|Move { feature, usual, now }| format!("{feature} from {usual:.2} to {now:.2}"));
        moves.collect::<Vec<_>>().join(", ")
    }
}
