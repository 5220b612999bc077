//! The flow store. `docs/records.md` describes its layout.
//!
//! Each worker appends to its own journal. A closed journal is sealed into one segment for each
//! hour that it covers, and an hour's small segments are merged. There is no index, since the file
//! names say which files are live:
//!
//! - A segment exists once its file of full resolution does. Its samples are put in place first.
//! - A segment whose range of commits lies inside another's has been merged, and is obsolete.
//! - While `N.sealing` exists, that journal is live, and the segments of commit N are obsolete.
//!
//! A crash at any point therefore leaves each record counted once. Readers take a shared lock on
//! the directory, and renaming or deleting files takes an exclusive one.

mod clock;
mod compactor;
mod eviction;
mod journal;
mod layout;
mod migration;
mod scan;
mod segment_writer;
mod spool;
#[cfg(test)]
mod tests;
mod writer;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use journal::Journal;
use journal::JournalFrames;
pub(crate) use layout::HOUR;
pub use layout::Resolution;
use layout::{Segment, StoreListing};
pub(crate) use spool::{ExportBatch, Spool};
pub(crate) use writer::StoreWriter;

/// The compactor waits this long for queries to end. It then blocks new ones, and waits as long
/// again.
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
    /// This does not touch the disk.
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("flows") }
    }

    pub fn exists(&self) -> bool {
        !self.dir.try_exists().is_ok_and(|exists| !exists)
    }

    fn list(&self) -> Result<StoreListing> {
        self.lock_shared().map(|(_lock, listing)| listing)
    }

    /// Returns the lock and the store's files, which do not change while the lock is held.
    fn lock_shared(&self) -> Result<(File, StoreListing)> {
        let read = || {
            let lock = File::open(&self.dir)?;
            // A reader queues behind a compactor that has already waited for long.
            self.turnstile().map(|turnstile| turnstile.lock_shared()).transpose()?;
            lock.lock_shared()?;
            anyhow::Ok((lock, StoreListing::read(&self.dir)?))
        };
        read().with_context(|| format!("cannot read the flow store in {}", self.dir.display()))
    }

    /// Fails if a reader keeps its lock, since a suspended one would otherwise block all later
    /// queries.
    fn lock_exclusive(&self) -> Result<File> {
        let lock = File::open(&self.dir)?;
        if !lock_with_timeout(&lock) {
            let turnstile = self.turnstile();
            ensure!(
                turnstile.iter().all(lock_with_timeout) && lock_with_timeout(&lock),
                "a long query or another program holds the lock on the flow store"
            );
        }
        Ok(lock)
    }

    /// Returns the lock for merging, migrating and evicting, unless another worker holds it.
    fn try_lock_compaction(&self) -> Result<Option<File>> {
        let lock = File::open(self.ensure_dir(layout::TEMP_DIR)?)?;
        Ok(lock.try_lock().is_ok().then_some(lock))
    }

    /// `flock` lets new readers overtake a waiting writer, so overlapping queries could starve the
    /// compactor. Readers must pass this second lock first.
    fn turnstile(&self) -> Option<File> {
        File::open(self.dir.join(layout::JOURNAL_DIR)).ok()
    }

    /// Returns the full path of a directory inside the store, and creates it if it is missing.
    fn ensure_dir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let dir = self.dir.join(path);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        Ok(dir)
    }
}

/// Returns whether an exclusive lock was taken within [`LOCK_TIMEOUT`].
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
