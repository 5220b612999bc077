//! A running node, from its start to its end: its cores, its place in the mesh, and its services.

mod changes;
mod claims;
mod inherited_claims;
mod probes;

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
use farspan_model::{CloseCode, CloseReason, NodeName, Protocol, Record, Target};
use farspan_net::{Binder, Dialer, Runtimes, SocketStore};
use farspan_postgres::PostgresPools;
use farspan_quic::WorkerChain;
use farspan_service::{Exit, Router, RunningService, UdpHandover};
use farspan_shield::{Shield, ShieldHandover};
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::ServiceSet;
use crate::config::Config;
use crate::membership::{Membership, MembershipState};
use crate::publish::ClaimServer;
use crate::status::Status;
use crate::text::plural;

/// How often a draining node looks whether its last flow has ended.
const DRAIN_POLL: Duration = Duration::from_millis(50);
/// A sweep looks at every open flow, so a run of changes to the shield shares one.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Node {
    pub registry: Arc<FlowRegistry>,
    pub router: Arc<Router>,
    pub shield: Arc<Shield>,
    pub pools: Arc<PostgresPools>,
    pub phase: watch::Sender<NodePhase>,
    pub mesh_address: Option<SocketAddr>,
    /// Once it has an identity.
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
    /// It is stopping.
    Draining,
    /// Another worker has taken over.
    Retired,
}

struct State {
    services: ServiceSet,
    from_file: Vec<Arc<RunningService>>,
    /// By `farspan forward` and `farspan publish`.
    attached: Vec<Arc<RunningService>>,
    /// For other nodes.
    claimed: Vec<Arc<RunningService>>,
    /// The file that is in force.
    config: Config,
    acme: farspan_acme::AcmeSettings,
    mesh_listener: Option<TrunkListener>,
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
    port: Option<MeshSockets>,
}

impl State {
    fn local(&self) -> impl Iterator<Item = &Arc<RunningService>> {
        self.from_file.iter().chain(&self.attached)
    }

    fn all(&self) -> impl Iterator<Item = &Arc<RunningService>> {
        self.local().chain(&self.claimed)
    }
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
    /// One that keeps no records and has no shield, for a command's own flows.
    pub async fn start_minimal(
        config: &Config,
        membership: Membership,
    ) -> Result<(Arc<Self>, Option<PendingJoin>)> {
        let shield = Shield::disabled(membership.name.clone());
        Self::start(config, membership, HandoverState::none(), shield, drop).await
    }

    /// Takes no flow unless all of `plan` can run.
    pub async fn start(
        config: &Config,
        Membership { name, state: standing }: Membership,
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
        let port = config
            .mesh
            .listen
            .map(|address| MeshSockets::bind(&binder, address, runtimes.count(), workers.clone()))
            .transpose()
            .context("[mesh]")?;
        let mesh_address = port.as_ref().map(MeshSockets::address);

        let services = ServiceSet::new(
            &config.node.state_dir,
            (&router, &exit),
            &registry,
            &shield,
            binder,
            runtimes.clone(),
            workers,
        );
        let pools = PostgresPools::of(&services.node);
        let (from_file, attached, claimed, mesh_listener) = Default::default();
        let state = State {
            services,
            from_file,
            attached,
            claimed,
            config: config.clone(),
            acme: crate::wiring::acme_settings(config)?,
            mesh_listener,
        };
        let phase = watch::Sender::new(NodePhase::Serving);
        let member = OnceLock::new();
        let node = Arc::new(Self {
            registry,
            router,
            shield,
            pools,
            phase,
            mesh_address,
            member,
            authority,
            runtimes,
            exit,
            claim_server,
            state: state.into(),
        });

        node.serve_probes();
        let mut guard = node.state.lock().await;
        let state = &mut *guard;
        state.from_file = node.build_services(state, &config.services)?;
        let prepared = state.services.prepare(state.all())?;
        node.configure_mesh(state);
        let state_dir = config.node.state_dir.clone();
        let mut joining = None;
        match standing {
            MembershipState::Standalone => {}
            MembershipState::Member(identity) => {
                state.mesh_listener = node.start_mesh(*identity, state_dir, port)?
            }
            MembershipState::Joining(token) => {
                node.mesh().add_peer(token.inviter.clone());
                joining = Some(PendingJoin { token, state_dir, port });
            }
        }
        state.services.commit(prepared, state.acme.clone(), udp_flows).await;
        node.log_services(state, |_| true);
        changes::log_advice(config);
        drop(guard);
        tokio::spawn(node.clone().claims_loop());
        tokio::spawn(node.clone().close_blocked_loop());
        Ok((node, joining))
    }

    /// Tries for as long as the inviter cannot be reached.
    pub async fn join(&self, PendingJoin { token, state_dir, port }: PendingJoin) -> Result<()> {
        let Router { dialer, mesh } = &*self.router;
        let mut pauses = backoff();
        let identity = loop {
            match farspan_mesh::join(
                &state_dir,
                &token,
                mesh.name().clone(),
                dialer,
                &mesh.settings().transports,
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
        self.state.lock().await.mesh_listener = self.start_mesh(identity, state_dir, port)?;
        Ok(())
    }

    pub fn mesh(&self) -> &Mesh {
        &self.router.mesh
    }

    /// Says so if `name` is neither this node nor one that it knows of.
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

    /// A service that takes no flows.
    pub async fn dry_run(
        &self,
        config: &farspan_service::ServiceConfig,
    ) -> Result<Vec<Arc<RunningService>>> {
        self.build_services(
            &*self.state.lock().await,
            &[farspan_service::ServiceConfig { tls: None, ..config.clone() }.into()],
        )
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
        self.has_unreachable_service().await.then_some("a service has no way to its nodes")
    }

    /// Whether some service has a way to none of its targets, or to none of the nodes that it is published on.
    async fn has_unreachable_service(&self) -> bool {
        self.state.lock().await.local().any(|service| {
            let to = service.config.targets().collect::<Vec<_>>();
            let on = &service.config.publish_on;
            service.config.exits().next().is_some() && service.egress_error().is_some()
                || !to.is_empty()
                    && to.iter().all(|member| {
                        self.router.unreachable_reason(&member.target.first).is_some()
                    })
                || !on.is_empty()
                    && on.iter().all(|publish_target| {
                        self.mesh().unreachable_reason(&publish_target.node).is_some()
                    })
        })
    }

    pub async fn udp_handovers(&self) -> Vec<UdpHandover> {
        self.state.lock().await.services.udp_handovers()
    }

    /// Takes no new TCP flows, and returns when the open ones have ended. UDP flows have no end to
    /// wait for, and are served meanwhile.
    pub async fn drain(&self) {
        let mut state = self.state.lock().await;
        self.phase.send_if_modified(|phase| {
            *phase == NodePhase::Serving && std::mem::replace(phase, NodePhase::Draining) != *phase
        });
        state.services.stop_accepting().await;
        self.exit.state.stop_admitting();
        drop(state);
        if let count @ 1.. = self.open_tcp_flows() {
            info!(
                "waiting for {count} open flow{} to end; another SIGTERM, or SIGINT, stops at once",
                plural(count as u64)
            );
        }
        self.wait_for_flows().await;
        self.state.lock().await.services.stop_serving().await;
        self.wait_for_connections().await;
    }

    /// Returns when `service` has no open TCP flow.
    pub async fn drain_service(service: &RunningService) {
        while service.state.flow_count(Protocol::Tcp) > 0 {
            sleep(DRAIN_POLL).await;
        }
    }

    /// Leaves all new flows to a successor, and returns when the open TCP flows have ended.
    pub async fn retire(&self) {
        let mut state = self.state.lock().await;
        self.exit.retire();
        let let_go = state.services.retire(self.mesh().linger_time()).await;
        state.mesh_listener = None;
        self.mesh().start_drain();
        self.shield.retire();
        self.phase.send_replace(NodePhase::Retired);
        drop(state);
        let_go.await;
        self.wait_for_flows().await;
        self.wait_for_connections().await;
    }

    /// Resets every flow, tells every peer, and returns when the last record is out.
    pub async fn stop(&self) {
        self.mesh().leave().await;
        self.abort();
    }

    /// As [`Self::stop`], but the peers must find out for themselves.
    pub fn abort(&self) {
        self.runtimes.stop();
    }

    pub fn ensure_serving(&self) -> Result<()> {
        ensure!(*self.phase.borrow() == NodePhase::Serving, "this worker is stopping");
        Ok(())
    }

    async fn close_blocked_loop(self: Arc<Self>) {
        loop {
            self.shield.tightened().await;
            self.state.lock().await.services.close_blocked();
            sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Waits until no TCP flow is open, and none can still be on its way over a trunk.
    async fn wait_for_flows(&self) {
        loop {
            while self.open_tcp_flows() > 0 {
                sleep(DRAIN_POLL).await;
            }
            sleep(self.mesh().linger_time()).await;
            if self.open_tcp_flows() == 0 {
                return;
            }
        }
    }

    /// Waits for the connections of proxies and to relays, which close when their last flow has ended.
    async fn wait_for_connections(&self) {
        while self.registry.services().iter().any(|account| account.has_drain_guards()) {
            sleep(DRAIN_POLL).await;
        }
    }

    fn open_tcp_flows(&self) -> usize {
        self.registry.services().iter().map(|account| account.flow_count(Protocol::Tcp)).sum()
    }

    fn start_mesh(
        &self,
        identity: NodeIdentity,
        state_dir: PathBuf,
        port: Option<MeshSockets>,
    ) -> Result<Option<TrunkListener>> {
        let setup = MemberSetup {
            state_dir,
            runtimes: self.runtimes.clone(),
            dialer: self.router.dialer.clone(),
            ca: self.authority.clone(),
        };
        let (member, listener) = MeshMember::start(&self.router.mesh, identity, setup, port)?;
        self.member.get_or_init(|| member);
        self.mesh_address
            .inspect(|address| info!("node {} takes trunks on {address}", self.registry.node));
        Ok(listener)
    }
}
