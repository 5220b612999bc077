//! `farspan forward`. The arguments become the text of a configuration file, and that is what runs,
//! so `--print-config` cannot differ from it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use farspan_config::{Plan, quote};
use farspan_model::Target;
use tokio::net::UnixStream;
use tracing::{info, warn};

use super::Context;
use crate::cli::Forward;
use crate::control::{self, Request};
use crate::membership::Membership;
use crate::node::Inheritance;
use crate::output::{join, print};
use crate::signals::{Asked, Signals};
use crate::state_folder::{self, ControlSocket, StateFolder};
use crate::worker::Launch;

/// A supervisor replaces a crashed worker well within this many pauses.
const REATTACH_TRIES: usize = 20;
const REATTACH_PAUSE: Duration = Duration::from_millis(100);

pub async fn run(context: &Context, args: &Forward) -> Result<()> {
    let config = config_for(args)?;
    let mut own = farspan_config::parse(&config, Path::new("the command line"))?;
    if args.print_config {
        return print(config);
    }
    if args.targets.iter().all(|target| target.first.exit().is_none()) {
        return launch(Membership::alone(&own), own).start(context.log.clone()).await?.run().await;
    }
    let state_dir = context.state_dir()?;
    if let Some(node) = state_folder::connect(&state_dir).await? {
        return attach(node, &state_dir, args, config).await;
    }

    let plan = context.plan()?;
    let membership = Membership::of(&Plan {
        forwards: [&plan.forwards[..], &own.forwards].concat(),
        ..plan.clone()
    })?;
    let folder = StateFolder::hold(&state_dir)?;
    let (control, threads) =
        (Some(ControlSocket::listen(&state_dir)?), args.threads.map(usize::from));
    let launch =
        Launch { control, threads, file: context.file.clone(), ..launch(membership, plan) };
    let started = launch.start(context.log.clone()).await?;
    started.worker.node.attach(own.forwards.remove(0)).await?;
    folder.point_to(std::process::id())?;
    started.run().await
}

fn launch(membership: Membership, plan: Plan) -> Launch {
    Launch {
        plan,
        membership,
        file: None,
        threads: None,
        control: None,
        inheritance: Inheritance::none(),
        supervisor: None,
    }
}

/// Stays attached through upgrades, until a signal comes or the node stops.
async fn attach(
    mut node: UnixStream,
    state_dir: &Path,
    args: &Forward,
    config: String,
) -> Result<()> {
    let (mut signals, request) = (Signals::watch(false)?, Request::Attach { config });
    if args.threads.is_some() {
        warn!("--threads has no effect, because the running node carries the flows");
    }
    let stay = async {
        loop {
            let addresses: Vec<String> = control::ask(&mut node, &request).await?;
            let (addresses, targets) = (join(addresses), join(&args.targets));
            info!(
                "the running node forwards from {addresses} to {targets} until Ctrl-C; its log has the flows"
            );
            control::hang_up(&mut node).await;
            node = successor(state_dir).await.context("the node has stopped")?;
        }
    };
    tokio::select! {
        failure = stay => failure,
        () = async { while !matches!(signals.next().await, Asked::Drain | Asked::Stop) {} } => Ok(()),
    }
}

async fn successor(state_dir: &Path) -> Option<UnixStream> {
    for _ in 0..REATTACH_TRIES {
        match state_folder::connect(state_dir).await {
            Ok(Some(node)) => return Some(node),
            _ => tokio::time::sleep(REATTACH_PAUSE).await,
        }
    }
    None
}

fn config_for(args: &Forward) -> Result<String> {
    let node =
        args.threads.map(|threads| format!("[node]\nthreads = {threads}\n\n")).unwrap_or_default();
    let protocol = match (args.udp, args.both) {
        (true, _) => "udp",
        (_, true) => "both",
        _ => "tcp",
    };
    let mut targets = args.targets.clone();
    for target in &mut targets {
        if let Target::Unix(path) = &mut target.first {
            *path = std::path::absolute(&*path)?;
        }
    }
    let (listen, port) = (args.listen, args.listen.first.port());
    let targets = join(targets.iter().map(|target| quote(&target.to_string())));
    Ok(format!(
        "{node}[[forward]]\nname = \"{protocol}-{port}\"\nlisten = \"{listen}\"\nprotocol = \"{protocol}\"\nto = [{targets}]"
    ))
}
