//! Detects a dead path. A path is declared dead when something that was sent on it has had no
//! acknowledgement for [`DEAD_TIMEOUT`] plus three round trips. On an idle path, keepalive pings
//! provide something to acknowledge.

use std::time::{Duration, Instant};

const IDLE_PING: Duration = Duration::from_secs(1);
/// The interval between pings after traffic, and while an acknowledgement is awaited.
const ACTIVE_PING: Duration = Duration::from_millis(200);
/// With three round trips added, this covers three pings lost in a row, or a byte stream that is
/// delayed by two losses.
const DEAD_TIMEOUT: Duration = Duration::from_millis(600);

#[derive(Debug)]
pub struct Liveness {
    last_ack: Instant,
    last_ping: Instant,
    /// The time of the first send since the last acknowledgement.
    unacked_since: Option<Instant>,
    has_traffic: bool,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self { last_ack: now, last_ping: now, unacked_since: None, has_traffic: false }
    }

    /// Notes that the latest acknowledgement arrived at `time`.
    pub fn on_ack(&mut self, time: Instant) {
        if time > self.last_ack {
            self.last_ack = time;
            self.unacked_since = None;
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
        let is_active = self.has_traffic || self.unacked_since.is_some();
        self.last_ack.max(self.last_ping) + if is_active { ACTIVE_PING } else { IDLE_PING }
    }

    /// For how long the path has been dead, or `None` if it is alive.
    pub fn dead_for(&self, now: Instant, rtt: Duration) -> Option<Duration> {
        now.checked_duration_since(self.unacked_since? + DEAD_TIMEOUT + 3 * rtt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_path_is_dead_within_a_second_under_traffic_and_two_when_idle() {
        for (is_busy, expected) in [(true, 830), (false, 1630)] {
            let start = Instant::now();
            let ms = Duration::from_millis(1);
            let mut liveness = Liveness::new(start - ms);
            if is_busy {
                liveness.on_sent(start - ms);
            }
            liveness.on_ack(start);
            let noticed = (0..).find(|&step| {
                liveness.take_ping(start + step * ms);
                liveness.dead_for(start + step * ms, 10 * ms).is_some()
            });
            assert_eq!(noticed, Some(expected));
            liveness.on_ack(start + 5000 * ms);
            assert_eq!(liveness.dead_for(start + 9000 * ms, 10 * ms), None);
        }
    }
}
