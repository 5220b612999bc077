//! Decides whether a precompressed sibling has the content of its file. A sibling that is newer than
//! the file does. An older one may be stale, or may only have been copied first, so the two are then
//! compared, once.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;

use farspan_sys::file::IoMode;
use parking_lot::RwLock;

/// The largest file that is compared, which bounds the wait of its first request.
const MAX_COMPARED: u64 = 64 << 20;
/// Each route has its own cache, which is emptied when it is full.
const MAX_CACHE_ENTRIES: usize = 16_384;
const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum ContentCoding {
    Brotli,
    Zstd,
    Gzip,
}

pub(super) struct OpenedFile {
    pub file: File,
    pub metadata: Metadata,
}

/// The results of earlier comparisons.
#[derive(Default)]
pub(super) struct PrecompressedCache(RwLock<HashMap<VersionPair, bool>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct VersionPair {
    file: FileVersion,
    sibling: FileVersion,
}

/// This changes whenever a file's content may have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    length: u64,
    mtime: (i64, i64),
    /// Unlike `mtime`, this cannot be set by a program.
    ctime: (i64, i64),
}

impl ContentCoding {
    /// The codings, in order of preference.
    pub const ALL: [Self; 3] = [Self::Brotli, Self::Zstd, Self::Gzip];

    /// The name in `Content-Encoding`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Brotli => "br",
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
        }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Brotli => ".br",
            Self::Zstd => ".zst",
            Self::Gzip => ".gz",
        }
    }

    fn decoder(self, file: &File) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Brotli => Box::new(brotli_decompressor::Decompressor::new(file, CHUNK)),
            Self::Zstd => Box::new(zstd::Decoder::new(file)?),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(file)),
        })
    }
}

impl PrecompressedCache {
    /// Whether `sibling` may stand in for `plain`. This fails with `WouldBlock` if the files must
    /// be read and `mode` does not allow that.
    pub fn is_current(
        &self,
        plain: &OpenedFile,
        sibling: &OpenedFile,
        coding: ContentCoding,
        mode: IoMode,
    ) -> io::Result<bool> {
        let pair = VersionPair { file: FileVersion::of(plain), sibling: FileVersion::of(sibling) };
        let looks_current = pair.sibling.mtime >= pair.file.mtime;
        if looks_current && pair.sibling.ctime >= pair.file.ctime {
            return Ok(true);
        } else if pair.file.length > MAX_COMPARED {
            return Ok(looks_current);
        } else if let Some(&is_same) = self.0.read().get(&pair) {
            return Ok(is_same);
        } else if mode == IoMode::NonBlocking {
            return Err(ErrorKind::WouldBlock.into());
        }
        // Requests that arrive during the comparison get the uncompressed file.
        self.insert(pair, false);
        let is_same = has_same_content(&plain.file, &sibling.file, coding).unwrap_or(looks_current);
        self.insert(pair, is_same);
        Ok(is_same)
    }

    fn insert(&self, pair: VersionPair, is_same: bool) {
        let mut entries = self.0.write();
        if entries.len() >= MAX_CACHE_ENTRIES {
            entries.clear();
        }
        entries.insert(pair, is_same);
    }
}

impl FileVersion {
    fn of(OpenedFile { metadata, .. }: &OpenedFile) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            length: metadata.len(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Stops at the first difference, so it decodes little more than the length of `plain`.
fn has_same_content(plain: &File, sibling: &File, coding: ContentCoding) -> io::Result<bool> {
    let mut plain = BufReader::with_capacity(CHUNK, plain);
    let mut decoded = BufReader::with_capacity(CHUNK, coding.decoder(sibling)?);
    loop {
        let expected = plain.fill_buf()?;
        let found = decoded.fill_buf()?;
        let length = expected.len().min(found.len());
        if length == 0 || expected[..length] != found[..length] {
            return Ok(expected.is_empty() && found.is_empty());
        }
        plain.consume(length);
        decoded.consume(length);
    }
}
