//! Decides whether a session sends on a second route as well as its best one.
//!
//! Two routes with no transit node in common may still share a link. Using both would then gain
//! nothing, or gain only at the cost of others on that link. The session therefore measures its rate
//! on one route and then on both, and keeps both only if the first has kept its rate.

use std::time::{Duration, Instant};

/// The first route must keep this share of its rate.
const MIN_KEPT: f64 = 0.9;
/// The two routes together must reach this multiple of it.
const MIN_GAIN: f64 = 1.1;
/// Two routes are measured again after this long.
const BONDED_TIME: Duration = Duration::from_secs(300);
/// The wait after a failed trial doubles between these bounds.
const MIN_BACKOFF: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Bonding {
    phase: Phase,
    not_before: Option<Instant>,
    failures: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct BondingSample {
    /// Whether the session has more to send than its paths take.
    pub is_backlogged: bool,
    /// The total bytes sent on the best route and on the second.
    pub sent: [u64; 2],
    /// The longer of their round-trip times.
    pub rtt: Duration,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Idle,
    Alone(Measurement),
    Together {
        rate_alone: f64,
        measurement: Measurement,
    },
    Bonded {
        until: Instant,
    },
}

#[derive(Debug)]
struct Measurement {
    start: Instant,
    /// The totals at `start`, once that has come.
    sent: Option<[u64; 2]>,
}

impl Bonding {
    /// Forgets what was measured, since one of the two routes has changed.
    pub fn reset(&mut self) {
        self.phase = Phase::Idle;
    }

    /// Returns whether to send on both routes.
    pub fn update(&mut self, now: Instant, sample: BondingSample) -> bool {
        match &mut self.phase {
            Phase::Bonded { until } if now < *until => {}
            Phase::Bonded { .. } => self.reset(),
            _ if !sample.is_backlogged => self.reset(),
            Phase::Idle if self.not_before.is_some_and(|time| now < time) => {}
            Phase::Idle => self.phase = Phase::Alone(Measurement::new(now, sample.rtt)),
            Phase::Alone(measurement) => {
                if let Some([rate_alone, _]) = measurement.rates(now, sample) {
                    let measurement = Measurement::new(now, sample.rtt);
                    self.phase = Phase::Together { rate_alone, measurement };
                }
            }
            Phase::Together { rate_alone, measurement } => {
                if let Some([first, second]) = measurement.rates(now, sample) {
                    let is_gain =
                        first >= MIN_KEPT * *rate_alone && first + second > MIN_GAIN * *rate_alone;
                    self.end_trial(now, is_gain);
                }
            }
        }
        matches!(self.phase, Phase::Together { .. } | Phase::Bonded { .. })
    }

    fn end_trial(&mut self, now: Instant, is_gain: bool) {
        if is_gain {
            *self = Self { phase: Phase::Bonded { until: now + BONDED_TIME }, ..Self::default() };
        } else {
            let backoff = (MIN_BACKOFF * (1 << self.failures.min(8))).min(MAX_BACKOFF);
            let failures = self.failures.saturating_add(1);
            *self = Self { phase: Phase::Idle, not_before: Some(now + backoff), failures };
        }
    }
}

impl Measurement {
    /// A path takes about ten round trips to reach its rate.
    fn new(now: Instant, rtt: Duration) -> Self {
        Self { start: now + (10 * rtt).max(Duration::from_millis(500)), sent: None }
    }

    /// The rate of each route, once a whole cycle of congestion control has passed.
    fn rates(&mut self, now: Instant, sample: BondingSample) -> Option<[f64; 2]> {
        let elapsed = now.checked_duration_since(self.start)?;
        let Some(before) = self.sent else {
            *self = Self { start: now, sent: Some(sample.sent) };
            return None;
        };
        let rate = |route: usize| {
            sample.sent[route].saturating_sub(before[route]) as f64 / elapsed.as_secs_f64()
        };
        (elapsed >= (8 * sample.rtt).max(Duration::from_secs(1))).then(|| [rate(0), rate(1)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of an hour in which both routes are used, if the first alone carries 100.
    fn bonded_share(together: [u64; 2], is_backlogged: bool) -> f64 {
        let start = Instant::now();
        let rtt = Duration::from_millis(100);
        let mut bonding = Bonding::default();
        let mut sent = [0; 2];
        let bonded = (0..36_000).filter(|&tick| {
            let is_bonded =
                bonding.update(start + tick * rtt, BondingSample { is_backlogged, sent, rtt });
            let rates = if is_bonded { together } else { [100, 0] };
            sent = [sent[0] + rates[0], sent[1] + rates[1]];
            is_bonded
        });
        bonded.count() as f64 / 36_000.0
    }

    #[test]
    fn a_second_route_is_kept_only_if_it_adds_to_the_first() {
        assert!(bonded_share([100, 50], true) > 0.99);
        assert_eq!(bonded_share([100, 50], false), 0.0);
        // The routes share a link, alone or beside another flow from which they would take.
        assert!(bonded_share([60, 40], true) < 0.01);
        assert!(bonded_share([66, 66], true) < 0.01);
    }
}
