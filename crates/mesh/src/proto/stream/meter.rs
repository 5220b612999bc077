//! A stream's rate, in bytes for each round trip.

use std::time::{Duration, Instant};

/// On a short path, scheduling and not distance sets how long credit takes to return.
pub(super) const MIN_PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub(super) struct RttRateMeter {
    period_start: Option<Instant>,
    current: u64,
    previous: u64,
}

impl RttRateMeter {
    /// Returns the rate of the period that has just ended, if one has.
    pub fn add(&mut self, now: Instant, bytes: u64, rtt: Duration) -> Option<u64> {
        let periods = self.periods(now, rtt);
        let ended = (periods >= 1.0).then(|| (self.current as f64 / periods) as u64);
        if let Some(previous) = ended {
            *self = Self { period_start: Some(now), current: 0, previous };
        }
        self.current += bytes;
        ended
    }

    /// The rate rises at once, and decays when nothing is added.
    pub fn per_round_trip(&self, now: Instant, rtt: Duration) -> u64 {
        (self.current.max(self.previous) as f64 / self.periods(now, rtt).max(1.0)) as u64
    }

    /// This rate at most doubles in a period, so a slow reader's bursts do not count as speed.
    pub fn sustained(&self, now: Instant, rtt: Duration) -> u64 {
        self.per_round_trip(now, rtt).min(2 * self.previous)
    }

    fn periods(&self, now: Instant, rtt: Duration) -> f64 {
        let periods = |start| now.duration_since(start).div_duration_f64(rtt.max(MIN_PERIOD));
        self.period_start.map_or(f64::INFINITY, periods)
    }
}
