//! Sealing and merging. Any worker may do each; the files are written first, and the
//! store is locked only to rename them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_model::Field;
use tempfile::NamedTempFile;

use super::draft::SegmentWriter;
use super::layout::{JOURNAL_DIR, StoreSegment, quarantine, remove_if_present};
use super::{FlowStore, HOUR, Resolution, StoreLimits, StoreListing, read_frames};
use crate::columns::{ParquetReader, ParquetSource, UnsupportedVersion};
use crate::unix_millis;

/// A merge yields at most this many rows, which takes some seconds.
const MAX_ROWS: u64 = 4 << 20;
/// What a row is taken to need, to keep a segment to a small part of `max_disk`.
const ROW_BYTES: u64 = 40;
/// While an hour lasts, its segments are merged in runs of this many.
const MIN_MERGE_SEGMENTS: usize = 12;
/// After this, few more records come for an hour that has ended. A draft so old has been abandoned.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(300);

impl FlowStore {
    /// Seals every journal that has no writer.
    pub fn seal(&self) -> Result<()> {
        let journals = self.lock_shared()?.1.journals;
        let seal = |path: &PathBuf| {
            self.seal_one(path).with_context(|| format!("cannot seal {}", path.display()))
        };
        journals.iter().map(seal).fold(Ok(()), Result::and)
    }

    /// Evicts, seals and merges, as at `now`. Returns the bytes that the store then takes, unless
    /// another worker is at it.
    pub fn compact(&self, bounds: StoreLimits, now: SystemTime) -> Result<Option<u64>> {
        let Some(_turn) = self.try_lock_compaction()? else { return Ok(None) };
        // Evicting comes first as well, since it may make the room that the rest needs.
        let evict = || {
            self.evict(bounds, now).with_context(|| format!("cannot tidy {}", self.dir.display()))
        };
        evict()?;
        // What fails does not hold up the rest.
        let mut outcome = self.seal();
        let segments = self.lock_shared()?.1.segments;
        for hour in segments.chunk_by(|one, next| one.hour == next.hour) {
            let is_over = (hour[0].hour + 1) * HOUR < unix_millis(now - GRACE_PERIOD);
            for run in merge_runs(hour, is_over, MAX_ROWS.min(bounds.max_disk / 16 / ROW_BYTES)) {
                outcome = outcome.and(
                    self.merge(run)
                        .with_context(|| format!("cannot merge files in {}", self.dir.display())),
                );
            }
        }
        outcome.and(evict()).map(Some)
    }

    fn seal_one(&self, path: &Path) -> Result<()> {
        let Ok(file) = File::open(path) else { return Ok(()) };
        // Whoever had the lock before may have sealed it.
        if file.try_lock().is_err() || !path.exists() {
            return Ok(());
        }
        let (frames, is_damaged) = read_frames(&file)?;
        let mut drafts = BTreeMap::new();
        for frame in frames {
            let table = ParquetReader::open(ParquetSource::Memory(frame))?;
            for block in (0..table.row_groups()).map(|group| table.read_all(group)) {
                let block = block?;
                let mut by_hour = BTreeMap::<_, Vec<_>>::new();
                (0..block.rows).for_each(|row| {
                    by_hour.entry(block.number(Field::EndedAt, row) / HOUR).or_default().push(row)
                });
                let mut whole = Some(block);
                for (hour, rows) in by_hour {
                    let part = whole
                        .take_if(|block| block.rows == rows.len())
                        .or_else(|| whole.as_ref().map(|block| block.take_rows(&rows)));
                    let draft = match drafts.entry(hour) {
                        Entry::Occupied(draft) => draft.into_mut(),
                        Entry::Vacant(place) => place.insert(SegmentWriter::new(self)?),
                    };
                    part.into_iter().try_for_each(|part| draft.push(part))?;
                }
            }
        }
        let drafts = drafts
            .into_iter()
            .map(|(hour, draft)| Ok((hour, draft.rows, draft.finish()?)))
            .collect::<Result<Vec<_>>>()?;
        let _lock = self.lock_exclusive()?;
        let listing = StoreListing::read(&self.dir)?;
        listing.obsolete.iter().try_for_each(|segment| self.remove_segment(segment))?;
        let commit = listing.last_commit + 1;
        let journals = self.ensure_dir(JOURNAL_DIR)?;
        let sealing = journals.join(format!("{commit}.sealing"));
        fs::rename(path, &sealing)?;
        File::open(&journals)?.sync_all()?;
        drafts.into_iter().try_for_each(|(hour, rows, files)| {
            self.commit_segment(StoreSegment { hour, first: commit, last: commit, rows }, files)
        })?;
        match is_damaged {
            true => quarantine(&sealing, "its other records have been kept")?,
            false => fs::remove_file(sealing)?,
        }
        Ok(File::open(journals)?.sync_all()?)
    }

    fn merge(&self, run: &[StoreSegment]) -> Result<()> {
        let mut draft = SegmentWriter::new(self)?;
        for segment in run {
            let path = segment.path(&self.dir, Resolution::Full);
            let table = match ParquetReader::open_file(&path) {
                Ok(table) => table,
                Err(error) => return self.quarantine_if_corrupt(&path, error),
            };
            for group in 0..table.row_groups() {
                match table.read_all(group) {
                    Ok(block) => draft.push(block)?,
                    Err(error) => return self.quarantine_if_corrupt(&path, error),
                }
            }
        }
        let merged = StoreSegment { last: run[run.len() - 1].last, rows: draft.rows, ..run[0] };
        let files = draft.finish()?;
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

    pub(super) fn commit_segment(
        &self,
        segment: StoreSegment,
        files: Vec<NamedTempFile>,
    ) -> Result<()> {
        for (file, resolution) in files.into_iter().zip(Resolution::ALL).rev() {
            let partition = self.ensure_dir(segment.partition(resolution))?;
            file.persist(segment.path(&self.dir, resolution))?;
            partition.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
        }
        Ok(())
    }

    pub(super) fn remove_segment(&self, segment: &StoreSegment) -> Result<()> {
        for resolution in Resolution::ALL {
            remove_if_present(&segment.path(&self.dir, resolution))?;
        }
        Ok(())
    }
}

/// The runs of one hour's `segments` that are to be merged, each of at most `most` rows. While the
/// hour lasts, only segments that have not been merged yet take part, so a row is written three times.
fn merge_runs(segments: &[StoreSegment], is_over: bool, most: u64) -> Vec<&[StoreSegment]> {
    let mut runs = Vec::new();
    let mut rest = segments;
    while !rest.is_empty() {
        let mut rows = 0;
        let fits = |segment: &&StoreSegment| {
            rows += segment.rows;
            rows <= most && segment.rows <= most / 4 && (is_over || segment.first == segment.last)
        };
        let run;
        (run, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        runs.extend((run.len() >= if is_over { 2 } else { MIN_MERGE_SEGMENTS }).then_some(run));
    }
    runs
}
