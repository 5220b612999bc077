//! Returns the memory of ended flows to the system.
//!
//! The allocator does that only in the course of later calls, and each thread must see to its own
//! pages. A thread that falls idle would therefore keep its peak for good. Here each thread collects
//! a little after memory has been freed, and has no timer while none is.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::sleep;

/// Requests are merged for this long. The allocator's own `purge_delay` is the same, so a busy node
/// returns pages that it needs again hardly more often than it would anyway.
const MERGE_INTERVAL: Duration = Duration::from_secs(1);
/// The record and the last buffers of a flow outlive it by less than this.
const SETTLE_DELAY: Duration = Duration::from_secs(1);

static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
static REQUESTS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);
/// Threads collect one at a time, because a collection that overlaps another returns nothing.
static COLLECTING: Mutex<()> = Mutex::const_new(());

/// Makes every thread collect soon. All but one call in each interval only read a flag.
pub(crate) fn request() {
    if !IS_REQUESTED.load(Relaxed) && !IS_REQUESTED.swap(true, Relaxed) {
        REQUESTS.send_replace(());
    }
}

/// Collects for the calling thread whenever that is requested, and never returns.
pub async fn reclaim_memory() {
    let mut requests = REQUESTS.subscribe();
    // A request that came before the subscription would otherwise hold back all later ones.
    if IS_REQUESTED.load(Relaxed) {
        requests.mark_changed();
    }
    while requests.changed().await.is_ok() {
        sleep(MERGE_INTERVAL).await;
        IS_REQUESTED.store(false, Relaxed);
        sleep(SETTLE_DELAY).await;
        let _guard = COLLECTING.lock().await;
        farspan_sys::allocator::collect();
    }
}
