//! A token bucket that spreads packets over time, and counts the tokens that went unused.

use std::time::{Duration, Instant};

use super::PACKET;

/// An idle sender may send this much time's worth at once, which is about one timer tick.
const BURST: Duration = Duration::from_millis(2);
const MIN_BURST: f64 = 10.0 * PACKET;
/// A sender with a backlog may catch up on this much time after the scheduler delayed it. Lost time
/// would look like a slower path, and the rate would keep falling on a busy machine.
const CATCH_UP: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Pacer {
    tokens: f64,
    updated: Instant,
    idle: bool,
    unused: f64,
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { tokens: MIN_BURST, updated: now, idle: false, unused: 0.0 }
    }

    pub fn advance(&mut self, now: Instant, rate: f64) {
        let capacity =
            (rate * if self.idle { BURST } else { CATCH_UP }.as_secs_f64()).max(MIN_BURST);
        let earned = rate * now.saturating_duration_since(self.updated).as_secs_f64();
        let kept = earned.min((capacity - self.tokens).max(0.0));
        if self.idle {
            self.unused += earned - kept;
        }
        self.tokens += kept;
        self.updated = self.updated.max(now);
    }

    pub fn on_idle(&mut self) {
        self.idle = true;
    }

    pub fn on_sent(&mut self, bytes: u64) {
        self.tokens -= bytes as f64;
        self.idle = false;
    }

    pub fn tokens(&self) -> f64 {
        self.tokens
    }

    /// The running total of bytes that could have been sent, had there been any.
    pub fn unused(&self) -> f64 {
        self.unused
    }

    /// When there will be tokens for a packet.
    pub fn ready_at(&self, rate: f64) -> Instant {
        self.updated + Duration::from_secs_f64((PACKET - self.tokens).max(0.0) / rate)
    }
}
