//! What one node knows of one database, for all of its roles and services: its catalog, the responses
//! that are kept, and those that are being fetched.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Charge};
use farspan_logic::postgres::{Cache, Catalog, Effects, Kept, SequenceSet, Stamp};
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
const SWEEP_SLICE: usize = 1024;
/// How long a session waits for another's reading of the catalog, before it goes on without one.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Database {
    state: Mutex<State>,
    /// Held by whoever reads a catalog that is not known. It has when the last such reading began.
    turn: tokio::sync::Mutex<Option<Instant>>,
}

struct State {
    cache: Cache,
    counts: CacheCounts,
    charge: Charge,
    /// Each is dropped when its response has come.
    flights: HashMap<Digest, watch::Sender<()>>,
    catalog: Arc<Catalog>,
    /// The sequences that stored code asks `currval` about, by the last catalog that was read.
    recalled: Arc<SequenceSet>,
    /// When the catalog was read, and how long it took. Absent since it has been changed through this node.
    read: Option<(Instant, Duration)>,
    /// How many sessions are reading it.
    readers: usize,
    /// Counts the changes through this node.
    changes: u64,
    is_puzzled: bool,
    last_write: Option<Instant>,
}

/// The one miss that others of its key wait for.
pub(super) struct Flight(Arc<Database>, Digest);

/// The right to replace the catalog. If it is dropped unused, the next session reads the catalog.
pub(super) struct Reading<'a> {
    database: &'a Database,
    turn: Option<tokio::sync::MutexGuard<'a, Option<Instant>>>,
    changes: u64,
    start: Instant,
}

impl Database {
    pub fn new(budget: &Budget) -> Self {
        let (cache, counts, flights, catalog, read, changes, is_puzzled) = Default::default();
        let state = State {
            cache,
            counts,
            charge: budget.shared_charge(),
            flights,
            catalog,
            read,
            changes,
            is_puzzled,
            recalled: Arc::default(),
            readers: 0,
            last_write: None,
        };
        Self { state: state.into(), turn: Default::default() }
    }

    /// While it is not known, one that has no names and no serial. A response that is judged by it
    /// counts as asked for at that stamp.
    pub fn catalog(&self) -> (Arc<Catalog>, Stamp) {
        let state = self.state.lock();
        (state.catalog.clone(), state.cache.stamp())
    }

    /// Nothing unless the catalog is to be read before a statement with `effects`, or for being older than `life`.
    pub async fn start_reading(&self, effects: &Effects, life: Duration) -> Option<Reading<'_>> {
        let mut turn = None;
        if !effects.changes_catalog && self.state.lock().read.is_none() {
            // One reads for all. If changes come faster than that, the rest go on without a catalog.
            let arrival = Instant::now();
            turn = Some(tokio::time::timeout(PATIENCE, self.turn.lock()).await.ok()?);
            turn.as_ref().filter(|began| ***began <= Some(arrival))?;
        }
        let mut state = self.state.lock();
        state.is_due(effects, life).then(|| {
            state.readers += 1;
            Reading { database: self, turn, changes: state.changes, start: Instant::now() }
        })
    }

    pub fn is_due(&self, effects: &Effects) -> bool {
        self.state.lock().is_due(effects, CATALOG_LIFE)
    }

    pub fn last_write(&self) -> Option<Instant> {
        self.state.lock().last_write
    }

    pub fn recalled(&self) -> Arc<SequenceSet> {
        self.state.lock().recalled.clone()
    }

    /// A client has run stored code that may ask `currval` about `sequences`.
    pub fn on_recall(&self, sequences: &SequenceSet) {
        let mut sequences = sequences.clone();
        let state = &mut *self.state.lock();
        sequences.keep_within(&state.catalog.recalled_by_functions);
        Arc::make_mut(&mut state.recalled).add(&sequences);
    }

    pub fn on_puzzle(&self) {
        self.state.lock().is_puzzled = true;
    }

    pub fn on_write(&self, tables: Footprint, changes_catalog: bool) {
        if tables != Footprint::NONE {
            let mut state = self.state.lock();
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
        let mut state = self.state.lock();
        state.cache.get(Instant::now(), key, ttl).inspect(|_| state.counts.hits += 1)
    }

    /// Counts as a miss, since it could have been a hit.
    pub fn keep(&self, key: Digest, kept: Kept) {
        let State { cache, counts, charge, .. } = &mut *self.state.lock();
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
        match self.state.lock().flights.entry(key) {
            Entry::Occupied(flight) => Err(flight.get().subscribe()),
            Entry::Vacant(place) => {
                Ok(place.insert(watch::Sender::new(()))).map(|_| Flight(self.clone(), key))
            }
        }
    }

    /// Stops trusting a catalog that nobody has been able to read again, as when every backend is pinned.
    pub fn expire_catalog(&self) {
        let mut state = self.state.lock();
        if state.read.take_if(|(at, _)| at.elapsed() > 2 * CATALOG_LIFE).is_some() {
            state.catalog = Arc::default();
        }
    }

    /// It goes in slices, since every transaction needs the lock.
    pub async fn sweep(&self) {
        let mut left = self.state.lock().cache.entries();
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
    fn is_due(&self, effects: &Effects, life: Duration) -> bool {
        let is_puzzled = self.is_puzzled || effects.is_puzzling;
        // While one session reads it, the others go on with the old one.
        let is_old = |(at, took): (Instant, Duration)| {
            self.readers == 0
                && at.elapsed()
                    >= if is_puzzled {
                        life.min(SHORTEST_LIFE.max(took * READING_SHARE))
                    } else {
                        life
                    }
        };
        !effects.changes_catalog && self.read.is_none_or(is_old)
    }
}

impl Reading<'_> {
    pub fn finish(mut self, catalog: Catalog) {
        self.turn.iter_mut().for_each(|began| **began = Some(self.start));
        let mut state = self.database.state.lock();
        if state.changes == self.changes {
            if catalog.serial != 0 {
                let recalled = Arc::make_mut(&mut state.recalled);
                recalled.keep_within(&catalog.recalled_by_functions);
                recalled.add(&catalog.recalled);
            }
            state.catalog = catalog.into();
            state.read = Some((self.start, self.start.elapsed()));
            state.is_puzzled = false;
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.database.state.lock().readers -= 1;
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.0.state.lock().flights.remove(&self.1);
    }
}
