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
use farspan_config::Plan;
use farspan_flow::{Budget, Ledger};
use farspan_mesh::trust::{Identity, RemoteAuthority};
use farspan_mesh::{JoinError, Member, Mesh, Setup, backoff};
use farspan_model::{Ending, NodeName, Protocol, Reason, Record, Target};
use farspan_services::Service;
use farspan_services::postgres::Pools;
use farspan_services::publish::Host;
use farspan_services::{Exit, Router, Services, Tie};
use farspan_shield::{Legacy, Shield};
use farspan_transport::acme;
use farspan_transport::carrier::{Lineage, Listener, MeshPort};
use farspan_transport::{Binder, Cores, Depot, Dialer};
use farspan_wire::Token;

use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::membership::{Membership, Standing};
use crate::output::plural;
use crate::status::Status;

/// How often a draining node looks whether its last flow has ended.
const DRAIN_POLL: Duration = Duration::from_millis(50);
/// A sweep looks at every open flow, so a run of changes to the shield shares one.
const SWEEP_PAUSE: Duration = Duration::from_millis(200);

pub struct Node {
    pub ledger: Arc<Ledger>,
    pub router: Arc<Router>,
    pub shield: Arc<Shield>,
    pub pools: Arc<Pools>,
    pub phase: watch::Sender<Phase>,
    pub mesh_address: Option<SocketAddr>,
    /// Once it has an identity.
    pub member: OnceLock<Arc<Member>>,
    authority: Option<Arc<dyn RemoteAuthority>>,
    cores: Cores,
    exit: Arc<Exit>,
    host: Arc<Host>,
    /// Held through each change, so that changes take turns.
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// It is stopping.
    Draining,
    /// Another worker has taken over.
    Retired,
}

struct State {
    services: Services,
    from_file: Vec<Arc<Service>>,
    /// By `farspan forward` and `farspan publish`.
    attached: Vec<Arc<Service>>,
    /// For other nodes.
    claimed: Vec<Arc<Service>>,
    /// The file that is in force.
    plan: Plan,
    acme: acme::Settings,
    mesh_listener: Option<Listener>,
}

/// What a node takes over from a supervisor and from the worker before it.
pub struct Inheritance {
    pub binder: Arc<dyn Binder>,
    pub lineage: Lineage,
    pub ties: Vec<Tie>,
    pub shield: Legacy,
    /// Present on the CA's node.
    pub authority: Option<Arc<dyn RemoteAuthority>>,
}

/// The part of starting that has to wait for another node.
pub struct Joining {
    token: Token,
    folder: PathBuf,
    port: Option<MeshPort>,
}

impl State {
    fn own(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.from_file.iter().chain(&self.attached)
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.own().chain(&self.claimed)
    }
}

impl Inheritance {
    pub fn none() -> Self {
        Self {
            binder: Arc::new(parking_lot::Mutex::new(Depot::default())),
            lineage: Lineage::first(),
            ties: Vec::new(),
            shield: Legacy::default(),
            authority: None,
        }
    }
}

impl Node {
    /// One that keeps no records and has no shield, for a command's own flows.
    pub async fn bare(plan: &Plan, membership: Membership) -> Result<(Arc<Self>, Option<Joining>)> {
        let shield = Shield::idle(membership.name.clone());
        Self::start(plan, membership, Inheritance::none(), shield, drop).await
    }

    /// Takes no flow unless all of `plan` can run.
    pub async fn start(
        plan: &Plan,
        Membership { name, standing }: Membership,
        Inheritance { binder, lineage, ties, authority, .. }: Inheritance,
        shield: Arc<Shield>,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Result<(Arc<Self>, Option<Joining>)> {
        let cores = Cores::start(plan.node.threads).context("cannot start threads")?;
        let (budget, dialer) = (Budget::new(plan.node.memory_limit), Arc::new(Dialer::default()));
        let lineage = lineage.start(&cores)?;
        let ledger = Ledger::new(name.clone(), budget.clone(), recorder);
        ledger.start_shedding().context("cannot start threads")?;
        let exit = Exit::new(&ledger, plan.mesh.expose.clone(), dialer.clone());
        let (mesh, own_exit) = (Mesh::new(name, lineage.generation, budget), exit.clone());
        mesh.transit_account.get_or_init(|| exit.account.clone());
        mesh.serve(move |incoming| own_exit.receive(incoming));
        let own_exit = exit.clone();
        mesh.serve(move |incoming| own_exit.measure(incoming));
        let (host, router) = (Host::new(&mesh), Arc::new(Router { dialer, mesh }));
        let port = plan
            .mesh
            .listen
            .map(|address| MeshPort::bind(&binder, address, cores.count(), lineage.clone()))
            .transpose()
            .context("[mesh]")?;
        let mesh_address = port.as_ref().map(MeshPort::address);

        let services = Services::new(
            &plan.node.state_dir,
            (&router, &exit),
            &ledger,
            &shield,
            binder,
            cores.clone(),
            lineage,
        );
        let (pools, (from_file, attached, claimed, mesh_listener)) =
            (services.pools.clone(), Default::default());
        let state = State {
            services,
            from_file,
            attached,
            claimed,
            plan: plan.clone(),
            acme: crate::wiring::acme_settings(plan)?,
            mesh_listener,
        };
        let (phase, member) = (watch::Sender::new(Phase::Serving), OnceLock::new());
        let node = Arc::new(Self {
            ledger,
            router,
            shield,
            pools,
            phase,
            mesh_address,
            member,
            authority,
            cores,
            exit,
            host,
            state: state.into(),
        });

        node.answer_probes();
        let mut guard = node.state.lock().await;
        let state = &mut *guard;
        state.from_file = node.compile(state, &plan.services)?;
        let prepared = state.services.prepare(state.all())?;
        node.configure_mesh(state);
        let (folder, mut joining) = (plan.node.state_dir.clone(), None);
        match standing {
            Standing::Alone => {}
            Standing::Member(identity) => {
                state.mesh_listener = node.take_part(*identity, folder, port)?
            }
            Standing::Joining(token) => {
                node.mesh().expect(token.inviter.clone());
                joining = Some(Joining { token, folder, port });
            }
        }
        state.services.commit(prepared, state.acme.clone(), ties).await;
        node.announce(state, |_| true);
        changes::advise(plan);
        drop(guard);
        tokio::spawn(node.clone().host_for_ever());
        tokio::spawn(node.clone().sweep_for_ever());
        Ok((node, joining))
    }

    /// Tries for as long as the inviter cannot be reached.
    pub async fn join(&self, Joining { token, folder, port }: Joining) -> Result<()> {
        let (Router { dialer, mesh }, mut pauses) = (&*self.router, backoff());
        let identity = loop {
            match farspan_mesh::join(
                &folder,
                &token,
                mesh.name().clone(),
                dialer,
                &mesh.settings().transports,
            )
            .await
            {
                Err(JoinError::Unreachable(why)) if mesh.note_failure(&token.inviter, &why) => {
                    warn!("{why}; still trying")
                }
                Err(JoinError::Unreachable(_)) => {}
                outcome => break outcome?,
            }
            sleep(pauses.next().unwrap_or_default()).await;
        };
        info!("joined the mesh through {}, as {}", token.inviter, identity.name);
        self.state.lock().await.mesh_listener = self.take_part(identity, folder, port)?;
        Ok(())
    }

    pub fn mesh(&self) -> &Mesh {
        &self.router.mesh
    }

    /// Says so if `name` is neither this node nor one that it knows of.
    pub fn unknown(&self, name: &NodeName) -> Option<Ending> {
        self.mesh()
            .obstacle(name)
            .filter(|ending| ending.reason == Reason::UnknownNode && name != self.mesh().name())
    }

    pub async fn status(&self) -> Status {
        Status::of(
            &self.ledger,
            &self.state.lock().await.services,
            &self.exit.account,
            self.host.status(),
        )
    }

    /// A service that takes no flows.
    pub async fn rehearse(&self, plan: &farspan_config::Service) -> Result<Vec<Arc<Service>>> {
        self.compile(
            &*self.state.lock().await,
            &[farspan_config::Service { tls: None, ..plan.clone() }],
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
        let ending =
            farspan_services::connect::carry(&self.ledger, self.router.clone(), client, target)
                .await;
        ensure!(ending.reason.is_delivered(), "the flow was cut: {ending}");
        Ok(())
    }

    /// Why clients should go elsewhere, if they should.
    pub async fn unreadiness(&self) -> Option<&'static str> {
        if *self.phase.borrow() == Phase::Draining {
            return Some("draining");
        }
        self.is_stranded().await.then_some("a service has no way to its nodes")
    }

    /// Whether some service has a way to none of its targets, or to none of the nodes that it is published on.
    async fn is_stranded(&self) -> bool {
        self.state.lock().await.own().any(|service| {
            let (to, on) = (service.plan.targets().collect::<Vec<_>>(), &service.plan.on);
            service.plan.exits().next().is_some() && service.obstacle().is_some()
                || !to.is_empty()
                    && to.iter().all(|member| self.router.obstacle(&member.target.first).is_some())
                || !on.is_empty()
                    && on.iter().all(|berth| self.mesh().obstacle(&berth.node).is_some())
        })
    }

    pub async fn ties(&self) -> Vec<Tie> {
        self.state.lock().await.services.ties()
    }

    /// Takes no new TCP flows, and returns when the open ones have ended. UDP flows have no end to
    /// wait for, and are served meanwhile.
    pub async fn drain(&self) {
        let mut state = self.state.lock().await;
        self.phase.send_if_modified(|phase| {
            *phase == Phase::Serving && std::mem::replace(phase, Phase::Draining) != *phase
        });
        state.services.stop_accepting().await;
        self.exit.account.close();
        drop(state);
        if let count @ 1.. = self.open_streams() {
            info!(
                "waiting for {count} open flow{} to end; another SIGTERM, or SIGINT, stops at once",
                plural(count as u64)
            );
        }
        self.settle().await;
        self.state.lock().await.services.stop_serving().await;
        self.outlast_holds().await;
    }

    /// Returns when `service` has no open TCP flow.
    pub async fn drain_service(service: &Service) {
        while service.account.open_flows(Protocol::Tcp) > 0 {
            sleep(DRAIN_POLL).await;
        }
    }

    /// Leaves all new flows to a successor, and returns when the open TCP flows have ended.
    pub async fn retire(&self) {
        let mut state = self.state.lock().await;
        self.exit.retire();
        let let_go = state.services.retire(self.mesh().settling_time()).await;
        state.mesh_listener = None;
        self.mesh().retire();
        self.shield.retire();
        self.phase.send_replace(Phase::Retired);
        drop(state);
        let_go.await;
        self.settle().await;
        self.outlast_holds().await;
    }

    /// Resets every flow, tells every peer, and returns when the last record is out.
    pub async fn stop(&self) {
        self.mesh().leave().await;
        self.halt();
    }

    /// As [`Self::stop`], but the peers must find out for themselves.
    pub fn halt(&self) {
        self.cores.stop();
    }

    pub fn ensure_serving(&self) -> Result<()> {
        ensure!(*self.phase.borrow() == Phase::Serving, "this worker is stopping");
        Ok(())
    }

    async fn sweep_for_ever(self: Arc<Self>) {
        loop {
            self.shield.tightened().await;
            self.state.lock().await.services.sweep();
            sleep(SWEEP_PAUSE).await;
        }
    }

    /// Waits until no TCP flow is open, and none can still be on its way over a trunk.
    async fn settle(&self) {
        loop {
            while self.open_streams() > 0 {
                sleep(DRAIN_POLL).await;
            }
            sleep(self.mesh().settling_time()).await;
            if self.open_streams() == 0 {
                return;
            }
        }
    }

    /// Waits for the connections of proxies and to relays, which close when their last flow has ended.
    async fn outlast_holds(&self) {
        while self.ledger.accounts().iter().any(|account| account.is_held()) {
            sleep(DRAIN_POLL).await;
        }
    }

    fn open_streams(&self) -> usize {
        self.ledger.accounts().iter().map(|account| account.open_flows(Protocol::Tcp)).sum()
    }

    fn take_part(
        &self,
        identity: Identity,
        folder: PathBuf,
        port: Option<MeshPort>,
    ) -> Result<Option<Listener>> {
        let setup = Setup {
            folder,
            cores: self.cores.clone(),
            dialer: self.router.dialer.clone(),
            authority: self.authority.clone(),
        };
        let (member, listener) = Member::start(&self.router.mesh, identity, setup, port)?;
        self.member.get_or_init(|| member);
        self.mesh_address
            .inspect(|address| info!("node {} takes trunks on {address}", self.ledger.node));
        Ok(listener)
    }
}
