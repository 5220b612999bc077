//! `farspan reload`, `upgrade` and `drain`. Each waits for the outcome, and a refusal exits 1.

use std::time::Duration;

use anyhow::{Result, anyhow};
use farspan_config::ConfigError;
use farspan_node::control::ControlRequest;
use farspan_node::state_dir;
use farspan_node::supervisor::Upgraded;
use farspan_node::worker::Reloaded;
use serde::de::DeserializeOwned;

use super::CommandContext;
use crate::cli::{DrainArgs, OutputArgs};
use crate::output::{eprint, print, print_json};

const STOP_POLL: Duration = Duration::from_millis(50);

pub async fn reload(context: &CommandContext, output: OutputArgs) -> Result<()> {
    let reloaded: Reloaded = send_change(context, ControlRequest::Reload).await?;
    if output.json { print_json(&reloaded) } else { print(reloaded) }
}

pub async fn upgrade(context: &CommandContext, output: OutputArgs) -> Result<()> {
    let upgraded: Upgraded = send_change(context, ControlRequest::Upgrade).await?;
    let Upgraded { pid, version } = &upgraded;
    if output.json {
        print_json(&upgraded)
    } else {
        print(format_args!("farspan {version} now serves, as process {pid}"))
    }
}

/// Returns once the node has stopped. Ending the command does not end the drain.
pub async fn drain(context: &CommandContext, DrainArgs { limit }: &DrainArgs) -> Result<()> {
    let folder = context.state_dir()?;
    let worker = state_dir::serving_worker(&folder);
    let limit: Duration = send_change(context, ControlRequest::Drain { limit: *limit }).await?;
    eprint(format_args!(
        "The node takes no new connections, and waits up to {} for its open flows.",
        humantime::format_duration(limit)
    ));
    // A service manager may start the next node at once.
    while state_dir::is_locked(&folder) && state_dir::serving_worker(&folder) == worker {
        tokio::time::sleep(STOP_POLL).await;
    }
    print("the node has stopped")
}

async fn send_change<T: DeserializeOwned>(
    context: &CommandContext,
    request: ControlRequest,
) -> Result<T> {
    // An empty file does not say where its node is, and the default place may be another node's.
    if let (Some(file), Ok(true)) = (&context.file, context.config().map(|config| config.is_empty))
    {
        return Err(anyhow!("{} is empty, so nothing has changed", file.display()));
    }
    context.call(&request).await.map_err(|error| match error.downcast::<ConfigError>() {
        Ok(error) => anyhow!("nothing has changed: {error}"),
        Err(error) => error,
    })
}
