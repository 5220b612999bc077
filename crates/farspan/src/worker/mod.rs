//! The life of the process that carries the flows: its signals, its orders, reloads and its end.

mod rejoin;
mod reload;
mod stop;

use std::future::pending;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use farspan_config::{Etcd, Plan};
use farspan_fleet::{Follower, Revision, Standing};
use farspan_model::NodeName;
use farspan_model::Protocol;
use farspan_records::Recorder;
use farspan_records::store::Store;
use farspan_shield::{Setup, Shield};
use farspan_transport::{Bound, Spot};
use parking_lot::Mutex;
use reload::{Follows, Sources, merge};
pub use reload::{Reloaded, merge_last_good};
use stop::Deadline;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{error, info};

use crate::confinement::Confinement;
use crate::control;
use crate::logging::FlowLog;
use crate::membership::Membership;
use crate::node::{Inheritance, Joining, Node, Phase};
use crate::signals::{Asked, Signals};
use crate::state_folder::ControlSocket;
use crate::status::Status;
use crate::supervisor::{Link, Order, Upgraded};
use crate::wiring::{admin_token, fleet_settings, records_settings};
use crate::{admin, settings};

pub struct Worker {
    pub node: Arc<Node>,
    pub log: FlowLog,
    pub recorder: Arc<Recorder>,
    pub share_with: Mutex<Option<Vec<NodeName>>>,
    pub admin_address: Option<SocketAddr>,
    pub admin_token: watch::Sender<Option<String>>,
    pub reloads_applied: AtomicU64,
    pub reloads_refused: AtomicU64,
    /// Held through each change of them.
    sources: tokio::sync::Mutex<Sources>,
    etcd: watch::Sender<Option<Etcd>>,
    fleet: watch::Sender<Standing>,
    confinement: Confinement,
    /// What `reload` reads.
    file: Option<PathBuf>,
    pub state_dir: PathBuf,
    /// What it was started with, and a reload cannot change.
    fixed: [settings::Settings; 2],
    /// `[node]`, as it is in force.
    pub settings: Mutex<farspan_config::Node>,
    deadline: Deadline,
    supervisor: Option<Arc<Link>>,
}

/// What to run, and under what.
pub struct Launch {
    pub plan: Plan,
    /// One that it must start with. Otherwise it tries the last good one once it runs.
    pub revision: Option<Revision>,
    pub confinement: Confinement,
    pub membership: Membership,
    pub file: Option<PathBuf>,
    /// `forward --threads`, which overrides the plan's.
    pub threads: Option<usize>,
    /// Without it, no command can reach the worker.
    pub control: Option<ControlSocket>,
    pub inheritance: Inheritance,
    pub has_store: bool,
    pub supervisor: Option<Arc<Link>>,
}

/// A worker that serves, and has yet to heed its signals and orders.
pub struct Started {
    pub worker: Arc<Worker>,
    joining: Option<Joining>,
    servers: JoinSet<()>,
    signals: Signals,
}

impl Launch {
    /// With no file, supervisor, control socket or store.
    pub fn bare(membership: Membership, plan: Plan) -> Self {
        Self {
            plan,
            membership,
            revision: None,
            confinement: Confinement::default(),
            file: None,
            threads: None,
            control: None,
            inheritance: Inheritance::none(),
            has_store: false,
            supervisor: None,
        }
    }
    /// Takes no flow unless everything could be loaded and bound.
    pub async fn start(self, log: FlowLog) -> Result<Started> {
        let Self {
            plan: own,
            revision,
            confinement,
            membership,
            file,
            threads,
            control,
            mut inheritance,
            has_store,
            supervisor,
        } = self;
        let mut plan = merge(&own, revision.as_ref(), &membership.name)?;
        let etcd = watch::Sender::new(fleet_settings(&plan)?);
        let signals = Signals::watch(file.is_some())?;
        let fixed = [settings::until_restart(&plan), settings::until_upgrade(&plan, &membership)];
        plan.node.threads = threads.unwrap_or(plan.node.threads);
        let admin_token = watch::Sender::new(admin_token(&plan)?);
        let spot =
            plan.admin.as_ref().map(|admin| Spot::new(Protocol::Tcp, admin.listen, "[admin]"));
        let admin = spot
            .map(|spot| Bound::new(&inheritance.binder, spot, 1))
            .transpose()
            .context("[admin]")?;
        let recorder = Recorder::start(has_store.then(|| Store::within(&plan.node.state_dir)))?;
        recorder.configure(records_settings(&plan)?);
        let (folder, legacy) = (
            control.is_some().then(|| plan.node.state_dir.clone()),
            std::mem::take(&mut inheritance.shield),
        );
        let shield =
            Shield::load(membership.name.clone(), &plan.shield, folder.as_ref(), legacy).await?;
        let record = {
            let (recorder, log, shield) = (recorder.clone(), log.clone(), shield.clone());
            move |record| {
                shield.note(&record);
                log.record(recorder.record(record));
            }
        };
        inheritance.authority = confinement.ca.clone().map(|ca| ca as _);
        let (node, joining) = Node::start(&plan, membership, inheritance, shield, record).await?;
        let (mesh, locker) = (node.router.mesh.clone(), supervisor.clone().map(|link| link as _));
        node.shield.start(Setup { mesh, recorder: recorder.clone(), locker, folder }).await?;
        let (reloads_applied, reloads_refused) = Default::default();
        let worker = Arc::new(Worker {
            node,
            log,
            recorder,
            share_with: plan.records.share_with.into(),
            admin_address: admin.as_ref().map(|bound| bound.address),
            admin_token,
            sources: Sources { file: own, revision: revision.clone() }.into(),
            etcd,
            fleet: watch::Sender::default(),
            confinement,
            reloads_applied,
            reloads_refused,
            file,
            state_dir: plan.node.state_dir.clone(),
            fixed,
            settings: plan.node.into(),
            deadline: Deadline::default(),
            supervisor,
        });
        crate::tail::share(&worker);
        let mut servers = JoinSet::new();
        if let Some(bound) = admin {
            info!("the dashboard is at http://{}/", bound.address);
            servers.spawn(admin::start(bound, worker.clone())?);
        }
        if let Some(socket) = control {
            servers.spawn(follow_fleet(&worker, revision).await);
            servers.spawn(control::serve(socket, worker.clone()));
            let folder: Arc<Path> = worker.state_dir.as_path().into();
            worker.node.pools.set_elders(Box::new(move |token| {
                let (folder, request) = (folder.clone(), control::Request::Cancel { token });
                Box::pin(async move {
                    control::ask_others::<Option<_>>(&folder, std::process::id(), &request)
                        .await
                        .into_iter()
                        .flatten()
                        .next()
                })
            }));
        }
        Ok(Started { worker, joining, servers, signals })
    }
}

/// Runs the last good revision, and returns what follows etcd for as long as the worker serves.
async fn follow_fleet(
    worker: &Arc<Worker>,
    running: Option<Revision>,
) -> impl Future<Output = ()> + use<> {
    let (name, etcd, mut phase) =
        (worker.node.ledger.node.clone(), worker.etcd.subscribe(), worker.node.phase.subscribe());
    let mut follower = Follower::new(
        Follows(worker.clone()),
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
            _ = phase.wait_for(|&phase| phase != Phase::Serving) => {}
            () = follower.run(etcd) => {}
        }
    }
}

impl Started {
    /// Serves until it is stopped or has drained.
    pub async fn run(self) -> Result<()> {
        self.run_until(pending()).await
    }

    /// As [`Self::run`], but it also stops at once when `end` completes.
    pub async fn run_until(self, end: impl Future<Output = ()>) -> Result<()> {
        let mut end = std::pin::pin!(end);
        let Self { worker, joining, mut servers, mut signals } = self;
        let _ca = worker.confinement.ca.clone().map(|ca| ca.watch(worker.clone())).transpose()?;
        let mut joined = std::pin::pin!(async {
            if let Some(joining) = joining {
                worker.node.join(joining).await?;
            }
            pending().await
        });
        // The first of these to finish ends the worker.
        let mut endings = JoinSet::new();
        endings.spawn(worker.clone().drain_when_asked());
        let outcome = loop {
            let order = tokio::select! {
                failure = &mut joined => break failure,
                () = &mut end => break Ok(()),
                Some(_) = endings.join_next() => break Ok(()),
                Some(_) = servers.join_next() => continue,
                Some(order) = async { Some(worker.supervisor.as_ref()?.next_order().await) } => order,
                asked = signals.next() => match asked {
                    Asked::Drain => Order::Drain,
                    Asked::Stop => Order::Stop,
                    Asked::Reload => Order::Reload,
                    Asked::Upgrade => {
                        let own = worker.clone();
                        servers.spawn(async move { _ = own.upgrade().await.inspect_err(|why| error!("{why:#}")) });
                        continue;
                    }
                },
            };
            let own = worker.clone();
            match order {
                Order::Stop => break Ok(()),
                Order::Drain => worker.stop_within(worker.settings.lock().stop_timeout()),
                Order::Retire => _ = endings.spawn(own.retire()),
                Order::Reload => _ = servers.spawn(async move { _ = own.reload().await }),
                Order::Upgraded { outcome } => {
                    _ = worker.supervisor.as_ref().map(|link| link.on_upgraded(outcome))
                }
            }
        };
        worker.node.stop().await;
        worker.recorder.close().await;
        if *worker.node.phase.borrow() == Phase::Retired {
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
            sandbox: self.confinement.report.clone(),
            records: self.recorder.status(),
            shield: self.node.shield.report(),
            ..self.node.status().await
        };
        if self.deadline.is_set() {
            status.mark_stopping();
        }
        status
    }

    /// Returns once a new worker serves, and this one has stopped taking flows.
    pub async fn upgrade(&self) -> Result<Upgraded> {
        let supervisor = self
            .supervisor
            .as_ref()
            .context("only a node that `farspan run` started can be upgraded")?;
        self.node.ensure_serving()?;
        let upgraded = supervisor.upgrade().await?;
        let _ = self.node.phase.subscribe().wait_for(|&phase| phase == Phase::Retired).await;
        Ok(upgraded)
    }
}
