//! The block lists in `deny_files`. A file that is missing, empty or much smaller does not replace
//! its last good version. A cached copy in the state directory keeps that version across a restart.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tracing::{info, warn};

use crate::proto::feed::{BadLine, FeedParser};
use crate::proto::prefixes::{PrefixList, PrefixSet};

/// The limit for all lists together.
const MAX_PREFIXES: usize = 20_000_000;
const MAX_FILE: u64 = 2 << 30;
/// This many bad lines of a file are reported, and the rest are only counted.
const MAX_REPORTED_LINES: usize = 10;
/// A list of this size may not lose over half at once. A smaller one is probably edited by hand.
const SHRINK_CHECK_MIN: usize = 100;
/// A cached copy starts with this, followed by its count of prefixes in ten digits.
const CACHE_HEADER: &str = "# farspan's copy of a list, format 1, prefixes: ";

#[derive(Clone, Default)]
pub(crate) struct BlockLists {
    files: Vec<BlockList>,
    pub set: Arc<PrefixSet>,
    cache_dir: Option<PathBuf>,
    /// Nothing is cached or logged.
    is_read_only: bool,
}

#[derive(Clone)]
struct BlockList {
    path: PathBuf,
    /// The file as it was at the last attempt to read it.
    stamp: Option<FileStamp>,
    prefixes: Arc<PrefixList>,
    status: ListStatus,
}

/// Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ListStatus {
    pub file: String,
    /// The prefixes in force.
    pub prefixes: usize,
    pub bad_lines: usize,
    /// A message for each of the first few bad lines.
    pub warnings: Vec<String>,
    /// Why an earlier version of the file is in force.
    pub error: Option<String>,
}

/// The metadata that shows whether a file has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    inode: u64,
    size: u64,
    ctime: i64,
    ctime_nsec: i64,
}

#[derive(Default)]
struct ParsedList {
    prefixes: PrefixList,
    bad_lines: usize,
    reported: Vec<BadLine>,
    /// The last line has no line ending.
    is_truncated: bool,
}

impl FileStamp {
    pub fn of(path: &Path) -> Option<Self> {
        let file = farspan_sandbox::metadata(path).ok()?;
        Some(Self {
            inode: file.ino(),
            size: file.size(),
            ctime: file.ctime(),
            ctime_nsec: file.ctime_nsec(),
        })
    }
}

impl BlockLists {
    /// Returns an empty set of lists. Without `cache_dir`, no copies are kept.
    pub fn new(cache_dir: Option<PathBuf>) -> Self {
        Self { cache_dir, ..Self::default() }
    }

    /// Returns an empty set of lists that reads the cache but never writes it, for `farspan check`.
    pub fn read_only(cache_dir: PathBuf) -> Self {
        Self { cache_dir: Some(cache_dir), is_read_only: true, ..Self::default() }
    }

    /// Returns a warning if the lists block loopback or private addresses, as bogon lists do.
    pub fn private_range_warning(&self, never_block: &[IpNet]) -> Option<String> {
        let probes =
            [[127, 0, 0, 1], [10, 0, 0, 1], [172, 16, 0, 1], [192, 168, 0, 1]].map(IpAddr::from);
        let ip = probes.into_iter().find(|ip| {
            self.set.contains(*ip) && !never_block.iter().any(|prefix| prefix.contains(ip))
        })?;
        Some(format!(
            "the block lists cover private addresses, such as {ip}; `never_block` in [shield] can let your own in"
        ))
    }

    /// Loads the lists at `paths`, reading only those that have changed. This blocks, and fails
    /// only for a file that has never been good. With `accept`, a list may shrink by any amount.
    pub fn load(&self, paths: &[PathBuf], accept: bool) -> Result<Self> {
        let mut files = Vec::<BlockList>::new();
        let previous = |path: &PathBuf| self.files.iter().find(|list| list.path == *path);
        for (index, path) in paths.iter().enumerate() {
            let count = |list: &BlockList| list.prefixes.count();
            let others = files
                .iter()
                .map(count)
                .chain(paths[index + 1..].iter().filter_map(previous).map(count));
            let max_prefixes = MAX_PREFIXES.saturating_sub(others.sum());
            files.push(match previous(path) {
                Some(list)
                    if list.stamp == FileStamp::of(path)
                        && !(accept && list.status.error.is_some()) =>
                {
                    list.clone()
                }
                previous => self
                    .read(path, previous, max_prefixes, accept)
                    .map_err(|error| anyhow!("the block list {}: {error:#}", path.display()))?,
            });
        }
        let sources = |files: &[BlockList]| {
            files.iter().map(|list| Arc::as_ptr(&list.prefixes)).collect::<Vec<_>>()
        };
        if sources(&files) == sources(&self.files) {
            return Ok(Self { files, ..self.clone() });
        }
        let mut all = PrefixList::default();
        files.iter().for_each(|list| all.append(&list.prefixes));
        Ok(Self { files, set: PrefixSet::new(all).into(), ..self.clone() })
    }

    pub fn status(&self) -> Vec<ListStatus> {
        self.files.iter().map(|list| list.status.clone()).collect()
    }

    /// Returns the current stamps of all files, if any has changed. This call blocks.
    pub(crate) fn changed_stamps(&self) -> Option<Vec<Option<FileStamp>>> {
        let stamps: Vec<_> = self.files.iter().map(|list| FileStamp::of(&list.path)).collect();
        Some(stamps).filter(|stamps| !stamps.iter().eq(self.files.iter().map(|list| &list.stamp)))
    }

    /// Reads one list, and falls back to `previous` or to the cached copy if the file is not good.
    fn read(
        &self,
        path: &Path,
        previous: Option<&BlockList>,
        max_prefixes: usize,
        accept: bool,
    ) -> Result<BlockList> {
        let stamp = FileStamp::of(path);
        let cache = self.cache_path(path);
        let file = path.display().to_string();
        let last_count =
            previous.map(|list| list.prefixes.count()).or_else(|| cached_count(cache.as_ref()?));
        let mut temp = self.temp_file();
        let copy_to_temp = |bytes: &[u8]| {
            if let Some(Ok(file)) = &mut temp
                && let Err(error) = file.write_all(bytes)
            {
                temp = Some(Err(error));
            }
        };
        let checked = parse_file(path, max_prefixes, copy_to_temp).and_then(|parsed| {
            ensure!(
                FileStamp::of(path) == stamp || last_count.is_none(),
                "it changed while it was read"
            );
            parsed.check(last_count.filter(|_| !accept)).map(|()| parsed)
        });
        let error = checked.as_ref().err().map(|error| format!("{error:#}"));
        let parsed = match (checked, previous, &cache) {
            (Ok(parsed), ..) => {
                if let Some((temp, cache)) = temp.zip(cache)
                    && let Err(error) =
                        temp.and_then(|temp| save_cache(temp, parsed.prefixes.count(), &cache))
                {
                    warn!("cannot keep a copy of the block list {file}: {error}");
                }
                parsed
            }
            (Err(_), Some(previous), _) => {
                let status = ListStatus { error, ..previous.status.clone() };
                status.stale_message().inspect(|message| warn!("{message}"));
                return Ok(BlockList { stamp, status, ..previous.clone() });
            }
            (Err(_), None, Some(cache)) if last_count.is_some() => {
                let cached = parse_file(cache, max_prefixes, |_| {})
                    .with_context(|| farspan_state::corrupt_message(cache))?;
                ParsedList { prefixes: cached.prefixes, ..ParsedList::default() }
            }
            (Err(error), ..) => return Err(error),
        };
        let ParsedList { prefixes, bad_lines, reported, .. } = parsed;
        let warnings = reported.iter().map(ToString::to_string).collect();
        let status = ListStatus { file, prefixes: prefixes.count(), bad_lines, warnings, error };
        if !self.is_read_only {
            status
                .stale_message()
                .into_iter()
                .chain(status.messages())
                .for_each(|message| warn!("{message}"));
            info!("the block list {} has {} prefixes", status.file, status.prefixes);
        }
        Ok(BlockList { path: path.into(), stamp, prefixes: prefixes.into(), status })
    }

    fn cache_path(&self, path: &Path) -> Option<PathBuf> {
        let hash =
            digest(&SHA256, path.components().collect::<PathBuf>().as_os_str().as_encoded_bytes());
        let name = format!("{:016x}.txt", u64::from_be_bytes(*hash.as_ref().first_chunk()?));
        Some(self.cache_dir.as_ref()?.join(name))
    }

    /// Deletes the copies of lists that are not configured, and leftover temporary files. This
    /// blocks.
    pub(crate) fn prune_cache(&self) {
        let wanted: Vec<_> =
            self.files.iter().filter_map(|list| self.cache_path(&list.path)).collect();
        let all = self.cache_dir.iter().flat_map(fs::read_dir).flatten().flatten();
        all.filter(|entry| !wanted.contains(&entry.path()))
            .for_each(|entry| _ = fs::remove_file(entry.path()));
    }

    fn temp_file(&self) -> Option<io::Result<NamedTempFile>> {
        self.cache_dir.as_ref().filter(|_| !self.is_read_only).map(|dir| {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            let mut temp = NamedTempFile::new_in(dir)?;
            writeln!(temp, "{CACHE_HEADER}{:010}", 0).map(|()| temp)
        })
    }
}

impl ListStatus {
    pub(crate) fn stale_message(&self) -> Option<String> {
        Some(format!("the block list {} stays as it was: {}", self.file, self.error.as_ref()?))
    }

    /// Returns the warnings about the file's contents.
    pub fn messages(&self) -> impl Iterator<Item = String> {
        let more = self.bad_lines.saturating_sub(self.warnings.len());
        let named = self.warnings.iter().map(|warning| format!("{}, {warning}", self.file));
        let empty = (self.prefixes == 0).then(|| format!("{} has no address", self.file));
        named
            .chain(empty)
            .chain((more > 0).then(|| format!("{} has {more} more bad lines", self.file)))
    }
}

impl ParsedList {
    /// `before` is the count of prefixes in the last good version.
    fn check(&self, before: Option<usize>) -> Result<()> {
        const REMEDY: &str = "if that is meant, run `farspan shield lists --accept`";
        match (self.prefixes.count(), before.unwrap_or(0), self.reported.first()) {
            (0, _, Some(bad)) => bail!("it has no address; {bad}"),
            (0, 1.., _) => bail!("it is empty; {REMEDY}"),
            (now, before @ SHRINK_CHECK_MIN.., _) if 2 * now < before => {
                bail!("it has shrunk from {before} prefixes to {now}; {REMEDY}")
            }
            (now, before @ SHRINK_CHECK_MIN.., _) if now < before && self.is_truncated => {
                bail!("it has shrunk, and ends in the middle of a line; {REMEDY}")
            }
            _ => Ok(()),
        }
    }
}

/// `tee` receives every byte that is read.
fn parse_file(path: &Path, max_prefixes: usize, mut tee: impl FnMut(&[u8])) -> Result<ParsedList> {
    let metadata = farspan_sandbox::metadata(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("it does not exist"),
        _ => error.into(),
    })?;
    ensure!(metadata.is_file(), "it is not a plain file");
    ensure!(metadata.len() <= MAX_FILE, "it is larger than 2 GiB");
    let mut file = farspan_sandbox::open(path)?.take(metadata.len());
    let mut parser = FeedParser::default();
    let mut buffer = vec![0; 64 << 10];
    let mut parsed = ParsedList::default();
    let mut is_start = true;
    let mut last = None;
    let mut take = |item| match item {
        Ok(_) if parsed.prefixes.count() > max_prefixes => {}
        Ok(prefix) => parsed.prefixes.push(prefix),
        Err(bad) => {
            parsed.bad_lines += 1;
            parsed.reported.extend((parsed.bad_lines <= MAX_REPORTED_LINES).then_some(bad));
        }
    };
    while let count @ 1.. = file.read(&mut buffer)? {
        // These are the magic numbers of gzip, zip, Zstandard and xz.
        let magics: [&[u8]; 4] = [b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"];
        ensure!(
            !std::mem::take(&mut is_start) || !magics.iter().any(|magic| buffer.starts_with(magic)),
            "it is compressed or a spreadsheet; save it as plain text"
        );
        parser.push(&buffer[..count], &mut take);
        tee(&buffer[..count]);
        last = buffer[..count].iter().copied().rfind(|&byte| byte != 0).or(last);
    }
    parser.finish(&mut take);
    parsed.is_truncated = !matches!(last, Some(b'\n' | b'\r'));
    ensure!(
        parsed.prefixes.count() <= max_prefixes,
        "the lists would have over {MAX_PREFIXES} prefixes"
    );
    Ok(parsed)
}

fn save_cache(temp: NamedTempFile, count: usize, path: &Path) -> io::Result<()> {
    temp.as_file().write_all_at(format!("{count:010}").as_bytes(), CACHE_HEADER.len() as u64)?;
    temp.as_file().sync_data()?;
    Ok(temp.persist(path).map(drop)?)
}

fn cached_count(cache: &Path) -> Option<usize> {
    let mut header = [0; CACHE_HEADER.len() + 10];
    File::open(cache).ok()?.read_exact(&mut header).ok()?;
    str::from_utf8(&header).ok()?.strip_prefix(CACHE_HEADER)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_shrinks_sharply_keeps_its_last_good_version_until_it_is_accepted() {
        let dir = tempfile::tempdir().unwrap();
        let paths = [dir.path().join("list.txt")];
        let write = |count: u8| {
            let lines: String = (0..count).map(|host| format!("192.0.2.{host}\n")).collect();
            fs::write(&paths[0], lines).unwrap();
        };
        let empty = BlockLists::new(Some(dir.path().join("cache")));
        write(200);
        let running = empty.load(&paths, false).unwrap();
        write(99);
        for lists in [running, empty] {
            let stale = lists.load(&paths, false).unwrap();
            assert!(
                stale.status()[0].error.is_some() && stale.set.contains([192, 0, 2, 199].into())
            );
            let accepted = BlockLists { is_read_only: true, ..stale }.load(&paths, true).unwrap();
            assert_eq!(accepted.status()[0].prefixes, 99);
        }
    }
}
