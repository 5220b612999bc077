//! Connections with no open request. Closing one costs its client only a new connection, so they go
//! before any flow when something is short.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a new connection has for its first request before it counts as idle. A newcomer would
/// otherwise be the first to go.
const GRACE: Duration = Duration::from_secs(1);
const BUSY: u64 = u64::MAX;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// An [`Instant`] in half the space, which fits an atomic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

/// When a connection became idle, or will. A flow never does.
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

    /// False too for a connection that still waits for its first request.
    pub fn is_busy(&self) -> bool {
        self.0.load(Relaxed) == BUSY
    }

    /// Returns whether this has ended a busy time.
    pub fn set(&self, is_idle: bool) -> bool {
        let was_busy = self.is_busy();
        if was_busy == is_idle {
            self.0.store(if is_idle { Timestamp::now().0 } else { BUSY }, Relaxed);
        }
        was_busy && is_idle
    }

    /// Absent unless the connection is idle at `now`.
    pub fn get(&self, now: Timestamp) -> Option<Timestamp> {
        Some(Timestamp(self.0.load(Relaxed))).filter(|&since| since <= now)
    }
}
