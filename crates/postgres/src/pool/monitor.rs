//! Watches a pool's idle backends, so that no client logs in to a database that has stopped or
//! changed its role. A server that stops closes them. One that is promoted or reloaded reports that
//! only in its next reply, so a backend is pinged.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use super::{BackendLease, BackendPool};
use crate::proto::ServerParamsCache;

const PING_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct MonitorWaker(Notify);

/// Starts a task that ends with the pool, and returns the waker for its idle backends.
pub(super) fn start(pool: Weak<BackendPool>) -> Waker {
    let readable = Arc::<MonitorWaker>::default();
    let waker = readable.clone().into();
    tokio::spawn(async move {
        loop {
            let is_quiet = timeout(PING_INTERVAL, readable.0.notified()).await.is_err();
            let Some(pool) = pool.upgrade() else { return };
            pool.drop_dead_backends();
            if is_quiet && pool.changes.receiver_count() > 0 {
                pool.ping().await;
            }
        }
    });
    waker
}

impl BackendPool {
    fn drop_dead_backends(&self) {
        let idle = &mut self.state.lock().idle;
        if idle.extract_if(.., |backend| !backend.is_alive(&self.monitor)).count() > 0 {
            self.changes.send_replace(());
        }
    }

    /// Pings the backend that has been idle for longest.
    async fn ping(self: &Arc<Self>) {
        let mut lease = {
            let state = &mut *self.state.lock();
            if state.idle.is_empty() || !state.can_lease() {
                return;
            }
            state.counts.busy += 1;
            BackendLease::new(self, Some(state.idle.remove(0)))
        };
        lease.ping().await;
        // The backend may already have reported a change to a client.
        if let Some(backend) = &lease.backend
            && let Some(settings) = &backend.history.settings
            && self.server_params(settings).is_some()
        {
            self.cache_params(settings, &ServerParamsCache::encode(&backend.state.reported));
        }
        lease.release_unused();
    }
}

impl Wake for MonitorWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
