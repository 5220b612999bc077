//! The status of each target: its state, the reason for that state, and how long it has held.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use farspan_model::units::{millis, unix_seconds};
use farspan_model::{CloseCode, CloseReason, Protocol};
use farspan_net::proto::balance::MemberState;
use serde::{Deserialize, Serialize};

use super::{TargetEndpoint, Targets, is_target_failure};
use crate::RunningService;

/// How often the routes to the targets' exits are checked, so that a loss gets the right time.
const EXIT_POLL: Duration = Duration::from_secs(1);

/// Its JSON form is public.
#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub target: String,
    pub flows: usize,
    /// False while `state` is `down`.
    pub up: bool,
    /// `up` or `down`, as a flow or a check last found it, or else `unknown`.
    #[serde(default)]
    pub state: String,
    /// Why the target is down.
    pub error: Option<String>,
    /// When the target was first and last found in that state, in seconds since 1970.
    pub since: Option<u64>,
    pub checked: Option<u64>,
    pub weight: u32,
    pub backup: bool,
    pub connect_ms: Option<f64>,
}

impl TargetStatus {
    fn of(state: &MemberState<Arc<TargetEndpoint>>) -> Self {
        let observation = state.health.observation();
        let failure = observation.and_then(|observation| observation.failure.as_ref());
        let date = |time: Instant| SystemTime::now().checked_sub(time.elapsed()).map(unix_seconds);
        Self {
            target: state.member.endpoint.label.clone(),
            flows: state.flows,
            up: failure.is_none(),
            state: match (failure, observation) {
                (Some(_), _) => "down".into(),
                (None, Some(_)) => "up".into(),
                (None, None) => "unknown".into(),
            },
            error: failure.map(ToString::to_string),
            since: observation.and_then(|observation| date(observation.since)),
            checked: observation.and_then(|observation| date(observation.latest)),
            weight: state.member.weight,
            backup: state.member.backup,
            connect_ms: state.latency.map(millis),
        }
    }
}

impl RunningService {
    pub fn target_statuses(&self) -> Vec<TargetStatus> {
        self.handler.targets().into_iter().flat_map(|targets| targets.statuses()).collect()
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
    fn statuses(&self) -> Vec<TargetStatus> {
        self.refresh_health();
        self.pool.map_members(|state| TargetStatus::of(state))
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
