//! `farspan run`, and the life of a node from start to stop.

use std::future::pending;

use anyhow::Result;
use farspan_config::{ConfigError, Plan};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tracing::{info, warn};

use super::Context;
use crate::control;
use crate::membership::{Membership, Standing};
use crate::node::Node;
use crate::state_folder::StateFolder;

pub async fn run(context: &Context) -> Result<()> {
    let (file, plan) = context.required_plan()?;
    let membership = runnable(file, &plan)?;
    serve(context, &plan, membership, Some(StateFolder::hold(&plan.node.state_dir)?)).await
}

/// The node's membership, if the file gives it anything to do.
pub(super) fn runnable(file: &std::path::Path, plan: &Plan) -> Result<Membership> {
    let membership = Membership::of(plan)?;
    if plan.forwards.is_empty() && matches!(membership.standing, Standing::Alone) {
        Err(ConfigError::new(format!(
            "{} has nothing to run; add a [[forward]], or join a mesh",
            file.display()
        )))?;
    }
    Ok(membership)
}

/// Runs a node until a signal stops it. Without a `folder`, no command can reach it.
pub(super) async fn serve(
    context: &Context,
    plan: &Plan,
    membership: Membership,
    folder: Option<StateFolder>,
) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let log = context.log.clone();
    let (node, entry) = Node::start(plan, membership, move |record| log.record(record))?;
    let _services = plan
        .forwards
        .iter()
        .map(|forward| node.attach(forward.clone()))
        .collect::<Result<Vec<_>>>()?;
    // Made last, so that `status` succeeds only once every listener is bound.
    let listener = folder.as_ref().map(StateFolder::listen).transpose()?;

    let mesh = async {
        node.enter_mesh(entry).await?;
        let exits = plan.forwards.iter().flat_map(|forward| forward.exits());
        exits
            .filter_map(|exit| node.unknown(exit))
            .for_each(|unknown| warn!("{unknown}; flows to it fail until it joins"));
        pending().await
    };
    let commands = async {
        match listener {
            Some(listener) => control::serve(listener, node.clone()).await,
            None => pending().await,
        }
    };
    let drain = async {
        terminate.recv().await;
        tokio::select! {
            _ = timeout(plan.node.drain_timeout, node.drain()) => {}
            _ = terminate.recv() => {}
        }
    };
    let outcome = tokio::select! {
        biased;
        failure = mesh => failure,
        () = commands => Ok(()),
        () = drain => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    node.stop();
    info!("stopped");
    outcome
}
