//! The bottleneck's rate: the highest delivery rate of the last ten rounds that filled the path.
//!
//! A sample spans from a packet's sending to its acknowledgement, as in
//! draft-cheng-iccrg-delivery-rate-estimation. Packets that are sent together share one record.

use std::collections::VecDeque;
use std::time::Instant;

use super::AckEvent;

const ROUNDS: usize = 10;

#[derive(Debug)]
pub(super) struct BandwidthEstimator {
    /// The state at the sending of each burst in flight, oldest first.
    bursts: VecDeque<BurstState>,
    delivery: DeliveryState,
    /// The best sample of each round; the first is the current one.
    round_max: [f64; ROUNDS],
    estimate: f64,
    /// Whether this round had a sample that was not application-limited.
    measured: bool,
}

#[derive(Debug, Clone, Copy)]
struct BurstState {
    sent: Instant,
    unused: f64,
    delivery: DeliveryState,
}

/// The state of delivery, as of the latest acknowledgement.
#[derive(Debug, Clone, Copy)]
struct DeliveryState {
    delivered: u64,
    at: Instant,
    /// When the newest delivered packet was sent, and the pacer's unused tokens by then.
    sent: Instant,
    unused: f64,
}

impl BandwidthEstimator {
    pub fn new(now: Instant) -> Self {
        let delivery = DeliveryState { delivered: 0, at: now, sent: now, unused: 0.0 };
        Self {
            bursts: VecDeque::new(),
            delivery,
            round_max: [0.0; ROUNDS],
            estimate: 0.0,
            measured: false,
        }
    }

    /// The estimate in bytes a second.
    pub fn estimate(&self) -> f64 {
        self.estimate
    }

    /// `unused` is the running total of bytes that could have been sent, had there been any.
    pub fn on_sent(&mut self, now: Instant, from_idle: bool, unused: f64) {
        if from_idle {
            self.delivery.at = now;
            self.delivery.sent = now;
        }
        if self.bursts.back().is_none_or(|last| last.sent < now) {
            self.bursts.push_back(BurstState { sent: now, unused, delivery: self.delivery });
        }
    }

    pub fn on_ack(&mut self, now: Instant, ack: AckEvent) {
        self.delivery.delivered += ack.bytes;
        self.delivery.at = now;
        while self.bursts.front().is_some_and(|burst| burst.sent < ack.newest_sent) {
            self.bursts.pop_front();
        }
        let Some(&BurstState { sent, unused, delivery: start }) =
            self.bursts.front().filter(|burst| burst.sent == ack.newest_sent)
        else {
            return;
        };
        self.delivery.sent = sent;
        self.delivery.unused = unused;
        // Acknowledgements can bunch up, but data cannot arrive faster than it was sent.
        let interval = (now - start.at).max(sent - start.sent);
        if interval.is_zero() {
            return;
        }
        let delivered = (self.delivery.delivered - start.delivered) as f64;
        let rate = delivered / interval.as_secs_f64();
        self.measured |= unused - start.unused <= delivered / 8.0;
        self.round_max[0] = self.round_max[0].max(rate);
        self.estimate = self.estimate.max(rate);
    }

    /// Returns whether the round measured the path. Only such rounds age the estimate, so an idle
    /// connection keeps it.
    pub fn end_round(&mut self) -> bool {
        if self.measured {
            self.estimate = self.round_max.into_iter().fold(0.0, f64::max);
            self.round_max.rotate_right(1);
            self.round_max[0] = 0.0;
        }
        std::mem::take(&mut self.measured)
    }
}
