//! The user that a node runs as, and how root handles that user's files.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

/// This is several times the depth of a state folder.
const MAX_DEPTH: usize = 32;

#[derive(Debug, Clone)]
pub struct SystemUser {
    /// The user's name, or the numeric ID if the machine has no name for it.
    pub name: String,
    pub home: Option<PathBuf>,
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl SystemUser {
    /// Finds a user by name or by numeric ID. An ID needs no account.
    pub fn find(name: &str) -> Result<Self> {
        let uid = name.parse().ok().filter(|&uid| uid != u32::MAX).map(Uid::from_raw);
        let account = uid.map_or_else(|| unistd::User::from_name(name), unistd::User::from_uid);
        let Some(unistd::User { name, uid, gid, dir, .. }) = account.ok().flatten() else {
            let uid = uid.with_context(|| {
                format!("this machine has no user {name}; `useradd --system {name}` makes one")
            })?;
            return Ok(Self::from_ids(uid.as_raw(), uid.as_raw()));
        };
        let groups = unistd::getgrouplist(&CString::new(&*name)?, gid)?;
        Ok(Self { name, home: Some(dir), uid, gid, groups })
    }

    pub fn is_current(&self) -> bool {
        self.uid == unistd::geteuid()
    }

    /// Runs `work` with this user's access to files, on this thread alone.
    pub fn impersonate<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if self.is_current() {
            return Ok(work());
        }
        let own_groups = rustix::process::getgroups()?;
        let groups: Vec<_> =
            self.groups.iter().map(|gid| rustix::fs::Gid::from_raw(gid.as_raw())).collect();
        rustix::thread::set_thread_groups(&groups)?;
        let gid = unistd::setfsgid(self.gid);
        let uid = unistd::setfsuid(self.uid);
        // Only a second call tells whether the first has worked.
        let result = (unistd::setfsuid(self.uid) == self.uid).then(work);
        unistd::setfsuid(uid);
        unistd::setfsgid(gid);
        rustix::thread::set_thread_groups(&own_groups)?;
        result.ok_or(Errno::PERM.into())
    }

    pub fn owns(&self, path: &Path) -> io::Result<bool> {
        Ok(path.metadata()?.uid() == self.uid.as_raw())
    }

    /// Makes this user the owner of the folder at `path`, and recursively of those of its entries
    /// that pass `is_included`. Symbolic links are not followed.
    pub fn chown_tree(&self, path: &Path, is_included: fn(&OsStr) -> bool) -> io::Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let folder = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(self.chown_entry(folder.as_fd(), c".", 0, is_included)?)
    }

    /// Switches to this user permanently. The capabilities stay permitted, for the caller to choose
    /// from.
    pub(crate) fn switch_to(&self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let change = || {
            rustix::thread::set_keep_capabilities(true)?;
            unistd::setgroups(&self.groups)?;
            unistd::setresgid(self.gid, self.gid, self.gid)?;
            unistd::setresuid(self.uid, self.uid, self.uid)?;
            anyhow::Ok(rustix::thread::set_keep_capabilities(false)?)
        };
        change().with_context(|| format!("cannot become the user {}; start as root", self.name))
    }

    fn from_ids(uid: u32, gid: u32) -> Self {
        Self {
            name: uid.to_string(),
            home: None,
            uid: uid.into(),
            gid: gid.into(),
            groups: vec![gid.into()],
        }
    }

    fn chown_entry(
        &self,
        parent: BorrowedFd<'_>,
        name: &CStr,
        depth: usize,
        is_included: fn(&OsStr) -> bool,
    ) -> Result<(), Errno> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entry = rustix::fs::openat(parent, name, flags, Mode::empty())?;
        let stat = rustix::fs::fstat(&entry)?;
        let is_folder = FileType::from_raw_mode(stat.st_mode).is_dir();
        // A file with several hard links is skipped, because its other names may be anywhere.
        if stat.st_uid != self.uid.as_raw() && (is_folder || stat.st_nlink == 1) {
            let uid = rustix::fs::Uid::from_raw(self.uid.as_raw());
            let gid = rustix::fs::Gid::from_raw(self.gid.as_raw());
            rustix::fs::chownat(&entry, c"", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        }
        if is_folder && depth < MAX_DEPTH {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            for child in Dir::new(rustix::fs::openat(&entry, c".", flags, Mode::empty())?)? {
                match child?.file_name() {
                    name if [c".", c".."].contains(&name) => {}
                    name if !is_included(OsStr::from_bytes(name.to_bytes())) => {}
                    name => self.chown_entry(entry.as_fd(), name, depth + 1, |_| true)?,
                }
            }
        }
        Ok(())
    }
}

/// Runs `work` as the owner of `folder`, if the process may switch users. What it writes then
/// belongs to that owner, and a link that the owner has planted gives no new access.
pub fn as_owner_of<T>(folder: &Path, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let may_switch_user = rustix::thread::capabilities(None)?
        .effective
        .contains(rustix::thread::CapabilitySet::SETUID);
    match folder.metadata() {
        Ok(folder) if may_switch_user => {
            SystemUser::from_ids(folder.uid(), folder.gid()).impersonate(work)?
        }
        _ => work(),
    }
}
