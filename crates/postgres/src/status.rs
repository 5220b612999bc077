//! What a node reports of its pools and caches. Its JSON form is public.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PostgresStatus {
    pub pools: Vec<PoolStatus>,
    pub caches: Vec<CacheStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    /// The ID tells apart pools that differ only in their password or their TLS.
    pub id: String,
    pub target: String,
    pub database: String,
    pub user: String,
    #[serde(flatten)]
    pub counts: PoolCounts,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PoolCounts {
    pub size: u64,
    /// The leased backends, including those that are pinned.
    pub busy: u64,
    pub pinned: u64,
    pub idle: u64,
    pub waiting: u64,
    pub transactions: u64,
    pub connections: u64,
    pub waits: u64,
    pub waited_us: u64,
    pub timeouts: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CacheStatus {
    pub target: String,
    pub database: String,
    #[serde(flatten)]
    pub counts: CacheCounts,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CacheCounts {
    pub hits: u64,
    /// The results that were cacheable, and had to be fetched.
    pub misses: u64,
    pub invalidations: u64,
    pub bytes: u64,
}
