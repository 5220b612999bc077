//! Control frames from peers, and the flooding of advertisements and revocations.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use farspan_model::NodeName;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::MeshMember;
use crate::link_state::{GossipKey, Rejected, StoredLsdb};
use crate::mesh::MeshState;
use crate::path::PeerPath;
use crate::proto::ProtocolViolation;
use crate::proto::frame::ControlFrame;
use crate::proto::gossip::{Advertisement, Signed};

const STORE_INTERVAL: Duration = Duration::from_millis(100);
const STORE_RETRY: Duration = Duration::from_secs(10);
/// How often a draining worker reads what its successor has stored.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

impl MeshMember {
    pub(crate) fn handle_control(
        &self,
        now: Instant,
        path: &PeerPath,
        frame: ControlFrame,
    ) -> Result<(), ProtocolViolation> {
        match &frame {
            ControlFrame::Ping | ControlFrame::Hello { .. } => {}
            ControlFrame::Connections { serial, counts } => {
                path.set_peer_wish(*serial, *counts);
                self.mesh.wakeup.notify_one();
            }
            ControlFrame::Draining => {
                path.session.set_draining();
                self.mesh.wakeup.notify_one();
            }
            ControlFrame::Leaving => {
                if let Some(peer) = self.mesh.state.lock().peers.get_mut(&path.info.name) {
                    let generation = path.info.generation;
                    peer.close_sessions("it has stopped", |worker| worker.generation == generation);
                }
                self.mesh.wakeup.notify_one();
            }
            ControlFrame::Advertisement(signed)
                if self.exceeds_rate(now, &path.info.name, signed) =>
            {
                return Err(ProtocolViolation("it changes its notice too often"));
            }
            ControlFrame::Advertisement(_) | ControlFrame::Revocation(_) => {
                self.handle_gossip(&mut self.mesh.state.lock(), Some(path), frame);
            }
        }
        Ok(())
    }

    /// If `frame` is new and authentic, acts on it and floods it on every trunk but `from`.
    pub(crate) fn handle_gossip(
        &self,
        state: &mut MeshState,
        from: Option<&PeerPath>,
        frame: ControlFrame,
    ) {
        let gossip_key = match state.lsdb.insert(&self.credentials, &frame) {
            Ok(gossip_key) => gossip_key,
            Err(Rejected::NotAuthentic) => return from.map_or((), PeerPath::on_bad_signature),
            Err(Rejected::Ignored) => return,
        };
        // The copy frees the message that the frame arrived in.
        let frame = match frame {
            ControlFrame::Advertisement(signed) => {
                ControlFrame::Advertisement(signed.to_vec().into())
            }
            other => other,
        };
        for path in state.paths().filter(|path| path.is_trunk()) {
            if from.is_none_or(|from| from.id != path.id) {
                path.gossip([(gossip_key.clone(), frame.clone())]);
            }
        }
        match gossip_key {
            GossipKey::Advertisement(name) if name != *self.mesh.name() => {
                state.peers.entry(name).or_default();
            }
            // This node's advertisement from before a restart wins if the clock was ahead then, and
            // must be replaced. The advertisement of a successor must not.
            GossipKey::Advertisement(name) => {
                let advertised = state.lsdb.advertisements[&name].generation;
                let local = self.mesh.generation;
                if advertised.run != local.run || advertised.number < local.number {
                    state.advertiser.mark_stale();
                }
            }
            GossipKey::Revocation(key, name) => {
                let Some(peer) = state.peers.get_mut(&name) else { return };
                let has_new_key = state.lsdb.advertisements.contains_key(&name);
                peer.close_sessions("its certificate has been revoked", |worker| {
                    !has_new_key || worker.paths.iter().any(|path| path.info.key == key)
                });
                if !has_new_key {
                    state.peers.remove(&name);
                }
                info!("a key of {name} has been revoked");
            }
        }
    }

    /// Signs and floods this node's advertisement.
    pub(crate) fn advertise(&self, state: &mut MeshState) {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let previous = state.lsdb.advertisements.get(self.mesh.name());
        let advertisement = Advertisement {
            name: self.mesh.name().clone(),
            serial: previous.map_or(0, |previous| previous.serial + 1).max(clock),
            generation: self.mesh.generation,
            is_transit: state.settings.is_transit,
            certificate: self.credentials.certificate(),
            addresses: state.settings.addresses.clone(),
            links: state.advertiser.links().clone().into_iter().collect(),
            is_multihomed: state.settings.is_multihomed,
        };
        match self.credentials.sign(&advertisement) {
            Ok(signed) => self.handle_gossip(state, None, ControlFrame::Advertisement(signed)),
            Err(error) => warn!("cannot sign this node's advertisement: {error:#}"),
        }
    }

    /// Stores the link-state database while this worker serves, and then follows its successor's.
    pub(crate) async fn store_loop(self: Arc<Self>) {
        loop {
            sleep(STORE_INTERVAL).await;
            let unsaved = match &mut *self.mesh.state.lock() {
                state if state.is_draining => break,
                state => state.lsdb.take_dirty(),
            };
            let Some(stored) = unsaved else { continue };
            let folder = self.setup.state_dir.clone();
            if let Ok(Err(error)) = spawn_blocking(move || stored.save(&folder)).await {
                warn!("{error:#}; still trying");
                self.mesh.state.lock().lsdb.is_dirty = true;
                sleep(STORE_RETRY).await;
            }
        }
        self.follow_revocations().await;
    }

    /// A draining worker accepts no new trunks, so its only neighbour may be the revoked node.
    async fn follow_revocations(&self) {
        loop {
            let folder = self.setup.state_dir.clone();
            if let Ok(Ok(stored)) = spawn_blocking(move || StoredLsdb::load(&folder)).await {
                for frame in stored.revocations() {
                    self.handle_gossip(&mut self.mesh.state.lock(), None, frame);
                }
            }
            sleep(FOLLOW_INTERVAL).await;
        }
    }

    /// Whether `signed` is a new advertisement of `neighbour` itself, beyond its rate limit.
    fn exceeds_rate(&self, now: Instant, neighbour: &NodeName, signed: &Bytes) -> bool {
        let Ok(Advertisement { name, serial, .. }) = Signed::peek(signed) else { return false };
        let MeshState { lsdb, peers, .. } = &mut *self.mesh.state.lock();
        name == *neighbour
            && lsdb.topology.is_newer(&name, serial)
            && peers.get_mut(&name).is_some_and(|peer| !peer.rates.admit_advertisement(now))
    }
}
