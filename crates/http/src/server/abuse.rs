//! The defence against rapid resets and password guesses on an HTTP/2 or HTTP/3 connection.
//!
//! A request that is cancelled before its response, or that has bad credentials, costs the client
//! far less than the server, and the limit on open streams does not slow it down.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_flow::proto::rate_limit::TokenBucket;
use parking_lot::Mutex;

/// A connection may waste 1,000 requests at once, and 100 a second after that.
const STRIKE_COST: Duration = Duration::from_millis(10);
const STRIKE_BURST: Duration = Duration::from_secs(10);

/// Counts the wasted requests of one connection.
#[derive(Default)]
pub(crate) struct AbuseTracker {
    strikes: Mutex<TokenBucket>,
    is_abusive: AtomicBool,
    is_trusted: AtomicBool,
}

/// Counts one strike when it is dropped, unless the tracker has been taken out of it.
pub(super) struct StrikeGuard(pub Option<Arc<AbuseTracker>>);

impl AbuseTracker {
    pub const MESSAGE: &str = "it has cancelled or failed to authenticate too many requests";

    pub fn strike(&self) {
        if !self.strikes.lock().try_take(Instant::now(), STRIKE_COST, STRIKE_BURST) {
            self.is_abusive.store(true, Relaxed);
        }
    }

    /// Notes that a request has been accepted, which earns the client a full receive window.
    pub fn trust(&self) {
        self.is_trusted.store(true, Relaxed);
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted.load(Relaxed)
    }

    pub fn is_abusive(&self) -> bool {
        self.is_abusive.load(Relaxed)
    }
}

impl Drop for StrikeGuard {
    fn drop(&mut self) {
        if let Some(tracker) = &self.0 {
            tracker.strike();
        }
    }
}
