//! A node that has an identity, and so takes part: it hears and passes on gossip, and ten times a
//! second looks over its trunks, its own notice and the way to each peer.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use farspan_net::{Dialer, Runtimes};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::Mesh;
use crate::link_state::{GossipKey, StoredLsdb};
use crate::path::Path;
use crate::proto::frame::ControlFrame;
use crate::proto::gossip::Advertisement;
use crate::proto::requests::MAX_TRANSIT;
use crate::proto::routing::LinkCosts;
use crate::roll::State;
use crate::session::FlowHandlers;
use crate::transport::{MeshSockets, TrunkListener};
use crate::trust::{Inviter, NodeCredentials, NodeIdentity, RemoteCa, RosterSnapshot};

const TICK: Duration = Duration::from_millis(100);
const STORE_RETRY: Duration = Duration::from_secs(10);
/// How often a worker that drains reads what its successor has stored.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// A neighbour has told all that it knows within this.
const SYNC_TIME: Duration = Duration::from_secs(2);
const REVOKED: &str = "its certificate has been revoked";

pub struct MeshMember {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) this: Weak<Self>,
    pub(crate) credentials: NodeCredentials,
    /// Requests from other nodes wait here, so that they take one blocking thread in all.
    ca_semaphore: Arc<Semaphore>,
    pub(crate) inviter: Option<Inviter>,
    pub(crate) hop_handlers: Arc<FlowHandlers>,
    pub(crate) setup: MemberSetup,
    /// The address of the mesh port.
    pub(crate) listen: Option<SocketAddr>,
}

#[derive(Clone)]
pub struct MemberSetup {
    /// The state folder.
    pub state_dir: PathBuf,
    pub runtimes: Runtimes,
    pub dialer: Arc<Dialer>,
    /// Present on the node that holds the CA.
    pub ca: Option<Arc<dyn RemoteCa>>,
}

impl MeshMember {
    /// Takes part in the mesh until the cores stop, and takes trunks on `port` until the listener is dropped.
    pub fn start(
        mesh: &Arc<Mesh>,
        identity: NodeIdentity,
        setup: MemberSetup,
        port: Option<MeshSockets>,
    ) -> Result<(Arc<Self>, Option<TrunkListener>)> {
        let inviter = identity.inviter.clone();
        let credentials = NodeCredentials::new(identity)?;
        let member = Arc::new_cyclic(|this| Self {
            mesh: mesh.clone(),
            this: this.clone(),
            credentials,
            ca_semaphore: Semaphore::new(1).into(),
            inviter,
            hop_handlers: Arc::default(),
            setup,
            listen: port.as_ref().map(MeshSockets::address),
        });
        let stored = StoredLsdb::load(&member.setup.state_dir).unwrap_or_else(|error| {
            let cause = error.root_cause();
            warn!("cannot use mesh.json ({cause}), so this node learns the mesh from its peers");
            StoredLsdb::default()
        });
        for frame in stored.frames() {
            member.handle_gossip(&mut mesh.state.lock(), None, frame);
        }
        member.read_roster()?;
        member.inviter.iter().for_each(|inviter| mesh.add_peer(inviter.name.clone()));
        member.serve_circuits();
        member.serve_renewals();
        crate::speedtest::serve(mesh);

        let own = member.clone();
        let runtimes = &member.setup.runtimes;
        let accept = move |handshake| _ = tokio::spawn(own.clone().accept(handshake, [].into()));
        let listener = port
            .map(|port| {
                port.listen(runtimes, member.credentials.server.clone(), &mesh.budget, accept)
            })
            .transpose()?;
        runtimes.next().spawn(member.clone().tick_loop());
        runtimes.next().spawn(member.clone().renew_loop());
        runtimes.next().spawn(member.clone().store_loop());
        Ok((member, listener))
    }

    /// On the CA's node, takes in who has joined and who has been revoked.
    pub fn read_roster(&self) -> Result<()> {
        let Some(authority) = &self.setup.ca else { return Ok(()) };
        let RosterSnapshot { members, revocations } = authority.snapshot()?;
        let state = &mut *self.mesh.state.lock();
        for signed in revocations {
            self.handle_gossip(state, None, ControlFrame::Revocation(signed));
        }
        members.into_iter().for_each(|name| _ = state.peers.entry(name).or_default());
        state.is_synced = true;
        Ok(())
    }

    /// Runs `work`, which blocks on the CA, in its turn and off the threads that carry flows.
    pub(crate) async fn with_ca<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &dyn RemoteCa) -> T + Send + 'static,
    ) -> Result<T> {
        let authority =
            self.setup.ca.clone().context("ca.key is missing; restore it from a backup")?;
        let this = self.this.upgrade().context("this node is stopping")?;
        let turn = self.ca_semaphore.clone().acquire_owned().await?;
        let in_turn = move || {
            let _turn = turn;
            work(&this, &*authority)
        };
        Ok(spawn_blocking(in_turn).await?)
    }

    /// Takes a frame that is about `way` or the mesh, and not about a flow.
    pub(crate) fn handle_control(&self, path: &Path, frame: ControlFrame) {
        match frame {
            ControlFrame::Draining => _ = path.session.is_draining.send_replace(true),
            ControlFrame::Leaving => {
                if let Some(peer) = self.mesh.state.lock().peers.get_mut(&path.info.name) {
                    peer.close_sessions("it has stopped", |peer_session| {
                        peer_session.generation == path.info.generation
                    });
                }
            }
            ControlFrame::Advertisement(_) | ControlFrame::Revocation(_) => {
                return self.handle_gossip(&mut self.mesh.state.lock(), Some(path), frame);
            }
            ControlFrame::Ping | ControlFrame::Hello { .. } => return,
        }
        self.mesh.wakeup.notify_one();
    }

    /// If `frame` is true and news, acts on it and passes it on.
    fn handle_gossip(&self, state: &mut State, from: Option<&Path>, frame: ControlFrame) {
        let checked = state.lsdb.signature_checks;
        let Some(topic) = state.lsdb.insert(&self.credentials, &frame) else {
            return from
                .filter(|_| state.lsdb.signature_checks > checked)
                .map_or((), Path::on_bad_signature);
        };
        // It must not keep the message that it came in alive.
        let frame = match frame {
            ControlFrame::Advertisement(signed) => {
                ControlFrame::Advertisement(signed.to_vec().into())
            }
            other => other,
        };
        let others = state.paths().filter(|path| {
            path.hop_session.is_some() && from.is_none_or(|from| from.id != path.id)
        });
        others.for_each(|path| path.gossip([(topic.clone(), frame.clone())]));
        match topic {
            GossipKey::Advertisement(name) if name != *self.mesh.name() => {
                _ = state.peers.entry(name).or_default()
            }
            // One from before a restart, by a clock that was ahead. A successor's is rightly newer.
            GossipKey::Advertisement(name) => {
                let theirs = state.lsdb.advertisements[&name].generation;
                let own = self.mesh.generation;
                if theirs.run != own.run || theirs.number < own.number {
                    state.advertiser.mark_stale();
                }
            }
            GossipKey::Revocation(key, name) => {
                let Some(peer) = state.peers.get_mut(&name) else { return };
                let is_replaced = state.lsdb.advertisements.contains_key(&name);
                peer.close_sessions(REVOKED, |peer_session| {
                    !is_replaced || peer_session.paths.iter().any(|path| path.info.key == key)
                });
                if !is_replaced {
                    state.peers.remove(&name);
                }
                info!("a key of {name} has been revoked");
            }
        }
    }

    async fn tick_loop(self: Arc<Self>) {
        let mut mapped = None;
        loop {
            self.tick(&mut self.mesh.state.lock(), &mut mapped);
            self.mesh.changed.notify_waiters();
            // However often it is stirred, flows get most of this core.
            sleep(Duration::from_millis(1)).await;
            let _ = timeout(TICK, self.mesh.wakeup.notified()).await;
        }
    }

    /// `mapped` is the version of the board that the tree was made from.
    fn tick(&self, state: &mut State, mapped: &mut Option<u64>) {
        let now = Instant::now();
        let own = self.mesh.name();
        if state.is_leaving {
            return;
        }
        let trunks = state
            .peers
            .iter()
            .filter_map(|(name, peer)| Some((name, peer.active()?.best_trunk(own, now)?)));
        state.is_synced |= trunks.clone().any(|(_, trunk)| now >= trunk.created + SYNC_TIME);
        let links: LinkCosts = trunks.map(|(name, trunk)| (name.clone(), trunk.cost())).collect();
        let has_changed = state.advertiser.update_links(links);
        if !state.is_draining && state.advertiser.take_due(now) {
            self.advertise(state);
        }
        if mapped.replace(state.lsdb.version) != Some(state.lsdb.version) || has_changed {
            state.routes = state.lsdb.topology.shortest_paths(
                own,
                state.advertiser.links(),
                MAX_TRANSIT,
                |_| false,
            );
        }
        self.maintain_trunks(state, now);
        self.select_paths(state, now);
    }

    fn advertise(&self, state: &mut State) {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let notice = Advertisement {
            name: self.mesh.name().clone(),
            serial: state
                .lsdb
                .advertisements
                .get(self.mesh.name())
                .map_or(0, |last| last.serial + 1)
                .max(clock),
            generation: self.mesh.generation,
            is_transit: state.settings.is_transit,
            certificate: self.credentials.certificate(),
            addresses: state.settings.addresses.clone(),
            links: state.advertiser.links().clone().into_iter().collect(),
        };
        match self.credentials.sign(&notice) {
            Ok(signed) => self.handle_gossip(state, None, ControlFrame::Advertisement(signed)),
            Err(error) => warn!("cannot sign this node's notice: {error:#}"),
        }
    }

    /// Stores the board for as long as this worker serves, and then follows what its successor stores.
    async fn store_loop(self: Arc<Self>) {
        loop {
            sleep(TICK).await;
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

    /// A worker that drains takes no new trunk, so its only neighbour may be the node that is revoked.
    async fn follow_revocations(&self) {
        loop {
            let folder = self.setup.state_dir.clone();
            if let Ok(Ok(stored)) = spawn_blocking(move || StoredLsdb::load(&folder)).await {
                for frame in stored.frames().filter(|it| matches!(it, ControlFrame::Revocation(_)))
                {
                    self.handle_gossip(&mut self.mesh.state.lock(), None, frame);
                }
            }
            sleep(FOLLOW_INTERVAL).await;
        }
    }
}
