//! Finds the file that answers a request's path. The kernel keeps every lookup beneath the served
//! folder, and no lookup yields a file from a node's state folder.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farspan_sys::Errno;
use farspan_sys::file::{IoMode, RootDir};

use super::precompressed::{ContentCoding, OpenedFile};
use super::{StaticDir, media_type};

/// Every state folder has one of these, and no other folder does.
const STATE_MARKERS: [&str; 2] = ["workers.lock", "trust.lock"];
/// The files in these subfolders of a state folder are private only by the subfolder's mode.
const STATE_SUBFOLDERS: [&str; 2] = ["flows", "shield"];

/// What a request asks of a folder.
pub(super) struct FileLookup {
    pub dir: Arc<StaticDir>,
    pub path: PathBuf,
    pub is_dir: bool,
    /// Whether the client accepts each of [`ContentCoding::ALL`].
    pub codings: [bool; ContentCoding::ALL.len()],
}

pub(super) struct FoundFile {
    path: PathBuf,
    pub opened: OpenedFile,
    pub media_type: &'static str,
    /// Whether the response depends on `Accept-Encoding`.
    pub varies: bool,
    /// The content coding, if `opened` is a compressed sibling.
    pub encoding: Option<&'static str>,
}

impl FoundFile {
    /// The file's path in the folder, without the extension of a compressed sibling.
    pub fn uncompressed_name(&self) -> &[u8] {
        let name = self.path.strip_prefix(".").unwrap_or(&self.path).as_os_str().as_bytes();
        let plain = |coding: &ContentCoding| name.strip_suffix(coding.extension().as_bytes());
        ContentCoding::ALL.iter().find_map(plain).unwrap_or(name)
    }
}

impl FileLookup {
    /// Fails with `IsADirectory` for a folder that was requested without its trailing slash.
    pub fn find(&self, mode: IoMode) -> io::Result<FoundFile> {
        let files = &self.dir.config;
        // The root is opened for each request, since a deployment may swap it or a link to it.
        let root = RootDir::open(&files.root, mode)?;
        let index = files.index.iter().filter(|_| self.is_dir).map(|name| self.path.join(name));
        // A script or a picture that is missing must not be answered with a page.
        let fallback =
            files.fallback.clone().filter(|_| self.is_dir || self.path.extension().is_none());
        let exact = (!self.is_dir).then(|| self.path.clone());
        for path in exact.into_iter().chain(index).chain(fallback) {
            match open(&root, &path)? {
                Some(opened) if opened.metadata.is_dir() && path == self.path => {
                    return Err(ErrorKind::IsADirectory.into());
                }
                Some(opened)
                    if opened.metadata.is_file() && !is_state_file(&root, &path, &opened)? =>
                {
                    return self.choose_coding(&root, path, opened, mode);
                }
                _ => {}
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    fn choose_coding(
        &self,
        root: &RootDir<'_>,
        path: PathBuf,
        opened: OpenedFile,
        mode: IoMode,
    ) -> io::Result<FoundFile> {
        let media_type = media_type(&path);
        let is_compressed_media =
            ["video/", "audio/", "image/"].iter().any(|kind| media_type.starts_with(kind))
                && media_type != "image/svg+xml";
        let varies = self.dir.config.is_precompressed && !is_compressed_media;
        let found = FoundFile { path, opened, media_type, varies, encoding: None };
        let codings = ContentCoding::ALL.into_iter().zip(self.codings);
        for (coding, _) in codings.filter(|&(_, is_accepted)| is_accepted && varies) {
            let name = OsString::from_iter([found.path.as_os_str(), coding.extension().as_ref()]);
            let sibling = match open(root, name.as_ref()) {
                Ok(Some(sibling)) if sibling.metadata.is_file() => sibling,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                _ => continue,
            };
            if self.dir.precompressed.is_current(&found.opened, &sibling, coding, mode)? {
                return Ok(FoundFile { opened: sibling, encoding: Some(coding.name()), ..found });
            }
        }
        Ok(found)
    }
}

/// Whether the file at `path` is in the state folder of any node. Each file there is private to its
/// owner or is in one of [`STATE_SUBFOLDERS`], so other files cost no further lookup.
fn is_state_file(root: &RootDir<'_>, path: &Path, opened: &OpenedFile) -> io::Result<bool> {
    let is_private = opened.metadata.mode() & 0o044 == 0;
    if !is_private
        && !path.iter().any(|name| STATE_SUBFOLDERS.iter().any(|subfolder| name == *subfolder))
    {
        return Ok(false);
    }
    for folder in path.ancestors().skip(1) {
        for marker in STATE_MARKERS {
            if open(root, &folder.join(marker))?.is_some() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn open(root: &RootDir<'_>, path: &Path) -> io::Result<Option<OpenedFile>> {
    match root.open_file(path).and_then(|file| Ok(OpenedFile { metadata: file.metadata()?, file }))
    {
        Err(error) if is_not_found(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A link that leads out of the folder counts as a missing file.
pub(super) fn is_not_found(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
        || matches!(
            Errno::from_io_error(error),
            Some(Errno::NOTDIR | Errno::XDEV | Errno::LOOP | Errno::NAMETOOLONG | Errno::NXIO)
        )
}
