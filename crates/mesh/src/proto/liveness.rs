//! Detects a path that has stopped answering. There are two verdicts, both counted from the first
//! send that has had no acknowledgement. On an idle path, pings provide something to acknowledge.
//!
//! A path is *stalled* soon after an acknowledgement was due. That only moves traffic to another
//! path that is ready, so a mistake costs little. It is *dead* much later, which changes routes.

use std::time::{Duration, Instant};

/// With three round trips added, this covers three pings lost in a row, or a byte stream that is
/// delayed by two losses.
const DEAD_TIMEOUT: Duration = Duration::from_millis(600);
/// With one and a half round trips added, this covers a delayed acknowledgement and a lost packet,
/// given [`PingIntervals::FAST`].
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a slow acknowledgement raises the time to a stall.
const PATIENCE_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PingIntervals {
    pub idle: Duration,
    /// The interval after traffic, and while an acknowledgement is awaited.
    pub active: Duration,
}

#[derive(Debug)]
pub struct Liveness {
    pub intervals: PingIntervals,
    last_ack: Instant,
    last_ping: Instant,
    /// The time of the first send since the last acknowledgement.
    unacked_since: Option<Instant>,
    has_traffic: bool,
    /// The longest recent wait that ended in an acknowledgement, and when it ended.
    longest_wait: Duration,
    longest_wait_at: Instant,
}

impl PingIntervals {
    pub const NORMAL: Self =
        Self { idle: Duration::from_secs(1), active: Duration::from_millis(200) };
    /// For a path whose traffic has another to move to.
    pub const FAST: Self = Self { active: Duration::from_millis(50), ..Self::NORMAL };
    /// For a connection that only needs its NATs to remember it.
    pub const KEEPALIVE: Self = Self { idle: Duration::from_secs(10), ..Self::NORMAL };

    /// For one of a node's `trunks` that carries nothing. All of those together get about ten pings
    /// a second.
    pub fn unused(trunks: usize) -> Self {
        let idle = Duration::from_millis(100 * trunks as u64);
        Self { idle: idle.clamp(Self::NORMAL.idle, Self::KEEPALIVE.idle), ..Self::NORMAL }
    }
}

impl Liveness {
    pub fn new(now: Instant, intervals: PingIntervals) -> Self {
        Self {
            intervals,
            last_ack: now,
            last_ping: now,
            unacked_since: None,
            has_traffic: false,
            longest_wait: Duration::ZERO,
            longest_wait_at: now,
        }
    }

    /// Notes that the latest acknowledgement arrived at `time`.
    pub fn on_ack(&mut self, time: Instant) {
        if time <= self.last_ack {
            return;
        }
        self.last_ack = time;
        let wait = self.unacked_since.take().map_or(Duration::ZERO, |since| time - since);
        if wait >= self.longest_wait || time > self.longest_wait_at + PATIENCE_TIME {
            self.longest_wait = wait;
            self.longest_wait_at = time;
        }
    }

    pub fn on_sent(&mut self, now: Instant) {
        self.unacked_since.get_or_insert(now);
        self.has_traffic = true;
    }

    /// Returns whether a ping is due, and counts it as sent.
    pub fn take_ping(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_ping();
        if is_due {
            self.unacked_since.get_or_insert(now);
            self.last_ping = now;
            self.has_traffic = false;
        }
        is_due
    }

    pub fn next_ping(&self) -> Instant {
        let PingIntervals { idle, active } = self.intervals;
        let is_active = self.has_traffic || self.unacked_since.is_some();
        self.last_ack.max(self.last_ping) + if is_active { active.min(idle) } else { idle }
    }

    /// When the path counts as stalled, unless an acknowledgement comes first. A path that has
    /// lately been slow and recovered gets that long again, and a little more.
    pub fn stalls_at(&self, min_rtt: Duration) -> Option<Instant> {
        let wait = (STALL_TIMEOUT + min_rtt * 3 / 2).max(self.longest_wait * 5 / 4);
        Some(self.unacked_since? + wait.min(DEAD_TIMEOUT + 3 * min_rtt))
    }

    /// When the path counts as dead, unless an acknowledgement comes first.
    pub fn dies_at(&self, rtt: Duration) -> Option<Instant> {
        Some(self.unacked_since? + DEAD_TIMEOUT + 3 * rtt)
    }

    /// For how long the path has been dead, or `None` if it is alive.
    pub fn dead_for(&self, now: Instant, rtt: Duration) -> Option<Duration> {
        now.checked_duration_since(self.dies_at(rtt)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_cut_path_is_dead_within_a_second_under_traffic_and_two_when_idle() {
        for (is_busy, expected) in [(true, 830), (false, 1630)] {
            let start = Instant::now();
            let mut liveness = Liveness::new(start - MS, PingIntervals::NORMAL);
            if is_busy {
                liveness.on_sent(start - MS);
            }
            liveness.on_ack(start);
            let noticed = (0..).find(|&step| {
                liveness.take_ping(start + step * MS);
                liveness.dead_for(start + step * MS, 10 * MS).is_some()
            });
            assert_eq!(noticed, Some(expected));
            liveness.on_ack(start + 5000 * MS);
            assert_eq!(liveness.dead_for(start + 9000 * MS, 10 * MS), None);
        }
    }

    #[test]
    fn a_path_that_has_stalled_and_recovered_gets_longer_for_a_while() {
        let start = Instant::now();
        let mut liveness = Liveness::new(start, PingIntervals::FAST);
        let mut time_to_stall = |sent: u32, wait: u32| {
            liveness.on_sent(start + sent * MS);
            let stall = liveness.stalls_at(100 * MS).unwrap() - (start + sent * MS);
            liveness.on_ack(start + (sent + wait) * MS);
            stall.as_millis()
        };
        assert_eq!(time_to_stall(0, 400), 250);
        assert_eq!(time_to_stall(1000, 100), 500);
        assert_eq!(time_to_stall(30_000, 100), 500);
        assert_eq!(time_to_stall(31_000, 100), 250);
    }
}
