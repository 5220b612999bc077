//! The life of the process that carries the flows: its signals, its orders, reloads and its end.

use std::future::pending;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farspan_config::Plan;
use farspan_model::NodeName;
use farspan_model::Protocol;
use farspan_records::store::{Bounds, Store};
use farspan_records::{ClickHouse, Recorder};
use farspan_shield::{Setup, Shield};
use farspan_transport::{Bound, Spot};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{error, info};

use crate::control::{self, Request};
use crate::logging::FlowLog;
use crate::membership::Membership;
use crate::node::{Inheritance, Joining, Node, Phase};
use crate::output::plural;
use crate::signals::{Asked, Signals};
use crate::state_folder::ControlSocket;
use crate::status::Status;
use crate::supervisor::{Event, Link, Order, Upgraded};
use crate::{admin, settings};

pub struct Worker {
    pub node: Arc<Node>,
    pub log: FlowLog,
    pub recorder: Arc<Recorder>,
    pub share_with: Mutex<Option<Vec<NodeName>>>,
    pub admin_address: Option<SocketAddr>,
    pub admin_token: Mutex<Option<String>>,
    pub reloads_applied: AtomicU64,
    pub reloads_refused: AtomicU64,
    /// What `reload` reads.
    file: Option<PathBuf>,
    state_dir: PathBuf,
    /// What it was started with, and a reload cannot change.
    fixed: [settings::Settings; 2],
    drain_timeout: Mutex<Duration>,
    supervisor: Option<Arc<Link>>,
}

/// What to run, and under what.
pub struct Launch {
    pub plan: Plan,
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

/// The outcome of a reload. Its JSON form is public.
#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    pub file: String,
    pub services: usize,
    /// Open flows that the new rules forbade.
    pub closed: usize,
}

impl Launch {
    /// With no file, supervisor, control socket or store.
    pub fn bare(membership: Membership, plan: Plan) -> Self {
        Self {
            plan,
            membership,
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
            mut plan,
            membership,
            file,
            threads,
            control,
            mut inheritance,
            has_store,
            supervisor,
        } = self;
        let signals = Signals::watch(file.is_some())?;
        let fixed = [settings::until_restart(&plan), settings::until_upgrade(&plan, &membership)];
        plan.node.threads = threads.unwrap_or(plan.node.threads);
        let admin_token = admin_token(&plan)?.into();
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
        let (node, joining) = Node::start(&plan, membership, inheritance, shield, record).await?;
        let (mesh, locker) = (node.router.mesh.clone(), supervisor.clone().map(|link| link as _));
        node.shield.start(Setup { mesh, recorder: recorder.clone(), locker, folder }).await?;
        let (reloads_applied, reloads_refused) = Default::default();
        let (state_dir, drain_timeout) = (plan.node.state_dir, plan.node.drain_timeout.into());
        let worker = Arc::new(Worker {
            node,
            log,
            recorder,
            share_with: plan.records.share_with.into(),
            admin_address: admin.as_ref().map(|bound| bound.address),
            admin_token,
            reloads_applied,
            reloads_refused,
            file,
            state_dir,
            fixed,
            drain_timeout,
            supervisor,
        });
        crate::tail::share(&worker);
        let mut servers = JoinSet::new();
        if let Some(bound) = admin {
            info!("the dashboard is at http://{}/", bound.address);
            servers.spawn(admin::start(bound, worker.clone())?);
        }
        if let Some(socket) = control {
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

impl Started {
    /// Serves until it is stopped or has drained.
    pub async fn run(self) -> Result<()> {
        let Self { worker, joining, mut servers, mut signals } = self;
        let mut joined = std::pin::pin!(async {
            if let Some(joining) = joining {
                worker.node.join(joining).await?;
            }
            pending().await
        });
        // The first of these to finish ends the worker.
        let (mut endings, mut is_draining) = (JoinSet::new(), false);
        let outcome = loop {
            let order = tokio::select! {
                failure = &mut joined => break failure,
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
            let (own, patience) = (worker.clone(), *worker.drain_timeout.lock());
            match order {
                Order::Stop => break Ok(()),
                // A service manager may signal the supervisor and the worker alike.
                Order::Drain if std::mem::replace(&mut is_draining, true) => {}
                Order::Drain => {
                    _ = endings.spawn(timeout(patience, async move { own.node.drain().await }))
                }
                Order::Retire => {
                    _ = endings.spawn(timeout(patience, async move { own.node.retire().await }))
                }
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
        Status {
            records: self.recorder.status(),
            shield: self.node.shield.report(),
            ..self.node.status().await
        }
    }
    /// Puts the file in force as it now is, or changes nothing. Either way it logs the outcome.
    pub async fn reload(&self) -> Result<Reloaded> {
        self.node.ensure_serving()?;
        let outcome = self.try_reload().await.context("refused to reload, and changed nothing");
        match &outcome {
            Ok(reloaded) => info!("{reloaded}"),
            Err(why) => error!("{why:#}"),
        }
        if outcome.is_ok() { &self.reloads_applied } else { &self.reloads_refused }
            .fetch_add(1, Relaxed);
        if let Some(supervisor) = &self.supervisor {
            supervisor.tell(&Event::Reloaded).await;
        }
        outcome
    }

    /// Closes the flows that the file now forbids, and returns how many.
    pub async fn enforce(&self) -> Result<usize> {
        let unread = |why: &_| {
            error!(
                "worker {} keeps its flows, since it cannot read the file: {why:#}",
                std::process::id()
            )
        };
        let plan = self.load().inspect_err(unread)?.1;
        self.share_with.lock().clone_from(&plan.records.share_with);
        match records_settings(&plan) {
            Ok(settings) => self.recorder.configure(settings),
            Err(why) => {
                error!("worker {} keeps its settings for records: {why:#}", std::process::id())
            }
        }
        match self.node.shield.prepare(&plan.shield).await {
            Ok(shield) => self.node.shield.commit(shield),
            Err(why) => {
                error!("worker {} keeps its settings for the shield: {why:#}", std::process::id())
            }
        }
        self.node.enforce(&plan).await.inspect_err(unread)
    }

    /// Has the workers that drain do so.
    pub async fn enforce_elsewhere(&self) -> usize {
        control::ask_others::<usize>(&self.state_dir, std::process::id(), &Request::Enforce)
            .await
            .iter()
            .sum()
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

    async fn try_reload(&self) -> Result<Reloaded> {
        let (file, plan) = self.load()?;
        let membership = Membership::to_run(file, &plan)?;
        let now = [settings::until_restart(&plan), settings::until_upgrade(&plan, &membership)];
        let remedies = ["a restart", "`farspan upgrade` or a restart"];
        let changes = self
            .fixed
            .iter()
            .zip(&now)
            .zip(remedies)
            .filter_map(|((then, now), remedy)| settings::difference(then, now, remedy));
        if let changes @ [_, ..] = &changes.collect::<Vec<_>>()[..] {
            bail!("{}", changes.join("; "));
        }
        let (token, records) = (admin_token(&plan)?, records_settings(&plan)?);
        let shield = self.node.shield.prepare(&plan.shield).await?;
        let closed = self.node.apply(&plan).await?;
        self.node.shield.commit(shield);
        self.recorder.configure(records);
        self.share_with.lock().clone_from(&plan.records.share_with);
        (*self.admin_token.lock(), *self.drain_timeout.lock()) = (token, plan.node.drain_timeout);

        Ok(Reloaded {
            file: file.display().to_string(),
            services: plan.services.len(),
            closed: closed + self.enforce_elsewhere().await,
        })
    }

    fn load(&self) -> Result<(&PathBuf, Plan)> {
        let file = self.file.as_ref().context("this node was started with no file")?;
        let plan = farspan_config::load(file)?;
        ensure!(!plan.is_empty, "{} is empty", file.display());
        Ok((file, plan))
    }
}

impl std::fmt::Display for Reloaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { file, services, closed } = self;
        write!(f, "reloaded {file}, with {services} service{}", plural(*services as u64))?;
        match closed {
            0 => Ok(()),
            _ => write!(f, "; closed {closed} flow{} that it forbids", plural(*closed as u64)),
        }
    }
}

pub fn admin_token(plan: &Plan) -> Result<Option<String>> {
    Ok(plan.admin.as_ref().map(farspan_config::Admin::token).transpose()?.flatten())
}

pub fn records_settings(plan: &Plan) -> Result<farspan_records::Settings> {
    let farspan_config::Records { is_stored, retention, max_disk, clients, clickhouse, .. } =
        &plan.records;
    let clickhouse = clickhouse.as_ref().map(
        |farspan_config::ClickHouse { url, database, user, secret, ca }| {
            let secret = secret
                .as_ref()
                .map(|secret| secret.reveal("`secret` of `clickhouse`", str::parse::<String>))
                .transpose()?;
            let server =
                ClickHouse::new(url, database, user.as_deref(), secret.as_deref(), ca.as_deref());
            server.map_err(|error| {
                farspan_config::ConfigError::new(format!("`clickhouse` in [records]: {error:#}"))
            })
        },
    );
    let bounds = is_stored.then_some(Bounds { retention: *retention, max_disk: *max_disk });
    Ok(farspan_records::Settings { bounds, clients: *clients, clickhouse: clickhouse.transpose()? })
}
