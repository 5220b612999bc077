//! `farspan forward`, `publish`, `proxy` and `serve`. The arguments become the text of a configuration
//! file, and that text is what runs, so `--print-config` cannot differ from it.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use farspan_config::{ConfigError, quote};
use farspan_model::{ParseError, PublishTarget, RelayUrl, Scheme, Target, WithPortRange};
use farspan_node::config::Config;
use farspan_node::confinement::SandboxState;
use farspan_node::control::ControlRequest;
use farspan_node::membership::Membership;
use farspan_node::signals::{SignalAction, Signals};
use farspan_node::text::join;
use farspan_node::worker::WorkerBuilder;
use farspan_node::{control, state_dir};
use serde::de::IgnoredAny;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tracing::{info, warn};

use super::CommandContext;
use super::on_demand::NodeLease;
use crate::cli::{
    ForwardArgs, OnDemandArgs, ProtocolArgs, ProxyArgs, PublishArgs, ServeArgs, ServiceArgs,
};
use crate::output::print;

/// A supervisor replaces a crashed worker well within this many pauses.
const REATTACH_TRIES: usize = 20;
const REATTACH_DELAY: Duration = Duration::from_millis(100);

pub async fn forward(context: &CommandContext, args: &ForwardArgs) -> Result<()> {
    let port = args.listen.first.port().to_string();
    let listen = format!("listen = \"{}\"", args.listen);
    let mut text = forward_table("forward", &port, &listen, &args.targets, &args.protocols)?;
    let hops: Vec<_> = (1..=args.through.len()).map(|number| format!("hop{number}")).collect();
    if !hops.is_empty() {
        text += &format!("\nthrough = {}", toml_list(&hops));
    }
    for (name, url) in hops.iter().zip(&args.through) {
        text += &relay_table(name, url, args.ca.as_deref(), args.options.print_config)?;
    }
    run(context, text, &args.options).await
}

pub async fn publish(context: &CommandContext, args: &PublishArgs) -> Result<()> {
    let PublishTarget { node, resource } = &args.on[0];
    let suffix = match resource.ports() {
        Some(ports) => format!("{node}-{}", ports.first),
        None => format!("{node}-{resource}"),
    };
    let on = format!("on = {}", toml_list(&args.on));
    let targets = std::slice::from_ref(&args.target);
    let text = forward_table("publish", &suffix, &on, targets, &args.protocols)?;
    run(context, text, &args.options).await
}

pub async fn proxy(context: &CommandContext, args: &ProxyArgs) -> Result<()> {
    let listen = args.listen;
    let text = format!("[[proxy]]\nname = \"proxy-{}\"\nlisten = \"{listen}\"", listen.port());
    run(context, text, &args.options).await
}

pub async fn serve(context: &CommandContext, args: &ServeArgs) -> Result<()> {
    let folder = std::path::absolute(&args.folder)?;
    let files =
        folder.to_str().ok_or_else(|| ConfigError::new("the folder's path is not UTF-8"))?;
    let text = format!(
        "[[site]]\nname = \"site-{}\"\nlisten = \"{}\"\nallowed_hosts = {}\n\
         routes = [{{ path = \"/\", files = {} }}]",
        args.listen.port(),
        args.listen,
        toml_list(&args.hosts),
        quote(files)
    );
    run(context, text, &args.options).await
}

/// Runs the service that `text` describes. One that needs the mesh is attached to the node on this
/// machine, and any other runs in this process.
async fn run(context: &CommandContext, mut text: String, options: &ServiceArgs) -> Result<()> {
    if let Some(threads) = options.threads {
        text = format!("[node]\nthreads = {threads}\n\n{text}");
    }
    let mut config = farspan_node::config::parse(&text, Path::new("the command line"))?;
    if options.print_config {
        return print(text);
    }
    if config.services[0].exits().next().is_none() {
        return run_standalone(context, config).await;
    }
    let service = config.services.remove(0);
    let can_run = |file: &Config| {
        let services = file.services.iter().chain([&service]).cloned().collect();
        Membership::of(&Config { services, ..file.clone() }).map(drop)
    };
    let on_demand = OnDemandArgs { threads: options.threads, mesh_only: false };
    let lease = NodeLease::acquire(context, on_demand, can_run).await?;
    if options.threads.is_some() && !lease.has_started_node() {
        warn!("--threads has no effect, because the running node carries the flows");
    }
    let outcome = attach(context, &service, text, lease.has_started_node()).await;
    lease.release().await;
    outcome
}

async fn run_standalone(context: &CommandContext, mut config: Config) -> Result<()> {
    if let Ok(Config { node, .. }) = context.config() {
        config.node.has_sandbox = node.has_sandbox;
        config.node.user = node.user.filter(|_| farspan_sys::process::is_root());
    }
    // The sandbox hides the file that names the state folder.
    let state_dir = context.state_dir();
    let sandbox = SandboxState::for_command(&config)?;
    let membership = Membership::standalone(&config);
    let builder = WorkerBuilder { sandbox, ..WorkerBuilder::new(membership, config) };
    let started = builder.start(context.log()).await?;
    if let Ok(state_dir) = state_dir {
        started.worker.node.allow_names_published_by(state_dir).await;
    }
    started.run().await
}

/// Stays attached through upgrades, until a signal comes or the node stops. The command that has
/// started the node shows its log, and passes on a request to reload.
async fn attach(
    context: &CommandContext,
    service: &farspan_service::ServiceConfig,
    config: String,
    has_started_node: bool,
) -> Result<()> {
    let state_dir = context.state_dir()?;
    let mut signals = Signals::watch(has_started_node && context.file.is_some())?;
    let mut node = context.connect().await?;
    let request = ControlRequest::Attach { config, awaits_nodes: has_started_node };
    let stay_attached = async {
        let mut previous = Vec::new();
        loop {
            let addresses: Vec<String> = control::call(&mut node, &request).await?;
            if !has_started_node {
                info!(
                    "the running node forwards from {} to {} until Ctrl-C; its log has the flows",
                    join(&addresses),
                    join(service.targets().map(|config| &config.target))
                );
            }
            if !service.publish_on.is_empty() && addresses != previous {
                if !has_started_node {
                    warn_if_degraded(&state_dir, &addresses).await;
                }
                addresses.iter().try_for_each(print)?;
            }
            previous = addresses;
            control::wait_closed(&mut node).await;
            node = reconnect(&state_dir).await.context("the node has stopped")?;
        }
    };
    let action = tokio::select! {
        failure = stay_attached => return failure,
        action = next_stop(context, &mut signals) => action,
    };
    let command = match action {
        SignalAction::Drain => b'\n',
        // SIGTERM may be part of a restart, so only Ctrl-C gives up what has been claimed.
        _ if !service.publish_on.is_empty() => control::RELEASE,
        _ => return Ok(()),
    };
    // The node closes the socket once it has carried out the command.
    if node.write_u8(command).await.is_ok() {
        tokio::select! {
            () = control::wait_closed(&mut node) => {}
            _ = next_stop(context, &mut signals) => {}
        }
    }
    Ok(())
}

/// Says why clients cannot use one of the `addresses` that the running node has claimed.
async fn warn_if_degraded(state_dir: &Path, addresses: &[String]) {
    for claim in farspan_node::node::claims_of_node_in(state_dir.into()).await {
        if let Some((address, error)) = claim.address.zip(claim.error)
            && addresses.contains(&address)
        {
            warn!("{address} is degraded: {error}");
        }
    }
}

async fn next_stop(context: &CommandContext, signals: &mut Signals) -> SignalAction {
    loop {
        match signals.next().await {
            // The node logs the outcome.
            SignalAction::Reload => _ = context.call::<IgnoredAny>(&ControlRequest::Reload).await,
            SignalAction::Upgrade => {}
            stop => return stop,
        }
    }
}

async fn reconnect(state_dir: &Path) -> Option<UnixStream> {
    for _ in 0..REATTACH_TRIES {
        match state_dir::connect(state_dir).await {
            Ok(Some(node)) => return Some(node),
            _ => tokio::time::sleep(REATTACH_DELAY).await,
        }
    }
    None
}

/// Writes a `[[forward]]` or `[[publish]]` table. `ingress` is its `listen` or `on` line, and `suffix`
/// ends the service's name.
fn forward_table(
    table: &str,
    suffix: &str,
    ingress: &str,
    targets: &[WithPortRange<Target>],
    protocols: &ProtocolArgs,
) -> Result<String> {
    let protocol = match (protocols.udp, protocols.both) {
        (true, _) => "udp",
        (_, true) => "both",
        _ => "tcp",
    };
    let mut targets = targets.to_vec();
    for target in &mut targets {
        if let Target::Unix(path) = &mut target.first {
            *path = std::path::absolute(&*path)?;
        }
    }
    let targets = toml_list(&targets);
    Ok(format!(
        "[[{table}]]\nname = \"{protocol}-{suffix:.56}\"\n{ingress}\nprotocol = \"{protocol}\"\nto = {targets}"
    ))
}

/// Writes a `[relay]` table. If it is to be printed, it takes the password from a variable.
pub(super) fn relay_table(
    name: &str,
    url: &str,
    ca: Option<&Path>,
    is_printed: bool,
) -> Result<String> {
    let url: RelayUrl =
        url.parse().map_err(|error: ParseError| ConfigError::new(error.to_string()))?;
    let mut text = format!("\n\n[relay.{name}]\nurl = {}", quote(&url.to_string()));
    match &url.password {
        Some(_) if is_printed => {
            text += &format!("\nsecret = {{ env = \"FARSPAN_{}_SECRET\" }}", name.to_uppercase())
        }
        Some(password) => text += &format!("\nsecret = {}", quote(password)),
        None => {}
    }
    if let Some(ca) = ca.filter(|_| url.scheme == Scheme::Https) {
        text += &format!("\nca = {}", quote(&std::path::absolute(ca)?.to_string_lossy()));
    }
    Ok(text)
}

pub(super) fn toml_list(items: &[impl Display]) -> String {
    format!("[{}]", join(items.iter().map(|item| quote(&item.to_string()))))
}
