//! The receive window: how far ahead of its reader a stream may run. It follows the reader's rate.

use std::time::{Duration, Instant};

use farspan_flow::proto::memory::GUARANTEE;

use super::INITIAL_CREDIT;
use super::meter::{MIN_PERIOD, RttRateMeter};

/// The window in round trips at the reader's rate. On a fast lossy link, some packet is lost twice
/// in most round trips and delays the reader by two. The credit takes a third to return.
const ROUND_TRIPS: u64 = 4;
/// This allows 3.5 Gbit/s over 300 ms with that margin.
const MAX_WINDOW: u64 = 512 << 20;

#[derive(Debug)]
pub(super) struct ReceiveWindow {
    size: u64,
    read_rate: RttRateMeter,
    /// Since when data has waited for the reader without a break.
    backlog_since: Option<Instant>,
}

impl Default for ReceiveWindow {
    fn default() -> Self {
        Self { size: INITIAL_CREDIT, read_rate: RttRateMeter::default(), backlog_since: None }
    }
}

impl ReceiveWindow {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn set_backlog(&mut self, now: Instant, waiting: bool) {
        self.backlog_since = waiting.then(|| self.backlog_since.unwrap_or(now));
    }

    pub fn reader_lags(&self, now: Instant, rtt: Duration) -> bool {
        self.backlog_since.is_some_and(|since| now > since + rtt + 10 * MIN_PERIOD)
    }

    /// The window grows at once, but shrinks only when the reader is what holds the flow back,
    /// so a flow that was merely idle still starts fast.
    pub fn on_delivered(&mut self, now: Instant, bytes: u64, rtt: Duration) {
        if let Some(rate) = self.read_rate.add(now, bytes, rtt)
            && self.reader_lags(now, rtt)
        {
            self.size = (ROUND_TRIPS * rate).max(self.size / 2);
        }
        self.grow(self.read_rate.per_round_trip(now, rtt));
    }

    /// The most that a reader which lags can take in a few round trips, which may be almost nothing.
    pub fn lagging_size(&self, now: Instant, rtt: Duration) -> Option<u64> {
        let size = || (ROUND_TRIPS * self.read_rate.per_round_trip(now, rtt)).max(GUARANTEE as u64);
        self.reader_lags(now, rtt).then(size)
    }

    /// The reader has taken all that it can, and `waiting` bytes lie behind a lost packet. They
    /// count as read, or every loss would hold back a flow that is speeding up. A new trunk
    /// triples its rate in each round trip that a repair takes, so the first of them count twice.
    pub fn on_gap(&mut self, waiting: usize) {
        let waiting = waiting as u64;
        self.grow(waiting + waiting.min(INITIAL_CREDIT));
    }

    fn grow(&mut self, rate: u64) {
        self.size = self.size.max(ROUND_TRIPS * rate).clamp(GUARANTEE as u64, MAX_WINDOW);
    }
}
