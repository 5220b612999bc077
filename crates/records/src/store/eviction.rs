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

use super::keeper::SETTLED;
use super::layout::{self, DRAFTS, EVICTED, JOURNALS, SPOOL, Segment};
use super::{Bounds, HOUR, Listing, Resolution, Store};
use crate::columns::Table;
use crate::unix_millis;

/// A short `retention` is usual where ClickHouse keeps the history, and must not lose records in an
/// outage. A batch this old is for a server that the node has stopped using.
const SPOOL_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);

impl Store {
    /// Removes what is past `retention` and what does not count, and then the oldest until the rest
    /// fits. Returns the bytes that are left.
    pub(super) fn evict(&self, bounds: Bounds, now: SystemTime) -> Result<u64> {
        let _lock = self.lock_alone()?;
        let listing = Listing::of(&self.folder)?;
        let first_hour = (unix_millis(now) - bounds.retention.as_millis() as i64) / HOUR;
        let mut used = self.sweep_partitions(&listing, first_hour)?;
        for batch in layout::entries(&self.folder.join(SPOOL))? {
            if age(&batch, now) > Some(SPOOL_LIFE.max(bounds.retention)) {
                warn!("removed {}, which ClickHouse has never taken", batch.display());
                fs::remove_file(batch)?
            } else {
                used += size(&batch)
            }
        }
        for (folder, life) in [(DRAFTS, SETTLED), (JOURNALS, bounds.retention)] {
            for path in layout::entries(&self.folder.join(folder))? {
                if !listing.journals.contains(&path) && age(&path, now) > Some(life) {
                    fs::remove_file(path)?
                } else {
                    used += size(&path)
                }
            }
        }

        let segment_size = |segment: &Segment| {
            Resolution::ALL.iter().map(|&it| size(&segment.path(&self.folder, it))).sum::<u64>()
        };
        let (mut evicted, mut kept): (Vec<Segment>, Vec<Segment>) =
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

        if let Some(until) = evicted.iter().map(|segment| listing.period_of(segment).end).max() {
            // The note comes first, in case of a crash. A full disk may take it only afterwards.
            let noted = self.note_eviction(&listing, until);
            evicted.iter().try_for_each(|segment| self.remove(segment))?;
            noted.or_else(|_| self.note_eviction(&listing, until))?;
        }
        Ok(used)
    }

    /// Removes the files in the hours' folders that belong to no segment, but for damaged ones that
    /// have yet to expire. Returns the bytes of those that stay.
    fn sweep_partitions(&self, listing: &Listing, first_hour: i64) -> io::Result<u64> {
        let files = |segment: &Segment| Resolution::ALL.map(|it| segment.path(&self.folder, it));
        let of_segments: HashSet<_> = listing.segments.iter().flat_map(files).collect();
        let mut used = 0;
        for resolution in Resolution::ALL {
            for (hour, partition) in layout::partitions(&self.folder, resolution)? {
                for path in layout::entries(&partition)? {
                    if of_segments.contains(&path) {
                        continue;
                    }
                    if hour < first_hour || path.extension().is_some_and(|it| it == "parquet") {
                        fs::remove_file(path)?
                    } else {
                        used += size(&path)
                    }
                }
                // This fails unless the folder is empty.
                let _ = fs::remove_dir(partition);
            }
        }
        Ok(used)
    }

    /// The time is in the name of an empty file, which needs no free block.
    fn note_eviction(&self, listing: &Listing, until: i64) -> io::Result<()> {
        let path = |until: i64| self.folder.join(format!("{EVICTED}{until}"));
        match listing.evicted_until {
            Some(earlier) => fs::rename(path(earlier), path(until.max(earlier)))?,
            None => drop(File::create(path(until))?),
        }
        File::open(&self.folder)?.sync_all()
    }
}

impl Listing {
    /// The time from which no record has been removed, if any has.
    pub(crate) fn complete_since(&self) -> Option<i64> {
        let oldest = self.segments.first();
        match self.evicted_until {
            // Records that a wrong clock has dated far ahead must not put the time there for good.
            Some(until) => Some(until.min(oldest.map_or(until, |it| (it.hour + 1) * HOUR))),
            // Format 1.0 has no note, but the lack of the first commit shows a removal.
            None if self.segments.iter().chain(&self.void).all(|it| it.first > 1) => {
                oldest.map(|segment| self.period_of(segment).start)
            }
            None => None,
        }
    }

    /// When the flows of `segment` ended. That is its whole hour if its file does not tell.
    fn period_of(&self, segment: &Segment) -> std::ops::Range<i64> {
        let read = || {
            let table = Table::open_file(&segment.path(&self.folder, Resolution::Full)).ok()?;
            let spans = (0..table.groups()).filter_map(|group| table.span(group, Field::EndedAt));
            let times: Vec<_> = spans.flatten().collect();
            Some(*times.iter().min()?..times.iter().max()?.saturating_add(1))
        };
        read().unwrap_or(segment.hour * HOUR..(segment.hour + 1) * HOUR)
    }
}

fn age(path: &Path, now: SystemTime) -> Option<Duration> {
    now.duration_since(fs::metadata(path).ok()?.modified().ok()?).ok()
}

pub(super) fn size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |it| it.len())
}
