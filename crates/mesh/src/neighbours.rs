//! Which trunks this node dials and keeps. It dials for ever while one that it wants is down, and
//! goes on trying for a better transport than it has.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_logic::routing::neighbours;
use farspan_model::{Advertised, NodeName, Transport};
use farspan_transport::carrier::Addresses;
use farspan_wire::trunk::Generation;
use tracing::warn;

use crate::Member;
use crate::peer::Peer;
use crate::roll::State;

/// The pause before dialling again doubles between these, and is drawn from its upper half.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A trunk that is of no use is closed after this, which lets both ends move off it first.
const SPARE_LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Dialling {
    /// The dial that is under way. It may be for a better transport alone.
    task: Option<(tokio::task::AbortHandle, bool)>,
    not_before: Option<Instant>,
    /// Since a trunk last lasted.
    tries: u32,
    is_failing: bool,
    /// The latest worker of the peer that was found to have a successor.
    retired: Option<Generation>,
}

/// The pauses between attempts to reach a node that is not there yet.
pub fn backoff() -> impl Iterator<Item = Duration> {
    (0..).map(pause)
}

fn pause(tries: u32) -> Duration {
    (FIRST_PAUSE * (1 << tries.min(8))).min(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64() / 2.0)
}

impl Member {
    pub(crate) fn tend_trunks(&self, state: &mut State, now: Instant) {
        let State { peers, board, settings, .. } = state;
        let inviter = |name: &NodeName| {
            self.inviter
                .as_ref()
                .filter(|inviter| inviter.name == *name)
                .map(|it| &it.addresses[..])
        };
        let advertised = |name: &NodeName| {
            board.notices.get(name).map(|it| &it.addresses[..]).filter(|all| !all.is_empty())
        };
        let listeners =
            peers.iter().filter(|(name, _)| inviter(name).or(advertised(name)).is_some());
        let wanted =
            listeners.clone().map(|(name, _)| name).filter(|name| settings.wanted.contains(name));
        let chosen = neighbours(
            self.mesh.name(),
            listeners.map(|(name, peer)| (name, peer.dialling.is_failing)),
        );
        let chosen: BTreeSet<_> = chosen.into_iter().chain(wanted).cloned().collect();

        for (name, peer) in peers {
            let is_chosen = chosen.contains(name);
            self.prune(peer, is_chosen, &settings.transports, now);
            let trunk = peer.serving().and_then(|bond| bond.trunk(self.mesh.name(), now));
            let (have, has_lasted) = (
                trunk.and_then(|it| it.transport()),
                trunk.is_some_and(|it| now > it.since + LONGEST_PAUSE),
            );
            let better: Vec<_> = settings
                .transports
                .iter()
                .copied()
                .filter(|&it| have.is_none_or(|have| it < have && it == Transport::Quic))
                .collect();
            let newest = peer.bonds.last();
            let retired = newest.filter(|bond| bond.is_retired()).map(|bond| bond.generation);
            let dialling = &mut peer.dialling;
            dialling.is_failing &= have.is_none();
            // The search for a better transport must not hold up the dial for any.
            if let Some((task, _)) = dialling
                .task
                .take_if(|(task, is_spare)| task.is_finished() || *is_spare && have.is_none())
            {
                task.abort();
                dialling.not_before = Some(now + pause(dialling.tries));
                dialling.tries = dialling.tries.saturating_add(1);
            }
            if better.is_empty() && has_lasted {
                dialling.tries = 0;
            }
            // An upgrade is no failure, and the successor's flows wait for this node to dial.
            if retired.is_some() && std::mem::replace(&mut dialling.retired, retired) != retired {
                dialling.tries = 0;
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
                    Some((self.setup.cores.next().spawn(dial).abort_handle(), have.is_some()));
            }
        }
    }

    /// Closes the trunks that this node made and has no more use for.
    fn prune(&self, peer: &Peer, is_chosen: bool, transports: &[Transport], now: Instant) {
        for bond in &peer.bonds {
            let best = bond.trunk(self.mesh.name(), now);
            for trunk in bond.ways.iter().filter(|way| way.far.is_ours && way.hop.is_some()) {
                let is_busy = || {
                    bond.session.has_flows()
                        || trunk.hop.as_ref().is_some_and(|hop| hop.has_flows())
                };
                let is_outdone =
                    best.is_some_and(|best| best.id != trunk.id && now > best.since + SPARE_LIFE);
                if is_outdone && trunk.overdue(now).is_none_or(|overdue| overdue > SPARE_LIFE) {
                    trunk.close("a better trunk has replaced it");
                } else if !is_chosen && now > trunk.since + SPARE_LIFE && !is_busy() {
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
        trusted: Vec<Advertised>,
        advertised: Vec<Advertised>,
        transports: Vec<Transport>,
        is_spare: bool,
    ) {
        let dial = async {
            let (tls, budget) = (&self.credentials.client, &self.mesh.budget);
            let (carrier, peer) = crate::trunk::connect(
                &self.setup.dialer,
                (&name, Addresses { trusted: &trusted, advertised: &advertised }),
                &transports,
                tls,
                budget,
            )
            .await?;
            self.adopt(carrier, &peer, [].into(), true).await.map_err(|error| error.to_string())
        };
        let Err(why) = dial.await else { return };
        let is_down = self.mesh.state.lock().peers.get_mut(&name).is_some_and(|peer| {
            peer.dialling.is_failing = !is_spare
                && peer
                    .serving()
                    .is_none_or(|bond| bond.trunk(self.mesh.name(), Instant::now()).is_none());
            peer.dialling.is_failing
        });
        if is_down && self.mesh.note_failure(&name, &why) {
            warn!("no trunk to {name}, still trying: {why}");
        }
    }
}
