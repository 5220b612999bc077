//! Start-time fair queueing among a few classes that share a link. The class that has been served
//! least goes next, so a quiet class never waits behind a busy one, and none can starve another.

use std::collections::VecDeque;

#[derive(Debug)]
pub struct FairQueue<T, const N: usize> {
    classes: [ClassQueue<T>; N],
    /// The `served` count that the last class to send had before it sent.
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
        let class = |_| ClassQueue { items: VecDeque::new(), queued: 0, served: 0 };
        Self { classes: std::array::from_fn(class), virtual_time: 0 }
    }
}

impl<T, const N: usize> FairQueue<T, N> {
    /// The caller bounds each class, with the help of [`Self::queued`].
    pub fn push(&mut self, class: usize, item: T, size: usize) {
        let class = &mut self.classes[class];
        // A class earns no credit while it is idle.
        class.served = class.served.max(self.virtual_time);
        class.queued += size;
        class.items.push_back((item, size));
    }

    /// Takes the next item of the classes that are `eligible`, and its size, unless `may_send`
    /// refuses it by its class and size.
    pub fn pop(
        &mut self,
        eligible: [bool; N],
        may_send: impl FnOnce(usize, usize) -> bool,
    ) -> Option<(T, usize)> {
        let classes = self.classes.iter_mut().enumerate();
        let waiting = classes.filter(|(index, class)| eligible[*index] && !class.items.is_empty());
        let (index, class) = waiting.min_by_key(|(_, class)| class.served)?;
        class.items.front().filter(|(_, size)| may_send(index, *size))?;
        let (item, size) = class.items.pop_front()?;
        self.virtual_time = self.virtual_time.max(class.served);
        class.served += size as u64;
        class.queued -= size;
        Some((item, size))
    }

    pub fn queued(&self, class: usize) -> usize {
        self.classes[class].queued
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_classes_share_by_bytes_and_a_quiet_one_goes_first() {
        let mut queue = FairQueue::<usize, 3>::default();
        for _ in 0..1000 {
            queue.push(0, 0, 1000);
            queue.push(1, 1, 100);
        }
        let mut served = [0; 3];
        for _ in 0..551 {
            let (class, size) = queue.pop([true; 3], |_, _| true).unwrap();
            served[class] += size;
        }
        assert_eq!(served, [51_000, 50_000, 0]);
        assert_eq!(queue.pop([true; 3], |_, _| true), Some((1, 100)));
        queue.push(2, 2, 10);
        assert_eq!(queue.pop([true; 3], |_, _| true), Some((2, 10)));
        assert_eq!(queue.pop([true; 3], |class, _| class == 2), None);
        assert_eq!(queue.pop([false, true, true], |_, _| true), Some((1, 100)));
    }
}
