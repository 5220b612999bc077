//! `farspan run`, and the worker that it starts.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farspan_config::ConfigError;
use farspan_mesh::NodeStatus;
use farspan_node::confinement::SandboxState;
use farspan_node::control::ControlRequest;
use farspan_node::membership::Membership;
use farspan_node::node::{HandoverState, Node};
use farspan_node::settings::FixedSettings;
use farspan_node::state_dir::{self, ControlSocket};
use farspan_node::status::Status;
use farspan_node::supervisor::{SupervisorClient, WorkerEvent, supervise};
use farspan_node::worker::WorkerBuilder;
use farspan_node::{control, settings};
use farspan_quic::WorkerChain;
use farspan_shield::ShieldHandover;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::CommandContext;

/// How long a successor waits for its trunks: several round trips of the longest link.
const TRUNK_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn run(context: &CommandContext) -> Result<()> {
    let (file, config) = context.required_config()?;
    Membership::for_run(file, &config)?;
    let file = std::path::absolute(file)?;
    info!("farspan {} starts with {}", env!("CARGO_PKG_VERSION"), file.display());
    let [flag, level] = context.log.flag();
    // A worker of any later version must accept these arguments.
    let arguments = vec!["worker".into(), flag, level, "-c".into(), file.clone().into()];
    supervise(&file, &config, arguments).await
}

/// Runs a worker. A failure goes to the supervisor, which logs it or passes it to `farspan upgrade`.
pub async fn run_worker(context: &CommandContext) -> Result<()> {
    let (supervisor, workers, fixed) = SupervisorClient::open()?;
    let serve = async {
        let started = prepare_worker(context, &supervisor, workers, &fixed)
            .await?
            .start(context.log.clone())
            .await?;
        started.worker.node.inherit_claims(&started.worker.state_dir).await;
        await_trunks(&started.worker.node, &started.worker.state_dir).await;
        supervisor.send(&WorkerEvent::Ready { version: env!("CARGO_PKG_VERSION").into() }).await;
        tokio::spawn(started.worker.clone().rejoin_if_revoked());
        let worker = started.worker.clone();
        tokio::spawn(async move { worker.enforce_on_draining().await });
        started.run().await
    };
    if let Err(error) = serve.await {
        supervisor.send(&WorkerEvent::failed(&error)).await;
    }
    Ok(())
}

/// A node behind NAT cannot be dialled, so a successor first makes the trunks that the serving
/// worker has. Without them, a peer that is upgraded next would drain with no path to this node.
async fn await_trunks(node: &Node, state_dir: &Path) {
    let neighbours = |nodes: Vec<NodeStatus>| -> HashSet<_> {
        nodes
            .into_iter()
            .filter(|node| node.path.len() == 2 && node.transport.is_some())
            .map(|node| node.name)
            .collect()
    };
    let wait = async {
        let mut previous = state_dir::connect(state_dir).await.ok()??;
        let wanted = neighbours(control::call(&mut previous, &ControlRequest::Nodes).await.ok()?);
        while !wanted.is_subset(&neighbours(node.mesh().nodes())) {
            sleep(Duration::from_millis(10)).await;
        }
        Some(())
    };
    if node.mesh_address.is_none() {
        let _ = timeout(TRUNK_TIMEOUT, wait).await;
    }
}

async fn prepare_worker(
    context: &CommandContext,
    supervisor: &Arc<SupervisorClient>,
    workers: WorkerChain,
    fixed: &FixedSettings,
) -> Result<WorkerBuilder> {
    let (file, config) = context.required_config()?;
    let is_successor = !workers.predecessors.is_empty();
    if config.is_empty && is_successor {
        Err(ConfigError::new(format!("{} is empty", file.display())))?;
    }
    if let Some(change) =
        settings::difference(fixed, &settings::until_restart(&config), "a restart")
    {
        Err(ConfigError::new(change))?;
    }
    let sandbox = SandboxState::for_worker(&config, file)?;
    supervisor.after_sandbox()?;
    // An upgrade must lose no service. Any other start does without the revision if need be.
    let mut revision = None;
    if let (Some(fleet), Some(mut previous)) =
        (&config.fleet, state_dir::connect(&config.node.state_dir).await?)
    {
        let status = control::call::<Status>(&mut previous, &ControlRequest::Status).await;
        if status.is_ok_and(|status| status.fleet.is_some_and(|fleet| fleet.revision.is_some())) {
            revision = farspan_fleet::last_good(&config.node.state_dir, &fleet.etcd)?;
        }
    }
    let membership = Membership::for_run(file, &config)?;
    let mut udp_flows = Vec::new();
    let mut shield = ShieldHandover::default();
    if let Some(mut previous) = state_dir::connect(&config.node.state_dir).await? {
        match control::call(&mut previous, &ControlRequest::UdpHandovers).await {
            Ok(listed) => udp_flows = listed,
            Err(why) => {
                warn!("UDP flows start afresh, since the earlier worker did not list them: {why:#}")
            }
        }
    }
    if let Some(mut previous) = state_dir::connect(&config.node.state_dir).await? {
        match control::call(&mut previous, &ControlRequest::ShieldHandover).await {
            Ok(state) => shield = state,
            Err(why) => warn!(
                "the shield learns its baseline afresh, since the earlier worker did not hand it over: {why:#}"
            ),
        }
    }
    Ok(WorkerBuilder {
        control: Some(ControlSocket::listen(&config.node.state_dir)?),
        config,
        membership,
        file: Some(file.into()),
        threads: None,
        has_store: true,
        revision,
        sandbox,
        handover: HandoverState {
            binder: supervisor.clone(),
            workers,
            udp_flows,
            shield,
            authority: None,
        },
        supervisor: Some(supervisor.clone()),
    })
}
