//! The node that starts when a command needs the mesh and none is running. It is a process of its
//! own, so that the commands which share it do not depend on each other. Each of them holds a
//! shared lock, and the node stops as soon as it can get that lock for itself.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use farspan_node::config::Config;
use farspan_node::confinement::SandboxState;
use farspan_node::membership::Membership;
use farspan_node::state_dir;
use farspan_node::state_dir::{ControlSocket, StateDir};
use farspan_node::supervisor::{WorkerEvent, executable_path, startup_error};
use farspan_node::worker::WorkerBuilder;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::CommandContext;
use crate::cli::OnDemandArgs;
use crate::output::{eprint, print_json};

const LOCK_POLL: Duration = Duration::from_millis(50);
/// How long a node may take to start or to stop, including a wait for another command to start it.
const NODE_TIMEOUT: Duration = Duration::from_secs(30);

/// Keeps a node that was started on demand running.
pub(super) struct NodeLease {
    lock: File,
    /// The node, if this command has started it, and the task that passes on its log.
    node: Option<(Child, JoinHandle<()>)>,
}

impl NodeLease {
    /// Starts a node unless one is running. `can_run` first says whether the file allows that.
    pub async fn acquire(
        context: &CommandContext,
        options: OnDemandArgs,
        can_run: impl FnOnce(&Config) -> Result<()>,
    ) -> Result<Self> {
        let folder = context.state_dir()?;
        if state_dir::connect(&folder).await?.is_none() {
            can_run(&context.config()?)?;
        }
        let lock = state_dir::commands_lock(&folder)?;
        // Commands take turns to look for a node and start it.
        let start_lock = File::open(&folder)?;
        let find_or_start = async {
            while start_lock.try_lock().is_err() || lock.try_lock_shared().is_err() {
                sleep(LOCK_POLL).await;
            }
            match state_dir::connect(&folder).await? {
                Some(_) => Ok(None),
                None => start(context, options).await.map(Some),
            }
        };
        let node = timeout(NODE_TIMEOUT, find_or_start)
            .await
            .context("a node did not start in time")??;
        Ok(Self { lock, node })
    }

    pub fn has_started_node(&self) -> bool {
        self.node.is_some()
    }

    /// If this command has started the node and is the last to use it, waits until it has stopped.
    pub async fn release(self) {
        let Some((mut node, log)) = self.node.filter(|_| self.lock.try_lock().is_ok()) else {
            return;
        };
        if let Some(pid) = node.id() {
            let _ = farspan_sys::process::interrupt(pid);
        }
        let _ = timeout(NODE_TIMEOUT, async { (node.wait().await, log.await) }).await;
    }
}

async fn start(context: &CommandContext, options: OnDemandArgs) -> Result<(Child, JoinHandle<()>)> {
    let mut command = Command::new(executable_path()?);
    command.arg("on-demand").args(context.log.flag());
    command.args(options.threads.map(|threads| format!("--threads={threads}")));
    command.args(options.mesh_only.then_some("--mesh-only"));
    if let Some(file) = &context.file {
        command.arg("--config").arg(file);
    }
    // The node may outlive this command, so it must not hold the command's own streams open.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut node = command.spawn().context("cannot start a node")?;
    let mut events = BufReader::new(node.stdout.take().context("no pipe")?).lines();
    let mut lines = BufReader::new(node.stderr.take().context("no pipe")?).lines();
    let log = tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            eprint(line);
        }
    });
    let event = events.next_line().await?.and_then(|line| serde_json::from_str(&line).ok());
    if let Some(WorkerEvent::Ready { .. }) = event {
        return Ok((node, log));
    }
    let status = node.wait().await?;
    let _ = log.await;
    match event {
        Some(WorkerEvent::Failed { why, is_configuration }) => {
            Err(startup_error(why, is_configuration))
        }
        _ => bail!("the node ended before it was ready ({status})"),
    }
}

/// Runs the node, and tells the command on standard output whether it has started.
pub async fn serve(context: &CommandContext, options: OnDemandArgs) -> Result<()> {
    // Ctrl-C and a closed terminal are meant for the command alone.
    farspan_sys::process::start_session()?;
    let start = async {
        let mut config = context.config()?;
        if options.mesh_only {
            config = Config { services: Vec::new(), admin: None, fleet: None, ..config };
        }
        let membership = Membership::of(&config)?;
        let lock = state_dir::commands_lock(&config.node.state_dir)?;
        let folder = StateDir::lock(context.file.as_deref(), &config).await?;
        // On the CA's node, the sandbox allows no link at the top of the folder.
        folder.set_serving_worker(std::process::id())?;
        let builder = WorkerBuilder {
            sandbox: SandboxState::for_node(&config, context.file.as_deref())?,
            control: Some(ControlSocket::listen(&config.node.state_dir)?),
            threads: options.threads.map(usize::from),
            file: context.file.clone(),
            ..WorkerBuilder::new(membership, config)
        };
        let started = builder.start(context.log.clone()).await?;
        // The folder is dropped first, so a command that waits for the lock finds it free.
        Ok((lock, folder, started))
    };
    let (lock, _folder, started) = match start.await {
        Ok(running) => running,
        Err(error) => return print_json(&WorkerEvent::failed(&error)),
    };
    print_json(&WorkerEvent::Ready { version: env!("CARGO_PKG_VERSION").into() })?;
    let unused = async {
        while lock.try_lock().is_err() {
            sleep(LOCK_POLL).await;
        }
    };
    started.run_until(unused).await
}
