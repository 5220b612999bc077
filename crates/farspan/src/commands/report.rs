//! `farspan status` and `farspan mesh nodes`: questions to the running node.

use anyhow::{Context as _, Result};
use farspan_mesh::NodeStatus;
use serde::de::DeserializeOwned;

use super::Context;
use crate::cli::Report;
use crate::control::{self, Request};
use crate::output::{join, print, print_json, print_table, remark};
use crate::state_folder;
use crate::status::Status;

pub async fn status(context: &Context, report: Report) -> Result<()> {
    let status: Status = ask(context, Request::Status).await?;
    if report.json {
        return print_json(&status);
    }
    let Status { node, version, pid, flows, memory, services, exit } = status;
    let [used, limit] = [memory.used, memory.limit].map(|bytes| bytes as f64 / f64::from(1 << 20));
    print(format_args!("node {node}, farspan {version}, pid {pid}"))?;
    print(format_args!(
        "flows: {flows} open, {} of them for other nodes; memory: {used:.1} of {limit:.0} MiB",
        exit.flows
    ))?;
    if services.is_empty() {
        return Ok(());
    }
    print("")?;
    let rows = services.into_iter().map(|service| {
        let targets = join(service.targets.iter().map(|target| &target.target));
        let state = service
            .error
            .map_or(service.state.clone(), |error| format!("{}: {error}", service.state));
        [
            service.name,
            join(service.listen),
            join(service.protocols),
            targets,
            service.counts.flows.to_string(),
            state,
        ]
    });
    print_table(["SERVICE", "LISTEN", "PROTOCOL", "TO", "FLOWS", "STATE"], rows)
}

pub async fn nodes(context: &Context, report: Report) -> Result<()> {
    let nodes: Vec<NodeStatus> = ask(context, Request::Nodes).await?;
    if report.json {
        return print_json(&nodes);
    }
    if nodes.is_empty() {
        remark("This node knows no other. `farspan mesh invite NAME` lets one join.");
        return Ok(());
    }
    let rows = nodes.into_iter().map(|node| {
        let shown = |value: Option<String>| value.unwrap_or("-".into());
        [
            node.name,
            if node.up { "up" } else { "down" }.into(),
            shown(node.transport),
            shown(node.rtt_ms.map(|rtt| format!("{rtt:.1} ms"))),
            shown(node.loss.map(|loss| format!("{:.1}%", loss * 100.0))),
            shown(node.last_error),
        ]
    });
    print_table(["NODE", "TRUNK", "TRANSPORT", "RTT", "LOSS", "LAST ERROR"], rows)
}

async fn ask<T: DeserializeOwned>(context: &Context, request: Request) -> Result<T> {
    let folder = context.plan()?.node.state_dir;
    let mut node = state_folder::connect(&folder).await?.with_context(|| {
        format!(
            "no node is running with the state folder {}; start one with `farspan run`",
            folder.display()
        )
    })?;
    control::ask(&mut node, &request).await
}
