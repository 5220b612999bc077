//! When a flow or a request is retried on another target.
//!
//! Every kind of service runs the same loop: it takes the next [`Attempt`], and if that fails in a way
//! that is safe to repeat and [`Attempt::can_retry`], it excludes the target and takes another.

use std::net::IpAddr;
use std::time::Duration;

use farspan_flow::Permit;
use farspan_model::{CloseCode, CloseReason, Party, Target};
use farspan_net::CONNECT_TIMEOUT;

use super::{TargetLease, Targets};

/// The timeout of a dial that has an alternative. It covers a lost SYN and its first repeat on any path.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// A flow tries at most this many targets.
const MAX_ATTEMPTS: usize = 16;
/// An attempt that starts when the flow is this old is its last.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

/// The attempts of one flow. It allocates nothing until one has failed.
#[derive(Default)]
pub struct RetryState {
    /// The keys of the pool's members that have failed the flow.
    excluded: Box<[u64]>,
}

pub struct Attempt {
    pub lease: TargetLease,
    /// Whether another target may be tried if this one fails.
    pub can_retry: bool,
    /// The time that the dial may take.
    pub timeout: Duration,
}

impl RetryState {
    /// Has the pool's balancer choose among the targets that are not excluded.
    pub fn next_attempt(
        &self,
        targets: &Targets,
        permit: &Permit,
        client: IpAddr,
    ) -> Result<Attempt, CloseReason> {
        let is_unreachable =
            |target: &Target| targets.connector.router.unreachable_reason(target).is_some();
        let exhausted = || {
            CloseCode::Unreachable
                .by(Party::Node)
                .with_detail("its pool has shrunk to targets that failed")
        };
        let chosen =
            targets.pool.lease(targets.config.balance, client, &self.excluded, is_unreachable);
        let (lease, has_more) = chosen.ok_or_else(exhausted)?;
        let can_retry =
            has_more && self.excluded.len() + 1 < MAX_ATTEMPTS && permit.age() < RETRY_TIMEOUT;
        let timeout = if can_retry { FAILOVER_TIMEOUT } else { CONNECT_TIMEOUT };
        Ok(Attempt { lease, can_retry, timeout })
    }

    /// Keeps later attempts away from the target of `lease`.
    pub fn exclude(&mut self, lease: &TargetLease) {
        self.excluded = [&self.excluded[..], &[lease.key]].concat().into();
    }
}

/// Whether `close_reason` counts against a target's health. `was_refused` says that the target never
/// accepted the flow.
pub fn is_target_failure(close_reason: &CloseReason, was_refused: bool) -> bool {
    match (close_reason.code, close_reason.by) {
        (CloseCode::ConnectionRefused | CloseCode::Unreachable, Party::Target)
        | (CloseCode::DnsError | CloseCode::DnsTimeout, _) => true,
        // A node that has published its service has applied its rules to the client.
        (
            CloseCode::Denied | CloseCode::Blocked | CloseCode::ClientLimit | CloseCode::RateLimit,
            _,
        ) => false,
        (_, Party::Target | Party::Peer) => was_refused,
        (_, Party::Client | Party::Node) => false,
    }
}
