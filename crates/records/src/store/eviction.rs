//! Removing what is past `retention` or `max_disk`. The store notes how far it has removed records,
//! so that a query can say from when its answer is complete.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_model::Field;
use tracing::warn;

use super::compactor::GRACE_PERIOD;
use super::layout::{EVICTED_PREFIX, JOURNAL_DIR, SPOOL_DIR, StoreSegment, TEMP_DIR};
use super::{FlowStore, HOUR, Resolution, StoreLimits, StoreListing, layout};
use crate::columns::ParquetReader;
use crate::unix_millis;

/// A short `retention` is usual where ClickHouse keeps the history, and must not lose records in an
/// outage. A batch this old is for a server that the node has stopped using.
const SPOOL_MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

impl FlowStore {
    /// Removes what is past `retention` and what does not count, and then the oldest until the rest
    /// fits. Returns the bytes that are left.
    pub(super) fn evict(&self, bounds: StoreLimits, now: SystemTime) -> Result<u64> {
        let _lock = self.lock_exclusive()?;
        let listing = StoreListing::read(&self.dir)?;
        let first_hour = (unix_millis(now) - bounds.retention.as_millis() as i64) / HOUR;
        let mut used = self.sweep_partitions(&listing, first_hour)?;
        for batch in layout::list_dir(&self.dir.join(SPOOL_DIR))? {
            if file_age(&batch, now) > Some(SPOOL_MAX_AGE.max(bounds.retention)) {
                warn!("removed {}, which ClickHouse has never taken", batch.display());
                fs::remove_file(batch)?
            } else {
                used += file_size(&batch)
            }
        }
        for (folder, life) in [(TEMP_DIR, GRACE_PERIOD), (JOURNAL_DIR, bounds.retention)] {
            for path in layout::list_dir(&self.dir.join(folder))? {
                if !listing.journals.contains(&path) && file_age(&path, now) > Some(life) {
                    fs::remove_file(path)?
                } else {
                    used += file_size(&path)
                }
            }
        }

        let segment_size = |segment: &StoreSegment| {
            Resolution::ALL.iter().map(|&it| file_size(&segment.path(&self.dir, it))).sum::<u64>()
        };
        let (mut evicted, mut kept): (Vec<StoreSegment>, Vec<StoreSegment>) =
            listing.segments.iter().partition(|segment| segment.hour < first_hour);
        used += kept.iter().map(segment_size).sum::<u64>();
        // Commits tell the true order, whatever the clock showed when the records were made.
        kept.sort_by_key(|segment| (segment.last, segment.hour));
        for segment in kept {
            // What is left free is for the journals and a merge, until the next time.
            if used <= bounds.max_disk / 8 * 7 {
                break;
            }
            used = used.saturating_sub(segment_size(&segment));
            evicted.push(segment);
        }

        if let Some(until) = evicted.iter().map(|segment| listing.time_range(segment).end).max() {
            // The note comes first, in case of a crash. A full disk may take it only afterwards.
            let noted = self.mark_evicted(&listing, until);
            evicted.iter().try_for_each(|segment| self.remove_segment(segment))?;
            noted.or_else(|_| self.mark_evicted(&listing, until))?;
        }
        Ok(used)
    }

    /// Removes the files in the hours' folders that belong to no segment, but for damaged ones that
    /// have yet to expire. Returns the bytes of those that stay.
    fn sweep_partitions(&self, listing: &StoreListing, first_hour: i64) -> io::Result<u64> {
        let files = |segment: &StoreSegment| Resolution::ALL.map(|it| segment.path(&self.dir, it));
        let of_segments: HashSet<_> = listing.segments.iter().flat_map(files).collect();
        let mut used = 0;
        for resolution in Resolution::ALL {
            for (hour, partition) in layout::partitions(&self.dir, resolution)? {
                for path in layout::list_dir(&partition)? {
                    if of_segments.contains(&path) {
                        continue;
                    }
                    if hour < first_hour || path.extension().is_some_and(|it| it == "parquet") {
                        fs::remove_file(path)?
                    } else {
                        used += file_size(&path)
                    }
                }
                // This fails unless the folder is empty.
                let _ = fs::remove_dir(partition);
            }
        }
        Ok(used)
    }

    /// The time is in the name of an empty file, which needs no free block.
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
    /// The time from which no record has been removed, if any has.
    pub(crate) fn complete_since(&self) -> Option<i64> {
        let oldest = self.segments.first();
        match self.evicted_until {
            // Records that a wrong clock has dated far ahead must not put the time there for good.
            Some(until) => Some(until.min(oldest.map_or(until, |it| (it.hour + 1) * HOUR))),
            // Format 1.0 has no note, but the lack of the first commit shows a removal.
            None if self.segments.iter().chain(&self.obsolete).all(|it| it.first > 1) => {
                oldest.map(|segment| self.time_range(segment).start)
            }
            None => None,
        }
    }

    /// When the flows of `segment` ended. That is its whole hour if its file does not tell.
    fn time_range(&self, segment: &StoreSegment) -> std::ops::Range<i64> {
        let read = || {
            let table =
                ParquetReader::open_file(&segment.path(&self.dir, Resolution::Full)).ok()?;
            let spans =
                (0..table.row_groups()).filter_map(|group| table.min_max(group, Field::EndedAt));
            let times: Vec<_> = spans.flatten().collect();
            Some(*times.iter().min()?..times.iter().max()?.saturating_add(1))
        };
        read().unwrap_or(segment.hour * HOUR..(segment.hour + 1) * HOUR)
    }
}

fn file_age(path: &Path, now: SystemTime) -> Option<Duration> {
    now.duration_since(fs::metadata(path).ok()?.modified().ok()?).ok()
}

pub(super) fn file_size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |it| it.len())
}
