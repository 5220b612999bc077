//! The clock by which records expire. Deletion cannot be undone, so this clock follows a forward
//! jump of the system clock only after the new time has held for a day. Until then it advances by
//! the time that passes. A long shutdown looks like a jump, and delays deletion in the same way.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use farspan_model::{from_unix_millis, unix_millis};
use serde::{Deserialize, Serialize};
use tracing::{debug, info};

use super::{FlowStore, HOUR};

/// Records expire by the hour, so a jump of up to this many milliseconds is followed at once.
const JUMP_TOLERANCE: i64 = HOUR;
/// A node must run for this many milliseconds after a jump before the clock follows it.
const JUMP_HOLD_DOWN: i64 = 24 * HOUR;
/// After a restart, the time since the last save looks like a jump that is within the tolerance.
const SAVE_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct RetentionClock {
    file: PathBuf,
    state: State,
    last_read: Instant,
    last_saved: Option<Instant>,
}

/// The contents of `clock.json`. Times are milliseconds since 1970.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct State {
    time: i64,
    jump: Option<ClockJump>,
}

/// A later time that the system clock has shown.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct ClockJump {
    time: i64,
    /// How long the node has run since the jump, in milliseconds.
    age: i64,
}

impl RetentionClock {
    /// Without a readable file, the clock starts at the end of the hour that was stored last.
    pub fn open(store: &FlowStore) -> Result<Self> {
        let file = store.ensure_dir("")?.join("clock.json");
        let state = match farspan_state::read_json(&file) {
            Ok(Some(state)) => state,
            _ => {
                let segments = store.list()?.segments;
                let newest = segments.iter().max_by_key(|segment| segment.last);
                let time = newest
                    .map_or(unix_millis(SystemTime::now()), |segment| (segment.hour + 1) * HOUR);
                State { time, jump: None }
            }
        };
        Ok(Self { file, state, last_read: Instant::now(), last_saved: None })
    }

    pub fn now(&mut self) -> SystemTime {
        let before = self.state;
        let elapsed = std::mem::replace(&mut self.last_read, Instant::now()).elapsed();
        self.state.advance(elapsed.as_millis() as i64, unix_millis(SystemTime::now()));
        if before.jump.is_none() && self.state.jump.is_some() {
            info!(
                "the clock has jumped forward or the node was stopped, so records may outlast `retention` for a day"
            );
        }
        if self.last_saved.is_none_or(|time| time.elapsed() >= SAVE_INTERVAL) {
            match farspan_state::write_json(&self.file, &self.state) {
                Ok(()) => self.last_saved = Some(Instant::now()),
                // A stale file only delays deletion, and a full disk must not prevent it.
                Err(error) => debug!("{error:#}"),
            }
        }
        from_unix_millis(self.state.time)
    }
}

impl State {
    /// Advances by `elapsed`, after which the system clock reads `system_time`.
    fn advance(&mut self, elapsed: i64, system_time: i64) {
        self.time = self.time.saturating_add(elapsed);
        if system_time <= self.time.saturating_add(JUMP_TOLERANCE) {
            *self = Self { time: system_time, jump: None };
            return;
        }
        let jump = self
            .jump
            .map(|ClockJump { time, age }| ClockJump {
                time: time.saturating_add(elapsed),
                age: age.saturating_add(elapsed),
            })
            .filter(|jump| jump.time <= system_time + JUMP_TOLERANCE)
            .unwrap_or(ClockJump { time: system_time, age: 0 });
        if jump.age < JUMP_HOLD_DOWN {
            self.jump = Some(jump);
        } else {
            *self = Self { time: jump.time.min(system_time), jump: None };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: i64 = 365 * 24;

    /// Returns the clock's time in hours, after hourly `readings` of the system clock.
    fn follow(readings: impl IntoIterator<Item = i64>) -> i64 {
        let mut state = State { time: 0, jump: None };
        readings.into_iter().for_each(|hours| state.advance(HOUR, hours * HOUR));
        state.time / HOUR
    }

    #[test]
    fn a_jump_is_followed_only_after_it_has_lasted_a_day() {
        assert_eq!(follow(YEAR..YEAR + 24), 24);
        assert_eq!(follow(YEAR..=YEAR + 24), YEAR + 24);
    }

    #[test]
    fn a_jump_that_was_taken_back_does_not_count_towards_the_next() {
        assert_eq!(follow((YEAR..YEAR + 20).chain([21]).chain(YEAR..YEAR + 20)), 41);
    }

    #[test]
    fn a_second_jump_waits_for_a_day_of_its_own() {
        assert_eq!(follow((100..120).chain(YEAR..YEAR + 10)), 129);
    }

    #[test]
    fn a_clock_that_goes_back_is_followed_at_once() {
        assert_eq!(follow([1, 2, -50]), -50);
    }
}
