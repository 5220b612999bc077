//! File access for a thread that must never wait for a disk. With [`IoMode::NonBlocking`], a call
//! that would wait fails with `WouldBlock`, and the caller repeats it on a thread that may block.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use farspan_sandbox::{OpenRequest, has_broker};
pub use libc::{O_NOCTTY, O_NOFOLLOW, O_NONBLOCK};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// The kernel reads ahead and evicts in runs at least this long, so one probe stands for a run.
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

    /// Opens a file for reading. If it is a FIFO, this does not wait for a writer.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        match open(&self.dir, path, flags, resolve, self.mode) {
            // The sandbox hides a folder that was created after the process entered it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && has_broker() => {
                if self.mode == IoMode::NonBlocking {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                let request = OpenRequest::Beneath { root: self.path.into(), path: path.into() };
                farspan_sandbox::open_via_broker(error, request)
            }
            result => result.map(File::from),
        }
    }
}

/// Returns a short path that is a symbolic link to an open file or folder.
pub fn descriptor_path(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

/// Reads up to `length` bytes at `offset`. The result is empty at the end of the file.
pub fn read(file: &File, offset: u64, length: usize, mode: IoMode) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(length);
    let count = read_into(file, offset, &mut data.spare_capacity_mut()[..length], mode)?;
    // SAFETY: the kernel initialised `count` bytes at the start of the spare capacity.
    unsafe { data.set_len(count) };
    Ok(data)
}

/// Whether a range is in the page cache, going by a few probes. `cachestat` and `mincore` would be
/// exact, but they answer only a process that may write the file.
pub fn is_cached(file: &File, offset: u64, length: u64) -> bool {
    let mut probes = (offset..offset + length)
        .step_by(PROBE_STEP as usize)
        .chain([(offset + length).saturating_sub(1)]);
    probes.all(|probe| {
        read_into(file, probe, &mut [MaybeUninit::uninit()], IoMode::NonBlocking)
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
    space: &mut [MaybeUninit<u8>],
    mode: IoMode,
) -> io::Result<usize> {
    let buffer = libc::iovec { iov_base: space.as_mut_ptr().cast(), iov_len: space.len() };
    let flags = if mode == IoMode::NonBlocking { libc::RWF_NOWAIT } else { 0 };
    // SAFETY: the one buffer describes `space`, which the kernel only writes.
    let count = unsafe { libc::preadv2(file.as_raw_fd(), &buffer, 1, offset as _, flags) };
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        // The file system does not support `RWF_NOWAIT`, which is harmless if it is in memory.
        Err(error)
            if mode == IoMode::NonBlocking
                && Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) =>
        {
            match rustix::fs::fstatfs(file)?.f_type as u32 {
                TMPFS_MAGIC => read_into(file, offset, space, IoMode::Blocking),
                _ => Err(io::ErrorKind::WouldBlock.into()),
            }
        }
        // Linux 5.9 and 5.10 can return zero before the end of the file (readv(2), BUGS), so only a
        // blocking read can tell.
        Ok(0) if mode == IoMode::NonBlocking => Err(io::ErrorKind::WouldBlock.into()),
        result => result,
    }
}

fn open(
    dir: impl AsFd,
    path: &Path,
    flags: OFlags,
    mut resolve: ResolveFlags,
    mode: IoMode,
) -> io::Result<OwnedFd> {
    resolve.set(ResolveFlags::CACHED, mode == IoMode::NonBlocking);
    match openat2(dir, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
        // Kernels before 5.12 do not know `RESOLVE_CACHED`.
        Err(Errno::INVAL) if mode == IoMode::NonBlocking => Err(io::ErrorKind::WouldBlock.into()),
        result => Ok(result?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leaves_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("root");
        std::fs::create_dir(&root).unwrap();
        std::fs::write(root.join("page"), "hello").unwrap();
        std::fs::write(folder.path().join("outside"), "").unwrap();
        std::os::unix::fs::symlink("../outside", root.join("link")).unwrap();
        let root = RootDir::open(&root, IoMode::Blocking).unwrap();
        let page = root.open_file("page".as_ref()).unwrap();
        assert_eq!(read(&page, 1, 100, IoMode::Blocking).unwrap(), b"ello");
        for path in ["../outside", "link", "/dev/null"] {
            let error = root.open_file(path.as_ref()).unwrap_err();
            assert_eq!(Errno::from_io_error(&error), Some(Errno::XDEV), "{path}");
        }
    }
}
