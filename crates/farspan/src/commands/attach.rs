//! `farspan forward`, `publish`, `proxy` and `serve`. The arguments become the text of a configuration
//! file, and that is what runs, so `--print-config` cannot differ from it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use farspan_config::{ConfigError, quote};
use farspan_model::{ParseError, RelayUrl, Scheme, Target, WithPortRange};
use farspan_node::config::Config;
use farspan_node::confinement::SandboxState;
use farspan_node::control::ControlRequest;
use farspan_node::membership::Membership;
use farspan_node::signals::{SignalAction, Signals};
use farspan_node::text::join;
use farspan_node::worker::WorkerBuilder;
use farspan_node::{control, state_folder};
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

pub async fn forward(
    context: &CommandContext,
    ForwardArgs { listen, targets, through, ca, protocols, options }: &ForwardArgs,
) -> Result<()> {
    let mut config = service_for(
        "forward",
        &listen.first.port().to_string(),
        &format!("listen = \"{listen}\""),
        targets,
        protocols,
    )?;
    if !through.is_empty() {
        config += &format!(
            "\nthrough = [{}]",
            join((1..=through.len()).map(|number| format!("\"hop{number}\"")))
        );
    }
    for (number, url) in (1..).zip(through) {
        config += &relay_for(&format!("hop{number}"), url, ca.as_deref(), options.print_config)?;
    }
    run(context, config, options).await
}

pub async fn publish(
    context: &CommandContext,
    PublishArgs { target, on, protocols, options }: &PublishArgs,
) -> Result<()> {
    let berths = format!(
        "on = [{}]",
        join(on.iter().map(|publish_target| quote(&publish_target.to_string())))
    );
    let config = service_for(
        "publish",
        &format!(
            "{}-{}",
            on[0].node,
            on[0]
                .resource
                .ports()
                .map_or(on[0].resource.to_string(), |ports| ports.first.to_string())
        ),
        &berths,
        std::slice::from_ref(target),
        protocols,
    )?;
    run(context, config, options).await
}

pub async fn proxy(
    context: &CommandContext,
    ProxyArgs { listen, options }: &ProxyArgs,
) -> Result<()> {
    run(
        context,
        format!("[[proxy]]\nname = \"proxy-{}\"\nlisten = \"{listen}\"", listen.port()),
        options,
    )
    .await
}

pub async fn serve(
    context: &CommandContext,
    ServeArgs { folder, listen, hosts, options }: &ServeArgs,
) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let files =
        quote(folder.to_str().ok_or_else(|| ConfigError::new("the folder's path is not UTF-8"))?);
    let site = format!(
        "[[site]]\nname = \"site-{}\"\nlisten = \"{listen}\"\nallowed_hosts = [{}]\nroutes = [{{ path = \"/\", files = {files} }}]",
        listen.port(),
        join(hosts.iter().map(|rule| quote(&rule.to_string())))
    );
    run(context, site, options).await
}

async fn run(context: &CommandContext, service: String, options: &ServiceArgs) -> Result<()> {
    let config = options
        .threads
        .map(|threads| format!("[node]\nthreads = {threads}\n\n"))
        .unwrap_or_default()
        + &service;
    let mut own = farspan_node::config::parse(&config, Path::new("the command line"))?;
    if options.print_config {
        return print(config);
    } else if own.services[0].exits().next().is_none() {
        if let Ok(Config { node, .. }) = context.config() {
            (own.node.has_sandbox, own.node.user) =
                (node.has_sandbox, node.user.filter(|_| farspan_sys::process::is_root()));
        }
        let state_dir = context.state_dir();
        let sandbox = SandboxState::for_command(&own)?;
        let launch =
            WorkerBuilder { sandbox, ..WorkerBuilder::new(Membership::standalone(&own), own) };
        let started = launch.start(context.log.clone()).await?;
        if let Ok(state_dir) = state_dir {
            started.worker.node.allow_names_published_by(state_dir).await;
        }
        return started.run().await;
    }
    let plan = own.services.remove(0);
    let can_run = |file: &Config| {
        let services = file.services.iter().chain([&plan]).cloned().collect();
        Membership::of(&Config { services, ..file.clone() }).map(drop)
    };
    let on_demand = OnDemandArgs { threads: options.threads, mesh_only: false };
    let lease = NodeLease::acquire(context, on_demand, can_run).await?;
    if options.threads.is_some() && !lease.has_started_node() {
        warn!("--threads has no effect, because the running node carries the flows");
    }
    let outcome = attach(context, &plan, config, lease.has_started_node()).await;
    lease.release().await;
    outcome
}

/// Stays attached through upgrades, until a signal comes or the node stops. The command that has
/// started the node shows its log, and passes on a request to reload.
async fn attach(
    context: &CommandContext,
    plan: &farspan_service::ServiceConfig,
    config: String,
    has_started_node: bool,
) -> Result<()> {
    let state_dir = context.state_dir()?;
    let mut signals = Signals::watch(has_started_node && context.file.is_some())?;
    let mut node = context.connect().await?;
    let request = ControlRequest::Attach { config, awaits_nodes: has_started_node };
    let stay = async {
        let mut previous = Vec::new();
        loop {
            let addresses: Vec<String> = control::call(&mut node, &request).await?;
            if !has_started_node {
                info!(
                    "the running node forwards from {} to {} until Ctrl-C; its log has the flows",
                    join(&addresses),
                    join(plan.targets().map(|member| &member.target))
                );
            }
            if !plan.publish_on.is_empty() && addresses != previous {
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
    let asked = tokio::select! {
        failure = stay => return failure,
        asked = next_stop(context, &mut signals) => asked,
    };
    let order = match asked {
        SignalAction::Drain => b'\n',
        // SIGTERM may be part of a restart, so only Ctrl-C gives up what has been claimed.
        _ if !plan.publish_on.is_empty() => control::RELEASE,
        _ => return Ok(()),
    };
    // The node hangs up when it has done that.
    if node.write_u8(order).await.is_ok() {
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
        match state_folder::connect(state_dir).await {
            Ok(Some(node)) => return Some(node),
            _ => tokio::time::sleep(REATTACH_DELAY).await,
        }
    }
    None
}

/// `place` is the line that says where clients come in, and `tag` the same for the service's name.
fn service_for(
    table: &str,
    tag: &str,
    place: &str,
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
    let targets = join(targets.iter().map(|target| quote(&target.to_string())));
    Ok(format!(
        "[[{table}]]\nname = \"{protocol}-{tag:.56}\"\n{place}\nprotocol = \"{protocol}\"\nto = [{targets}]"
    ))
}

/// A file that is to be printed takes the password from a variable.
pub(super) fn relay_for(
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
