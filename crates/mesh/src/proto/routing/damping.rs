//! Keeps noise from changing routes. Jitter is filtered out of each delay, small changes are not
//! advertised, and a path is left only for a clear gain that has lasted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use farspan_model::NodeName;

use super::{Cost, LinkCosts};

const HALF_WINDOW: Duration = Duration::from_secs(3);
const HOLD_TIME: Duration = Duration::from_secs(3);
/// The least time between two advertisements that differ only in their costs.
const COST_INTERVAL: Duration = Duration::from_secs(2);
/// Every node forwards every advertisement on each of its links. In a large mesh, the interval is so
/// long that changes of cost make each node send at most this many bytes a second.
const COST_BUDGET: usize = 3000;
/// A change that passes must not use up the interval, so it has to last for a part of that first.
const MAX_COST_DELAY: Duration = Duration::from_secs(30);
/// A cost that has risen by this factor and this much is no noise, and waits only for that delay. A
/// fall can wait, and follows the busy start of every mesh.
const LARGE_FACTOR: Cost = 2;
const LARGE_CHANGE: Cost = 20_000;
/// The approximate size of an advertisement without links, and of each link.
const ADVERTISEMENT_SIZE: usize = 700;
const LINK_SIZE: usize = 14;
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
    /// The links as they were last advertised.
    advertised_links: LinkCosts,
    /// Since when each link's cost has differed enough from the advertised one to change a route.
    changed_since: BTreeMap<NodeName, Instant>,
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
        self.links = links;
        has_changed
    }

    /// Notes that a part of the advertisement other than its links has changed.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Returns whether an advertisement is due in a mesh of `members`, and counts it as sent.
    pub fn take_due(&mut self, now: Instant, members: usize) -> bool {
        let changed = self.links.iter().filter(|&(name, &cost)| {
            let old = self.advertised_links.get(name);
            old.is_some_and(|&old| is_much_cheaper(old.max(cost), old.min(cost)))
        });
        let since = |name| self.changed_since.get(name).copied().unwrap_or(now);
        self.changed_since = changed.map(|(name, _)| (name.clone(), since(name))).collect();

        let links = self.links.len();
        let interval = MIN_INTERVAL * (1 + links as u32 / 10);
        let flooded = members * links * (ADVERTISEMENT_SIZE + links * LINK_SIZE);
        // Nodes that started together must not all be due together. The microseconds of their costs
        // are random enough to spread them.
        let spread =
            self.advertised_links.values().fold(0, |sum: Cost, &cost| sum.wrapping_add(cost)) % 100;
        let cost_interval = Duration::from_secs((flooded / COST_BUDGET) as u64)
            .mul_f64(0.5 + f64::from(spread) / 100.0)
            .max(COST_INTERVAL);
        let delay = (cost_interval / 8).min(MAX_COST_DELAY);
        let lasting = self.changed_since.iter().filter(|&(_, &since)| now >= since + delay);
        let waits = lasting.map(|(name, _)| {
            let old = self.advertised_links[name];
            let is_large =
                self.links[name] > old.saturating_mul(LARGE_FACTOR).saturating_add(LARGE_CHANGE);
            if is_large { delay.max(COST_INTERVAL) } else { cost_interval }
        });
        let wait = waits.chain(self.is_stale.then_some(interval)).min();
        let is_due = self.advertised.is_none_or(|last| wait.is_some_and(|wait| now >= last + wait));
        if is_due {
            self.advertised = Some(now);
            self.is_stale = false;
            self.advertised_links = self.links.clone();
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
    fn a_noisy_cost_is_not_advertised_and_a_lasting_change_is_once() {
        let start = Instant::now();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut advertiser = Advertiser::default();
        let due = (0..3600).filter(|&second| {
            let noise = |link| if link == 0 && second > 1000 { 80_000 } else { rng.u32(..10_000) };
            let costs = (0..32).map(noise).map(|noise| 1000 + noise);
            let names = (0..32).map(|link| format!("n{link}").parse().unwrap());
            let mut links: LinkCosts = names.zip(costs).collect();
            if second == 0 {
                links.values_mut().for_each(|cost| *cost = 3000);
            }
            advertiser.update_links(links);
            advertiser.take_due(start + Duration::from_secs(second), 40)
        });
        assert!(matches!(due.collect::<Vec<_>>()[..], [0, 1001..1100]));
    }

    #[test]
    fn loss_weighs_as_well_as_delay() {
        let ms = Duration::from_millis;
        assert!(is_much_cheaper(cost(ms(40), 0.1), cost(ms(50), 0.0)));
        assert!(!is_much_cheaper(cost(ms(40), 0.01), cost(ms(40), 0.0)));
    }
}
