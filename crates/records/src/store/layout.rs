//! The names of the store's files, and which of those files are live.

use std::cmp::Reverse;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use farspan_model::{from_unix_millis, unix_millis};
use tracing::warn;

use crate::proto::filter::parse_time;

/// An hour in milliseconds.
pub(crate) const HOUR: i64 = 3_600_000;
pub(super) const JOURNAL_DIR: &str = "journal";
pub(super) const TEMP_DIR: &str = "drafts";
pub(super) const SPOOL_DIR: &str = "spool";
/// The eviction marker is an empty file. Its name ends in the time up to which records were
/// deleted.
pub(super) const EVICTED_PREFIX: &str = "evicted-until-";
const DAMAGED_EXTENSION: &str = "damaged";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Full,
    Tenth,
    Hundredth,
}

/// The records that ended in one hour, and were sealed by the commits from `first` to `last`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Segment {
    /// Hours since 1970.
    pub hour: i64,
    pub first: u64,
    pub last: u64,
    pub rows: u64,
}

/// The directory of one hour at one resolution.
pub(super) struct Partition {
    pub hour: i64,
    pub path: PathBuf,
}

/// A file that has been quarantined.
pub(crate) struct DamagedFile {
    pub path: PathBuf,
    /// The time in which its flows may have ended.
    pub period: Range<i64>,
}

pub(crate) struct StoreListing {
    pub dir: PathBuf,
    /// The live segments, oldest first.
    pub segments: Vec<Segment>,
    /// Segments that a crash has left behind, whose records are also elsewhere.
    pub obsolete: Vec<Segment>,
    pub journals: Vec<PathBuf>,
    pub damaged: Vec<DamagedFile>,
    pub last_commit: u64,
    pub evicted_until: Option<i64>,
}

impl Resolution {
    pub const ALL: [Self; 3] = [Self::Full, Self::Tenth, Self::Hundredth];

    /// Returns the share of the records that this resolution keeps.
    pub fn fraction(self) -> f64 {
        [1.0, 0.1, 0.01][self as usize]
    }

    pub(super) fn dir_name(self) -> &'static str {
        ["full", "10pct", "1pct"][self as usize]
    }
}

impl Segment {
    /// Returns the segment's directory, relative to the store.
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
        let name = path.file_name()?.to_str()?.strip_suffix(".parquet")?;
        let mut numbers = name.split('-').map(|number| number.parse().ok());
        Some(Self { hour, first: numbers.next()??, last: numbers.next()??, rows: numbers.next()?? })
    }
}

impl StoreListing {
    pub fn read(dir: &Path) -> io::Result<Self> {
        let mut journals = list_dir(&dir.join(JOURNAL_DIR))?;
        let mut damaged: Vec<_> = journals
            .extract_if(.., |path| is_quarantined(path))
            .filter_map(|path| {
                let written = unix_millis(fs::metadata(&path).ok()?.modified().ok()?);
                Some(DamagedFile { path, period: written - HOUR..written + 1 })
            })
            .collect();
        journals.retain(|path| {
            path.extension().is_some_and(|kind| kind == "journal" || kind == "sealing")
        });
        let sealing: Vec<u64> = journals.iter().filter_map(|path| parse_commit(path)).collect();
        let mut all = Vec::new();
        for Partition { hour, path: partition } in partitions(dir, Resolution::Full)? {
            for path in list_dir(&partition)? {
                all.extend(Segment::parse(hour, &path));
                if is_quarantined(&path) {
                    damaged.push(DamagedFile { path, period: hour * HOUR..(hour + 1) * HOUR });
                }
            }
        }
        all.sort_by_key(|segment| (segment.hour, segment.first, Reverse(segment.last)));
        let commits = all.iter().map(|segment| segment.last).chain(sealing.iter().copied());
        let last_commit = commits.max().unwrap_or(0);
        let mut listing = Self {
            dir: dir.into(),
            segments: Vec::new(),
            obsolete: Vec::new(),
            journals,
            damaged,
            last_commit,
            evicted_until: list_dir(dir)?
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

/// Returns the commit number of a journal that was being sealed.
fn parse_commit(journal: &Path) -> Option<u64> {
    journal.file_name()?.to_str()?.strip_suffix(".sealing")?.parse().ok()
}

fn parse_eviction_marker(marker: &Path) -> Option<i64> {
    marker.file_name()?.to_str()?.strip_prefix(EVICTED_PREFIX)?.parse().ok()
}

pub(super) fn quarantine(path: &Path, reason: &str) -> io::Result<()> {
    let renamed = path.with_extension(DAMAGED_EXTENSION);
    warn!("a file of the flow store is damaged, and is now {}: {reason}", renamed.display());
    fs::rename(path, renamed)
}

fn is_quarantined(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == DAMAGED_EXTENSION)
}

pub(super) fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

pub(super) fn partitions(store: &Path, resolution: Resolution) -> io::Result<Vec<Partition>> {
    let parse = |path: PathBuf| {
        let hour = path.file_name()?.to_str()?.strip_prefix("hour=")?;
        Some(Partition { hour: parse_time(&format!("{hour}:00")).ok()? / HOUR, path })
    };
    Ok(list_dir(&store.join(resolution.dir_name()))?.into_iter().filter_map(parse).collect())
}

/// A missing directory counts as empty.
pub(super) fn list_dir(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
