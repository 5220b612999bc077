//! What one node knows of one database, for all of its roles and services: its catalog, the responses
//! that are kept, and those that are being fetched.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Charge};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::status::CacheCounts;
use crate::proto::wire::{Digest, TableSet};
use crate::proto::{CachedResult, Catalog, Effects, QueryCache, SequenceSet, WriteEpoch};

/// What others have changed in a catalog is noticed after this long.
pub(super) const CATALOG_TTL: Duration = Duration::from_secs(30);
/// A name that is not known has it read sooner, but at most for this share of the time.
const REFRESH_SHARE: u32 = 50;
const MIN_CATALOG_TTL: Duration = Duration::from_millis(250);
/// Of `memory_limit`.
const CACHE_SHARE: usize = 16;
const SWEEP_SLICE: usize = 1024;
/// How long a session waits for another's reading of the catalog, before it goes on without one.
const REFRESH_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Database {
    state: Mutex<State>,
    /// Held by whoever reads a catalog that is not known. It has when the last such reading began.
    refresh_lock: tokio::sync::Mutex<Option<Instant>>,
}

struct State {
    cache: QueryCache,
    counts: CacheCounts,
    charge: Charge,
    /// Each is dropped when its response has come.
    cache_locks: HashMap<Digest, watch::Sender<()>>,
    catalog: Arc<Catalog>,
    /// The sequences that stored code asks `currval` about, by the last catalog that was read.
    currvals: Arc<SequenceSet>,
    /// When the catalog was read, and how long it took. Absent since it has been changed through this node.
    last_refresh: Option<(Instant, Duration)>,
    /// How many sessions are reading it.
    refreshing: usize,
    /// Counts the changes through this node.
    changes: u64,
    has_unknown_name: bool,
    last_write: Option<Instant>,
}

/// The one miss that others of its key wait for.
pub(super) struct CacheLock(Arc<Database>, Digest);

/// The right to replace the catalog. If it is dropped unused, the next session reads the catalog.
pub(super) struct CatalogRefresh<'a> {
    database: &'a Database,
    guard: Option<tokio::sync::MutexGuard<'a, Option<Instant>>>,
    changes: u64,
    start: Instant,
}

impl Database {
    pub fn new(budget: &Budget) -> Self {
        let (cache, counts, cache_locks, catalog, last_refresh, changes, has_unknown_name) =
            Default::default();
        let state = State {
            cache,
            counts,
            charge: budget.shared_charge(),
            cache_locks,
            catalog,
            last_refresh,
            changes,
            has_unknown_name,
            currvals: Arc::default(),
            refreshing: 0,
            last_write: None,
        };
        Self { state: state.into(), refresh_lock: Default::default() }
    }

    /// While it is not known, one that has no names and no serial. A response that is judged by it
    /// counts as asked for at that stamp.
    pub fn catalog(&self) -> (Arc<Catalog>, WriteEpoch) {
        let state = self.state.lock();
        (state.catalog.clone(), state.cache.epoch())
    }

    /// Nothing unless the catalog is to be read before a statement with `effects`, or for being older than `life`.
    pub async fn start_refresh(
        &self,
        effects: &Effects,
        life: Duration,
    ) -> Option<CatalogRefresh<'_>> {
        let mut guard = None;
        if !effects.changes_catalog && self.state.lock().last_refresh.is_none() {
            // One reads for all. If changes come faster than that, the rest go on without a catalog.
            let arrival = Instant::now();
            guard = Some(tokio::time::timeout(REFRESH_WAIT, self.refresh_lock.lock()).await.ok()?);
            guard.as_ref().filter(|began| ***began <= Some(arrival))?;
        }
        let mut state = self.state.lock();
        state.needs_refresh(effects, life).then(|| {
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

    /// A client has run stored code that may ask `currval` about `sequences`.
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
                (state.catalog, state.last_refresh, state.changes) =
                    (Arc::default(), None, state.changes + 1);
            }
        }
    }

    pub fn get(&self, key: &Digest, ttl: Duration) -> Option<CachedResult> {
        let mut state = self.state.lock();
        state.cache.get(Instant::now(), key, ttl).inspect(|_| state.counts.hits += 1)
    }

    /// Counts as a miss, since it could have been a hit.
    pub fn insert(&self, key: Digest, kept: CachedResult) {
        let State { cache, counts, charge, .. } = &mut *self.state.lock();
        let usage = charge.budget().usage();
        cache.insert(
            key,
            kept,
            if usage.is_low_pressure() { usage.limit / CACHE_SHARE } else { cache.bytes() },
        );
        charge.set(cache.bytes());
        counts.misses += 1;
    }

    /// If another session is fetching `key`, what closes when it has.
    pub fn lock_key(self: &Arc<Self>, key: Digest) -> Result<CacheLock, watch::Receiver<()>> {
        match self.state.lock().cache_locks.entry(key) {
            Entry::Occupied(flight) => Err(flight.get().subscribe()),
            Entry::Vacant(place) => {
                Ok(place.insert(watch::Sender::new(()))).map(|_| CacheLock(self.clone(), key))
            }
        }
    }

    /// Stops trusting a catalog that nobody has been able to read again, as when every backend is pinned.
    pub fn expire_catalog(&self) {
        let mut state = self.state.lock();
        if state.last_refresh.take_if(|(at, _)| at.elapsed() > 2 * CATALOG_TTL).is_some() {
            state.catalog = Arc::default();
        }
    }

    /// It goes in slices, since every transaction needs the lock.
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
    fn needs_refresh(&self, effects: &Effects, life: Duration) -> bool {
        let is_puzzled = self.has_unknown_name || effects.has_unknown_name;
        // While one session reads it, the others go on with the old one.
        let is_old = |(at, took): (Instant, Duration)| {
            self.refreshing == 0
                && at.elapsed()
                    >= if is_puzzled {
                        life.min(MIN_CATALOG_TTL.max(took * REFRESH_SHARE))
                    } else {
                        life
                    }
        };
        !effects.changes_catalog && self.last_refresh.is_none_or(is_old)
    }
}

impl CatalogRefresh<'_> {
    pub fn finish(mut self, catalog: Catalog) {
        self.guard.iter_mut().for_each(|began| **began = Some(self.start));
        let mut state = self.database.state.lock();
        if state.changes == self.changes {
            if catalog.version != 0 {
                let recalled = Arc::make_mut(&mut state.currvals);
                recalled.intersect(&catalog.function_currvals);
                recalled.add(&catalog.currvals);
            }
            state.catalog = catalog.into();
            state.last_refresh = Some((self.start, self.start.elapsed()));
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
        self.0.state.lock().cache_locks.remove(&self.1);
    }
}
