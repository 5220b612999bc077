//! Datagrams that have arrived for a flow, until its pump takes them.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use farspan_model::DropCause;

use crate::proto::memory::CHUNK_OVERHEAD;
use crate::{Attribution, Budget, DropReport};

/// Twice what one read of a listener can bring. Past it, or past the flow's share of memory,
/// new datagrams are dropped and counted.
const CAPACITY: usize = 4 << 20;

#[derive(Debug, Default)]
pub struct DatagramQueue {
    queue: VecDeque<Bytes>,
    memory: Attribution,
    dropped: u64,
    waker: Option<Waker>,
    has_reader: bool,
}

impl DatagramQueue {
    pub fn push(&mut self, datagram: Bytes, budget: &Budget) {
        self.push_segments(datagram, usize::MAX, budget);
    }

    /// For datagrams that lie side by side, each but the last of `size`.
    pub fn push_segments(&mut self, mut all: Bytes, size: usize, budget: &Budget) {
        let count = all.len().div_ceil(size).max(1);
        if self.memory.bytes() >= CAPACITY.min(budget.allowance(CAPACITY)) {
            self.dropped += count as u64;
            return;
        }
        self.memory.set(self.memory.bytes() + all.len() + count * CHUNK_OVERHEAD);
        self.queue.extend((1..count).map(|_| all.split_to(size)));
        self.queue.push_back(all);
        self.wake();
    }

    /// Counts what waits here against the running flow. That matters while its target is dialled.
    pub fn attach(&mut self) {
        self.memory.attach();
    }

    /// Whether a pump has started on it. One never waits for room, so nothing stays here long.
    pub fn has_reader(&self) -> bool {
        self.has_reader
    }

    /// Wakes the flow's task, which is waiting here whenever it waits at all.
    pub fn wake(&mut self) {
        if let Some(reader) = self.waker.take() {
            reader.wake();
        }
    }

    /// Moves everything into `out`.
    pub fn poll_take(&mut self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.has_reader = true;
        if self.queue.is_empty() {
            self.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        match out.is_empty() {
            true => *out = std::mem::take(&mut self.queue).into(),
            false => out.extend(std::mem::take(&mut self.queue)),
        }
        self.memory.set(0);
        Poll::Ready(())
    }

    /// See [`FarEnd::report_drops`](crate::FarEnd::report_drops).
    pub fn report_drops(&mut self, is_last: bool, report: DropReport<'_>) {
        report(DropCause::QueueFull, std::mem::take(&mut self.dropped));
        if is_last {
            report(DropCause::FlowEnded, self.queue.drain(..).len() as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_inbox_drops_and_counts() {
        let mut inbox = DatagramQueue::default();
        let mut out = Vec::new();
        (0..100).for_each(|_| inbox.push(vec![0; 65_000].into(), &Budget::new(1 << 30)));
        assert!(inbox.poll_take(&mut Context::from_waker(Waker::noop()), &mut out).is_ready());
        assert_eq!((out.len(), inbox.dropped), (65, 35));
    }
}
