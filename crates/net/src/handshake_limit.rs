//! Limits the work that unauthenticated peers can cause. A connection holds a [`HandshakeSlot`]
//! until it has authenticated. One that fails keeps its slot for a second longer, so the slots
//! limit the rate of failed handshakes as well as their number.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Past this many handshakes, a new client must first validate its address (RFC 9000 §8.1.2).
const RETRY_THRESHOLD: usize = 16;
const MAX_PER_SOURCE: usize = 32;
const MAX_HANDSHAKES: usize = 256;
const COOLDOWN: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct HandshakeLimiter(Arc<Mutex<HandshakeCounts>>);

#[derive(Default)]
struct HandshakeCounts {
    total: usize,
    by_source: HashMap<IpAddr, usize>,
    cooldown: VecDeque<FailedHandshake>,
}

struct FailedHandshake {
    source: IpAddr,
    counts_until: Instant,
}

pub enum HandshakeDecision {
    Accept(HandshakeSlot),
    /// The client must first validate its address, by a QUIC Retry.
    Retry,
    Ignore,
}

pub struct HandshakeSlot {
    limiter: HandshakeLimiter,
    source: Option<IpAddr>,
}

impl HandshakeLimiter {
    pub fn admit(&self, now: Instant, address: IpAddr, is_validated: bool) -> HandshakeDecision {
        let mut counts = self.0.lock();
        while let Some(&FailedHandshake { source, counts_until }) = counts.cooldown.front()
            && counts_until <= now
        {
            counts.cooldown.pop_front();
            counts.free(source);
        }
        let source = farspan_model::client_key(address);
        if counts.total >= MAX_HANDSHAKES || counts.by_source.get(&source) >= Some(&MAX_PER_SOURCE)
        {
            return HandshakeDecision::Ignore;
        }
        if !is_validated && counts.total >= RETRY_THRESHOLD {
            return HandshakeDecision::Retry;
        }
        counts.total += 1;
        *counts.by_source.entry(source).or_default() += 1;
        HandshakeDecision::Accept(HandshakeSlot { limiter: self.clone(), source: Some(source) })
    }
}

impl HandshakeCounts {
    fn free(&mut self, source: IpAddr) {
        self.total -= 1;
        if let Some(count) = self.by_source.remove(&source).filter(|&count| count > 1) {
            self.by_source.insert(source, count - 1);
        }
    }
}

impl HandshakeSlot {
    /// Frees the slot at once, because its holder has authenticated.
    pub fn release(mut self) {
        if let Some(source) = self.source.take() {
            self.limiter.0.lock().free(source);
        }
    }
}

impl Drop for HandshakeSlot {
    fn drop(&mut self) {
        if let Some(source) = self.source {
            let counts_until = Instant::now() + COOLDOWN;
            self.limiter.0.lock().cooldown.push_back(FailedHandshake { source, counts_until });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of a burst of failing handshakes are accepted.
    fn admitted(
        limiter: &HandshakeLimiter,
        now: Instant,
        is_validated: bool,
        source: fn(u16) -> [u16; 8],
    ) -> usize {
        let decisions: Vec<_> =
            (0..1000).map(|n| limiter.admit(now, source(n).into(), is_validated)).collect();
        decisions.iter().filter(|decision| matches!(decision, HandshakeDecision::Accept(_))).count()
    }

    #[test]
    fn failed_handshakes_are_bounded_by_source_and_in_all() {
        let limiter = HandshakeLimiter::default();
        let now = Instant::now();
        assert_eq!(admitted(&limiter, now, false, |n| [1, n, 0, 0, 0, 0, 0, 0]), RETRY_THRESHOLD);
        assert_eq!(admitted(&limiter, now, true, |n| [2, 0, 0, 0, 0, 0, 0, n]), MAX_PER_SOURCE);
        let left = MAX_HANDSHAKES - RETRY_THRESHOLD - MAX_PER_SOURCE;
        assert_eq!(admitted(&limiter, now, true, |n| [3, n, 0, 0, 0, 0, 0, 0]), left);
        assert_eq!(
            admitted(&limiter, now + 60 * COOLDOWN, true, |n| [4, n, 0, 0, 0, 0, 0, 0]),
            MAX_HANDSHAKES
        );
    }

    #[test]
    fn members_are_not_held_to_the_rate() {
        let limiter = HandshakeLimiter::default();
        let now = Instant::now();
        for _ in 0..1000 {
            let HandshakeDecision::Accept(slot) = limiter.admit(now, [10, 0, 0, 1].into(), false)
            else {
                panic!()
            };
            slot.release();
        }
        assert!(limiter.0.lock().by_source.is_empty());
    }
}
