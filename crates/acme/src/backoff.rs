//! When one CA may be asked again for one set of names. This is stored, so a restart forgets no
//! failure. Time is an input.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Each failure multiplies the pause by [`MULTIPLIER`], which keeps within the five failed validations
/// an hour that Let's Encrypt allows.
const INITIAL_DELAY: Duration = Duration::from_secs(15);
const MULTIPLIER: u32 = 4;
/// For a CA that is down or cannot be reached, which counts against no limit.
const MAX_DELAY: Duration = Duration::from_secs(3600);
/// For a name that the CA has refused. Let's Encrypt suspends one that keeps failing more than once a day.
const MAX_DELAY_AFTER_REFUSAL: Duration = Duration::from_secs(24 * 3600);
/// The longest window among the limits of Let's Encrypt.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// Reloads and restarts cut one pause short in this time.
const RELOAD_INTERVAL: Duration = Duration::from_secs(900);

/// An order that has brought no certificate.
#[derive(Default)]
pub(super) struct OrderFailure {
    pub reason: String,
    /// The names that the CA has refused, or could not validate.
    pub refused: Vec<String>,
    /// How many times the CA has counted a failed validation.
    pub validations: u32,
    pub retry_after: Option<Duration>,
}

/// The circumstances of an attempt.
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
    /// The names that the CA refused when it last got as far as judging them.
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
    /// Notes a `failure` at `now` of the attempt that began on `occasion`. The pause is lengthened
    /// by `jitter`, from 0 to 1, so that nodes which have spoilt each other's order do not meet again.
    pub fn after_failure(
        previous: Option<&Self>,
        failure: OrderFailure,
        occasion: AttemptContext<'_>,
        now: SystemTime,
        jitter: f64,
    ) -> Self {
        let longest = if failure.refused.is_empty() { MAX_DELAY } else { MAX_DELAY_AFTER_REFUSAL };
        let refused = match previous {
            Some(previous) if failure.refused.is_empty() => previous.refused.clone(),
            _ => failure.refused,
        };
        let previous = previous.filter(|previous| previous.settings == occasion.settings);
        let failures =
            previous.map_or(0, |it| it.failures).saturating_add(failure.validations.max(1));
        let pause =
            INITIAL_DELAY.saturating_mul(MULTIPLIER.saturating_pow(failures - 1)).min(longest);
        let cut_short_at = previous.and_then(|previous| {
            let elapsed = occasion.now.duration_since(previous.failed_at).unwrap_or_default();
            if elapsed < previous.pause { Some(occasion.now) } else { previous.cut_short_at }
        });
        Self {
            reason: failure.reason,
            refused,
            settings: occasion.settings.into(),
            failures,
            failed_at: now,
            pause: pause.mul_f64(1.0 + jitter / 2.0),
            retry_after: failure.retry_after.unwrap_or_default(),
            cut_short_at,
        }
    }

    /// New settings and a reload shorten this node's own pause, but never the CA's.
    pub fn next_attempt(&self, occasion: AttemptContext<'_>) -> SystemTime {
        let is_clock_set_back = self.failed_at > occasion.now + MAX_DELAY;
        if is_clock_set_back {
            return occasion.now;
        }
        let after = |pause: Duration| self.failed_at + pause.min(MAX_RETRY_AFTER);
        let own = if self.settings != occasion.settings {
            self.failed_at
        } else if occasion.reloaded_at > self.failed_at {
            let allowed = self.cut_short_at.and_then(|at| at.checked_add(RELOAD_INTERVAL));
            after(self.pause).min(allowed.unwrap_or(self.failed_at))
        } else {
            after(self.pause)
        };
        own.max(after(self.retry_after))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 24 * 3600;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn occasion(now: u64, reloaded_at: u64) -> AttemptContext<'static> {
        AttemptContext { now: at(now), reloaded_at: at(reloaded_at), settings: "same" }
    }

    fn refusal() -> OrderFailure {
        OrderFailure { refused: vec!["a.test".into()], validations: 1, ..OrderFailure::default() }
    }

    /// The seconds at which a node tries within `period`, if it looks every 5 s.
    fn attempts(period: u64, reloads: bool, failure: fn() -> OrderFailure) -> Vec<u64> {
        let mut backoff: Option<OrderBackoff> = None;
        let tries = |&now: &u64| {
            let occasion = occasion(now, if reloads { now } else { 0 });
            let is_due = backoff.as_ref().is_none_or(|it| it.next_attempt(occasion) <= at(now));
            if is_due {
                backoff = Some(OrderBackoff::after_failure(
                    backoff.as_ref(),
                    failure(),
                    occasion,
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
        let all = attempts(10 * DAY, false, refusal);
        assert_eq!(all.iter().filter(|&&time| time < 3600).count(), 5);
        assert_eq!(all.iter().filter(|&&time| time >= 2 * DAY).count(), 8);
    }

    #[test]
    fn a_ca_that_is_down_is_tried_hourly() {
        let all = attempts(2 * DAY, false, OrderFailure::default);
        assert_eq!(all.iter().filter(|&&time| time >= DAY).count(), 24);
    }

    #[test]
    fn constant_reloads_bring_four_tries_an_hour() {
        let all = attempts(3 * 3600, true, refusal);
        assert_eq!(all.iter().filter(|&&time| time >= 2 * 3600).count(), 4);
    }

    #[test]
    fn only_the_nodes_own_pause_gives_way_to_new_settings_or_a_reload() {
        let limited = OrderFailure { retry_after: Some(Duration::from_secs(5000)), ..refusal() };
        let limited = OrderBackoff::after_failure(None, limited, occasion(0, 0), at(0), 0.0);
        let refused = OrderBackoff::after_failure(None, refusal(), occasion(0, 0), at(0), 0.0);
        for occasion in [occasion(1, 1), AttemptContext { settings: "other", ..occasion(1, 0) }] {
            assert_eq!(limited.next_attempt(occasion), at(5000));
            assert_eq!(refused.next_attempt(occasion), at(0));
        }
    }

    #[test]
    fn refused_names_are_remembered_through_an_outage_of_the_ca() {
        let first = OrderBackoff::after_failure(None, refusal(), occasion(0, 0), at(0), 0.0);
        let next = OrderBackoff::after_failure(
            Some(&first),
            OrderFailure::default(),
            occasion(20, 0),
            at(20),
            0.0,
        );
        assert_eq!(next.refused, ["a.test"]);
    }

    #[test]
    fn a_clock_that_was_far_ahead_leaves_no_pause() {
        let backoff =
            OrderBackoff::after_failure(None, refusal(), occasion(0, 0), at(1000 * DAY), 0.0);
        assert_eq!(backoff.next_attempt(occasion(5, 0)), at(5));
    }
}
