//! Which trunks this node dials and keeps. It dials for ever while one that it wants is down, and
//! goes on trying for a better transport than it has.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{AdvertisedAddress, Generation, NodeName, TransportKind};
use tracing::warn;

use crate::MeshMember;
use crate::peer::MeshPeer;
use crate::proto::routing::select_neighbours;
use crate::roll::State;
use crate::transport::DialAddresses;

/// The pause before dialling again doubles between these, and is drawn from its upper half.
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A trunk that is of no use is closed after this, which lets both ends move off it first.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct DialState {
    /// The dial that is under way. It may be for a better transport alone.
    task: Option<(tokio::task::AbortHandle, bool)>,
    not_before: Option<Instant>,
    /// Since a trunk last lasted.
    attempts: u32,
    is_failing: bool,
    /// The latest worker of the peer that was found to have a successor.
    retired: Option<Generation>,
}

/// The pauses between attempts to reach a node that is not there yet.
pub fn backoff() -> impl Iterator<Item = Duration> {
    (0..).map(backoff_delay)
}

fn backoff_delay(tries: u32) -> Duration {
    (MIN_BACKOFF * (1 << tries.min(8))).min(MAX_BACKOFF).mul_f64(0.5 + fastrand::f64() / 2.0)
}

impl MeshMember {
    pub(crate) fn maintain_trunks(&self, state: &mut State, now: Instant) {
        let State { peers, lsdb, settings, .. } = state;
        let inviter = |name: &NodeName| {
            self.inviter
                .as_ref()
                .filter(|inviter| inviter.name == *name)
                .map(|it| &it.addresses[..])
        };
        let advertised = |name: &NodeName| {
            lsdb.advertisements.get(name).map(|it| &it.addresses[..]).filter(|all| !all.is_empty())
        };
        let listeners =
            peers.iter().filter(|(name, _)| inviter(name).or(advertised(name)).is_some());
        let wanted =
            listeners.clone().map(|(name, _)| name).filter(|name| settings.wanted.contains(name));
        let chosen = select_neighbours(
            self.mesh.name(),
            listeners.map(|(name, peer)| (name, peer.dial.is_failing)),
        );
        let chosen: BTreeSet<_> = chosen.into_iter().chain(wanted).cloned().collect();

        for (name, peer) in peers {
            let is_chosen = chosen.contains(name);
            self.prune_trunks(peer, is_chosen, &settings.transports, now);
            let trunk = peer
                .active()
                .and_then(|peer_session| peer_session.best_trunk(self.mesh.name(), now));
            let have = trunk.and_then(|it| it.transport());
            let has_lasted = trunk.is_some_and(|it| now > it.created + MAX_BACKOFF);
            let better: Vec<_> = settings
                .transports
                .iter()
                .copied()
                .filter(|&it| have.is_none_or(|have| it < have && it == TransportKind::Quic))
                .collect();
            let newest = peer.sessions.last();
            let retired = newest
                .filter(|peer_session| peer_session.is_draining())
                .map(|peer_session| peer_session.generation);
            let dialling = &mut peer.dial;
            dialling.is_failing &= have.is_none();
            // The search for a better transport must not hold up the dial for any.
            if let Some((task, _)) = dialling
                .task
                .take_if(|(task, is_spare)| task.is_finished() || *is_spare && have.is_none())
            {
                task.abort();
                dialling.not_before = Some(now + backoff_delay(dialling.attempts));
                dialling.attempts = dialling.attempts.saturating_add(1);
            }
            if better.is_empty() && has_lasted {
                dialling.attempts = 0;
            }
            // An upgrade is no failure, and the successor's flows wait for this node to dial.
            if retired.is_some() && std::mem::replace(&mut dialling.retired, retired) != retired {
                dialling.attempts = 0;
                dialling.not_before = None;
            }
            if is_chosen
                && !better.is_empty()
                && dialling.task.is_none()
                && dialling.not_before.is_none_or(|time| now >= time)
                && let Some(this) = self.this.upgrade()
            {
                // The invitation's addresses were chosen for this node. The others stand in if those fail.
                let trusted = inviter(name).unwrap_or_default().to_vec();
                let mut others = Vec::new();
                if trusted.is_empty() || dialling.is_failing {
                    let all = advertised(name).unwrap_or_default().iter();
                    others.extend(all.filter(|it| !trusted.contains(it)).cloned());
                }
                let dial = this.dial(name.clone(), trusted, others, better, have.is_some());
                dialling.task =
                    Some((self.setup.runtimes.next().spawn(dial).abort_handle(), have.is_some()));
            }
        }
    }

    /// Closes the trunks that this node made and has no more use for.
    fn prune_trunks(
        &self,
        peer: &MeshPeer,
        is_chosen: bool,
        transports: &[TransportKind],
        now: Instant,
    ) {
        for peer_session in &peer.sessions {
            let best = peer_session.best_trunk(self.mesh.name(), now);
            for trunk in peer_session
                .paths
                .iter()
                .filter(|path| path.info.is_outbound && path.hop_session.is_some())
            {
                let is_busy = || {
                    peer_session.session.has_flows()
                        || trunk.hop_session.as_ref().is_some_and(|hop| hop.has_flows())
                };
                let is_outdone = best
                    .is_some_and(|best| best.id != trunk.id && now > best.created + UNUSED_TIMEOUT);
                if is_outdone && trunk.overdue(now).is_none_or(|overdue| overdue > UNUSED_TIMEOUT) {
                    trunk.close("a better trunk has replaced it");
                } else if !is_chosen && now > trunk.created + UNUSED_TIMEOUT && !is_busy() {
                    trunk.close("it is not needed");
                } else if trunk
                    .transport()
                    .is_some_and(|transport| !transports.contains(&transport))
                {
                    trunk.close("`transport` has changed");
                }
            }
        }
    }

    async fn dial(
        self: Arc<Self>,
        name: NodeName,
        trusted: Vec<AdvertisedAddress>,
        advertised: Vec<AdvertisedAddress>,
        transports: Vec<TransportKind>,
        is_spare: bool,
    ) {
        let dial = async {
            let tls = &self.credentials.client;
            let budget = &self.mesh.budget;
            let (transport, peer) = crate::trunk::connect(
                &self.setup.dialer,
                (&name, DialAddresses { trusted: &trusted, advertised: &advertised }),
                &transports,
                tls,
                budget,
            )
            .await?;
            self.establish_path(transport, &peer, [].into(), true)
                .await
                .map_err(|error| error.to_string())
        };
        let Err(why) = dial.await else { return };
        let is_down = self.mesh.state.lock().peers.get_mut(&name).is_some_and(|peer| {
            peer.dial.is_failing = !is_spare
                && peer.active().is_none_or(|peer_session| {
                    peer_session.best_trunk(self.mesh.name(), Instant::now()).is_none()
                });
            peer.dial.is_failing
        });
        if is_down && self.mesh.record_failure(&name, &why) {
            warn!("no trunk to {name}, still trying: {why}");
        }
    }
}
