//! Telling congestion from noise. Loss while the queue is empty is the path's own, and sets the
//! rate to expect. Only loss well above that rate, while a queue stands, is congestion.

/// The packets over which the path's own loss is averaged.
const MEMORY: f64 = 20_000.0;

#[derive(Debug, Default)]
pub(super) struct Losses {
    /// While the queue was empty.
    ambient: Tally,
    /// While a queue stood, in this round.
    queued: Tally,
}

#[derive(Debug, Default)]
struct Tally {
    packets: f64,
    lost: f64,
}

impl Losses {
    pub fn on_delivered(&mut self, packets: u64, queueing: bool) {
        self.tally(queueing).packets += packets as f64;
    }

    /// Returns by how many packets this round's loss exceeds what chance explains.
    pub fn on_lost(&mut self, packets: u64, queueing: bool) -> f64 {
        let tally = self.tally(queueing);
        tally.packets += packets as f64;
        tally.lost += packets as f64;
        if !queueing {
            return 0.0;
        }
        let expected = self.queued.packets * self.ambient.lost / self.ambient.packets.max(1.0);
        // Four standard deviations of a Poisson count, since every loss puts the question anew.
        self.queued.lost - expected - 4.0 * expected.sqrt()
    }

    pub fn end_round(&mut self) {
        self.queued = Tally::default();
        if self.ambient.packets > MEMORY {
            self.ambient.lost *= MEMORY / self.ambient.packets;
            self.ambient.packets = MEMORY;
        }
    }

    fn tally(&mut self, queueing: bool) -> &mut Tally {
        if queueing { &mut self.queued } else { &mut self.ambient }
    }
}
