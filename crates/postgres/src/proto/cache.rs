//! One database's kept responses. A write removes none. It stamps its tables, and a response counts only
//! if it was asked for after the last stamp of each table that it has read, which covers those in flight too.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::digest;
use crate::proto::wire::{Digest, QueryBatch, TableSet};

/// A longer response is not kept.
pub const MAX_RESULT: usize = 1 << 20;
/// What one costs beyond its bytes.
const OVERHEAD: usize = 320;

/// Counts writes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteEpoch(u64);

pub struct QueryCache {
    entries: HashMap<Digest, CachedResult>,
    /// The oldest first. One that has been replaced keeps its place.
    order: VecDeque<Digest>,
    bytes: usize,
    epoch: WriteEpoch,
    written: [WriteEpoch; u128::BITS as usize],
}

#[derive(Clone)]
pub struct CachedResult {
    pub response: Bytes,
    pub reads: TableSet,
    /// Of the statement's result.
    pub shape: Option<u64>,
    /// Both are from before the database was asked.
    pub epoch: WriteEpoch,
    pub created: Instant,
    /// For the sessions that it was kept for.
    pub ttl: Duration,
}

/// `pool` stands for the database and the role, and `context` for the settings. `identity` is that of the
/// statement which the batch names.
pub fn cache_key(
    pool: &Digest,
    context: &Digest,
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
    Some(digest(&[pool, context, &identity, &batch.canonical]))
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
        self.written
            .iter_mut()
            .enumerate()
            .filter(|(bit, _)| tables >> bit & 1 == 1)
            .for_each(|(_, stamp)| *stamp = self.epoch);
    }

    pub fn get(&self, now: Instant, key: &Digest, ttl: Duration) -> Option<CachedResult> {
        self.entries.get(key).filter(|kept| self.is_fresh(now, kept, ttl)).cloned()
    }

    /// The oldest make room for it, within `capacity`.
    pub fn insert(&mut self, key: Digest, kept: CachedResult, capacity: usize) {
        if self.is_current(&kept) {
            self.bytes += kept.cost();
            match self.entries.insert(key, kept) {
                Some(replaced) => self.bytes -= replaced.cost(),
                None => self.order.push_back(key),
            }
        }
        while self.bytes > capacity
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -= self.entries.remove(&oldest).map_or(0, |kept| kept.cost());
        }
    }

    /// Looks at the `count` oldest, and frees those that are stale. The others go to the back, so a
    /// whole round keeps the order.
    pub fn sweep(&mut self, now: Instant, count: usize) {
        for _ in 0..count {
            let Some(key) = self.order.pop_front() else { break };
            match self.entries.get(&key).is_some_and(|kept| self.is_fresh(now, kept, kept.ttl)) {
                true => self.order.push_back(key),
                false => self.bytes -= self.entries.remove(&key).map_or(0, |kept| kept.cost()),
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

    fn is_fresh(&self, now: Instant, kept: &CachedResult, ttl: Duration) -> bool {
        now.saturating_duration_since(kept.created) < ttl && self.is_current(kept)
    }

    fn is_current(&self, kept: &CachedResult) -> bool {
        kept.epoch == self.epoch
            || self
                .written
                .iter()
                .enumerate()
                .all(|(bit, &stamp)| stamp <= kept.epoch || kept.reads.0 >> bit & 1 == 0)
    }
}

impl Default for QueryCache {
    fn default() -> Self {
        let (entries, order, bytes, epoch) = Default::default();
        Self { entries, order, bytes, epoch, written: [epoch; _] }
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
                    let (key, kept) = in_flight.swap_remove(random.usize(..in_flight.len()));
                    cache.insert(key, kept, capacity);
                }
                _ => {
                    if let Some(kept) = cache.get(now, &key, TTL) {
                        assert!(
                            kept.response[..] == versions[table].to_be_bytes()
                                && now - kept.created < TTL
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
