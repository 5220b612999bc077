//! A node that has an identity and takes part in the mesh. Ten times a second it updates its
//! advertisement, its routes, its trunks and the path to each peer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farspan_model::NodeName;
use farspan_net::{Dialer, Runtimes};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::Mesh;
use crate::link_state::StoredLsdb;
use crate::mesh::MeshState;
use crate::proto::frame::{ControlFrame, NodeResources, TrunkBinding};
use crate::proto::requests::MAX_TRANSIT;
use crate::proto::routing::LinkCosts;
use crate::session::FlowHandlers;
use crate::transport::{DialParams, MeshSockets, TrunkListener};
use crate::trust::{Inviter, NodeCredentials, NodeIdentity, RemoteCa, RosterSnapshot};

const TICK: Duration = Duration::from_millis(100);

/// A neighbour has sent its whole link-state database within this time.
const SYNC_TIME: Duration = Duration::from_secs(2);

pub struct MeshMember {
    pub(crate) mesh: Arc<Mesh>,

    pub(crate) credentials: NodeCredentials,
    /// Requests to the CA wait here, so that together they take one blocking thread.
    ca_semaphore: Arc<Semaphore>,
    pub(crate) inviter: Option<Inviter>,
    pub(crate) hop_handlers: Arc<FlowHandlers>,
    pub(crate) setup: MemberSetup,
    /// The address of the mesh port.
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) resources: NodeResources,
}

#[derive(Clone)]
pub struct MemberSetup {
    /// The state folder.
    pub state_dir: PathBuf,
    pub runtimes: Runtimes,
    pub dialer: Arc<Dialer>,
    /// This is present on the node that holds the CA.
    pub ca: Option<Arc<dyn RemoteCa>>,
}

impl MeshMember {
    /// Takes part in the mesh until the runtimes stop. Trunks are accepted on `sockets` until the
    /// returned listener is dropped.
    pub fn start(
        mesh: &Arc<Mesh>,
        identity: NodeIdentity,
        setup: MemberSetup,
        sockets: Option<MeshSockets>,
    ) -> Result<(Arc<Self>, Option<TrunkListener>)> {
        let inviter = identity.inviter.clone();
        let credentials = NodeCredentials::new(identity)?;
        let resources = NodeResources {
            threads: setup.runtimes.count() as u32,
            receive_buffer: farspan_sys::udp::receive_buffer_size().unwrap_or_default() as u32,
        };
        let member = Arc::new(Self {
            mesh: mesh.clone(),
            credentials,
            ca_semaphore: Semaphore::new(1).into(),
            inviter,
            hop_handlers: Arc::default(),
            setup,
            listen: sockets.as_ref().map(MeshSockets::address),
            resources,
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
        member.serve_hole_punches();
        member.serve_renewals();
        crate::speedtest::serve(mesh);

        let runtimes = &member.setup.runtimes;
        let acceptor = member.clone();
        let accept =
            move |handshake| _ = tokio::spawn(acceptor.clone().accept(handshake, [].into()));
        let tls = &member.credentials.server;
        let listener = sockets.map(|sockets| sockets.listen(runtimes, tls, &mesh.budget, accept));
        let listener = listener.transpose()?;
        runtimes.next().spawn(member.clone().tick_loop());
        runtimes.next().spawn(member.clone().renew_loop());
        runtimes.next().spawn(member.clone().store_loop());
        Ok((member, listener))
    }

    /// On the CA's node, reads who has joined and who has been revoked.
    pub fn read_roster(&self) -> Result<()> {
        let Some(ca) = &self.setup.ca else { return Ok(()) };
        let RosterSnapshot { members, revocations } = ca.snapshot()?;
        let state = &mut *self.mesh.state.lock();
        for signed in revocations {
            self.handle_gossip(state, None, ControlFrame::Revocation(signed));
        }
        members.into_iter().for_each(|name| _ = state.peers.entry(name).or_default());
        state.is_synced = true;
        Ok(())
    }

    /// Runs `work`, which blocks on the CA, on a blocking thread and after all earlier such work.
    pub(crate) async fn with_ca<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &dyn RemoteCa) -> T + Send + 'static,
    ) -> Result<T> {
        let ca = self.setup.ca.clone().context("ca.key is missing; restore it from a backup")?;
        let this = self.clone();
        let permit = self.ca_semaphore.clone().acquire_owned().await?;
        let task = move || {
            let _permit = permit;
            work(&this, &*ca)
        };
        Ok(spawn_blocking(task).await?)
    }

    pub(crate) fn dial_params<'a>(&'a self, node: &'a NodeName) -> DialParams<'a> {
        DialParams::new(node, &self.credentials.client, &self.mesh.budget)
    }

    /// The thread for a trunk's connection `number`. Consecutive numbers get different threads.
    pub(crate) fn runtime_for(&self, trunk: TrunkBinding, number: usize) -> &Handle {
        let runtimes = &self.setup.runtimes;
        let index = (usize::from(trunk.id as u8) + number) % runtimes.count();
        runtimes.iter().nth(index).unwrap_or_else(|| runtimes.next())
    }

    async fn tick_loop(self: Arc<Self>) {
        let mut routed_version = None;
        loop {
            self.tick(&mut self.mesh.state.lock(), &mut routed_version);
            self.mesh.changed.notify_waiters();
            // The pause leaves most of this thread to flows, however often a tick is requested.
            sleep(Duration::from_millis(1)).await;
            let _ = timeout(TICK, self.mesh.wakeup.notified()).await;
        }
    }

    /// `routed_version` is the version of the link-state database that the routes were made from.
    fn tick(self: &Arc<Self>, state: &mut MeshState, routed_version: &mut Option<u64>) {
        let now = Instant::now();
        let local = self.mesh.name();
        if state.is_leaving {
            return;
        }
        let trunks = state
            .peers
            .iter()
            .filter_map(|(name, peer)| Some((name, peer.best_trunk(local, now)?)));
        state.is_synced |= trunks.clone().any(|(_, trunk)| now >= trunk.created + SYNC_TIME);
        let links: LinkCosts = trunks.map(|(name, trunk)| (name.clone(), trunk.cost())).collect();
        let has_changed = state.advertiser.update_links(links);
        if !state.is_draining && state.advertiser.take_due(now, state.peers.len() + 1) {
            self.advertise(state);
        }
        if routed_version.replace(state.lsdb.version) != Some(state.lsdb.version) || has_changed {
            let links = state.advertiser.links();
            state.routes =
                state.lsdb.topology.shortest_paths(local, links, MAX_TRANSIT, &BTreeSet::new());
        }
        self.maintain_trunks(state, now);
        self.select_paths(state, now);
    }
}
