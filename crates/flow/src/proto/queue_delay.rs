//! How long the head of a queue has waited, from the queue's size alone. A bound in bytes that
//! suits a fast link would hold seconds' worth of a slow one.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Arrivals within this share a mark.
const GRANULARITY: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub struct QueueDelay {
    /// When bytes came, and how many had come by then in all.
    marks: VecDeque<(Instant, usize)>,
    total: usize,
}

impl QueueDelay {
    /// The queue has grown from one size to another.
    pub fn on_enqueue(&mut self, now: Instant, from: usize, to: usize) {
        self.head_delay(now, from);
        self.total += to - from;
        match self.marks.back_mut() {
            Some((at, total)) if now < *at + GRANULARITY => *total = self.total,
            _ if to > from => self.marks.push_back((now, self.total)),
            _ => {}
        }
    }

    /// `backlog` is what is still in the queue.
    pub fn head_delay(&mut self, now: Instant, backlog: usize) -> Duration {
        let gone = self.marks.partition_point(|(_, total)| total + backlog <= self.total);
        self.marks.drain(..gone);
        self.marks.front().map_or(Duration::ZERO, |&(at, _)| now - at)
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
