//! Pushing a revision: how each node has taken it, and a canary on a few nodes before the rest. A
//! canary hangs on a lease, so if the push dies, its nodes roll back by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use farspan_model::NodeName;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::follower::HEARTBEAT_INTERVAL;
use crate::store::{FleetStore, NodeReport, RevisionInfo, StoredReport};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A node that has missed three heartbeats is not waited for.
const HEARTBEAT_TIMEOUT: Duration = HEARTBEAT_INTERVAL.saturating_mul(4);

/// How one node has taken a revision. Its JSON form is public.
#[derive(Debug, Serialize)]
pub struct NodeOutcome {
    pub node: String,
    pub outcome: RolloutOutcome,
    pub revision: Option<u64>,
    pub ready: bool,
    pub error: Option<String>,
    pub version: String,
    #[serde(skip)]
    worker: u32,
    #[serde(skip)]
    heartbeat_age: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RolloutOutcome {
    Applied,
    Refused,
    /// The node is alive, and has not answered yet.
    Pending,
    Silent,
    /// The node has not reported for a day, if ever.
    Unknown,
}

/// A revision on its way to the nodes.
pub struct Rollout<'a> {
    pub store: &'a mut FleetStore,
    /// How long the nodes have to answer.
    pub timeout: Duration,
}

impl Rollout<'_> {
    /// Waits until every node has answered about `revision`. The `named` nodes are always listed.
    pub async fn wait_for_nodes(
        &mut self,
        revision: Option<u64>,
        named: &BTreeSet<NodeName>,
        only: impl Fn(&str) -> bool,
    ) -> Result<Vec<NodeOutcome>> {
        let deadline = Instant::now() + self.timeout;
        loop {
            let nodes = node_outcomes(self.store, |_| revision, named, &only).await?;
            if Instant::now() > deadline
                || nodes.iter().all(|node| node.outcome != RolloutOutcome::Pending)
            {
                return Ok(nodes);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Releases the canary's revision if the `canaries` apply it, keep it for `hold` in the same
    /// worker, and report ready after that. Otherwise withdraws it, and returns their outcomes.
    pub async fn run_canary(
        &mut self,
        info: &RevisionInfo,
        canaries: &BTreeSet<NodeName>,
        hold: Duration,
    ) -> Result<Option<Vec<NodeOutcome>>> {
        let deadline = Instant::now() + self.timeout;
        let mut held_since = None;
        let mut workers = BTreeMap::new();
        let is_canary = |node: &str| canaries.iter().any(|name| name.as_str() == node);
        let failure = loop {
            let has_lease = self.store.renew_canary(info).await?;
            let now = Instant::now();
            let mut nodes =
                node_outcomes(self.store, |_| Some(info.revision), canaries, is_canary).await?;
            for node in nodes.iter_mut().filter(|node| node.outcome == RolloutOutcome::Applied) {
                if *workers.entry(node.node.clone()).or_insert(node.worker) != node.worker {
                    node.outcome = RolloutOutcome::Refused;
                    node.error = Some("its worker was replaced during the trial".into());
                }
            }
            let may_wait = held_since.is_none() && now < deadline;
            let is_acceptable = |node: &NodeOutcome| {
                node.outcome == RolloutOutcome::Applied
                    || node.outcome == RolloutOutcome::Pending && may_wait
            };
            if !has_lease || !nodes.iter().all(is_acceptable) {
                break Some(nodes);
            } else if nodes.iter().all(|node| node.outcome == RolloutOutcome::Applied)
                && let Some(over) = (now - *held_since.get_or_insert(now)).checked_sub(hold)
            {
                if !nodes.iter().all(|node| node.ready) {
                    break Some(nodes);
                } else if nodes.iter().all(|node| node.heartbeat_age <= over) {
                    break None;
                }
            }
            sleep(POLL_INTERVAL).await;
        };
        self.store.end_canary(info, failure.is_none()).await.map(|()| failure)
    }
}

/// Returns the outcome of each node that passes `only`, for the revision that is `wanted` of it.
pub async fn node_outcomes(
    store: &mut FleetStore,
    wanted: impl Fn(&str) -> Option<u64>,
    named: &BTreeSet<NodeName>,
    only: impl Fn(&str) -> bool,
) -> Result<Vec<NodeOutcome>> {
    let mut nodes = BTreeMap::new();
    for name in named {
        let unknown = NodeOutcome::new(
            name.to_string(),
            NodeReport::default(),
            RolloutOutcome::Unknown,
            Duration::MAX,
        );
        nodes.insert(name.to_string(), unknown);
    }
    let mut reports = store.reports().await?;
    reports.retain(|stored| only(&stored.node));
    let ages = store.heartbeat_ages(reports.iter().map(|stored| stored.lease).collect()).await?;
    for (StoredReport { node, report, .. }, age) in reports.into_iter().zip(ages) {
        let outcome = RolloutOutcome::of(&report, wanted(&node), age);
        nodes.insert(node.clone(), NodeOutcome::new(node, report, outcome, age));
    }
    Ok(nodes.into_values().collect())
}

impl NodeOutcome {
    fn new(
        node: String,
        report: NodeReport,
        outcome: RolloutOutcome,
        heartbeat_age: Duration,
    ) -> Self {
        let NodeReport { farspan: version, worker, revision, error, ready, .. } = report;
        Self { node, outcome, revision, ready, error, version, worker, heartbeat_age }
    }
}

impl RolloutOutcome {
    fn of(report: &NodeReport, wanted: Option<u64>, heartbeat_age: Duration) -> Self {
        if heartbeat_age > HEARTBEAT_TIMEOUT {
            Self::Silent
        } else if report.wanted != wanted {
            Self::Pending
        } else if report.revision == wanted && report.error.is_none() || wanted.is_none() {
            Self::Applied
        } else {
            Self::Refused
        }
    }
}

impl std::fmt::Display for RolloutOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::RolloutOutcome::*;
    use super::*;

    #[test]
    fn a_node_has_applied_a_revision_only_if_it_is_alive_and_runs_it_without_error() {
        for (wanted, running, error, age, expected) in [
            (2, 2, None, 0, Applied),
            (1, 1, None, 0, Pending),
            (2, 1, Some("a port is in use"), 0, Refused),
            (2, 2, Some("the disk is full"), 0, Refused),
            (2, 2, None, 17, Silent),
        ] {
            let report = NodeReport {
                wanted: Some(wanted),
                revision: Some(running),
                error: error.map(String::from),
                ..NodeReport::default()
            };
            assert_eq!(RolloutOutcome::of(&report, Some(2), Duration::from_secs(age)), expected);
        }
    }
}
