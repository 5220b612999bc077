//! Deletes the records that exceed `retention` or `max_disk`. A marker file says how far deletion
//! has gone, so that a query can report from when its result is complete.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_model::{Field, unix_millis};
use tracing::warn;

use super::compactor::GRACE_PERIOD;
use super::layout::{EVICTED_PREFIX, JOURNAL_DIR, SPOOL_DIR, Segment, TEMP_DIR};
use super::{FlowStore, HOUR, Resolution, StoreLimits, StoreListing, layout};
use crate::parquet_file::ParquetReader;

/// A short `retention` is common where ClickHouse keeps the history, and must not lose records in
/// an outage. A batch of this age is meant for a server that the node has stopped using.
const SPOOL_MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

impl FlowStore {
    /// Deletes expired and obsolete files, and then the oldest segments until the rest fit. Returns
    /// the bytes that remain.
    pub(super) fn evict(&self, limits: StoreLimits, now: SystemTime) -> Result<u64> {
        let _lock = self.lock_exclusive()?;
        let listing = StoreListing::read(&self.dir)?;
        let first_hour = (unix_millis(now) - limits.retention.as_millis() as i64) / HOUR;
        let mut used = self.sweep_partitions(&listing, first_hour)?;
        for batch in layout::list_dir(&self.dir.join(SPOOL_DIR))? {
            if file_age(&batch, now) > Some(SPOOL_MAX_AGE.max(limits.retention)) {
                warn!("removed {}, which ClickHouse has never taken", batch.display());
                fs::remove_file(batch)?
            } else {
                used += file_size(&batch)
            }
        }
        for (dir, max_age) in [(TEMP_DIR, GRACE_PERIOD), (JOURNAL_DIR, limits.retention)] {
            for path in layout::list_dir(&self.dir.join(dir))? {
                if !listing.journals.contains(&path) && file_age(&path, now) > Some(max_age) {
                    fs::remove_file(path)?
                } else {
                    used += file_size(&path)
                }
            }
        }

        let segment_size = |segment: &Segment| {
            Resolution::ALL
                .iter()
                .map(|&resolution| file_size(&segment.path(&self.dir, resolution)))
                .sum::<u64>()
        };
        let (mut evicted, mut kept): (Vec<Segment>, Vec<Segment>) =
            listing.segments.iter().partition(|segment| segment.hour < first_hour);
        used += kept.iter().map(segment_size).sum::<u64>();
        // Commit numbers give the true order, even if the clock was wrong when the records were
        // made.
        kept.sort_by_key(|segment| (segment.last, segment.hour));
        for segment in kept {
            // The last eighth is left for the journals and a merge, until the next eviction.
            if used <= limits.max_disk / 8 * 7 {
                break;
            }
            used = used.saturating_sub(segment_size(&segment));
            evicted.push(segment);
        }

        if let Some(until) = evicted.iter().map(|segment| listing.time_range(segment).end).max() {
            // The marker comes first, in case of a crash. A full disk may accept it only
            // afterwards.
            let marked = self.mark_evicted(&listing, until);
            evicted.iter().try_for_each(|segment| self.remove_segment(segment))?;
            marked.or_else(|_| self.mark_evicted(&listing, until))?;
        }
        Ok(used)
    }

    /// Deletes the files in the partitions that belong to no segment, except damaged ones that have
    /// not expired. Returns the bytes of those that remain.
    fn sweep_partitions(&self, listing: &StoreListing, first_hour: i64) -> io::Result<u64> {
        let files = |segment: &Segment| {
            Resolution::ALL.map(|resolution| segment.path(&self.dir, resolution))
        };
        let live_files: HashSet<_> = listing.segments.iter().flat_map(files).collect();
        let mut used = 0;
        for resolution in Resolution::ALL {
            for layout::Partition { hour, path: partition } in
                layout::partitions(&self.dir, resolution)?
            {
                for path in layout::list_dir(&partition)? {
                    if live_files.contains(&path) {
                        continue;
                    }
                    if hour < first_hour
                        || path.extension().is_some_and(|extension| extension == "parquet")
                    {
                        fs::remove_file(path)?
                    } else {
                        used += file_size(&path)
                    }
                }
                // This fails unless the directory is empty.
                let _ = fs::remove_dir(partition);
            }
        }
        Ok(used)
    }

    /// The time is stored in the name of an empty file, which needs no free disk block.
    fn mark_evicted(&self, listing: &StoreListing, until: i64) -> io::Result<()> {
        let path = |until: i64| self.dir.join(format!("{EVICTED_PREFIX}{until}"));
        match listing.evicted_until {
            Some(previous) => fs::rename(path(previous), path(until.max(previous)))?,
            None => drop(File::create(path(until))?),
        }
        File::open(&self.dir)?.sync_all()
    }
}

impl StoreListing {
    /// Returns the time from which the store has every record, or `None` if none was deleted.
    pub(crate) fn complete_since(&self) -> Option<i64> {
        let oldest = self.segments.first();
        match self.evicted_until {
            // Records that a wrong clock dated far ahead must not keep this time in the future.
            Some(until) => {
                Some(until.min(oldest.map_or(until, |segment| (segment.hour + 1) * HOUR)))
            }
            // Format 1.0 has no marker, but a missing first commit shows a deletion.
            None if self.segments.iter().chain(&self.obsolete).all(|segment| segment.first > 1) => {
                oldest.map(|segment| self.time_range(segment).start)
            }
            None => None,
        }
    }

    /// Returns when the flows of `segment` ended, or its whole hour if the file cannot be read.
    fn time_range(&self, segment: &Segment) -> std::ops::Range<i64> {
        let read = || {
            let reader =
                ParquetReader::open_file(&segment.path(&self.dir, Resolution::Full)).ok()?;
            (0..reader.row_groups())
                .filter_map(|group| reader.min_max(group, Field::EndedAt))
                .map(|times| *times.start()..times.end().saturating_add(1))
                .reduce(|all, times| all.start.min(times.start)..all.end.max(times.end))
        };
        read().unwrap_or(segment.hour * HOUR..(segment.hour + 1) * HOUR)
    }
}

fn file_age(path: &Path, now: SystemTime) -> Option<Duration> {
    now.duration_since(fs::metadata(path).ok()?.modified().ok()?).ok()
}

pub(super) fn file_size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
