//! How fast a new connection speeds up, and when it stops.
//!
//! Fast growth overshoots by much, so startup ends at the first sign of a full path: a rise in delay
//! or heavy loss. Jitter and bursts of loss give the same signs. The exit is therefore checked a
//! round later, and startup resumes if the path delivered data as fast as it was sent.

use std::time::Duration;

use super::rtt::RttFilter;
use super::{JITTER, PACKET};

pub(super) const INITIAL_WINDOW: f64 = 32.0 * PACKET;
/// On a longer path than this, the rate more than doubles in a round, to keep pace in time.
const DOUBLING_TIME: Duration = Duration::from_millis(150);
/// At this growth, the round trip before a queue shows adds 0.8 bandwidth-delay products to it.
const MAX_GROWTH: f64 = 3.0;
/// The bounds of the rise in delay that ends startup (RFC 9406 §4.3).
const MIN_RTT_THRESH: Duration = Duration::from_millis(4);
const MAX_RTT_THRESH: Duration = Duration::from_millis(16);
/// The rise must last for this many acknowledgements, since a receiver may delay a single one.
const MIN_DELAYED_ACKS: u32 = 3;
/// The packets that may be lost for each one delivered. This allows for 20% of random loss.
const TOLERATED_LOSS: f64 = 0.25;
/// Chance seldom exceeds the tolerated loss by this many packets.
const MAX_EXCESS_LOSS: f64 = 16.0;
/// A path that delivers this share of the sending rate is not full.
const DELIVERED_SHARE: f64 = 0.75;

#[derive(Debug, Default)]
pub(super) struct Startup {
    /// The highest round-trip time that has proved not to come from a full path.
    harmless_rtt: Duration,
    /// How many acknowledgements in a row have shown a rise in delay.
    delayed_acks: u32,
    /// The packets lost beyond the tolerated share, since loss was last below it.
    excess_loss: f64,
    unchecked_exit: Option<Exit>,
}

#[derive(Debug)]
struct Exit {
    /// The bandwidth that would show that the path was not full.
    target: f64,
    rtt: Duration,
}

/// The factor by which the data in flight grows in each round.
fn growth(rtt: Duration) -> f64 {
    (2.0 * rtt.div_duration_f64(DOUBLING_TIME)).clamp(2.0, MAX_GROWTH)
}

/// The pacing gain that gives this growth smoothly. For doubling, it is BBR's 4 ln 2.
pub(super) fn pacing_gain(rtt: Duration) -> f64 {
    let growth = growth(rtt);
    growth * growth * growth.ln() / (growth - 1.0)
}

/// The first flight grows with a long path, over which it is paced no faster than over a short one.
pub(super) fn initial_window(rtt: Duration) -> f64 {
    INITIAL_WINDOW * (growth(rtt) - 1.0).powi(2)
}

impl Startup {
    pub fn on_delivered(&mut self, packets: u64, rtt: &RttFilter) {
        let threshold = (rtt.min() / 8).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
        let is_delayed = rtt.standing() > self.usual_rtt(rtt) + threshold;
        self.delayed_acks = if is_delayed { self.delayed_acks.saturating_add(1) } else { 0 };
        // A queue that goes on growing confirms the exit.
        self.unchecked_exit.take_if(|exit| rtt.standing() > exit.rtt * 4 / 3);
        self.excess_loss = (self.excess_loss - TOLERATED_LOSS * packets as f64).max(0.0);
    }

    pub fn on_lost(&mut self, packets: u64) {
        self.excess_loss += packets as f64;
    }

    /// One late acknowledgement does not end startup, but may be the first sign of a queue.
    pub fn window_gain(&self, rtt: &RttFilter) -> f64 {
        if rtt.latest() > self.usual_rtt(rtt) + JITTER { 2.0 } else { growth(rtt.min()) }
    }

    pub fn path_seems_full(&self) -> bool {
        self.delayed_acks >= MIN_DELAYED_ACKS || self.excess_loss > MAX_EXCESS_LOSS
    }

    pub fn on_exit(&mut self, in_flight: u64, bandwidth: f64, rtt: &RttFilter) {
        // Without this allowance, a few late or lost packets would decide about a small flight.
        let sent = in_flight as f64 - initial_window(rtt.min());
        let rtt = rtt.standing().max(rtt.base());
        let sending_rate = sent / rtt.as_secs_f64();
        let target = (DELIVERED_SHARE * sending_rate).max(1.1 * bandwidth);
        self.unchecked_exit = Some(Exit { target, rtt });
    }

    /// Call this when all that was sent before the exit has been acknowledged or lost.
    pub fn should_resume(&mut self, bandwidth: f64) -> bool {
        let Some(exit) = self.unchecked_exit.take().filter(|exit| bandwidth >= exit.target) else {
            return false;
        };
        self.harmless_rtt = self.harmless_rtt.max(exit.rtt);
        self.delayed_acks = 0;
        self.excess_loss = 0.0;
        true
    }

    fn usual_rtt(&self, rtt: &RttFilter) -> Duration {
        rtt.base().max(self.harmless_rtt)
    }
}
