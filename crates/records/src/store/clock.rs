//! The time by which the store lets records expire. Removal cannot be undone, so this clock follows
//! the machine's forward only once the machine has kept to its new time for a day. Until then it
//! counts the time that passes. A long stop looks the same as a jump, and delays removal likewise.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{debug, info};

use super::{FlowStore, HOUR};
use crate::{from_unix_millis, unix_millis};

/// In milliseconds. Records expire by the hour, so a shorter jump is followed at once.
const JUMP_TOLERANCE: i64 = HOUR;
/// How long a node must run after a jump before it follows it, in milliseconds.
const JUMP_HOLD_DOWN: i64 = 24 * HOUR;
/// Between two writes of the file. A restart takes what is not written for a jump within the tolerance.
const SAVE_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct RetentionClock {
    file: PathBuf,
    state: State,
    last_read: Instant,
    last_saved: Option<Instant>,
}

/// Its times are milliseconds since 1970.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct State {
    time: i64,
    jump: Option<ClockJump>,
}

/// A later time that the machine's clock has shown.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct ClockJump {
    time: i64,
    /// How long the node has run since, in milliseconds.
    age: i64,
}

impl RetentionClock {
    /// Without a readable file, the clock starts at the end of the hour that was last stored.
    pub fn open(store: &FlowStore) -> Result<Self> {
        let file = store.ensure_dir("")?.join("clock.json");
        let state = match farspan_state::read_json(&file) {
            Ok(Some(state)) => state,
            _ => {
                let segments = store.lock_shared()?.1.segments;
                let newest = segments.iter().max_by_key(|segment| segment.last);
                let time = newest.map_or(unix_millis(SystemTime::now()), |it| (it.hour + 1) * HOUR);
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
                // An old file only delays removal, and a full disk must not.
                Err(error) => debug!("{error:#}"),
            }
        }
        from_unix_millis(self.state.time)
    }
}

impl State {
    /// Moves on by `elapsed`, at whose end the machine's clock shows `shown`.
    fn advance(&mut self, elapsed: i64, shown: i64) {
        self.time = self.time.saturating_add(elapsed);
        if shown <= self.time.saturating_add(JUMP_TOLERANCE) {
            *self = Self { time: shown, jump: None };
            return;
        }
        let jump = self
            .jump
            .map(|ClockJump { time, age }| ClockJump {
                time: time.saturating_add(elapsed),
                age: age.saturating_add(elapsed),
            })
            .filter(|jump| jump.time <= shown + JUMP_TOLERANCE)
            .unwrap_or(ClockJump { time: shown, age: 0 });
        if jump.age < JUMP_HOLD_DOWN {
            self.jump = Some(jump);
        } else {
            *self = Self { time: jump.time.min(shown), jump: None };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: i64 = 365 * 24;

    /// The clock's time in hours, after the machine's has shown each of `readings` an hour apart.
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
