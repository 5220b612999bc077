//! The pushing side: what each node has made of a revision, and a trial on a few nodes before the rest.
//! A trial hangs on a lease, so if the push dies, its nodes go back by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use farspan_model::NodeName;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::follower::HEARTBEAT_INTERVAL;
use crate::registry::{FleetStore, NodeReport, RevisionInfo};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A node that has missed three beats is not waited for.
const HEARTBEAT_TIMEOUT: Duration = HEARTBEAT_INTERVAL.saturating_mul(4);

/// Its JSON form is public.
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
    /// It is alive, and has not answered yet.
    Pending,
    Silent,
    /// It has not reported for a day, if ever.
    Unknown,
}

/// A revision on its way to the nodes.
pub struct Rollout<'a> {
    pub registry: &'a mut FleetStore,
    /// For each node's answer.
    pub timeout: Duration,
}

impl Rollout<'_> {
    /// What each node has made of `revision`, once all have answered. `named` are expected too.
    pub async fn wait_for_nodes(
        &mut self,
        revision: Option<u64>,
        named: &BTreeSet<NodeName>,
        only: impl Fn(&str) -> bool,
    ) -> Result<Vec<NodeOutcome>> {
        let deadline = Instant::now() + self.timeout;
        loop {
            let nodes = node_outcomes(self.registry, |_| revision, named, &only).await?;
            if Instant::now() > deadline
                || nodes.iter().all(|it| it.outcome != RolloutOutcome::Pending)
            {
                return Ok(nodes);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Releases the revision on trial if its `first` nodes take it, keep it for `hold` in the same
    /// worker, and are heard to be ready after that. Otherwise it withdraws it, and returns how they stood.
    pub async fn run_canary(
        &mut self,
        entry: &RevisionInfo,
        first: &BTreeSet<NodeName>,
        hold: Duration,
    ) -> Result<Option<Vec<NodeOutcome>>> {
        let deadline = Instant::now() + self.timeout;
        let mut held_since = None;
        let mut workers = BTreeMap::new();
        let is_first = |node: &str| first.iter().any(|name| name.as_str() == node);
        let failure = loop {
            let is_on = self.registry.renew_canary(entry).await?;
            let now = Instant::now();
            let mut nodes =
                node_outcomes(self.registry, |_| Some(entry.revision), first, is_first).await?;
            for node in nodes.iter_mut().filter(|it| it.outcome == RolloutOutcome::Applied) {
                if *workers.entry(node.node.clone()).or_insert(node.worker) != node.worker {
                    (node.outcome, node.error) = (
                        RolloutOutcome::Refused,
                        Some("its worker was replaced during the trial".into()),
                    );
                }
            }
            let may_wait = held_since.is_none() && now < deadline;
            let is_fine = |it: &NodeOutcome| {
                it.outcome == RolloutOutcome::Applied
                    || it.outcome == RolloutOutcome::Pending && may_wait
            };
            if !is_on || !nodes.iter().all(is_fine) {
                break Some(nodes);
            } else if nodes.iter().all(|it| it.outcome == RolloutOutcome::Applied)
                && let Some(over) = (now - *held_since.get_or_insert(now)).checked_sub(hold)
            {
                if !nodes.iter().all(|it| it.ready) {
                    break Some(nodes);
                } else if nodes.iter().all(|it| it.heartbeat_age <= over) {
                    break None;
                }
            }
            sleep(POLL_INTERVAL).await;
        };
        self.registry.end_canary(entry, failure.is_none()).await.map(|()| failure)
    }
}

/// How the nodes that pass `only` stand with the revision that is `wanted` of each.
pub async fn node_outcomes(
    registry: &mut FleetStore,
    wanted: impl Fn(&str) -> Option<u64>,
    named: &BTreeSet<NodeName>,
    only: impl Fn(&str) -> bool,
) -> Result<Vec<NodeOutcome>> {
    let outcome = |node: &str,
                   outcome,
                   heartbeat_age,
                   NodeReport { farspan, worker, revision, error, ready, .. }| {
        (
            node.to_owned(),
            NodeOutcome {
                node: node.into(),
                outcome,
                revision,
                ready,
                error,
                version: farspan,
                worker,
                heartbeat_age,
            },
        )
    };
    let mut nodes: BTreeMap<_, _> = named
        .iter()
        .map(|name| {
            outcome(name.as_str(), RolloutOutcome::Unknown, Duration::MAX, NodeReport::default())
        })
        .collect();
    let reports: Vec<_> =
        registry.reports().await?.into_iter().filter(|(node, ..)| only(node)).collect();
    let silences =
        registry.heartbeat_ages(reports.iter().map(|(.., lease)| *lease).collect()).await?;
    for ((node, report, _), silence) in reports.into_iter().zip(silences) {
        let state = match wanted(&node) {
            _ if silence > HEARTBEAT_TIMEOUT => RolloutOutcome::Silent,
            wanted if report.wanted != wanted => RolloutOutcome::Pending,
            wanted if report.revision == wanted && report.error.is_none() || wanted.is_none() => {
                RolloutOutcome::Applied
            }
            _ => RolloutOutcome::Refused,
        };
        nodes.extend([outcome(&node, state, silence, report)]);
    }
    Ok(nodes.into_values().collect())
}

impl std::fmt::Display for RolloutOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
