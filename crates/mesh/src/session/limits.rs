//! How many requests of each kind one member may have open here, and how fast it may make them.
//! The counts go by the member's name, so more connections or workers gain it nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_logic::limits::Bucket;
use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_wire::postgres::request::Consult;
use farspan_wire::requests::{
    Claim, Dial, Measure, Relay, Renew, Request, Rules, Speedtest, Tail, Visit,
};
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct RequestLimits(Mutex<HashMap<(NodeName, u64), Usage>>);

/// Counts one open request until it is dropped.
pub(super) struct Slot {
    _count: Arc<()>,
}

#[derive(Default)]
struct Usage {
    /// Each [`Slot`] holds a copy.
    open: Arc<()>,
    rate: Bucket,
}

struct Limit {
    open: usize,
    /// A member that has been quiet may make this many at once, and then one in each `interval`.
    burst: u32,
    interval: Duration,
}

impl RequestLimits {
    /// Counts a request of `kind` from `member`. A kind that has no limit needs no slot.
    pub fn admit(
        &self,
        now: Instant,
        member: &NodeName,
        kind: u64,
    ) -> Result<Option<Slot>, Ending> {
        let Some(Limit { open, burst, interval }) = limit_of(kind) else { return Ok(None) };
        let mut all = self.0.lock();
        let usage = all.entry((member.clone(), kind)).or_default();
        if Arc::strong_count(&usage.open) > open {
            return Err(Ending::new(Reason::FlowLimit, Party::Node).because(format_args!(
                "{member} already has {open} such requests open on that node"
            )));
        }
        if !usage.rate.try_take(now, interval, interval * (burst - 1)) {
            return Err(Ending::new(Reason::RateLimit, Party::Node)
                .because(format_args!("{member} makes such requests of that node too often")));
        }
        Ok(Some(Slot { _count: usage.open.clone() }))
    }
}

fn limit_of(kind: u64) -> Option<Limit> {
    let (open, burst, millis) = match kind {
        // These carry clients' flows. Each needs a grant, and is admitted and shed like any flow.
        Dial::KIND | Visit::KIND | Consult::KIND => return None,
        // A trunk between two transit nodes carries the circuits of all the nodes behind them.
        Relay::KIND => (4096, 4096, 2),
        // Twice what a member may hold, since two of its workers overlap in an upgrade.
        Claim::KIND => (2048, 8192, 10),
        Measure::KIND => (4096, 4096, 2),
        // Each of these takes one of a few places that all members share, or is dear to answer.
        Speedtest::KIND => (2, 64, 1000),
        Renew::KIND => (2, 16, 10_000),
        Tail::KIND | Rules::KIND => (8, 64, 100),
        _ => (256, 1024, 1),
    };
    Some(Limit { open, burst, interval: Duration::from_millis(millis) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_member_is_held_to_a_count_and_a_rate_and_takes_nothing_from_another() {
        let limits = RequestLimits::default();
        let now = Instant::now();
        let admit = |now, member: &str| limits.admit(now, &member.parse().unwrap(), Renew::KIND);
        let refusal = |now| admit(now, "ams").err().map(|ending| ending.reason);

        let held = [admit(now, "ams").unwrap(), admit(now, "ams").unwrap()];
        assert_eq!(refusal(now), Some(Reason::FlowLimit));
        drop(held);
        assert_eq!((0..100).filter(|_| admit(now, "ams").is_ok()).count(), 14);
        assert_eq!(refusal(now), Some(Reason::RateLimit));
        assert!(admit(now, "fra").is_ok());
        assert_eq!(refusal(now + Duration::from_secs(10)), None);
    }
}
