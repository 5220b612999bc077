//! Measures how long the head of a queue has waited, from the queue's size alone. A limit in bytes
//! cannot replace this, because one that suits a fast link holds seconds of data on a slow one.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Arrivals within this time of each other share a mark.
const GRANULARITY: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub struct QueueDelay {
    marks: VecDeque<Mark>,
    /// The number of bytes that have ever been enqueued.
    total: usize,
}

/// An arrival of bytes, and the total that had been enqueued by then.
#[derive(Debug)]
struct Mark {
    at: Instant,
    total: usize,
}

impl QueueDelay {
    /// Notes that the queue has grown from one size to another.
    pub fn on_enqueue(&mut self, now: Instant, from: usize, to: usize) {
        self.head_delay(now, from);
        self.total += to - from;
        match self.marks.back_mut() {
            Some(mark) if now < mark.at + GRANULARITY => mark.total = self.total,
            _ if to > from => self.marks.push_back(Mark { at: now, total: self.total }),
            _ => {}
        }
    }

    /// Returns how long the oldest byte has waited, given the `backlog` that is still queued.
    pub fn head_delay(&mut self, now: Instant, backlog: usize) -> Duration {
        let dequeued = self.marks.partition_point(|mark| mark.total + backlog <= self.total);
        self.marks.drain(..dequeued);
        self.marks.front().map_or(Duration::ZERO, |mark| now - mark.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_that_of_the_oldest_byte_left() {
        let mut queue = QueueDelay::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        [(0, 0), (1, 100), (40, 200)]
            .into_iter()
            .for_each(|(millis, size)| queue.on_enqueue(at(millis), size, size + 100));
        assert_eq!(
            [300, 101, 100, 0].map(|backlog| queue.head_delay(at(50), backlog).as_millis()),
            [50, 50, 10, 0]
        );
    }
}
