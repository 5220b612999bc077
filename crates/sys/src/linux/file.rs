//! Files for a thread that must never wait for a disk. Each call that could has a form that fails
//! with `WouldBlock` instead, and the caller repeats it on a thread that may.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use farspan_sandbox::{OpenRequest, has_broker};
pub use libc::{O_NOCTTY, O_NOFOLLOW, O_NONBLOCK};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// The kernel reads ahead and evicts in runs at least this long.
const PROBE_STEP: u64 = 128 << 10;
const TMPFS_MAGIC: u32 = 0x0102_1994;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IoMode {
    NonBlocking,
    Blocking,
}

/// A folder that no path opened through it can leave, by `..` or by a symbolic link.
pub struct RootDir<'a> {
    path: &'a Path,
    dir: OwnedFd,
    mode: IoMode,
}

impl<'a> RootDir<'a> {
    pub fn open(path: &'a Path, mode: IoMode) -> io::Result<Self> {
        open(CWD, path, OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::empty(), mode)
            .map(|dir| Self { path, dir, mode })
    }

    /// It does not wait for the other end of a pipe.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        match open(
            &self.dir,
            path,
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY,
            within,
            self.mode,
        ) {
            // The folder may be newer than the sandbox.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && has_broker() => {
                match self.mode {
                    IoMode::NonBlocking => Err(io::ErrorKind::WouldBlock.into()),
                    IoMode::Blocking => farspan_sandbox::open_via_broker(
                        error,
                        OpenRequest::Beneath { root: self.path.into(), path: path.into() },
                    ),
                }
            }
            outcome => outcome.map(File::from),
        }
    }
}

/// Returns a short path that is a symbolic link to an open file or folder.
pub fn descriptor_path(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

/// Up to `length` bytes from `offset`. Nothing means the end of the file.
pub fn read(file: &File, offset: u64, length: usize, disk: IoMode) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(length);
    let count = read_into(file, offset, &mut data.spare_capacity_mut()[..length], disk)?;
    // SAFETY: the kernel initialised `count` bytes at the start of the spare capacity.
    unsafe { data.set_len(count) };
    Ok(data)
}

/// Whether these bytes are in memory, as far as a few of them show. `cachestat` and `mincore` would
/// be exact, but answer only to whoever may write the file.
pub fn is_cached(file: &File, offset: u64, length: u64) -> bool {
    let mut probes = (offset..offset + length)
        .step_by(PROBE_STEP as usize)
        .chain([(offset + length).saturating_sub(1)]);
    probes.all(|at| {
        read_into(file, at, &mut [std::mem::MaybeUninit::uninit()], IoMode::NonBlocking)
            .is_ok_and(|count| count == 1)
    })
}

pub fn sendfile(
    socket: impl AsFd,
    file: &File,
    mut offset: u64,
    length: usize,
) -> io::Result<usize> {
    Ok(rustix::fs::sendfile(socket, file, Some(&mut offset), length)?)
}

fn read_into(
    file: &File,
    offset: u64,
    space: &mut [std::mem::MaybeUninit<u8>],
    disk: IoMode,
) -> io::Result<usize> {
    let buffer = libc::iovec { iov_base: space.as_mut_ptr().cast(), iov_len: space.len() };
    let flags = if disk == IoMode::NonBlocking { libc::RWF_NOWAIT } else { 0 };
    // SAFETY: the one buffer describes `space`, which the kernel only writes.
    let count = unsafe { libc::preadv2(file.as_raw_fd(), &buffer, 1, offset as _, flags) };
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        // Its file system cannot tell, which for one in memory makes no difference.
        Err(error)
            if disk == IoMode::NonBlocking
                && Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) =>
        {
            match rustix::fs::fstatfs(file)?.f_type as u32 {
                TMPFS_MAGIC => read_into(file, offset, space, IoMode::Blocking),
                _ => Err(io::ErrorKind::WouldBlock.into()),
            }
        }
        // Linux 5.9 and 5.10 can say this before the end (readv(2), BUGS). Only a read that may wait tells.
        Ok(0) if disk == IoMode::NonBlocking => Err(io::ErrorKind::WouldBlock.into()),
        outcome => outcome,
    }
}

fn open(
    from: impl AsFd,
    path: &Path,
    flags: OFlags,
    mut resolve: ResolveFlags,
    disk: IoMode,
) -> io::Result<OwnedFd> {
    resolve.set(ResolveFlags::CACHED, disk == IoMode::NonBlocking);
    match openat2(from, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
        // Before Linux 5.12.
        Err(Errno::INVAL) if disk == IoMode::NonBlocking => Err(io::ErrorKind::WouldBlock.into()),
        outcome => Ok(outcome?),
    }
}
