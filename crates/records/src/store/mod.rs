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

mod journal;
mod keeper;
mod layout;
#[cfg(test)]
mod tests;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
pub use journal::Journal;
pub(crate) use journal::frames;
pub use layout::Resolution;
pub(crate) use layout::{HOUR, Listing, Segment};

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
            lock.lock_shared()?;
            anyhow::Ok((lock, Listing::of(&self.folder)?))
        };
        read().with_context(|| format!("cannot read the flow store in {}", self.folder.display()))
    }

    fn lock_alone(&self) -> Result<File> {
        let lock = File::open(&self.folder)?;
        lock.lock()?;
        Ok(lock)
    }

    /// A folder inside the store, which is made if it is missing.
    fn room(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.folder.join(path);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(folder)
    }
}
