//! The worker, which is the process that carries the flows. This file starts it and runs its main
//! loop, which acts on signals and on the supervisor's commands.

mod rejoin;
mod reload;
mod stop;

use std::future::pending;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use farspan_fleet::{EtcdConfig, FleetStatus, Follower, Revision};
use farspan_model::{NodeName, Protocol};
use farspan_net::{BoundSockets, ListenKey};
use farspan_records::Recorder;
use farspan_records::store::FlowStore;
use farspan_shield::{Shield, ShieldContext};
use parking_lot::Mutex;
use reload::{ConfigSources, FleetRunner, StartupSettings, merge};
pub use reload::{Reloaded, merge_last_good};
use stop::StopDeadline;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{error, info};

use crate::config::Config;
use crate::confinement::SandboxState;
use crate::logging::FlowLog;
use crate::membership::Membership;
use crate::node::{HandoverState, Node, NodePhase, PendingJoin};
use crate::signals::{SignalAction, Signals};
use crate::state_dir::ControlSocket;
use crate::status::Status;
use crate::supervisor::{SupervisorClient, Upgraded, WorkerCommand};
use crate::{admin, control};

pub struct Worker {
    pub node: Arc<Node>,
    pub log: FlowLog,
    pub recorder: Arc<Recorder>,
    /// The nodes that may read the tail of this one. Every member may if it is `None`.
    pub share_with: Mutex<Option<Vec<NodeName>>>,
    pub admin_address: Option<SocketAddr>,
    pub admin_token: watch::Sender<Option<String>>,
    pub reloads_applied: AtomicU64,
    pub reloads_refused: AtomicU64,
    /// The lock is held throughout a reload or a change of revision.
    sources: tokio::sync::Mutex<ConfigSources>,
    etcd: watch::Sender<Option<EtcdConfig>>,
    fleet: watch::Sender<FleetStatus>,
    sandbox: SandboxState,
    /// The configuration file that a reload reads.
    file: Option<PathBuf>,
    pub state_dir: PathBuf,
    startup_settings: StartupSettings,
    /// The `[node]` section that is in force.
    pub settings: Mutex<crate::config::NodeConfig>,
    deadline: StopDeadline,
    supervisor: Option<Arc<SupervisorClient>>,
}

/// Everything that a worker starts from.
pub struct WorkerBuilder {
    pub config: Config,
    /// A revision that the worker must start with. Without one, it tries the last good revision
    /// once it runs.
    pub revision: Option<Revision>,
    pub sandbox: SandboxState,
    pub membership: Membership,
    pub file: Option<PathBuf>,
    /// The value of `forward --threads`, which overrides the configuration.
    pub threads: Option<usize>,
    /// Without a control socket, no command can reach the worker.
    pub control: Option<ControlSocket>,
    pub handover: HandoverState,
    pub has_store: bool,
    pub supervisor: Option<Arc<SupervisorClient>>,
}

/// A worker that serves, but does not act on signals and commands until [`Self::run`].
pub struct StartedWorker {
    pub worker: Arc<Worker>,
    joining: Option<PendingJoin>,
    servers: JoinSet<()>,
    signals: Signals,
}

impl WorkerBuilder {
    /// Describes a worker with no file, supervisor, control socket or flow store.
    pub fn new(membership: Membership, config: Config) -> Self {
        Self {
            config,
            membership,
            revision: None,
            sandbox: SandboxState::default(),
            file: None,
            threads: None,
            control: None,
            handover: HandoverState::none(),
            has_store: false,
            supervisor: None,
        }
    }

    /// Starts the worker. It accepts no flow unless everything could be loaded and bound.
    pub async fn start(self, log: FlowLog) -> Result<StartedWorker> {
        let Self {
            config: file_config,
            revision,
            sandbox,
            membership,
            file,
            threads,
            control,
            mut handover,
            has_store,
            supervisor,
        } = self;
        let mut config = merge(&file_config, revision.as_ref(), &membership.name)?;
        let etcd = watch::Sender::new(config.etcd()?);
        let signals = Signals::watch(file.is_some())?;
        let startup_settings = StartupSettings::of(&config, &membership);
        config.node.threads = threads.unwrap_or(config.node.threads);
        let admin_token = watch::Sender::new(config.admin_token()?);
        let listen_key = config
            .admin
            .as_ref()
            .map(|admin| ListenKey::new(Protocol::Tcp, admin.listen, "[admin]"));
        let admin = listen_key
            .map(|listen_key| BoundSockets::new(&handover.binder, listen_key, 1))
            .transpose()
            .context("[admin]")?;
        let recorder = Recorder::start(has_store.then(|| FlowStore::new(&config.node.state_dir)))?;
        recorder.configure(config.records.load()?);
        let state_dir = control.is_some().then(|| config.node.state_dir.clone());
        let shield_handover = std::mem::take(&mut handover.shield);
        let shield = Shield::load(
            membership.name.clone(),
            &config.shield,
            state_dir.as_ref(),
            shield_handover,
        )
        .await?;
        let on_record = {
            let recorder = recorder.clone();
            let log = log.clone();
            let shield = shield.clone();
            move |record| {
                shield.on_flow_closed(&record);
                log.record(recorder.record(record));
            }
        };
        handover.authority = sandbox.ca.clone().map(|ca| ca as _);
        let (node, joining) = Node::start(&config, membership, handover, shield, on_record).await?;
        let mesh = node.router.mesh.clone();
        let link_store = supervisor.clone().map(|client| client as _);
        node.shield
            .start(ShieldContext { mesh, recorder: recorder.clone(), link_store, state_dir })
            .await?;
        let worker = Arc::new(Worker {
            node,
            log,
            recorder,
            share_with: config.records.share_with.into(),
            admin_address: admin.as_ref().map(|bound| bound.address),
            admin_token,
            sources: ConfigSources { file: file_config, revision: revision.clone() }.into(),
            etcd,
            fleet: watch::Sender::default(),
            sandbox,
            reloads_applied: AtomicU64::new(0),
            reloads_refused: AtomicU64::new(0),
            file,
            state_dir: config.node.state_dir.clone(),
            startup_settings,
            settings: config.node.into(),
            deadline: StopDeadline::default(),
            supervisor,
        });
        crate::tail::serve_peers(&worker);
        let mut servers = JoinSet::new();
        if let Some(bound) = admin {
            info!("the dashboard is at http://{}/", bound.address);
            servers.spawn(admin::start(bound, worker.clone())?);
        }
        if let Some(socket) = control {
            servers.spawn(follow_fleet(&worker, revision).await);
            servers.spawn(control::serve(socket, worker.clone()));
            forward_unknown_cancels(&worker);
        }
        Ok(StartedWorker { worker, joining, servers, signals })
    }
}

/// Passes a PostgreSQL cancel request that matches no session here to the draining workers.
fn forward_unknown_cancels(worker: &Worker) {
    let state_dir: Arc<Path> = worker.state_dir.as_path().into();
    worker.node.pools.set_cancel_fallback(Box::new(move |token| {
        let state_dir = state_dir.clone();
        let request = control::ControlRequest::Cancel { token };
        Box::pin(async move {
            let replies =
                control::call_others::<Option<_>>(&state_dir, std::process::id(), &request);
            replies.await.into_iter().flatten().next()
        })
    }));
}

/// Restores the last good revision. The returned task follows etcd for as long as the worker
/// serves.
async fn follow_fleet(
    worker: &Arc<Worker>,
    running: Option<Revision>,
) -> impl Future<Output = ()> + use<> {
    let name = worker.node.registry.node.clone();
    let etcd = worker.etcd.subscribe();
    let mut phase = worker.node.phase.subscribe();
    let mut follower = Follower::new(
        FleetRunner(worker.clone()),
        name,
        &worker.state_dir,
        running,
        worker.fleet.clone(),
    );
    let settings = etcd.borrow().clone();
    if let Some(settings) = settings {
        follower.restore(&settings).await;
    }
    async move {
        tokio::select! {
            biased;
            _ = phase.wait_for(|&phase| phase != NodePhase::Serving) => {}
            () = follower.run(etcd) => {}
        }
    }
}

impl StartedWorker {
    /// Serves until the worker is stopped or has drained.
    pub async fn run(self) -> Result<()> {
        self.run_until(pending()).await
    }

    /// Serves as [`Self::run`] does, but also stops at once when `end` completes.
    pub async fn run_until(self, end: impl Future<Output = ()>) -> Result<()> {
        let mut end = std::pin::pin!(end);
        let Self { worker, joining, mut servers, mut signals } = self;
        let _ca_monitor =
            worker.sandbox.ca.clone().map(|ca| ca.watch(worker.clone())).transpose()?;
        let mut joined = std::pin::pin!(async {
            if let Some(joining) = joining {
                worker.node.join(joining).await?;
            }
            pending().await
        });
        // The first of these tasks to finish ends the worker.
        let mut drains = JoinSet::new();
        drains.spawn(worker.clone().drain_on_request());
        let outcome = loop {
            let command = tokio::select! {
                failure = &mut joined => break failure,
                () = &mut end => break Ok(()),
                Some(_) = drains.join_next() => break Ok(()),
                Some(_) = servers.join_next() => continue,
                Some(command) = async { Some(worker.supervisor.as_ref()?.next_command().await) } => command,
                action = signals.next() => match action {
                    SignalAction::Drain => WorkerCommand::Drain,
                    SignalAction::Stop => WorkerCommand::Stop,
                    SignalAction::Reload => WorkerCommand::Reload,
                    SignalAction::Upgrade => {
                        let worker = worker.clone();
                        servers.spawn(async move {
                            if let Err(why) = worker.upgrade().await {
                                error!("{why:#}");
                            }
                        });
                        continue;
                    }
                },
            };
            let worker = worker.clone();
            match command {
                WorkerCommand::Stop => break Ok(()),
                WorkerCommand::Drain => worker.stop_within(worker.settings.lock().stop_timeout()),
                WorkerCommand::Retire => _ = drains.spawn(worker.retire()),
                WorkerCommand::Reload => {
                    _ = servers.spawn(async move { _ = worker.reload().await })
                }
                WorkerCommand::Upgraded { outcome } => {
                    if let Some(supervisor) = &worker.supervisor {
                        supervisor.on_upgraded(outcome);
                    }
                }
            }
        };
        worker.node.stop().await;
        worker.recorder.close().await;
        if *worker.node.phase.borrow() == NodePhase::Retired {
            info!("worker {} has drained", std::process::id())
        } else {
            info!("stopped")
        }
        outcome
    }
}

impl Worker {
    pub async fn status(&self) -> Status {
        let fleet = self.etcd.borrow().is_some().then(|| self.fleet.borrow().clone());
        let mut status = Status {
            fleet,
            sandbox: self.sandbox.report.clone(),
            records: self.recorder.status(),
            shield: self.node.shield.status(),
            ..self.node.status().await
        };
        if self.deadline.is_set() {
            status.mark_stopping();
        }
        status
    }

    /// Asks for a new worker. Returns once that serves and this one has stopped accepting flows.
    pub async fn upgrade(&self) -> Result<Upgraded> {
        let supervisor = self
            .supervisor
            .as_ref()
            .context("only a node that `farspan run` started can be upgraded")?;
        self.node.ensure_serving()?;
        let upgraded = supervisor.upgrade().await?;
        let _ = self.node.phase.subscribe().wait_for(|&phase| phase == NodePhase::Retired).await;
        Ok(upgraded)
    }
}
