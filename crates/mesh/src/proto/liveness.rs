//! Whether a connection still gets through. Whatever is sent should be acknowledged soon, and when
//! nothing is, a ping stands in.

use std::time::{Duration, Instant};

const IDLE_PING: Duration = Duration::from_secs(1);
/// After traffic, and while an answer is awaited.
const ACTIVE_PING: Duration = Duration::from_millis(200);
/// With three round trips, it covers three pings lost in a row, or a stream held up by two losses.
const GRACE: Duration = Duration::from_millis(600);

#[derive(Debug)]
pub struct Liveness {
    last_ack: Instant,
    last_ping: Instant,
    /// The first sending since the last acknowledgement.
    unacked_since: Option<Instant>,
    has_traffic: bool,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self { last_ack: now, last_ping: now, unacked_since: None, has_traffic: false }
    }

    /// The latest acknowledgement came at `heard`.
    pub fn on_ack(&mut self, heard: Instant) {
        if heard > self.last_ack {
            (self.last_ack, self.unacked_since) = (heard, None);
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
            (self.last_ping, self.has_traffic) = (now, false);
        }
        is_due
    }

    pub fn next_ping(&self) -> Instant {
        let is_brisk = self.has_traffic || self.unacked_since.is_some();
        self.last_ack.max(self.last_ping) + if is_brisk { ACTIVE_PING } else { IDLE_PING }
    }

    /// By how much an acknowledgement is late, if one is.
    pub fn overdue(&self, now: Instant, rtt: Duration) -> Option<Duration> {
        now.checked_duration_since(self.unacked_since? + GRACE + 3 * rtt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_shows_within_a_second_under_traffic_and_two_when_idle() {
        for (is_busy, expected) in [(true, 830), (false, 1630)] {
            let start = Instant::now();
            let ms = Duration::from_millis(1);
            let mut pulse = Liveness::new(start - ms);
            if is_busy {
                pulse.on_sent(start - ms);
            }
            pulse.on_ack(start);
            let noticed = (0..).find(|&step| {
                pulse.take_ping(start + step * ms);
                pulse.overdue(start + step * ms, 10 * ms).is_some()
            });
            assert_eq!(noticed, Some(expected));
            pulse.on_ack(start + 5000 * ms);
            assert_eq!(pulse.overdue(start + 9000 * ms, 10 * ms), None);
        }
    }
}
