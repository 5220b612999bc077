//! A site's counters. Each thread has its own, on cache lines of their own, and a reader adds them up.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use farspan_sys::tcp::Statistics;
use http::StatusCode;
use serde::{Deserialize, Serialize};

/// Beyond this many threads, some share.
const SHARDS: usize = 32;

/// Something for each thread, which is made when that thread first needs it.
pub(super) struct PerThread<T>([OnceLock<Box<Apart<T>>>; SHARDS]);

#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
pub(super) struct Counters(PerThread<[AtomicU64; Counter::Responses as usize + 5]>);

#[derive(Clone, Copy)]
pub(super) enum Counter {
    Retries,
    OriginConnections,
    ColdReads,
    SampledConnections,
    SampledRtt,
    SampledSegments,
    SampledRetransmitted,
    /// The first of five, for 1xx to 5xx.
    Responses,
}

/// Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct SiteCounts {
    /// By `1xx` to `5xx`.
    pub responses: BTreeMap<String, u64>,
    pub retries: u64,
    pub origin_connections: u64,
    pub cold_reads: u64,
    /// Some of the clients' TCP connections, and sums over those.
    pub sampled_connections: u64,
    pub sampled_rtt_us: u64,
    pub sampled_segments: u64,
    pub sampled_retransmitted: u64,
}

impl<T: Default> PerThread<T> {
    pub fn own(&self) -> &T {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = NEXT.fetch_add(1, Relaxed) % SHARDS);
        &self.0[INDEX.with(|index| *index)].get_or_init(Box::default).0
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|shard| Some(&shard.get()?.0))
    }
}

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self([const { OnceLock::new() }; SHARDS])
    }
}

impl Counters {
    pub fn add(&self, counter: Counter, count: u64) {
        self.0.own()[counter as usize].fetch_add(count, Relaxed);
    }

    pub fn count_response(&self, status: StatusCode) {
        self.0.own()[Counter::Responses as usize + usize::from(status.as_u16() / 100).min(5) - 1]
            .fetch_add(1, Relaxed);
    }

    pub fn count_connection(&self, Statistics { rtt, segments, retransmitted }: Statistics) {
        self.add(Counter::SampledConnections, 1);
        self.add(Counter::SampledRtt, rtt.as_micros() as u64);
        self.add(Counter::SampledSegments, segments.into());
        self.add(Counter::SampledRetransmitted, retransmitted.into());
    }

    pub fn sum(&self) -> SiteCounts {
        let sum = |index: usize| self.0.all().map(|own| own[index].load(Relaxed)).sum();
        SiteCounts {
            responses: (0..5)
                .map(|class| (format!("{}xx", class + 1), sum(Counter::Responses as usize + class)))
                .collect(),
            retries: sum(Counter::Retries as usize),
            origin_connections: sum(Counter::OriginConnections as usize),
            cold_reads: sum(Counter::ColdReads as usize),
            sampled_connections: sum(Counter::SampledConnections as usize),
            sampled_rtt_us: sum(Counter::SampledRtt as usize),
            sampled_segments: sum(Counter::SampledSegments as usize),
            sampled_retransmitted: sum(Counter::SampledRetransmitted as usize),
        }
    }
}
