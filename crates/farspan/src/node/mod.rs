//! A running node, from its start to its end: its cores, its place in the mesh, and its services.

mod changes;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use changes::{acme_settings, materials};
use farspan_config::Plan;
use farspan_flow::{Budget, Ledger};
use farspan_mesh::trust::Identity;
use farspan_mesh::{Handlers, JoinError, Mesh, backoff, start_trunks};
use farspan_model::{Ending, NodeName, Protocol, Reason, Record};
use farspan_services::forward::Forward;
use farspan_services::{Exit, Router, Services, Tie};
use farspan_transport::acme::{self, Acme};
use farspan_transport::quic::{Lineage, Listener};
use farspan_transport::{Binder, Bound, Cores, Depot, Dialer, Spot};
use farspan_wire::Token;
use farspan_wire::trunk::Dial;
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::membership::{Membership, Standing};
use crate::output::plural;
use crate::status::Status;

/// How often a draining node looks whether its last flow has ended.
const DRAIN_POLL: Duration = Duration::from_millis(50);

pub struct Node {
    pub ledger: Arc<Ledger>,
    pub router: Arc<Router>,
    pub phase: watch::Sender<Phase>,
    pub mesh_address: Option<SocketAddr>,
    cores: Cores,
    exit: Arc<Exit>,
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
    from_file: Vec<Arc<Forward>>,
    /// By `farspan forward`.
    attached: Vec<Arc<Forward>>,
    acme: acme::Settings,
    mesh_listener: Option<Listener>,
}

/// What a node takes over from a supervisor and from the worker before it.
pub struct Inheritance {
    pub binder: Arc<dyn Binder>,
    pub lineage: Lineage,
    pub ties: Vec<Tie>,
}

/// The part of starting that has to wait for another node.
pub struct Joining {
    token: Token,
    folder: PathBuf,
    port: Option<(Bound, Lineage)>,
}

impl Inheritance {
    pub fn none() -> Self {
        Self {
            binder: Arc::new(parking_lot::Mutex::new(Depot::default())),
            lineage: Lineage::first(),
            ties: Vec::new(),
        }
    }
}

impl Node {
    /// Takes no flow unless all of `plan` can run.
    pub async fn start(
        plan: &Plan,
        Membership { name, standing }: Membership,
        Inheritance { binder, lineage, ties }: Inheritance,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Result<(Arc<Self>, Option<Joining>)> {
        let cores = Cores::start(plan.node.threads).context("cannot start threads")?;
        let (budget, dialer) = (Budget::new(plan.node.memory_limit), Arc::new(Dialer::default()));
        let ledger = Ledger::new(name.clone(), budget.clone(), recorder);
        let exit = Exit::new(&ledger, plan.mesh.expose.clone(), dialer.clone());
        let handlers = Handlers::from([(Dial::KIND, exit.clone().handler())]);
        let router = Arc::new(Router {
            dialer,
            mesh: Mesh::new(name, lineage.generation, budget, handlers),
        });
        let bind = |address| {
            Bound::new(&binder, Spot::new(Protocol::Udp, address, "[mesh]"), cores.count())
        };
        let bound = plan.mesh.listen.map(bind).transpose().context("[mesh]")?;
        let mesh_address = bound.as_ref().map(|bound| bound.address);
        let services = Services::new(Acme::new(&plan.node.state_dir), binder, cores.clone());
        let state = State {
            services,
            from_file: Vec::new(),
            attached: Vec::new(),
            acme: acme_settings(plan)?,
            mesh_listener: None,
        };
        let phase = watch::Sender::new(Phase::Serving);
        let node = Arc::new(Self {
            ledger,
            router,
            phase,
            mesh_address,
            cores,
            exit,
            state: state.into(),
        });

        let mut guard = node.state.lock().await;
        let state = &mut *guard;
        state.from_file = node.compile(state, &plan.forwards)?;
        let prepared = state.services.prepare(state.from_file.iter())?;
        let (folder, port, mut joining) =
            (plan.node.state_dir.clone(), bound.map(|bound| (bound, lineage)), None);
        match standing {
            Standing::Alone => {}
            Standing::Member(identity) => {
                state.mesh_listener = node.start_trunks(&identity, &folder, port)?
            }
            Standing::Joining(token) => {
                node.mesh().expect(token.inviter.clone());
                joining = Some(Joining { token, folder, port });
            }
        }
        state.services.commit(prepared, state.acme.clone(), ties).await;
        node.announce(state, |_| true);
        drop(guard);
        Ok((node, joining))
    }

    /// Tries for as long as the inviter cannot be reached.
    pub async fn join(&self, Joining { token, folder, port }: Joining) -> Result<()> {
        let (Router { dialer, mesh }, mut pauses) = (&*self.router, backoff());
        let identity = loop {
            match farspan_mesh::join(&folder, &token, mesh.name().clone(), dialer).await {
                Err(JoinError::Unreachable(why)) if mesh.note_failure(&token.inviter, &why) => {
                    warn!("{why}; still trying")
                }
                Err(JoinError::Unreachable(_)) => {}
                outcome => break outcome?,
            }
            sleep(pauses.next().unwrap_or_default()).await;
        };
        info!("joined the mesh through {}, as {}", token.inviter, identity.name);
        self.state.lock().await.mesh_listener = self.start_trunks(&identity, &folder, port)?;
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
        Status::of(&self.ledger, &self.state.lock().await.services, &self.exit.account)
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
    }

    /// Leaves all new flows to a successor, and returns when the open TCP flows have ended.
    pub async fn retire(&self) {
        let mut state = self.state.lock().await;
        let let_go = state.services.retire().await;
        state.mesh_listener = None;
        self.mesh().retire();
        self.phase.send_replace(Phase::Retired);
        drop(state);
        let_go.await;
        self.settle().await;
    }

    /// Resets every flow, tells every peer, and returns when the last record is out.
    pub fn stop(&self) {
        self.cores.stop();
    }

    pub fn ensure_serving(&self) -> Result<()> {
        ensure!(*self.phase.borrow() == Phase::Serving, "this worker is draining");
        Ok(())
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

    fn open_streams(&self) -> usize {
        self.ledger.accounts().iter().map(|account| account.open_flows(Protocol::Tcp)).sum()
    }

    fn start_trunks(
        &self,
        identity: &Identity,
        folder: &Path,
        port: Option<(Bound, Lineage)>,
    ) -> Result<Option<Listener>> {
        let listener = start_trunks(
            &self.router.mesh,
            identity,
            folder,
            port,
            &self.cores,
            self.router.dialer.clone(),
        )?;
        self.mesh_address
            .inspect(|address| info!("node {} takes trunks on {address} (udp)", identity.name));
        Ok(listener)
    }
}
