//! The names of the store's files, and which of them count.

use std::cmp::Reverse;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::time_of;

/// In milliseconds.
pub(crate) const HOUR: i64 = 3_600_000;
pub(super) const JOURNALS: &str = "journal";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Full,
    Tenth,
    Hundredth,
}

/// The records that ended in one hour and came with a range of commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Segment {
    /// Since 1970.
    pub hour: i64,
    pub first: u64,
    pub last: u64,
    pub rows: u64,
}

pub(crate) struct Listing {
    pub folder: PathBuf,
    /// The oldest first.
    pub segments: Vec<Segment>,
    /// What a crash has left, and does not count.
    pub void: Vec<Segment>,
    pub journals: Vec<PathBuf>,
    pub last_commit: u64,
}

impl Resolution {
    pub const ALL: [Self; 3] = [Self::Full, Self::Tenth, Self::Hundredth];

    /// The share of the records that it has.
    pub fn share(self) -> f64 {
        [1.0, 0.1, 0.01][self as usize]
    }

    pub(super) fn folder(self) -> &'static str {
        ["full", "10pct", "1pct"][self as usize]
    }
}

impl Segment {
    /// Within the store.
    pub fn partition(&self, resolution: Resolution) -> PathBuf {
        let hour = humantime::format_rfc3339_seconds(time_of(self.hour * HOUR)).to_string();
        [resolution.folder(), &format!("hour={}", &hour[..13])].iter().collect()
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

impl Listing {
    pub fn of(folder: &Path) -> io::Result<Self> {
        let mut journals = entries(&folder.join(JOURNALS))?;
        journals
            .retain(|path| path.extension().is_some_and(|it| it == "journal" || it == "sealing"));
        let sealing: Vec<u64> = journals.iter().filter_map(|path| commit_of(path)).collect();
        let mut all = Vec::new();
        for (hour, partition) in partitions(folder, Resolution::Full)? {
            all.extend(entries(&partition)?.iter().filter_map(|path| Segment::parse(hour, path)));
        }
        all.sort_by_key(|segment| (segment.hour, segment.first, Reverse(segment.last)));
        let last_commit = all
            .iter()
            .map(|segment| segment.last)
            .chain(sealing.iter().copied())
            .max()
            .unwrap_or(0);
        let mut listing = Self {
            folder: folder.into(),
            segments: Vec::new(),
            void: Vec::new(),
            journals,
            last_commit,
        };
        for segment in all {
            let is_merged = listing
                .segments
                .last()
                .is_some_and(|wider| wider.hour == segment.hour && wider.last >= segment.last);
            if is_merged || sealing.contains(&segment.last) {
                listing.void.push(segment)
            } else {
                listing.segments.push(segment)
            }
        }
        Ok(listing)
    }
}

/// Of a journal that was being sealed.
fn commit_of(journal: &Path) -> Option<u64> {
    journal.file_name()?.to_str()?.strip_suffix(".sealing")?.parse().ok()
}

/// Each hour's folder.
pub(super) fn partitions(store: &Path, resolution: Resolution) -> io::Result<Vec<(i64, PathBuf)>> {
    let hour = |path: &Path| {
        farspan_wire::filter::time(&format!(
            "{}:00",
            path.file_name()?.to_str()?.strip_prefix("hour=")?
        ))
        .ok()
    };
    Ok(entries(&store.join(resolution.folder()))?
        .into_iter()
        .filter_map(|path| Some((hour(&path)? / HOUR, path)))
        .collect())
}

/// A folder that is missing is empty.
pub(super) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
