//! The limit on data in flight after a queue has overflowed. It follows Cubic's curve (RFC 9438),
//! because the competing flows that it makes room for do.

use std::time::{Duration, Instant};

use super::PACKET;

/// RFC 9438 §4.6 and §5.1.
const BETA: f64 = 0.7;
const C: f64 = 0.4 * PACKET;
/// The growth in each round trip that matches Reno's throughput (RFC 9438 §4.3).
const RENO_STEP: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA) * PACKET;

/// Loss-based flows take far more round trips than this to fill a queue again.
const QUICK_ROUNDS: u32 = 16;
const MAX_REPEATS: u32 = 3;

#[derive(Debug)]
pub(super) struct InflightLimit {
    reduced_at: Instant,
    /// The bytes in flight when the queue overflowed.
    w_max: f64,
    /// The seconds that the curve takes to return to `w_max`, which the RFC calls K.
    recovery: f64,
    bytes: f64,
    /// How many reductions in a row came within [`QUICK_ROUNDS`] of the previous one.
    repeats: u32,
}

impl InflightLimit {
    pub fn reduce(now: Instant, w_max: f64, previous: Option<&Self>, rtt: Duration) -> Self {
        let repeats = previous
            .filter(|previous| now < previous.reduced_at + QUICK_ROUNDS * rtt)
            .map_or(0, |previous| previous.repeats + 1);
        Self {
            reduced_at: now,
            w_max,
            recovery: (w_max * (1.0 - BETA) / C).cbrt(),
            bytes: BETA * w_max,
            repeats,
        }
    }

    /// Whether the queue overflows however often the limit is reduced. A competing flow then
    /// ignores loss, as BBRv1 does, and would take all the capacity that this one gave up.
    pub fn is_ineffective(&self) -> bool {
        self.repeats >= MAX_REPEATS
    }

    pub fn grow(&mut self, now: Instant, rtt: Duration) {
        let time = (now - self.reduced_at).as_secs_f64();
        let cubic = self.w_max + C * (time - self.recovery).powi(3);
        self.bytes = cubic.max(BETA * self.w_max + RENO_STEP * time / rtt.as_secs_f64());
    }

    pub fn bytes(&self) -> f64 {
        self.bytes
    }

    /// Packets that were sent before this belong to the same overflow.
    pub fn reduced_at(&self) -> Instant {
        self.reduced_at
    }
}
