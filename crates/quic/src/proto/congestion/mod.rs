//! The congestion controller of trunks and HTTP/3.
//!
//! The controller paces at the measured bottleneck rate, as BBR does, so random loss does not slow
//! it and no queue stands. Unlike BBRv1, it reacts to loss that comes with a queue and exceeds the
//! path's baseline. Such loss sets an [`InflightLimit`], which moves as Cubic's window would, so
//! that a competing loss-based flow keeps its share.

mod bandwidth;
mod inflight_limit;
mod loss;
mod pacer;
mod rtt;
#[cfg(test)]
mod simulation;
mod startup;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use bandwidth::BandwidthEstimator;
use inflight_limit::InflightLimit;
use loss::LossClassifier;
use pacer::Pacer;
use rtt::RttFilter;
use startup::{INITIAL_WINDOW, Startup};

/// The approximate size of a full packet.
const PACKET: f64 = 1452.0;
const MIN_WINDOW: f64 = 4.0 * PACKET;
/// How late a busy machine may run a task. The window covers this, and a smaller rise in delay does
/// not count as a queue.
const JITTER: Duration = Duration::from_millis(3);
/// A shorter round would measure the timer, not the path.
const MIN_ROUND: Duration = Duration::from_millis(5);
/// With a round up and a round down, this is BBR's cycle of eight.
const CRUISE_ROUNDS: u32 = 6;
/// When the estimate rises this often in a row, the path is far from full and startup resumes.
const MAX_RAISES: u32 = 3;
/// These gains are BBR's. Each empties in about one round what the phase before it has queued.
const DRAIN_STARTUP: BbrPhase = BbrPhase::Drain { gain: 0.35 };
const DRAIN_PROBE: BbrPhase = BbrPhase::Drain { gain: 0.75 };

#[derive(Debug)]
pub struct CongestionController {
    phase: BbrPhase,
    /// The rounds that have ended in this phase.
    rounds: u32,
    round_start: Instant,
    /// The bandwidth that the current or latest probe set out to beat.
    full_bandwidth: f64,
    /// How many times in a row the estimate has beaten it.
    raises: u32,
    bandwidth: BandwidthEstimator,
    rtt: RttFilter,
    startup: Startup,
    losses: LossClassifier,
    inflight_limit: Option<InflightLimit>,
    pacer: Pacer,
    in_flight: u64,
    /// The latest time that a caller has given. Callers on different threads disagree slightly.
    now: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum BbrPhase {
    /// Doubles or triples the rate every round, until the path is full.
    Startup,
    /// Sends a quarter faster for one round.
    Probe,
    /// Empties the queue that startup or a probe built.
    Drain {
        gain: f64,
    },
    Cruise,
    /// Halves the data in flight, to measure the round-trip time without this flow's own queue.
    ProbeRtt {
        lowest: Duration,
    },
}

/// The packets that one acknowledgement covered for the first time.
#[derive(Debug, Clone, Copy)]
pub struct AckEvent {
    pub packets: u64,
    pub bytes: u64,
    /// When the newest of them was sent.
    pub newest_sent: Instant,
}

impl CongestionController {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: BbrPhase::Startup,
            rounds: 0,
            round_start: now,
            full_bandwidth: 0.0,
            raises: 0,
            bandwidth: BandwidthEstimator::new(now),
            rtt: RttFilter::default(),
            startup: Startup::default(),
            losses: LossClassifier::default(),
            inflight_limit: None,
            pacer: Pacer::new(now),
            in_flight: 0,
            now,
        }
    }

    /// Brings the pacer up to `now`. Call this before [`Self::capacity`].
    pub fn advance(&mut self, now: Instant) {
        self.pacer.advance(now, self.rate());
    }

    /// The bytes that may be sent now. Below zero, that many have been sent ahead of time.
    pub fn capacity(&self) -> i64 {
        self.pacer.tokens().min(self.window() - self.in_flight as f64) as i64
    }

    /// When there will be capacity, or `None` if that needs an acknowledgement.
    pub fn next_send_time(&self) -> Option<Instant> {
        (self.window() > self.in_flight as f64).then(|| self.pacer.ready_at(self.rate()))
    }

    /// The pacing rate, in bytes a second.
    pub fn rate(&self) -> f64 {
        let bandwidth = self.path_rate();
        let rtt = self.rtt.min();
        match self.phase {
            BbrPhase::Startup => {
                startup::pacing_gain(rtt) * bandwidth.max(INITIAL_WINDOW / rtt.as_secs_f64())
            }
            BbrPhase::Probe => 1.25 * bandwidth,
            BbrPhase::Drain { gain } => gain * bandwidth,
            BbrPhase::Cruise | BbrPhase::ProbeRtt { .. } => 0.99 * bandwidth,
        }
        .max(MIN_WINDOW / rtt.as_secs_f64().max(0.1))
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// Takes the transport's own count, which also drops packets that were never acknowledged or
    /// declared lost, such as those of a finished handshake.
    pub fn set_in_flight(&mut self, bytes: u64) {
        self.in_flight = bytes;
    }

    /// Notes that the sender is application-limited, so its samples underestimate the path.
    pub fn on_idle(&mut self) {
        self.pacer.on_idle();
    }

    pub fn on_sent(&mut self, now: Instant, bytes: u64) {
        self.now = self.now.max(now);
        self.bandwidth.on_sent(now, bytes, self.in_flight == 0, self.pacer.unused());
        self.pacer.on_sent(bytes);
        self.in_flight += bytes;
    }

    pub fn on_ack(&mut self, now: Instant, ack: AckEvent) {
        self.now = self.now.max(now);
        self.in_flight = self.in_flight.saturating_sub(ack.bytes);
        self.rtt.on_ack(self.now, ack);
        self.bandwidth.on_ack(self.now, ack, self.rtt.standing());
        self.refresh_min_rtt();
        self.losses.on_delivered(ack.packets, self.rtt.is_queueing());
        if self.rtt.has_standing_queue() {
            self.losses.on_standing_queue();
        }
        self.startup.on_delivered(ack.packets, &self.rtt);
        if let Some(limit) = &mut self.inflight_limit {
            limit.grow(self.now, self.rtt.min());
        }
        if ack.newest_sent >= self.round_start && self.now >= self.round_start + MIN_ROUND {
            self.end_round();
        }
        let in_flight = self.in_flight as f64;
        match self.phase {
            BbrPhase::Startup
                if in_flight > self.bdp(1.25, JITTER) && self.startup.path_seems_full() =>
            {
                self.leave_startup();
            }
            BbrPhase::Drain { .. } if in_flight <= self.drain_target() => {
                // The round goes on, since its end is when the exit from startup is checked.
                self.phase = BbrPhase::Cruise;
                self.rounds = 0;
            }
            _ => {}
        }
    }

    /// `newest` is when the newest of the lost packets was sent.
    pub fn on_lost(&mut self, now: Instant, packets: u64, bytes: u64, newest: Instant) {
        self.now = self.now.max(now);
        self.startup.on_lost(packets);
        let in_flight = self.in_flight as f64;
        self.in_flight = self.in_flight.saturating_sub(bytes);
        let excess = self.losses.on_lost(packets, in_flight / PACKET, self.rtt.is_queueing());
        // In startup the baseline loss is barely known, so one packet proves nothing.
        let threshold = if self.phase == BbrPhase::Startup { 6.0 } else { 0.5 };
        if excess < threshold
            || self.inflight_limit.as_ref().is_some_and(|limit| newest <= limit.reduced_at())
        {
            return;
        }
        let w_max = in_flight.min(self.window());
        let previous = self.inflight_limit.as_ref();
        self.inflight_limit =
            Some(InflightLimit::reduce(self.now, w_max, previous, self.rtt.latest()));
        match self.phase {
            BbrPhase::Startup => self.leave_startup(),
            BbrPhase::Probe => self.enter(DRAIN_PROBE),
            _ => {}
        }
    }

    /// Nothing got through for several round trips (RFC 9002 §7.6), so the model is void.
    pub fn on_persistent_congestion(&mut self, now: Instant) {
        *self = Self { in_flight: self.in_flight, ..Self::new(now) };
    }

    fn window(&self) -> f64 {
        let model = self.bdp(2.0, JITTER);
        let floor = match self.phase {
            BbrPhase::Startup => {
                let gain = self.startup.window_gain(&self.rtt);
                return self.bdp(gain, JITTER).max(startup::initial_window(self.rtt.min()));
            }
            BbrPhase::ProbeRtt { .. } => return self.bdp(0.5, Duration::ZERO),
            _ if self.inflight_limit.as_ref().is_some_and(InflightLimit::is_ineffective) => model,
            BbrPhase::Probe => self.bdp(1.25, JITTER),
            BbrPhase::Drain { .. } | BbrPhase::Cruise => self.bdp(1.05, JITTER),
        };
        // The limit bounds this flow's part of the queue, never the data that fills the path.
        self.inflight_limit.as_ref().map_or(model, |limit| limit.bytes().clamp(floor, model))
    }

    /// The bandwidth-delay product times `gain`, plus what is sent in `extra`.
    fn bdp(&self, gain: f64, extra: Duration) -> f64 {
        let time = gain * self.rtt.base().as_secs_f64() + extra.as_secs_f64();
        (self.path_rate() * time).max(MIN_WINDOW)
    }

    /// The sending rate that fills the path. It includes the packets that are lost at random.
    fn path_rate(&self) -> f64 {
        self.bandwidth.estimate() / (1.0 - self.losses.random_loss())
    }

    fn drain_target(&self) -> f64 {
        // On a slow link, a queue from the first flight can pass for jitter until it has drained.
        let share = self.rtt.min().div_duration_f64(self.rtt.base());
        self.bdp(if self.phase == DRAIN_STARTUP { share } else { 1.0 }, JITTER / 3)
    }

    fn refresh_min_rtt(&mut self) {
        let rtt = self.rtt.latest();
        if let BbrPhase::ProbeRtt { lowest } = &mut self.phase {
            *lowest = rtt.min(*lowest);
        } else if self.rtt.is_min_expired(self.now) {
            if self.in_flight as f64 <= self.bdp(0.5, Duration::ZERO) {
                self.rtt.replace_min(self.now, rtt);
            } else if self.phase == BbrPhase::Cruise {
                self.enter(BbrPhase::ProbeRtt { lowest: rtt });
            }
        }
    }

    fn leave_startup(&mut self) {
        self.startup.on_exit(self.in_flight, self.bandwidth.estimate(), &self.rtt);
        self.enter(DRAIN_STARTUP);
    }

    fn end_round(&mut self) {
        self.round_start = self.now;
        let measured = self.bandwidth.end_round();
        self.losses.end_round(self.rtt.base(), measured);
        let bandwidth = self.bandwidth.estimate();
        self.rounds += u32::from(measured || self.phase != BbrPhase::Startup);
        if self.startup.should_resume(bandwidth) {
            self.inflight_limit = None;
            return self.enter(BbrPhase::Startup);
        }
        match self.phase {
            BbrPhase::Startup if bandwidth >= 1.25 * self.full_bandwidth => {
                self.full_bandwidth = bandwidth;
                self.rounds = 0;
            }
            BbrPhase::Startup if self.rounds >= 3 => self.enter(DRAIN_STARTUP),
            BbrPhase::Probe => self.enter(DRAIN_PROBE),
            // Other flows hold the queue, so draining longer would not empty it.
            BbrPhase::Drain { .. } if self.rounds >= 3 => self.enter(BbrPhase::Cruise),
            // A probe that raised the estimate is followed by the next at once.
            BbrPhase::Cruise
                if bandwidth > 1.1 * self.full_bandwidth && !self.rtt.is_queueing() =>
            {
                self.full_bandwidth = bandwidth;
                self.raises = (self.raises + 1) % MAX_RAISES;
                self.enter(if self.raises == 0 { BbrPhase::Startup } else { BbrPhase::Probe });
            }
            BbrPhase::Cruise if self.rounds >= CRUISE_ROUNDS => {
                self.raises = 0;
                self.full_bandwidth = bandwidth;
                self.enter(BbrPhase::Probe);
            }
            BbrPhase::ProbeRtt { lowest } => {
                self.rtt.replace_min(self.now, lowest);
                self.enter(BbrPhase::Cruise);
            }
            BbrPhase::Startup | BbrPhase::Drain { .. } | BbrPhase::Cruise => {}
        }
    }

    fn enter(&mut self, phase: BbrPhase) {
        self.phase = phase;
        self.rounds = 0;
        self.round_start = self.now;
    }
}
