//! A running node, from its start to its end: its threads, its place in the mesh, and its services.

mod attached;
mod claims;
mod inherited_claims;
mod probes;
mod reconcile;
mod shutdown;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use claims::claims_of_node_in;
use farspan_flow::{Budget, FlowRegistry};
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::transport::{MeshSockets, TrunkListener};
use farspan_mesh::trust::{NodeIdentity, RemoteCa};
use farspan_mesh::{JoinError, MemberSetup, Mesh, MeshMember, backoff};
use farspan_model::{CloseCode, CloseReason, NodeName, Record, Target};
use farspan_net::{Binder, Dialer, Runtimes, SocketStore};
use farspan_postgres::PostgresPools;
use farspan_quic::WorkerChain;
use farspan_service::{Exit, LoadedService, Router, RunningService, ServiceConfig, UdpHandover};
use farspan_shield::{Shield, ShieldHandover};
use reconcile::DesiredState;
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::config::Config;
use crate::listener::ListenerContext;
use crate::membership::{Membership, MembershipState};
use crate::publish::ClaimServer;
use crate::services::{NodeParts, ServiceSet};
use crate::status::Status;

/// A sweep looks at every open flow, so a run of changes to the shield shares one.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Node {
    pub registry: Arc<FlowRegistry>,
    pub router: Arc<Router>,
    pub shield: Arc<Shield>,
    pub pools: Arc<PostgresPools>,
    pub phase: watch::Sender<NodePhase>,
    pub mesh_address: Option<SocketAddr>,
    /// Set once the node has an identity in a mesh.
    pub member: OnceLock<Arc<MeshMember>>,
    authority: Option<Arc<dyn RemoteCa>>,
    runtimes: Runtimes,
    exit: Arc<Exit>,
    claim_server: Arc<ClaimServer>,
    /// Held through each change, so that changes take turns.
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodePhase {
    Serving,
    /// The node is stopping.
    Draining,
    /// Another worker has taken over.
    Retired,
}

struct State {
    /// What the last reconcile has put in force.
    desired: DesiredState,
    services: ServiceSet,
    /// Present until the first reconcile.
    startup: Option<Startup>,
    mesh_listener: Option<TrunkListener>,
}

/// The part of starting that waits until the services are sure to run.
struct Startup {
    /// Absent unless the node is a member of a mesh already.
    identity: Option<NodeIdentity>,
    mesh_sockets: Option<MeshSockets>,
    udp_flows: Vec<UdpHandover>,
}

/// What a node takes over from a supervisor and from the worker before it.
pub struct HandoverState {
    pub binder: Arc<dyn Binder>,
    pub workers: WorkerChain,
    pub udp_flows: Vec<UdpHandover>,
    pub shield: ShieldHandover,
    /// Present on the CA's node.
    pub authority: Option<Arc<dyn RemoteCa>>,
}

/// The part of starting that has to wait for another node.
pub struct PendingJoin {
    token: JoinToken,
    state_dir: PathBuf,
    sockets: Option<MeshSockets>,
}

impl HandoverState {
    pub fn none() -> Self {
        Self {
            binder: Arc::new(parking_lot::Mutex::new(SocketStore::default())),
            workers: WorkerChain::first(),
            udp_flows: Vec::new(),
            shield: ShieldHandover::default(),
            authority: None,
        }
    }
}

impl Node {
    /// Starts a node that keeps no records and has no shield, for a command's own flows.
    pub async fn start_minimal(
        config: &Config,
        membership: Membership,
    ) -> Result<(Arc<Self>, Option<PendingJoin>)> {
        let shield = Shield::disabled(membership.name.clone());
        Self::start(config, membership, HandoverState::none(), shield, drop).await
    }

    /// Takes no flow unless all of `config` can run.
    pub async fn start(
        config: &Config,
        Membership { name, state: membership }: Membership,
        HandoverState { binder, workers, udp_flows, authority, .. }: HandoverState,
        shield: Arc<Shield>,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Result<(Arc<Self>, Option<PendingJoin>)> {
        let runtimes = Runtimes::start(config.node.threads).context("cannot start threads")?;
        let budget = Budget::new(config.node.memory_limit);
        let dialer = Arc::new(Dialer::default());
        let workers = workers.start(&runtimes)?;
        let registry = FlowRegistry::new(name.clone(), budget.clone(), recorder);
        registry.start_shedding().context("cannot start threads")?;
        let exit = Exit::new(&registry, config.mesh.expose.clone(), dialer.clone());
        let mesh = Mesh::new(name, workers.generation, budget);
        let own_exit = exit.clone();
        mesh.transit_state.get_or_init(|| exit.state.clone());
        mesh.serve(move |incoming| own_exit.accept(incoming));
        let own_exit = exit.clone();
        mesh.serve(move |incoming| own_exit.measure(incoming));
        let claim_server = ClaimServer::new(&mesh);
        let router = Arc::new(Router { dialer, mesh });
        let mut mesh_sockets = config
            .mesh
            .listen
            .map(|address| MeshSockets::bind(&binder, address, runtimes.count(), workers.clone()))
            .transpose()
            .context("[mesh]")?;
        let mesh_address = mesh_sockets.as_ref().map(MeshSockets::address);
        let state_dir = &config.node.state_dir;
        let mut identity = None;
        let mut pending_join = None;
        match membership {
            MembershipState::Standalone => {}
            MembershipState::Member(own) => identity = Some(*own),
            MembershipState::Joining(token) => {
                router.mesh.add_peer(token.inviter.clone());
                let sockets = mesh_sockets.take();
                pending_join = Some(PendingJoin { token, state_dir: state_dir.clone(), sockets });
            }
        }

        let services = ServiceSet::new(
            NodeParts {
                registry: &registry,
                router: &router,
                exit: &exit,
                shield: &shield,
                state_dir,
            },
            ListenerContext { binder, runtimes: runtimes.clone(), workers },
        );
        let node = Arc::new(Self {
            registry,
            router,
            shield,
            pools: PostgresPools::of(&services.node),
            phase: watch::Sender::new(NodePhase::Serving),
            mesh_address,
            member: OnceLock::new(),
            authority,
            runtimes,
            exit,
            claim_server,
            state: Mutex::new(State {
                desired: DesiredState::default(),
                services,
                startup: Some(Startup { identity, mesh_sockets, udp_flows }),
                mesh_listener: None,
            }),
        });
        node.serve_probes();
        node.apply(config).await?;
        tokio::spawn(node.clone().claims_loop());
        tokio::spawn(node.clone().close_blocked_loop());
        Ok((node, pending_join))
    }

    /// Joins the mesh at the first reconcile, and returns the UDP flows to take over.
    fn finish_startup(&self, state: &mut State) -> Result<Vec<UdpHandover>> {
        let Some(Startup { identity, mesh_sockets, udp_flows }) = state.startup.take() else {
            return Ok(Vec::new());
        };
        if let Some(identity) = identity {
            let state_dir = state.services.node.state_dir.clone();
            state.mesh_listener = self.start_mesh(identity, state_dir, mesh_sockets)?;
        }
        Ok(udp_flows)
    }

    /// Tries for as long as the inviter cannot be reached.
    pub async fn join(&self, PendingJoin { token, state_dir, sockets }: PendingJoin) -> Result<()> {
        let mesh = self.mesh();
        let mut pauses = backoff();
        let identity = loop {
            match farspan_mesh::join(
                &state_dir,
                &token,
                mesh.name().clone(),
                &mesh.settings().dialer,
            )
            .await
            {
                Err(JoinError::Unreachable(why)) if mesh.record_failure(&token.inviter, &why) => {
                    warn!("{why}; still trying")
                }
                Err(JoinError::Unreachable(_)) => {}
                outcome => break outcome?,
            }
            sleep(pauses.next().unwrap_or_default()).await;
        };
        info!("joined the mesh through {}, as {}", token.inviter, identity.name);
        self.state.lock().await.mesh_listener = self.start_mesh(identity, state_dir, sockets)?;
        Ok(())
    }

    pub fn mesh(&self) -> &Mesh {
        &self.router.mesh
    }

    /// Returns an error if `name` is neither this node nor one that it knows of.
    pub fn unknown_node_error(&self, name: &NodeName) -> Option<CloseReason> {
        self.mesh().unreachable_reason(name).filter(|close_reason| {
            close_reason.code == CloseCode::UnknownNode && name != self.mesh().name()
        })
    }

    pub async fn status(&self) -> Status {
        Status::of(
            &self.registry,
            &self.state.lock().await.services,
            &self.exit.state,
            self.claim_server.status(),
        )
    }

    /// Builds a service without its TLS, for checks. It listens nowhere and takes no flows.
    pub async fn dry_run(&self, config: &ServiceConfig) -> Result<RunningService> {
        let loaded = LoadedService::load(&ServiceConfig { tls: None, ..config.clone() }.into())?;
        loaded.build(&self.state.lock().await.services.node, None)
    }

    /// Carries one flow from a command on this machine.
    pub async fn connect(
        &self,
        client: std::os::unix::net::UnixStream,
        target: Target,
    ) -> Result<()> {
        client.set_nonblocking(true)?;
        let client = farspan_flow::Socket::stream(std::os::fd::OwnedFd::from(client).into())?;
        let close_reason =
            crate::connect::carry(&self.registry, self.router.clone(), client, target).await;
        ensure!(close_reason.code.is_delivered(), "the flow was cut: {close_reason}");
        Ok(())
    }

    /// Why clients should go elsewhere, if they should.
    pub async fn not_ready_reason(&self) -> Option<&'static str> {
        if *self.phase.borrow() == NodePhase::Draining {
            return Some("draining");
        }
        let state = self.state.lock().await;
        let mut own = state.services.all().iter().filter(|service| !service.config.is_claimed());
        own.any(|service| self.is_cut_off(service)).then_some("a service has no path to its nodes")
    }

    /// Whether `service` reaches none of its targets, or none of the nodes that it is published on.
    fn is_cut_off(&self, service: &RunningService) -> bool {
        let config = &service.config;
        let is_unreachable = |target| self.router.unreachable_reason(target).is_some();
        let is_down = |node| self.mesh().unreachable_reason(node).is_some();
        config.exits().next().is_some() && service.egress_error().is_some()
            || !config.pools.is_empty()
                && config.targets().all(|member| is_unreachable(&member.target.first))
            || !config.publish_on.is_empty()
                && config.publish_on.iter().all(|claim| is_down(&claim.node))
    }

    pub async fn udp_handovers(&self) -> Vec<UdpHandover> {
        self.state.lock().await.services.listeners.udp_handovers()
    }

    pub fn ensure_serving(&self) -> Result<()> {
        ensure!(*self.phase.borrow() == NodePhase::Serving, "this worker is stopping");
        Ok(())
    }

    async fn close_blocked_loop(self: Arc<Self>) {
        loop {
            self.shield.tightened().await;
            while self.state.lock().await.services.close_blocked() {
                sleep(SWEEP_INTERVAL).await;
            }
            sleep(SWEEP_INTERVAL).await;
        }
    }

    fn start_mesh(
        &self,
        identity: NodeIdentity,
        state_dir: PathBuf,
        sockets: Option<MeshSockets>,
    ) -> Result<Option<TrunkListener>> {
        let setup = MemberSetup {
            state_dir,
            runtimes: self.runtimes.clone(),
            dialer: self.router.dialer.clone(),
            ca: self.authority.clone(),
        };
        let (member, listener) = MeshMember::start(&self.router.mesh, identity, setup, sockets)?;
        self.member.get_or_init(|| member);
        self.mesh_address
            .inspect(|address| info!("node {} takes trunks on {address}", self.registry.node));
        Ok(listener)
    }
}
