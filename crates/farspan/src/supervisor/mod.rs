//! `farspan run`: a process that keeps the listening sockets, the state folder and its process ID,
//! and carries no flow. One worker serves. Another takes its place only once it has said that it
//! is ready; the one before then drains.

mod child;
mod link;
mod porter;
mod protocol;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use child::{Child, Holdings, News};
use farspan_config::Plan;
use farspan_transport::Depot;
pub use link::Link;
use parking_lot::Mutex;
use porter::Porter;
use protocol::Welcome;
pub use protocol::{Event, Order, Upgraded, failure};
use sd_notify::NotifyState;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{error, info, warn};

use crate::settings::{self, Settings};
use crate::signals::{Asked, Signals};
use crate::state_folder::StateFolder;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long workers that were told to stop have, before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker that crashes sooner than this is not replaced at once.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
const MAX_DRAINING: usize = 64;
const BUSY: &str = "an upgrade is already under way";

struct Supervisor {
    program: PathBuf,
    arguments: Vec<OsString>,
    folder: StateFolder,
    holdings: Arc<Mutex<Holdings>>,
    porter: Porter,
    fixed: Settings,
    run: u64,
    /// Of the latest worker that was started. Peers may have met even one that failed.
    generation: u64,
    serving: Option<(Child, Instant)>,
    starting: Option<Starting>,
    draining: Vec<Child>,
    /// A worker that crashed. Its sockets are kept for its replacement.
    crashed: Option<u32>,
    is_stopping: bool,
    news: mpsc::Sender<(u32, News)>,
}

struct Starting {
    child: Child,
    deadline: Instant,
    /// Whether the serving worker waits for the outcome.
    was_asked: bool,
    /// Whether there has been a reload since it may have read the file.
    is_stale: bool,
}

/// Runs workers with `arguments` until the last has ended.
pub async fn supervise(file: &Path, plan: &Plan, arguments: Vec<OsString>) -> Result<()> {
    let depot = Depot::activated().context("cannot use the sockets from systemd")?;
    // Signals keep their usual effect while this waits for a node that is stopping.
    let folder = StateFolder::hold(Some(file), plan).await?;
    let mut signals = Signals::watch(true)?;
    let (news, mut inbox) = mpsc::channel(64);
    let mut supervisor = Supervisor {
        program: own_path()?,
        arguments,
        folder,
        porter: Porter::new(file, &plan.node.state_dir, crate::confinement::user(plan)?),
        holdings: Mutex::new(Holdings { depot, kept: Default::default() }).into(),
        fixed: settings::until_restart(plan),
        run: fastrand::u64(..),
        generation: 0,
        serving: None,
        starting: None,
        draining: Vec::new(),
        crashed: None,
        is_stopping: false,
        news,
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
                Asked::Reload => supervisor.reload().await,
                Asked::Upgrade => supervisor.upgrade(false).await,
                Asked::Drain => supervisor.stop(Order::Drain).await,
                Asked::Stop => {
                    kill_at = kill_at.or(Some(Instant::now() + STOP_TIMEOUT));
                    supervisor.stop(Order::Stop).await;
                }
            },
            Some((pid, news)) = inbox.recv() => supervisor.hear(pid, news).await?,
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                ensure!(deadline != kill_at, "a worker did not stop, and was killed");
                supervisor.give_up(anyhow!("it was not ready within {START_TIMEOUT:?}")).await?;
            }
        }
    }
    Ok(())
}

impl Supervisor {
    fn children(&mut self) -> impl Iterator<Item = &mut Child> {
        let (serving, starting) = (
            self.serving.iter_mut().map(|(child, _)| child),
            self.starting.iter_mut().map(|it| &mut it.child),
        );
        serving.chain(starting).chain(&mut self.draining)
    }

    fn start_worker(&mut self, was_asked: bool) -> Result<()> {
        let (elders, inlets) =
            self.children().map(|child| (child.generation, child.inlet.clone())).unzip();
        self.generation += 1;
        let welcome = Welcome {
            run: self.run,
            generation: self.generation,
            elders,
            fixed: self.fixed.clone(),
        };
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_remove("NOTIFY_SOCKET");
        let child = Child::spawn(
            command,
            welcome,
            inlets,
            self.holdings.clone(),
            self.porter.clone(),
            self.news.clone(),
        );
        let child = child.with_context(|| format!("cannot run {}", self.program.display()))?;
        self.starting = Some(Starting {
            child,
            deadline: Instant::now() + START_TIMEOUT,
            was_asked,
            is_stale: false,
        });
        Ok(())
    }

    async fn reload(&mut self) {
        self.starting.iter_mut().for_each(|starting| starting.is_stale = true);
        if let Some((child, _)) = self.serving.as_mut().filter(|_| !self.is_stopping) {
            notify(
                [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now().ok()),
            );
            child.order(&Order::Reload).await;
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

    async fn stop(&mut self, order: Order) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            notify([NotifyState::Stopping]);
        }
        for child in self.children() {
            child.order(&order).await;
        }
    }

    async fn hear(&mut self, pid: u32, news: News) -> Result<()> {
        let is_starting = self.starting.as_ref().is_some_and(|starting| starting.child.pid == pid);
        let is_serving = self.serving.as_ref().is_some_and(|(child, _)| child.pid == pid);
        match news {
            News::Said(Event::Ready { version }) if is_starting => self.promote(version).await?,
            News::Said(Event::Failed { why, is_configuration }) if is_starting => {
                self.give_up(failure(why, is_configuration)).await?;
            }
            News::Said(Event::Failed { why, .. }) if is_serving => return Err(anyhow!(why)),
            News::Said(Event::WantsUpgrade) if is_serving => self.upgrade(true).await,
            News::Said(Event::Draining) if is_serving => {
                // Not STOPPING=1, from which systemd would count its own, shorter, timeout.
                notify([NotifyState::Status("draining")]);
                self.is_stopping = true;
                if let Some(Starting { was_asked, .. }) = self.starting.take() {
                    self.refuse_upgrade(anyhow!("the node is stopping"), was_asked).await;
                }
            }
            News::Said(Event::Reloaded) if !self.is_stopping => {
                self.starting.iter_mut().for_each(|starting| starting.is_stale = true);
                notify([NotifyState::Ready])
            }
            News::Said(_) => {}
            News::Exited(status) => {
                let status = status?;
                self.folder.forget(pid);
                self.draining.retain(|child| child.pid != pid);
                if is_serving && !status.success() && !self.is_stopping {
                    error!("worker {pid} has ended ({status}); starting another");
                    return self.replace_crashed(pid).await;
                }
                self.holdings.lock().depot.release_all(pid);
                if is_starting {
                    self.give_up(anyhow!(
                        "{} ended before it was ready ({status})",
                        self.program.display()
                    ))
                    .await?;
                } else if is_serving {
                    // A worker that stops in order waits for the others, so their time is up.
                    self.serving = None;
                    self.stop(if status.success() { Order::Stop } else { Order::Drain }).await;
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
        if let Err(why) = self.folder.point_to(pid) {
            return self.give_up(why).await;
        }
        let Some(Starting { mut child, was_asked, is_stale, .. }) = self.starting.take() else {
            return Ok(());
        };
        if is_stale {
            child.order(&Order::Reload).await;
        }

        if let Some((mut earlier, _)) = self.serving.replace((child, Instant::now())) {
            info!(
                "upgraded to farspan {version}: worker {pid} serves, and worker {} drains",
                earlier.pid
            );
            earlier.order(&Order::Retire).await;
            if was_asked {
                earlier.order(&Order::Upgraded { outcome: Ok(Upgraded { pid, version }) }).await;
            }
            self.draining.push(earlier);
        }
        let depot = &mut self.holdings.lock().depot;
        self.crashed.take().inspect(|&crashed| depot.release_all(crashed));
        depot.unclaimed().for_each(|address| {
            warn!("systemd passed a socket on {address}, where no service listens")
        });
        notify([NotifyState::Ready]);
        Ok(())
    }

    /// Kills the starting worker. If it was the first, that is the end of the node.
    async fn give_up(&mut self, why: anyhow::Error) -> Result<()> {
        let was_asked = self.starting.take().is_some_and(|starting| starting.was_asked);
        match self.serving {
            Some(_) => self.refuse_upgrade(why, was_asked).await,
            None if self.is_stopping => {}
            // Clients wait in the backlog, and earlier workers drain on, until the file is mended.
            None if self.crashed.is_some() => {
                error!("cannot replace the worker, still trying: {why:#}");
                sleep_until(Instant::now() + RESTART_PAUSE).await;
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
            child.order(&Order::Upgraded { outcome: Err(why) }).await;
        }
    }

    async fn replace_crashed(&mut self, pid: u32) -> Result<()> {
        self.crashed = Some(pid);
        if let Some((_, since)) = self.serving.take() {
            sleep_until(since + RESTART_PAUSE).await;
        }
        if self.starting.is_some() {
            return Ok(());
        }
        if self.draining.is_empty() {
            // Peers then drop the dead worker's trunks at once.
            self.run = fastrand::u64(..);
        }
        self.start_worker(false)
    }
}

/// Where the binary is to be found from now on: by the path that it was run by, whose links an
/// installer may point elsewhere.
pub fn own_path() -> Result<PathBuf> {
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

/// Tells systemd, if it is listening.
fn notify<'a>(states: impl IntoIterator<Item = NotifyState<'a>>) {
    let _ = sd_notify::notify(&states.into_iter().collect::<Vec<_>>());
}

/// If the other side does not take it, it has gone or is stopped, which is noticed in other ways.
async fn send_line(lines: &mut OwnedWriteHalf, message: &impl serde::Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = timeout(Duration::from_secs(1), lines.write_all((line + "\n").as_bytes())).await;
    }
}
