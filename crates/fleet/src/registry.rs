//! The fleet's keys in etcd. A revision's text never changes, and two heads say which nodes run
//! which. Every write of a head compares both, so of two pushes one loses.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_config::EtcdConfig;
use farspan_model::NodeName;
use farspan_state::{from_json, to_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::etcd::messages::{Compare, KeyRange, KeyValue, RequestOp};
use crate::etcd::{EtcdClient, EtcdWatcher};

/// Revisions, counted back from each one that is released. At 1 MiB each they take a tenth of etcd's quota.
const MAX_REVISIONS: u64 = 200;
/// How long a node that has gone stays listed.
const REPORT_TTL: Duration = Duration::from_secs(24 * 3600);
/// How long a trial outlasts its push.
pub(crate) const CANARY_TTL: Duration = Duration::from_secs(15);
/// Questions that share a round trip.
const BATCH_SIZE: usize = 256;
const RELEASED: &str = "heads/released";
const CANARY: &str = "heads/trial";

pub struct FleetStore(EtcdClient);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    pub text: String,
}

/// What is known of a revision beside its text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RevisionInfo {
    pub revision: u64,
    pub time: String,
    pub author: String,
    pub services: usize,
    /// The revision whose text it brings back.
    pub rollback_of: Option<u64>,
    pub is_released: bool,
    /// Tells a push whether a write that lost its answer was its own.
    nonce: u32,
}

#[derive(Debug, Default)]
pub struct Heads {
    pub released: Option<u64>,
    /// A revision, and the only nodes that are to run it.
    pub canary: Option<(u64, Vec<String>)>,
    /// When each was last written, and when both were read, by etcd's own count.
    mod_revisions: [i64; 2],
    read_revision: i64,
}

#[derive(Serialize, Deserialize)]
struct RevisionHead {
    revision: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<String>,
}

/// What a node says of itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub farspan: String,
    /// Random, and new with each worker, so that a crash shows.
    pub worker: u32,
    /// The one that it runs.
    pub revision: Option<u64>,
    /// The one that it was last to run, and why it does not.
    pub wanted: Option<u64>,
    pub error: Option<String>,
    pub ready: bool,
}

impl RevisionInfo {
    pub fn new(revision: u64, author: String, services: usize, rollback_of: Option<u64>) -> Self {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self {
            revision,
            time,
            author,
            services,
            rollback_of,
            is_released: false,
            nonce: fastrand::u32(..),
        }
    }

    fn lease(&self) -> i64 {
        1 << 32 | i64::from(self.nonce)
    }
}

impl FleetStore {
    /// It connects when it is first used.
    pub fn new(settings: &EtcdConfig) -> Result<Self> {
        EtcdClient::new(settings).map(Self).context("[fleet]")
    }

    pub async fn heads(&mut self) -> Result<Heads> {
        let reply = self.0.range(KeyRange::prefix(&self.key("heads"))).await?;
        let mut heads = Heads { read_revision: reply.header.revision, ..Heads::default() };
        for found in &reply.kvs {
            if found.key == self.key(RELEASED) {
                (heads.released, heads.mod_revisions[0]) =
                    (Some(decode::<RevisionHead>(found)?.revision), found.mod_revision);
            } else if found.key == self.key(CANARY) {
                let RevisionHead { revision, nodes } = decode(found)?;
                (heads.canary, heads.mod_revisions[1]) =
                    (Some((revision, nodes)), found.mod_revision);
            }
        }
        Ok(heads)
    }

    pub async fn revision(&mut self, number: u64) -> Result<Revision> {
        let found =
            self.0.range(KeyRange::key(self.revision_key("texts", number))).await?.kvs.pop();
        let found = found.with_context(|| {
            format!(
                "etcd has no revision {number}; `farspan fleet history` lists those that it has"
            )
        })?;
        Ok(Revision {
            number,
            text: String::from_utf8(found.value)
                .with_context(|| format!("{} is not text", found.key))?,
        })
    }

    /// The oldest first.
    pub async fn history(&mut self) -> Result<Vec<RevisionInfo>> {
        self.0
            .range(KeyRange::prefix(&self.key("revisions")))
            .await?
            .kvs
            .iter()
            .map(decode)
            .collect()
    }

    /// Adds a revision, if `heads` still stand. With no `first` nodes to try it, that releases it.
    pub async fn add(
        &mut self,
        heads: &Heads,
        entry: &RevisionInfo,
        text: &str,
        first: &[NodeName],
    ) -> Result<()> {
        let number = entry.revision;
        let key = self.revision_key("revisions", entry.revision);
        let mut writes = vec![RequestOp::put(self.revision_key("texts", number), text.into(), 0)];
        if first.is_empty() {
            writes.extend(self.release_writes(entry)?);
        } else {
            self.0.grant(entry.lease(), CANARY_TTL).await?;
            let head = RevisionHead {
                revision: number,
                nodes: first.iter().map(NodeName::to_string).collect(),
            };
            writes.extend([
                RequestOp::put(key.clone(), to_json(entry)?, 0),
                RequestOp::put(self.key(CANARY), to_json(&head)?, entry.lease()),
            ]);
        }
        let only_if = self.unchanged(heads).chain([Compare::unchanged(key, 0)]).collect();
        let unsure = || {
            format!(
                "revision {number} may or may not have been written; see `farspan fleet history`"
            )
        };
        let is_written = self.0.txn(only_if, writes).await.map_err(|error| {
            match crate::etcd::grpc_code(&error) {
                Some(crate::etcd::PERMISSION_DENIED) => {
                    error.context("nothing was written: the login in [fleet] may not push")
                }
                _ => error.context(unsure()),
            }
        })?;
        if !is_written && self.find_own(entry).await.with_context(unsure)?.is_none() {
            bail!(
                "another push came first, so this one has changed nothing; push again to see what differs now"
            );
        }
        Ok(())
    }

    /// Returns whether the trial of `entry` is still on.
    pub(crate) async fn renew_canary(&mut self, entry: &RevisionInfo) -> Result<bool> {
        self.0.keep_alive(entry.lease()).await
    }

    /// Ends the trial of `entry`, and with `release` gives it to every node.
    pub(crate) async fn end_canary(&mut self, entry: &RevisionInfo, release: bool) -> Result<()> {
        let heads = self.heads().await?;
        if heads.canary.as_ref().is_some_and(|(number, _)| *number == entry.revision) {
            let mut writes = if release { self.release_writes(entry)? } else { Vec::new() };
            writes.push(RequestOp::delete(KeyRange::key(self.key(CANARY))));
            self.0.txn(self.unchanged(&heads).collect(), writes).await?;
        }
        ensure!(
            !release || self.find_own(entry).await?.is_some_and(|it| it.is_released),
            "the trial has lapsed, since etcd was out of reach; its nodes have gone back, so push again"
        );
        Ok(())
    }

    /// By the names of their nodes, each with its lease. One that cannot be read says so.
    pub(crate) async fn reports(&mut self) -> Result<Vec<(String, NodeReport, i64)>> {
        let folder = KeyRange::prefix(&self.key("nodes"));
        let read = |found: &KeyValue| {
            let report = decode(found).unwrap_or_else(|why| NodeReport {
                error: Some(why.to_string()),
                ..NodeReport::default()
            });
            (found.key.strip_prefix(&folder.key).unwrap_or_default().into(), report, found.lease)
        };
        Ok(self.0.range(folder.clone()).await?.kvs.iter().map(read).collect())
    }

    /// How long ago the nodes of reports were last heard.
    pub(crate) async fn heartbeat_ages(&mut self, leases: Vec<i64>) -> Result<Vec<Duration>> {
        let mut silences = Vec::new();
        for leases in leases.chunks(BATCH_SIZE) {
            silences.extend(self.0.ttls(leases).await?.map(|left| REPORT_TTL.saturating_sub(left)));
        }
        Ok(silences)
    }

    /// Says that `node` is alive, and returns whether etcd can still have its report.
    pub(crate) async fn heartbeat(&mut self, node: &NodeName) -> Result<bool> {
        let is_known = self.0.keep_alive(self.node_lease(node)).await?;
        if !is_known {
            self.0.grant(self.node_lease(node), REPORT_TTL).await?;
        }
        Ok(is_known)
    }

    /// After a [`Self::beat`].
    pub(crate) async fn report(&mut self, node: &NodeName, report: &NodeReport) -> Result<()> {
        let put = RequestOp::put(
            self.key(&format!("nodes/{node}")),
            to_json(report)?,
            self.node_lease(node),
        );
        self.0.txn(Vec::new(), vec![put]).await.map(drop)
    }

    pub(crate) async fn watch(&self, heads: &Heads) -> Result<EtcdWatcher> {
        self.0.watch(KeyRange::prefix(&self.key("heads")), heads.read_revision).await
    }

    fn release_writes(&self, entry: &RevisionInfo) -> Result<Vec<RequestOp>> {
        let number = entry.revision;
        let entry = RevisionInfo { is_released: true, ..entry.clone() };
        let forget = |folder| {
            RequestOp::delete(KeyRange {
                key: self.revision_key(folder, 0),
                end: self.revision_key(folder, (number + 1).saturating_sub(MAX_REVISIONS)),
            })
        };
        Ok(vec![
            RequestOp::put(self.revision_key("revisions", number), to_json(&entry)?, 0),
            RequestOp::put(
                self.key(RELEASED),
                to_json(&RevisionHead { revision: number, nodes: Vec::new() })?,
                0,
            ),
            forget("revisions"),
            forget("texts"),
        ])
    }

    /// `entry` as it is stored, unless another push has its number.
    async fn find_own(&mut self, entry: &RevisionInfo) -> Result<Option<RevisionInfo>> {
        let found =
            self.0.range(KeyRange::key(self.revision_key("revisions", entry.revision))).await?.kvs;
        Ok(found
            .first()
            .map(decode::<RevisionInfo>)
            .transpose()?
            .filter(|stored| stored.nonce == entry.nonce))
    }

    fn unchanged(&self, heads: &Heads) -> impl Iterator<Item = Compare> {
        [RELEASED, CANARY]
            .into_iter()
            .zip(heads.mod_revisions)
            .map(|(name, written)| Compare::unchanged(self.key(name), written))
    }

    /// Always the same, so a node that restarts leaves no lease behind.
    fn node_lease(&self, node: &NodeName) -> i64 {
        let hash = Sha256::digest(self.key(node.as_str()));
        hash[..7].iter().fold(1, |id, &byte| id << 8 | i64::from(byte))
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.0.settings.prefix)
    }

    fn revision_key(&self, folder: &str, number: u64) -> String {
        self.key(&format!("{folder}/{number:010}"))
    }
}

fn decode<T: DeserializeOwned>(found: &KeyValue) -> Result<T> {
    from_json(
        &found.value,
        format!("the key {} in etcd", farspan_model::printable(&found.key)).as_ref(),
    )
}
