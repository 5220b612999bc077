//! Limits on what one member can make this node spend apart from its flows: connections, checks of
//! its advertisements, and memory. They hold for all of its workers and connections together.

use std::time::{Duration, Instant};

use farspan_flow::Budget;
use farspan_flow::proto::rate_limit::TokenBucket;

use super::MeshPeer;
use crate::session::MemoryOverhead;

/// Each new connection costs a handshake, a copy of the link-state database and log lines. The
/// burst covers a few connections for each of the 64 workers that may drain. The rate covers a
/// script that runs `farspan connect` with no node running, which makes a trunk each time.
const CONNECTION_BURST: u32 = 256;
const CONNECTION_INTERVAL: Duration = Duration::from_millis(200);
/// Every node verifies and floods each new advertisement, and computes its routes again. A correct
/// worker makes at most ten a second.
const ADVERTISEMENT_BURST: u32 = 100;
const ADVERTISEMENT_INTERVAL: Duration = Duration::from_millis(50);
/// While half of the memory is in use, a member's buffers may take this fraction of the limit.
const BUFFER_DIVISOR: usize = 8;
/// This is enough for a few busy connections.
const MIN_BUFFERS: usize = 2 << 20;
/// This is four times what one session needs at its highest rate of new flows.
const MAX_HISTORY: usize = 64 << 20;
const OVER_MEMORY_LIMIT: &str = "it makes this node hold too much memory";

#[derive(Default)]
pub(crate) struct PeerRateLimits {
    connections: TokenBucket,
    advertisements: TokenBucket,
}

impl PeerRateLimits {
    pub fn admit_connection(&mut self, now: Instant) -> bool {
        self.connections.try_take(now, CONNECTION_INTERVAL, CONNECTION_INTERVAL * CONNECTION_BURST)
    }

    pub fn admit_advertisement(&mut self, now: Instant) -> bool {
        let burst = ADVERTISEMENT_INTERVAL * ADVERTISEMENT_BURST;
        self.advertisements.try_take(now, ADVERTISEMENT_INTERVAL, burst)
    }
}

impl MeshPeer {
    /// Closes the peer's largest connections and sessions until its overhead is within the limits.
    pub fn limit_overhead(&mut self, budget: &Budget) {
        let usage = budget.usage();
        if usage.used >= usage.limit / 2 {
            self.shed((usage.limit / BUFFER_DIVISOR).max(MIN_BUFFERS), |overhead| overhead.buffers);
        }
        self.shed(MAX_HISTORY, |overhead| overhead.history);
    }

    fn shed(&mut self, limit: usize, size: fn(MemoryOverhead) -> usize) {
        loop {
            let paths: Vec<_> = self.paths().map(|path| (size(path.overhead()), path)).collect();
            let sessions: Vec<_> = self
                .sessions
                .iter()
                .map(|worker| (size(worker.session.overhead()), worker.generation))
                .collect();
            let sizes =
                paths.iter().map(|(size, _)| size).chain(sessions.iter().map(|(size, _)| size));
            if sizes.sum::<usize>() <= limit {
                return;
            }
            let Some((session_size, generation)) =
                sessions.into_iter().max_by_key(|(size, _)| *size)
            else {
                return;
            };
            match paths.into_iter().max_by_key(|(size, _)| *size) {
                Some((path_size, path)) if path_size >= session_size => {
                    path.close(OVER_MEMORY_LIMIT)
                }
                _ => {
                    self.close_sessions(OVER_MEMORY_LIMIT, |worker| worker.generation == generation)
                }
            }
        }
    }
}
