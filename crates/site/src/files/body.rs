//! A range of a file as a stream end. What is in memory goes by `sendfile`, or is read on the spot
//! for TLS. What is not is read on another thread, which also has the kernel read ahead.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    Budget, Channel, FileRange, FileSource, StreamChannel, StreamRead, StreamWrite,
};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::file;
use farspan_sys::file::IoMode;
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::counts::{SiteCounter, SiteCounters};

/// What TLS encrypts in one turn, which stays in the core's own cache on its way.
const READ_SIZE: usize = 128 << 10;
/// Enough to be worth a thread and a seek.
const COLD_READ_SIZE: usize = 1 << 20;
/// Below this, the body goes out in one write with its head.
const MIN_SENDFILE: u64 = 16 << 10;
/// What is found to be in memory at once.
const CACHE_PROBE_SIZE: u64 = 1 << 20;

pub(super) struct FileBody {
    file: Arc<File>,
    budget: Budget,
    counters: Arc<SiteCounters>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What has yet to be handed on.
    range: Range<u64>,
    /// Up to here, it has been found in memory.
    cached_until: u64,
    /// The start of that, if it has been read.
    buffer: Bytes,
    pending_read: Option<JoinHandle<io::Result<Vec<u8>>>>,
    error: Option<CloseReason>,
}

impl FileBody {
    pub fn new(
        file: File,
        range: Range<u64>,
        budget: &Budget,
        counters: &Arc<SiteCounters>,
    ) -> Self {
        Self {
            file: file.into(),
            budget: budget.clone(),
            counters: counters.clone(),
            state: State { range, ..State::default() }.into(),
        }
    }

    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        State { range, pending_read, .. }: &mut State,
    ) -> Poll<io::Result<Vec<u8>>> {
        let start = range.start;
        let most = |most: usize| {
            (range.end - range.start).min(self.budget.allowance(0).clamp(4 << 10, most) as u64)
                as usize
        };
        let task = match pending_read {
            Some(task) => task,
            None => match file::read(&self.file, start, most(READ_SIZE), IoMode::NonBlocking) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.counters.add(SiteCounter::ColdReads, 1);
                    let file = self.file.clone();
                    let length = most(COLD_READ_SIZE);
                    pending_read.insert(spawn_blocking(move || {
                        file::read(&file, start, length, IoMode::Blocking)
                    }))
                }
                outcome => return Poll::Ready(outcome),
            },
        };
        let outcome = ready!(Pin::new(task).poll(cx));
        *pending_read = None;
        Poll::Ready(outcome?)
    }
}

impl Channel for FileBody {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.state.lock().error.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &CloseReason) {}
}

impl StreamRead for FileBody {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.state.lock();
        if state.range.is_empty() {
            return Poll::Ready(());
        } else if state.buffer.is_empty() && state.error.is_none() {
            let fault = CloseReason::new(CloseCode::IoError, Party::Node);
            match ready!(self.poll_read(cx, state)) {
                Ok(data) if data.is_empty() => {
                    state.error = Some(fault.with_detail("the file has shrunk"))
                }
                Ok(data) => state.buffer = self.budget.track(data),
                Err(error) => {
                    state.error =
                        Some(fault.with_detail(format_args!("cannot read the file: {error}")))
                }
            }
        }
        out.extend(state.error.is_none().then(|| state.buffer.clone()));
        if state.error.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn consume(&self, count: usize) {
        let State { range, buffer, .. } = &mut *self.state.lock();
        range.start += count as u64;
        *buffer = buffer.slice(count.min(buffer.len())..);
    }
}

/// The body of a request for a file is of no use, and is dropped.
impl StreamWrite for FileBody {
    fn poll_capacity(&self, _: &mut Context<'_>) -> Poll<usize> {
        Poll::Ready(READ_SIZE)
    }

    fn send(&self, _: Vec<u8>) {}

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl StreamChannel for FileBody {
    fn as_file_source(&self) -> Option<&dyn FileSource> {
        Some(self)
    }
}

impl FileSource for FileBody {
    fn file_range(&self) -> Option<FileRange<'_>> {
        let State { range, cached_until, buffer, pending_read, .. } = &mut *self.state.lock();
        let offset = range.start;
        let length = (range.end - range.start).min(CACHE_PROBE_SIZE);
        if !buffer.is_empty() || pending_read.is_some() {
            return None;
        } else if *cached_until <= offset
            && length >= MIN_SENDFILE
            && file::is_cached(&self.file, offset, length)
        {
            *cached_until = offset + length;
        }
        (*cached_until > offset).then(|| FileRange {
            file: &self.file,
            offset,
            length: (*cached_until - offset) as usize,
        })
    }
}
