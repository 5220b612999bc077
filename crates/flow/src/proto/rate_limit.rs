//! Rate limits, for bandwidth and for each client's new flows.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use farspan_model::units::Rate;

/// A token bucket that is stored as one instant: the time by which all that was taken will have
/// been earned. This is the generic cell rate algorithm (GCRA).
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenBucket {
    paid_until: Option<Instant>,
}

impl TokenBucket {
    /// Takes `cost` now, and returns when it may be spent. Callers are thus served in order.
    pub fn reserve(&mut self, now: Instant, cost: Duration, burst: Duration) -> Instant {
        let start = self.paid_until.map_or(now, |until| until.max(now));
        self.paid_until = Some(start + cost);
        now + (start - now).saturating_sub(burst)
    }

    /// Takes `cost` if it may be spent at once.
    pub fn try_take(&mut self, now: Instant, cost: Duration, burst: Duration) -> bool {
        let mut taken = *self;
        let is_due = taken.reserve(now, cost, burst) <= now;
        if is_due {
            *self = taken;
        }
        is_due
    }

    pub fn refund(&mut self, cost: Duration) {
        self.paid_until = self.paid_until.and_then(|until| until.checked_sub(cost));
    }
}

/// Limits each client's rate of new flows. The table has two generations, and the older is dropped
/// when the newer is full or a period old. An active client moves to the newer, so it is never
/// forgotten.
#[derive(Debug, Default)]
pub struct ClientRateLimiter {
    current: HashMap<IpAddr, TokenBucket>,
    previous: HashMap<IpAddr, TokenBucket>,
    rotated_at: Option<Instant>,
}

impl ClientRateLimiter {
    /// The most clients in each generation.
    const CAPACITY: usize = 100_000;

    /// Whether `client` may open a flow. After a quiet period, it may use the whole count at once.
    pub fn admit(&mut self, now: Instant, client: IpAddr, rate: Rate) -> bool {
        if self.current.len() >= Self::CAPACITY
            || self.rotated_at.is_none_or(|at| now >= at + rate.period)
        {
            self.previous = std::mem::take(&mut self.current);
            self.rotated_at = Some(now);
        }
        let bucket = self
            .current
            .entry(client)
            .or_insert_with(|| self.previous.remove(&client).unwrap_or_default());
        let cost = rate.period / rate.count;
        bucket.try_take(now, cost, rate.period - cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const RATE: Rate = Rate { count: 20, period: Duration::from_secs(1) };

    #[test]
    fn reservations_queue_up_behind_the_burst() {
        let now = Instant::now();
        let mut bucket = TokenBucket::default();
        let waits = [(); 5].map(|()| (bucket.reserve(now, 10 * MS, 15 * MS) - now).as_millis());
        assert_eq!(waits, [0, 0, 5, 15, 25]);
        bucket.refund(40 * MS);
        assert!(bucket.try_take(now, MS, 15 * MS));
    }

    #[test]
    fn a_client_gets_a_burst_and_then_its_rate_whatever_others_do() {
        let start = Instant::now();
        let mut limiter = ClientRateLimiter::default();
        let mut admitted = 0;
        for step in 0..10_000 {
            let now = start + step * MS;
            admitted += u32::from(limiter.admit(now, [10, 0, 0, 1].into(), RATE));
            for other in 0..150 {
                assert!(limiter.admit(now, (step * 150 + other).to_be_bytes().into(), RATE));
            }
            assert!(
                limiter.current.len().max(limiter.previous.len()) <= ClientRateLimiter::CAPACITY
            );
        }
        assert_eq!(admitted, 20 + 199);
    }
}
