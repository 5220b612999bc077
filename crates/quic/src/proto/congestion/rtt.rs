//! The round-trip time of the empty path, and that of the path as it is now.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{AckEvent, JITTER};

/// The round-trip time that is assumed until one is measured.
const INITIAL_RTT: Duration = Duration::from_millis(100);
/// How long a minimum is valid without a new sample near it, as in BBR.
const MIN_RTT_WINDOW: Duration = Duration::from_secs(10);
/// A busy host holds acknowledgements for up to 20 ms, and then needs time to catch up.
const RECENT_WINDOW: Duration = Duration::from_millis(30);
/// Among this many packets, one is likely to meet most of the path's jitter.
const PERIOD_PACKETS: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct RttFilter {
    min: Option<RttSample>,
    /// The recent samples that no later one has undercut, by time of sending. The first is lowest.
    recent: VecDeque<RttSample>,
    period: Option<Period>,
    /// The lowest peak of any period since the minimum was last replaced.
    lowest_peak: Option<Duration>,
}

/// A run of samples that is long enough to show the path's jitter.
#[derive(Debug)]
struct Period {
    start: Instant,
    packets: u64,
    peak: Duration,
}

#[derive(Debug, Clone, Copy)]
struct RttSample {
    rtt: Duration,
    at: Instant,
}

impl RttFilter {
    pub fn on_ack(&mut self, now: Instant, ack: AckEvent) {
        let sent = ack.newest_sent;
        let rtt = now.saturating_duration_since(sent);
        let min = self.min.map_or(rtt, |min| min.rtt);
        if rtt <= min + (min / 32).max(JITTER / 3) {
            self.min = Some(RttSample { rtt: min.min(rtt), at: now });
        }
        let at = self.recent.back().map_or(sent, |last| last.at.max(sent));
        let window = RECENT_WINDOW.min(self.min() / 2);
        while self.recent.back().is_some_and(|last| last.rtt >= rtt) {
            self.recent.pop_back();
        }
        while self.recent.front().is_some_and(|first| first.at + window < at) {
            self.recent.pop_front();
        }
        self.recent.push_back(RttSample { rtt, at });

        let period = self.period.get_or_insert(Period { start: at, packets: 0, peak: rtt });
        period.packets += ack.packets;
        period.peak = period.peak.max(rtt);
        if period.packets >= PERIOD_PACKETS && at >= period.start + window {
            self.lowest_peak = Some(period.peak.min(self.lowest_peak.unwrap_or(Duration::MAX)));
            self.period = None;
        }
    }

    pub fn min(&self) -> Duration {
        self.min.map_or(INITIAL_RTT, |min| min.rtt.max(Duration::from_micros(100)))
    }

    /// The round-trip time with jitter but no queue. On a path that keeps order, each packet waits
    /// for the slowest before it, so a fast flow never sees the minimum.
    pub fn base(&self) -> Duration {
        self.lowest_peak.unwrap_or_default().clamp(self.min(), 2 * self.min())
    }

    pub fn is_queueing(&self) -> bool {
        self.latest() > self.queue_threshold()
    }

    pub fn has_standing_queue(&self) -> bool {
        self.standing() > self.queue_threshold()
    }

    /// The lowest recent sample. A queue raises it, but acknowledgements that were held do not.
    pub fn standing(&self) -> Duration {
        self.recent.front().map_or(INITIAL_RTT, |sample| sample.rtt)
    }

    pub fn latest(&self) -> Duration {
        self.recent.back().map_or(INITIAL_RTT, |sample| sample.rtt)
    }

    pub fn is_min_expired(&self, now: Instant) -> bool {
        self.min.is_some_and(|min| now > min.at + MIN_RTT_WINDOW)
    }

    pub fn replace_min(&mut self, now: Instant, rtt: Duration) {
        self.lowest_peak = None;
        self.min = Some(RttSample { rtt, at: now });
    }

    fn queue_threshold(&self) -> Duration {
        let base = self.base();
        base + (base / 8).max(JITTER).max(base - self.min())
    }
}
