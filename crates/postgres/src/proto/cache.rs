//! The cached results of one database. A write removes none. It stamps its tables with a new epoch,
//! and a result is valid only if it was requested after the last stamp of each table that it has
//! read. That also covers results which are still in flight.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::digest;
use crate::proto::wire::{Digest, QueryBatch, TableSet};

/// A longer response is not cached.
pub const MAX_RESULT: usize = 1 << 20;
/// The bytes that a result is charged beyond its response.
const OVERHEAD: usize = 320;

/// The number of writes that the cache has seen.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteEpoch(u64);

pub struct QueryCache {
    entries: HashMap<Digest, CachedResult>,
    /// The keys, the oldest first. A result that is replaced keeps its place.
    order: VecDeque<Digest>,
    bytes: usize,
    epoch: WriteEpoch,
    written: [WriteEpoch; u128::BITS as usize],
}

#[derive(Clone)]
pub struct CachedResult {
    pub response: Bytes,
    pub reads: TableSet,
    /// A digest of the result's columns.
    pub shape: Option<u64>,
    /// The epoch and the time are both from before the query was sent.
    pub epoch: WriteEpoch,
    pub created: Instant,
    /// The TTL of the session that stored the result, after which it is swept.
    pub ttl: Duration,
}

/// The key of a request, if it can be cached. `pool` stands for the database and the role, and
/// `identity` for the statement that the batch names.
pub fn cache_key(
    pool: &Digest,
    settings: &Digest,
    batch: &QueryBatch<'_>,
    identity: Option<Digest>,
) -> Option<Digest> {
    let identity = match (batch.query, batch.statement) {
        _ if batch.is_parse_only() => return None,
        (None, None) => identity?,
        // The name is taken, so the Parse will fail.
        (None, Some(_)) if identity.is_some() && !batch.name.is_empty() => return None,
        _ => Digest::default(),
    };
    Some(digest(&[pool, settings, &identity, &batch.canonical]))
}

pub fn statement_identity(statement: &[u8], shape: Option<u64>) -> Digest {
    digest(&[statement, &shape.unwrap_or(0).to_be_bytes()])
}

impl QueryCache {
    pub fn epoch(&self) -> WriteEpoch {
        self.epoch
    }

    pub fn on_write(&mut self, TableSet(tables): TableSet) {
        self.epoch.0 += 1;
        for (bit, stamp) in self.written.iter_mut().enumerate() {
            if tables >> bit & 1 == 1 {
                *stamp = self.epoch;
            }
        }
    }

    pub fn get(&self, now: Instant, key: &Digest, ttl: Duration) -> Option<CachedResult> {
        self.entries.get(key).filter(|result| self.is_fresh(now, result, ttl)).cloned()
    }

    /// Stores a result that is still valid, and evicts the oldest down to `capacity` bytes.
    pub fn insert(&mut self, key: Digest, result: CachedResult, capacity: usize) {
        if self.is_current(&result) {
            self.bytes += result.cost();
            match self.entries.insert(key, result) {
                Some(replaced) => self.bytes -= replaced.cost(),
                None => self.order.push_back(key),
            }
        }
        while self.bytes > capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -= self.entries.remove(&oldest).map_or(0, |result| result.cost());
        }
    }

    /// Frees the stale results among the `count` oldest. The others go to the back, so a whole
    /// round keeps the order.
    pub fn sweep(&mut self, now: Instant, count: usize) {
        for _ in 0..count {
            let Some(key) = self.order.pop_front() else { break };
            match self
                .entries
                .get(&key)
                .is_some_and(|result| self.is_fresh(now, result, result.ttl))
            {
                true => self.order.push_back(key),
                false => self.bytes -= self.entries.remove(&key).map_or(0, |result| result.cost()),
            }
        }
        if self.entries.capacity() > 16 * self.entries.len() {
            self.entries.shrink_to_fit();
            self.order.shrink_to_fit();
        }
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn is_fresh(&self, now: Instant, result: &CachedResult, ttl: Duration) -> bool {
        now.saturating_duration_since(result.created) < ttl && self.is_current(result)
    }

    fn is_current(&self, result: &CachedResult) -> bool {
        let is_unaffected = |(bit, stamp): (usize, &WriteEpoch)| {
            *stamp <= result.epoch || result.reads.0 >> bit & 1 == 0
        };
        result.epoch == self.epoch || self.written.iter().enumerate().all(is_unaffected)
    }
}

impl Default for QueryCache {
    fn default() -> Self {
        let epoch = WriteEpoch::default();
        Self {
            entries: HashMap::new(),
            order: VecDeque::new(),
            bytes: 0,
            epoch,
            written: [epoch; _],
        }
    }
}

impl CachedResult {
    fn cost(&self) -> usize {
        self.response.len() + OVERHEAD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(50);

    /// Eight tables, each with its own query, whose result is how often it has been written.
    #[test]
    fn no_result_outlives_a_write_or_its_ttl_and_memory_stays_bounded() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cache = QueryCache::default();
        let mut now = Instant::now();
        let mut versions = [0u32; 8];
        let mut in_flight = Vec::new();
        let mut hits = 0;
        let capacity = 5 * (OVERHEAD + 4);
        for _ in 0..20_000 {
            let table = random.usize(..8);
            let key = [table as u8; 32];
            let reads = TableSet(1 << (16 * table));
            now += Duration::from_secs(1);
            match random.u8(..10) {
                0 => {
                    versions[table] += 1;
                    cache.on_write(reads);
                }
                1 => cache.sweep(now, random.usize(..8)),
                2..4 => in_flight.push((
                    key,
                    CachedResult {
                        response: versions[table].to_be_bytes().to_vec().into(),
                        reads,
                        shape: None,
                        epoch: cache.epoch(),
                        created: now,
                        ttl: TTL,
                    },
                )),
                4..7 if !in_flight.is_empty() => {
                    let (key, result) = in_flight.swap_remove(random.usize(..in_flight.len()));
                    cache.insert(key, result, capacity);
                }
                _ => {
                    if let Some(result) = cache.get(now, &key, TTL) {
                        assert!(
                            result.response[..] == versions[table].to_be_bytes()
                                && now - result.created < TTL
                        );
                        hits += 1;
                    }
                }
            }
            assert!(cache.bytes() <= capacity && cache.order.len() == cache.entries.len());
        }
        assert!(hits > 1000, "{hits}");
    }
}
