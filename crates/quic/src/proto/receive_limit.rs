//! A limit on the packets that a QUIC connection accepts while one of its streams is not read.
//!
//! The library closes a connection if an unread stream gathers over 1,024 gaps, and the peer may
//! already have credit for a whole window. Each round trip therefore admits only as many packets as
//! will leave a few hundred gaps. The rest are dropped in one run, which makes one gap, and are
//! retransmitted once the others are filled. On a path with little loss the limit never binds.

use std::time::{Duration, Instant};

const MAX_GAPS: u64 = 250;
/// A dropped packet takes two round trips to come again, and may then be lost.
const ROUNDS_PER_BATCH: u32 = 4;
/// The packets over which the share of gaps is averaged.
const WINDOW_PACKETS: u64 = 8192;

/// Measures how often a stream's packets open a gap.
#[derive(Debug, Default)]
pub struct GapCounter {
    packets: u64,
    gaps: u64,
    end: u64,
}

#[derive(Debug)]
pub struct ReceiveLimit {
    packets: u64,
    rtt: Duration,
    remaining: u64,
    round_ends: Instant,
    until: Instant,
}

impl GapCounter {
    pub fn on_packet(&mut self, offset: u64, length: usize) {
        self.packets += 1;
        self.gaps += u64::from(offset > self.end);
        self.end = self.end.max(offset + length as u64);
        if self.packets == 2 * WINDOW_PACKETS {
            self.packets = WINDOW_PACKETS;
            self.gaps /= 2;
        }
    }

    /// The end offset of the furthest packet.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The limit that lets `window` more packets arrive safely, if one is needed.
    pub fn receive_limit(&self, now: Instant, rtt: Duration, window: u64) -> Option<ReceiveLimit> {
        let packets =
            (MAX_GAPS * self.packets).checked_div(self.gaps).filter(|&packets| packets < window)?;
        let until = now + rtt * ROUNDS_PER_BATCH * window.div_ceil(packets) as u32;
        Some(ReceiveLimit { packets, rtt, remaining: packets, round_ends: now + rtt, until })
    }
}

impl ReceiveLimit {
    pub fn admit(&mut self, now: Instant) -> bool {
        if now >= self.round_ends {
            self.remaining = self.packets;
            self.round_ends = now + self.rtt;
        }
        let left = self.remaining.checked_sub(1);
        self.remaining = left.unwrap_or(0);
        left.is_some() || now >= self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lossy_path_is_limited_and_only_for_a_while() {
        let now = Instant::now();
        let rtt = Duration::from_millis(100);
        let limit = |one_lost_in: u64| {
            let mut gaps = GapCounter::default();
            (0..10_000)
                .filter(|number| number % one_lost_in != 1)
                .for_each(|number| gaps.on_packet(number, 1));
            gaps.receive_limit(now, rtt, 14_000)
        };
        assert!(limit(100).is_none());
        let mut limit = limit(10).unwrap();
        let taken =
            [0, 1, 100].map(|round| (0..14_000).filter(|_| limit.admit(now + rtt * round)).count());
        assert_eq!(taken, [2250, 2250, 14_000]);
    }
}
