//! Senders on a virtual clock over the link model: ours, and models of its competitors.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{AckEvent, CongestionController, PACKET};
use crate::proto::link_model::{LinkModel, LinkParams};

pub const MS: Duration = Duration::from_millis(1);
const SIZE: u64 = PACKET as u64;
/// Each packet's share of an acknowledgement, which covers about three.
const ACK_SIZE: usize = 24;
/// A packet is lost once one this much later is acknowledged, as the trunk configures QUIC.
const PACKET_THRESHOLD: u64 = 10;

pub struct Network {
    pub now: Instant,
    pub forward: LinkModel<Packet>,
    pub back: LinkModel<Packet>,
    pub sources: Vec<Source>,
    /// Whether each connection's receiver stops for 5 to 20 ms, about ten times a second.
    pub stalls: bool,
    /// How far behind the true time a connection's clock reading may be.
    pub clock_lag: Duration,
    rtts: Vec<Duration>,
    rng: fastrand::Rng,
}

pub struct Source {
    pub algorithm: Algorithm,
    /// The packets that are left to send.
    pub backlog: u64,
    connections: Vec<Connection>,
    delivered: u64,
}

pub enum Algorithm {
    Ours(Box<CongestionController>),
    /// A simple model of RFC 9438, which counts in packets.
    Cubic {
        window: f64,
        peak: f64,
        cut_at: Option<Instant>,
    },
    /// A window in packets that ignores loss.
    FixedWindow(f64),
}

#[derive(Default)]
struct Connection {
    in_flight: BTreeMap<u64, Instant>,
    next: u64,
    /// The acknowledgements that have arrived and wait for a stall to end.
    acks: VecDeque<Packet>,
    stalled_until: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Packet {
    source: usize,
    connection: usize,
    number: u64,
    sent: Instant,
}

impl Network {
    /// A network with one of our senders. Acknowledgements are cumulative, so none is lost.
    pub fn new(link: LinkParams, seed: u64) -> Self {
        let back = LinkParams { jitter: link.jitter, ..LinkParams::new(2 * link.delay, 1e6) };
        let mut network = Self {
            now: Instant::now(),
            forward: LinkModel::new(link, seed),
            back: LinkModel::new(back, !seed),
            sources: vec![],
            stalls: false,
            clock_lag: Duration::ZERO,
            rtts: vec![],
            rng: fastrand::Rng::with_seed(seed),
        };
        network.add_ours();
        network
    }

    pub fn add_ours(&mut self) {
        // The handshake has measured the round-trip time.
        let sent = self.now - 2 * self.forward.params.delay;
        let mut ours = CongestionController::new(sent);
        ours.on_sent(sent, SIZE);
        ours.on_ack(self.now, AckEvent { packets: 1, bytes: SIZE, newest_sent: sent });
        self.add(Algorithm::Ours(Box::new(ours)));
    }

    pub fn add(&mut self, algorithm: Algorithm) {
        let connections = vec![Connection::default()];
        self.sources.push(Source { algorithm, backlog: u64::MAX, connections, delivered: 0 });
    }

    /// Spreads the first source over `count` connections that share its controller.
    pub fn set_connections(&mut self, count: usize) {
        self.sources[0].connections.resize_with(count, Connection::default);
    }

    /// Runs for `seconds`, and returns each source's acknowledged rate in that time, in Mbit/s.
    pub fn run(&mut self, seconds: f64) -> Vec<f64> {
        self.rtts.clear();
        self.sources.iter_mut().for_each(|source| source.delivered = 0);
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += MS / 2;
            while let Some(packet) = self.forward.receive(self.now) {
                self.back.send(self.now, packet, ACK_SIZE);
            }
            while let Some(ack) = self.back.receive(self.now) {
                self.sources[ack.source].connections[ack.connection].acks.push_back(ack);
            }
            // Whoever goes first in a step wins a nearly full queue, so the order is drawn.
            let first = self.rng.usize(..self.sources.len());
            for source in (first..self.sources.len()).chain(0..first) {
                self.receive(source);
                self.send(source);
            }
        }
        let megabits = |source: &Source| source.delivered as f64 * PACKET * 8e-6;
        self.sources.iter().map(|source| megabits(source) / seconds).collect()
    }

    /// How far a percentile of the last run's round trips lies above the link's own.
    pub fn extra_delay(&mut self, percentile: usize) -> Duration {
        let index = self.rtts.len() * percentile / 100;
        self.rtts.select_nth_unstable(index).1.saturating_sub(2 * self.forward.params.delay)
    }

    /// The share of all packets so far that the queue or the policer dropped.
    pub fn dropped(&self) -> f64 {
        let counts = self.forward.counts;
        (counts.overflowed + counts.policed) as f64 / counts.offered as f64
    }

    fn receive(&mut self, source: usize) {
        let Source { algorithm, connections, delivered, .. } = &mut self.sources[source];
        for connection in connections {
            if self.stalls && self.rng.u32(..200) == 0 && connection.stalled_until < Some(self.now)
            {
                connection.stalled_until = Some(self.now + self.rng.u32(5..=20) * MS);
            }
            if connection.stalled_until > Some(self.now) {
                continue;
            }
            let now = self.now - self.clock_lag.mul_f64(self.rng.f64());
            // A receiver works off its backlog in steps, between which the sender sends.
            let count = connection.acks.len();
            let is_catching_up = connection.stalled_until > Some(self.now - 5 * MS);
            for ack in connection.acks.drain(..if is_catching_up { count / 4 } else { count }) {
                *delivered += 1;
                if connection.in_flight.remove(&ack.number).is_some() {
                    self.rtts.push(self.now - ack.sent);
                    algorithm.on_ack(now, ack.sent);
                }
                while let Some(oldest) = connection.in_flight.first_entry()
                    && oldest.key() + PACKET_THRESHOLD <= ack.number
                {
                    algorithm.on_lost(now, oldest.remove());
                }
            }
        }
    }

    fn send(&mut self, source: usize) {
        let Source { algorithm, connections, backlog, .. } = &mut self.sources[source];
        let sent = self.now - self.clock_lag.mul_f64(self.rng.f64());
        let connection = self.rng.usize(..connections.len());
        let Connection { in_flight, next, .. } = &mut connections[connection];
        // The sender probes, as QUIC does, in case the whole flight was lost.
        let is_stuck = in_flight.last_key_value().is_some_and(|(_, at)| sent > *at + 2000 * MS);
        let allowed = algorithm.capacity(sent, in_flight.len());
        let count = allowed.min(*backlog).max(u64::from(is_stuck) * PACKET_THRESHOLD);
        *backlog = backlog.saturating_sub(count);
        for number in *next..*next + count {
            in_flight.insert(number, sent);
            self.forward.send(self.now, Packet { source, connection, number, sent }, SIZE as usize);
        }
        *next += count;
        if let Algorithm::Ours(ours) = algorithm {
            if count > 0 {
                ours.on_sent(sent, count * SIZE);
            }
            if *backlog == 0 {
                ours.on_idle();
            }
        }
    }
}

impl Algorithm {
    pub const CUBIC: Self = Self::Cubic { window: 10.0, peak: 0.0, cut_at: None };

    /// The packets that may be sent now.
    fn capacity(&mut self, now: Instant, in_flight: usize) -> u64 {
        match self {
            Self::Ours(ours) => {
                ours.advance(now);
                (ours.capacity().max(0) as u64).div_ceil(SIZE)
            }
            Self::Cubic { window, .. } | Self::FixedWindow(window) => {
                (*window as u64).saturating_sub(in_flight as u64)
            }
        }
    }

    fn on_ack(&mut self, now: Instant, newest_sent: Instant) {
        match self {
            Self::Ours(ours) => ours.on_ack(now, AckEvent { packets: 1, bytes: SIZE, newest_sent }),
            Self::Cubic { window, cut_at: None, .. } => *window += 1.0,
            Self::Cubic { window, peak, cut_at: Some(cut_at) } => {
                let time = (now - *cut_at).as_secs_f64() - (*peak * 0.3 / 0.4).cbrt();
                *window += (0.4 * time.powi(3) + *peak - *window).max(0.53) / *window;
            }
            Self::FixedWindow(_) => {}
        }
    }

    fn on_lost(&mut self, now: Instant, sent: Instant) {
        match self {
            Self::Ours(ours) => ours.on_lost(now, 1, SIZE, sent),
            Self::Cubic { window, peak, cut_at } if Some(sent) > *cut_at => {
                *peak = *window;
                *window = (*window * 0.7).max(2.0);
                *cut_at = Some(now);
            }
            Self::Cubic { .. } | Self::FixedWindow(_) => {}
        }
    }
}
