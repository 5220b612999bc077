//! The supervisor, which is the process that `farspan run` starts. It holds the listening sockets
//! and the state folder, keeps its process ID across upgrades, and carries no flows.
//!
//! One worker serves at a time. A new worker takes over only after it has reported that it is
//! ready, and the old one then drains.

mod client;
mod file_broker;
mod protocol;
mod requests;
mod worker_process;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
pub use client::SupervisorClient;
use farspan_net::SocketStore;
use farspan_sys::systemd::{Notification, notify};
use file_broker::FileBroker;
use parking_lot::Mutex;
use protocol::WorkerInit;
pub use protocol::{Upgraded, WorkerCommand, WorkerEvent, startup_error};
use requests::{FdStore, WorkerResources};
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tracing::{error, info, warn};
use worker_process::{ProcessEvent, WorkerProcess};

use crate::config::Config;
use crate::settings;
use crate::settings::FixedSettings;
use crate::signals::{SignalAction, Signals};
use crate::state_dir::StateDir;

/// How long a new worker has to report that it is ready.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the workers have to obey a stop command before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time between the start of a worker that crashes and the start of its replacement.
const RESTART_DELAY: Duration = Duration::from_secs(1);
/// An upgrade is refused while this many workers drain.
const MAX_DRAINING: usize = 64;
/// When the queue of events is full, the tasks that watch the workers wait.
const EVENT_QUEUE: usize = 64;
const BUSY: &str = "an upgrade is already under way";

struct Supervisor {
    program: PathBuf,
    arguments: Vec<OsString>,
    state_dir: StateDir,
    fd_store: Arc<Mutex<FdStore>>,
    file_broker: FileBroker,
    fixed: FixedSettings,
    run_id: u64,
    /// The generation of the newest worker. A failed worker uses one up, since peers may have seen
    /// it.
    generation: u64,
    serving: Option<ServingWorker>,
    starting: Option<StartingWorker>,
    draining: Vec<WorkerProcess>,
    /// The process ID of a worker that crashed. Its sockets stay open for its replacement.
    crashed: Option<u32>,
    is_stopping: bool,
    events: mpsc::Sender<ProcessEvent>,
}

struct ServingWorker {
    child: WorkerProcess,
    since: Instant,
}

struct StartingWorker {
    child: WorkerProcess,
    deadline: Instant,
    /// Whether the serving worker asked for this upgrade, and so waits for its outcome.
    was_requested: bool,
    /// Whether a reload has happened since this worker started, which it may have missed.
    is_stale: bool,
}

/// Runs this program with `arguments` as each worker, until the last worker has ended.
pub async fn supervise(file: &Path, config: &Config, arguments: Vec<OsString>) -> Result<()> {
    let sockets = SocketStore::activated().context("cannot use the sockets from systemd")?;
    // The lock comes first, so that signals still end this process while it waits for a node to
    // stop.
    let state_dir = StateDir::lock(Some(file), config).await?;
    let mut signals = Signals::watch(true)?;
    let (events, mut event_receiver) = mpsc::channel(EVENT_QUEUE);
    let mut supervisor = Supervisor {
        program: executable_path()?,
        arguments,
        state_dir,
        file_broker: FileBroker::new(
            file,
            &config.node.state_dir,
            crate::confinement::user(config)?,
        ),
        fd_store: Mutex::new(FdStore { sockets, named_fds: Default::default() }).into(),
        fixed: settings::until_restart(config),
        run_id: fastrand::u64(..),
        generation: 0,
        serving: None,
        starting: None,
        draining: Vec::new(),
        crashed: None,
        is_stopping: false,
        events,
    };
    supervisor.start_worker(false)?;
    let mut kill_at = None;
    while supervisor.children().next().is_some() {
        let start_deadline = supervisor.starting.as_ref().map(|starting| starting.deadline);
        let deadline = start_deadline.into_iter().chain(kill_at).min();
        tokio::select! {
            biased;
            action = signals.next() => match action {
                SignalAction::Reload => supervisor.reload().await,
                SignalAction::Upgrade => supervisor.upgrade(false).await,
                SignalAction::Drain => supervisor.stop(WorkerCommand::Drain).await,
                SignalAction::Stop => {
                    kill_at = kill_at.or(Some(Instant::now() + STOP_TIMEOUT));
                    supervisor.stop(WorkerCommand::Stop).await;
                }
            },
            Some(event) = event_receiver.recv() => match event {
                ProcessEvent::Message { pid, event } => supervisor.on_event(pid, event).await?,
                ProcessEvent::Exited { pid, status } => supervisor.on_exit(pid, status?).await?,
            },
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                ensure!(deadline != kill_at, "a worker did not stop, and was killed");
                supervisor.abort_start(anyhow!("it was not ready within {START_TIMEOUT:?}")).await?;
            }
        }
    }
    Ok(())
}

impl Supervisor {
    fn children(&mut self) -> impl Iterator<Item = &mut WorkerProcess> {
        let serving = self.serving.iter_mut().map(|serving| &mut serving.child);
        let starting = self.starting.iter_mut().map(|starting| &mut starting.child);
        serving.chain(starting).chain(&mut self.draining)
    }

    fn start_worker(&mut self, was_requested: bool) -> Result<()> {
        let (predecessors, packet_sockets) =
            self.children().map(|child| (child.generation, child.packet_socket.clone())).unzip();
        self.generation += 1;
        let resources = WorkerResources {
            init: WorkerInit {
                run: self.run_id,
                generation: self.generation,
                predecessors,
                fixed: self.fixed.clone(),
            },
            packet_sockets,
            fd_store: self.fd_store.clone(),
            file_broker: self.file_broker.clone(),
        };
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_remove("NOTIFY_SOCKET");
        let child = WorkerProcess::spawn(command, resources, self.events.clone());
        let child = child.with_context(|| format!("cannot run {}", self.program.display()))?;
        self.starting = Some(StartingWorker {
            child,
            deadline: Instant::now() + START_TIMEOUT,
            was_requested,
            is_stale: false,
        });
        Ok(())
    }

    async fn reload(&mut self) {
        self.starting.iter_mut().for_each(|starting| starting.is_stale = true);
        if let Some(ServingWorker { child, .. }) =
            self.serving.as_mut().filter(|_| !self.is_stopping)
        {
            notify(Notification::Reloading);
            child.send(&WorkerCommand::Reload).await;
        }
    }

    async fn upgrade(&mut self, was_requested: bool) {
        let started = if self.is_stopping {
            Err(anyhow!("the node is stopping"))
        } else if self.starting.is_some() {
            Err(anyhow!(BUSY))
        } else if self.draining.len() >= MAX_DRAINING {
            Err(anyhow!(
                "{MAX_DRAINING} earlier workers still drain; `farspan flows` shows what holds them"
            ))
        } else {
            self.start_worker(was_requested)
        };
        if let Err(why) = started {
            self.refuse_upgrade(why, was_requested).await;
        }
    }

    async fn stop(&mut self, command: WorkerCommand) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            notify(Notification::Stopping);
        }
        for child in self.children() {
            child.send(&command).await;
        }
    }

    fn is_starting(&self, pid: u32) -> bool {
        self.starting.as_ref().is_some_and(|starting| starting.child.pid == pid)
    }

    fn is_serving(&self, pid: u32) -> bool {
        self.serving.as_ref().is_some_and(|serving| serving.child.pid == pid)
    }

    async fn on_event(&mut self, pid: u32, event: WorkerEvent) -> Result<()> {
        match event {
            WorkerEvent::Ready { version } if self.is_starting(pid) => {
                self.promote(pid, version).await?
            }
            WorkerEvent::Failed { why, is_configuration } if self.is_starting(pid) => {
                self.abort_start(startup_error(why, is_configuration)).await?
            }
            WorkerEvent::Failed { why, .. } if self.is_serving(pid) => return Err(anyhow!(why)),
            WorkerEvent::WantsUpgrade if self.is_serving(pid) => self.upgrade(true).await,
            WorkerEvent::Draining if self.is_serving(pid) => {
                // STOPPING=1 would start systemd's own timeout, which is shorter than the drain.
                notify(Notification::Status("draining"));
                self.is_stopping = true;
                if let Some(StartingWorker { was_requested, .. }) = self.starting.take() {
                    self.refuse_upgrade(anyhow!("the node is stopping"), was_requested).await;
                }
            }
            WorkerEvent::Reloaded if !self.is_stopping => {
                self.starting.iter_mut().for_each(|starting| starting.is_stale = true);
                notify(Notification::Ready)
            }
            _ => {}
        }
        Ok(())
    }

    async fn on_exit(&mut self, pid: u32, status: ExitStatus) -> Result<()> {
        self.state_dir.remove_socket(pid);
        self.draining.retain(|child| child.pid != pid);
        if self.is_serving(pid) && !status.success() && !self.is_stopping {
            error!("worker {pid} has ended ({status}); starting another");
            return self.replace_crashed(pid).await;
        }
        self.fd_store.lock().sockets.release_all(pid);
        if self.is_starting(pid) {
            let why = anyhow!("{} ended before it was ready ({status})", self.program.display());
            self.abort_start(why).await?;
        } else if self.is_serving(pid) {
            self.serving = None;
            // A worker that exits cleanly has waited for the others already, so their time is up.
            let command = if status.success() { WorkerCommand::Stop } else { WorkerCommand::Drain };
            self.stop(command).await;
        }
        Ok(())
    }

    /// Makes the starting worker the serving one, and retires its predecessor.
    async fn promote(&mut self, pid: u32, version: String) -> Result<()> {
        if let Err(why) = self.state_dir.set_serving_worker(pid) {
            return self.abort_start(why).await;
        }
        let Some(StartingWorker { mut child, was_requested, is_stale, .. }) = self.starting.take()
        else {
            return Ok(());
        };
        if is_stale {
            child.send(&WorkerCommand::Reload).await;
        }

        let serving = ServingWorker { child, since: Instant::now() };
        if let Some(ServingWorker { child: mut previous, .. }) = self.serving.replace(serving) {
            info!(
                "upgraded to farspan {version}: worker {pid} serves, and worker {} drains",
                previous.pid
            );
            previous.send(&WorkerCommand::Retire).await;
            if was_requested {
                let outcome = Ok(Upgraded { pid, version });
                previous.send(&WorkerCommand::Upgraded { outcome }).await;
            }
            self.draining.push(previous);
        }
        let sockets = &mut self.fd_store.lock().sockets;
        if let Some(crashed) = self.crashed.take() {
            sockets.release_all(crashed);
        }
        for address in sockets.unused_activated() {
            warn!("systemd passed a socket on {address}, where no service listens");
        }
        notify(Notification::Ready);
        Ok(())
    }

    /// Kills the starting worker. If it is the first worker, the supervisor fails with `why`.
    async fn abort_start(&mut self, why: anyhow::Error) -> Result<()> {
        let was_requested = self.starting.take().is_some_and(|starting| starting.was_requested);
        match self.serving {
            Some(_) => self.refuse_upgrade(why, was_requested).await,
            None if self.is_stopping => {}
            // Until the configuration is fixed, clients wait in the backlog and older workers
            // drain.
            None if self.crashed.is_some() => {
                error!("cannot replace the worker, still trying: {why:#}");
                sleep_until(Instant::now() + RESTART_DELAY).await;
                self.start_worker(false)?;
            }
            None => return Err(why),
        }
        Ok(())
    }

    async fn refuse_upgrade(&mut self, why: anyhow::Error, was_requested: bool) {
        let why = format!("did not upgrade, and the running worker carries on: {why:#}");
        error!("{why}");
        if let Some(ServingWorker { child, .. }) = self.serving.as_mut().filter(|_| was_requested) {
            child.send(&WorkerCommand::Upgraded { outcome: Err(why) }).await;
        }
    }

    async fn replace_crashed(&mut self, pid: u32) -> Result<()> {
        self.crashed = Some(pid);
        if let Some(ServingWorker { since, .. }) = self.serving.take() {
            sleep_until(since + RESTART_DELAY).await;
        }
        if self.starting.is_some() {
            return Ok(());
        }
        if self.draining.is_empty() {
            // A new run ID makes peers drop the dead worker's trunks at once.
            self.run_id = fastrand::u64(..);
        }
        self.start_worker(false)
    }
}

/// Returns the path that this program was run by, without resolving links, because an installer may
/// point them at a new version.
pub fn executable_path() -> Result<PathBuf> {
    let real = std::env::current_exe().context("cannot find this program's file")?;
    let given = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let search = std::env::var_os("PATH").unwrap_or_default();
    let candidates = match given.parent() {
        Some(folder) if folder != Path::new("") => vec![given],
        _ => std::env::split_paths(&search).map(|folder| folder.join(&given)).collect(),
    };
    let found =
        candidates.into_iter().find(|path| path.canonicalize().is_ok_and(|path| path == real));
    Ok(std::path::absolute(found.unwrap_or(real))?)
}
