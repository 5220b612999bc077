//! A model of one direction of a network link. A packet meets, in this order: the MTU, a policer, a
//! queue that drops at its tail, the bottleneck, random loss and delay. The demo, the lab's
//! emulator and the congestion tests all run on it.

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
    /// How many packets in a row each loss takes. The share that is lost stays the same.
    pub loss_burst: u32,
    /// The share of packets that are held back by up to [`LinkParams::REORDER_DELAY`].
    pub reorder: f64,
    /// The share of packets that are held back by exactly `late_by`, while others overtake them.
    pub late: f64,
    pub late_by: Duration,
    /// Each packet is delayed by up to this much more. Those behind it wait, so the order is kept.
    pub jitter: Duration,
    pub policer: Option<Policer>,
    /// Larger packets are dropped, and the sender is not told.
    pub mtu: usize,
}

/// A token bucket that drops what exceeds it, without queueing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Policer {
    pub bits_per_second: f64,
    /// The bytes that may pass at once after a pause.
    pub bucket: usize,
}

impl LinkParams {
    const REORDER_DELAY: Duration = Duration::from_millis(3);

    /// A clean link whose queue holds one bandwidth-delay product.
    pub fn new(rtt: Duration, megabits_per_second: f64) -> Self {
        Self {
            delay: rtt / 2,
            bits_per_second: megabits_per_second * 1e6,
            queue: 0,
            loss: 0.0,
            loss_burst: 1,
            reorder: 0.0,
            late: 0.0,
            late_by: Duration::ZERO,
            jitter: Duration::ZERO,
            policer: None,
            mtu: usize::MAX,
        }
        .with_queue(rtt)
    }

    /// The same link with a queue that takes `depth` to drain when it is full.
    pub fn with_queue(self, depth: Duration) -> Self {
        Self { queue: (self.bits_per_second / 8.0 * depth.as_secs_f64()) as usize, ..self }
    }
}

#[derive(Debug)]
pub struct LinkModel<P> {
    pub params: LinkParams,
    pub counts: LinkCounters,
    /// When the policer's bucket will be full again.
    bucket_full_at: Option<Instant>,
    /// When the bottleneck will have sent all that is queued.
    busy_until: Option<Instant>,
    /// How many more packets the current burst of loss takes.
    burst_left: u32,
    /// The latest arrival that jitter has caused, which no later packet may precede.
    jittered_until: Option<Instant>,
    /// The packets in order of arrival. The queue and the delay bound their number.
    in_flight: VecDeque<(Instant, P)>,
    rng: fastrand::Rng,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct LinkCounters {
    pub offered: u64,
    pub offered_bytes: u64,
    pub oversized: u64,
    pub policed: u64,
    pub overflowed: u64,
    pub lost: u64,
}

impl<P> LinkModel<P> {
    pub fn new(params: LinkParams, seed: u64) -> Self {
        Self {
            params,
            counts: LinkCounters::default(),
            bucket_full_at: None,
            busy_until: None,
            burst_left: 0,
            jittered_until: None,
            in_flight: VecDeque::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Offers a packet that takes up `size` bytes on the wire.
    pub fn send(&mut self, now: Instant, packet: P, size: usize) {
        let Some(arrival) = self.admit(now, size) else { return };
        if self.in_flight.back().is_none_or(|(last, _)| *last <= arrival) {
            return self.in_flight.push_back((arrival, packet));
        }
        let place = self.in_flight.partition_point(|(other, _)| *other <= arrival);
        self.in_flight.insert(place, (arrival, packet));
    }

    /// Takes the next packet that has arrived by `now`.
    pub fn receive(&mut self, now: Instant) -> Option<P> {
        self.next_arrival().filter(|&arrival| arrival <= now)?;
        self.in_flight.pop_front().map(|(_, packet)| packet)
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.in_flight.front().map(|&(arrival, _)| arrival)
    }

    /// Returns when a packet of `size` bytes arrives, unless it is dropped.
    fn admit(&mut self, now: Instant, size: usize) -> Option<Instant> {
        self.counts.offered += 1;
        self.counts.offered_bytes += size as u64;
        if size > self.params.mtu {
            self.counts.oversized += 1;
            return None;
        }
        if !self.take_tokens(now, size) {
            self.counts.policed += 1;
            return None;
        }
        let Some(sent) = self.enqueue(now, size) else {
            self.counts.overflowed += 1;
            return None;
        };
        if self.draw_loss() {
            self.counts.lost += 1;
            return None;
        }
        Some(self.draw_arrival(sent))
    }

    /// Returns whether the policer lets the packet pass.
    fn take_tokens(&mut self, now: Instant, size: usize) -> bool {
        let Some(Policer { bits_per_second, bucket }) = self.params.policer else { return true };
        let full_at = self.bucket_full_at.map_or(now, |full_at| full_at.max(now));
        let full_at = full_at + time_to_send(size, bits_per_second);
        let conforms = full_at - now <= time_to_send(bucket, bits_per_second);
        if conforms {
            self.bucket_full_at = Some(full_at);
        }
        conforms
    }

    /// Returns when the packet has left the bottleneck, unless the queue is full.
    fn enqueue(&mut self, now: Instant, size: usize) -> Option<Instant> {
        let LinkParams { bits_per_second, queue, .. } = self.params;
        let start = self.busy_until.map_or(now, |busy| busy.max(now));
        if (start - now).as_secs_f64() * bits_per_second / 8.0 > queue as f64 {
            return None;
        }
        self.busy_until = Some(start + time_to_send(size, bits_per_second));
        self.busy_until
    }

    fn draw_loss(&mut self) -> bool {
        let LinkParams { loss, loss_burst, .. } = self.params;
        let burst = f64::from(loss_burst);
        // Bursts start this rarely so that, with their length, they take the share `loss`.
        if self.burst_left == 0 && self.rng.f64() < loss / (burst - loss * (burst - 1.0)) {
            self.burst_left = loss_burst;
        }
        let is_lost = self.burst_left > 0;
        self.burst_left = self.burst_left.saturating_sub(1);
        is_lost
    }

    fn draw_arrival(&mut self, sent: Instant) -> Instant {
        let LinkParams { delay, reorder, late, late_by, jitter, .. } = self.params;
        let mut arrival = sent + delay;
        if !jitter.is_zero() {
            arrival += jitter.mul_f64(self.rng.f64());
            arrival = self.jittered_until.map_or(arrival, |until| until.max(arrival));
            self.jittered_until = Some(arrival);
        }
        if self.rng.f64() < reorder {
            arrival += LinkParams::REORDER_DELAY.mul_f64(self.rng.f64());
        }
        if late > 0.0 && self.rng.f64() < late {
            arrival += late_by;
        }
        arrival
    }
}

fn time_to_send(bytes: usize, bits_per_second: f64) -> Duration {
    Duration::from_secs_f64(bytes as f64 * 8.0 / bits_per_second)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// The delays of 1,000-byte packets that are sent 1 ms apart. A dropped packet has none.
    fn delays(params: LinkParams, count: u32) -> Vec<Option<Duration>> {
        let start = Instant::now();
        let mut link = LinkModel::<()>::new(params, 1);
        let times = (0..count).map(|packet| start + packet * MS);
        times.map(|now| Some(link.admit(now, 1000)? - now)).collect()
    }

    /// A link that takes 10 ms, and 1 µs to send each of those packets.
    fn fast() -> LinkParams {
        LinkParams::new(20 * MS, 8000.0)
    }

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
    fn a_full_queue_adds_its_depth_to_the_delay() {
        let delays = delays(LinkParams::new(20 * MS, 4.0).with_queue(100 * MS), 1000);
        assert_eq!(delays.into_iter().max(), Some(Some((10 + 100 + 2) * MS)));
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

    #[test]
    fn bursts_of_loss_have_the_stated_length_and_share() {
        let delays = delays(LinkParams { loss: 0.2, loss_burst: 10, ..fast() }, 100_000);
        let mut bursts: Vec<_> = delays.split(Option::is_some).map(<[_]>::len).collect();
        // The end of the run may cut the last burst short.
        bursts.pop();
        assert!(bursts.iter().all(|length| length % 10 == 0));
        assert!((19_000..21_000).contains(&bursts.iter().sum::<usize>()));
    }

    #[test]
    fn jitter_varies_the_delay_and_keeps_the_order() {
        let delays = delays(LinkParams { jitter: 30 * MS, ..fast() }, 1000);
        let delays: Vec<_> = delays.into_iter().map(Option::unwrap).collect();
        assert!(delays.windows(2).all(|pair| pair[0] <= pair[1] + MS));
        assert!(delays.iter().all(|delay| (10 * MS..41 * MS).contains(delay)));
        assert!(delays.iter().any(|&delay| delay < 30 * MS));
        assert!(delays.iter().any(|&delay| delay > 39 * MS));
    }

    #[test]
    fn the_stated_share_of_packets_is_late_by_the_stated_time() {
        let delays = delays(LinkParams { late: 0.02, late_by: 5 * MS, ..fast() }, 10_000);
        let count =
            |millis| delays.iter().flatten().filter(|delay| delay.as_millis() == millis).count();
        assert!((150..250).contains(&count(15)));
        assert_eq!(count(10) + count(15), 10_000);
    }

    #[test]
    fn a_policer_passes_its_bucket_and_then_its_rate_without_delay() {
        let policer = Some(Policer { bits_per_second: 2e6, bucket: 30_000 });
        let delays = delays(LinkParams { policer, ..fast() }, 1000);
        assert_eq!(delays.iter().position(Option::is_none), Some(39));
        assert_eq!(delays[200..].iter().flatten().count(), 200);
        assert!(delays.iter().flatten().all(|delay| delay.as_millis() == 10));
    }

    #[test]
    fn a_packet_above_the_mtu_is_dropped() {
        let now = Instant::now();
        let mut link = LinkModel::<()>::new(LinkParams { mtu: 1280, ..fast() }, 1);
        assert!(link.admit(now, 1280).is_some());
        assert_eq!(link.admit(now, 1281), None);
        assert_eq!(link.counts.oversized, 1);
    }
}
