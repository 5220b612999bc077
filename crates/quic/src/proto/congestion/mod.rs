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
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use bandwidth::BandwidthEstimator;
use inflight_limit::InflightLimit;
use loss::LossClassifier;
use pacer::Pacer;

/// The approximate size of a full packet.
const PACKET: f64 = 1452.0;
const INITIAL_WINDOW: f64 = 32.0 * PACKET;
const MIN_WINDOW: f64 = 4.0 * PACKET;
/// The round-trip time that is assumed until one is measured.
const INITIAL_RTT: Duration = Duration::from_millis(100);
/// How late a busy machine may run a task. The window covers this, and a smaller rise in delay does
/// not count as a queue.
const JITTER: Duration = Duration::from_millis(3);
/// A shorter round would measure the timer, not the path.
const MIN_ROUND: Duration = Duration::from_millis(5);
/// How long a minimum round-trip time is valid without a new sample near it.
const MIN_RTT_WINDOW: Duration = Duration::from_secs(10);
/// With a round up and a round down, this is BBR's cycle of eight.
const CRUISE_ROUNDS: u32 = 6;

#[derive(Debug)]
pub struct CongestionController {
    phase: BbrPhase,
    /// The rounds that have ended in this phase.
    rounds: u32,
    round_start: Instant,
    /// The bandwidth that the current or latest probe set out to beat.
    full_bandwidth: f64,
    bandwidth: BandwidthEstimator,
    min_rtt: Option<RttSample>,
    latest_rtt: Duration,
    losses: LossClassifier,
    inflight_limit: Option<InflightLimit>,
    pacer: Pacer,
    in_flight: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum BbrPhase {
    /// Doubles the rate every round, until the delivery rate stops following.
    Startup,
    /// Sends a quarter faster for one round.
    Probe,
    /// Empties the queue that startup or a probe built.
    Drain,
    Cruise,
    /// Halves the data in flight, to measure the round-trip time without this flow's own queue.
    ProbeRtt {
        lowest: Duration,
    },
}

#[derive(Debug, Clone, Copy)]
struct RttSample {
    rtt: Duration,
    at: Instant,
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
            bandwidth: BandwidthEstimator::new(now),
            min_rtt: None,
            latest_rtt: INITIAL_RTT,
            losses: LossClassifier::default(),
            inflight_limit: None,
            pacer: Pacer::new(now),
            in_flight: 0,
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
        let bandwidth = self.bandwidth.estimate();
        match self.phase {
            // The gain is 4 ln 2, the least that doubles the rate in a round.
            BbrPhase::Startup => {
                2.77 * bandwidth.max(INITIAL_WINDOW / self.base_rtt().as_secs_f64())
            }
            BbrPhase::Probe => 1.25 * bandwidth,
            BbrPhase::Drain => 0.75 * bandwidth,
            BbrPhase::Cruise | BbrPhase::ProbeRtt { .. } => 0.99 * bandwidth,
        }
        .max(MIN_WINDOW / self.base_rtt().as_secs_f64().max(0.1))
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
        self.bandwidth.on_sent(now, self.in_flight == 0, self.pacer.unused());
        self.pacer.on_sent(bytes);
        self.in_flight += bytes;
    }

    pub fn on_ack(&mut self, now: Instant, ack: AckEvent) {
        self.in_flight = self.in_flight.saturating_sub(ack.bytes);
        self.bandwidth.on_ack(now, ack);
        self.update_rtt(now, now - ack.newest_sent);
        self.losses.on_delivered(ack.packets, self.is_queueing());
        let rtt = self.base_rtt();
        if let Some(limit) = &mut self.inflight_limit {
            limit.grow(now, rtt);
        }
        if ack.newest_sent >= self.round_start && now >= self.round_start + MIN_ROUND {
            self.end_round(now);
        }
        if self.phase == BbrPhase::Drain && self.in_flight as f64 <= self.bdp(1.0, JITTER / 3) {
            self.enter(now, BbrPhase::Cruise);
        }
    }

    /// `newest` is when the newest of the lost packets was sent.
    pub fn on_lost(&mut self, now: Instant, packets: u64, bytes: u64, newest: Instant) {
        let in_flight = self.in_flight as f64;
        self.in_flight = self.in_flight.saturating_sub(bytes);
        let excess = self.losses.on_lost(packets, self.is_queueing());
        // In startup the baseline loss is barely known, so one packet proves nothing.
        let threshold = if self.phase == BbrPhase::Startup { 6.0 } else { 0.5 };
        if excess < threshold
            || self.inflight_limit.as_ref().is_some_and(|limit| newest <= limit.reduced_at())
        {
            return;
        }
        let w_max = in_flight.min(self.window());
        let previous = self.inflight_limit.as_ref();
        self.inflight_limit = Some(InflightLimit::reduce(now, w_max, previous, self.latest_rtt));
        if matches!(self.phase, BbrPhase::Startup | BbrPhase::Probe) {
            self.enter(now, BbrPhase::Drain);
        }
    }

    /// Nothing got through for several round trips (RFC 9002 §7.6), so the model is void.
    pub fn on_persistent_congestion(&mut self, now: Instant) {
        *self = Self { in_flight: self.in_flight, ..Self::new(now) };
    }

    fn window(&self) -> f64 {
        let model = self.bdp(2.0, JITTER);
        let floor = match self.phase {
            BbrPhase::Startup => return model.max(INITIAL_WINDOW),
            BbrPhase::ProbeRtt { .. } => return self.bdp(0.5, Duration::ZERO),
            _ if self.inflight_limit.as_ref().is_some_and(InflightLimit::is_ineffective) => model,
            BbrPhase::Probe => self.bdp(1.25, JITTER),
            BbrPhase::Drain | BbrPhase::Cruise => self.bdp(1.05, JITTER),
        };
        // The limit bounds this flow's part of the queue, never the data that fills the path.
        self.inflight_limit.as_ref().map_or(model, |limit| limit.bytes().clamp(floor, model))
    }

    /// The bandwidth-delay product times `gain`, plus what is sent in `extra`.
    fn bdp(&self, gain: f64, extra: Duration) -> f64 {
        let time = gain * self.base_rtt().as_secs_f64() + extra.as_secs_f64();
        (self.bandwidth.estimate() * time).max(MIN_WINDOW)
    }

    fn base_rtt(&self) -> Duration {
        self.min_rtt.map_or(INITIAL_RTT, |min| min.rtt.max(Duration::from_micros(100)))
    }

    fn is_queueing(&self) -> bool {
        self.latest_rtt > self.base_rtt() + (self.base_rtt() / 8).max(JITTER)
    }

    fn update_rtt(&mut self, now: Instant, rtt: Duration) {
        self.latest_rtt = rtt;
        let sample = RttSample { rtt, at: now };
        let min = self.min_rtt.unwrap_or(sample);
        let drained = self.in_flight as f64 <= self.bdp(0.5, Duration::ZERO);
        if rtt <= min.rtt + (min.rtt / 32).max(JITTER / 3) {
            self.min_rtt = Some(RttSample { rtt: min.rtt.min(rtt), at: now });
        } else if now > min.at + MIN_RTT_WINDOW && !matches!(self.phase, BbrPhase::ProbeRtt { .. })
        {
            if drained {
                self.min_rtt = Some(sample);
            } else if self.phase == BbrPhase::Cruise {
                self.enter(now, BbrPhase::ProbeRtt { lowest: rtt });
            }
        }
        if let BbrPhase::ProbeRtt { lowest } = &mut self.phase {
            *lowest = rtt.min(*lowest);
        }
    }

    fn end_round(&mut self, now: Instant) {
        self.round_start = now;
        self.losses.end_round();
        let measured = self.bandwidth.end_round();
        let bandwidth = self.bandwidth.estimate();
        self.rounds += u32::from(measured || self.phase != BbrPhase::Startup);
        match self.phase {
            BbrPhase::Startup if bandwidth >= 1.25 * self.full_bandwidth => {
                self.full_bandwidth = bandwidth;
                self.rounds = 0;
            }
            BbrPhase::Startup
                if self.rounds >= 3
                    || self.rounds > 0 && self.latest_rtt > self.base_rtt() * 3 / 2 + JITTER =>
            {
                self.full_bandwidth = bandwidth;
                self.enter(now, BbrPhase::Drain);
            }
            BbrPhase::Probe => self.enter(now, BbrPhase::Drain),
            // Other flows hold the queue, so draining longer would not empty it.
            BbrPhase::Drain if self.rounds >= 3 => self.enter(now, BbrPhase::Cruise),
            // A probe that raised the estimate is followed by the next at once.
            BbrPhase::Cruise
                if self.rounds >= CRUISE_ROUNDS
                    || bandwidth > 1.1 * self.full_bandwidth && !self.is_queueing() =>
            {
                self.full_bandwidth = bandwidth;
                self.enter(now, BbrPhase::Probe);
            }
            BbrPhase::ProbeRtt { lowest } => {
                self.min_rtt = Some(RttSample { rtt: lowest, at: now });
                self.enter(now, BbrPhase::Cruise);
            }
            BbrPhase::Startup | BbrPhase::Drain | BbrPhase::Cruise => {}
        }
    }

    fn enter(&mut self, now: Instant, phase: BbrPhase) {
        self.phase = phase;
        self.rounds = 0;
        self.round_start = now;
    }
}
