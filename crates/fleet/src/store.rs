//! The fleet's keys in etcd. A revision's text never changes, and two heads say which nodes run
//! which revision. Every write of a head compares both, so one of two concurrent pushes loses.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_model::NodeName;
use farspan_state::{from_json, to_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::EtcdConfig;
use crate::etcd::messages::{Compare, KeyRange, KeyValue, RequestOp};
use crate::etcd::{EtcdClient, EtcdWatcher};

/// How many revisions are kept. At 1 MiB each, they take a tenth of etcd's quota.
const MAX_REVISIONS: u64 = 200;
/// How long a node that has gone stays listed.
const REPORT_TTL: Duration = Duration::from_secs(24 * 3600);
/// How long a canary outlives the command that pushed it.
pub(crate) const CANARY_TTL: Duration = Duration::from_secs(15);
/// How many requests share a round trip.
const BATCH_SIZE: usize = 256;
const RELEASED: &str = "heads/released";
const CANARY: &str = "heads/trial";

pub struct FleetStore {
    etcd: EtcdClient,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    pub text: String,
}

/// The metadata of a revision. Its JSON form is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RevisionInfo {
    pub revision: u64,
    pub time: String,
    pub author: String,
    pub services: usize,
    /// The revision whose text this one restores.
    pub rollback_of: Option<u64>,
    pub is_released: bool,
    /// Lets a push recognize its own write when the response was lost.
    nonce: u32,
}

/// The two keys that say which nodes run which revision.
#[derive(Debug, Default)]
pub struct Heads {
    pub released: Option<u64>,
    pub canary: Option<RevisionHead>,
    /// etcd's own revisions: the last write of each head, and the read of both.
    released_mod_revision: i64,
    canary_mod_revision: i64,
    read_revision: i64,
}

/// A node's report as etcd holds it.
pub(crate) struct StoredReport {
    pub node: String,
    pub report: NodeReport,
    pub lease: i64,
}

/// The value of either head: a revision, and for a canary the only nodes that are to run it.
#[derive(Debug, Serialize, Deserialize)]
pub struct RevisionHead {
    pub revision: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

/// What a node reports about itself. Its JSON form is stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub farspan: String,
    /// A random number that changes with each worker, so that a crash shows.
    pub worker: u32,
    /// The revision that the node runs.
    pub revision: Option<u64>,
    /// The revision that the node was last told to run.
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
    /// The store connects when it is first used.
    pub fn new(settings: &EtcdConfig) -> Result<Self> {
        Ok(Self { etcd: EtcdClient::new(settings).context("[fleet]")? })
    }

    pub async fn heads(&mut self) -> Result<Heads> {
        let reply = self.etcd.range(KeyRange::prefix(&self.key("heads"))).await?;
        let mut heads = Heads { read_revision: reply.header.revision, ..Heads::default() };
        for found in &reply.kvs {
            if found.key == self.key(RELEASED) {
                heads.released = Some(decode::<RevisionHead>(found)?.revision);
                heads.released_mod_revision = found.mod_revision;
            } else if found.key == self.key(CANARY) {
                heads.canary = Some(decode(found)?);
                heads.canary_mod_revision = found.mod_revision;
            }
        }
        Ok(heads)
    }

    pub async fn revision(&mut self, number: u64) -> Result<Revision> {
        let found = self.get(self.revision_key("texts", number)).await?.with_context(|| {
            format!(
                "etcd has no revision {number}; `farspan fleet history` lists those that it has"
            )
        })?;
        let text =
            String::from_utf8(found.value).with_context(|| format!("{} is not text", found.key))?;
        Ok(Revision { number, text })
    }

    /// Lists the revisions, the oldest first.
    pub async fn history(&mut self) -> Result<Vec<RevisionInfo>> {
        let reply = self.etcd.range(KeyRange::prefix(&self.key("revisions"))).await?;
        reply.kvs.iter().map(decode).collect()
    }

    /// Adds a revision, if `heads` are unchanged. With no `canaries`, it is released at once.
    pub async fn add(
        &mut self,
        heads: &Heads,
        info: &RevisionInfo,
        text: &str,
        canaries: &[NodeName],
    ) -> Result<()> {
        let number = info.revision;
        let key = self.revision_key("revisions", info.revision);
        let mut writes = vec![RequestOp::put(self.revision_key("texts", number), text.into(), 0)];
        if canaries.is_empty() {
            writes.extend(self.release_writes(info)?);
        } else {
            self.etcd.grant(info.lease(), CANARY_TTL).await?;
            let head = RevisionHead {
                revision: number,
                nodes: canaries.iter().map(NodeName::to_string).collect(),
            };
            writes.extend([
                RequestOp::put(key.clone(), to_json(info)?, 0),
                RequestOp::put(self.key(CANARY), to_json(&head)?, info.lease()),
            ]);
        }
        let only_if = self.unchanged(heads).chain([Compare::unchanged(key, 0)]).collect();
        let unsure = || {
            format!(
                "revision {number} may or may not have been written; see `farspan fleet history`"
            )
        };
        let is_written = self.etcd.txn(only_if, writes).await.map_err(|error| {
            match crate::etcd::grpc_code(&error) {
                Some(crate::etcd::PERMISSION_DENIED) => {
                    error.context("nothing was written: the login in [fleet] may not push")
                }
                _ => error.context(unsure()),
            }
        })?;
        if !is_written && self.find_own(info).await.with_context(unsure)?.is_none() {
            bail!(
                "another push came first, so this one has changed nothing; push again to see what differs now"
            );
        }
        Ok(())
    }

    /// Renews the canary's lease, and returns whether that still exists.
    pub(crate) async fn renew_canary(&mut self, info: &RevisionInfo) -> Result<bool> {
        self.etcd.keep_alive(info.lease()).await
    }

    /// Ends the canary of `info`. With `release`, its revision goes to every node.
    pub(crate) async fn end_canary(&mut self, info: &RevisionInfo, release: bool) -> Result<()> {
        let heads = self.heads().await?;
        if heads.canary.as_ref().is_some_and(|canary| canary.revision == info.revision) {
            let mut writes = if release { self.release_writes(info)? } else { Vec::new() };
            writes.push(RequestOp::delete(KeyRange::key(self.key(CANARY))));
            self.etcd.txn(self.unchanged(&heads).collect(), writes).await?;
        }
        ensure!(
            !release || self.find_own(info).await?.is_some_and(|stored| stored.is_released),
            "the trial has lapsed, since etcd was out of reach; its nodes have gone back, so push again"
        );
        Ok(())
    }

    /// Reads every node's report. One that cannot be decoded has that as its error.
    pub(crate) async fn reports(&mut self) -> Result<Vec<StoredReport>> {
        let folder = KeyRange::prefix(&self.key("nodes"));
        let read = |found: &KeyValue| {
            let report = decode(found).unwrap_or_else(|error| NodeReport {
                error: Some(error.to_string()),
                ..NodeReport::default()
            });
            let node = found.key.strip_prefix(&folder.key).unwrap_or_default().into();
            StoredReport { node, report, lease: found.lease }
        };
        Ok(self.etcd.range(folder.clone()).await?.kvs.iter().map(read).collect())
    }

    /// Returns how long ago each of `leases` was last renewed.
    pub(crate) async fn heartbeat_ages(&mut self, leases: Vec<i64>) -> Result<Vec<Duration>> {
        let mut ages = Vec::new();
        for leases in leases.chunks(BATCH_SIZE) {
            ages.extend(self.etcd.ttls(leases).await?.map(|left| REPORT_TTL.saturating_sub(left)));
        }
        Ok(ages)
    }

    /// Renews the lease of `node`. Returns false if it had expired, and the node's report with it.
    pub(crate) async fn heartbeat(&mut self, node: &NodeName) -> Result<bool> {
        let is_known = self.etcd.keep_alive(self.node_lease(node)).await?;
        if !is_known {
            self.etcd.grant(self.node_lease(node), REPORT_TTL).await?;
        }
        Ok(is_known)
    }

    /// Stores a report under the node's lease, which [`Self::heartbeat`] must have granted.
    pub(crate) async fn report(&mut self, node: &NodeName, report: &NodeReport) -> Result<()> {
        let put = RequestOp::put(
            self.key(&format!("nodes/{node}")),
            to_json(report)?,
            self.node_lease(node),
        );
        self.etcd.txn(Vec::new(), vec![put]).await.map(drop)
    }

    pub(crate) async fn watch(&self, heads: &Heads) -> Result<EtcdWatcher> {
        self.etcd.watch(KeyRange::prefix(&self.key("heads")), heads.read_revision).await
    }

    fn release_writes(&self, info: &RevisionInfo) -> Result<Vec<RequestOp>> {
        let number = info.revision;
        let info = RevisionInfo { is_released: true, ..info.clone() };
        let forget = |folder| {
            RequestOp::delete(KeyRange {
                key: self.revision_key(folder, 0),
                end: self.revision_key(folder, (number + 1).saturating_sub(MAX_REVISIONS)),
            })
        };
        Ok(vec![
            RequestOp::put(self.revision_key("revisions", number), to_json(&info)?, 0),
            RequestOp::put(
                self.key(RELEASED),
                to_json(&RevisionHead { revision: number, nodes: Vec::new() })?,
                0,
            ),
            forget("revisions"),
            forget("texts"),
        ])
    }

    /// Reads `info` back as it is stored, unless another push has taken its number.
    async fn find_own(&mut self, info: &RevisionInfo) -> Result<Option<RevisionInfo>> {
        let found = self.get(self.revision_key("revisions", info.revision)).await?;
        let stored = found.as_ref().map(decode::<RevisionInfo>).transpose()?;
        Ok(stored.filter(|stored| stored.nonce == info.nonce))
    }

    async fn get(&mut self, key: String) -> Result<Option<KeyValue>> {
        Ok(self.etcd.range(KeyRange::key(key)).await?.kvs.pop())
    }

    fn unchanged(&self, heads: &Heads) -> impl Iterator<Item = Compare> {
        let released = Compare::unchanged(self.key(RELEASED), heads.released_mod_revision);
        let canary = Compare::unchanged(self.key(CANARY), heads.canary_mod_revision);
        [released, canary].into_iter()
    }

    /// A node's lease ID is always the same, so a restart leaves no lease behind.
    fn node_lease(&self, node: &NodeName) -> i64 {
        let hash = Sha256::digest(self.key(node.as_str()));
        hash[..7].iter().fold(1, |id, &byte| id << 8 | i64::from(byte))
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.etcd.settings.prefix)
    }

    fn revision_key(&self, folder: &str, number: u64) -> String {
        self.key(&format!("{folder}/{number:010}"))
    }
}

fn decode<T: DeserializeOwned>(found: &KeyValue) -> Result<T> {
    let source = format!("the key {} in etcd", farspan_model::printable(&found.key));
    from_json(&found.value, source.as_ref())
}
