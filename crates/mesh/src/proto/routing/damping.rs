//! Keeps noise from changing routes. Jitter is filtered out of each delay, small changes are not
//! advertised, and a path is left only for a clear gain that has lasted.

use std::time::{Duration, Instant};

use super::{Cost, LinkCosts};

const HALF_WINDOW: Duration = Duration::from_secs(3);
const HOLD_TIME: Duration = Duration::from_secs(3);
/// The least time between two advertisements that differ only in their costs.
const COST_INTERVAL: Duration = Duration::from_secs(2);
/// The least time between any two advertisements. It is added again for every ten links, since a
/// long advertisement costs more to flood.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// The minimum delay of the last three to six seconds.
#[derive(Debug)]
pub struct MinRttFilter {
    /// The minimum of the previous half of the window.
    previous: Duration,
    current: Duration,
    rotated_at: Instant,
}

/// Decides when a node's links are worth advertising again.
#[derive(Debug, Default)]
pub struct Advertiser {
    links: LinkCosts,
    advertised: Option<Instant>,
    is_stale: bool,
    cost_changed: bool,
}

/// Tracks since when another path has been clearly better than the current one.
#[derive(Debug, Default)]
pub struct Hysteresis(Option<Instant>);

/// Whether `other` costs at least 20% and a further 5 ms less than `current`.
pub fn is_much_cheaper(current: Cost, other: Cost) -> bool {
    other.saturating_add(5000) < current - current / 5
}

impl MinRttFilter {
    pub fn new(now: Instant, delay: Duration) -> Self {
        Self { previous: delay, current: delay, rotated_at: now }
    }

    pub fn add(&mut self, now: Instant, delay: Duration) {
        if now >= self.rotated_at + HALF_WINDOW {
            self.previous = std::mem::replace(&mut self.current, delay);
            self.rotated_at = now;
        }
        self.current = self.current.min(delay);
    }

    pub fn get(&self) -> Duration {
        self.previous.min(self.current)
    }
}

impl Advertiser {
    /// The links as last measured, but for changes of cost that are too small to matter.
    pub fn links(&self) -> &LinkCosts {
        &self.links
    }

    /// Returns whether [`Self::links`] has changed.
    pub fn update_links(&mut self, mut links: LinkCosts) -> bool {
        for (name, cost) in &mut links {
            if let Some(&old) = self.links.get(name)
                && old.abs_diff(*cost) <= old / 10 + 1000
            {
                *cost = old;
            }
        }
        let has_changed = links != self.links;
        self.is_stale |= !links.keys().eq(self.links.keys());
        self.cost_changed |= has_changed;
        self.links = links;
        has_changed
    }

    /// Notes that a part of the advertisement other than its links has changed.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Returns whether an advertisement is due, and counts it as sent.
    pub fn take_due(&mut self, now: Instant) -> bool {
        let interval = MIN_INTERVAL * (1 + self.links.len() as u32 / 10);
        let is_due = self.advertised.is_none_or(|last| {
            self.is_stale && now >= last + interval
                || self.cost_changed && now >= last + interval.max(COST_INTERVAL)
        });
        if is_due {
            self.advertised = Some(now);
            self.is_stale = false;
            self.cost_changed = false;
        }
        is_due
    }
}

impl Hysteresis {
    /// Whether `best` has been a clear gain on `current` for long enough.
    pub fn should_switch(&mut self, now: Instant, current: Cost, best: Cost) -> bool {
        self.0 = is_much_cheaper(current, best).then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now >= since + HOLD_TIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::routing::cost;

    /// How often the path changes in an hour, between two whose delays `sample` draws each second.
    fn changes(mut sample: impl FnMut(usize, u32) -> u64) -> usize {
        let start = Instant::now();
        let mut filters =
            [0, 1].map(|path| MinRttFilter::new(start, Duration::from_millis(sample(path, 0))));
        let mut hysteresis = Hysteresis::default();
        let mut current = 0;
        let mut changes = 0;
        for second in 0..3600 {
            let now = start + Duration::from_secs(second.into());
            (0..2).for_each(|path| {
                filters[path].add(now, Duration::from_millis(sample(path, second)))
            });
            if hysteresis.should_switch(
                now,
                cost(filters[current].get(), 0.0),
                cost(filters[1 - current].get(), 0.0),
            ) {
                current = 1 - current;
                changes += 1;
            }
        }
        changes
    }

    #[test]
    fn jitter_and_brief_spikes_move_nothing_and_a_lasting_change_moves_it_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert_eq!(changes(|_, _| rng.u64(40..60)), 0);
        assert_eq!(changes(|path, second| if path == 0 && second % 60 > 55 { 500 } else { 40 }), 0);
        assert_eq!(
            changes(|path, second| if path == 0 && second > 100 { 90 } else { rng.u64(40..60) }),
            1
        );
    }

    #[test]
    fn loss_weighs_as_well_as_delay() {
        let ms = Duration::from_millis;
        assert!(is_much_cheaper(cost(ms(40), 0.1), cost(ms(50), 0.0)));
        assert!(!is_much_cheaper(cost(ms(40), 0.01), cost(ms(40), 0.0)));
    }
}
