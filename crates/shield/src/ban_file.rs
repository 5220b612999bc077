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

use crate::Shield;
use crate::book::{self, Key, Rule};
use crate::lists::Stamp;

/// Between two tries to store what the disk has refused.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long after its start a worker allows for a clock that has yet to be set.
const CLOCK_GRACE: Duration = Duration::from_secs(3600);

/// Whoever holds it may change the bans.
pub(crate) struct BanFile {
    path: Option<PathBuf>,
    /// Of the file as this worker last read or wrote it.
    stamp: Option<Stamp>,
    /// The bans of that file, but for the lapsed ones.
    stored: BTreeMap<Key, Rule>,
    /// This node's bans that had expired when they were read. They return if the clock was ahead.
    lapsed: Vec<Rule>,
    opened: Instant,
    last_try: Instant,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Whose they were, should the node be renamed.
    node: NodeName,
    bans: Vec<Rule>,
}

/// How the bans in force differ from the file, and why.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Unsaved {
    added: Vec<Rule>,
    lifted: BTreeSet<Key>,
    pub error: String,
}

impl BanFile {
    pub fn at(path: Option<PathBuf>) -> Self {
        let opened = Instant::now();
        Self {
            path,
            stamp: None,
            stored: BTreeMap::new(),
            lapsed: Vec::new(),
            opened,
            last_try: opened,
        }
    }

    /// Around an upgrade, two workers may change the file.
    async fn lock(&self) -> Result<Option<File>> {
        let folder = self.path.as_ref().and_then(|path| path.parent()).map(PathBuf::from);
        spawn_blocking(move || folder.map(|folder| farspan_store::lock(&folder)).transpose())
            .await?
    }

    async fn write(&mut self, node: &NodeName, bans: &[Rule]) -> Result<()> {
        let Some(path) = self.path.clone() else { return Ok(()) };
        if self.opened.elapsed() > CLOCK_GRACE {
            self.lapsed.clear();
        }
        let stored = Stored { node: node.clone(), bans: [bans, &self.lapsed].concat() };
        let write = move || farspan_store::write_json(&path, &stored).map(|()| Stamp::of(&path));
        self.stamp = spawn_blocking(write).await??;
        self.stored = by_key(bans);
        Ok(())
    }

    fn compare(&self, bans: &[Rule], error: String) -> Unsaved {
        let in_force = by_key(bans);
        let added = bans.iter().filter(|ban| self.stored.get(&ban.key()) != Some(ban));
        let lifted = self.stored.keys().filter(|key| !in_force.contains_key(key));
        Unsaved { added: added.cloned().collect(), lifted: lifted.cloned().collect(), error }
    }
}

impl Unsaved {
    pub fn apply(&self, bans: &mut Vec<Rule>) {
        let added = by_key(&self.added);
        bans.retain(|ban| !self.lifted.contains(&ban.key()) && !added.contains_key(&ban.key()));
        bans.extend(added.into_values());
    }
}

impl Shield {
    /// Puts a change in force, and stores it if it can. It fails only if `change` does.
    pub(crate) async fn change_bans(
        &self,
        change: impl FnOnce(&mut Vec<Rule>) -> Result<()>,
    ) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        let lock = file.lock().await;
        // A file that has been damaged meanwhile is replaced by what this worker knows.
        let _ = self.read_bans(&mut file).await;
        let before: Vec<_> = self.book.lock().bans().cloned().collect();
        let mut bans = before.clone();
        change(&mut bans)?;
        bans.sort_by_key(Rule::key);
        if bans != before {
            let own = bans.iter().filter(|ban| ban.node == self.node);
            let prefixes: HashSet<_> = own.map(|ban| ban.signature.client).collect();
            file.lapsed.retain(|ban| !prefixes.contains(&ban.signature.client));
            self.edit(|book| book.replace(Rule::is_ban, bans.clone()));
        } else if self.unsaved_bans.lock().is_none() {
            return Ok(());
        }

        file.last_try = Instant::now();
        let written = match lock {
            Ok(_lock) => file.write(&self.node, &bans).await,
            Err(error) => Err(error),
        };
        let unsaved = written.err().map(|why| file.compare(&bans, printable(&format!("{why:#}"))));
        let mut current = self.unsaved_bans.lock();
        match (&*current, &unsaved) {
            (None, Some(Unsaved { error, .. })) => {
                warn!("a change of the bans is in force, but a restart would undo it: {error}")
            }
            (Some(_), None) => info!("the bans are stored again"),
            _ => {}
        }
        *current = unsaved;
        Ok(())
    }

    /// Takes what another worker has stored, and stores what this one could not.
    pub(crate) async fn follow_bans(&self) -> Result<()> {
        let mut file = self.ban_file.lock().await;
        self.read_bans(&mut file).await?;
        let now = book::now();
        let revived: Vec<_> = file.lapsed.extract_if(.., |ban| ban.expires > now).collect();
        let must_retry = self.unsaved_bans.lock().is_some()
            && !self.is_retired()
            && file.last_try.elapsed() >= RETRY_PAUSE;
        if !revived.is_empty() {
            file.stored.extend(by_key(&revived));
            self.edit(|book| book.replace(|_| false, revived));
        }
        drop(file);
        if must_retry { self.change_bans(|_| Ok(())).await } else { Ok(()) }
    }

    /// Takes the bans from the file, if another worker has changed it.
    pub(crate) async fn read_bans(&self, file: &mut BanFile) -> Result<()> {
        let Some(path) = file.path.clone() else { return Ok(()) };
        let stamp = Stamp::of(&path);
        if std::mem::replace(&mut file.stamp, stamp) == stamp {
            return Ok(());
        }
        let read = spawn_blocking(move || farspan_store::read_json(&path)).await?;
        let read = read.context("cannot load the bans, which deleting their file would lift")?;
        let Some(Stored { node, mut bans }) = read else { return Ok(()) };
        bans.retain(Rule::is_ban);
        bans.iter_mut().filter(|ban| ban.node == node).for_each(|ban| ban.node = self.node.clone());

        let now = book::now();
        let in_force: BTreeSet<_> = self.book.lock().bans().map(Rule::key).collect();
        let lapsed =
            bans.extract_if(.., |ban| ban.expires <= now && !in_force.contains(&ban.key()));
        file.lapsed = lapsed.filter(|ban| ban.node == self.node).collect();
        file.stored = by_key(&bans);
        {
            let mut unsaved = self.unsaved_bans.lock();
            // The successor has taken this worker's changes, so its file is the whole truth.
            unsaved.take_if(|_| self.is_retired());
            unsaved.iter().for_each(|unsaved| unsaved.apply(&mut bans));
        }
        self.edit(|book| book.replace(Rule::is_ban, bans));
        Ok(())
    }
}

fn by_key(bans: &[Rule]) -> BTreeMap<Key, Rule> {
    bans.iter().map(|ban| (ban.key(), ban.clone())).collect()
}
