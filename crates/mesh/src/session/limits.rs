//! Enforces the limit that [`kind`](crate::proto::requests::kind) gives each kind of request. The
//! counts go by the member's name, so more connections or workers gain it nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::proto::rate_limit::TokenBucket;
use farspan_model::{CloseCode, CloseReason, NodeName, Party};
use parking_lot::Mutex;

use crate::proto::requests::kind::{RequestLimit, limit_of};

#[derive(Default)]
pub(super) struct RequestLimits(Mutex<HashMap<(NodeName, u64), RequestUsage>>);

/// Counts one open request until it is dropped.
pub(super) struct RequestSlot {
    _count: Arc<()>,
}

#[derive(Default)]
struct RequestUsage {
    /// Each [`RequestSlot`] holds a clone, so the reference count is the number of open requests.
    open: Arc<()>,
    rate: TokenBucket,
}

impl RequestLimits {
    /// Counts a request of `kind` from `member`. A kind that has no limit needs no slot.
    pub fn admit(
        &self,
        now: Instant,
        member: &NodeName,
        kind: u64,
    ) -> Result<Option<RequestSlot>, CloseReason> {
        let Some(RequestLimit { open, burst, interval }) = limit_of(kind) else { return Ok(None) };
        let mut usages = self.0.lock();
        let usage = usages.entry((member.clone(), kind)).or_default();
        if Arc::strong_count(&usage.open) > open {
            let detail = format!("{member} already has {open} such requests open on that node");
            return Err(CloseCode::FlowLimit.by(Party::Node).with_detail(detail));
        }
        if !usage.rate.try_take(now, interval, interval * (burst - 1)) {
            return Err(CloseCode::RateLimit
                .by(Party::Node)
                .with_detail(format_args!("{member} makes such requests of that node too often")));
        }
        Ok(Some(RequestSlot { _count: usage.open.clone() }))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::proto::requests::kind;

    #[test]
    fn one_member_is_held_to_a_count_and_a_rate_and_takes_nothing_from_another() {
        let limits = RequestLimits::default();
        let now = Instant::now();
        let admit = |now, member: &str| limits.admit(now, &member.parse().unwrap(), kind::RENEW);
        let refusal = |now| admit(now, "ams").err().map(|reason| reason.code);

        let held = [admit(now, "ams").unwrap(), admit(now, "ams").unwrap()];
        assert_eq!(refusal(now), Some(CloseCode::FlowLimit));
        drop(held);
        assert_eq!((0..100).filter(|_| admit(now, "ams").is_ok()).count(), 14);
        assert_eq!(refusal(now), Some(CloseCode::RateLimit));
        assert!(admit(now, "fra").is_ok());
        assert_eq!(refusal(now + Duration::from_secs(10)), None);
    }
}
