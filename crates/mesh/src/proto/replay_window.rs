//! The flow IDs that a peer has used, so that a late or repeated frame never opens a flow twice. A
//! peer counts up from zero, and its IDs arrive nearly in order.

use std::collections::VecDeque;

/// How far an ID may run ahead of the oldest missing one: ten seconds of new flows at 100,000 a
/// second. Beyond that, the missing IDs count as seen.
const MAX_LEAD: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct ReplayWindow {
    /// Every number below this has been seen.
    floor: u64,
    above: VecDeque<bool>,
}

impl ReplayWindow {
    /// The memory that the window takes.
    pub fn size(&self) -> usize {
        self.above.capacity()
    }

    /// Returns whether `number` is new.
    pub fn insert(&mut self, number: u64) -> bool {
        let skipped = number.saturating_sub(self.floor + MAX_LEAD);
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
        let mut seen = ReplayWindow::default();
        let mut model = HashSet::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for number in (0..2000).map(|_| rng.u64(..300)).chain(0..300) {
            assert_eq!(seen.insert(number), model.insert(number));
        }
        assert!(seen.above.is_empty());
        assert!(
            seen.insert(1 << 50) && !seen.insert(301) && seen.above.len() as u64 <= MAX_LEAD + 1
        );
    }
}
