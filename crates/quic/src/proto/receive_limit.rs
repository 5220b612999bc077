//! A limit on the packets that a QUIC connection takes in, while one of its streams is not read.
//!
//! The library closes a connection if a stream that is not read gathers over 1,024 gaps, and the
//! peer may already have the credit for a whole window. So only so many packets are taken in each
//! round trip as will leave a few hundred gaps. The rest are dropped in one run, which is one gap,
//! and come again when the others have been filled. On a path with little loss it never binds.

use std::time::{Duration, Instant};

const MAX_GAPS: u64 = 250;
/// A dropped packet takes two round trips to come again, and may then be lost.
const ROUNDS_PER_BATCH: u32 = 4;
/// The packets over which the share of gaps is averaged.
const WINDOW_PACKETS: u64 = 8192;

/// How often a stream's packets have opened a gap.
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
        (self.packets, self.gaps) = (self.packets + 1, self.gaps + u64::from(offset > self.end));
        self.end = self.end.max(offset + length as u64);
        if self.packets == 2 * WINDOW_PACKETS {
            (self.packets, self.gaps) = (WINDOW_PACKETS, self.gaps / 2);
        }
    }

    /// Of the furthest packet.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// What it takes for `window` more packets to arrive safely, if that takes anything.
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
            (self.remaining, self.round_ends) = (self.packets, now + self.rtt);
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
    fn only_a_lossy_path_is_rationed_and_only_for_a_while() {
        let now = Instant::now();
        let rtt = Duration::from_millis(100);
        let ration = |one_lost_in: u64| {
            let mut gaps = GapCounter::default();
            (0..10_000)
                .filter(|number| number % one_lost_in != 1)
                .for_each(|number| gaps.on_packet(number, 1));
            gaps.receive_limit(now, rtt, 14_000)
        };
        assert!(ration(100).is_none());
        let mut ration = ration(10).unwrap();
        let taken = [0, 1, 100]
            .map(|round| (0..14_000).filter(|_| ration.admit(now + rtt * round)).count());
        assert_eq!(taken, [2250, 2250, 14_000]);
    }
}
