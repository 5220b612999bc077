//! Seals journals into segments, and merges small segments. Any worker may do either. The new files
//! are written first, and the store is locked only to rename them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_model::{Field, unix_millis};
use tempfile::NamedTempFile;

use super::layout::{JOURNAL_DIR, Segment, quarantine, remove_if_present};
use super::segment_writer::SegmentWriter;
use super::{FlowStore, HOUR, JournalFrames, Resolution, StoreLimits, StoreListing};
use crate::RecordBatch;
use crate::parquet_file::{ParquetReader, ParquetSource, UnsupportedVersion};

/// A merge of this many rows takes a few seconds.
const MAX_ROWS: u64 = 4 << 20;
/// The assumed size of a row, which keeps a merged segment to a small part of `max_disk`.
const ROW_BYTES: u64 = 40;
/// The segments of the current hour are merged only in runs of at least this many.
const MIN_MERGE_SEGMENTS: usize = 12;
/// Few records arrive this long after their hour, and a temporary file this old is abandoned.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(300);

impl FlowStore {
    /// Seals every journal that has no writer.
    pub fn seal(&self) -> Result<()> {
        let journals = self.list()?.journals;
        let seal = |path: &PathBuf| {
            self.seal_one(path).with_context(|| format!("cannot seal {}", path.display()))
        };
        journals.iter().map(seal).fold(Ok(()), Result::and)
    }

    /// Evicts, seals and merges as of `now`. Returns the store's size in bytes, or `None` if
    /// another worker is compacting.
    pub fn compact(&self, limits: StoreLimits, now: SystemTime) -> Result<Option<u64>> {
        let Some(_compaction_lock) = self.try_lock_compaction()? else { return Ok(None) };
        // Eviction also runs first, since it may free the space that the other steps need.
        let evict = || {
            self.evict(limits, now).with_context(|| format!("cannot tidy {}", self.dir.display()))
        };
        evict()?;
        // A step that fails does not stop the later ones.
        let mut result = self.seal();
        let segments = self.list()?.segments;
        for hour in segments.chunk_by(|one, next| one.hour == next.hour) {
            let is_over = (hour[0].hour + 1) * HOUR < unix_millis(now - GRACE_PERIOD);
            for run in merge_runs(hour, is_over, MAX_ROWS.min(limits.max_disk / 16 / ROW_BYTES)) {
                let merged = self.merge(run);
                result = result.and(
                    merged.with_context(|| format!("cannot merge files in {}", self.dir.display())),
                );
            }
        }
        result.and(evict()).map(Some)
    }

    fn seal_one(&self, path: &Path) -> Result<()> {
        let Ok(file) = File::open(path) else { return Ok(()) };
        // The previous holder of the lock may have sealed the journal.
        if file.try_lock().is_err() || !path.exists() {
            return Ok(());
        }
        let JournalFrames { frames, is_damaged } = JournalFrames::read(&file)?;
        let mut writers = BTreeMap::new();
        for frame in frames {
            let reader = ParquetReader::open(ParquetSource::Memory(frame))?;
            for group in 0..reader.row_groups() {
                for (hour, batch) in split_by_hour(reader.read_all(group)?) {
                    let writer = match writers.entry(hour) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => entry.insert(SegmentWriter::new(self)?),
                    };
                    writer.push(batch)?;
                }
            }
        }
        let finished = writers
            .into_iter()
            .map(|(hour, writer)| Ok((hour, writer.rows, writer.finish()?)))
            .collect::<Result<Vec<_>>>()?;
        let _lock = self.lock_exclusive()?;
        let listing = StoreListing::read(&self.dir)?;
        listing.obsolete.iter().try_for_each(|segment| self.remove_segment(segment))?;
        let commit = listing.last_commit + 1;
        let journals = self.ensure_dir(JOURNAL_DIR)?;
        let sealing = journals.join(format!("{commit}.sealing"));
        fs::rename(path, &sealing)?;
        File::open(&journals)?.sync_all()?;
        finished.into_iter().try_for_each(|(hour, rows, files)| {
            self.commit_segment(Segment { hour, first: commit, last: commit, rows }, files)
        })?;
        match is_damaged {
            true => quarantine(&sealing, "its other records have been kept")?,
            false => fs::remove_file(sealing)?,
        }
        Ok(File::open(journals)?.sync_all()?)
    }

    fn merge(&self, run: &[Segment]) -> Result<()> {
        let mut writer = SegmentWriter::new(self)?;
        for segment in run {
            let path = segment.path(&self.dir, Resolution::Full);
            let reader = match ParquetReader::open_file(&path) {
                Ok(reader) => reader,
                Err(error) => return self.quarantine_if_corrupt(&path, error),
            };
            for group in 0..reader.row_groups() {
                match reader.read_all(group) {
                    Ok(batch) => writer.push(batch)?,
                    Err(error) => return self.quarantine_if_corrupt(&path, error),
                }
            }
        }
        let merged = Segment { last: run[run.len() - 1].last, rows: writer.rows, ..run[0] };
        let files = writer.finish()?;
        let _lock = self.lock_exclusive()?;
        self.commit_segment(merged, files)?;
        run.iter().try_for_each(|segment| self.remove_segment(segment))
    }

    fn quarantine_if_corrupt(&self, path: &Path, error: anyhow::Error) -> Result<()> {
        if error.is::<UnsupportedVersion>() || error.is::<io::Error>() {
            return Err(error.context(path.display().to_string()));
        }
        let _lock = self.lock_exclusive()?;
        Ok(quarantine(path, &format!("{error:#}"))?)
    }

    /// Moves a segment's files into place. The file of full resolution goes last, since it commits
    /// them.
    pub(super) fn commit_segment(&self, segment: Segment, files: Vec<NamedTempFile>) -> Result<()> {
        for (file, resolution) in files.into_iter().zip(Resolution::ALL).rev() {
            let partition = self.ensure_dir(segment.partition(resolution))?;
            file.persist(segment.path(&self.dir, resolution))?;
            partition.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())?;
        }
        Ok(())
    }

    pub(super) fn remove_segment(&self, segment: &Segment) -> Result<()> {
        for resolution in Resolution::ALL {
            remove_if_present(&segment.path(&self.dir, resolution))?;
        }
        Ok(())
    }
}

/// Splits `batch` by the hour in which its flows ended.
fn split_by_hour(batch: RecordBatch) -> BTreeMap<i64, RecordBatch> {
    let mut hours = BTreeMap::<_, Vec<_>>::new();
    for row in 0..batch.rows {
        hours.entry(batch.number(Field::EndedAt, row) / HOUR).or_default().push(row);
    }
    match hours.keys().next() {
        Some(&hour) if hours.len() == 1 => [(hour, batch)].into(),
        _ => hours.into_iter().map(|(hour, rows)| (hour, batch.take_rows(&rows))).collect(),
    }
}

/// Returns the runs of one hour's `segments` to merge, each of at most `max_rows`. Until the hour
/// is over, only segments that were never merged take part, so a row is written at most three
/// times.
fn merge_runs(segments: &[Segment], is_over: bool, max_rows: u64) -> Vec<&[Segment]> {
    let mut runs = Vec::new();
    let mut rest = segments;
    while !rest.is_empty() {
        let mut rows = 0;
        let fits = |segment: &&Segment| {
            rows += segment.rows;
            rows <= max_rows
                && segment.rows <= max_rows / 4
                && (is_over || segment.first == segment.last)
        };
        let (run, after) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        if run.len() >= if is_over { 2 } else { MIN_MERGE_SEGMENTS } {
            runs.push(run);
        }
        rest = after;
    }
    runs
}
