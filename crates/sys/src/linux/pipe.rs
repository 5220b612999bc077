//! A kernel pipe, through which bytes move between sockets without entering user space.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

#[derive(Debug)]
pub struct Pipe {
    read: OwnedFd,
    write: OwnedFd,
    buffered: usize,
}

impl Pipe {
    /// The most that `fs.pipe-max-size` allows an ordinary user by default.
    const CAPACITY: usize = 1 << 20;

    /// Fails when the user's pipes have used up `fs.pipe-user-pages-soft`. The kernel would then
    /// hand out a tiny pipe, which is slower than copying.
    pub fn new() -> io::Result<Self> {
        let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&write, Self::CAPACITY)?;
        Ok(Self { read, write, buffered: 0 })
    }

    /// Returns the write end, which has the higher number of the two descriptors.
    pub fn write_end(&self) -> BorrowedFd<'_> {
        self.write.as_fd()
    }

    /// Returns the number of bytes in the pipe.
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    /// Moves up to `limit` bytes from `socket` into the pipe.
    pub fn fill(&mut self, socket: impl AsFd, limit: usize) -> io::Result<usize> {
        let moved = splice(socket, None, &self.write, None, limit, SpliceFlags::NONBLOCK)?;
        self.buffered += moved;
        Ok(moved)
    }

    /// Moves as many bytes as `socket` takes out of the pipe.
    pub fn drain(&mut self, socket: impl AsFd) -> io::Result<usize> {
        let moved = splice(&self.read, None, socket, None, self.buffered, SpliceFlags::NONBLOCK)?;
        self.buffered -= moved;
        Ok(moved)
    }
}
