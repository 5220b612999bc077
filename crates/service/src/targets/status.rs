//! What is known of each target: its state, the reason for that, and since when it has held.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use farspan_model::{CloseCode, CloseReason, Protocol};
use farspan_net::proto::balance::MemberState;
use farspan_net::proto::health::HealthObservation;

use super::{TargetEndpoint, Targets, is_target_failure};
use crate::RunningService;

/// How often the ways to the targets' exits are looked at, which dates the loss of one.
const EXIT_POLL: Duration = Duration::from_secs(1);

pub struct MemberStatus {
    pub target: String,
    pub flows: usize,
    pub weight: u32,
    pub backup: bool,
    pub latency: Option<Duration>,
    /// Why it is down, if it is.
    pub failure: Option<CloseReason>,
    /// When it was first found in its state. Absent while that is unknown.
    pub since: Option<SystemTime>,
    /// When a flow or a check last confirmed that state.
    pub checked: Option<SystemTime>,
}

impl MemberStatus {
    pub fn state(&self) -> &'static str {
        match (&self.failure, self.since) {
            (Some(_), _) => "down",
            (None, Some(_)) => "up",
            (None, None) => "unknown",
        }
    }

    fn of(seat: &MemberState<Arc<TargetEndpoint>>) -> Self {
        let observation = seat.health.observation();
        let date = |time: fn(&HealthObservation) -> Instant| {
            SystemTime::now().checked_sub(time(observation?).elapsed())
        };
        Self {
            target: seat.member.endpoint.label.clone(),
            flows: seat.flows,
            weight: seat.member.weight,
            backup: seat.member.backup,
            latency: seat.latency,
            failure: observation.and_then(|it| it.failure.clone()),
            since: date(|it| it.since),
            checked: date(|it| it.latest),
        }
    }
}

impl RunningService {
    pub fn members(&self) -> Vec<MemberStatus> {
        self.handler.targets().into_iter().flat_map(|targets| targets.members()).collect()
    }

    /// Whether the state of a target already tells of `fault`, and will tell when that has gone.
    pub fn is_target_fault(&self, fault: &CloseReason) -> bool {
        let has_targets = self.config.pools.iter().any(|pool| !pool.is_pooled_at_exit);
        has_targets
            && match fault.code {
                CloseCode::UnknownNode | CloseCode::NodeDown | CloseCode::TrunkLost => true,
                // An origin that has accepted can still answer late or badly.
                CloseCode::BadResponse | CloseCode::ResponseTimeout => false,
                _ => is_target_failure(fault, true),
            }
    }
}

impl Targets {
    pub fn members(&self) -> Vec<MemberStatus> {
        self.refresh_health();
        self.pool.map_members(|seat| MemberStatus::of(seat))
    }

    pub(super) async fn watch_exits_loop(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXIT_POLL).await;
            self.refresh_health();
        }
    }

    /// Notes what has changed without a flow or a check.
    fn refresh_health(&self) {
        let now = Instant::now();
        let may_be_silent = self.service.protocols.contains(&Protocol::Udp);
        self.pool.map_members(|seat| {
            let obstacle = self.connector.router.unreachable_reason(&seat.member.endpoint.target);
            seat.health.refresh(now, obstacle.as_ref(), may_be_silent);
        });
    }
}
