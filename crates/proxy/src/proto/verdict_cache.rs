//! Remembers for a few seconds which destinations one IP tunnel may reach, so that the rules are
//! not evaluated for each packet.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::policy::Destination;

/// A full cache is emptied.
const MAX_ENTRIES: usize = 512;
/// A verdict depends on this machine's own addresses, which may change.
const TTL: Duration = Duration::from_secs(5);

pub struct VerdictCache {
    entries: HashMap<Destination, bool>,
    cleared_at: Instant,
    last: Option<(Destination, bool)>,
}

impl VerdictCache {
    pub fn new(now: Instant) -> Self {
        Self { entries: HashMap::new(), cleared_at: now, last: None }
    }

    /// Answers for a run of packets to one destination, with no hashing and no need for the time.
    pub fn repeat(&self, destination: Destination) -> Option<bool> {
        self.last.filter(|(last, _)| *last == destination).map(|(_, is_allowed)| is_allowed)
    }

    pub fn get_or_insert_with(
        &mut self,
        now: Instant,
        destination: Destination,
        evaluate: impl FnOnce() -> bool,
    ) -> bool {
        if self.entries.len() >= MAX_ENTRIES || now - self.cleared_at > TTL {
            *self = Self::new(now);
        }
        let is_allowed = *self.entries.entry(destination).or_insert_with(evaluate);
        self.last = Some((destination, is_allowed));
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_lasts_until_it_expires_or_the_cache_is_full() {
        let to = |port| Destination { ip: [10, 0, 0, 1].into(), port: Some(port) };
        let start = Instant::now();
        let mut cache = VerdictCache::new(start);
        assert!(cache.get_or_insert_with(start, to(0), || true));
        assert_eq!((cache.repeat(to(0)), cache.repeat(to(1))), (Some(true), None));
        assert!(cache.get_or_insert_with(start + TTL, to(0), || false));
        let later = start + 2 * TTL;
        assert!(!cache.get_or_insert_with(later, to(0), || false));
        (1..MAX_ENTRIES as u16)
            .for_each(|port| _ = cache.get_or_insert_with(later, to(port), || true));
        assert!(cache.get_or_insert_with(later, to(0), || true));
    }
}
