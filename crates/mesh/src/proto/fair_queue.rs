//! Fair queueing among a few lanes that share a link. The lane that has been served least goes
//! next, so a quiet lane never waits behind a busy one, and no lane can starve another.

use std::collections::VecDeque;

#[derive(Debug)]
pub struct FairQueue<T, const N: usize> {
    classes: [ClassQueue<T>; N],
    /// The service that the lane which went last had had before it went.
    virtual_time: u64,
}

#[derive(Debug)]
struct ClassQueue<T> {
    items: VecDeque<(T, usize)>,
    queued: usize,
    served: u64,
}

impl<T, const N: usize> Default for FairQueue<T, N> {
    fn default() -> Self {
        let lane = |_| ClassQueue { items: VecDeque::new(), queued: 0, served: 0 };
        Self { classes: std::array::from_fn(lane), virtual_time: 0 }
    }
}

impl<T, const N: usize> FairQueue<T, N> {
    /// The caller bounds each lane, by [`Self::queued`].
    pub fn push(&mut self, lane: usize, item: T, size: usize) {
        let lane = &mut self.classes[lane];
        // Time spent idle earns nothing.
        lane.served = lane.served.max(self.virtual_time);
        lane.queued += size;
        lane.items.push_back((item, size));
    }

    /// The next item and its size, unless `may_go` refuses it by its lane and size.
    pub fn pop(&mut self, may_go: impl FnOnce(usize, usize) -> bool) -> Option<(T, usize)> {
        let waiting =
            self.classes.iter_mut().enumerate().filter(|(_, lane)| !lane.items.is_empty());
        let (index, lane) = waiting.min_by_key(|(_, lane)| lane.served)?;
        lane.items.front().filter(|(_, size)| may_go(index, *size))?;
        let (item, size) = lane.items.pop_front()?;
        self.virtual_time = lane.served;
        lane.served += size as u64;
        lane.queued -= size;
        Some((item, size))
    }

    pub fn queued(&self, lane: usize) -> usize {
        self.classes[lane].queued
    }

    pub fn is_empty(&self) -> bool {
        self.classes.iter().all(|lane| lane.items.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_lanes_share_by_bytes_and_a_quiet_one_goes_first() {
        let mut lanes = FairQueue::<usize, 3>::default();
        for _ in 0..1000 {
            lanes.push(0, 0, 1000);
            lanes.push(1, 1, 100);
        }
        let mut served = [0; 3];
        for _ in 0..551 {
            let (lane, size) = lanes.pop(|_, _| true).unwrap();
            served[lane] += size;
        }
        assert_eq!(served, [51_000, 50_000, 0]);
        assert_eq!(lanes.pop(|_, _| true), Some((1, 100)));
        lanes.push(2, 2, 10);
        assert_eq!(lanes.pop(|_, _| true), Some((2, 10)));
        assert_eq!(lanes.pop(|lane, _| lane == 2), None);
    }
}
