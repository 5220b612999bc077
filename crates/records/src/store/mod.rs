//! The flow store. `docs/records.md` has its layout.
//!
//! Each worker appends to a journal of its own. A closed journal is sealed into a segment for each
//! hour that it covers, and an hour's small segments are merged. No index is kept, since the names
//! tell all:
//!
//! - A segment exists once its file of full resolution does. Its samples are put in place first.
//! - One whose range of commits lies inside another's has been merged into that, and does not count.
//! - While `N.sealing` exists, that journal counts, and the segments of commit N do not.
//!
//! So a crash at any point leaves each record counted once. Readers share a lock on the folder, and
//! whoever renames or removes files has it alone.

mod clock;
mod draft;
mod eviction;
mod journal;
mod keeper;
mod layout;
mod migration;
mod spool;
#[cfg(test)]
mod tests;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub(crate) use clock::RetentionClock;
pub use journal::Journal;
pub(crate) use journal::frames;
pub use layout::Resolution;
pub(crate) use layout::{HOUR, Listing, Segment};
pub(crate) use migration::Migration;
pub(crate) use spool::{Batch, Spool};

/// How long the keeper waits for queries to end before it holds up new ones, and then again before it gives up.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
}

#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub retention: Duration,
    pub max_disk: u64,
}

impl Store {
    /// Nothing is read or made yet.
    pub fn within(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("flows") }
    }

    pub fn exists(&self) -> bool {
        !self.folder.try_exists().is_ok_and(|exists| !exists)
    }

    /// No file comes or goes while the lock is held.
    pub(crate) fn read(&self) -> Result<(File, Listing)> {
        let read = || {
            let lock = File::open(&self.folder)?;
            // It queues behind a keeper that has waited long.
            self.gate().map(|gate| gate.lock_shared()).transpose()?;
            lock.lock_shared()?;
            anyhow::Ok((lock, Listing::of(&self.folder)?))
        };
        read().with_context(|| format!("cannot read the flow store in {}", self.folder.display()))
    }

    /// It fails if a reader stays, since a suspended one would otherwise hold up all later queries.
    fn lock_alone(&self) -> Result<File> {
        let lock = File::open(&self.folder)?;
        if !lock_patiently(&lock) {
            let gate = self.gate();
            ensure!(
                gate.iter().all(lock_patiently) && lock_patiently(&lock),
                "a long query or another program holds the lock on the flow store"
            );
        }
        Ok(lock)
    }

    /// The right to merge, rewrite and evict, unless another worker has it.
    fn take_turn(&self) -> Result<Option<File>> {
        let turn = File::open(self.room(layout::DRAFTS)?)?;
        Ok(turn.try_lock().is_ok().then_some(turn))
    }

    /// The kernel lets new readers pass one who waits for a lock, so queries that overlap would keep
    /// the keeper out for ever. They must first pass this second lock.
    fn gate(&self) -> Option<File> {
        File::open(self.folder.join(layout::JOURNALS)).ok()
    }

    /// A folder inside the store, which is made if it is missing.
    fn room(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.folder.join(path);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(folder)
    }
}

/// Returns whether it has got an exclusive lock within [`PATIENCE`].
fn lock_patiently(file: &File) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}
