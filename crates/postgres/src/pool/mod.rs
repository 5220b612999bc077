//! The backends of one login. A [`BackendLease`] is the right to one. A backend comes back only by
//! [`BackendLease::release`]; on any other way out it is closed.

mod choice;
mod lease;
mod monitor;

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

pub(super) use choice::Requirements;
use farspan_model::{CloseCode, CloseReason, Party};
pub(super) use lease::BackendLease;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::backend::{Backend, BackendServer};
use super::database::Database;
use super::failure::SessionError;
use super::status::PoolCounts;
use crate::proto::wire::{Digest, Error};
use crate::proto::{ServerParamsCache, SessionSettings};

/// An idle backend is closed after this long, unless it is the last. So is a pool that nobody has asked for.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PARSED: usize = 1 << 14;

pub(super) struct BackendPool {
    /// Reports go by this, since its key derives from a password.
    pub id: u64,
    pub key: Digest,
    pub server: Arc<BackendServer>,
    pub database: Arc<Database>,
    /// Fires when the database may have stopped, or has begun to greet clients otherwise.
    pub changes: watch::Sender<()>,
    /// Wakes the monitor when an idle backend has something to say.
    monitor: Waker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest last.
    #[expect(clippy::vec_box, reason = "they move for every transaction")]
    idle: Vec<Box<Backend>>,
    /// In the order that they came. Each is a session, so the service's limits bound the queue.
    waiters: VecDeque<Waiter>,
    next_waiter: u64,
    /// What each service that shares it wants for a size, and when it last said so. The largest counts.
    requested_sizes: HashMap<String, (usize, Instant)>,
    server_params: ServerParamsCache,
    /// That of the latest backend.
    address: Option<SocketAddr>,
    /// Statements that the server has found nothing wrong with.
    parsed: HashSet<Digest>,
    counts: PoolCounts,
}

struct Waiter {
    id: u64,
    needs: Requirements,
    /// How many later ones have been served before it.
    skipped: usize,
    grant: oneshot::Sender<BackendLease>,
}

/// Counts a client's wait, and takes it out of the queue if it gives up.
struct WaitGuard<'a> {
    pool: &'a BackendPool,
    id: u64,
    start: Instant,
}

impl BackendPool {
    pub fn start(key: Digest, server: Arc<BackendServer>, database: Arc<Database>) -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        Arc::new_cyclic(|pool| Self {
            id: COUNT.fetch_add(1, Relaxed),
            key,
            server,
            database,
            changes: watch::Sender::new(()),
            monitor: monitor::start(pool.clone()),
            state: Mutex::default(),
        })
    }

    pub fn request_size(self: &Arc<Self>, by: String, size: usize) {
        let mut state = self.state.lock();
        state.requested_sizes.insert(by, (size, Instant::now()));
        state.resize();
        self.serve_waiters(state);
    }

    /// Nothing if the pool is full, or others wait.
    pub fn try_lease(self: &Arc<Self>, needs: &Requirements) -> Option<BackendLease> {
        let state = &mut *self.state.lock();
        (state.can_lease() && state.waiters.is_empty()).then(|| self.lease_with(state, needs))
    }

    pub async fn lease(
        self: &Arc<Self>,
        needs: &Requirements,
        patience: Duration,
    ) -> Result<BackendLease, SessionError> {
        let (grant, granted) = oneshot::channel();
        let wait = {
            let mut state = self.state.lock();
            let id = state.next_waiter;
            state.next_waiter += 1;
            state.waiters.push_back(Waiter { id, needs: needs.clone(), skipped: 0, grant });
            self.serve_waiters(state);
            WaitGuard { pool: self, id, start: Instant::now() }
        };
        let outcome = timeout(patience, granted).await;
        drop(wait);
        if let Ok(Ok(lease)) = outcome {
            return Ok(lease);
        }
        let counts = &mut self.state.lock().counts;
        counts.timeouts += 1;
        let why = format!(
            "no backend came free within {patience:?}; the pool has {}, and {} are pinned",
            counts.size, counts.pinned
        );
        Err(SessionError::new(
            CloseReason::new(CloseCode::QueueTimeout, Party::Node).with_detail(&why),
            Error::fatal("53300", why),
        ))
    }

    /// With the address of the backend that it is from.
    pub fn server_params(
        &self,
        settings: &SessionSettings,
    ) -> Option<(Arc<[u8]>, Option<SocketAddr>)> {
        let state = self.state.lock();
        state.server_params.get(settings).map(|greeting| (greeting, state.address))
    }

    pub fn cache_params(&self, settings: &SessionSettings, greeting: &Arc<[u8]>) {
        if self.state.lock().server_params.insert(settings, greeting) {
            self.changes.send_replace(());
        }
    }

    pub fn has_parsed(&self, key: &Digest) -> bool {
        self.state.lock().parsed.contains(key)
    }

    pub fn on_transaction(&self, parsed: Vec<Digest>) {
        let state = &mut *self.state.lock();
        state.counts.transactions += 1;
        if state.parsed.len() > MAX_PARSED {
            state.parsed.clear();
        }
        state.parsed.extend(parsed);
    }

    /// Closes the idle backends that it has no use for. Returns whether any service still wants it.
    pub fn close_idle(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_wanted = state.requested_sizes.values().any(|(_, at)| at.elapsed() < IDLE_TIMEOUT);
        if is_wanted {
            state.requested_sizes.retain(|_, (_, at)| at.elapsed() < IDLE_TIMEOUT);
            state.resize();
        }
        let most = state.counts.size.saturating_sub(state.counts.busy) as usize;
        let mut left = state.idle.len();
        let is_spare = |backend: &mut Box<Backend>| {
            let is_old = backend.last_used.is_some_and(|(_, at)| at.elapsed() > IDLE_TIMEOUT)
                && (left > 1 || !is_wanted);
            let is_spare = is_old || left > most;
            left -= usize::from(is_spare);
            is_spare
        };
        state
            .idle
            .extract_if(.., is_spare)
            .for_each(|backend| _ = tokio::spawn(backend.close(true)));
        is_wanted || !state.idle.is_empty()
    }

    pub fn counts(&self) -> PoolCounts {
        let state = self.state.lock();
        PoolCounts {
            idle: state.idle.len() as u64,
            waiting: state.waiters.len() as u64,
            ..state.counts
        }
    }

    fn lease_with(self: &Arc<Self>, state: &mut State, needs: &Requirements) -> BackendLease {
        state.counts.busy += 1;
        let has_room = state.can_connect();
        BackendLease::new(self, self.take_idle(state, needs, has_room))
    }

    /// With `has_room`, nothing if a new backend would serve better than the idle ones.
    fn take_idle(
        &self,
        state: &mut State,
        needs: &Requirements,
        has_room: bool,
    ) -> Option<Box<Backend>> {
        loop {
            let mut backend =
                state.idle.remove(choice::pick_backend(&state.idle, needs, has_room)?);
            if backend.last_used.is_some_and(|(id, _)| id != needs.session)
                && std::mem::take(&mut backend.is_uncertain)
            {
                backend.settings = None;
            }
            if backend.is_alive(Waker::noop()) {
                return Some(backend);
            }
            self.changes.send_replace(());
        }
    }

    fn serve_waiters<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, State>) {
        while state.can_lease()
            && let Some(waiter) = choice::pick_waiter(&mut state)
        {
            let lease = self.lease_with(&mut state, &waiter.needs);
            let is_last = !state.can_lease() || state.waiters.is_empty();
            // A lease that nobody takes needs the lock to come back.
            drop(state);
            if let Err(lease) = waiter.grant.send(lease) {
                lease.release_unused();
            }
            if is_last {
                return;
            }
            state = self.state.lock();
        }
    }

    /// Ends a lease. A backend that no client has used goes among the oldest.
    fn release(self: &Arc<Self>, backend: Option<Box<Backend>>, was_used: bool) {
        let mut state = self.state.lock();
        if let Some(mut backend) = backend {
            // A waiter is about to look at the backend itself.
            if !state.waiters.is_empty() || backend.is_alive(&self.monitor) {
                let place = if was_used { state.idle.len() } else { 0 };
                state.idle.insert(place, backend);
            } else {
                self.changes.send_replace(());
            }
        }
        state.counts.busy -= 1;
        self.serve_waiters(state);
    }
}

impl State {
    fn can_lease(&self) -> bool {
        self.counts.busy < self.counts.size
    }

    /// Whether each lease could have a backend without taking an idle one.
    fn can_connect(&self) -> bool {
        self.counts.busy + self.idle.len() as u64 <= self.counts.size
    }

    fn resize(&mut self) {
        self.counts.size =
            self.requested_sizes.values().map(|wish| wish.0 as u64).max().unwrap_or(0);
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        let waited = self.start.elapsed();
        let state = &mut *self.pool.state.lock();
        if let Ok(at) = state.waiters.binary_search_by_key(&self.id, |waiter| waiter.id) {
            state.waiters.remove(at);
        }
        state.counts.waits += 1;
        state.counts.waited_us += waited.as_micros() as u64;
    }
}
