//! What one node knows of one database, for all of its roles and services: its catalog, the responses
//! that are kept, and those that are being fetched.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Charge};
use farspan_logic::postgres::{Cache, Catalog, Effects, Kept, Stamp};
use farspan_wire::postgres::{Digest, Footprint};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::status::CacheCounts;

/// What others have changed in a catalog is noticed after this long.
pub(super) const CATALOG_LIFE: Duration = Duration::from_secs(30);
/// A name that is not known has it read sooner, but at most for this share of the time.
const READING_SHARE: u32 = 50;
const SHORTEST_LIFE: Duration = Duration::from_millis(250);
/// Of `memory_limit`.
const CACHE_SHARE: usize = 16;

pub(super) struct Database(Mutex<State>);

struct State {
    cache: Cache,
    counts: CacheCounts,
    charge: Charge,
    /// Each is dropped when its response has come.
    flights: HashMap<Digest, watch::Sender<()>>,
    catalog: Arc<Catalog>,
    /// When that was read, and how long it took. Absent since it has been changed through this node.
    read: Option<(Instant, Duration)>,
    /// Counts such changes.
    changes: u64,
    is_puzzled: bool,
    last_write: Option<Instant>,
}

/// The one miss that others of its key wait for.
pub(super) struct Flight(Arc<Database>, Digest);

/// The right to replace the catalog.
pub(super) struct Reading(u64, Instant);

impl Database {
    pub fn new(budget: &Budget) -> Self {
        let (cache, counts, flights, catalog, read, changes, is_puzzled) = Default::default();
        Self(
            State {
                cache,
                counts,
                charge: budget.charge(0),
                flights,
                catalog,
                read,
                changes,
                is_puzzled,
                last_write: None,
            }
            .into(),
        )
    }

    /// While it is not known, one that has no names and no serial. A response that is judged by it
    /// counts as asked for at that stamp.
    pub fn catalog(&self) -> (Arc<Catalog>, Stamp) {
        let state = self.0.lock();
        (state.catalog.clone(), state.cache.stamp())
    }

    /// Whether the catalog is to be read before a statement with `effects`, or for being older than `life`.
    pub fn wants_reading(&self, effects: &Effects, life: Duration) -> Option<Reading> {
        let mut state = self.0.lock();
        let now = state.is_due(effects, life).then(Instant::now)?;
        // The others go on with the old one meanwhile.
        state.read.iter_mut().for_each(|(at, _)| *at = now);
        Some(Reading(state.changes, now))
    }

    pub fn is_due(&self, effects: &Effects) -> bool {
        self.0.lock().is_due(effects, CATALOG_LIFE)
    }

    pub fn set_catalog(&self, Reading(changes, start): Reading, catalog: Catalog) {
        let mut state = self.0.lock();
        if state.changes == changes {
            (state.catalog, state.read, state.is_puzzled) =
                (catalog.into(), Some((start, start.elapsed())), false);
        }
    }

    pub fn last_write(&self) -> Option<Instant> {
        self.0.lock().last_write
    }

    pub fn on_puzzle(&self) {
        self.0.lock().is_puzzled = true;
    }

    pub fn on_write(&self, tables: Footprint, changes_catalog: bool) {
        if tables != Footprint::NONE {
            let mut state = self.0.lock();
            state.cache.on_write(tables);
            state.counts.invalidations += 1;
            state.last_write = Some(Instant::now());
            if changes_catalog {
                (state.catalog, state.read, state.changes) =
                    (Arc::default(), None, state.changes + 1);
            }
        }
    }

    pub fn get(&self, key: &Digest, ttl: Duration) -> Option<Kept> {
        let mut state = self.0.lock();
        state.cache.get(Instant::now(), key, ttl).inspect(|_| state.counts.hits += 1)
    }

    /// Counts as a miss, since it could have been a hit.
    pub fn keep(&self, key: Digest, kept: Kept) {
        let State { cache, counts, charge, .. } = &mut *self.0.lock();
        let usage = charge.budget().usage();
        cache.insert(
            key,
            kept,
            if usage.is_plentiful() { usage.limit / CACHE_SHARE } else { cache.bytes() },
        );
        charge.set(cache.bytes());
        counts.misses += 1;
    }

    /// If another session is fetching `key`, what closes when it has.
    pub fn fetch(self: &Arc<Self>, key: Digest) -> Result<Flight, watch::Receiver<()>> {
        match self.0.lock().flights.entry(key) {
            Entry::Occupied(flight) => Err(flight.get().subscribe()),
            Entry::Vacant(place) => {
                Ok(place.insert(watch::Sender::new(()))).map(|_| Flight(self.clone(), key))
            }
        }
    }

    pub fn sweep(&self) {
        let State { cache, charge, .. } = &mut *self.0.lock();
        cache.sweep(Instant::now());
        charge.set(cache.bytes());
    }

    pub fn counts(&self) -> CacheCounts {
        let state = self.0.lock();
        CacheCounts { bytes: state.cache.bytes() as u64, ..state.counts }
    }
}

impl State {
    fn is_due(&self, effects: &Effects, life: Duration) -> bool {
        let is_puzzled = self.is_puzzled || effects.is_puzzling;
        let is_old = |(at, took): (Instant, Duration)| {
            at.elapsed()
                >= if is_puzzled { life.min(SHORTEST_LIFE.max(took * READING_SHARE)) } else { life }
        };
        !effects.changes_catalog && self.read.is_none_or(is_old)
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.0.0.lock().flights.remove(&self.1);
    }
}
