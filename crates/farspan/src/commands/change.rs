//! `farspan reload` and `farspan upgrade`. Each waits for the outcome, and a refusal exits 1.

use anyhow::{Result, anyhow};
use farspan_config::ConfigError;
use serde::de::DeserializeOwned;

use super::Context;
use crate::cli::Report;
use crate::control::Request;
use crate::output::{print, print_json};
use crate::supervisor::Upgraded;
use crate::worker::Reloaded;

pub async fn reload(context: &Context, report: Report) -> Result<()> {
    let reloaded: Reloaded = change(context, Request::Reload).await?;
    if report.json { print_json(&reloaded) } else { print(reloaded) }
}

pub async fn upgrade(context: &Context, report: Report) -> Result<()> {
    let upgraded: Upgraded = change(context, Request::Upgrade).await?;
    let Upgraded { pid, version } = &upgraded;
    if report.json {
        print_json(&upgraded)
    } else {
        print(format_args!("farspan {version} now serves, as process {pid}"))
    }
}

async fn change<T: DeserializeOwned>(context: &Context, request: Request) -> Result<T> {
    // An empty file does not say where its node is, and the default place may be another node's.
    if let (Some(file), Ok(true)) = (&context.file, context.plan().map(|plan| plan.is_empty)) {
        return Err(anyhow!("{} is empty, so nothing has changed", file.display()));
    }
    context.ask(&request).await.map_err(|error| match error.downcast::<ConfigError>() {
        Ok(error) => anyhow!("nothing has changed: {error}"),
        Err(error) => error,
    })
}
