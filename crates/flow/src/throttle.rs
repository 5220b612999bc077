//! The `bandwidth` limit of a service or a user, which all of its flows share. Streams reserve a
//! quantum of bytes each in turn, and wait for it. Datagrams cannot wait, so they are dropped.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::{Sleep, sleep_until};

use crate::direction::PerDirection;
use crate::proto::rate_limit::TokenBucket;

/// After a quiet period, this much time's worth of bytes may go at once.
const BURST: Duration = Duration::from_millis(50);
/// Every waiting stream should get a quantum within this time.
const ROUND: Duration = Duration::from_millis(25);
const MIN_QUANTUM: u32 = 512;

pub(crate) type Throttles = PerDirection<Arc<Throttle>>;

/// The limit for one direction.
#[derive(Default)]
pub(crate) struct Throttle {
    /// The rate in bytes a second, or zero for no limit.
    rate: AtomicU64,
    bucket: Mutex<TokenBucket>,
    waiting_streams: AtomicUsize,
}

/// Paces one direction of one stream. Every idle flow holds two pacers and few flows are throttled,
/// so this is one pointer, to a list with a share for each throttle.
#[derive(Default)]
pub(crate) struct Pacer(Option<Box<Share>>);

/// One stream's reservation at one throttle. The first quantum is small and each is twice the one
/// before, so an idle stream holds on to little.
struct Share {
    throttle: Arc<Throttle>,
    quantum: u32,
    remaining: u32,
    /// The wait until the quantum may be spent.
    timer: Option<Pin<Box<Sleep>>>,
    next: Pacer,
}

impl Throttles {
    pub fn set_rate(&self, rate: Option<u64>) {
        let rate = rate.unwrap_or(0);
        for throttle in [&self.up, &self.down] {
            if throttle.rate.swap(rate, Relaxed) != rate {
                *throttle.bucket.lock() = TokenBucket::default();
            }
        }
    }
}

impl Throttle {
    pub fn is_enabled(&self) -> bool {
        self.rate.load(Relaxed) > 0
    }

    /// Whether a datagram may pass. Streams reserve up to a round ahead, so datagrams get a larger
    /// burst, without which streams would starve them.
    pub fn try_consume(&self, bytes: usize) -> bool {
        !self.is_enabled()
            || self.bucket.lock().try_take(Instant::now(), self.cost(bytes), BURST + 2 * ROUND)
    }

    fn cost(&self, bytes: usize) -> Duration {
        Duration::try_from_secs_f64(bytes as f64 / self.rate.load(Relaxed) as f64)
            .unwrap_or_default()
    }
}

impl Pacer {
    /// Starts afresh if `throttles` are not the ones in use, as happens after a reload.
    pub fn refresh<'a>(&mut self, throttles: impl Iterator<Item = &'a Arc<Throttle>> + Clone) {
        let shares = std::iter::successors(self.0.as_deref(), |share| share.next.0.as_deref());
        let in_use = shares.map(|share| Arc::as_ptr(&share.throttle));
        if !in_use.eq(throttles.clone().map(Arc::as_ptr)) {
            *self = Self::new(throttles);
        }
    }

    fn new<'a>(mut throttles: impl Iterator<Item = &'a Arc<Throttle>>) -> Self {
        Self(throttles.next().cloned().map(|throttle| {
            let next = Self::new(throttles);
            Box::new(Share { throttle, quantum: 0, remaining: 0, timer: None, next })
        }))
    }

    /// Returns how many bytes may move now, which is at least one.
    #[inline]
    pub fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        self.0.as_mut().map_or(Poll::Ready(usize::MAX), |share| share.poll_acquire(cx))
    }

    pub fn consume(&mut self, bytes: usize) {
        let mut pacer = self;
        while let Some(share) = &mut pacer.0 {
            share.remaining = share.remaining.saturating_sub(bytes as u32);
            pacer = &mut share.next;
        }
    }
}

impl Share {
    fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        if self.remaining == 0 {
            self.reserve();
        }
        // The next share reserves before this one waits, so that the two waits overlap.
        let next = self.next.poll_acquire(cx);
        if let Some(timer) = &mut self.timer {
            ready!(timer.as_mut().poll(cx));
            self.stop_waiting();
        }
        next.map(|allowed| allowed.min(self.remaining as usize))
    }

    fn reserve(&mut self) {
        let Throttle { rate, bucket, waiting_streams } = &*self.throttle;
        let bytes_per_round = rate.load(Relaxed) as f64 * ROUND.as_secs_f64();
        let fair_share = bytes_per_round / (waiting_streams.load(Relaxed) + 1) as f64;
        self.quantum = self.quantum.saturating_mul(2).min(fair_share as u32).max(MIN_QUANTUM);
        self.remaining = self.quantum;
        let now = Instant::now();
        let due = bucket.lock().reserve(now, self.throttle.cost(self.quantum as usize), BURST);
        if due > now {
            waiting_streams.fetch_add(1, Relaxed);
            self.timer = Some(Box::pin(sleep_until(due.into())));
        }
    }

    fn stop_waiting(&mut self) {
        if self.timer.take().is_some() {
            self.throttle.waiting_streams.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.stop_waiting();
        self.throttle.bucket.lock().refund(self.throttle.cost(self.remaining as usize));
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn quanta_double_up_to_the_share_of_the_slower_throttle() {
        let service = Throttles::default();
        let user = Throttles::default();
        service.set_rate(Some(1 << 30));
        // A round is then 3,000 bytes, and all four quanta fit the burst.
        user.set_rate(Some(120_000));
        let mut pacer = Pacer::default();
        let mut cx = Context::from_waker(Waker::noop());
        let quanta = [(); 4].map(|()| {
            pacer.refresh([&service.up, &user.up].into_iter());
            let Poll::Ready(quantum) = pacer.poll_acquire(&mut cx) else { panic!("throttled") };
            pacer.consume(quantum);
            quantum
        });
        assert_eq!(quanta, [512, 1024, 2048, 3000]);
        pacer.refresh([].into_iter());
        assert_eq!(pacer.poll_acquire(&mut cx), Poll::Ready(usize::MAX));
    }
}
