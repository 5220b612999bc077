//! What one member can make this node spend apart from its flows: connections, checks of its
//! notices, and memory. The limits hold for all of its workers and connections together.

use std::time::{Duration, Instant};

use farspan_flow::Budget;
use farspan_flow::proto::rate_limit::TokenBucket;

use super::MeshPeer;
use crate::session::MemoryOverhead;

/// Each new connection costs a handshake, a copy of the map and lines in the log. The burst covers
/// a few connections for each of the 64 workers that may drain. The rate covers a script that runs
/// `ssh` through `farspan connect` with no node running, which makes a trunk each time.
const CONNECTION_BURST: u32 = 256;
const CONNECTION_INTERVAL: Duration = Duration::from_millis(200);
/// Each new notice is verified, spread and routed by on every node. A worker makes ten a second at most.
const ADVERTISEMENT_BURST: u32 = 100;
const ADVERTISEMENT_INTERVAL: Duration = Duration::from_millis(50);
/// While half of the memory is in use, a member's buffers may take one of this many shares of it.
const BUFFER_SHARES: usize = 8;
/// The buffers of a few busy connections.
const MIN_BUFFERS: usize = 2 << 20;
/// Four times what one session needs at its highest rate of new flows.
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
        self.advertisements.try_take(
            now,
            ADVERTISEMENT_INTERVAL,
            ADVERTISEMENT_INTERVAL * ADVERTISEMENT_BURST,
        )
    }
}

impl MeshPeer {
    /// Closes the peer's largest connections and sessions until its overhead is within the limits.
    pub fn limit_overhead(&mut self, budget: &Budget) {
        let usage = budget.usage();
        if usage.used >= usage.limit / 2 {
            self.shed((usage.limit / BUFFER_SHARES).max(MIN_BUFFERS), |it| it.buffers);
        }
        self.shed(MAX_HISTORY, |it| it.history);
    }

    fn shed(&mut self, limit: usize, size: fn(MemoryOverhead) -> usize) {
        loop {
            let ways = self.paths().map(|path| (size(path.overhead()), path));
            let bonds = self.sessions.iter().map(|it| (size(it.session.overhead()), it.generation));
            let ways: Vec<_> = ways.collect();
            let bonds: Vec<_> = bonds.collect();
            let sizes = ways.iter().map(|it| it.0).chain(bonds.iter().map(|it| it.0));
            if sizes.sum::<usize>() <= limit {
                return;
            }
            let path = ways.into_iter().max_by_key(|it| it.0);
            let Some((of_bond, generation)) = bonds.into_iter().max_by_key(|it| it.0) else {
                return;
            };
            match path {
                Some((of_way, path)) if of_way >= of_bond => path.close(OVER_MEMORY_LIMIT),
                _ => self.close_sessions(OVER_MEMORY_LIMIT, |peer_session| {
                    peer_session.generation == generation
                }),
            }
        }
    }
}
