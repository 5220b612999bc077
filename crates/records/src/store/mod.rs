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
mod compactor;
mod draft;
mod eviction;
mod journal;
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
pub(crate) use journal::read_frames;
pub use layout::Resolution;
pub(crate) use layout::{HOUR, StoreListing, StoreSegment};
pub(crate) use migration::Migration;
pub(crate) use spool::{ExportBatch, Spool};

/// How long the keeper waits for queries to end before it holds up new ones, and then again before it gives up.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct FlowStore {
    dir: PathBuf,
}

#[derive(Debug, Clone, Copy)]
pub struct StoreLimits {
    pub retention: Duration,
    pub max_disk: u64,
}

impl FlowStore {
    /// Nothing is read or made yet.
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("flows") }
    }

    pub fn exists(&self) -> bool {
        !self.dir.try_exists().is_ok_and(|exists| !exists)
    }

    /// No file comes or goes while the lock is held.
    pub(crate) fn lock_shared(&self) -> Result<(File, StoreListing)> {
        let read = || {
            let lock = File::open(&self.dir)?;
            // It queues behind a keeper that has waited long.
            self.turnstile().map(|gate| gate.lock_shared()).transpose()?;
            lock.lock_shared()?;
            anyhow::Ok((lock, StoreListing::read(&self.dir)?))
        };
        read().with_context(|| format!("cannot read the flow store in {}", self.dir.display()))
    }

    /// It fails if a reader stays, since a suspended one would otherwise hold up all later queries.
    fn lock_exclusive(&self) -> Result<File> {
        let lock = File::open(&self.dir)?;
        if !lock_with_timeout(&lock) {
            let gate = self.turnstile();
            ensure!(
                gate.iter().all(lock_with_timeout) && lock_with_timeout(&lock),
                "a long query or another program holds the lock on the flow store"
            );
        }
        Ok(lock)
    }

    /// The right to merge, rewrite and evict, unless another worker has it.
    fn try_lock_compaction(&self) -> Result<Option<File>> {
        let turn = File::open(self.ensure_dir(layout::TEMP_DIR)?)?;
        Ok(turn.try_lock().is_ok().then_some(turn))
    }

    /// The kernel lets new readers pass one who waits for a lock, so queries that overlap would keep
    /// the keeper out for ever. They must first pass this second lock.
    fn turnstile(&self) -> Option<File> {
        File::open(self.dir.join(layout::JOURNAL_DIR)).ok()
    }

    /// A folder inside the store, which is made if it is missing.
    fn ensure_dir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.dir.join(path);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(folder)
    }
}

/// Returns whether it has got an exclusive lock within [`LOCK_TIMEOUT`].
fn lock_with_timeout(file: &File) -> bool {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}
