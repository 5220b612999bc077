//! Decides how many connections a trunk sends on.
//!
//! QUIC connections share one congestion controller, so more of them take no more of a link. They
//! only add socket buffers at the peer, and threads at both ends. On a fast path that loses next to
//! nothing, bulk data moves to connections with large packets, which cost half as much CPU.
//!
//! Each TCP connection has its own window, which the kernel's buffers or random loss keep small on a long link. More of those do
//! take more, so their number falls whenever a queue builds.

use std::time::{Duration, Instant};

use farspan_quic::proto::large_packet::{FRAGMENT_SIZE, PACKET_SIZE};

use super::frame::ConnectionCounts;

/// The most connections of one kind in a trunk.
pub const MAX_CONNECTIONS: usize = 16;

/// A trunk is busy once it has sent this much within [`BUSY_TIME`], and for as long as it keeps on.
const BUSY_BYTES: usize = 256 << 10;
const BUSY_TIME: Duration = Duration::from_secs(1);
/// Data returns to the first connection this long after the trunk was last busy, so that the others
/// are empty by the time that they close.
const SPREAD_TIME: Duration = Duration::from_secs(10);
/// Further connections are kept for this long after the trunk was last busy.
const KEEP_TIME: Duration = Duration::from_secs(60);

const QUIC_STEP: Duration = Duration::from_millis(20);
/// The peer's sockets should hold what arrives while a busy machine does not run its thread.
const RECEIVER_PAUSE: Duration = Duration::from_millis(25);
/// QUIC takes another thread for each 250 Mbit/s.
const RATE_PER_THREAD: f64 = 250e6 / 8.0;
/// Connections take a few round trips to open, so they are opened for a rate of 1 Gbit/s at least.
const EXPECTED_RATE: f64 = 1e9 / 8.0;

/// Below this rate, the cost of small packets does not matter.
const LARGE_PACKET_RATE: f64 = 1e9 / 8.0;
/// Large packets are used from a loss below the first of these, until their own exceeds the second.
const CLEAN_LOSS: f64 = 0.001;
const MAX_LARGE_LOSS: f64 = 0.01;
/// Their loss is judged after this long, and if it is too high they are left for this long.
const LARGE_TRIAL_TIME: Duration = Duration::from_millis(500);
const LARGE_BACKOFF: Duration = Duration::from_secs(30);

const MIN_TCP_STEP: Duration = Duration::from_millis(200);
/// On a shorter path, one TCP connection recovers from loss quickly and has buffers to spare.
const MIN_TCP_RTT: Duration = Duration::from_millis(20);
/// BBR with a smaller window than this is limited by the link, and not by the kernel's buffers.
const BUFFER_LIMITED_WINDOW: f64 = (512 << 10) as f64;
/// On a longer path than this, connections are opened before they are known to be needed.
const LONG_RTT: Duration = Duration::from_millis(100);
/// The connections that a trunk spreads over at first.
const FIRST_SPREAD: usize = 5;
/// After a queue, the count rises only by one in a step, and only once this many have had no queue.
/// Competing flows empty their queue for a moment now and then.
const CALM_STEPS: u32 = 8;
/// A smaller rise in delay does not count as a queue.
const MIN_QUEUE: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy)]
pub enum ScalingPolicy {
    /// The trunk or circuit has one connection.
    Single,
    Quic {
        /// The threads of whichever node has more.
        threads: usize,
        /// The bytes that one of the peer's sockets holds.
        peer_buffer: usize,
    },
    Tcp {
        has_bbr: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct ScalingSample {
    /// The round-trip time on the first connection.
    pub rtt: Duration,
    /// The rate of the fastest connection that carries bulk data, in bytes a second.
    pub rate: f64,
    /// The connections that are open.
    pub open: usize,
    /// The largest UDP payload that passes.
    pub mtu: Option<u16>,
    /// The highest loss among the connections that carry bulk data.
    pub loss: f64,
}

#[derive(Debug)]
pub struct ConnectionScaling {
    pub policy: ScalingPolicy,
    active: usize,
    is_spread: bool,
    wanted: ConnectionCounts,
    /// Since when bulk data should take large packets, and from when it may again.
    large_since: Option<Instant>,
    large_not_before: Instant,
    /// The bytes that have been sent since `counted_from`.
    sent: usize,
    counted_from: Instant,
    last_busy: Option<Instant>,
    next_step: Instant,
    /// The lowest round-trip time since the trunk was last idle, and the lowest of this step.
    base_rtt: Duration,
    step_rtt: Duration,
    /// The steps since a queue last stood, if one has.
    calm_steps: Option<u32>,
    /// The steps in a row in which no connection was limited by its buffers.
    unlimited_steps: u32,
}

impl ConnectionScaling {
    pub fn new(now: Instant, policy: ScalingPolicy) -> Self {
        Self {
            policy,
            active: 1,
            is_spread: false,
            wanted: ConnectionCounts::default(),
            large_since: None,
            large_not_before: now,
            sent: 0,
            counted_from: now,
            last_busy: None,
            next_step: now,
            base_rtt: Duration::MAX,
            step_rtt: Duration::MAX,
            calm_steps: None,
            unlimited_steps: 0,
        }
    }

    /// How many connections should carry bulk data.
    pub fn active(&self) -> usize {
        self.active
    }

    /// How many further connections should be open.
    pub fn wanted(&self) -> ConnectionCounts {
        self.wanted
    }

    /// Whether bulk data over TCP has left the first connection to small messages.
    pub fn is_spread(&self) -> bool {
        self.is_spread
    }

    pub fn prefers_large_packets(&self) -> bool {
        self.large_since.is_some()
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.last_busy.is_some_and(|time| now < time + BUSY_TIME)
    }

    pub fn on_sent(&mut self, now: Instant, bytes: usize) {
        if now > self.counted_from + BUSY_TIME {
            self.counted_from = now;
            self.sent = 0;
        }
        self.sent += bytes;
        // TCP under heavy loss never gets up to speed by itself, so a smaller amount counts there.
        let is_slow = matches!(self.policy, ScalingPolicy::Tcp { has_bbr: false });
        if self.sent >= if is_slow { BUSY_BYTES / 8 } else { BUSY_BYTES } {
            self.last_busy = Some(now);
        }
    }

    pub fn update(&mut self, now: Instant, sample: ScalingSample) {
        self.base_rtt = self.base_rtt.min(sample.rtt);
        self.step_rtt = self.step_rtt.min(sample.rtt);
        if self.last_busy.is_some_and(|time| now > time + KEEP_TIME) {
            *self = Self::new(now, self.policy);
        } else if self.last_busy.is_some_and(|time| now > time + SPREAD_TIME) {
            self.active = 1;
            self.is_spread = false;
            self.large_since = None;
        }
        if now < self.next_step || !self.is_busy(now) {
            return;
        }
        match self.policy {
            ScalingPolicy::Single => {}
            ScalingPolicy::Quic { threads, peer_buffer } => {
                // No more than the congestion window can arrive during a pause.
                let pause = RECEIVER_PAUSE.min(2 * sample.rtt + RECEIVER_PAUSE / 5).as_secs_f64();
                let needed = |thread_rate: f64, buffer_rate: f64| {
                    let for_threads =
                        ((thread_rate / RATE_PER_THREAD).ceil() as usize).min(threads);
                    let for_buffers = (buffer_rate * pause / peer_buffer as f64).ceil() as usize;
                    for_threads.max(for_buffers).clamp(1, MAX_CONNECTIONS)
                };
                self.active = needed(sample.rate, sample.rate);
                let expected = needed(sample.rate, sample.rate.max(EXPECTED_RATE));
                self.wanted.ordinary = self.wanted.ordinary.max(expected as u32 - 1);
                self.choose_packet_size(now, sample);
                if self.prefers_large_packets() {
                    self.wanted.large = self.wanted.large.max(expected as u32);
                }
                self.next_step = now + QUIC_STEP;
            }
            ScalingPolicy::Tcp { has_bbr } => self.step_tcp(now, sample, has_bbr),
        }
    }

    fn choose_packet_size(&mut self, now: Instant, sample: ScalingSample) {
        // A path with jumbo frames needs no fragments.
        let suits_mtu =
            sample.mtu.is_some_and(|mtu| (FRAGMENT_SIZE..PACKET_SIZE / 2).contains(&mtu));
        match self.large_since {
            None if now < self.large_not_before => {}
            None => {
                let is_useful =
                    suits_mtu && sample.rate >= LARGE_PACKET_RATE && sample.loss < CLEAN_LOSS;
                self.large_since = is_useful.then_some(now);
            }
            Some(since)
                if !suits_mtu || now > since + LARGE_TRIAL_TIME && sample.loss > MAX_LARGE_LOSS =>
            {
                self.large_since = None;
                self.large_not_before = now + LARGE_BACKOFF;
            }
            Some(_) => {}
        }
    }

    /// Once there are several connections, the first carries no bulk data. Its delay then shows the
    /// queue in the network, and not that in a socket.
    fn step_tcp(&mut self, now: Instant, sample: ScalingSample, has_bbr: bool) {
        let window = sample.rate * self.base_rtt.as_secs_f64();
        let could_gain =
            self.base_rtt >= MIN_TCP_RTT && (!has_bbr || window >= BUFFER_LIMITED_WINDOW);
        if could_gain || self.base_rtt >= LONG_RTT {
            self.wanted.ordinary = MAX_CONNECTIONS as u32 - 1;
        }
        let rtt = std::mem::replace(&mut self.step_rtt, Duration::MAX);
        // New connections take some steps to reach their limit. If none does, the link is full though
        // its delay does not show that, as with a policer or a queue that never empties.
        let is_unlimited = self.is_spread && !could_gain;
        self.unlimited_steps =
            if is_unlimited { self.unlimited_steps.saturating_add(1) } else { 0 };
        let has_queue = rtt > self.base_rtt + (self.base_rtt / 8).max(MIN_QUEUE);
        if !self.is_spread {
            if !could_gain || sample.open == 1 {
                return;
            }
            self.is_spread = true;
            self.active = FIRST_SPREAD;
            // The first connection still has bulk data to deliver, and its delay must not count.
            self.step_rtt = self.base_rtt;
        } else if has_queue || self.unlimited_steps > CALM_STEPS {
            self.active = (self.active * 3 / 4).max(1);
            self.calm_steps = Some(0);
        } else {
            self.calm_steps = self.calm_steps.map(|steps| steps.saturating_add(1));
            let added = match self.calm_steps {
                None => 2 * self.active,
                Some(steps) => usize::from(could_gain && steps > CALM_STEPS),
            };
            self.active = (self.active + added).min(MAX_CONNECTIONS - 1);
        }
        self.next_step = now + (2 * self.base_rtt).max(MIN_TCP_STEP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    const LOSSY: ScalingSample =
        ScalingSample { rtt: MS, rate: 5e8, open: 1, mtu: Some(1452), loss: 0.005 };

    /// Sends at `rate` for 30 s, with the round-trip time that `rtt` gives for the connections.
    fn run(policy: ScalingPolicy, rate: f64, rtt: impl Fn(u32, usize) -> u32) -> ConnectionScaling {
        let start = Instant::now();
        let mut scaling = ConnectionScaling::new(start, policy);
        for step in 0..3000 {
            let now = start + step * 10 * MS;
            scaling.on_sent(now, (rate / 100.0) as usize);
            let rtt = rtt(step, scaling.active()) * MS;
            scaling.update(
                now,
                ScalingSample { rtt, rate, open: 1 + scaling.wanted().ordinary as usize, ..LOSSY },
            );
        }
        scaling
    }

    #[test]
    fn quic_takes_connections_for_small_buffers_and_for_threads_and_only_while_busy() {
        let quic = |threads, peer_buffer| ScalingPolicy::Quic { threads, peer_buffer };
        let counts = |policy, rate| {
            let scaling = run(policy, rate, |_, _| 282);
            [scaling.active(), 1 + scaling.wanted().ordinary as usize]
        };
        assert_eq!(counts(quic(1, 8 << 20), 125e6), [1, 1]);
        assert_eq!(counts(quic(1, 416 << 10), 125e6), [8, 8]);
        assert_eq!(counts(quic(1, 416 << 10), 10e6), [1, 8]);
        assert_eq!(counts(quic(3, 8 << 20), 125e6), [3, 3]);
        assert_eq!(counts(quic(3, 416 << 10), 1e4), [1, 1]);
        assert_eq!(counts(quic(99, 0), 1e12), [16, 16]);

        let mut scaling = run(quic(3, 8 << 20), 125e6, |_, _| 282);
        let sample = ScalingSample { rtt: MS, rate: 125e6, open: 3, ..LOSSY };
        scaling.update(Instant::now() + KEEP_TIME, sample);
        assert_eq!((scaling.active(), scaling.wanted().ordinary), (1, 2));
        scaling.update(Instant::now() + 2 * KEEP_TIME, sample);
        assert_eq!(scaling.wanted(), ConnectionCounts::default());
    }

    #[test]
    fn large_packets_are_for_a_fast_clean_path_of_ordinary_frames_and_are_left_at_a_loss() {
        let start = Instant::now();
        let mut scaling =
            ConnectionScaling::new(start, ScalingPolicy::Quic { threads: 1, peer_buffer: 8 << 20 });
        let mut is_large = |second: u32, sample| {
            let now = start + second * 1000 * MS;
            scaling.on_sent(now, BUSY_BYTES);
            scaling.update(now, sample);
            scaling.prefers_large_packets() && scaling.wanted().large == 1
        };
        let clean = ScalingSample { loss: 0.0, ..LOSSY };
        assert!(!is_large(0, LOSSY) && !is_large(1, ScalingSample { rate: 1e7, ..clean }));
        assert!(!is_large(2, ScalingSample { mtu: Some(1400), ..clean }));
        assert!(!is_large(3, ScalingSample { mtu: Some(8952), ..clean }));
        assert!(is_large(4, clean) && is_large(5, LOSSY));
        assert!(!is_large(6, ScalingSample { loss: 0.02, ..clean }) && !is_large(7, clean));
        assert!(is_large(40, clean));
    }

    #[test]
    fn tcp_keeps_few_connections_where_a_policer_divides_one_rate_among_them() {
        let start = Instant::now();
        let mut scaling = ConnectionScaling::new(start, ScalingPolicy::Tcp { has_bbr: true });
        for step in 0..600 {
            let now = start + step * 100 * MS;
            let rate = 3e6 / scaling.active() as f64;
            scaling.on_sent(now, 300_000);
            scaling.update(now, ScalingSample { rtt: 282 * MS, rate, open: 16, ..LOSSY });
            assert!(step < 200 || scaling.active() <= 2, "{} at step {step}", scaling.active());
        }
    }

    #[test]
    fn tcp_spreads_on_a_long_empty_link_and_goes_back_to_one_when_a_queue_stands() {
        let bbr = ScalingPolicy::Tcp { has_bbr: true };
        assert_eq!(run(bbr, 5e6, |_, _| 282).active(), 15);
        assert_eq!(run(bbr, 5e6, |step, _| if step < 1000 { 282 } else { 400 }).active(), 1);
        let competing = |step, _| if step < 500 || step % 1000 > 900 { 282 } else { 400 };
        assert_eq!(run(bbr, 5e6, competing).active(), 1, "a short lull is no reason to spread");
        assert_eq!(run(bbr, 1e6, |_, _| 282).active(), 1, "the link limits it");
        assert_eq!(run(bbr, 1e9, |_, _| 2).wanted().ordinary, 0, "the link is short");
        assert_eq!(run(ScalingPolicy::Tcp { has_bbr: false }, 7e4, |_, _| 282).active(), 15);
    }
}
