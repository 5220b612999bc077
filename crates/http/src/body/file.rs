//! A range of a file as a body. What is in the page cache goes by `sendfile`, or is read on the
//! spot for TLS. The rest is read on a blocking thread, which also makes the kernel read ahead.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{Budget, Channel, FileRange, FileSource, StreamRead};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::file::{self, IoMode};
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use super::BodyStream;

/// TLS encrypts this much at a time, which stays in the CPU's own cache on its way.
const READ_SIZE: usize = 128 << 10;
/// A read from the disk is this large, to be worth a thread and a seek.
const DISK_READ_SIZE: usize = 1 << 20;
/// A smaller body is copied, so that it leaves in one write with its head.
const MIN_SENDFILE: u64 = 16 << 10;
/// How much of the file one look at the page cache covers.
const CACHE_PROBE_SIZE: u64 = 1 << 20;

#[derive(Clone)]
pub struct FileBody {
    pub file: Arc<File>,
    pub range: Range<u64>,
    pub disk_reads: Option<Arc<dyn DiskReadCounter>>,
}

/// Counts the reads that had to wait for a disk.
pub trait DiskReadCounter: Send + Sync {
    fn count_disk_read(&self);
}

pub(super) struct FileStream {
    file: Arc<File>,
    disk_reads: Option<Arc<dyn DiskReadCounter>>,
    budget: Budget,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The part of the file that has not been consumed.
    range: Range<u64>,
    /// The file has been found in the page cache up to this offset.
    cached_until: u64,
    /// The start of `range`, if it has been read.
    buffer: Bytes,
    disk_read: Option<JoinHandle<io::Result<Vec<u8>>>>,
    error: Option<CloseReason>,
}

impl FileStream {
    pub fn new(FileBody { file, range, disk_reads }: FileBody, budget: &Budget) -> Self {
        let state = Mutex::new(State { range, ..State::default() });
        Self { file, disk_reads, budget: budget.clone(), state }
    }

    fn poll_read(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<io::Result<Vec<u8>>> {
        let offset = state.range.start;
        let remaining = state.range.end - offset;
        let size =
            |max| remaining.min(self.budget.allowance(0).clamp(4 << 10, max) as u64) as usize;
        let task = match &mut state.disk_read {
            Some(task) => task,
            None => match file::read(&self.file, offset, size(READ_SIZE), IoMode::NonBlocking) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if let Some(counter) = &self.disk_reads {
                        counter.count_disk_read();
                    }
                    let file = self.file.clone();
                    let size = size(DISK_READ_SIZE);
                    let read = move || file::read(&file, offset, size, IoMode::Blocking);
                    state.disk_read.insert(spawn_blocking(read))
                }
                outcome => return Poll::Ready(outcome),
            },
        };
        let outcome = ready!(Pin::new(task).poll(cx));
        state.disk_read = None;
        Poll::Ready(outcome?)
    }
}

impl BodyStream for FileStream {
    fn as_file_source(&self) -> Option<&dyn FileSource> {
        Some(self)
    }
}

impl Channel for FileStream {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.state.lock().error.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &CloseReason) {}
}

impl StreamRead for FileStream {
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.state.lock();
        if state.range.is_empty() {
            return Poll::Ready(());
        }
        if state.buffer.is_empty() && state.error.is_none() {
            let failure = |detail| CloseCode::IoError.by(Party::Node).with_detail(detail);
            match ready!(self.poll_read(cx, state)) {
                Ok(data) if data.is_empty() => {
                    state.error = Some(failure("the file has shrunk".into()))
                }
                Ok(data) => state.buffer = self.budget.track(data),
                Err(error) => state.error = Some(failure(format!("cannot read the file: {error}"))),
            }
        }
        if state.error.is_some() {
            return Poll::Pending;
        }
        chunks.push(state.buffer.clone());
        Poll::Ready(())
    }

    fn consume(&self, count: usize) {
        let State { range, buffer, .. } = &mut *self.state.lock();
        range.start += count as u64;
        *buffer = buffer.slice(count.min(buffer.len())..);
    }
}

impl FileSource for FileStream {
    fn file_range(&self) -> Option<FileRange<'_>> {
        let State { range, cached_until, buffer, disk_read, .. } = &mut *self.state.lock();
        if !buffer.is_empty() || disk_read.is_some() {
            return None;
        }
        let offset = range.start;
        let probed = (range.end - offset).min(CACHE_PROBE_SIZE);
        if *cached_until <= offset
            && probed >= MIN_SENDFILE
            && file::is_cached(&self.file, offset, probed)
        {
            *cached_until = offset + probed;
        }
        let length = cached_until.saturating_sub(offset) as usize;
        (length > 0).then(|| FileRange { file: &self.file, offset, length })
    }
}
