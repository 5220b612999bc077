//! A model of one direction of a network link: a queue that drops at its tail, a bottleneck, then
//! random loss and delay. The demo, the lab's emulator and the congestion tests all run on it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LinkParams {
    /// The one-way delay.
    pub delay: Duration,
    pub bits_per_second: f64,
    /// The bytes that may wait for the bottleneck.
    pub queue: usize,
    /// The share of packets that are lost at random. 1 cuts the link.
    pub loss: f64,
    /// The share of packets that are held back by up to [`LinkParams::REORDER_DELAY`].
    pub reorder: f64,
}

impl LinkParams {
    const REORDER_DELAY: Duration = Duration::from_millis(3);

    /// A clean link whose queue holds one bandwidth-delay product.
    pub fn new(rtt: Duration, megabits_per_second: f64) -> Self {
        let bits_per_second = megabits_per_second * 1e6;
        let queue = (bits_per_second / 8.0 * rtt.as_secs_f64()) as usize;
        Self { delay: rtt / 2, bits_per_second, queue, loss: 0.0, reorder: 0.0 }
    }
}

#[derive(Debug)]
pub struct LinkModel<P> {
    pub params: LinkParams,
    pub counts: LinkCounters,
    /// When the bottleneck will have sent all that is queued.
    busy_until: Option<Instant>,
    /// The packets in order of arrival. The queue and the delay bound their number.
    in_flight: VecDeque<(Instant, P)>,
    rng: fastrand::Rng,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct LinkCounters {
    pub offered: u64,
    pub overflowed: u64,
    pub lost: u64,
}

impl<P> LinkModel<P> {
    pub fn new(params: LinkParams, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            params,
            counts: LinkCounters::default(),
            busy_until: None,
            in_flight: VecDeque::new(),
            rng,
        }
    }

    /// Offers a packet that takes up `size` bytes on the wire.
    pub fn send(&mut self, now: Instant, packet: P, size: usize) {
        let LinkParams { delay, bits_per_second, queue, loss, reorder } = self.params;
        self.counts.offered += 1;
        let start = self.busy_until.map_or(now, |busy| busy.max(now));
        if (start - now).as_secs_f64() * bits_per_second / 8.0 > queue as f64 {
            self.counts.overflowed += 1;
            return;
        }
        let sent = start + Duration::from_secs_f64(size as f64 * 8.0 / bits_per_second);
        self.busy_until = Some(sent);
        if self.rng.f64() < loss {
            self.counts.lost += 1;
            return;
        }
        let mut arrival = sent + delay;
        if self.rng.f64() < reorder {
            arrival += LinkParams::REORDER_DELAY.mul_f64(self.rng.f64());
        }
        let overtaken =
            self.in_flight.iter().rev().take_while(|(other, _)| *other > arrival).count();
        self.in_flight.insert(self.in_flight.len() - overtaken, (arrival, packet));
    }

    /// Takes the next packet that has arrived by `now`.
    pub fn receive(&mut self, now: Instant) -> Option<P> {
        self.next_arrival().filter(|&arrival| arrival <= now)?;
        self.in_flight.pop_front().map(|(_, packet)| packet)
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.in_flight.front().map(|&(arrival, _)| arrival)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_burst_leaves_at_the_links_rate_and_overflows_its_queue() {
        let start = Instant::now();
        let mut link = LinkModel::new(LinkParams::new(20 * MS, 8.0), 1);
        (0..30).for_each(|packet| link.send(start, packet, 1000));
        assert_eq!(link.counts.overflowed, 9);
        assert_eq!(link.receive(start + 10 * MS), None);
        let arrived: Vec<_> = std::iter::from_fn(|| link.receive(start + 13 * MS)).collect();
        assert_eq!(arrived, [0, 1, 2]);
    }

    #[test]
    fn loss_and_reordering_come_at_the_stated_rates() {
        let shape = LinkParams { loss: 0.1, reorder: 0.1, ..LinkParams::new(20 * MS, 1000.0) };
        let start = Instant::now();
        let mut link = LinkModel::new(shape, 1);
        (0..10_000).for_each(|packet| link.send(start, packet, 100));
        let arrived: Vec<_> = std::iter::from_fn(|| link.receive(start + 100 * MS)).collect();
        assert!((8900..9100).contains(&arrived.len()));
        assert!((500..1000).contains(&arrived.windows(2).filter(|pair| pair[0] > pair[1]).count()));
    }
}
