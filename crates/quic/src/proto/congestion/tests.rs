//! The controller on a virtual clock, over the link model, alone and beside a model of Cubic.

use std::collections::VecDeque;

use super::*;
use crate::proto::link_model::{LinkModel, LinkParams};

const MS: Duration = Duration::from_millis(1);
const SIZE: u64 = PACKET as u64;

/// A packet is the index of its sender and its number.
type Packet = (usize, u64);

enum Algorithm {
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

struct Source {
    algorithm: Algorithm,
    in_flight: VecDeque<(u64, Instant)>,
    next: u64,
    has_data: bool,
    delivered: u64,
}

struct Network {
    now: Instant,
    forward: LinkModel<Packet>,
    back: LinkModel<Packet>,
    sources: Vec<Source>,
    rtts: Vec<Duration>,
}

impl Source {
    fn may_send(&mut self, now: Instant) -> bool {
        match &mut self.algorithm {
            Algorithm::Ours(ours) => {
                ours.advance(now);
                if ours.capacity() > 0 && self.has_data {
                    ours.on_sent(now, SIZE);
                    return true;
                }
                if ours.capacity() > 0 {
                    ours.on_idle();
                }
                false
            }
            Algorithm::Cubic { window, .. } | Algorithm::FixedWindow(window) => {
                (self.in_flight.len() as f64) < *window
            }
        }
    }

    /// The link keeps order, so whatever is older than an acknowledged packet is lost.
    fn on_ack(&mut self, now: Instant, number: u64) -> Duration {
        let lost = self.in_flight.iter().take_while(|(older, _)| *older < number).count();
        let newest_lost = self.in_flight.drain(..lost).next_back().map(|(_, sent)| sent);
        let (_, sent) = self.in_flight.pop_front().unwrap();
        self.delivered += 1;
        match &mut self.algorithm {
            Algorithm::Ours(ours) => {
                ours.on_ack(now, AckEvent { packets: 1, bytes: SIZE, newest_sent: sent });
                if let Some(newest) = newest_lost {
                    ours.on_lost(now, lost as u64, lost as u64 * SIZE, newest);
                }
            }
            Algorithm::Cubic { window, peak, cut_at } if newest_lost > *cut_at => {
                *peak = *window;
                *window = (*window * 0.7).max(2.0);
                *cut_at = Some(now);
            }
            Algorithm::FixedWindow(_) => {}
            Algorithm::Cubic { window, cut_at: None, .. } => *window += 1.0,
            Algorithm::Cubic { window, peak, cut_at: Some(cut_at) } => {
                let time = (now - *cut_at).as_secs_f64() - (*peak * 0.3 / 0.4).cbrt();
                *window += (0.4 * time.powi(3) + *peak - *window).max(0.53) / *window;
            }
        }
        now - sent
    }
}

impl Network {
    fn new(shape: LinkParams) -> Self {
        let back = LinkModel::new(
            LinkParams { loss: 0.0, bits_per_second: 1e12, queue: usize::MAX, ..shape },
            0,
        );
        let mut network = Self {
            now: Instant::now(),
            forward: LinkModel::new(shape, 1),
            back,
            sources: vec![],
            rtts: vec![],
        };
        network.add_ours();
        network
    }

    fn add_ours(&mut self) {
        self.add(Algorithm::Ours(Box::new(CongestionController::new(self.now))));
    }

    fn add(&mut self, algorithm: Algorithm) {
        self.sources.push(Source {
            algorithm,
            in_flight: VecDeque::new(),
            next: 0,
            has_data: true,
            delivered: 0,
        });
    }

    /// Runs for `seconds`, and returns each source's share of the link's rate in that time.
    fn run(&mut self, seconds: f64) -> Vec<f64> {
        self.rtts.clear();
        self.sources.iter_mut().for_each(|source| source.delivered = 0);
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += MS / 2;
            while let Some(packet) = self.forward.receive(self.now) {
                self.back.send(self.now, packet, 0);
            }
            while let Some((source, number)) = self.back.receive(self.now) {
                self.rtts.push(self.sources[source].on_ack(self.now, number));
            }
            // Whoever goes first in a step wins a nearly full queue, so the order is drawn.
            let mut order: Vec<_> = self.sources.iter_mut().enumerate().collect();
            fastrand::Rng::with_seed(self.forward.counts.offered).shuffle(&mut order);
            for (index, source) in order {
                // The sender probes, as QUIC does, in case the whole flight was lost.
                let mut probe =
                    source.in_flight.back().is_some_and(|(_, sent)| self.now > *sent + 1000 * MS);
                while std::mem::take(&mut probe) || source.may_send(self.now) {
                    source.in_flight.push_back((source.next, self.now));
                    self.forward.send(self.now, (index, source.next), SIZE as usize);
                    source.next += 1;
                }
            }
        }
        self.rtts.sort();
        let capacity = self.forward.params.bits_per_second / 8.0 * seconds / PACKET;
        self.sources.iter().map(|source| source.delivered as f64 / capacity).collect()
    }

    fn rtt_at(&self, percentile: usize) -> Duration {
        self.rtts[self.rtts.len() * percentile / 100]
    }

    fn overflow(&self) -> f64 {
        self.forward.counts.overflowed as f64 / self.forward.counts.offered as f64
    }
}

#[track_caller]
fn assert_above(shares: &[f64], minimum: f64) {
    assert!(shares.iter().all(|&share| share > minimum), "{shares:?}");
}

#[test]
fn random_loss_does_not_keep_it_from_filling_a_long_link() {
    for (loss, minimum) in [(0.0, 0.96), (0.01, 0.94), (0.05, 0.87)] {
        let mut network = Network::new(LinkParams { loss, ..LinkParams::new(282 * MS, 1000.0) });
        network.run(4.5);
        assert_above(&network.run(12.0), minimum);
    }
}

#[test]
fn alone_it_fills_any_link_with_little_loss_and_no_standing_queue() {
    for (rtt, megabits) in [(40 * MS, 100.0), (282 * MS, 100.0), (10 * MS, 500.0), (100 * MS, 5.0)]
    {
        let mut network = Network::new(LinkParams::new(rtt, megabits));
        network.run(6.0);
        assert_above(&network.run(20.0), 0.93);
        assert!(network.overflow() < 0.01, "{rtt:?}: {}", network.overflow());
        let step = 2 * MS + Duration::from_secs_f64(PACKET * 8e-6 / megabits);
        assert!(network.rtt_at(50) < rtt * 11 / 10 + step, "{rtt:?}: {:?}", network.rtt_at(50));
        assert!(network.rtt_at(99) < rtt * 3 / 2 + step, "{rtt:?}: {:?}", network.rtt_at(99));
    }
}

#[test]
fn a_shallow_queue_costs_little_loss() {
    let mut network = Network::new(LinkParams { queue: 30_000, ..LinkParams::new(40 * MS, 100.0) });
    network.run(3.0);
    assert_above(&network.run(20.0), 0.9);
    assert!(network.overflow() < 0.04, "{}", network.overflow());
}

#[test]
fn it_shares_with_cubic_whoever_came_first() {
    for cubic_first in [false, true] {
        let mut network = Network::new(LinkParams::new(40 * MS, 100.0));
        network.sources[0].has_data = !cubic_first;
        network.run(5.0);
        network.add(Algorithm::Cubic { window: 10.0, peak: 0.0, cut_at: None });
        network.run(5.0);
        network.sources[0].has_data = true;
        assert_above(&network.run(40.0), 0.3);
    }
}

#[test]
fn it_keeps_a_share_beside_a_flow_that_ignores_loss() {
    let mut network = Network::new(LinkParams::new(40 * MS, 100.0));
    network.run(5.0);
    network.add(Algorithm::FixedWindow(1.5 * network.forward.params.queue as f64 / PACKET));
    network.run(10.0);
    assert_above(&network.run(20.0), 0.25);
}

#[test]
fn two_trunks_share_a_link() {
    let mut network = Network::new(LinkParams::new(40 * MS, 100.0));
    network.run(5.0);
    network.add_ours();
    network.run(10.0);
    assert_above(&network.run(30.0), 0.35);
}

#[test]
fn an_idle_connection_keeps_its_estimate() {
    let mut network = Network::new(LinkParams::new(100 * MS, 200.0));
    network.run(5.0);
    network.sources[0].has_data = false;
    network.run(60.0);
    network.sources[0].has_data = true;
    network.run(0.11);
    assert_above(&network.run(0.3), 0.85);
}

#[test]
fn it_follows_a_path_that_changes() {
    let mut network = Network::new(LinkParams::new(40 * MS, 100.0));
    network.run(5.0);
    for (rtt, megabits, seconds) in
        [(40 * MS, 20.0, 3.0), (40 * MS, 400.0, 3.0), (150 * MS, 100.0, 20.0)]
    {
        network.forward.params = LinkParams::new(rtt, megabits);
        network.back.params.delay = rtt / 2;
        network.run(seconds);
        assert_above(&network.run(3.0), 0.9);
        assert!(network.rtt_at(50) < rtt * 5 / 4, "{megabits}: {:?}", network.rtt_at(50));
    }
}

#[test]
fn a_blackout_voids_the_model() {
    let mut network = Network::new(LinkParams::new(40 * MS, 100.0));
    network.run(2.0);
    let Algorithm::Ours(ours) = &mut network.sources[0].algorithm else { panic!() };
    ours.on_persistent_congestion(network.now);
    assert_eq!(ours.window(), INITIAL_WINDOW);
}
