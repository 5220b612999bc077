//! Bounds the work that strangers can cause. A connection holds a [`HandshakeSlot`] until it has shown a
//! certificate. One that never does keeps its place for a second longer, so the places bound the
//! rate of failed handshakes as well as their number.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Past this many strangers, a new one must first prove its address (RFC 9000 §8.1.2).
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
    cooldown: VecDeque<(Instant, IpAddr)>,
}

pub enum HandshakeDecision {
    Accept(HandshakeSlot),
    Retry,
    Ignore,
}

pub struct HandshakeSlot {
    limiter: HandshakeLimiter,
    source: Option<IpAddr>,
}

impl HandshakeLimiter {
    pub fn admit(&self, now: Instant, address: IpAddr, proven: bool) -> HandshakeDecision {
        let mut places = self.0.lock();
        while let Some(&(_, source)) = places.cooldown.front().filter(|(until, _)| *until <= now) {
            places.cooldown.pop_front();
            places.free(source);
        }
        let source = farspan_model::client_key(address);
        if places.total >= MAX_HANDSHAKES || places.by_source.get(&source) >= Some(&MAX_PER_SOURCE)
        {
            return HandshakeDecision::Ignore;
        }
        if !proven && places.total >= RETRY_THRESHOLD {
            return HandshakeDecision::Retry;
        }
        places.total += 1;
        *places.by_source.entry(source).or_default() += 1;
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
    /// The holder is a member of the mesh, so its place is free at once.
    pub fn release(mut self) {
        if let Some(source) = self.source.take() {
            self.limiter.0.lock().free(source);
        }
    }
}

impl Drop for HandshakeSlot {
    fn drop(&mut self) {
        if let Some(source) = self.source {
            self.limiter.0.lock().cooldown.push_back((Instant::now() + COOLDOWN, source));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of many handshakes that fail at once, how many were let in.
    fn admitted(
        gate: &HandshakeLimiter,
        now: Instant,
        proven: bool,
        source: fn(u16) -> [u16; 8],
    ) -> usize {
        let verdicts: Vec<_> =
            (0..1000).map(|n| gate.admit(now, source(n).into(), proven)).collect();
        verdicts.iter().filter(|verdict| matches!(verdict, HandshakeDecision::Accept(_))).count()
    }

    #[test]
    fn failed_handshakes_are_bounded_by_source_and_in_all() {
        let gate = HandshakeLimiter::default();
        let now = Instant::now();
        assert_eq!(admitted(&gate, now, false, |n| [1, n, 0, 0, 0, 0, 0, 0]), RETRY_THRESHOLD);
        assert_eq!(admitted(&gate, now, true, |n| [2, 0, 0, 0, 0, 0, 0, n]), MAX_PER_SOURCE);
        let left = MAX_HANDSHAKES - RETRY_THRESHOLD - MAX_PER_SOURCE;
        assert_eq!(admitted(&gate, now, true, |n| [3, n, 0, 0, 0, 0, 0, 0]), left);
        assert_eq!(
            admitted(&gate, now + 60 * COOLDOWN, true, |n| [4, n, 0, 0, 0, 0, 0, 0]),
            MAX_HANDSHAKES
        );
    }

    #[test]
    fn members_are_not_held_to_the_rate() {
        let gate = HandshakeLimiter::default();
        let now = Instant::now();
        for _ in 0..1000 {
            let HandshakeDecision::Accept(pass) = gate.admit(now, [10, 0, 0, 1].into(), false)
            else {
                panic!()
            };
            pass.release();
        }
        assert!(gate.0.lock().by_source.is_empty());
    }
}
