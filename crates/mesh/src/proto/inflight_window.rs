//! The send window of a transport that runs over a byte stream or a circuit. What lies beneath is
//! reliable and has its own congestion control, but also deep buffers. This window keeps no more in
//! flight than the path has delivered in a few round trips.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::proto::routing::MinRttFilter;

/// One round trip's worth is in flight, and two more may wait behind a loss on some hop.
const GAIN: f64 = 3.0;
const INITIAL_WINDOW: f64 = (512 << 10) as f64;
const MIN_WINDOW: f64 = (64 << 10) as f64;
const MAX_WINDOW: f64 = (512 << 20) as f64;
/// On a short path, scheduling and not distance sets how long an acknowledgement takes.
const MIN_RTT: Duration = Duration::from_millis(5);
/// The share of the rate that is kept after a round trip that filled the window.
const DECAY: f64 = 0.9;
/// After a congestion mark the window falls to this share, as Cubic's does (RFC 9438 §4.6).
const MARK_DECREASE: f64 = 0.7;
/// It then grows by this factor in each round trip.
const MARK_RECOVERY: f64 = 1.05;
/// The most sends that are timed at once, even if the peer acknowledges none.
const MAX_MARKS: usize = 4096;

#[derive(Debug)]
pub struct InflightWindow {
    sent: u64,
    acked: u64,
    marks: VecDeque<SendMark>,
    /// The delivery rate in bytes a second.
    rate: f64,
    /// The current round trip ends when this many bytes are acknowledged.
    round_end: u64,
    /// Whether the current round trip has filled the window.
    is_full: bool,
    /// Whether the previous round trip filled the window.
    was_full: bool,
    /// The most that a transit node can hold, as its congestion marks have shown.
    ceiling: f64,
    /// Marks on the bytes below this belong to the last decrease.
    recovery_end: u64,
    min_rtt: MinRttFilter,
    pub rtt: Duration,
    pub last_ack: Instant,
}

#[derive(Debug)]
struct SendMark {
    end: u64,
    at: Instant,
    acked: u64,
}

impl InflightWindow {
    /// `rtt` is an estimate from the handshake.
    pub fn new(now: Instant, rtt: Duration) -> Self {
        let rate = INITIAL_WINDOW / GAIN / rtt.max(MIN_RTT).as_secs_f64();
        Self {
            sent: 0,
            acked: 0,
            marks: VecDeque::new(),
            rate,
            round_end: 0,
            is_full: false,
            was_full: false,
            ceiling: MAX_WINDOW,
            recovery_end: 0,
            min_rtt: MinRttFilter::new(now, rtt),
            rtt,
            last_ack: now,
        }
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    pub fn capacity(&self) -> i64 {
        let window = GAIN * self.rate * self.min_rtt.get().max(MIN_RTT).as_secs_f64();
        let in_flight = (self.sent - self.acked) as f64;
        // The ceiling falls by much at once. Urgent messages may overdraw, and must not wait for that.
        (window.clamp(MIN_WINDOW, MAX_WINDOW).min(self.ceiling.max(in_flight)) - in_flight) as i64
    }

    pub fn on_sent(&mut self, now: Instant, bytes: usize) {
        self.sent += bytes as u64;
        self.is_full |= self.capacity() <= 0;
        if self.marks.len() < MAX_MARKS {
            self.marks.push_back(SendMark { end: self.sent, at: now, acked: self.acked });
        }
    }

    pub fn on_congestion_mark(&mut self) {
        if self.acked >= self.recovery_end {
            let in_flight = (self.sent - self.acked) as f64;
            self.ceiling = (MARK_DECREASE * in_flight).clamp(MIN_WINDOW, self.ceiling);
            self.recovery_end = self.sent + 1;
        }
    }

    pub fn on_ack(&mut self, now: Instant, total: u64) {
        self.acked = total.clamp(self.acked, self.sent);
        self.last_ack = now;
        if self.acked >= self.round_end {
            self.rate *= if self.is_full { DECAY } else { 1.0 };
            self.ceiling = (self.ceiling * MARK_RECOVERY).min(MAX_WINDOW);
            self.was_full = std::mem::take(&mut self.is_full);
            self.round_end = self.sent + 1;
        }
        let done = self.marks.partition_point(|mark| mark.end <= self.acked);
        if let Some(mark) = self.marks.drain(..done).next_back() {
            let rtt = now - mark.at;
            self.rtt = rtt.min((7 * self.rtt + rtt) / 8);
            // A full window causes its own delay, which would then enlarge the window further.
            if !(self.is_full || self.was_full) || rtt < self.min_rtt.get() {
                self.min_rtt.add(now, rtt);
            }
            self.rate =
                self.rate.max((self.acked - mark.acked) as f64 / rtt.max(MIN_RTT).as_secs_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the utilisation of a link with an endless queue, and the final delay.
    /// A queue that is longer than `mark_at` marks its messages.
    fn fill(bytes_per_ms: u64, mark_at: u64) -> (f64, Duration) {
        let start = Instant::now();
        let ms = Duration::from_millis(1);
        let mut window = InflightWindow::new(start, 150 * ms);
        let mut delivered = 0;
        let mut acks = VecDeque::from([0; 100]);
        for step in 0..60_000 {
            let now = start + step * ms;
            window.on_ack(now, acks.pop_front().unwrap());
            if window.sent - delivered > mark_at {
                window.on_congestion_mark();
            }
            if let capacity @ 1.. = window.capacity() {
                window.on_sent(now, capacity as usize);
            }
            delivered = window.sent.min(delivered + bytes_per_ms);
            acks.push_back(delivered);
        }
        (
            delivered as f64 / (bytes_per_ms * 60_000) as f64,
            (window.sent - window.acked) as u32 / bytes_per_ms as u32 * ms,
        )
    }

    #[test]
    fn congestion_marks_shorten_the_queue_and_leave_the_link_full() {
        let (share, delay) = fill(12_500, 12_500 * 60);
        assert!(share > 0.95 && delay < Duration::from_millis(180), "{share}, {delay:?}");
    }

    #[test]
    fn it_fills_slow_and_fast_links_and_keeps_their_queues_short() {
        for bytes_per_ms in [250, 12_500, 125_000] {
            let (share, delay) = fill(bytes_per_ms, u64::MAX);
            assert!(
                share > 0.95 && delay < Duration::from_millis(500),
                "{bytes_per_ms}: {share}, {delay:?}"
            );
        }
    }
}
