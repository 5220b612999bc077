//! The file that keeps the bans. Each worker follows it, so those that drain obey it too. A change
//! takes effect even if it cannot be stored. The worker then keeps trying, and hands the change to
//! its successor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farspan_model::{NodeName, printable};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::book::{RuleKey, ShieldRule};
use crate::lists::FileStamp;
use crate::{Shield, book};

/// Between two tries to store what the disk has refused.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long after its start a worker allows for a clock that has yet to be set.
const CLOCK_GRACE: Duration = Duration::from_secs(3600);

/// Whoever holds it may change the bans.
pub(crate) struct BanFile {
    path: Option<PathBuf>,
    /// Of the file as this worker last read or wrote it.
    stamp: Option<FileStamp>,
    /// The bans of that file, but for the lapsed ones.
    stored: BTreeMap<RuleKey, ShieldRule>,
    /// This node's bans that had expired when they were read. They return if the clock was ahead.
    expired: Vec<ShieldRule>,
    opened: Instant,
    last_try: Instant,
}

#[derive(Serialize, Deserialize)]
struct StoredBans {
    /// Whose they were, should the node be renamed.
    node: NodeName,
    bans: Vec<ShieldRule>,
}

/// How the bans in force differ from the file, and why.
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

    /// Around an upgrade, two workers may change the file.
    async fn lock(&self) -> Result<Option<File>> {
        let folder = self.path.as_ref().and_then(|path| path.parent()).map(PathBuf::from);
        spawn_blocking(move || folder.map(|folder| farspan_state::lock(&folder)).transpose())
            .await?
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
    /// Puts a change in force, and stores it if it can. It fails only if `change` does.
    pub(crate) async fn update_bans(
        &self,
        change: impl FnOnce(&mut Vec<ShieldRule>) -> Result<()>,
    ) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        let lock = file.lock().await;
        // A file that has been damaged meanwhile is replaced by what this worker knows.
        let _ = self.read_bans(&mut file).await;
        let before: Vec<_> = self.table.lock().bans().cloned().collect();
        let mut bans = before.clone();
        change(&mut bans)?;
        bans.sort_by_key(ShieldRule::key);
        if bans != before {
            let own = bans.iter().filter(|ban| ban.node == self.node);
            let prefixes: HashSet<_> = own.map(|ban| ban.signature.client).collect();
            file.expired.retain(|ban| !prefixes.contains(&ban.signature.client));
            self.edit(|book| book.replace(ShieldRule::is_ban, bans.clone()));
        } else if self.unsaved_bans.lock().is_none() {
            return Ok(());
        }

        file.last_try = Instant::now();
        let written = match lock {
            Ok(_lock) => file.write(&self.node, &bans).await,
            Err(error) => Err(error),
        };
        let unsaved = written.err().map(|why| file.diff(&bans, printable(&format!("{why:#}"))));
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

    /// Takes what another worker has stored, and stores what this one could not.
    pub(crate) async fn sync_bans(&self) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        self.read_bans(&mut file).await?;
        let now = book::now();
        let revived: Vec<_> = file.expired.extract_if(.., |ban| ban.expires > now).collect();
        let must_retry = self.unsaved_bans.lock().is_some()
            && !self.is_retired()
            && file.last_try.elapsed() >= RETRY_INTERVAL;
        if !revived.is_empty() {
            file.stored.extend(by_key(&revived));
            self.edit(|book| book.replace(|_| false, revived));
        }
        drop(file);
        if must_retry { self.update_bans(|_| Ok(())).await } else { Ok(()) }
    }

    /// Takes the bans from the file, if another worker has changed it.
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

        let now = book::now();
        let in_force: BTreeSet<_> = self.table.lock().bans().map(ShieldRule::key).collect();
        let lapsed =
            bans.extract_if(.., |ban| ban.expires <= now && !in_force.contains(&ban.key()));
        file.expired = lapsed.filter(|ban| ban.node == self.node).collect();
        file.stored = by_key(&bans);
        {
            let mut unsaved = self.unsaved_bans.lock();
            // The successor has taken this worker's changes, so its file is the whole truth.
            unsaved.take_if(|_| self.is_retired());
            unsaved.iter().for_each(|unsaved| unsaved.apply(&mut bans));
        }
        self.edit(|book| book.replace(ShieldRule::is_ban, bans));
        Ok(())
    }
}

fn by_key(bans: &[ShieldRule]) -> BTreeMap<RuleKey, ShieldRule> {
    bans.iter().map(|ban| (ban.key(), ban.clone())).collect()
}
