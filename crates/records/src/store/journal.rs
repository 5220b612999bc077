//! A journal is a sequence of frames, each with a length, a CRC32c and a small Parquet file. Its
//! writer holds a lock on it, so any process that can lock it may seal it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};

use super::layout::JOURNAL_DIR;
use super::{FlowStore, StoreLimits};
use crate::parquet_file::{ParquetCodec, ROW_GROUP_SIZE};
use crate::{RecordBatch, parquet_file};

/// The longest that a record stays in a journal, where other programs cannot read it.
const MAX_AGE: Duration = Duration::from_secs(60);

/// A power failure loses the records of this interval and of one more write.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// An open journal. Dropping it releases the lock.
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
        let dir = store.ensure_dir(JOURNAL_DIR)?;
        // The file gets its name only once it is locked, so that no other worker seals it.
        let temp = tempfile::NamedTempFile::new_in(&dir)?;
        temp.as_file().lock()?;
        let file = temp.persist(dir.join(format!("{:016x}.journal", fastrand::u64(..))))?;
        dir.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())?;
        let opened = Instant::now();
        Ok(Self { file, length: 0, rows: 0, opened, synced_length: 0, last_sync: opened })
    }

    /// Appends all of `batch` or none of it.
    pub fn append(&mut self, batch: &RecordBatch) -> Result<()> {
        let parquet = parquet_file::encode(batch.clone(), ParquetCodec::Uncompressed)?;
        let length = (parquet.len() as u32).to_le_bytes();
        let checksum = crc32c::crc32c(&parquet).to_le_bytes();
        let frame = [&length[..], &checksum, &parquet].concat();
        self.file
            .write_all_at(&frame, self.length)
            .inspect_err(|_| _ = self.file.set_len(self.length))?;
        self.length += frame.len() as u64;
        self.rows += batch.rows;
        Ok(())
    }

    /// Blocks until everything that was appended is on disk.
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

    /// Whether the journal should be closed and sealed.
    pub fn should_rotate(&self, limits: StoreLimits) -> bool {
        self.rows >= ROW_GROUP_SIZE
            || self.length >= limits.max_disk / 16
            || self.opened.elapsed() >= MAX_AGE
    }
}

/// The intact frames of a journal.
pub(super) struct JournalFrames {
    pub frames: Vec<Bytes>,
    /// Some frame was corrupt. A truncated last frame does not count, since it is being written or
    /// was when its writer died.
    pub is_damaged: bool,
}

impl JournalFrames {
    pub fn read(mut file: &File) -> Result<Self> {
        let mut contents = Vec::new();
        file.read_to_end(&mut contents).context("cannot read it")?;
        let mut rest = Bytes::from(contents);
        let mut frames = Vec::new();
        let mut is_damaged = false;
        while let (Ok(length), Ok(checksum)) = (rest.try_get_u32_le(), rest.try_get_u32_le()) {
            if length as usize > rest.len() {
                // Only a whole frame ends with Parquet's magic, so then the length is corrupt.
                is_damaged |= rest.len() > 4 && rest.ends_with(b"PAR1");
                break;
            }
            let frame = rest.split_to(length as usize);
            if length > 0 && crc32c::crc32c(&frame) == checksum {
                frames.push(frame)
            } else {
                is_damaged = true
            }
        }
        Ok(Self { frames, is_damaged })
    }
}
