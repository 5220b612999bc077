//! The names of the store's files, and which of them count.

use std::cmp::Reverse;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tracing::warn;

use crate::{from_unix_millis, unix_millis};

/// In milliseconds.
pub(crate) const HOUR: i64 = 3_600_000;
pub(super) const JOURNAL_DIR: &str = "journal";
pub(super) const TEMP_DIR: &str = "drafts";
pub(super) const SPOOL_DIR: &str = "spool";
/// Starts the name of an empty file. A time follows, before which records have been removed.
pub(super) const EVICTED_PREFIX: &str = "evicted-until-";
const DAMAGED_EXTENSION: &str = "damaged";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Full,
    Tenth,
    Hundredth,
}

/// The records that ended in one hour and came with a range of commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StoreSegment {
    /// Since 1970.
    pub hour: i64,
    pub first: u64,
    pub last: u64,
    pub rows: u64,
}

pub(crate) struct StoreListing {
    pub dir: PathBuf,
    /// The oldest first.
    pub segments: Vec<StoreSegment>,
    /// What a crash has left, and does not count.
    pub obsolete: Vec<StoreSegment>,
    pub journals: Vec<PathBuf>,
    /// The files that have been set aside, each with the time in which its flows may have ended.
    pub damaged: Vec<(PathBuf, Range<i64>)>,
    pub last_commit: u64,
    pub evicted_until: Option<i64>,
}

impl Resolution {
    pub const ALL: [Self; 3] = [Self::Full, Self::Tenth, Self::Hundredth];

    /// The share of the records that it has.
    pub fn fraction(self) -> f64 {
        [1.0, 0.1, 0.01][self as usize]
    }

    pub(super) fn dir_name(self) -> &'static str {
        ["full", "10pct", "1pct"][self as usize]
    }
}

impl StoreSegment {
    /// Within the store.
    pub fn partition(&self, resolution: Resolution) -> PathBuf {
        let hour =
            humantime::format_rfc3339_seconds(from_unix_millis(self.hour * HOUR)).to_string();
        [resolution.dir_name(), &format!("hour={}", &hour[..13])].iter().collect()
    }

    pub fn path(&self, store: &Path, resolution: Resolution) -> PathBuf {
        store
            .join(self.partition(resolution))
            .join(format!("{}-{}-{}.parquet", self.first, self.last, self.rows))
    }

    fn parse(hour: i64, path: &Path) -> Option<Self> {
        let mut numbers = path
            .file_name()?
            .to_str()?
            .strip_suffix(".parquet")?
            .split('-')
            .map(|number| number.parse().ok());
        Some(Self { hour, first: numbers.next()??, last: numbers.next()??, rows: numbers.next()?? })
    }
}

impl StoreListing {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let mut journals = list_dir(&folder.join(JOURNAL_DIR))?;
        let mut damaged: Vec<_> = journals
            .extract_if(.., |path| is_quarantined(path))
            .filter_map(|path| {
                let written = unix_millis(fs::metadata(&path).ok()?.modified().ok()?);
                Some((path, written - HOUR..written + 1))
            })
            .collect();
        journals
            .retain(|path| path.extension().is_some_and(|it| it == "journal" || it == "sealing"));
        let sealing: Vec<u64> = journals.iter().filter_map(|path| parse_commit(path)).collect();
        let mut all = Vec::new();
        for (hour, partition) in partitions(folder, Resolution::Full)? {
            for path in list_dir(&partition)? {
                all.extend(StoreSegment::parse(hour, &path));
                if is_quarantined(&path) {
                    damaged.push((path, hour * HOUR..(hour + 1) * HOUR));
                }
            }
        }
        all.sort_by_key(|segment| (segment.hour, segment.first, Reverse(segment.last)));
        let last_commit = all
            .iter()
            .map(|segment| segment.last)
            .chain(sealing.iter().copied())
            .max()
            .unwrap_or(0);
        let mut listing = Self {
            dir: folder.into(),
            segments: Vec::new(),
            obsolete: Vec::new(),
            journals,
            damaged,
            last_commit,
            evicted_until: list_dir(folder)?
                .iter()
                .filter_map(|path| parse_eviction_marker(path))
                .max(),
        };
        for segment in all {
            let is_merged = listing
                .segments
                .last()
                .is_some_and(|wider| wider.hour == segment.hour && wider.last >= segment.last);
            if is_merged || sealing.contains(&segment.last) {
                listing.obsolete.push(segment)
            } else {
                listing.segments.push(segment)
            }
        }
        Ok(listing)
    }
}

/// Of a journal that was being sealed.
fn parse_commit(journal: &Path) -> Option<u64> {
    journal.file_name()?.to_str()?.strip_suffix(".sealing")?.parse().ok()
}

fn parse_eviction_marker(note: &Path) -> Option<i64> {
    note.file_name()?.to_str()?.strip_prefix(EVICTED_PREFIX)?.parse().ok()
}

pub(super) fn quarantine(path: &Path, why: &str) -> io::Result<()> {
    let aside = path.with_extension(DAMAGED_EXTENSION);
    warn!("a file of the flow store is damaged, and is now {}: {why}", aside.display());
    fs::rename(path, aside)
}

fn is_quarantined(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == DAMAGED_EXTENSION)
}

pub(super) fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Each hour's folder.
pub(super) fn partitions(store: &Path, resolution: Resolution) -> io::Result<Vec<(i64, PathBuf)>> {
    let hour = |path: &Path| {
        crate::proto::filter::parse_time(&format!(
            "{}:00",
            path.file_name()?.to_str()?.strip_prefix("hour=")?
        ))
        .ok()
    };
    Ok(list_dir(&store.join(resolution.dir_name()))?
        .into_iter()
        .filter_map(|path| Some((hour(&path)? / HOUR, path)))
        .collect())
}

/// A folder that is missing is empty.
pub(super) fn list_dir(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
