//! What is known of each target: its state, the reason for that, and since when it has held.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use farspan_logic::balance::Seat;
use farspan_logic::health::Observation;
use farspan_model::{Ending, Protocol, Reason};

use super::{Place, Targets, is_against_target};
use crate::Service;

/// How often the ways to the targets' exits are looked at, which dates the loss of one.
const EXIT_POLL: Duration = Duration::from_secs(1);

pub struct MemberStatus {
    pub target: String,
    pub flows: usize,
    pub weight: u32,
    pub backup: bool,
    pub latency: Option<Duration>,
    /// Why it is down, if it is.
    pub failure: Option<Ending>,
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

    fn of(seat: &Seat<Arc<Place>>) -> Self {
        let observation = seat.health.observation();
        let date = |time: fn(&Observation) -> Instant| {
            SystemTime::now().checked_sub(time(observation?).elapsed())
        };
        Self {
            target: seat.member.place.label.clone(),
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

impl Service {
    /// Whether the state of a target already tells of `fault`, and will tell when that has gone.
    pub fn is_told_by_a_target(&self, fault: &Ending) -> bool {
        let has_targets = self.plan.postgres().is_none() && self.targets().next().is_some();
        has_targets
            && match fault.reason {
                Reason::UnknownNode | Reason::NodeDown | Reason::TrunkLost => true,
                // An origin that has accepted can still answer late or badly.
                Reason::BadResponse | Reason::ResponseTimeout => false,
                _ => is_against_target(fault, true),
            }
    }
}

impl Targets {
    pub fn members(&self) -> Vec<MemberStatus> {
        self.review();
        self.pool.each(|seat| MemberStatus::of(seat))
    }

    pub(super) async fn follow_exits_for_ever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXIT_POLL).await;
            self.review();
        }
    }

    /// Notes what has changed without a flow or a check.
    fn review(&self) {
        let now = Instant::now();
        let may_be_silent = self.service.protocols.contains(&Protocol::Udp);
        self.pool.each(|seat| {
            let obstacle = self.way_out.router.obstacle(&seat.member.place.target);
            seat.health.review(now, obstacle.as_ref(), may_be_silent);
        });
    }
}
