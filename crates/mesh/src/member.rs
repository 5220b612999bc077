//! A node that has an identity, and so takes part: it hears and passes on gossip, and ten times a
//! second looks over its trunks, its own notice and the way to each peer.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use farspan_logic::routing::Links;
use farspan_transport::carrier::{Listener, MeshPort};
use farspan_transport::{Cores, Dialer};
use farspan_wire::gossip::Notice;
use farspan_wire::requests::MAX_TRANSIT;
use farspan_wire::trunk::Frame;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::Mesh;
use crate::board::{Stored, Topic};
use crate::roll::State;
use crate::session::Handlers;
use crate::trust::{Credentials, Identity, Inviter, Listing, RemoteAuthority};
use crate::way::Way;

const TICK: Duration = Duration::from_millis(100);
const STORE_PAUSE: Duration = Duration::from_secs(10);
/// How often a worker that drains reads what its successor has stored.
const FOLLOW_PAUSE: Duration = Duration::from_secs(1);
/// A neighbour has told all that it knows within this.
const BRIEFING: Duration = Duration::from_secs(2);
const REVOKED: &str = "its certificate has been revoked";

pub struct Member {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) this: Weak<Self>,
    pub(crate) credentials: Credentials,
    /// Requests from other nodes wait here, so that they take one blocking thread in all.
    authority_turn: Arc<Semaphore>,
    pub(crate) inviter: Option<Inviter>,
    pub(crate) hop_handlers: Arc<Handlers>,
    pub(crate) setup: Setup,
    /// The address of the mesh port.
    pub(crate) listen: Option<SocketAddr>,
}

#[derive(Clone)]
pub struct Setup {
    /// The state folder.
    pub folder: PathBuf,
    pub cores: Cores,
    pub dialer: Arc<Dialer>,
    /// Present on the node that holds the CA.
    pub authority: Option<Arc<dyn RemoteAuthority>>,
}

impl Member {
    /// Takes part in the mesh until the cores stop, and takes trunks on `port` until the listener is dropped.
    pub fn start(
        mesh: &Arc<Mesh>,
        identity: Identity,
        setup: Setup,
        port: Option<MeshPort>,
    ) -> Result<(Arc<Self>, Option<Listener>)> {
        let inviter = identity.inviter.clone();
        let credentials = Credentials::new(identity)?;
        let member = Arc::new_cyclic(|this| Self {
            mesh: mesh.clone(),
            this: this.clone(),
            credentials,
            authority_turn: Semaphore::new(1).into(),
            inviter,
            hop_handlers: Arc::default(),
            setup,
            listen: port.as_ref().map(MeshPort::address),
        });
        let stored = Stored::load(&member.setup.folder).unwrap_or_else(|error| {
            let cause = error.root_cause();
            warn!("cannot use mesh.json ({cause}), so this node learns the mesh from its peers");
            Stored::default()
        });
        for frame in stored.frames() {
            member.learn(&mut mesh.state.lock(), None, frame);
        }
        member.read_roster()?;
        member.inviter.iter().for_each(|inviter| mesh.expect(inviter.name.clone()));
        member.serve_circuits();
        member.serve_renewals();
        crate::speedtest::serve(mesh);

        let (own, cores) = (member.clone(), &member.setup.cores);
        let accept = move |handshake| _ = tokio::spawn(own.clone().accept(handshake, [].into()));
        let listener = port
            .map(|port| port.listen(cores, member.credentials.server.clone(), &mesh.budget, accept))
            .transpose()?;
        cores.next().spawn(member.clone().tick_for_ever());
        cores.next().spawn(member.clone().renew_for_ever());
        cores.next().spawn(member.clone().store_for_ever());
        Ok((member, listener))
    }

    /// On the CA's node, takes in who has joined and who has been revoked.
    pub fn read_roster(&self) -> Result<()> {
        let Some(authority) = &self.setup.authority else { return Ok(()) };
        let Listing { members, revocations } = authority.listing()?;
        let state = &mut *self.mesh.state.lock();
        for signed in revocations {
            self.learn(state, None, Frame::Revocation(signed));
        }
        members.into_iter().for_each(|name| _ = state.peers.entry(name).or_default());
        state.is_informed = true;
        Ok(())
    }

    /// Runs `work`, which blocks on the CA, in its turn and off the threads that carry flows.
    pub(crate) async fn with_authority<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &dyn RemoteAuthority) -> T + Send + 'static,
    ) -> Result<T> {
        let authority =
            self.setup.authority.clone().context("ca.key is missing; restore it from a backup")?;
        let this = self.this.upgrade().context("this node is stopping")?;
        let turn = self.authority_turn.clone().acquire_owned().await?;
        let in_turn = move || {
            let _turn = turn;
            work(&this, &*authority)
        };
        Ok(spawn_blocking(in_turn).await?)
    }

    /// Takes a frame that is about `way` or the mesh, and not about a flow.
    pub(crate) fn hear(&self, way: &Way, frame: Frame) {
        match frame {
            Frame::Retiring => _ = way.session.is_retired.send_replace(true),
            Frame::Leaving => {
                if let Some(peer) = self.mesh.state.lock().peers.get_mut(&way.far.name) {
                    peer.sever("it has stopped", |bond| bond.generation == way.far.generation);
                }
            }
            Frame::Notice(_) | Frame::Revocation(_) => {
                return self.learn(&mut self.mesh.state.lock(), Some(way), frame);
            }
            Frame::Ping | Frame::Hello { .. } | Frame::Flow { .. } => return,
        }
        self.mesh.stir.notify_one();
    }

    /// If `frame` is true and news, acts on it and passes it on.
    fn learn(&self, state: &mut State, from: Option<&Way>, frame: Frame) {
        let checked = state.board.checked;
        let Some(topic) = state.board.pin(&self.credentials, &frame) else {
            return from.filter(|_| state.board.checked > checked).map_or((), Way::note_forgery);
        };
        // It must not keep the message that it came in alive.
        let frame = match frame {
            Frame::Notice(signed) => Frame::Notice(signed.to_vec().into()),
            other => other,
        };
        let others = state
            .ways()
            .filter(|way| way.hop.is_some() && from.is_none_or(|from| from.id != way.id));
        others.for_each(|way| way.gossip([(topic.clone(), frame.clone())]));
        match topic {
            Topic::Notice(name) if name != *self.mesh.name() => {
                _ = state.peers.entry(name).or_default()
            }
            // One from before a restart, by a clock that was ahead. A successor's is rightly newer.
            Topic::Notice(name) => {
                let (theirs, own) = (state.board.notices[&name].generation, self.mesh.generation);
                if theirs.run != own.run || theirs.number < own.number {
                    state.advertiser.touch();
                }
            }
            Topic::Revocation(key, name) => {
                let Some(peer) = state.peers.get_mut(&name) else { return };
                let is_replaced = state.board.notices.contains_key(&name);
                peer.sever(REVOKED, |bond| {
                    !is_replaced || bond.ways.iter().any(|way| way.far.key == key)
                });
                if !is_replaced {
                    state.peers.remove(&name);
                }
                info!("a key of {name} has been revoked");
            }
        }
    }

    async fn tick_for_ever(self: Arc<Self>) {
        let mut mapped = None;
        loop {
            self.tick(&mut self.mesh.state.lock(), &mut mapped);
            self.mesh.changed.notify_waiters();
            // However often it is stirred, flows get most of this core.
            sleep(Duration::from_millis(1)).await;
            let _ = timeout(TICK, self.mesh.stir.notified()).await;
        }
    }

    /// `mapped` is the version of the board that the tree was made from.
    fn tick(&self, state: &mut State, mapped: &mut Option<u64>) {
        let (now, own) = (Instant::now(), self.mesh.name());
        if state.is_leaving {
            return;
        }
        let trunks = state
            .peers
            .iter()
            .filter_map(|(name, peer)| Some((name, peer.serving()?.trunk(own, now)?)));
        state.is_informed |= trunks.clone().any(|(_, trunk)| now >= trunk.since + BRIEFING);
        let links: Links = trunks.map(|(name, trunk)| (name.clone(), trunk.cost())).collect();
        let has_changed = state.advertiser.measure(links);
        if !state.is_retiring && state.advertiser.take(now) {
            self.advertise(state);
        }
        if mapped.replace(state.board.version) != Some(state.board.version) || has_changed {
            state.tree =
                state.board.map.tree(own, state.advertiser.links(), MAX_TRANSIT, |_| false);
        }
        self.tend_trunks(state, now);
        self.steer(state, now);
    }

    fn advertise(&self, state: &mut State) {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let notice = Notice {
            name: self.mesh.name().clone(),
            serial: state
                .board
                .notices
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
            Ok(signed) => self.learn(state, None, Frame::Notice(signed)),
            Err(error) => warn!("cannot sign this node's notice: {error:#}"),
        }
    }

    /// Stores the board for as long as this worker serves, and then follows what its successor stores.
    async fn store_for_ever(self: Arc<Self>) {
        loop {
            sleep(TICK).await;
            let unsaved = match &mut *self.mesh.state.lock() {
                state if state.is_retiring => break,
                state => state.board.take_unsaved(),
            };
            let Some(stored) = unsaved else { continue };
            let folder = self.setup.folder.clone();
            if let Ok(Err(error)) = spawn_blocking(move || stored.save(&folder)).await {
                warn!("{error:#}; still trying");
                self.mesh.state.lock().board.is_unsaved = true;
                sleep(STORE_PAUSE).await;
            }
        }
        self.follow_revocations().await;
    }

    /// A worker that drains takes no new trunk, so its only neighbour may be the node that is revoked.
    async fn follow_revocations(&self) {
        loop {
            let folder = self.setup.folder.clone();
            if let Ok(Ok(stored)) = spawn_blocking(move || Stored::load(&folder)).await {
                for frame in stored.frames().filter(|it| matches!(it, Frame::Revocation(_))) {
                    self.learn(&mut self.mesh.state.lock(), None, frame);
                }
            }
            sleep(FOLLOW_PAUSE).await;
        }
    }
}
