//! When one CA may be asked again for one set of names. The backoff is stored, so a restart forgets
//! no failure. Time is an input.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Each failure multiplies the pause by [`MULTIPLIER`], which stays within the five failed
/// validations an hour that Let's Encrypt allows.
const INITIAL_DELAY: Duration = Duration::from_secs(15);
const MULTIPLIER: u32 = 4;
/// The longest pause for a CA that is down or unreachable, which counts against no rate limit.
const MAX_DELAY: Duration = Duration::from_secs(3600);
/// The longest pause after the CA has refused a name. Let's Encrypt suspends a name that keeps
/// failing more than once a day.
const MAX_DELAY_AFTER_REFUSAL: Duration = Duration::from_secs(24 * 3600);
/// The longest window among the limits of Let's Encrypt.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// Reloads and restarts cut a pause short at most once in this interval.
const RELOAD_INTERVAL: Duration = Duration::from_secs(900);

/// An order that has produced no certificate.
#[derive(Default)]
pub(super) struct OrderFailure {
    pub reason: String,
    /// The names that the CA has refused, or could not validate.
    pub refused: Vec<String>,
    /// How many times the CA has counted a failed validation.
    pub validations: u32,
    pub retry_after: Option<Duration>,
}

/// The time and the configuration of one attempt to order.
#[derive(Clone, Copy)]
pub(super) struct AttemptContext<'a> {
    pub now: SystemTime,
    pub reloaded_at: SystemTime,
    /// A digest of the settings that the order depends on.
    pub settings: &'a str,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct OrderBackoff {
    pub reason: String,
    /// The names that the CA refused when it last got as far as checking them.
    pub refused: Vec<String>,
    settings: String,
    failures: u32,
    failed_at: SystemTime,
    pause: Duration,
    retry_after: Duration,
    /// When a reload last cut a pause short.
    cut_short_at: Option<SystemTime>,
}

impl OrderBackoff {
    /// Records that `attempt` has failed at `now`. `jitter`, from 0 to 1, lengthens the pause, so
    /// that nodes whose orders have collided do not collide again.
    pub fn after_failure(
        previous: Option<&Self>,
        failure: OrderFailure,
        attempt: AttemptContext<'_>,
        now: SystemTime,
        jitter: f64,
    ) -> Self {
        let max_delay =
            if failure.refused.is_empty() { MAX_DELAY } else { MAX_DELAY_AFTER_REFUSAL };
        let refused = match previous {
            Some(previous) if failure.refused.is_empty() => previous.refused.clone(),
            _ => failure.refused,
        };
        let previous = previous.filter(|previous| previous.settings == attempt.settings);
        let failures = previous
            .map_or(0, |previous| previous.failures)
            .saturating_add(failure.validations.max(1));
        let pause =
            INITIAL_DELAY.saturating_mul(MULTIPLIER.saturating_pow(failures - 1)).min(max_delay);
        let cut_short_at = previous.and_then(|previous| {
            let elapsed = attempt.now.duration_since(previous.failed_at).unwrap_or_default();
            if elapsed < previous.pause { Some(attempt.now) } else { previous.cut_short_at }
        });
        Self {
            reason: failure.reason,
            refused,
            settings: attempt.settings.into(),
            failures,
            failed_at: now,
            pause: pause.mul_f64(1.0 + jitter / 2.0),
            retry_after: failure.retry_after.unwrap_or_default(),
            cut_short_at,
        }
    }

    /// New settings and a reload shorten this node's own pause, but never the CA's.
    pub fn next_attempt(&self, attempt: AttemptContext<'_>) -> SystemTime {
        let is_clock_set_back = self.failed_at > attempt.now + MAX_DELAY;
        if is_clock_set_back {
            return attempt.now;
        }
        let after = |pause: Duration| self.failed_at + pause.min(MAX_RETRY_AFTER);
        let local = if self.settings != attempt.settings {
            self.failed_at
        } else if attempt.reloaded_at > self.failed_at {
            let allowed = self.cut_short_at.and_then(|at| at.checked_add(RELOAD_INTERVAL));
            after(self.pause).min(allowed.unwrap_or(self.failed_at))
        } else {
            after(self.pause)
        };
        local.max(after(self.retry_after))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 24 * 3600;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn attempt(now: u64, reloaded_at: u64) -> AttemptContext<'static> {
        AttemptContext { now: at(now), reloaded_at: at(reloaded_at), settings: "same" }
    }

    fn refusal() -> OrderFailure {
        OrderFailure { refused: vec!["a.test".into()], validations: 1, ..OrderFailure::default() }
    }

    /// The seconds at which a node tries within `period`, if it looks every 5 s.
    fn attempts(period: u64, reloads: bool, failure: fn() -> OrderFailure) -> Vec<u64> {
        let mut backoff: Option<OrderBackoff> = None;
        let tries = |&now: &u64| {
            let attempt = attempt(now, if reloads { now } else { 0 });
            let is_due =
                backoff.as_ref().is_none_or(|backoff| backoff.next_attempt(attempt) <= at(now));
            if is_due {
                backoff = Some(OrderBackoff::after_failure(
                    backoff.as_ref(),
                    failure(),
                    attempt,
                    at(now),
                    0.0,
                ));
            }
            is_due
        };
        (0..period).step_by(5).filter(tries).collect()
    }

    #[test]
    fn a_refused_name_is_tried_five_times_in_the_first_hour_and_daily_in_the_end() {
        let times = attempts(10 * DAY, false, refusal);
        assert_eq!(times.iter().filter(|&&time| time < 3600).count(), 5);
        assert_eq!(times.iter().filter(|&&time| time >= 2 * DAY).count(), 8);
    }

    #[test]
    fn a_ca_that_is_down_is_tried_hourly() {
        let times = attempts(2 * DAY, false, OrderFailure::default);
        assert_eq!(times.iter().filter(|&&time| time >= DAY).count(), 24);
    }

    #[test]
    fn constant_reloads_bring_four_tries_an_hour() {
        let times = attempts(3 * 3600, true, refusal);
        assert_eq!(times.iter().filter(|&&time| time >= 2 * 3600).count(), 4);
    }

    #[test]
    fn only_the_nodes_own_pause_gives_way_to_new_settings_or_a_reload() {
        let limited = OrderFailure { retry_after: Some(Duration::from_secs(5000)), ..refusal() };
        let limited = OrderBackoff::after_failure(None, limited, attempt(0, 0), at(0), 0.0);
        let refused = OrderBackoff::after_failure(None, refusal(), attempt(0, 0), at(0), 0.0);
        for attempt in [attempt(1, 1), AttemptContext { settings: "other", ..attempt(1, 0) }] {
            assert_eq!(limited.next_attempt(attempt), at(5000));
            assert_eq!(refused.next_attempt(attempt), at(0));
        }
    }

    #[test]
    fn refused_names_are_remembered_through_an_outage_of_the_ca() {
        let first = OrderBackoff::after_failure(None, refusal(), attempt(0, 0), at(0), 0.0);
        let next = OrderBackoff::after_failure(
            Some(&first),
            OrderFailure::default(),
            attempt(20, 0),
            at(20),
            0.0,
        );
        assert_eq!(next.refused, ["a.test"]);
    }

    #[test]
    fn a_clock_that_was_far_ahead_leaves_no_pause() {
        let backoff =
            OrderBackoff::after_failure(None, refusal(), attempt(0, 0), at(1000 * DAY), 0.0);
        assert_eq!(backoff.next_attempt(attempt(5, 0)), at(5));
    }
}
