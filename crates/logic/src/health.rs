//! Whether a target should get new flows, by what its flows and its checks have shown.
//!
//! A failed dial benches the target at once, for a pause that doubles while it goes on failing.
//! After each pause one flow tries it. Checks put it down and bring it up by streaks.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// Longer than a dial that has an alternative may take. A trial that has not failed by then has
/// passed, since a UDP target need never answer.
const TRIAL: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Health {
    bench: Option<Bench>,
    is_down: bool,
    /// Checks in a row that have disagreed with `is_down`.
    streak: u32,
}

#[derive(Debug)]
struct Bench {
    until: Instant,
    pause: Duration,
    is_on_trial: bool,
}

/// How many checks in a row change a target's state.
#[derive(Debug, Clone, Copy)]
pub struct Streaks {
    pub fall: u32,
    pub rise: u32,
}

impl Health {
    pub fn is_up(&self, now: Instant) -> bool {
        !self.is_down && self.bench.as_ref().is_none_or(|bench| bench.until <= now)
    }

    pub fn on_chosen(&mut self, now: Instant) {
        match &mut self.bench {
            Some(bench) if bench.until > now => {}
            Some(bench) if !bench.is_on_trial => {
                (bench.until, bench.is_on_trial) = (now + TRIAL, true)
            }
            _ => self.bench = None,
        }
    }

    pub fn on_reached(&mut self) {
        self.bench = None;
    }

    pub fn on_failed(&mut self, now: Instant) {
        let pause = match &self.bench {
            Some(bench) if bench.is_on_trial => (2 * bench.pause).min(LONGEST_PAUSE),
            // Flows that set out together fail together, and count as one.
            Some(bench) => bench.pause,
            None => FIRST_PAUSE,
        };
        self.bench = Some(Bench { until: now + pause, pause, is_on_trial: false });
    }

    /// Returns whether the check changed the target's state.
    pub fn on_check(&mut self, passed: bool, streaks: Streaks) -> bool {
        if passed {
            self.on_reached();
        }
        self.streak = if passed == self.is_down { self.streak + 1 } else { 0 };
        let changes = self.streak >= if self.is_down { streaks.rise } else { streaks.fall };
        if changes {
            (self.is_down, self.streak) = (!passed, 0);
        }
        changes
    }

    /// For when checks have been turned off, and so could never bring the target up.
    pub fn forget_checks(&mut self) {
        (self.is_down, self.streak) = (false, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::epoch;

    #[test]
    fn a_dead_target_is_tried_by_one_flow_after_each_longer_pause() {
        let (start, mut health, mut trials) = (epoch(), Health::default(), Vec::new());
        (0..50).for_each(|_| health.on_failed(start));
        for second in 0..50 {
            let now = start + Duration::from_secs(second);
            if health.is_up(now) {
                health.on_chosen(now);
                assert!(!health.is_up(now));
                health.on_failed(now);
                trials.push(second);
            }
        }
        assert_eq!(trials, [1, 3, 7, 15, 31, 47]);
    }

    #[test]
    fn a_trial_that_hears_nothing_bad_restores_the_target() {
        let (start, mut health) = (epoch(), Health::default());
        health.on_failed(start);
        health.on_chosen(start + FIRST_PAUSE);
        health.on_chosen(start + FIRST_PAUSE + TRIAL);
        assert!(health.is_up(start + FIRST_PAUSE + TRIAL));
    }

    #[test]
    fn only_a_streak_of_checks_changes_the_state() {
        let mut health = Health::default();
        let states = "-+--++-+++".chars().map(|check| {
            health.on_check(check == '+', Streaks { fall: 2, rise: 3 });
            if health.is_up(epoch()) { 'U' } else { 'd' }
        });
        assert_eq!(states.collect::<String>(), "UUUddddddU");
    }
}
