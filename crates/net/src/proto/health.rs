//! Decides whether a target should get new flows, from passive and active health checks.
//!
//! A failed dial ejects the target at once, for a time that doubles while it keeps failing. After
//! each ejection the target is half open: one flow tries it. Active checks mark it down or up after
//! a streak of failures or successes.
//!
//! The end of an ejection proves nothing, so a target's reported state is only what was last
//! observed.

use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason};

const BASE_EJECTION_TIME: Duration = Duration::from_secs(1);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(16);
/// This is longer than a dial may take when it has a fallback. A trial that has not failed by then
/// has passed, because a UDP target need never answer.
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct TargetHealth {
    ejection: Option<Ejection>,
    is_down: bool,
    /// The number of consecutive checks that have disagreed with `is_down`.
    streak: u32,
    observation: Option<HealthObservation>,
}

/// The state that a target was last seen in.
#[derive(Debug)]
pub struct HealthObservation {
    /// The failure, or `None` if the target was up.
    pub failure: Option<CloseReason>,
    /// When the target was first seen in that state.
    pub since: Instant,
    pub latest: Instant,
}

#[derive(Debug)]
struct Ejection {
    until: Instant,
    duration: Duration,
    is_half_open: bool,
}

/// How many checks in a row change a target's state.
#[derive(Debug, Clone, Copy)]
pub struct HealthThresholds {
    pub fall: u32,
    pub rise: u32,
}

impl TargetHealth {
    pub fn is_up(&self, now: Instant) -> bool {
        !self.is_down && self.ejection.as_ref().is_none_or(|ejection| ejection.until <= now)
    }

    pub fn fails_checks(&self) -> bool {
        self.is_down
    }

    /// Returns `None` while the state is unknown.
    pub fn observation(&self) -> Option<&HealthObservation> {
        self.observation.as_ref()
    }

    pub(crate) fn on_chosen(&mut self, now: Instant) {
        match &mut self.ejection {
            Some(ejection) if ejection.until > now => {}
            Some(ejection) if !ejection.is_half_open => {
                ejection.until = now + HALF_OPEN_TIMEOUT;
                ejection.is_half_open = true;
            }
            _ => self.ejection = None,
        }
    }

    pub fn on_connected(&mut self, now: Instant) {
        self.ejection = None;
        if !self.is_down {
            self.observe(now, None);
        }
    }

    pub fn on_failed(&mut self, now: Instant, failure: &CloseReason) {
        self.observe(now, Some(failure));
        let duration = match &self.ejection {
            Some(ejection) if ejection.is_half_open => {
                (2 * ejection.duration).min(MAX_EJECTION_TIME)
            }
            // Flows that started together fail together, and count as one failure.
            Some(ejection) => ejection.duration,
            None => BASE_EJECTION_TIME,
        };
        self.ejection = Some(Ejection { until: now + duration, duration, is_half_open: false });
    }

    /// Returns whether the check changed [`Self::fails_checks`].
    pub fn on_check(
        &mut self,
        now: Instant,
        failure: Option<&CloseReason>,
        thresholds: HealthThresholds,
    ) -> bool {
        let passed = failure.is_none();
        self.streak = if passed == self.is_down { self.streak + 1 } else { 0 };
        let changes = self.streak >= if self.is_down { thresholds.rise } else { thresholds.fall };
        if changes {
            self.is_down = !passed;
            self.streak = 0;
        }
        if passed {
            self.on_connected(now);
        } else if self.is_down || self.failure().is_some() {
            self.observe(now, failure);
        }
        changes
    }

    /// Notes a `path_error` on the way to the target's exit node, or forgets a failure that is
    /// known to be out of date. A target that `may_be_silent` passes its trial by refusing nothing.
    pub fn refresh(&mut self, now: Instant, path_error: Option<&CloseReason>, may_be_silent: bool) {
        use CloseCode::{NodeDown, TrunkLost, UnknownNode};
        let code = self.failure().map(|failure| failure.code);
        let was_unreachable = matches!(code, Some(UnknownNode | NodeDown | TrunkLost));
        let has_passed_trial = may_be_silent
            && self.failure().is_some()
            && self
                .ejection
                .as_ref()
                .is_none_or(|ejection| ejection.is_half_open && ejection.until <= now);
        if path_error.is_some() {
            self.observe(now, path_error);
        } else if !self.is_down && (was_unreachable || has_passed_trial) {
            self.observation = None;
        }
    }

    /// Forgets the active checks, which have been turned off and so could never mark the target up.
    pub fn reset_checks(&mut self) {
        if std::mem::take(&mut self.is_down) {
            self.observation = None;
        }
        self.streak = 0;
    }

    pub fn failure(&self) -> Option<&CloseReason> {
        self.observation.as_ref()?.failure.as_ref()
    }

    fn observe(&mut self, now: Instant, failure: Option<&CloseReason>) {
        let same =
            self.observation.take().filter(|last| last.failure.is_some() == failure.is_some());
        let since = same.map_or(now, |last| last.since);
        self.observation =
            Some(HealthObservation { failure: failure.cloned(), since, latest: now });
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::Party;

    use super::*;

    static REFUSED: CloseReason = CloseCode::ConnectionRefused.by(Party::Target);

    #[test]
    fn a_target_is_reported_down_from_its_first_failure_until_it_is_reached() {
        let start = Instant::now();
        let later = start + 10 * MAX_EJECTION_TIME;
        let mut health = TargetHealth::default();
        health.on_failed(start, &REFUSED);
        health.refresh(later, None, false);
        assert!(health.is_up(later) && health.failure() == Some(&REFUSED));
        health.on_failed(later, &REFUSED);
        assert_eq!(
            health.observation().map(|seen| [seen.since, seen.latest]),
            Some([start, later])
        );
        health.on_connected(later);
        assert_eq!((health.failure(), health.observation().unwrap().since), (None, later));
    }

    #[test]
    fn the_state_is_unknown_once_the_exit_is_back_or_a_silent_target_has_passed_its_trial() {
        let start = Instant::now();
        let mut health = TargetHealth::default();
        health.refresh(start, Some(&CloseCode::NodeDown.by(Party::Peer)), false);
        assert!(health.failure().is_some());
        health.refresh(start, None, false);
        assert!(health.observation().is_none());

        health.on_failed(start, &REFUSED);
        health.refresh(start + MAX_EJECTION_TIME, None, true);
        assert!(health.failure().is_some());
        health.on_chosen(start + MAX_EJECTION_TIME);
        health.refresh(start + MAX_EJECTION_TIME + HALF_OPEN_TIMEOUT, None, true);
        assert!(health.observation().is_none());
    }

    #[test]
    fn a_dead_target_is_tried_by_one_flow_after_each_longer_pause() {
        let start = Instant::now();
        let mut health = TargetHealth::default();
        let mut trials = Vec::new();
        (0..50).for_each(|_| health.on_failed(start, &REFUSED));
        for second in 0..50 {
            let now = start + Duration::from_secs(second);
            if health.is_up(now) {
                health.on_chosen(now);
                assert!(!health.is_up(now));
                health.on_failed(now, &REFUSED);
                trials.push(second);
            }
        }
        assert_eq!(trials, [1, 3, 7, 15, 31, 47]);
    }

    #[test]
    fn a_trial_that_hears_nothing_bad_restores_the_target() {
        let start = Instant::now();
        let mut health = TargetHealth::default();
        health.on_failed(start, &REFUSED);
        health.on_chosen(start + BASE_EJECTION_TIME);
        health.on_chosen(start + BASE_EJECTION_TIME + HALF_OPEN_TIMEOUT);
        assert!(health.is_up(start + BASE_EJECTION_TIME + HALF_OPEN_TIMEOUT));
    }

    #[test]
    fn only_a_streak_of_checks_changes_the_state() {
        let mut health = TargetHealth::default();
        let states = "-+--++-+++".chars().map(|check| {
            health.on_check(
                Instant::now(),
                (check == '-').then_some(&REFUSED),
                HealthThresholds { fall: 2, rise: 3 },
            );
            if health.is_up(Instant::now()) { 'U' } else { 'd' }
        });
        assert_eq!(states.collect::<String>(), "UUUddddddU");
    }
}
