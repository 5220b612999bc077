//! `farspan run`: a process that keeps the listening sockets, the state folder and its process ID,
//! and carries no flow. One worker serves. Another takes its place only once it has said that it
//! is ready; the one before then drains.

mod child;
mod file_broker;
mod link;
mod protocol;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use child::{FdStore, ProcessEvent, WorkerProcess};
use farspan_net::SocketStore;
use farspan_sys::systemd::{Notification, notify};
use file_broker::FileBroker;
pub use link::SupervisorClient;
use parking_lot::Mutex;
use protocol::WorkerInit;
pub use protocol::{Upgraded, WorkerCommand, WorkerEvent, failure};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{error, info, warn};

use crate::config::Config;
use crate::settings;
use crate::settings::FixedSettings;
use crate::signals::{SignalAction, Signals};
use crate::state_folder::StateDir;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long workers that were told to stop have, before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker that crashes sooner than this is not replaced at once.
const RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_DRAINING: usize = 64;
const BUSY: &str = "an upgrade is already under way";

struct Supervisor {
    program: PathBuf,
    arguments: Vec<OsString>,
    state_dir: StateDir,
    fd_store: Arc<Mutex<FdStore>>,
    file_broker: FileBroker,
    fixed: FixedSettings,
    run_id: u64,
    /// Of the latest worker that was started. Peers may have met even one that failed.
    generation: u64,
    serving: Option<(WorkerProcess, Instant)>,
    starting: Option<StartingWorker>,
    draining: Vec<WorkerProcess>,
    /// A worker that crashed. Its sockets are kept for its replacement.
    crashed: Option<u32>,
    is_stopping: bool,
    events: mpsc::Sender<(u32, ProcessEvent)>,
}

struct StartingWorker {
    child: WorkerProcess,
    deadline: Instant,
    /// Whether the serving worker waits for the outcome.
    was_requested: bool,
    /// Whether there has been a reload since it may have read the file.
    is_stale: bool,
}

/// Runs workers with `arguments` until the last has ended.
pub async fn supervise(file: &Path, config: &Config, arguments: Vec<OsString>) -> Result<()> {
    let sockets = SocketStore::activated().context("cannot use the sockets from systemd")?;
    // Signals keep their usual effect while this waits for a node that is stopping.
    let state_dir = StateDir::lock(Some(file), config).await?;
    let mut signals = Signals::watch(true)?;
    let (events, mut inbox) = mpsc::channel(64);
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
        let deadline = supervisor
            .starting
            .as_ref()
            .map(|starting| starting.deadline)
            .into_iter()
            .chain(kill_at)
            .min();
        tokio::select! {
            biased;
            asked = signals.next() => match asked {
                SignalAction::Reload => supervisor.reload().await,
                SignalAction::Upgrade => supervisor.upgrade(false).await,
                SignalAction::Drain => supervisor.stop(WorkerCommand::Drain).await,
                SignalAction::Stop => {
                    kill_at = kill_at.or(Some(Instant::now() + STOP_TIMEOUT));
                    supervisor.stop(WorkerCommand::Stop).await;
                }
            },
            Some((pid, news)) = inbox.recv() => supervisor.handle_event(pid, news).await?,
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
        let serving = self.serving.iter_mut().map(|(child, _)| child);
        let starting = self.starting.iter_mut().map(|it| &mut it.child);
        serving.chain(starting).chain(&mut self.draining)
    }

    fn start_worker(&mut self, was_requested: bool) -> Result<()> {
        let (elders, inlets) =
            self.children().map(|child| (child.generation, child.packet_socket.clone())).unzip();
        self.generation += 1;
        let welcome = WorkerInit {
            run: self.run_id,
            generation: self.generation,
            elders,
            fixed: self.fixed.clone(),
        };
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_remove("NOTIFY_SOCKET");
        let child = WorkerProcess::spawn(
            command,
            welcome,
            inlets,
            self.fd_store.clone(),
            self.file_broker.clone(),
            self.events.clone(),
        );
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
        if let Some((child, _)) = self.serving.as_mut().filter(|_| !self.is_stopping) {
            notify(Notification::Reloading);
            child.send(&WorkerCommand::Reload).await;
        }
    }

    async fn upgrade(&mut self, was_asked: bool) {
        let started = if self.is_stopping {
            Err(anyhow!("the node is stopping"))
        } else if self.starting.is_some() {
            Err(anyhow!(BUSY))
        } else if self.draining.len() >= MAX_DRAINING {
            Err(anyhow!(
                "{MAX_DRAINING} earlier workers still drain; `farspan flows` shows what holds them"
            ))
        } else {
            self.start_worker(was_asked)
        };
        if let Err(why) = started {
            self.refuse_upgrade(why, was_asked).await;
        }
    }

    async fn stop(&mut self, order: WorkerCommand) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            notify(Notification::Stopping);
        }
        for child in self.children() {
            child.send(&order).await;
        }
    }

    async fn handle_event(&mut self, pid: u32, news: ProcessEvent) -> Result<()> {
        let is_starting = self.starting.as_ref().is_some_and(|starting| starting.child.pid == pid);
        let is_serving = self.serving.as_ref().is_some_and(|(child, _)| child.pid == pid);
        match news {
            ProcessEvent::Message(WorkerEvent::Ready { version }) if is_starting => {
                self.promote(version).await?
            }
            ProcessEvent::Message(WorkerEvent::Failed { why, is_configuration }) if is_starting => {
                self.abort_start(failure(why, is_configuration)).await?;
            }
            ProcessEvent::Message(WorkerEvent::Failed { why, .. }) if is_serving => {
                return Err(anyhow!(why));
            }
            ProcessEvent::Message(WorkerEvent::WantsUpgrade) if is_serving => {
                self.upgrade(true).await
            }
            ProcessEvent::Message(WorkerEvent::Draining) if is_serving => {
                // Not STOPPING=1, from which systemd would count its own, shorter, timeout.
                notify(Notification::Status("draining"));
                self.is_stopping = true;
                if let Some(StartingWorker { was_requested, .. }) = self.starting.take() {
                    self.refuse_upgrade(anyhow!("the node is stopping"), was_requested).await;
                }
            }
            ProcessEvent::Message(WorkerEvent::Reloaded) if !self.is_stopping => {
                self.starting.iter_mut().for_each(|starting| starting.is_stale = true);
                notify(Notification::Ready)
            }
            ProcessEvent::Message(_) => {}
            ProcessEvent::Exited(status) => {
                let status = status?;
                self.state_dir.remove_socket(pid);
                self.draining.retain(|child| child.pid != pid);
                if is_serving && !status.success() && !self.is_stopping {
                    error!("worker {pid} has ended ({status}); starting another");
                    return self.replace_crashed(pid).await;
                }
                self.fd_store.lock().sockets.release_all(pid);
                if is_starting {
                    self.abort_start(anyhow!(
                        "{} ended before it was ready ({status})",
                        self.program.display()
                    ))
                    .await?;
                } else if is_serving {
                    // A worker that stops in order waits for the others, so their time is up.
                    self.serving = None;
                    self.stop(if status.success() {
                        WorkerCommand::Stop
                    } else {
                        WorkerCommand::Drain
                    })
                    .await;
                }
            }
        }
        Ok(())
    }

    /// The starting worker serves.
    async fn promote(&mut self, version: String) -> Result<()> {
        let Some(pid) = self.starting.as_ref().map(|starting| starting.child.pid) else {
            return Ok(());
        };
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

        if let Some((mut previous, _)) = self.serving.replace((child, Instant::now())) {
            info!(
                "upgraded to farspan {version}: worker {pid} serves, and worker {} drains",
                previous.pid
            );
            previous.send(&WorkerCommand::Retire).await;
            if was_requested {
                previous
                    .send(&WorkerCommand::Upgraded { outcome: Ok(Upgraded { pid, version }) })
                    .await;
            }
            self.draining.push(previous);
        }
        let depot = &mut self.fd_store.lock().sockets;
        self.crashed.take().inspect(|&crashed| depot.release_all(crashed));
        depot.unused_activated().for_each(|address| {
            warn!("systemd passed a socket on {address}, where no service listens")
        });
        notify(Notification::Ready);
        Ok(())
    }

    /// Kills the starting worker. If it was the first, that is the end of the node.
    async fn abort_start(&mut self, why: anyhow::Error) -> Result<()> {
        let was_asked = self.starting.take().is_some_and(|starting| starting.was_requested);
        match self.serving {
            Some(_) => self.refuse_upgrade(why, was_asked).await,
            None if self.is_stopping => {}
            // Clients wait in the backlog, and earlier workers drain on, until the file is mended.
            None if self.crashed.is_some() => {
                error!("cannot replace the worker, still trying: {why:#}");
                sleep_until(Instant::now() + RESTART_DELAY).await;
                self.start_worker(false)?;
            }
            None => return Err(why),
        }
        Ok(())
    }

    async fn refuse_upgrade(&mut self, why: anyhow::Error, was_asked: bool) {
        let why = format!("did not upgrade, and the running worker carries on: {why:#}");
        error!("{why}");
        if let Some((child, _)) = self.serving.as_mut().filter(|_| was_asked) {
            child.send(&WorkerCommand::Upgraded { outcome: Err(why) }).await;
        }
    }

    async fn replace_crashed(&mut self, pid: u32) -> Result<()> {
        self.crashed = Some(pid);
        if let Some((_, since)) = self.serving.take() {
            sleep_until(since + RESTART_DELAY).await;
        }
        if self.starting.is_some() {
            return Ok(());
        }
        if self.draining.is_empty() {
            // Peers then drop the dead worker's trunks at once.
            self.run_id = fastrand::u64(..);
        }
        self.start_worker(false)
    }
}

/// Where the binary is to be found from now on: by the path that it was run by, whose links an
/// installer may point elsewhere.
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

/// If the other side does not take it, it has gone or is stopped, which is noticed in other ways.
async fn send_line(lines: &mut OwnedWriteHalf, message: &impl serde::Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = timeout(Duration::from_secs(1), lines.write_all((line + "\n").as_bytes())).await;
    }
}
