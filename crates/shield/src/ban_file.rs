//! The file that stores the bans. Every worker watches it, so draining workers obey it too. A
//! change takes effect even if it cannot be stored. The worker then retries, and hands the change
//! to its successor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farspan_model::{NodeName, printable};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::Shield;
use crate::lists::FileStamp;
use crate::rule::{self, RuleKey, ShieldRule};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// For this long after its start, a worker allows for a system clock that has not been set yet.
const CLOCK_GRACE: Duration = Duration::from_secs(3600);

/// The holder of this value's lock may change the bans.
pub(crate) struct BanFile {
    path: Option<PathBuf>,
    /// The file as this worker last read or wrote it.
    stamp: Option<FileStamp>,
    /// The bans in that file, except the expired ones.
    stored: BTreeMap<RuleKey, ShieldRule>,
    /// This node's bans that had expired when they were read. They return if the clock was ahead.
    expired: Vec<ShieldRule>,
    opened: Instant,
    last_try: Instant,
}

#[derive(Serialize, Deserialize)]
struct StoredBans {
    /// The node's name when the file was written, so that its own bans survive a rename.
    node: NodeName,
    bans: Vec<ShieldRule>,
}

/// How the bans in force differ from the file, and the error that keeps them from being stored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UnsavedBans {
    added: Vec<ShieldRule>,
    lifted: BTreeSet<RuleKey>,
    pub error: String,
}

impl BanFile {
    pub fn new(path: Option<PathBuf>) -> Self {
        let opened = Instant::now();
        Self {
            path,
            stamp: None,
            stored: BTreeMap::new(),
            expired: Vec::new(),
            opened,
            last_try: opened,
        }
    }

    /// Locks the directory, since two workers may change the file during an upgrade.
    async fn lock(&self) -> Result<Option<File>> {
        let dir = self.path.as_ref().and_then(|path| path.parent()).map(PathBuf::from);
        spawn_blocking(move || dir.map(|dir| farspan_state::lock(&dir)).transpose()).await?
    }

    async fn write(&mut self, node: &NodeName, bans: &[ShieldRule]) -> Result<()> {
        let Some(path) = self.path.clone() else { return Ok(()) };
        if self.opened.elapsed() > CLOCK_GRACE {
            self.expired.clear();
        }
        let stored = StoredBans { node: node.clone(), bans: [bans, &self.expired].concat() };
        let write =
            move || farspan_state::write_json(&path, &stored).map(|()| FileStamp::of(&path));
        self.stamp = spawn_blocking(write).await??;
        self.stored = by_key(bans);
        Ok(())
    }

    fn diff(&self, bans: &[ShieldRule], error: String) -> UnsavedBans {
        let in_force = by_key(bans);
        let added = bans.iter().filter(|ban| self.stored.get(&ban.key()) != Some(ban));
        let lifted = self.stored.keys().filter(|key| !in_force.contains_key(key));
        UnsavedBans { added: added.cloned().collect(), lifted: lifted.cloned().collect(), error }
    }
}

impl UnsavedBans {
    pub fn apply(&self, bans: &mut Vec<ShieldRule>) {
        let added = by_key(&self.added);
        bans.retain(|ban| !self.lifted.contains(&ban.key()) && !added.contains_key(&ban.key()));
        bans.extend(added.into_values());
    }
}

impl Shield {
    /// Applies `change` to the bans in force, and tries to store them. It fails only if `change`
    /// does.
    pub(crate) async fn update_bans(
        &self,
        change: impl FnOnce(&mut Vec<ShieldRule>) -> Result<()>,
    ) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        let lock = file.lock().await;
        // A file that has become corrupt is replaced by the bans that this worker knows.
        let _ = self.read_bans(&mut file).await;
        let before: Vec<_> = self.table.lock().bans().cloned().collect();
        let mut bans = before.clone();
        change(&mut bans)?;
        bans.sort_by_key(ShieldRule::key);
        if bans != before {
            let own = bans.iter().filter(|ban| ban.node == self.node);
            let prefixes: HashSet<_> = own.map(|ban| ban.signature.client).collect();
            file.expired.retain(|ban| !prefixes.contains(&ban.signature.client));
            self.edit(|table| table.replace(ShieldRule::is_ban, bans.clone()));
        } else if self.unsaved_bans.lock().is_none() {
            return Ok(());
        }

        file.last_try = Instant::now();
        let written = match lock {
            Ok(_lock) => file.write(&self.node, &bans).await,
            Err(error) => Err(error),
        };
        let unsaved = written.err().map(|error| file.diff(&bans, printable(&format!("{error:#}"))));
        let mut current = self.unsaved_bans.lock();
        match (&*current, &unsaved) {
            (None, Some(UnsavedBans { error, .. })) => {
                warn!("a change of the bans is in force, but a restart would undo it: {error}")
            }
            (Some(_), None) => info!("the bans are stored again"),
            _ => {}
        }
        *current = unsaved;
        Ok(())
    }

    /// Loads what another worker has stored, and retries what this worker could not store.
    pub(crate) async fn sync_bans(&self) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        self.read_bans(&mut file).await?;
        let now = rule::now();
        let revived: Vec<_> = file.expired.extract_if(.., |ban| ban.expires > now).collect();
        let must_retry = self.unsaved_bans.lock().is_some()
            && !self.is_retired()
            && file.last_try.elapsed() >= RETRY_INTERVAL;
        if !revived.is_empty() {
            file.stored.extend(by_key(&revived));
            self.edit(|table| table.replace(|_| false, revived));
        }
        drop(file);
        if must_retry { self.update_bans(|_| Ok(())).await } else { Ok(()) }
    }

    /// Loads the bans from the file, if it has changed.
    pub(crate) async fn read_bans(&self, file: &mut BanFile) -> Result<()> {
        let Some(path) = file.path.clone() else { return Ok(()) };
        let stamp = FileStamp::of(&path);
        if std::mem::replace(&mut file.stamp, stamp) == stamp {
            return Ok(());
        }
        let read = spawn_blocking(move || farspan_state::read_json(&path)).await?;
        let read = read.context("cannot load the bans, which deleting their file would lift")?;
        let Some(StoredBans { node, mut bans }) = read else { return Ok(()) };
        bans.retain(ShieldRule::is_ban);
        bans.iter_mut().filter(|ban| ban.node == node).for_each(|ban| ban.node = self.node.clone());

        let now = rule::now();
        let in_force: BTreeSet<_> = self.table.lock().bans().map(ShieldRule::key).collect();
        let expired =
            bans.extract_if(.., |ban| ban.expires <= now && !in_force.contains(&ban.key()));
        file.expired = expired.filter(|ban| ban.node == self.node).collect();
        file.stored = by_key(&bans);
        {
            let mut unsaved = self.unsaved_bans.lock();
            // The successor has taken over this worker's changes, so its file is authoritative.
            unsaved.take_if(|_| self.is_retired());
            unsaved.iter().for_each(|unsaved| unsaved.apply(&mut bans));
        }
        self.edit(|table| table.replace(ShieldRule::is_ban, bans));
        Ok(())
    }
}

fn by_key(bans: &[ShieldRule]) -> BTreeMap<RuleKey, ShieldRule> {
    bans.iter().map(|ban| (ban.key(), ban.clone())).collect()
}
