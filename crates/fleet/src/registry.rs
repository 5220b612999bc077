//! The fleet's keys in etcd. A revision's text never changes, and two heads say which nodes run
//! which. Every write of a head compares both, so of two pushes one loses.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_config::Etcd;
use farspan_model::NodeName;
use farspan_store::{from_json, to_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::etcd::messages::{Compare, KeyValue, Operation, Range};
use crate::etcd::{Client, Watcher};

/// Revisions, counted back from each one that is released. At 1 MiB each they take a tenth of etcd's quota.
const KEPT: u64 = 200;
/// How long a node that has gone stays listed.
const REPORT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// How long a trial outlasts its push.
pub(crate) const TRIAL_LIFE: Duration = Duration::from_secs(15);
/// Questions that share a round trip.
const AT_ONCE: usize = 256;
const RELEASED: &str = "heads/released";
const TRIAL: &str = "heads/trial";

pub struct Registry(Client);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    pub text: String,
}

/// What is known of a revision beside its text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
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
    pub trial: Option<(u64, Vec<String>)>,
    /// When each was last written, and when both were read, by etcd's own count.
    written: [i64; 2],
    read: i64,
}

#[derive(Serialize, Deserialize)]
struct Head {
    revision: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<String>,
}

/// What a node says of itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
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

impl Entry {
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

impl Registry {
    /// It connects when it is first used.
    pub fn new(settings: &Etcd) -> Result<Self> {
        Client::new(settings).map(Self).context("[fleet]")
    }

    pub async fn heads(&mut self) -> Result<Heads> {
        let reply = self.0.range(Range::folder(&self.key("heads"))).await?;
        let mut heads = Heads { read: reply.header.revision, ..Heads::default() };
        for found in &reply.found {
            if found.key == self.key(RELEASED) {
                (heads.released, heads.written[0]) =
                    (Some(decode::<Head>(found)?.revision), found.mod_revision);
            } else if found.key == self.key(TRIAL) {
                let Head { revision, nodes } = decode(found)?;
                (heads.trial, heads.written[1]) = (Some((revision, nodes)), found.mod_revision);
            }
        }
        Ok(heads)
    }

    pub async fn revision(&mut self, number: u64) -> Result<Revision> {
        let found = self.0.range(Range::key(self.numbered("texts", number))).await?.found.pop();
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
    pub async fn history(&mut self) -> Result<Vec<Entry>> {
        self.0
            .range(Range::folder(&self.key("revisions")))
            .await?
            .found
            .iter()
            .map(decode)
            .collect()
    }

    /// Adds a revision, if `heads` still stand. With no `first` nodes to try it, that releases it.
    pub async fn add(
        &mut self,
        heads: &Heads,
        entry: &Entry,
        text: &str,
        first: &[NodeName],
    ) -> Result<()> {
        let (number, key) = (entry.revision, self.numbered("revisions", entry.revision));
        let mut writes = vec![Operation::put(self.numbered("texts", number), text.into(), 0)];
        if first.is_empty() {
            writes.extend(self.release_writes(entry)?);
        } else {
            self.0.grant(entry.lease(), TRIAL_LIFE).await?;
            let head =
                Head { revision: number, nodes: first.iter().map(NodeName::to_string).collect() };
            writes.extend([
                Operation::put(key.clone(), to_json(entry)?, 0),
                Operation::put(self.key(TRIAL), to_json(&head)?, entry.lease()),
            ]);
        }
        let only_if = self.unchanged(heads).chain([Compare::unchanged(key, 0)]).collect();
        let unsure = || {
            format!(
                "revision {number} may or may not have been written; see `farspan fleet history`"
            )
        };
        let is_written = self.0.transact(only_if, writes).await.map_err(|error| {
            match crate::etcd::code(&error) {
                Some(crate::etcd::PERMISSION_DENIED) => {
                    error.context("nothing was written: the login in [fleet] may not push")
                }
                _ => error.context(unsure()),
            }
        })?;
        if !is_written && self.own(entry).await.with_context(unsure)?.is_none() {
            bail!(
                "another push came first, so this one has changed nothing; push again to see what differs now"
            );
        }
        Ok(())
    }

    /// Returns whether the trial of `entry` is still on.
    pub(crate) async fn prolong_trial(&mut self, entry: &Entry) -> Result<bool> {
        self.0.renew(entry.lease()).await
    }

    /// Ends the trial of `entry`, and with `release` gives it to every node.
    pub(crate) async fn end_trial(&mut self, entry: &Entry, release: bool) -> Result<()> {
        let heads = self.heads().await?;
        if heads.trial.as_ref().is_some_and(|(number, _)| *number == entry.revision) {
            let mut writes = if release { self.release_writes(entry)? } else { Vec::new() };
            writes.push(Operation::delete(Range::key(self.key(TRIAL))));
            self.0.transact(self.unchanged(&heads).collect(), writes).await?;
        }
        ensure!(
            !release || self.own(entry).await?.is_some_and(|it| it.is_released),
            "the trial has lapsed, since etcd was out of reach; its nodes have gone back, so push again"
        );
        Ok(())
    }

    /// By the names of their nodes, each with its lease. One that cannot be read says so.
    pub(crate) async fn reports(&mut self) -> Result<Vec<(String, Report, i64)>> {
        let folder = Range::folder(&self.key("nodes"));
        let read = |found: &KeyValue| {
            let report = decode(found)
                .unwrap_or_else(|why| Report { error: Some(why.to_string()), ..Report::default() });
            (found.key.strip_prefix(&folder.key).unwrap_or_default().into(), report, found.lease)
        };
        Ok(self.0.range(folder.clone()).await?.found.iter().map(read).collect())
    }

    /// How long ago the nodes of reports were last heard.
    pub(crate) async fn silences(&mut self, leases: Vec<i64>) -> Result<Vec<Duration>> {
        let mut silences = Vec::new();
        for leases in leases.chunks(AT_ONCE) {
            silences.extend(
                self.0.times_left(leases).await?.map(|left| REPORT_LIFE.saturating_sub(left)),
            );
        }
        Ok(silences)
    }

    /// Says that `node` is alive, and returns whether etcd can still have its report.
    pub(crate) async fn beat(&mut self, node: &NodeName) -> Result<bool> {
        let is_known = self.0.renew(self.lease_of(node)).await?;
        if !is_known {
            self.0.grant(self.lease_of(node), REPORT_LIFE).await?;
        }
        Ok(is_known)
    }

    /// After a [`Self::beat`].
    pub(crate) async fn report(&mut self, node: &NodeName, report: &Report) -> Result<()> {
        let put = Operation::put(
            self.key(&format!("nodes/{node}")),
            to_json(report)?,
            self.lease_of(node),
        );
        self.0.transact(Vec::new(), vec![put]).await.map(drop)
    }

    pub(crate) async fn watch(&self, heads: &Heads) -> Result<Watcher> {
        self.0.watch(Range::folder(&self.key("heads")), heads.read).await
    }

    fn release_writes(&self, entry: &Entry) -> Result<Vec<Operation>> {
        let (number, entry) = (entry.revision, Entry { is_released: true, ..entry.clone() });
        let forget = |folder| {
            Operation::delete(Range {
                key: self.numbered(folder, 0),
                end: self.numbered(folder, (number + 1).saturating_sub(KEPT)),
            })
        };
        Ok(vec![
            Operation::put(self.numbered("revisions", number), to_json(&entry)?, 0),
            Operation::put(
                self.key(RELEASED),
                to_json(&Head { revision: number, nodes: Vec::new() })?,
                0,
            ),
            forget("revisions"),
            forget("texts"),
        ])
    }

    /// `entry` as it is stored, unless another push has its number.
    async fn own(&mut self, entry: &Entry) -> Result<Option<Entry>> {
        let found =
            self.0.range(Range::key(self.numbered("revisions", entry.revision))).await?.found;
        Ok(found
            .first()
            .map(decode::<Entry>)
            .transpose()?
            .filter(|stored| stored.nonce == entry.nonce))
    }

    fn unchanged(&self, heads: &Heads) -> impl Iterator<Item = Compare> {
        [RELEASED, TRIAL]
            .into_iter()
            .zip(heads.written)
            .map(|(name, written)| Compare::unchanged(self.key(name), written))
    }

    /// Always the same, so a node that restarts leaves no lease behind.
    fn lease_of(&self, node: &NodeName) -> i64 {
        let hash = Sha256::digest(self.key(node.as_str()));
        hash[..7].iter().fold(1, |id, &byte| id << 8 | i64::from(byte))
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.0.settings.prefix)
    }

    fn numbered(&self, folder: &str, number: u64) -> String {
        self.key(&format!("{folder}/{number:010}"))
    }
}

fn decode<T: DeserializeOwned>(found: &KeyValue) -> Result<T> {
    from_json(
        &found.value,
        format!("the key {} in etcd", farspan_model::printable(&found.key)).as_ref(),
    )
}
