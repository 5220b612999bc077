//! `farspan forward`. The arguments become the text of a configuration file, and that is what runs,
//! so `--print-config` cannot differ from it.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, bail};
use farspan_config::quote;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::Context;
use super::run::serve;
use crate::cli::Forward;
use crate::control::{self, Request};
use crate::membership::Membership;
use crate::output::{join, print};
use crate::state_folder::{self, StateFolder};

pub async fn run(context: &Context, args: &Forward) -> Result<()> {
    let config = config_for(args);
    let own = farspan_config::parse(&config, Path::new("the command line"))?;
    if args.print_config {
        return print(config);
    }
    if args.targets.iter().all(|target| target.exit.is_none()) {
        return serve(context, &own, Membership::alone(&own), None).await;
    }
    let mut plan = context.plan()?;
    if let Some(node) = state_folder::connect(&plan.node.state_dir).await? {
        return attach(node, args, config).await;
    }
    plan.forwards.extend(own.forwards);
    plan.node.threads = args.threads.map_or(plan.node.threads, usize::from);
    let membership = Membership::of(&plan)?;
    serve(context, &plan, membership, Some(StateFolder::hold(&plan.node.state_dir)?)).await
}

async fn attach(mut node: UnixStream, args: &Forward, config: String) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let addresses: Vec<SocketAddr> = control::ask(&mut node, &Request::Attach { config }).await?;
    if args.threads.is_some() {
        warn!("--threads has no effect, because the running node carries the flows");
    }
    info!(
        "the running node forwards from {} to {} until Ctrl-C; its log has the flows",
        join(addresses),
        join(&args.targets)
    );
    tokio::select! {
        () = control::hang_up(&mut node) => bail!("the node has stopped"),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

fn config_for(args: &Forward) -> String {
    let node =
        args.threads.map(|threads| format!("[node]\nthreads = {threads}\n\n")).unwrap_or_default();
    let protocol = match (args.udp, args.both) {
        (true, _) => "udp",
        (_, true) => "both",
        _ => "tcp",
    };
    let (listen, port) = (args.listen, args.listen.port());
    let targets = join(args.targets.iter().map(|target| quote(&target.to_string())));
    format!(
        "{node}[[forward]]\nname = \"{protocol}-{port}\"\nlisten = \"{listen}\"\nprotocol = \"{protocol}\"\nto = [{targets}]"
    )
}
