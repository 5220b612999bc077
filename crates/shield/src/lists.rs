//! The `deny_files`. Each has a last good form, which a missing, empty or sharply shrunken file does
//! not replace. A copy of it in the state folder carries that through a restart.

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

/// In all lists together.
const MAX_PREFIXES: usize = 20_000_000;
const MAX_FILE: u64 = 2 << 30;
/// The bad lines of a file that are named. The rest are counted.
const MAX_REPORTED_LINES: usize = 10;
/// A list of this many prefixes may not lose over half at once. A smaller one is written by hand.
const SHRINK_CHECK_MIN: usize = 100;
/// A copy starts with this, and ten digits for its prefixes.
const CACHE_HEADER: &str = "# farspan's copy of a list, format 1, prefixes: ";

#[derive(Clone, Default)]
pub(crate) struct BlockLists {
    files: Vec<BlockList>,
    pub set: Arc<PrefixSet>,
    cache_dir: Option<PathBuf>,
    /// It writes no copy, and logs nothing.
    is_read_only: bool,
}

#[derive(Clone)]
struct BlockList {
    path: PathBuf,
    /// Of the file as it was last tried.
    stamp: Option<FileStamp>,
    prefixes: Arc<PrefixList>,
    status: ListStatus,
}

/// Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ListStatus {
    pub file: String,
    /// Those in force.
    pub prefixes: usize,
    pub bad_lines: usize,
    /// The first few of those.
    pub warnings: Vec<String>,
    /// Why an earlier form of the file is in force.
    pub error: Option<String>,
}

/// What tells that a file has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp(u64, u64, i64, i64);

#[derive(Default)]
struct ParsedList {
    prefixes: PrefixList,
    bad_lines: usize,
    reported: Vec<BadLine>,
    /// Its last line has no end.
    is_truncated: bool,
}

impl FileStamp {
    pub fn of(path: &Path) -> Option<Self> {
        farspan_sandbox::metadata(path)
            .ok()
            .map(|it| Self(it.ino(), it.size(), it.ctime(), it.ctime_nsec()))
    }
}

impl BlockLists {
    /// None yet. It keeps its copies in that folder, or else writes nothing.
    pub fn new(cache_dir: Option<PathBuf>) -> Self {
        Self { cache_dir, ..Self::default() }
    }

    /// The same, for `check`.
    pub fn read_only(copies: PathBuf) -> Self {
        Self { cache_dir: Some(copies), is_read_only: true, ..Self::default() }
    }

    /// Says so if the lists shut out this machine or its private network, as lists of bogons do.
    pub fn private_range_warning(&self, never_block: &[IpNet]) -> Option<String> {
        let probes =
            [[127, 0, 0, 1], [10, 0, 0, 1], [172, 16, 0, 1], [192, 168, 0, 1]].map(IpAddr::from);
        let ip = probes
            .into_iter()
            .find(|ip| self.set.contains(*ip) && !never_block.iter().any(|it| it.contains(ip)))?;
        Some(format!(
            "the block lists cover private addresses, such as {ip}; `never_block` in [shield] can let your own in"
        ))
    }

    /// The lists at `paths`, of which only those that have changed are read. It blocks, and fails
    /// only for a file that has never been good. With `accept`, one may shrink as it likes.
    pub fn load(&self, paths: &[PathBuf], accept: bool) -> Result<Self> {
        let mut files = Vec::<BlockList>::new();
        let previous = |path: &PathBuf| self.files.iter().find(|list| list.path == *path);
        for (index, path) in paths.iter().enumerate() {
            let count = |list: &BlockList| list.prefixes.count();
            let others = files
                .iter()
                .map(count)
                .chain(paths[index + 1..].iter().filter_map(previous).map(count));
            let room = MAX_PREFIXES.saturating_sub(others.sum());
            files.push(match previous(path) {
                Some(list)
                    if list.stamp == FileStamp::of(path)
                        && !(accept && list.status.error.is_some()) =>
                {
                    list.clone()
                }
                previous => self
                    .read(path, previous, room, accept)
                    .map_err(|why| anyhow!("the block list {}: {why:#}", path.display()))?,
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

    /// How the files stand now, if any has changed. It blocks.
    pub(crate) fn changed_stamps(&self) -> Option<Vec<Option<FileStamp>>> {
        let stamps: Vec<_> = self.files.iter().map(|list| FileStamp::of(&list.path)).collect();
        Some(stamps).filter(|stamps| !stamps.iter().eq(self.files.iter().map(|list| &list.stamp)))
    }

    fn read(
        &self,
        path: &Path,
        previous: Option<&BlockList>,
        room: usize,
        accept: bool,
    ) -> Result<BlockList> {
        let stamp = FileStamp::of(path);
        let copy = self.cache_path(path);
        let file = path.display().to_string();
        let before =
            previous.map(|list| list.prefixes.count()).or_else(|| cached_count(copy.as_ref()?));
        let mut draft = self.temp_file();
        let reading = parse_file(path, room, |bytes| {
            if let Some(Err(error)) =
                draft.as_mut().map(|draft| draft.as_mut().map_or(Ok(()), |it| it.write_all(bytes)))
            {
                draft = Some(Err(error));
            }
        });
        let fit = reading.and_then(|reading| {
            ensure!(
                FileStamp::of(path) == stamp || before.is_none(),
                "it changed while it was read"
            );
            reading.check(before.filter(|_| !accept)).map(|()| reading)
        });
        let (reading, error) = match (fit, previous, &copy) {
            (Ok(reading), ..) => {
                if let Some(Err(error)) = draft
                    .zip(copy)
                    .map(|(draft, copy)| save_cache(draft?, reading.prefixes.count(), &copy))
                {
                    warn!("cannot keep a copy of the block list {file}: {error}");
                }
                (reading, None)
            }
            (Err(why), Some(previous), _) => {
                warn!("the block list {file} stays as it was: {why:#}");
                return Ok(BlockList {
                    stamp,
                    status: ListStatus {
                        error: Some(format!("{why:#}")),
                        ..previous.status.clone()
                    },
                    ..previous.clone()
                });
            }
            (Err(why), None, Some(copy)) if before.is_some() => {
                let reading = parse_file(copy, room, |_| {})
                    .with_context(|| farspan_state::corrupt_message(copy))?;
                (
                    ParsedList { prefixes: reading.prefixes, ..ParsedList::default() },
                    Some(format!("{why:#}")),
                )
            }
            (Err(why), ..) => return Err(why),
        };
        let ParsedList { prefixes, bad_lines, reported, .. } = reading;
        let status = ListStatus {
            file,
            prefixes: prefixes.count(),
            bad_lines,
            warnings: reported.iter().map(ToString::to_string).collect(),
            error,
        };
        if !self.is_read_only {
            status
                .error
                .iter()
                .for_each(|why| warn!("the block list {} stays as it was: {why}", status.file));
            status.messages().for_each(|complaint| warn!("{complaint}"));
            info!("the block list {} has {} prefixes", status.file, status.prefixes);
        }
        Ok(BlockList { path: path.into(), stamp, prefixes: prefixes.into(), status })
    }

    fn cache_path(&self, path: &Path) -> Option<PathBuf> {
        let hash =
            digest(&SHA256, path.components().collect::<PathBuf>().as_os_str().as_encoded_bytes());
        Some(
            self.cache_dir
                .as_ref()?
                .join(format!("{:016x}.txt", u64::from_be_bytes(*hash.as_ref().first_chunk()?))),
        )
    }

    /// Removes the copies of lists that it no longer has, and drafts that a crash has left. It blocks.
    pub(crate) fn prune_cache(&self) {
        let wanted: Vec<_> =
            self.files.iter().filter_map(|list| self.cache_path(&list.path)).collect();
        let all = self.cache_dir.iter().flat_map(fs::read_dir).flatten().flatten();
        all.filter(|entry| !wanted.contains(&entry.path()))
            .for_each(|entry| _ = fs::remove_file(entry.path()));
    }

    fn temp_file(&self) -> Option<io::Result<NamedTempFile>> {
        self.cache_dir.as_ref().filter(|_| !self.is_read_only).map(|folder| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut draft = NamedTempFile::new_in(folder)?;
            writeln!(draft, "{CACHE_HEADER}{:010}", 0).map(|()| draft)
        })
    }
}

impl ListStatus {
    /// Its bad lines, in words.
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
    /// `before` is the count of the last good form.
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

/// `tee` is shown all that is read.
fn parse_file(path: &Path, room: usize, mut tee: impl FnMut(&[u8])) -> Result<ParsedList> {
    let kind = farspan_sandbox::metadata(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("it does not exist"),
        _ => error.into(),
    })?;
    ensure!(kind.is_file(), "it is not a plain file");
    ensure!(kind.len() <= MAX_FILE, "it is larger than 2 GiB");
    let mut file = farspan_sandbox::open(path)?.take(kind.len());
    let mut feed = FeedParser::default();
    let mut buffer = vec![0; 64 << 10];
    let mut reading = ParsedList::default();
    let mut is_start = true;
    let mut last = None;
    let mut take = |item| match item {
        Ok(_) if reading.prefixes.count() > room => {}
        Ok(prefix) => reading.prefixes.push(prefix),
        Err(bad) => {
            reading.bad_lines += 1;
            reading.reported.extend((reading.bad_lines <= MAX_REPORTED_LINES).then_some(bad));
        }
    };
    while let count @ 1.. = file.read(&mut buffer)? {
        let marks: [&[u8]; 4] = [b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"];
        ensure!(
            !std::mem::take(&mut is_start) || !marks.iter().any(|mark| buffer.starts_with(mark)),
            "it is compressed or a spreadsheet; save it as plain text"
        );
        feed.push(&buffer[..count], &mut take);
        tee(&buffer[..count]);
        last = buffer[..count].iter().copied().rfind(|&byte| byte != 0).or(last);
    }
    feed.finish(&mut take);
    reading.is_truncated = !matches!(last, Some(b'\n' | b'\r'));
    ensure!(reading.prefixes.count() <= room, "the lists would have over {MAX_PREFIXES} prefixes");
    Ok(reading)
}

fn save_cache(draft: NamedTempFile, count: usize, path: &Path) -> io::Result<()> {
    draft.as_file().write_all_at(format!("{count:010}").as_bytes(), CACHE_HEADER.len() as u64)?;
    draft.as_file().sync_data()?;
    Ok(draft.persist(path).map(drop)?)
}

fn cached_count(copy: &Path) -> Option<usize> {
    let mut heading = [0; CACHE_HEADER.len() + 10];
    File::open(copy).ok()?.read_exact(&mut heading).ok()?;
    str::from_utf8(&heading).ok()?.strip_prefix(CACHE_HEADER)?.parse().ok()
}
