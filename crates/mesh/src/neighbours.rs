//! The trunks that this node dials and keeps: one to each chosen neighbour, or one for each uplink.
//! It redials for as long as a trunk is down, and keeps trying QUIC while one runs on another
//! transport.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{AdvertisedAddress, Generation, NodeName, TransportKind};
use tokio::task::AbortHandle;
use tracing::warn;

use crate::MeshMember;
use crate::mesh::MeshState;
use crate::path::{PathOrigin, PeerPath};
use crate::peer::MeshPeer;
use crate::proto::frame::TrunkBinding;
use crate::proto::routing::select_neighbours;
use crate::transport::{DialAddresses, DialParams, Dialled, TrunkDialer};

/// The backoff doubles between these bounds, and each delay is drawn from its upper half.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// An unneeded trunk is closed after this, which lets both ends migrate off it first.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(5);
/// A trunk through NAT costs an exchange to make, so it is kept for this long after its last use.
const PUNCHED_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// The most uplinks of one node.
pub const MAX_UPLINKS: usize = 8;

/// One trunk that this node should have to a peer.
struct TrunkPlan {
    /// The number of the uplink in the trunk's binding.
    uplink: u32,
    dialer: TrunkDialer,
    addresses: DialAddresses,
}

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
            let is_wanted = settings.wanted.contains(name);
            self.prune_trunks(peer, is_chosen, is_wanted, &settings.dialer, now);
            peer.paths().for_each(|trunk| self.grow_trunk(trunk, now));
            if !is_chosen && peer.dials.is_empty() {
                continue;
            }
            let mut addresses = DialAddresses::trusted(trusted(name));
            addresses.advertised = advertised(name).to_vec();
            let is_multihomed =
                lsdb.advertisements.get(name).is_some_and(|entry| entry.is_multihomed);
            let plans = self.plan_trunks(peer, &settings.dialer, addresses, is_multihomed);
            peer.dials.retain(|uplink, _| plans.iter().any(|plan| plan.uplink == *uplink));
            plans
                .into_iter()
                .for_each(|plan| self.maintain_trunk(name, peer, plan, is_chosen, now));
        }
    }

    fn plan_trunks(
        &self,
        peer: &MeshPeer,
        dialer: &TrunkDialer,
        mut addresses: DialAddresses,
        is_multihomed: bool,
    ) -> Vec<TrunkPlan> {
        let mut plans = Vec::new();
        // A peer with several uplinks cannot dial this node, so this node dials each of them.
        if is_multihomed
            && self.listen.is_none()
            && dialer.uplinks.is_empty()
            && dialer.may_dial_directly()
        {
            for (uplink, address) in (1..).zip(addresses.advertised.iter().take(MAX_UPLINKS)) {
                let trusted =
                    addresses.trusted.iter().filter(|own| *own == address).cloned().collect();
                let mut addresses = DialAddresses { trusted, advertised: Vec::new() };
                if addresses.trusted.is_empty() {
                    addresses.advertised.push(address.clone());
                }
                plans.push(TrunkPlan { uplink, dialer: dialer.clone(), addresses });
            }
            let is_failing =
                |plan: &TrunkPlan| peer.dials.get(&plan.uplink).is_some_and(|dial| dial.is_failing);
            if !plans.iter().all(is_failing) {
                return plans;
            }
        }
        addresses.advertised.retain(|address| !addresses.trusted.contains(address));
        let plan = |uplink: u32, dialer| {
            // The invitation's addresses were chosen for this node, so the advertised ones are tried
            // only after those have failed.
            let has_failed = peer.dials.get(&uplink).is_some_and(|dial| dial.is_failing);
            let addresses = match has_failed || addresses.trusted.is_empty() {
                true => addresses.clone(),
                false => DialAddresses::trusted(&addresses.trusted),
            };
            TrunkPlan { uplink, dialer, addresses }
        };
        if dialer.uplinks.is_empty() {
            plans.push(plan(0, dialer.clone()));
        }
        for (number, uplink) in (1..).zip(&dialer.uplinks) {
            // A proxy is reached by one way, so it stands in for only one uplink.
            let proxy = dialer.proxy.clone().filter(|_| number == 1);
            plans.push(plan(
                number,
                TrunkDialer { uplinks: vec![uplink.clone()], proxy, ..dialer.clone() },
            ));
        }
        plans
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
        let fulfils = |trunk: &&Arc<PeerPath>| match trunk.info.binding.uplink {
            uplink if uplink == plan.uplink || plan.uplink == 0 => true,
            // The peer has uplinks too, and its trunks are preferred.
            uplink => uplink != 0 && !trunk.info.is_outbound,
        };
        let local = self.mesh.name();
        let trunk =
            peer.active().and_then(|worker| worker.preferred_trunks(local, now).find(fulfils));
        let current = trunk.and_then(|trunk| trunk.transport());
        let is_stable = trunk.is_some_and(|trunk| now > trunk.created + MAX_BACKOFF);
        let may_use_quic = plan.dialer.may_dial_directly();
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
                ..TrunkBinding::default()
            };
            let task = self.clone().dial_trunk(name.clone(), plan, binding, is_optional);
            let task = self.runtime_for(binding, 0).spawn(task).abort_handle();
            dial.pending = Some(PendingDial { task, is_optional });
        }
    }

    /// Closes the trunks that this node dialled and does not need.
    fn prune_trunks(
        &self,
        peer: &MeshPeer,
        is_chosen: bool,
        is_wanted: bool,
        dialer: &TrunkDialer,
        now: Instant,
    ) {
        for worker in &peer.sessions {
            let preferred: Vec<_> = worker.preferred_trunks(self.mesh.name(), now).collect();
            let is_settled = !preferred.is_empty()
                && preferred.iter().all(|trunk| now > trunk.created + UNUSED_TIMEOUT);
            for trunk in worker.paths.iter().filter(|path| path.info.is_outbound && path.is_trunk())
            {
                let is_busy = || {
                    let was_used = is_wanted || now < trunk.last_used() + PUNCHED_IDLE_TIMEOUT;
                    worker.session.has_flows()
                        || trunk.hop_session.as_ref().is_some_and(|hop| hop.has_flows())
                        || trunk.info.binding.is_punched && was_used
                };
                let is_allowed = match &trunk.info.target {
                    Some(target) => dialer.allows(target),
                    None => {
                        dialer.may_dial_directly()
                            && dialer.transports.contains(&TransportKind::Quic)
                    }
                };
                let is_replaced = is_settled && preferred.iter().all(|other| other.id != trunk.id);
                if is_replaced && trunk.dead_for(now).is_none_or(|time| time > UNUSED_TIMEOUT) {
                    trunk.close("a better trunk has replaced it");
                } else if !is_chosen && now > trunk.created + UNUSED_TIMEOUT && !is_busy() {
                    trunk.close("it is not needed");
                } else if !is_allowed {
                    trunk.close("`transport`, `uplinks` or `through` has changed");
                }
            }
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
