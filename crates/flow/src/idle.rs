//! Tracks connections that have no open request. Closing one costs its client only a reconnect, so
//! load shedding closes them before any flow.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A new connection has this long for its first request before it counts as idle. It would
/// otherwise be the first to be closed.
const GRACE: Duration = Duration::from_secs(1);
const BUSY: u64 = u64::MAX;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// An [`Instant`] in 64 bits, so that it fits an atomic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

/// The time at which a connection became idle, or will become idle. A flow is always busy.
pub(crate) struct IdleSince(AtomicU64);

impl Timestamp {
    pub fn now() -> Self {
        Self(EPOCH.elapsed().as_nanos() as u64)
    }

    pub fn elapsed(self) -> Duration {
        Duration::from_nanos(Self::now().0.saturating_sub(self.0))
    }
}

impl IdleSince {
    pub fn for_flow() -> Self {
        Self(BUSY.into())
    }

    pub fn for_connection(started: Timestamp) -> Self {
        Self((started.0 + GRACE.as_nanos() as u64).into())
    }

    /// Whether a request is open. A connection that awaits its first is neither busy nor idle.
    pub fn is_busy(&self) -> bool {
        self.0.load(Relaxed) == BUSY
    }

    /// Returns whether the connection has just changed from busy to idle.
    pub fn set(&self, is_idle: bool) -> bool {
        let was_busy = self.is_busy();
        if was_busy == is_idle {
            self.0.store(if is_idle { Timestamp::now().0 } else { BUSY }, Relaxed);
        }
        was_busy && is_idle
    }

    /// Returns since when the connection has been idle, if it is idle at `now`.
    pub fn get(&self, now: Timestamp) -> Option<Timestamp> {
        Some(Timestamp(self.0.load(Relaxed))).filter(|&since| since <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_is_idle_only_after_its_grace_or_its_first_request() {
        let started = Timestamp::now();
        let after_grace = Timestamp(started.0 + GRACE.as_nanos() as u64);
        let idle_since = IdleSince::for_connection(started);
        assert!(idle_since.get(started).is_none() && idle_since.get(after_grace).is_some());
        assert!(!idle_since.set(false) && idle_since.get(after_grace).is_none());
        assert!(idle_since.set(true) && idle_since.get(Timestamp::now()).is_some());
    }
}
