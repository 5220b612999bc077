//! The trunks that this node dials and keeps. It redials for as long as a chosen neighbour is down,
//! and keeps trying QUIC while a trunk runs on another transport.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{AdvertisedAddress, Generation, NodeName, TransportKind};
use tokio::task::AbortHandle;
use tracing::warn;

use crate::MeshMember;
use crate::mesh::MeshState;
use crate::peer::MeshPeer;
use crate::proto::routing::select_neighbours;
use crate::transport::{self, DialAddresses};

/// The backoff doubles between these bounds, and each delay is drawn from its upper half.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// An unneeded trunk is closed after this, which lets both ends migrate off it first.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(5);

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
        let candidates = listeners.map(|(name, peer)| (name, peer.dial.is_failing));
        let neighbours = select_neighbours(self.mesh.name(), candidates);
        let chosen: BTreeSet<_> = neighbours.into_iter().chain(wanted).cloned().collect();

        for (name, peer) in peers {
            let is_chosen = chosen.contains(name);
            self.prune_trunks(peer, is_chosen, &settings.transports, now);
            let trunk = peer.best_trunk(self.mesh.name(), now);
            let current = trunk.and_then(|trunk| trunk.transport());
            let is_stable = trunk.is_some_and(|trunk| now > trunk.created + MAX_BACKOFF);
            let mut transports = settings.transports.clone();
            transports.retain(|&transport| {
                current
                    .is_none_or(|current| transport < current && transport == TransportKind::Quic)
            });
            let draining = peer.sessions.last().filter(|worker| worker.is_draining());

            let dial = &mut peer.dial;
            dial.update(now, current.is_some());
            if transports.is_empty() && is_stable {
                dial.attempts = 0;
            }
            if let Some(worker) = draining {
                dial.on_draining(worker.generation);
            }
            if is_chosen && !transports.is_empty() && dial.is_due(now) {
                // The invitation's addresses were chosen for this node, so the advertised ones are
                // tried only after those have failed.
                let mut addresses = DialAddresses::trusted(trusted(name));
                if addresses.trusted.is_empty() || dial.is_failing {
                    addresses.advertised = advertised(name).to_vec();
                    addresses.advertised.retain(|address| !addresses.trusted.contains(address));
                }
                let is_optional = current.is_some();
                let task =
                    self.clone().dial_trunk(name.clone(), addresses, transports, is_optional);
                let task = self.setup.runtimes.next().spawn(task).abort_handle();
                dial.pending = Some(PendingDial { task, is_optional });
            }
        }
    }

    /// Closes the trunks that this node dialled and does not need.
    fn prune_trunks(
        &self,
        peer: &MeshPeer,
        is_chosen: bool,
        transports: &[TransportKind],
        now: Instant,
    ) {
        for worker in &peer.sessions {
            let best = worker.best_trunk(self.mesh.name(), now);
            for trunk in worker.paths.iter().filter(|path| path.info.is_outbound && path.is_trunk())
            {
                let is_busy = || {
                    worker.session.has_flows()
                        || trunk.hop_session.as_ref().is_some_and(|hop| hop.has_flows())
                };
                let is_replaced = best
                    .is_some_and(|best| best.id != trunk.id && now > best.created + UNUSED_TIMEOUT);
                if is_replaced && trunk.dead_for(now).is_none_or(|time| time > UNUSED_TIMEOUT) {
                    trunk.close("a better trunk has replaced it");
                } else if !is_chosen && now > trunk.created + UNUSED_TIMEOUT && !is_busy() {
                    trunk.close("it is not needed");
                } else if trunk.transport().is_some_and(|kind| !transports.contains(&kind)) {
                    trunk.close("`transport` has changed");
                }
            }
        }
    }

    async fn dial_trunk(
        self: Arc<Self>,
        name: NodeName,
        addresses: DialAddresses,
        transports: Vec<TransportKind>,
        is_optional: bool,
    ) {
        let dial = async {
            let params = self.dial_params(&name);
            let (transport, peer) =
                transport::dial(&self.setup.dialer, params, &addresses, &transports).await?;
            self.establish_path(transport, &peer, &[], true).await
        };
        let Err(error) = dial.await else { return };
        let is_down = self.mesh.state.lock().peers.get_mut(&name).is_some_and(|peer| {
            let has_trunk = peer.best_trunk(self.mesh.name(), Instant::now()).is_some();
            peer.dial.is_failing = !is_optional && !has_trunk;
            peer.dial.is_failing
        });
        if is_down && self.mesh.record_failure(&name, &error.to_string()) {
            warn!("no trunk to {name}, still trying: {error}");
        }
    }
}

impl DialState {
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
