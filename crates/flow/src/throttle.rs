//! `bandwidth`: one direction of all the flows of a service or a user. Streams take turns and wait.
//! Datagrams cannot wait, and are dropped.

use std::pin::Pin;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use farspan_logic::limits::Bucket;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep_until};

/// What may go at once after a quiet spell.
const BURST: Duration = Duration::from_millis(50);
/// Every waiting stream should have had a turn within this.
const ROUND: Duration = Duration::from_millis(25);
const SMALLEST_TURN: u32 = 512;

#[derive(Default)]
pub(crate) struct Throttle {
    /// In bytes a second. Zero is no limit.
    rate: AtomicU64,
    bucket: Mutex<Bucket>,
    waiting: AtomicUsize,
}

/// One stream's turn. The first is small and each is twice the last, so idle flows sit on little.
struct Turn<'a> {
    throttle: &'a Throttle,
    size: u32,
    left: u32,
    /// Until the turn has come.
    timer: Option<Pin<Box<Sleep>>>,
}

/// One stream's turns at the service's throttle and the user's.
/// Few have both, and every idle flow holds two of these.
pub(crate) struct Turns<'a>(Turn<'a>, Option<Box<Turn<'a>>>);

impl<'a> Turns<'a> {
    /// Makes `turns` those at the `throttles` that are now on.
    pub fn renew<I: Iterator<Item = &'a Throttle>>(
        turns: &mut Option<Box<Self>>,
        throttles: impl Fn() -> I,
    ) {
        let current = turns
            .iter()
            .flat_map(|turns| [&turns.0].into_iter().chain(turns.1.as_deref()))
            .map(|turn| ptr::from_ref(turn.throttle));
        if !current.eq(throttles().map(ptr::from_ref)) {
            let mut new =
                throttles().map(|throttle| Turn { throttle, size: 0, left: 0, timer: None });
            *turns = new.next().map(|first| Box::new(Self(first, new.next().map(Box::new))));
        }
    }

    /// How many bytes may move now, above zero.
    pub fn poll_left(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        let [one, other] = [Some(&mut self.0), self.1.as_deref_mut()]
            .map(|turn| turn.map_or(Poll::Ready(u32::MAX), |turn| turn.poll_left(cx)));
        Poll::Ready(ready!(one).min(ready!(other)) as usize)
    }

    pub fn spend(&mut self, bytes: usize) {
        for turn in [&mut self.0].into_iter().chain(self.1.as_deref_mut()) {
            turn.left = turn.left.saturating_sub(bytes as u32);
        }
    }
}

impl Throttle {
    pub fn set_rate(&self, rate: Option<u64>) {
        if self.rate.swap(rate.unwrap_or(0), Relaxed) != rate.unwrap_or(0) {
            *self.bucket.lock() = Bucket::default();
        }
    }

    pub fn is_on(&self) -> bool {
        self.rate.load(Relaxed) > 0
    }

    /// Whether a datagram may pass. It may run a round ahead of the streams, which book that far.
    pub fn admits(&self, bytes: usize) -> bool {
        !self.is_on()
            || self.bucket.lock().try_take(Instant::now(), self.cost(bytes), BURST + 2 * ROUND)
    }

    fn cost(&self, bytes: usize) -> Duration {
        Duration::try_from_secs_f64(bytes as f64 / self.rate.load(Relaxed) as f64)
            .unwrap_or_default()
    }
}

impl Turn<'_> {
    fn poll_left(&mut self, cx: &mut Context<'_>) -> Poll<u32> {
        let Throttle { rate, bucket, waiting } = self.throttle;
        if self.left == 0 {
            let share = rate.load(Relaxed) as f64 * ROUND.as_secs_f64()
                / (waiting.load(Relaxed) + 1) as f64;
            self.size = self.size.saturating_mul(2).min(share as u32).max(SMALLEST_TURN);
            self.left = self.size;
            let now = Instant::now();
            let due = bucket.lock().reserve(now, self.throttle.cost(self.size as usize), BURST);
            if due > now {
                waiting.fetch_add(1, Relaxed);
                self.timer = Some(Box::pin(sleep_until(due.into())));
            }
        }
        if let Some(timer) = &mut self.timer {
            ready!(timer.as_mut().poll(cx));
            self.stop_waiting();
        }
        Poll::Ready(self.left)
    }

    fn stop_waiting(&mut self) {
        if self.timer.take().is_some() {
            self.throttle.waiting.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
        self.throttle.bucket.lock().refund(self.throttle.cost(self.left as usize));
    }
}
