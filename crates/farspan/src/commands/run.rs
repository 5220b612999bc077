//! `farspan run`, and the worker that it starts.

use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use farspan_config::ConfigError;
use farspan_shield::Legacy;
use farspan_transport::carrier::Lineage;
use tracing::warn;

use super::Context;
use crate::cli::LogLevel;
use crate::control::{self, Request};
use crate::membership::Membership;
use crate::node::Inheritance;
use crate::settings::{self, Settings};
use crate::state_folder::{self, ControlSocket};
use crate::supervisor::{Event, Link, supervise};
use crate::worker::Launch;

pub async fn run(context: &Context, level: LogLevel) -> Result<()> {
    let (file, plan) = context.required_plan()?;
    Membership::to_run(file, &plan)?;
    let level = level.to_possible_value().unwrap_or_default();
    // Every later version must take these.
    let arguments = vec![
        "worker".into(),
        "--log-level".into(),
        level.get_name().into(),
        "-c".into(),
        std::path::absolute(file)?.into(),
    ];
    supervise(&plan, arguments).await
}

/// The supervisor reports a failure, to its log or to whoever asked for the upgrade.
pub async fn work(context: &Context) -> Result<()> {
    let (link, lineage, fixed) = Link::open()?;
    let serve = async {
        let started =
            launch(context, &link, lineage, &fixed).await?.start(context.log.clone()).await?;
        link.tell(&Event::Ready { version: env!("CARGO_PKG_VERSION").into() }).await;
        let worker = started.worker.clone();
        tokio::spawn(async move { worker.enforce_elsewhere().await });
        started.run().await
    };
    if let Err(error) = serve.await {
        link.tell(&Event::Failed {
            why: format!("{error:#}"),
            is_configuration: error.is::<ConfigError>(),
        })
        .await;
    }
    Ok(())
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
        inheritance: Inheritance { binder: link.clone(), lineage, ties, shield },
        supervisor: Some(link.clone()),
    })
}
