//! Whether a target should get new flows, by what its flows and its checks have shown.
//!
//! A failed dial benches the target at once, for a pause that doubles while it goes on failing.
//! After each pause one flow tries it. Checks put it down and bring it up by streaks.
//!
//! The end of a pause proves nothing, so what is reported of a target is only what was last seen.

use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason};

const BASE_EJECTION_TIME: Duration = Duration::from_secs(1);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(16);
/// Longer than a dial that has an alternative may take. A trial that has not failed by then has
/// passed, since a UDP target need never answer.
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct TargetHealth {
    ejection: Option<Ejection>,
    is_down: bool,
    /// Checks in a row that have disagreed with `is_down`.
    streak: u32,
    observation: Option<HealthObservation>,
}

/// The state that a target was last seen in.
#[derive(Debug)]
pub struct HealthObservation {
    /// Absent if it was up.
    pub failure: Option<CloseReason>,
    /// When it was first seen in that state.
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
        !self.is_down && self.ejection.as_ref().is_none_or(|bench| bench.until <= now)
    }

    pub fn fails_checks(&self) -> bool {
        self.is_down
    }

    /// Nothing while the state is unknown.
    pub fn observation(&self) -> Option<&HealthObservation> {
        self.observation.as_ref()
    }

    pub fn on_chosen(&mut self, now: Instant) {
        match &mut self.ejection {
            Some(bench) if bench.until > now => {}
            Some(bench) if !bench.is_half_open => {
                (bench.until, bench.is_half_open) = (now + HALF_OPEN_TIMEOUT, true)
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

    pub fn on_failed(&mut self, now: Instant, why: &CloseReason) {
        self.observe(now, Some(why));
        let duration = match &self.ejection {
            Some(bench) if bench.is_half_open => (2 * bench.duration).min(MAX_EJECTION_TIME),
            // Flows that set out together fail together, and count as one.
            Some(bench) => bench.duration,
            None => BASE_EJECTION_TIME,
        };
        self.ejection = Some(Ejection { until: now + duration, duration, is_half_open: false });
    }

    /// Returns whether the check changed [`Self::fails_checks`].
    pub fn on_check(
        &mut self,
        now: Instant,
        failure: Option<&CloseReason>,
        streaks: HealthThresholds,
    ) -> bool {
        let passed = failure.is_none();
        self.streak = if passed == self.is_down { self.streak + 1 } else { 0 };
        let changes = self.streak >= if self.is_down { streaks.rise } else { streaks.fall };
        if changes {
            (self.is_down, self.streak) = (!passed, 0);
        }
        if passed {
            self.on_connected(now);
        } else if self.is_down || self.failure().is_some() {
            self.observe(now, failure);
        }
        changes
    }

    /// Notes the `obstacle` on the way to the target's exit, and forgets a failure that is known to
    /// be out of date. A target that `may_be_silent` passes its trial by refusing nothing.
    pub fn refresh(&mut self, now: Instant, obstacle: Option<&CloseReason>, may_be_silent: bool) {
        let was_cut_off = self.failure().is_some_and(|failure| {
            matches!(
                failure.code,
                CloseCode::UnknownNode | CloseCode::NodeDown | CloseCode::TrunkLost
            )
        });
        let has_passed_trial = may_be_silent
            && self.failure().is_some()
            && self.ejection.as_ref().is_none_or(|bench| bench.is_half_open && bench.until <= now);
        if obstacle.is_some() {
            self.observe(now, obstacle);
        } else if !self.is_down && (was_cut_off || has_passed_trial) {
            self.observation = None;
        }
    }

    /// For when checks have been turned off, and so could never bring the target up.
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
        let same = self.observation.take().filter(|it| it.failure.is_some() == failure.is_some());
        let since = same.map_or(now, |it| it.since);
        self.observation =
            Some(HealthObservation { failure: failure.cloned(), since, latest: now });
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::Party;

    use super::*;

    static REFUSED: CloseReason = CloseReason::new(CloseCode::ConnectionRefused, Party::Target);

    #[test]
    fn a_target_is_reported_down_from_its_first_failure_until_it_is_reached() {
        let start = Instant::now();
        let later = start + 10 * MAX_EJECTION_TIME;
        let mut health = TargetHealth::default();
        health.on_failed(start, &REFUSED);
        health.refresh(later, None, false);
        assert!(health.is_up(later) && health.failure() == Some(&REFUSED));
        health.on_failed(later, &REFUSED);
        assert_eq!(health.observation().map(|it| [it.since, it.latest]), Some([start, later]));
        health.on_connected(later);
        assert_eq!((health.failure(), health.observation().unwrap().since), (None, later));
    }

    #[test]
    fn the_state_is_unknown_once_the_exit_is_back_or_a_silent_target_has_passed_its_trial() {
        let start = Instant::now();
        let mut health = TargetHealth::default();
        health.refresh(start, Some(&CloseReason::new(CloseCode::NodeDown, Party::Peer)), false);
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
