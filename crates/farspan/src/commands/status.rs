//! `farspan status`, `mesh nodes` and `mesh route`, which report on the running node.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use farspan_mesh::NodeStatus;
use farspan_node::control;
use farspan_node::control::ControlRequest;
use farspan_node::publish::{ClaimState, ClaimStatus};
use farspan_node::status::{DrainingWorker, ServiceStatus, Status};
use farspan_node::text::{join, plural};
use farspan_postgres::{PoolCounts, PoolStatus};
use farspan_service::targets::TargetStatus;

use super::CommandContext;
use crate::cli::{OutputArgs, RouteArgs};
use crate::output::{eprint, print, print_json, print_table};

pub async fn status(context: &CommandContext, output: OutputArgs) -> Result<()> {
    let mut status: Status = context.call(&ControlRequest::Status).await?;
    let state_dir = context.state_dir()?;
    status.draining = control::call_others(&state_dir, status.pid, &ControlRequest::Status).await;
    if output.json {
        return print_json(&status);
    }
    let Status { node, version, pid, flows, memory, services, .. } = status;
    let [used, limit] = [memory.used, memory.limit].map(|bytes| bytes as f64 / f64::from(1 << 20));
    print(format_args!("node {node}, farspan {version}, pid {pid}"))?;
    if status.stopping {
        print("stopping: it takes no new connections, and waits for its open flows")?;
    }
    print(format_args!(
        "flows: {flows} open, {} of them for other nodes; memory: {used:.1} of {limit:.0} MiB",
        status.exit.flows
    ))?;
    status
        .sandbox
        .missing
        .iter()
        .try_for_each(|what| print(format_args!("sandbox: without {what}")))?;
    if let Some(farspan_fleet::FleetStatus { revision, error, etcd_error, .. }) = status.fleet {
        let running =
            revision.map_or("no revision yet".into(), |number| format!("revision {number}"));
        for line in [running].into_iter().chain(error).chain(etcd_error) {
            print(format_args!("fleet: {line}"))?;
        }
    }
    status.records.error.iter().try_for_each(|error| print(format_args!("records: {error}")))?;
    super::shield::status_lines(&status.shield)
        .iter()
        .try_for_each(|line| print(format_args!("shield: {line}")))?;
    for PoolStatus { target, database, user, counts, .. } in status.postgres.pools {
        let PoolCounts { size, busy, pinned, waiting, .. } = counts;
        print(format_args!(
            "pool of {user} in {database} at {target}: {busy} of {size} busy, {pinned} pinned, {waiting} waiting"
        ))?;
    }
    for DrainingWorker { pid, version, flows } in status.draining {
        print(format_args!(
            "draining: {flows} flow{} in farspan {version}, pid {pid}",
            plural(flows)
        ))?;
    }
    for ClaimStatus { node, service, ports, state, error, .. } in status.claims {
        if let Some(error) = error.filter(|_| state == ClaimState::Refused) {
            print(format_args!("refused {ports} to service {service} on {node}: {error}"))?;
        }
    }
    if services.is_empty() {
        return Ok(());
    }
    print("")?;
    let outages: Vec<_> = services.iter().flat_map(outages).collect();
    let rows = services.into_iter().map(|service| {
        let label = |TargetStatus { target, up, .. }: &TargetStatus| {
            format!("{target}{}", if *up { "" } else { " (down)" })
        };
        let targets = join(service.targets.iter().map(label));
        let state = match service.error {
            Some(error) => format!("{}: {error}", service.state),
            None => service.state,
        };
        [
            service.name,
            join(service.listen),
            join(service.protocols),
            targets,
            service.counts.flows.to_string(),
            state,
        ]
    });
    print_table(["SERVICE", "LISTEN", "PROTOCOL", "TO", "FLOWS", "STATE"], rows)?;
    outages.iter().try_for_each(print)
}

/// Returns a line for each target that is down.
fn outages(service: &ServiceStatus) -> impl Iterator<Item = String> {
    let date = |seconds| humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(seconds));
    service.targets.iter().filter_map(move |target| {
        Some(format!(
            "{}: {} is down since {}, last tried {}: {}",
            service.name,
            target.target,
            date(target.since?),
            date(target.checked?),
            target.error.as_ref()?
        ))
    })
}

pub async fn nodes(context: &CommandContext, output: OutputArgs) -> Result<()> {
    let nodes: Vec<NodeStatus> = context.call(&ControlRequest::Nodes).await?;
    if output.json {
        return print_json(&nodes);
    }
    if nodes.is_empty() {
        eprint("This node knows no other. `farspan mesh invite NAME` lets one join.");
        return Ok(());
    }
    let rows = nodes.into_iter().map(|node| {
        let via = node.path.get(1..node.path.len().saturating_sub(1));
        let via = via.filter(|via| !via.is_empty()).map(join);
        let shown = |value: Option<String>| value.unwrap_or("-".into());
        [
            node.name,
            if node.up { "up" } else { "down" }.into(),
            shown(node.transport),
            shown(node.rtt_ms.map(|rtt| format!("{rtt:.1} ms"))),
            shown(node.loss.map(|loss| format!("{:.1}%", loss * 100.0))),
            shown(via),
            shown(node.last_error),
        ]
    });
    print_table(["NODE", "STATE", "TRANSPORT", "RTT", "LOSS", "VIA", "LAST ERROR"], rows)
}

pub async fn route(context: &CommandContext, args: &RouteArgs) -> Result<()> {
    let route: farspan_mesh::RouteStatus =
        context.call(&ControlRequest::Route { node: args.node.to_string() }).await?;
    if args.output.json {
        return print_json(&route);
    }
    let rows = route.hops.iter().map(|hop| {
        let cost = hop.cost_ms.map_or("-".into(), |ms| format!("{ms:.1} ms"));
        [hop.from.clone(), hop.to.clone(), cost]
    });
    print_table(["FROM", "TO", "COST"], rows)?;
    print(format_args!("{}: a round trip takes {:.1} ms", route.path.join(" → "), route.rtt_ms))
}
