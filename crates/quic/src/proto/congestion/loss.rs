//! Tells congestion from random loss. Loss while the queue is empty is the path's own, and sets the
//! baseline. Only loss well above the baseline, while a queue stands, counts as congestion.

use std::time::Duration;

use super::JITTER;

/// The packets over which the path's own loss is averaged.
const WINDOW_PACKETS: f64 = 20_000.0;
/// On a path that loses packets in every round, chance often puts this many close together.
const MAX_CLUSTER: f64 = 3.0;
/// A queue counts as seen for this many rounds, which span several probes.
const QUEUE_MEMORY: u32 = 32;
/// The sender makes up for no more loss than this, so that a drain still sends less than arrives.
const MAX_RANDOM_LOSS: f64 = 0.2;
/// The estimate is a maximum of noisy samples, which already makes up for about this much loss.
const COVERED_LOSS: f64 = 0.02;

#[derive(Debug, Default)]
pub(super) struct LossClassifier {
    /// The counts from times when the queue was empty.
    baseline: LossCounts,
    /// The highest round-trip time that has passed for an empty queue in those counts.
    baseline_rtt: Duration,
    /// The counts of this round from times when a queue stood.
    queued: LossCounts,
    /// The rounds for which the bottleneck is still known to have a queue.
    queue_memory: u32,
}

#[derive(Debug, Default)]
struct LossCounts {
    packets: f64,
    lost: f64,
}

impl LossClassifier {
    pub fn on_delivered(&mut self, packets: u64, queueing: bool) {
        self.counts(queueing).packets += packets as f64;
    }

    /// Returns by how many packets this round's loss exceeds what chance explains. `flight` is the
    /// number of packets in flight.
    pub fn on_lost(&mut self, packets: u64, flight: f64, queueing: bool) -> f64 {
        let counts = self.counts(queueing);
        counts.packets += packets as f64;
        counts.lost += packets as f64;
        if !queueing {
            return 0.0;
        }
        let rate = self.baseline_rate();
        let expected = self.queued.packets * rate;
        // The margin is four standard deviations of a Poisson count, as each loss repeats the test.
        self.queued.lost - expected - 4.0 * expected.sqrt() - (flight * rate).min(MAX_CLUSTER)
    }

    /// The random loss that the sender must make up for to fill the path. A policer or a shallow
    /// queue also drops without a rise in delay, so this is zero unless a queue has been seen.
    pub fn random_loss(&self) -> f64 {
        let loss = (self.baseline_rate() - COVERED_LOSS).clamp(0.0, MAX_RANDOM_LOSS);
        if self.queue_memory > 0 { loss } else { 0.0 }
    }

    pub fn on_standing_queue(&mut self) {
        self.queue_memory = QUEUE_MEMORY;
    }

    /// `measured` is whether the sender had enough data in this round to have built a queue.
    pub fn end_round(&mut self, base_rtt: Duration, measured: bool) {
        self.queue_memory = self.queue_memory.saturating_sub(measured.into());
        self.queued = LossCounts::default();
        // The queue was not empty after all, so the baseline may hold losses from its overflow.
        if self.baseline_rtt > base_rtt + (base_rtt / 8).max(JITTER) {
            *self = Self::default();
        }
        self.baseline_rtt = self.baseline_rtt.max(base_rtt);
        if self.baseline.packets > WINDOW_PACKETS {
            self.baseline.lost *= WINDOW_PACKETS / self.baseline.packets;
            self.baseline.packets = WINDOW_PACKETS;
        }
    }

    fn baseline_rate(&self) -> f64 {
        self.baseline.lost / self.baseline.packets.max(1.0)
    }

    fn counts(&mut self, queueing: bool) -> &mut LossCounts {
        if queueing { &mut self.queued } else { &mut self.baseline }
    }
}
