//! A journal is a run of frames, each a length, a CRC32c and a small Parquet file. Its writer has
//! it locked, so whoever can lock it may seal it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};

use super::layout::JOURNAL_DIR;
use super::{FlowStore, StoreLimits};
use crate::columns::{ParquetCodec, ROW_GROUP_SIZE};
use crate::{RecordBatch, columns};

/// How long a record may stay in a journal, where other programs cannot read it.
const MAX_AGE: Duration = Duration::from_secs(60);

/// Between two syncs. A loss of power costs the records of this time, and of one more write.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it closes it.
pub struct Journal {
    file: File,
    length: u64,
    rows: usize,
    opened: Instant,
    synced_length: u64,
    last_sync: Instant,
}

impl Journal {
    pub fn open(store: &FlowStore) -> Result<Self> {
        let folder = store.ensure_dir(JOURNAL_DIR)?;
        // It gets its name only once it is locked.
        let draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.as_file().lock()?;
        let file = draft.persist(folder.join(format!("{:016x}.journal", fastrand::u64(..))))?;
        folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
        let opened = Instant::now();
        Ok(Self { file, length: 0, rows: 0, opened, synced_length: 0, last_sync: opened })
    }

    /// Adds all of `block`, or none of it.
    pub fn append(&mut self, block: &RecordBatch) -> Result<()> {
        let table = columns::encode(block.clone(), ParquetCodec::Uncompressed)?;
        let frame = [
            &(table.len() as u32).to_le_bytes()[..],
            &crc32c::crc32c(&table).to_le_bytes(),
            &table,
        ]
        .concat();
        self.file
            .write_all_at(&frame, self.length)
            .inspect_err(|_| _ = self.file.set_len(self.length))?;
        (self.length, self.rows) = (self.length + frame.len() as u64, self.rows + block.rows);
        Ok(())
    }

    /// Waits until the disk has all that was appended.
    pub fn sync(&mut self) -> Result<()> {
        if self.synced_length < self.length {
            self.last_sync = Instant::now();
            self.file.sync_data()?;
            self.synced_length = self.length;
        }
        Ok(())
    }

    pub fn is_sync_due(&self) -> bool {
        self.last_sync.elapsed() >= SYNC_INTERVAL
    }

    /// Whether it should be closed, and sealed.
    pub fn should_rotate(&self, bounds: StoreLimits) -> bool {
        self.rows >= ROW_GROUP_SIZE
            || self.length >= bounds.max_disk / 16
            || self.opened.elapsed() >= MAX_AGE
    }
}

/// The whole frames of a journal, and whether any was damaged. One that is cut short at the end is
/// being written, or was when its writer died.
pub(crate) fn read_frames(mut file: &File) -> Result<(Vec<Bytes>, bool)> {
    let mut all = Vec::new();
    let mut frames = Vec::new();
    let mut is_damaged = false;
    file.read_to_end(&mut all).context("cannot read it")?;
    let mut rest = Bytes::from(all);
    while let (Ok(length), Ok(checksum)) = (rest.try_get_u32_le(), rest.try_get_u32_le()) {
        let Some(frame) = (length as usize <= rest.len()).then(|| rest.split_to(length as usize))
        else {
            // Only a whole frame ends like a Parquet file.
            return Ok((frames, is_damaged || rest.len() > 4 && rest.ends_with(b"PAR1")));
        };
        if length > 0 && crc32c::crc32c(&frame) == checksum {
            frames.push(frame)
        } else {
            is_damaged = true
        }
    }
    Ok((frames, is_damaged))
}
