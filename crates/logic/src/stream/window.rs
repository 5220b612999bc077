//! How far ahead of its reader a stream may run. It follows the reader's rate.

use std::time::{Duration, Instant};

use super::INITIAL_CREDIT;
use crate::memory::{GUARANTEE, Pace};

/// The window in round trips' worth of reading. On a fast lossy link some packet is lost twice in
/// most round trips, and holds up the reader for two; the credit's own journey takes the third.
const ROUND_TRIPS: u64 = 4;
/// Enough for 3.5 Gbit/s over 300 ms with that margin.
const MAX: u64 = 512 << 20;
/// On a short path the scheduler, not the distance, sets how long credit takes to return.
const MIN_PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(super) struct Window {
    size: u64,
    period_start: Instant,
    read_in_period: u64,
    /// Since when data has waited for the reader without a break.
    backlog_since: Option<Instant>,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self { size: INITIAL_CREDIT, period_start: now, read_in_period: 0, backlog_since: None }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn set_backlog(&mut self, now: Instant, waiting: bool) {
        self.backlog_since = waiting.then(|| self.backlog_since.unwrap_or(now));
    }

    pub fn pace(&self, now: Instant, rtt: Duration) -> Pace {
        match self.backlog_since {
            Some(since) if now > since + rtt + 10 * MIN_PERIOD => Pace::Lags,
            _ => Pace::KeepsUp,
        }
    }

    /// The window grows at once, but shrinks only when the reader is what holds the flow back,
    /// so a flow that was merely idle still starts fast.
    pub fn on_delivered(&mut self, now: Instant, bytes: u64, rtt: Duration) {
        let (period, elapsed) = (rtt.max(MIN_PERIOD), now - self.period_start);
        if elapsed >= period {
            if self.pace(now, rtt) == Pace::Lags {
                let per_period = self.read_in_period as f64 * period.div_duration_f64(elapsed);
                self.size = (ROUND_TRIPS * per_period as u64).max(self.size / 2);
            }
            (self.period_start, self.read_in_period) = (now, 0);
        }
        self.read_in_period += bytes;
        self.size = self.size.max(ROUND_TRIPS * self.read_in_period).clamp(GUARANTEE as u64, MAX);
    }
}
