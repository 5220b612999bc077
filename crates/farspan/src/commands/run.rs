//! `farspan run`, and the worker that it starts.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farspan_config::ConfigError;
use farspan_mesh::NodeStatus;
use farspan_shield::Legacy;
use farspan_transport::carrier::Lineage;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Context;
use crate::confinement::Confinement;
use crate::control::{self, Request};
use crate::membership::Membership;
use crate::node::{Inheritance, Node};
use crate::settings::{self, Settings};
use crate::state_folder::{self, ControlSocket};
use crate::status::Status;
use crate::supervisor::{Event, Link, supervise};
use crate::worker::Launch;

/// Several round trips of the longest link.
const TRUNK_PATIENCE: Duration = Duration::from_secs(3);

pub async fn run(context: &Context) -> Result<()> {
    let (file, plan) = context.required_plan()?;
    Membership::to_run(file, &plan)?;
    let file = std::path::absolute(file)?;
    info!("farspan {} starts with {}", env!("CARGO_PKG_VERSION"), file.display());
    let [flag, level] = context.log.flag();
    // Every later version must take these.
    let arguments = vec!["worker".into(), flag, level, "-c".into(), file.clone().into()];
    supervise(&file, &plan, arguments).await
}

/// The supervisor reports a failure, to its log or to whoever asked for the upgrade.
pub async fn work(context: &Context) -> Result<()> {
    let (link, lineage, fixed) = Link::open()?;
    let serve = async {
        let started =
            launch(context, &link, lineage, &fixed).await?.start(context.log.clone()).await?;
        started.worker.node.inherit_claims(&started.worker.state_dir).await;
        await_trunks(&started.worker.node, &started.worker.state_dir).await;
        link.tell(&Event::Ready { version: env!("CARGO_PKG_VERSION").into() }).await;
        tokio::spawn(started.worker.clone().rejoin_if_shut_out());
        let worker = started.worker.clone();
        tokio::spawn(async move { worker.enforce_elsewhere().await });
        started.run().await
    };
    if let Err(error) = serve.await {
        link.tell(&Event::failed(&error)).await;
    }
    Ok(())
}

/// A node behind NAT cannot be dialled, so a successor first makes the trunks that the serving
/// worker has. Without them, a peer that is upgraded next would drain with no way here.
async fn await_trunks(node: &Node, state_dir: &Path) {
    let neighbours = |nodes: Vec<NodeStatus>| -> HashSet<_> {
        nodes
            .into_iter()
            .filter(|it| it.path.len() == 2 && it.transport.is_some())
            .map(|it| it.name)
            .collect()
    };
    let wait = async {
        let mut earlier = state_folder::connect(state_dir).await.ok()??;
        let wanted = neighbours(control::ask(&mut earlier, &Request::Nodes).await.ok()?);
        while !wanted.is_subset(&neighbours(node.mesh().nodes())) {
            sleep(Duration::from_millis(10)).await;
        }
        Some(())
    };
    if node.mesh_address.is_none() {
        let _ = timeout(TRUNK_PATIENCE, wait).await;
    }
}

async fn launch(
    context: &Context,
    link: &Arc<Link>,
    lineage: Lineage,
    fixed: &Settings,
) -> Result<Launch> {
    let (file, plan) = context.required_plan()?;
    let is_successor = !lineage.elders.is_empty();
    if plan.is_empty && is_successor {
        Err(ConfigError::new(format!("{} is empty", file.display())))?;
    }
    if let Some(change) = settings::difference(fixed, &settings::until_restart(&plan), "a restart")
    {
        Err(ConfigError::new(change))?;
    }
    let confinement = Confinement::of_worker(&plan, file)?;
    link.after_confinement()?;
    // An upgrade must lose no service. Any other start does without the revision if need be.
    let mut revision = None;
    if let (Some(fleet), Some(mut earlier)) =
        (&plan.fleet, state_folder::connect(&plan.node.state_dir).await?)
    {
        let status = control::ask::<Status>(&mut earlier, &Request::Status).await;
        if status.is_ok_and(|it| it.fleet.is_some_and(|it| it.revision.is_some())) {
            revision = farspan_fleet::last_good(&plan.node.state_dir, &fleet.etcd)?;
        }
    }
    let (membership, mut ties, mut shield) =
        (Membership::to_run(file, &plan)?, Vec::new(), Legacy::default());
    if let Some(mut earlier) = state_folder::connect(&plan.node.state_dir).await? {
        match control::ask(&mut earlier, &Request::Ties).await {
            Ok(listed) => ties = listed,
            Err(why) => {
                warn!("UDP flows start afresh, since the earlier worker did not list them: {why:#}")
            }
        }
    }
    if let Some(mut earlier) = state_folder::connect(&plan.node.state_dir).await? {
        match control::ask(&mut earlier, &Request::Legacy).await {
            Ok(legacy) => shield = legacy,
            Err(why) => warn!(
                "the shield learns peacetime afresh, since the earlier worker did not hand it over: {why:#}"
            ),
        }
    }
    Ok(Launch {
        control: Some(ControlSocket::listen(&plan.node.state_dir)?),
        plan,
        membership,
        file: Some(file.into()),
        threads: None,
        has_store: true,
        revision,
        confinement,
        inheritance: Inheritance { binder: link.clone(), lineage, ties, shield, authority: None },
        supervisor: Some(link.clone()),
    })
}
