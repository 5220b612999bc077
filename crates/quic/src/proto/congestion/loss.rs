//! Tells congestion from random loss. Loss while the queue is empty is the path's own, and sets the
//! baseline. Only loss well above the baseline, while a queue stands, counts as congestion.

/// The packets over which the path's own loss is averaged.
const WINDOW_PACKETS: f64 = 20_000.0;

#[derive(Debug, Default)]
pub(super) struct LossClassifier {
    /// The counts from times when the queue was empty.
    baseline: LossCounts,
    /// The counts of this round from times when a queue stood.
    queued: LossCounts,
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

    /// Returns by how many packets this round's loss exceeds what chance explains.
    pub fn on_lost(&mut self, packets: u64, queueing: bool) -> f64 {
        let counts = self.counts(queueing);
        counts.packets += packets as f64;
        counts.lost += packets as f64;
        if !queueing {
            return 0.0;
        }
        let expected = self.queued.packets * self.baseline.lost / self.baseline.packets.max(1.0);
        // The margin is four standard deviations of a Poisson count, as each loss repeats the test.
        self.queued.lost - expected - 4.0 * expected.sqrt()
    }

    pub fn end_round(&mut self) {
        self.queued = LossCounts::default();
        if self.baseline.packets > WINDOW_PACKETS {
            self.baseline.lost *= WINDOW_PACKETS / self.baseline.packets;
            self.baseline.packets = WINDOW_PACKETS;
        }
    }

    fn counts(&mut self, queueing: bool) -> &mut LossCounts {
        if queueing { &mut self.queued } else { &mut self.baseline }
    }
}
