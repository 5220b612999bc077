//! The trunks that this node dials and keeps: one to each chosen neighbour, or one for each uplink.
//! It redials for as long as a trunk is down, and keeps trying QUIC while one runs on another
//! transport.

mod plan;
mod prune;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{AdvertisedAddress, Generation, NodeName, TransportKind};
pub use plan::MAX_UPLINKS;
use plan::{PeerAddresses, TrunkPlan};
use tokio::task::AbortHandle;
use tracing::warn;

use crate::MeshMember;
use crate::mesh::MeshState;
use crate::path::{PathOrigin, PeerPath};
use crate::peer::MeshPeer;
use crate::proto::frame::TrunkBinding;
use crate::proto::routing::select_neighbours;
use crate::transport::{DialParams, Dialled};

/// The backoff doubles between these bounds, and each delay is drawn from its upper half.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct DialState {
    pending: Option<PendingDial>,
    not_before: Option<Instant>,
    /// The dials since a trunk was last stable.
    attempts: u32,
    is_failing: bool,
    /// The latest worker of the peer that was seen to drain.
    last_draining: Option<Generation>,
}

struct PendingDial {
    task: AbortHandle,
    /// The peer had a trunk already, so the dial only tries a better transport.
    is_optional: bool,
}

/// The delays between attempts to reach a node that does not answer yet.
pub fn backoff() -> impl Iterator<Item = Duration> {
    (0..).map(backoff_delay)
}

fn backoff_delay(attempts: u32) -> Duration {
    (MIN_BACKOFF * (1 << attempts.min(8))).min(MAX_BACKOFF).mul_f64(0.5 + fastrand::f64() / 2.0)
}

impl MeshMember {
    pub(crate) fn maintain_trunks(self: &Arc<Self>, state: &mut MeshState, now: Instant) {
        let MeshState { peers, lsdb, settings, .. } = state;
        let trusted = |name: &NodeName| -> &[AdvertisedAddress] {
            let inviter = self.inviter.as_ref().filter(|inviter| inviter.name == *name);
            inviter.map_or(&[], |inviter| &inviter.addresses)
        };
        let advertised = |name: &NodeName| -> &[AdvertisedAddress] {
            lsdb.advertisements.get(name).map_or(&[], |entry| &entry.addresses)
        };
        let listens = |name| !trusted(name).is_empty() || !advertised(name).is_empty();
        let listeners = peers.iter().filter(|(name, _)| listens(name));
        let wanted =
            listeners.clone().map(|(name, _)| name).filter(|name| settings.wanted.contains(name));
        let candidates = listeners.map(|(name, peer)| (name, peer.is_failing()));
        let neighbours = select_neighbours(self.mesh.name(), candidates);
        let chosen: BTreeSet<_> = neighbours.into_iter().chain(wanted).cloned().collect();

        for (name, peer) in peers {
            let is_chosen = chosen.contains(name);
            if !is_chosen && peer.sessions.is_empty() && peer.dials.is_empty() {
                continue;
            }
            let entry = lsdb.advertisements.get(name);
            let addresses = PeerAddresses {
                trusted: trusted(name),
                advertised: advertised(name),
                // A peer with several uplinks cannot dial this node, so this node dials each of them.
                are_uplinks: self.listen.is_none()
                    && entry.is_some_and(|entry| entry.is_multihomed),
            };
            let plans = plan::plan_trunks(peer, &settings.dialer, addresses);
            let need = prune::TrunkNeed {
                is_chosen,
                is_wanted: settings.wanted.contains(name),
                plans: &plans,
            };
            self.prune_trunks(peer, need, &settings.dialer, now);
            peer.paths().for_each(|trunk| self.grow_trunk(trunk, now));
            peer.dials.retain(|uplink, _| plans.iter().any(|plan| plan.uplink == *uplink));
            plans
                .into_iter()
                .for_each(|plan| self.maintain_trunk(name, peer, plan, is_chosen, now));
        }
    }

    /// Dials the trunk of `plan` if it is missing, or if QUIC might replace it.
    fn maintain_trunk(
        self: &Arc<Self>,
        name: &NodeName,
        peer: &mut MeshPeer,
        mut plan: TrunkPlan,
        is_chosen: bool,
        now: Instant,
    ) {
        // The peer's own trunks serve as well, if it has as many uplinks.
        let fulfils = |trunk: &&Arc<PeerPath>| match trunk.info.binding {
            _ if plan.uplinks == 0 => true,
            binding if trunk.info.is_outbound => binding.uplink == plan.uplink,
            binding => binding.uplinks >= plan.uplinks,
        };
        let local = self.mesh.name();
        let trunk =
            peer.active().and_then(|worker| worker.preferred_trunks(local, now).find(fulfils));
        let current = trunk.and_then(|trunk| trunk.transport());
        let is_stable = trunk.is_some_and(|trunk| now > trunk.created + MAX_BACKOFF);
        let is_outranked = trunk.is_some_and(|trunk| trunk.info.binding.uplinks > plan.uplinks);
        let may_use_quic = plan.dialer.may_dial_directly() && !is_outranked;
        plan.dialer.transports.retain(|&transport| {
            let is_better = |current| transport < current && transport == TransportKind::Quic;
            current.is_none_or(|current| is_better(current) && may_use_quic)
        });
        let draining = peer.sessions.last().filter(|worker| worker.is_draining());

        let dial = peer.dials.entry(plan.uplink).or_default();
        dial.update(now, current.is_some());
        if plan.dialer.transports.is_empty() && is_stable {
            dial.attempts = 0;
        }
        if let Some(worker) = draining {
            dial.on_draining(worker.generation);
        }
        if is_chosen && !plan.dialer.transports.is_empty() && dial.is_due(now) {
            let is_optional = current.is_some();
            let binding = TrunkBinding {
                id: fastrand::u32(..),
                uplink: plan.uplink,
                uplinks: plan.uplinks,
                ..TrunkBinding::default()
            };
            let task = self.clone().dial_trunk(name.clone(), plan, binding, is_optional);
            let task = self.runtime_for(binding, 0).spawn(task).abort_handle();
            dial.pending = Some(PendingDial { task, is_optional });
        }
    }

    async fn dial_trunk(
        self: Arc<Self>,
        name: NodeName,
        plan: TrunkPlan,
        binding: TrunkBinding,
        is_optional: bool,
    ) {
        let dial = async {
            let params = DialParams { steering: binding.id as u8, ..self.dial_params(&name) };
            let Dialled { transport, peer, target } =
                plan.dialer.dial(params, &plan.addresses).await?;
            let origin = PathOrigin { target: Some(target), ..PathOrigin::outbound(binding) };
            self.establish_path(transport, &peer, origin).await
        };
        let Err(error) = dial.await else { return };
        let mut is_first_failure = false;
        let is_down = self.mesh.state.lock().peers.get_mut(&name).is_some_and(|peer| {
            let has_trunk = peer.best_trunk(self.mesh.name(), Instant::now()).is_some();
            if let Some(dial) = peer.dials.get_mut(&plan.uplink) {
                let is_failing = !is_optional && (!has_trunk || plan.uplink != 0);
                is_first_failure =
                    !std::mem::replace(&mut dial.is_failing, is_failing) && is_failing;
            }
            !is_optional && !has_trunk
        });
        // The failures of several uplinks would each look new after the other's.
        let is_reported = plan.uplink <= 1 && is_down;
        if is_reported && self.mesh.record_failure(&name, &error.to_string()) {
            warn!("no trunk to {name}, still trying: {error}");
        } else if !is_reported && is_first_failure {
            warn!("no trunk to {name} by one uplink, still trying: {error}");
        }
    }
}

impl MeshPeer {
    /// Whether every way to dial this peer has failed.
    fn is_failing(&self) -> bool {
        !self.dials.is_empty() && self.dials.values().all(|dial| dial.is_failing)
    }
}

impl DialState {
    /// Whether a dial is under way that has no failure before it.
    pub fn is_promising(&self) -> bool {
        self.pending.is_some() && !self.is_failing
    }

    /// Starts the backoff after a dial that has ended. An optional dial is aborted once the trunk
    /// is lost, since it would delay the dial for any transport.
    fn update(&mut self, now: Instant, has_trunk: bool) {
        self.is_failing &= !has_trunk;
        let is_over =
            |dial: &mut PendingDial| dial.task.is_finished() || dial.is_optional && !has_trunk;
        if let Some(dial) = self.pending.take_if(is_over) {
            dial.task.abort();
            self.not_before = Some(now + backoff_delay(self.attempts));
            self.attempts = self.attempts.saturating_add(1);
        }
    }

    /// An upgrade of the peer is no failure, and its new worker's flows wait for this node to dial.
    fn on_draining(&mut self, generation: Generation) {
        if self.last_draining.replace(generation) != Some(generation) {
            self.attempts = 0;
            self.not_before = None;
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.pending.is_none() && self.not_before.is_none_or(|time| now >= time)
    }
}
