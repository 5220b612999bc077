//! The bottleneck's rate: the highest delivery rate of the last ten rounds that filled the path.
//!
//! A sample spans from a packet's sending to its acknowledgement, as in
//! draft-cheng-iccrg-delivery-rate-estimation. Packets that are sent together share one record.
//! Events may come slightly out of order, since several connections can share the estimate.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::AckEvent;

const ROUNDS: usize = 10;

#[derive(Debug)]
pub(super) struct BandwidthEstimator {
    /// The state at the sending of each burst in flight, oldest first.
    bursts: VecDeque<BurstState>,
    /// The state at the latest sending.
    sending: SendState,
    delivery: DeliveryState,
    /// The best sample of each round; the first is the current one.
    round_max: [f64; ROUNDS],
    estimate: f64,
    /// Whether this round had a sample that was not application-limited.
    measured: bool,
}

#[derive(Debug, Clone, Copy)]
struct BurstState {
    sending: SendState,
    delivery: DeliveryState,
}

/// The running totals at the end of a burst.
#[derive(Debug, Clone, Copy)]
struct SendState {
    at: Instant,
    bytes: u64,
    /// The bytes that could have been sent, had there been any.
    unused: f64,
}

/// The state of delivery, as of the latest acknowledgement.
#[derive(Debug, Clone, Copy)]
struct DeliveryState {
    bytes: u64,
    /// When the acknowledgement would have come, had nothing held it.
    at: Instant,
    /// The burst of the newest delivered packet.
    newest: SendState,
}

impl BandwidthEstimator {
    pub fn new(now: Instant) -> Self {
        let sending = SendState { at: now, bytes: 0, unused: 0.0 };
        Self {
            bursts: VecDeque::new(),
            sending,
            delivery: DeliveryState { bytes: 0, at: now, newest: sending },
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
    pub fn on_sent(&mut self, now: Instant, bytes: u64, from_idle: bool, unused: f64) {
        let at = self.sending.at.max(now);
        if from_idle {
            self.delivery.at = at;
            self.delivery.newest.at = at;
            self.delivery.newest.bytes = self.sending.bytes;
        }
        self.sending = SendState { at, bytes: self.sending.bytes + bytes, unused };
        match self.bursts.back_mut() {
            Some(last) if last.sending.at == at => last.sending = self.sending,
            _ => {
                self.bursts.push_back(BurstState { sending: self.sending, delivery: self.delivery })
            }
        }
    }

    /// `standing_rtt` is the round-trip time of an acknowledgement that nothing held.
    pub fn on_ack(&mut self, now: Instant, ack: AckEvent, standing_rtt: Duration) {
        self.delivery.bytes += ack.bytes;
        while self.bursts.get(1).is_some_and(|next| next.sending.at <= ack.newest_sent) {
            self.bursts.pop_front();
        }
        let Some(&BurstState { sending, delivery: start }) = self.bursts.front() else { return };
        // A sample that began at a late acknowledgement would count the backlog behind it as speed.
        self.delivery.at = now.min(sending.at + standing_rtt);
        self.delivery.newest = sending;
        // Acknowledgements can bunch up, but data cannot arrive faster than it was sent.
        let interval = (now - start.at).max(sending.at - start.newest.at);
        let bytes = (self.delivery.bytes - start.bytes).min(sending.bytes - start.newest.bytes);
        if interval.is_zero() {
            return;
        }
        let rate = bytes as f64 / interval.as_secs_f64();
        self.measured |= sending.unused - start.newest.unused <= bytes as f64 / 8.0;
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
