//! `bandwidth`: one direction of all the flows of a service or a user. Streams take turns and wait.
//! Datagrams cannot wait, and are dropped.

use std::pin::Pin;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::{Sleep, sleep_until};

use crate::proto::rate_limit::TokenBucket;

/// What may go at once after a quiet spell.
const BURST: Duration = Duration::from_millis(50);
/// Every waiting stream should have had a turn within this.
const ROUND: Duration = Duration::from_millis(25);
const MIN_QUANTUM: u32 = 512;

#[derive(Default)]
pub(crate) struct Throttle {
    /// In bytes a second. Zero is no limit.
    rate: AtomicU64,
    bucket: Mutex<TokenBucket>,
    waiting: AtomicUsize,
}

/// One stream's turn. The first is small and each is twice the last, so idle flows sit on little.
struct ThrottleShare<'a> {
    throttle: &'a Throttle,
    quantum: u32,
    remaining: u32,
    /// Until the turn has come.
    timer: Option<Pin<Box<Sleep>>>,
}

/// One stream's turns at the service's throttle and the user's.
/// Few have both, and every idle flow holds two of these.
pub(crate) struct ThrottleShares<'a>(ThrottleShare<'a>, Option<Box<ThrottleShare<'a>>>);

impl<'a> ThrottleShares<'a> {
    /// Makes `turns` those at the `throttles` that are now on.
    pub fn refresh<I: Iterator<Item = &'a Throttle>>(
        turns: &mut Option<Box<Self>>,
        throttles: impl Fn() -> I,
    ) {
        let current = turns
            .iter()
            .flat_map(|turns| [&turns.0].into_iter().chain(turns.1.as_deref()))
            .map(|turn| ptr::from_ref(turn.throttle));
        if !current.eq(throttles().map(ptr::from_ref)) {
            let mut new = throttles().map(|throttle| ThrottleShare {
                throttle,
                quantum: 0,
                remaining: 0,
                timer: None,
            });
            *turns = new.next().map(|first| Box::new(Self(first, new.next().map(Box::new))));
        }
    }

    /// How many bytes may move now, above zero.
    pub fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        let [one, other] = [Some(&mut self.0), self.1.as_deref_mut()]
            .map(|turn| turn.map_or(Poll::Ready(u32::MAX), |turn| turn.poll_acquire(cx)));
        Poll::Ready(ready!(one).min(ready!(other)) as usize)
    }

    pub fn consume(&mut self, bytes: usize) {
        for turn in [&mut self.0].into_iter().chain(self.1.as_deref_mut()) {
            turn.remaining = turn.remaining.saturating_sub(bytes as u32);
        }
    }
}

impl Throttle {
    pub fn set_rate(&self, rate: Option<u64>) {
        if self.rate.swap(rate.unwrap_or(0), Relaxed) != rate.unwrap_or(0) {
            *self.bucket.lock() = TokenBucket::default();
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.rate.load(Relaxed) > 0
    }

    /// Whether a datagram may pass. It may run a round ahead of the streams, which book that far.
    pub fn try_consume(&self, bytes: usize) -> bool {
        !self.is_enabled()
            || self.bucket.lock().try_take(Instant::now(), self.cost(bytes), BURST + 2 * ROUND)
    }

    fn cost(&self, bytes: usize) -> Duration {
        Duration::try_from_secs_f64(bytes as f64 / self.rate.load(Relaxed) as f64)
            .unwrap_or_default()
    }
}

impl ThrottleShare<'_> {
    fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<u32> {
        let Throttle { rate, bucket, waiting } = self.throttle;
        if self.remaining == 0 {
            let share = rate.load(Relaxed) as f64 * ROUND.as_secs_f64()
                / (waiting.load(Relaxed) + 1) as f64;
            self.quantum = self.quantum.saturating_mul(2).min(share as u32).max(MIN_QUANTUM);
            self.remaining = self.quantum;
            let now = Instant::now();
            let due = bucket.lock().reserve(now, self.throttle.cost(self.quantum as usize), BURST);
            if due > now {
                waiting.fetch_add(1, Relaxed);
                self.timer = Some(Box::pin(sleep_until(due.into())));
            }
        }
        if let Some(timer) = &mut self.timer {
            ready!(timer.as_mut().poll(cx));
            self.stop_waiting();
        }
        Poll::Ready(self.remaining)
    }

    fn stop_waiting(&mut self) {
        if self.timer.take().is_some() {
            self.throttle.waiting.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for ThrottleShare<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
        self.throttle.bucket.lock().refund(self.throttle.cost(self.remaining as usize));
    }
}
