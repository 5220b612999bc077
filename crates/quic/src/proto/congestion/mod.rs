//! The trunk's congestion controller.
//!
//! It paces at the measured bottleneck rate, as BBR does, so random loss does not slow it and a
//! queue does not stand. Unlike the first BBR, it heeds loss that comes with a queue and exceeds
//! what the path loses anyway: that puts a [`InflightLimit`] on the data in flight, which moves as
//! Cubic's window would, so a loss-based neighbour keeps its share.

mod bandwidth;
mod ceiling;
mod loss;
mod pacer;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use bandwidth::BandwidthEstimator;
use ceiling::InflightLimit;
use loss::LossClassifier;
use pacer::Pacer;

/// A full-sized packet, near enough on any path.
const PACKET: f64 = 1452.0;
const INITIAL_WINDOW: f64 = 32.0 * PACKET;
const MIN_WINDOW: f64 = 4.0 * PACKET;
/// Stands in for the round-trip time until one is measured.
const INITIAL_RTT: Duration = Duration::from_millis(100);
/// How late a busy machine runs a task. The window covers it, and less delay is not a queue.
const JITTER: Duration = Duration::from_millis(3);
/// A shorter round would measure the timer, not the path.
const MIN_ROUND: Duration = Duration::from_millis(5);
/// How long a minimum round-trip time is believed without being seen again.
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
    min_rtt: Option<(Duration, Instant)>,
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
    /// Tries a quarter more for a round.
    Probe,
    /// Empties the queue that startup or a probe built.
    Drain,
    Cruise,
    /// Halves the data in flight, to see the round-trip time without our own queue.
    ProbeRtt {
        lowest: Duration,
    },
}

/// Packets that one acknowledgement covered for the first time.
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

    /// Brings the pacer up to `now`. Call it before [`Self::room`].
    pub fn advance(&mut self, now: Instant) {
        self.pacer.advance(now, self.rate());
    }

    /// The bytes that may be sent now. Below zero, that many have been sent ahead of time.
    pub fn capacity(&self) -> i64 {
        self.pacer.tokens().min(self.window() - self.in_flight as f64) as i64
    }

    /// When there will be room, or nothing if that takes an acknowledgement.
    pub fn next_send_time(&self) -> Option<Instant> {
        (self.window() > self.in_flight as f64).then(|| self.pacer.ready_at(self.rate()))
    }

    /// The pacing rate, in bytes a second.
    pub fn rate(&self) -> f64 {
        let bandwidth = self.bandwidth.estimate();
        match self.phase {
            // 4 ln 2, the least gain that doubles the rate in a round.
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

    /// There was room, and nothing to send. What is delivered meanwhile says little of the path.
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
        if let Some(ceiling) = &mut self.inflight_limit {
            ceiling.grow(now, rtt);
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
        let flight = self.in_flight as f64;
        self.in_flight = self.in_flight.saturating_sub(bytes);
        let excess = self.losses.on_lost(packets, self.is_queueing());
        // Early on, little is known of the path's own loss, and one packet proves nothing.
        let proof = if self.phase == BbrPhase::Startup { 6.0 } else { 0.5 };
        if excess < proof
            || self.inflight_limit.as_ref().is_some_and(|ceiling| newest <= ceiling.reduced_at())
        {
            return;
        }
        self.inflight_limit = Some(InflightLimit::reduce(
            now,
            flight.min(self.window()),
            self.inflight_limit.as_ref(),
            self.latest_rtt,
        ));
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
        // The ceiling limits our part of the queue, never the data that fills the path itself.
        self.inflight_limit.as_ref().map_or(model, |ceiling| ceiling.bytes().clamp(floor, model))
    }

    /// The bandwidth-delay product times `gain`, plus what is sent in `extra`.
    fn bdp(&self, gain: f64, extra: Duration) -> f64 {
        let time = gain * self.base_rtt().as_secs_f64() + extra.as_secs_f64();
        (self.bandwidth.estimate() * time).max(MIN_WINDOW)
    }

    fn base_rtt(&self) -> Duration {
        self.min_rtt.map_or(INITIAL_RTT, |(rtt, _)| rtt.max(Duration::from_micros(100)))
    }

    fn is_queueing(&self) -> bool {
        self.latest_rtt > self.base_rtt() + (self.base_rtt() / 8).max(JITTER)
    }

    fn update_rtt(&mut self, now: Instant, rtt: Duration) {
        self.latest_rtt = rtt;
        let (min, seen) = self.min_rtt.unwrap_or((rtt, now));
        let drained = self.in_flight as f64 <= self.bdp(0.5, Duration::ZERO);
        if rtt <= min + (min / 32).max(JITTER / 3) {
            self.min_rtt = Some((min.min(rtt), now));
        } else if now > seen + MIN_RTT_WINDOW && !matches!(self.phase, BbrPhase::ProbeRtt { .. }) {
            if drained {
                self.min_rtt = Some((rtt, now));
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
                (self.full_bandwidth, self.rounds) = (bandwidth, 0);
            }
            BbrPhase::Startup
                if self.rounds >= 3
                    || self.rounds > 0 && self.latest_rtt > self.base_rtt() * 3 / 2 + JITTER =>
            {
                self.full_bandwidth = bandwidth;
                self.enter(now, BbrPhase::Drain);
            }
            BbrPhase::Probe => self.enter(now, BbrPhase::Drain),
            // Others hold the queue, and no draining of ours will empty it.
            BbrPhase::Drain if self.rounds >= 3 => self.enter(now, BbrPhase::Cruise),
            // A probe that paid is followed by the next at once.
            BbrPhase::Cruise
                if self.rounds >= CRUISE_ROUNDS
                    || bandwidth > 1.1 * self.full_bandwidth && !self.is_queueing() =>
            {
                self.full_bandwidth = bandwidth;
                self.enter(now, BbrPhase::Probe);
            }
            BbrPhase::ProbeRtt { lowest } => {
                self.min_rtt = Some((lowest, now));
                self.enter(now, BbrPhase::Cruise);
            }
            BbrPhase::Startup | BbrPhase::Drain | BbrPhase::Cruise => {}
        }
    }

    fn enter(&mut self, now: Instant, phase: BbrPhase) {
        (self.phase, self.rounds, self.round_start) = (phase, 0, now);
    }
}
