//! The queue in which a flow's incoming datagrams wait for its pump.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use farspan_model::DropCause;

use crate::proto::memory::CHUNK_OVERHEAD;
use crate::{Attribution, Budget, DropReport};

/// The queue holds twice what one read of a listener can bring. Past this size, or past the flow's
/// share of memory, new datagrams are dropped and counted as `queue_full`.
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

    /// Queues datagrams that lie side by side in one buffer. Each but the last has `size` bytes.
    pub fn push_segments(&mut self, mut segments: Bytes, size: usize, budget: &Budget) {
        let count = segments.len().div_ceil(size).max(1);
        if self.memory.bytes() >= CAPACITY.min(budget.allowance(CAPACITY)) {
            self.dropped += count as u64;
            return;
        }
        self.memory.set(self.memory.bytes() + segments.len() + count * CHUNK_OVERHEAD);
        self.queue.extend((1..count).map(|_| segments.split_to(size)));
        self.queue.push_back(segments);
        self.wake();
    }

    /// Attributes the queued memory to the running flow, which matters while its target is dialled.
    pub fn attach(&mut self) {
        self.memory.attach();
    }

    /// Whether a pump reads the queue. A pump never waits for room, so nothing then stays long.
    pub fn has_reader(&self) -> bool {
        self.has_reader
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Wakes the flow's task, which waits on this queue whenever it waits at all.
    pub fn wake(&mut self) {
        if let Some(reader) = self.waker.take() {
            reader.wake();
        }
    }

    /// Moves all queued datagrams into `datagrams`.
    pub fn poll_take(&mut self, cx: &mut Context<'_>, datagrams: &mut Vec<Bytes>) -> Poll<()> {
        self.has_reader = true;
        if self.queue.is_empty() {
            if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
                self.waker = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        match datagrams.is_empty() {
            true => *datagrams = std::mem::take(&mut self.queue).into(),
            false => datagrams.extend(std::mem::take(&mut self.queue)),
        }
        self.memory.set(0);
        Poll::Ready(())
    }

    /// See [`Channel::report_drops`](crate::Channel::report_drops).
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
    fn a_full_queue_drops_and_counts() {
        let mut queue = DatagramQueue::default();
        let mut datagrams = Vec::new();
        (0..100).for_each(|_| queue.push(vec![0; 65_000].into(), &Budget::new(1 << 30)));
        assert!(
            queue.poll_take(&mut Context::from_waker(Waker::noop()), &mut datagrams).is_ready()
        );
        assert_eq!((datagrams.len(), queue.dropped), (65, 35));
    }
}
