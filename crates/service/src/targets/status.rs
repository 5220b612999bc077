//! The status of each target: its state, the reason for that state, and how long it has held.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use farspan_model::{CloseCode, CloseReason, Protocol};
use farspan_net::proto::balance::MemberState;
use farspan_net::proto::health::HealthObservation;

use super::{TargetEndpoint, Targets, is_target_failure};
use crate::RunningService;

/// How often the routes to the targets' exits are checked, so that a loss gets the right time.
const EXIT_POLL: Duration = Duration::from_secs(1);

pub struct MemberStatus {
    pub target: String,
    pub flows: usize,
    pub weight: u32,
    pub backup: bool,
    pub latency: Option<Duration>,
    /// Why the target is down, if it is.
    pub failure: Option<CloseReason>,
    /// When the target entered its state. This is `None` while the state is unknown.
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

    fn of(state: &MemberState<Arc<TargetEndpoint>>) -> Self {
        let observation = state.health.observation();
        let date = |time: fn(&HealthObservation) -> Instant| {
            SystemTime::now().checked_sub(time(observation?).elapsed())
        };
        Self {
            target: state.member.endpoint.label.clone(),
            flows: state.flows,
            weight: state.member.weight,
            backup: state.member.backup,
            latency: state.latency,
            failure: observation.and_then(|observation| observation.failure.clone()),
            since: date(|observation| observation.since),
            checked: date(|observation| observation.latest),
        }
    }
}

impl RunningService {
    pub fn members(&self) -> Vec<MemberStatus> {
        self.handler.targets().into_iter().flat_map(|targets| targets.members()).collect()
    }

    /// Whether a target's own state already reports `fault`, and so will also report its end.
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
        self.pool.map_members(|state| MemberStatus::of(state))
    }

    pub(super) async fn watch_exits_loop(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXIT_POLL).await;
            self.refresh_health();
        }
    }

    /// Updates the health of the targets from the routes to their exits and from the time.
    fn refresh_health(&self) {
        let now = Instant::now();
        let may_be_silent = self.service.protocols.contains(&Protocol::Udp);
        self.pool.map_members(|state| {
            let path_error =
                self.connector.router.unreachable_reason(&state.member.endpoint.target);
            state.health.refresh(now, path_error.as_ref(), may_be_silent);
        });
    }
}
