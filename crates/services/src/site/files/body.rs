//! A range of a file as a stream end. What is in memory goes by `sendfile`, or is read on the spot
//! for TLS. What is not is read on another thread, which also has the kernel read ahead.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{Budget, Extent, FarEnd, StreamChannel};
use farspan_model::{Ending, Party, Reason};
use farspan_sys::file::{self, Disk};
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::site::counts::{Counter, Counters};

/// What TLS encrypts in one turn, which stays in the core's own cache on its way.
const READ: usize = 128 << 10;
/// Enough to be worth a thread and a seek.
const COLD_READ: usize = 1 << 20;
/// Below this, the body goes out in one write with its head.
const SMALL: u64 = 16 << 10;
/// What is found to be in memory at once.
const WINDOW: u64 = 1 << 20;

pub(super) struct Body {
    file: Arc<File>,
    budget: Budget,
    counters: Arc<Counters>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What has yet to be handed on.
    range: Range<u64>,
    /// Up to here, it has been found in memory.
    warm: u64,
    /// The start of that, if it has been read.
    read: Bytes,
    reading: Option<JoinHandle<io::Result<Vec<u8>>>>,
    fault: Option<Ending>,
}

impl Body {
    pub fn new(file: File, range: Range<u64>, budget: &Budget, counters: &Arc<Counters>) -> Self {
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
        State { range, reading, .. }: &mut State,
    ) -> Poll<io::Result<Vec<u8>>> {
        let (start, most) = (range.start, |most: usize| {
            (range.end - range.start).min(self.budget.allowance(0).clamp(4 << 10, most) as u64)
                as usize
        });
        let task = match reading {
            Some(task) => task,
            None => match file::read(&self.file, start, most(READ), Disk::Avoid) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.counters.add(Counter::ColdReads, 1);
                    let (file, length) = (self.file.clone(), most(COLD_READ));
                    reading.insert(spawn_blocking(move || {
                        file::read(&file, start, length, Disk::Await)
                    }))
                }
                outcome => return Poll::Ready(outcome),
            },
        };
        let outcome = ready!(Pin::new(task).poll(cx));
        *reading = None;
        Poll::Ready(outcome?)
    }
}

impl FarEnd for Body {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<Ending> {
        self.state.lock().fault.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &Ending) {}
}

/// The body of a request for a file is of no use, and is dropped.
impl StreamChannel for Body {
    fn poll_room(&self, _: &mut Context<'_>) -> Poll<usize> {
        Poll::Ready(READ)
    }

    fn send(&self, _: Vec<u8>) {}

    fn poll_finish(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn extent(&self) -> Option<Extent<'_>> {
        let State { range, warm, read, reading, .. } = &mut *self.state.lock();
        let (offset, length) = (range.start, (range.end - range.start).min(WINDOW));
        if !read.is_empty() || reading.is_some() {
            return None;
        } else if *warm <= offset && length >= SMALL && file::is_warm(&self.file, offset, length) {
            *warm = offset + length;
        }
        (*warm > offset).then(|| Extent {
            file: &self.file,
            offset,
            length: (*warm - offset) as usize,
        })
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.state.lock();
        if state.range.is_empty() {
            return Poll::Ready(());
        } else if state.read.is_empty() && state.fault.is_none() {
            let fault = Ending::new(Reason::IoError, Party::Node);
            match ready!(self.poll_read(cx, state)) {
                Ok(data) if data.is_empty() => {
                    state.fault = Some(fault.because("the file has shrunk"))
                }
                Ok(data) => state.read = self.budget.hold(data),
                Err(error) => {
                    state.fault = Some(fault.because(format_args!("cannot read the file: {error}")))
                }
            }
        }
        out.extend(state.fault.is_none().then(|| state.read.clone()));
        if state.fault.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    fn consume(&self, count: usize) {
        let State { range, read, .. } = &mut *self.state.lock();
        range.start += count as u64;
        *read = read.slice(count.min(read.len())..);
    }

    fn consume_end(&self) {}
}
