//! Every kind of request: its number in an OPEN frame, and its limit for each member.

use std::time::Duration;

use farspan_model::Protocol;

/// How many requests of one kind a member may have open on a node, and how fast it may make them.
pub(crate) struct RequestLimit {
    pub open: usize,
    /// A member that has been idle may make this many at once, and then one in each `interval`.
    pub burst: u32,
    pub interval: Duration,
}

const fn limit(open: usize, burst: u32, interval_ms: u64) -> Option<RequestLimit> {
    Some(RequestLimit { open, burst, interval: Duration::from_millis(interval_ms) })
}

/// Whether a flow stands for one client's TCP connection, and so waits in an outage as TCP would.
/// A UDP client would rather move to another exit, and a database session may hold others' locks.
pub(crate) fn outlasts_outages(kind: u64, protocol: Protocol) -> bool {
    matches!(kind, DIAL | PUBLISHED_FLOW) && protocol == Protocol::Tcp
}

const DEFAULT_LIMIT: Option<RequestLimit> = limit(256, 1024, 1);

macro_rules! request_kinds {
    ($($name:ident = $number:literal => $limit:expr,)*) => {
        $(pub const $name: u64 = $number;)*

        pub(crate) fn limit_of(kind: u64) -> Option<RequestLimit> {
            match kind {
                $($name => $limit,)*
                _ => DEFAULT_LIMIT,
            }
        }
    };
}

request_kinds! {
    // These carry clients' flows, which need a grant and are admitted and shed like any other.
    DIAL = 1 => None,
    PUBLISHED_FLOW = 6 => None,
    POSTGRES_POOL = 11 => None,

    // A trunk between two transit nodes carries the circuits of all the nodes behind them.
    CIRCUIT = 20 => limit(4096, 4096, 2),
    // This is twice the claims that a member may hold, since two workers overlap in an upgrade.
    CLAIM = 5 => limit(2048, 8192, 10),
    DIAL_TIME = 10 => limit(4096, 4096, 2),

    // Each of these takes one of a few slots that all members share, or is expensive to answer.
    RENEW = 3 => limit(2, 16, 10_000),
    SPEEDTEST = 4 => limit(2, 64, 1000),
    TAIL = 8 => limit(8, 64, 100),
    SHIELD_RULES = 9 => limit(8, 64, 100),
    // Each of these makes the node send a few probes to addresses that the member names.
    HOLE_PUNCH = 21 => limit(2, 2, 30_000),

    ACME_CHALLENGE = 7 => DEFAULT_LIMIT,
    POSTGRES_CANCEL = 12 => DEFAULT_LIMIT,
    ACME_VALIDATION = 16 => DEFAULT_LIMIT,
    PROBE = 19 => DEFAULT_LIMIT,
}
