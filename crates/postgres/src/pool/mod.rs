//! The pool of one login: its idle backends, and the queue of clients that wait for one. A backend
//! returns only through [`BackendLease::release`]. On any other path it is closed.

mod handle;
mod lease;
mod monitor;

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use farspan_model::{CloseCode, Party};
pub use handle::PoolHandle;
pub use lease::BackendLease;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::backend::{Backend, BackendServer};
use super::database::Database;
use super::status::PoolCounts;
use crate::error::SessionError;
use crate::proto::select::{self, Requirements};
use crate::proto::wire::{Digest, ErrorResponse, sqlstate};
use crate::proto::{ServerParamsCache, SessionSettings};

/// An idle backend is closed after this long, unless it is the last. So is an unused pool.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PARSED: usize = 1 << 14;

pub struct BackendPool {
    /// Status reports name the pool by this, since its key derives from a password.
    pub id: u64,
    pub key: Digest,
    pub server: Arc<BackendServer>,
    pub database: Arc<Database>,
    /// Fires when the database may have stopped, or reports other server parameters.
    pub changes: watch::Sender<()>,
    /// Wakes the monitor when an idle backend becomes readable.
    monitor: Waker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used backend is last.
    #[expect(clippy::vec_box, reason = "they move for every transaction")]
    idle: Vec<Box<Backend>>,
    /// The waiters in order of arrival. Each is a session, so the service's limits bound the queue.
    waiters: VecDeque<Waiter>,
    next_waiter: u64,
    /// The size that each service has asked for. The largest applies.
    requested_sizes: HashMap<String, RequestedSize>,
    server_params: ServerParamsCache,
    /// The address of the newest backend.
    address: Option<SocketAddr>,
    /// The keys of statements that the server has parsed without error.
    parsed: HashSet<Digest>,
    counts: PoolCounts,
}

struct RequestedSize {
    size: usize,
    at: Instant,
}

struct Waiter {
    id: u64,
    needs: Requirements,
    /// How many later waiters have been served before this one.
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

    pub fn request_size(self: &Arc<Self>, service: String, size: usize) {
        let mut state = self.state.lock();
        state.requested_sizes.insert(service, RequestedSize { size, at: Instant::now() });
        state.resize();
        self.serve_waiters(state);
    }

    /// Returns `None` if every backend is leased, or other clients are waiting.
    pub fn try_lease(self: &Arc<Self>, needs: &Requirements) -> Option<BackendLease> {
        let state = &mut *self.state.lock();
        (state.can_lease() && state.waiters.is_empty()).then(|| self.lease_with(state, needs))
    }

    pub async fn lease(
        self: &Arc<Self>,
        needs: &Requirements,
        limit: Duration,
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
        let outcome = timeout(limit, granted).await;
        drop(wait);
        if let Ok(Ok(lease)) = outcome {
            return Ok(lease);
        }
        let counts = &mut self.state.lock().counts;
        counts.timeouts += 1;
        let why = format!(
            "no backend came free within {limit:?}; the pool has {}, and {} are pinned",
            counts.size, counts.pinned
        );
        Err(SessionError::new(
            CloseCode::QueueTimeout.by(Party::Node).with_detail(&why),
            ErrorResponse::fatal(sqlstate::TOO_MANY_CONNECTIONS, why),
        ))
    }

    pub fn server_params(&self, settings: &SessionSettings) -> Option<Arc<[u8]>> {
        self.state.lock().server_params.get(settings)
    }

    pub fn cache_params(&self, settings: &SessionSettings, server_params: &Arc<[u8]>) {
        if self.state.lock().server_params.insert(settings, server_params) {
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

    /// Closes the idle backends that are old or too many. Returns whether the pool is still needed.
    pub fn close_idle(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_wanted =
            state.requested_sizes.values().any(|request| request.at.elapsed() < IDLE_TIMEOUT);
        if is_wanted {
            state.requested_sizes.retain(|_, request| request.at.elapsed() < IDLE_TIMEOUT);
            state.resize();
        }
        let max_idle = state.counts.size.saturating_sub(state.counts.busy) as usize;
        let mut left = state.idle.len();
        let is_spare = |backend: &mut Box<Backend>| {
            let is_old =
                backend.history.last_use.is_some_and(|last| last.ended_at.elapsed() > IDLE_TIMEOUT)
                    && (left > 1 || !is_wanted);
            let is_spare = is_old || left > max_idle;
            left -= usize::from(is_spare);
            is_spare
        };
        for backend in state.idle.extract_if(.., is_spare) {
            tokio::spawn(backend.terminate());
        }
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

    /// Takes the best idle backend, unless the pool `has_room` for a new one that is better.
    fn take_idle(
        &self,
        state: &mut State,
        needs: &Requirements,
        has_room: bool,
    ) -> Option<Box<Backend>> {
        loop {
            let idle = state.idle.iter().map(|backend| &backend.history);
            let index = select::pick_backend(idle, needs, has_room)?;
            let mut backend = state.idle.remove(index);
            let history = &mut backend.history;
            // Forgetting the settings causes a reset, which removes the last session's state.
            if history.last_use.is_some_and(|last| last.session != needs.session)
                && std::mem::take(&mut history.is_uncertain)
            {
                history.settings = None;
            }
            if backend.is_alive(Waker::noop()) {
                return Some(backend);
            }
            self.changes.send_replace(());
        }
    }

    fn serve_waiters<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, State>) {
        while state.can_lease()
            && let Some(waiter) = state.take_waiter()
        {
            let lease = self.lease_with(&mut state, &waiter.needs);
            let is_last = !state.can_lease() || state.waiters.is_empty();
            // A lease that its waiter no longer wants needs the lock to be released.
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
            // A waiter is about to check the backend itself.
            if !state.waiters.is_empty() || backend.is_alive(&self.monitor) {
                let index = if was_used { state.idle.len() } else { 0 };
                state.idle.insert(index, backend);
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

    fn take_waiter(&mut self) -> Option<Waiter> {
        let skipped = self.waiters.front()?.skipped;
        let is_full = self.counts.busy + self.idle.len() as u64 >= self.counts.size;
        let waiters = self.waiters.iter().map(|waiter| &waiter.needs);
        let idle = self.idle.iter().map(|backend| &backend.history);
        let index = if is_full { select::pick_waiter(waiters, idle, skipped) } else { 0 };
        self.waiters.iter_mut().take(index).for_each(|waiter| waiter.skipped += 1);
        self.waiters.remove(index)
    }

    fn resize(&mut self) {
        self.counts.size =
            self.requested_sizes.values().map(|request| request.size as u64).max().unwrap_or(0);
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
