//! A site's counters. Each thread has its own, on separate cache lines, and a reader adds them up.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use farspan_sys::tcp::TcpInfo;
use http::StatusCode;
use serde::{Deserialize, Serialize};

/// With more threads than this, some share a shard.
const SHARDS: usize = 32;

/// One value for each thread, which is created when that thread first needs it.
pub(super) struct PerThread<T>([OnceLock<Box<CachePadded<T>>>; SHARDS]);

#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
pub(super) struct SiteCounters(PerThread<[AtomicU64; SiteCounter::Responses as usize + 5]>);

#[derive(Clone, Copy)]
pub(super) enum SiteCounter {
    Retries,
    OriginConnections,
    ColdReads,
    SampledConnections,
    SampledRtt,
    SampledSegments,
    SampledRetransmitted,
    /// This is the first of five counters, for 1xx to 5xx.
    Responses,
}

/// The JSON form of this is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct SiteCounts {
    /// The responses by class, from `1xx` to `5xx`.
    pub responses: BTreeMap<String, u64>,
    pub retries: u64,
    pub origin_connections: u64,
    pub cold_reads: u64,
    /// The clients' TCP connections that were sampled. The fields below are sums over those.
    pub sampled_connections: u64,
    pub sampled_rtt_us: u64,
    pub sampled_segments: u64,
    pub sampled_retransmitted: u64,
}

impl<T: Default> PerThread<T> {
    pub fn local(&self) -> &T {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = NEXT.fetch_add(1, Relaxed) % SHARDS);
        &self.0[INDEX.with(|index| *index)].get_or_init(Box::default).0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|shard| Some(&shard.get()?.0))
    }
}

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self([const { OnceLock::new() }; SHARDS])
    }
}

impl SiteCounters {
    pub fn add(&self, counter: SiteCounter, count: u64) {
        self.0.local()[counter as usize].fetch_add(count, Relaxed);
    }

    pub fn count_response(&self, status: StatusCode) {
        let class = usize::from(status.as_u16() / 100).min(5) - 1;
        self.0.local()[SiteCounter::Responses as usize + class].fetch_add(1, Relaxed);
    }

    pub fn count_connection(&self, TcpInfo { rtt, segments, retransmitted }: TcpInfo) {
        self.add(SiteCounter::SampledConnections, 1);
        self.add(SiteCounter::SampledRtt, rtt.as_micros() as u64);
        self.add(SiteCounter::SampledSegments, segments.into());
        self.add(SiteCounter::SampledRetransmitted, retransmitted.into());
    }

    pub fn sum(&self) -> SiteCounts {
        let sum = |index: usize| self.0.iter().map(|shard| shard[index].load(Relaxed)).sum();
        SiteCounts {
            responses: (0..5)
                .map(|class| {
                    (format!("{}xx", class + 1), sum(SiteCounter::Responses as usize + class))
                })
                .collect(),
            retries: sum(SiteCounter::Retries as usize),
            origin_connections: sum(SiteCounter::OriginConnections as usize),
            cold_reads: sum(SiteCounter::ColdReads as usize),
            sampled_connections: sum(SiteCounter::SampledConnections as usize),
            sampled_rtt_us: sum(SiteCounter::SampledRtt as usize),
            sampled_segments: sum(SiteCounter::SampledSegments as usize),
            sampled_retransmitted: sum(SiteCounter::SampledRetransmitted as usize),
        }
    }
}
