//! The numbers that a peer has used, so that nothing late or repeated counts twice. A peer counts
//! its flows and its sealed messages up from zero, and the numbers arrive nearly in order.

use std::collections::VecDeque;

/// The lead for numbers that all arrive in the end. It is ten seconds' worth at 100,000 a second.
pub const RELIABLE_LEAD: u64 = 1 << 20;

#[derive(Debug)]
pub struct ReplayWindow {
    /// How far a number may run ahead of the oldest missing one, which then counts as seen.
    max_lead: u64,
    /// Every number below this has been seen.
    floor: u64,
    above: VecDeque<bool>,
}

impl ReplayWindow {
    pub fn new(max_lead: u64) -> Self {
        Self { max_lead, floor: 0, above: VecDeque::new() }
    }

    /// The lowest number that is missing though a higher one has arrived.
    pub fn first_gap(&self) -> Option<u64> {
        (!self.above.is_empty()).then_some(self.floor)
    }

    /// The memory that the window takes.
    pub fn size(&self) -> usize {
        self.above.capacity()
    }

    /// Returns whether `number` is new.
    pub fn insert(&mut self, number: u64) -> bool {
        let skipped = number.saturating_sub(self.floor + self.max_lead);
        self.above.drain(..self.above.len().min(skipped as usize));
        self.floor += skipped;
        let Some(index) = number.checked_sub(self.floor).map(|index| index as usize) else {
            return false;
        };
        self.above.resize(self.above.len().max(index + 1), false);
        if std::mem::replace(&mut self.above[index], true) {
            return false;
        }
        while self.above.front() == Some(&true) {
            self.above.pop_front();
            self.floor += 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_and_forgets_what_is_complete() {
        let mut seen = ReplayWindow::new(RELIABLE_LEAD);
        let mut model = HashSet::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for number in (0..2000).map(|_| rng.u64(..300)).chain(0..300) {
            assert_eq!(seen.insert(number), model.insert(number));
        }
        assert!(seen.above.is_empty());
        assert!(
            seen.insert(1 << 50)
                && !seen.insert(301)
                && seen.above.len() as u64 <= RELIABLE_LEAD + 1
        );
    }
}
