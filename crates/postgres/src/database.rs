//! What one node knows of one database, for all of its roles and services: the catalog, the cached
//! results, and which results are being fetched.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Charge};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::proto::wire::{Digest, TableSet};
use crate::proto::{CachedResult, Catalog, Effects, QueryCache, SequenceSet, WriteEpoch};
use crate::status::CacheCounts;

/// A change to the catalog that bypasses this node is noticed within this time.
pub const CATALOG_TTL: Duration = Duration::from_secs(30);
/// Early refreshes, which an unknown name causes, take at most one part in this many of the time.
const REFRESH_SHARE: u32 = 50;
const MIN_CATALOG_TTL: Duration = Duration::from_millis(250);
/// The cache may take one part in this many of `memory_limit`.
const CACHE_SHARE: usize = 16;
const SWEEP_SLICE: usize = 1024;
/// How long a session waits for another's refresh, before it goes on without a catalog.
const REFRESH_WAIT: Duration = Duration::from_secs(2);

pub struct Database {
    state: Mutex<State>,
    /// The session that loads a missing catalog holds this. It has the start of the last load.
    refresh_lock: tokio::sync::Mutex<Option<Instant>>,
}

struct State {
    cache: QueryCache,
    counts: CacheCounts,
    charge: Charge,
    /// The keys that are being fetched. Each sender is dropped when its result has arrived.
    cache_locks: HashMap<Digest, watch::Sender<()>>,
    catalog: Arc<Catalog>,
    /// The sequences that stored code calls `currval` on, which pin the clients that advance them.
    currvals: Arc<SequenceSet>,
    /// This is `None` if the catalog has been changed through this node since it was read.
    last_refresh: Option<LastRefresh>,
    /// How many sessions are reading the catalog.
    refreshing: usize,
    /// How many changes to the catalog have gone through this node.
    changes: u64,
    has_unknown_name: bool,
    last_write: Option<Instant>,
}

#[derive(Clone, Copy)]
struct LastRefresh {
    started_at: Instant,
    duration: Duration,
}

/// The right to fetch one key, while other sessions wait, as with nginx's `proxy_cache_lock`.
pub struct CacheLock {
    database: Arc<Database>,
    key: Digest,
}

/// The right to replace the catalog. If it is dropped unused, the next session reads the catalog.
pub struct CatalogRefresh<'a> {
    database: &'a Database,
    guard: Option<tokio::sync::MutexGuard<'a, Option<Instant>>>,
    changes: u64,
    start: Instant,
}

impl Database {
    pub fn new(budget: &Budget) -> Self {
        let state = State {
            cache: QueryCache::default(),
            counts: CacheCounts::default(),
            charge: budget.shared_charge(),
            cache_locks: HashMap::new(),
            catalog: Arc::default(),
            currvals: Arc::default(),
            last_refresh: None,
            refreshing: 0,
            changes: 0,
            has_unknown_name: false,
            last_write: None,
        };
        Self { state: state.into(), refresh_lock: Default::default() }
    }

    /// The catalog, which is empty while it is not loaded.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.state.lock().catalog.clone()
    }

    /// The catalog, and the epoch for a result that is analyzed with it. They are read together, so
    /// that DDL after the first invalidates the result.
    pub fn catalog_and_epoch(&self) -> (Arc<Catalog>, WriteEpoch) {
        let state = self.state.lock();
        (state.catalog.clone(), state.cache.epoch())
    }

    /// Starts a refresh, if the catalog is older than `max_age` or `effects` call for one.
    pub async fn start_refresh(
        &self,
        effects: &Effects,
        max_age: Duration,
    ) -> Option<CatalogRefresh<'_>> {
        let mut guard = None;
        if !effects.changes_catalog && self.state.lock().last_refresh.is_none() {
            // One session loads for all. If DDL comes faster, the rest go on without a catalog.
            let arrival = Instant::now();
            guard = Some(tokio::time::timeout(REFRESH_WAIT, self.refresh_lock.lock()).await.ok()?);
            guard.as_ref().filter(|began| ***began <= Some(arrival))?;
        }
        let mut state = self.state.lock();
        state.needs_refresh(effects, max_age).then(|| {
            state.refreshing += 1;
            CatalogRefresh { database: self, guard, changes: state.changes, start: Instant::now() }
        })
    }

    pub fn needs_refresh(&self, effects: &Effects) -> bool {
        self.state.lock().needs_refresh(effects, CATALOG_TTL)
    }

    pub fn last_write(&self) -> Option<Instant> {
        self.state.lock().last_write
    }

    pub fn currvals(&self) -> Arc<SequenceSet> {
        self.state.lock().currvals.clone()
    }

    /// Records that a client has run stored code which may call `currval` on `sequences`.
    pub fn on_currval(&self, sequences: &SequenceSet) {
        let mut sequences = sequences.clone();
        let state = &mut *self.state.lock();
        sequences.intersect(&state.catalog.function_currvals);
        Arc::make_mut(&mut state.currvals).add(&sequences);
    }

    pub fn on_unknown_name(&self) {
        self.state.lock().has_unknown_name = true;
    }

    pub fn on_write(&self, tables: TableSet, changes_catalog: bool) {
        if tables != TableSet::NONE {
            let mut state = self.state.lock();
            state.cache.on_write(tables);
            state.counts.invalidations += 1;
            state.last_write = Some(Instant::now());
            if changes_catalog {
                state.catalog = Arc::default();
                state.last_refresh = None;
                state.changes += 1;
            }
        }
    }

    pub fn get(&self, key: &Digest, ttl: Duration) -> Option<CachedResult> {
        let mut state = self.state.lock();
        state.cache.get(Instant::now(), key, ttl).inspect(|_| state.counts.hits += 1)
    }

    /// Stores a result, and counts the miss that has fetched it.
    pub fn insert(&self, key: Digest, result: CachedResult) {
        let State { cache, counts, charge, .. } = &mut *self.state.lock();
        let usage = charge.budget().usage();
        let capacity =
            if usage.is_low_pressure() { usage.limit / CACHE_SHARE } else { cache.bytes() };
        cache.insert(key, result, capacity);
        charge.set(cache.bytes());
        counts.misses += 1;
    }

    /// Takes the right to fetch `key`, or returns a channel that closes when its holder is done.
    pub fn lock_key(self: &Arc<Self>, key: Digest) -> Result<CacheLock, watch::Receiver<()>> {
        match self.state.lock().cache_locks.entry(key) {
            Entry::Occupied(entry) => Err(entry.get().subscribe()),
            Entry::Vacant(entry) => {
                entry.insert(watch::Sender::new(()));
                Ok(CacheLock { database: self.clone(), key })
            }
        }
    }

    /// Drops a catalog that no session could refresh, as when every backend is pinned.
    pub fn expire_catalog(&self) {
        let mut state = self.state.lock();
        if state.last_refresh.take_if(|last| last.started_at.elapsed() > 2 * CATALOG_TTL).is_some()
        {
            state.catalog = Arc::default();
        }
    }

    /// Frees stale results. This works in slices, since every transaction needs the lock.
    pub async fn sweep(&self) {
        let mut left = self.state.lock().cache.entry_count();
        while left > 0 {
            let count = left.min(SWEEP_SLICE);
            {
                let State { cache, charge, .. } = &mut *self.state.lock();
                cache.sweep(Instant::now(), count);
                charge.set(cache.bytes());
            }
            left -= count;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn counts(&self) -> CacheCounts {
        let state = self.state.lock();
        CacheCounts { bytes: state.cache.bytes() as u64, ..state.counts }
    }
}

impl State {
    fn needs_refresh(&self, effects: &Effects, max_age: Duration) -> bool {
        let has_unknown_name = self.has_unknown_name || effects.has_unknown_name;
        let is_old = |last: LastRefresh| {
            let early = max_age.min(MIN_CATALOG_TTL.max(last.duration * REFRESH_SHARE));
            let max_age = if has_unknown_name { early } else { max_age };
            // While one session refreshes, the others go on with the old catalog.
            self.refreshing == 0 && last.started_at.elapsed() >= max_age
        };
        !effects.changes_catalog && self.last_refresh.is_none_or(is_old)
    }
}

impl CatalogRefresh<'_> {
    pub fn finish(mut self, catalog: Catalog) {
        if let Some(began) = &mut self.guard {
            **began = Some(self.start);
        }
        let mut state = self.database.state.lock();
        if state.changes == self.changes {
            if catalog.is_loaded() {
                let currvals = Arc::make_mut(&mut state.currvals);
                currvals.intersect(&catalog.function_currvals);
                currvals.add(&catalog.currvals);
            }
            state.catalog = catalog.into();
            state.last_refresh =
                Some(LastRefresh { started_at: self.start, duration: self.start.elapsed() });
            state.has_unknown_name = false;
        }
    }
}

impl Drop for CatalogRefresh<'_> {
    fn drop(&mut self) {
        self.database.state.lock().refreshing -= 1;
    }
}

impl Drop for CacheLock {
    fn drop(&mut self) {
        self.database.state.lock().cache_locks.remove(&self.key);
    }
}
