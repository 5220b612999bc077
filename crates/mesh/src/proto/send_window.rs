//! The window of a carrier that runs over a byte stream. The stream is reliable and has its own
//! congestion control, but also deep buffers, in which every flow would wait behind a bulk one.
//! This keeps no more under way than the path has shown that it delivers in a few round trips.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::proto::routing::MinRttFilter;

/// One round trip's worth is under way, and two may wait behind a loss on some hop.
const GAIN: f64 = 3.0;
const INITIAL_WINDOW: f64 = (512 << 10) as f64;
const WINDOW_RANGE: (f64, f64) = ((64 << 10) as f64, (512 << 20) as f64);
/// On a short path the scheduler, not the distance, sets how long an acknowledgement takes.
const MIN_RTT: Duration = Duration::from_millis(5);
/// What is kept of the rate after a round trip that filled the window and did not reach it.
const DECAY: f64 = 0.9;
/// Sendings that are being timed. A peer that acknowledges none cannot make it more.
const MAX_MARKS: usize = 4096;

#[derive(Debug)]
pub struct InflightWindow {
    sent: u64,
    acked: u64,
    marks: VecDeque<SendMark>,
    /// In bytes a second.
    rate: f64,
    /// The round trip ends when this much is acknowledged, and whether it has filled the window.
    round: (u64, bool),
    /// Whether the round trip before had filled it.
    was_full: bool,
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
    /// `rtt` is a guess, from the handshake.
    pub fn new(now: Instant, rtt: Duration) -> Self {
        let rate = INITIAL_WINDOW / GAIN / rtt.max(MIN_RTT).as_secs_f64();
        Self {
            sent: 0,
            acked: 0,
            marks: VecDeque::new(),
            rate,
            round: (0, false),
            was_full: false,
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
        window.clamp(WINDOW_RANGE.0, WINDOW_RANGE.1) as i64 - (self.sent - self.acked) as i64
    }

    pub fn on_sent(&mut self, now: Instant, bytes: usize) {
        self.sent += bytes as u64;
        self.round.1 |= self.capacity() <= 0;
        if self.marks.len() < MAX_MARKS {
            self.marks.push_back(SendMark { end: self.sent, at: now, acked: self.acked });
        }
    }

    pub fn on_ack(&mut self, now: Instant, total: u64) {
        (self.acked, self.last_ack) = (total.clamp(self.acked, self.sent), now);
        if self.acked >= self.round.0 {
            self.rate *= if self.round.1 { DECAY } else { 1.0 };
            (self.was_full, self.round) = (self.round.1, (self.sent + 1, false));
        }
        let done = self.marks.partition_point(|mark| mark.end <= self.acked);
        if let Some(mark) = self.marks.drain(..done).next_back() {
            let rtt = now - mark.at;
            self.rtt = rtt.min((7 * self.rtt + rtt) / 8);
            // While the window is full the delay is of its own making, and would feed on itself.
            if !(self.round.1 || self.was_full) || rtt < self.min_rtt.get() {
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

    /// The share of a link with an endless queue that is used, and the delay at the end.
    fn fill(bytes_per_ms: u64) -> (f64, Duration) {
        let start = Instant::now();
        let ms = Duration::from_millis(1);
        let mut flight = InflightWindow::new(start, 150 * ms);
        let mut delivered = 0;
        let mut acks = VecDeque::from([0; 100]);
        for step in 0..60_000 {
            let now = start + step * ms;
            flight.on_ack(now, acks.pop_front().unwrap());
            if let room @ 1.. = flight.capacity() {
                flight.on_sent(now, room as usize);
            }
            delivered = flight.sent.min(delivered + bytes_per_ms);
            acks.push_back(delivered);
        }
        (
            delivered as f64 / (bytes_per_ms * 60_000) as f64,
            (flight.sent - flight.acked) as u32 / bytes_per_ms as u32 * ms,
        )
    }

    #[test]
    fn it_fills_slow_and_fast_links_and_keeps_their_queues_short() {
        for bytes_per_ms in [250, 12_500, 125_000] {
            let (share, delay) = fill(bytes_per_ms);
            assert!(
                share > 0.95 && delay < Duration::from_millis(500),
                "{bytes_per_ms}: {share}, {delay:?}"
            );
        }
    }
}
