//! `farspan status`, `mesh nodes`, `mesh route` and `farspan probe`: questions to the running node.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use farspan_mesh::NodeStatus;
use farspan_model::Target;
use farspan_net::Dialer;
use farspan_node::control::ControlRequest;
use farspan_node::probe::StepReport;
use farspan_node::publish::{ClaimState, ClaimStatus};
use farspan_node::status::{DrainingWorker, ServiceStatus, Status};
use farspan_node::text::{join, plural};
use farspan_node::{control, probe};
use farspan_postgres::{PoolCounts, PoolStatus};
use serde_json::json;

use super::CommandContext;
use crate::cli::{OutputArgs, ProbeArgs, RouteArgs};
use crate::output::{eprint, print, print_json, print_table};

pub async fn status(context: &CommandContext, report: OutputArgs) -> Result<()> {
    let mut status: Status = context.call(&ControlRequest::Status).await?;
    status.draining = control::call_others::<DrainingWorker>(
        &context.state_dir()?,
        status.pid,
        &ControlRequest::Status,
    )
    .await;
    if report.json {
        return print_json(&status);
    }
    let Status {
        node,
        version,
        pid,
        stopping,
        flows,
        memory,
        services,
        exit,
        draining,
        claims,
        records,
        shield,
        postgres,
        fleet,
        sandbox,
    } = status;
    let [used, limit] = [memory.used, memory.limit].map(|bytes| bytes as f64 / f64::from(1 << 20));
    print(format_args!("node {node}, farspan {version}, pid {pid}"))?;
    if stopping {
        print("stopping: it takes no new connections, and waits for its open flows")?;
    }
    print(format_args!(
        "flows: {flows} open, {} of them for other nodes; memory: {used:.1} of {limit:.0} MiB",
        exit.flows
    ))?;
    sandbox.missing.iter().try_for_each(|what| print(format_args!("sandbox: without {what}")))?;
    if let Some(farspan_fleet::FleetStatus { revision, error, etcd_error, .. }) = fleet {
        let running =
            revision.map_or("no revision yet".into(), |number| format!("revision {number}"));
        [running]
            .into_iter()
            .chain(error)
            .chain(etcd_error)
            .try_for_each(|line| print(format_args!("fleet: {line}")))?;
    }
    records.error.iter().try_for_each(|error| print(format_args!("records: {error}")))?;
    super::shield::status_lines(&shield)
        .iter()
        .try_for_each(|line| print(format_args!("shield: {line}")))?;
    for PoolStatus { target, database, user, counts, .. } in postgres.pools {
        let PoolCounts { size, busy, pinned, waiting, .. } = counts;
        print(format_args!(
            "pool of {user} in {database} at {target}: {busy} of {size} busy, {pinned} pinned, {waiting} waiting"
        ))?;
    }
    for DrainingWorker { pid, version, flows } in draining {
        print(format_args!(
            "draining: {flows} flow{} in farspan {version}, pid {pid}",
            plural(flows)
        ))?;
    }
    for ClaimStatus { node, service, ports, state, error, .. } in claims {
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
        let targets = join(
            service
                .targets
                .iter()
                .map(|it| format!("{}{}", it.target, if it.up { "" } else { " (down)" })),
        );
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
    print_table(["SERVICE", "LISTEN", "PROTOCOL", "TO", "FLOWS", "STATE"], rows)?;
    outages.iter().try_for_each(print)
}

/// A line for each target that is down.
fn outages(service: &ServiceStatus) -> impl Iterator<Item = String> {
    let date = |seconds| humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(seconds));
    service.targets.iter().filter_map(move |it| {
        Some(format!(
            "{}: {} is down since {}, last tried {}: {}",
            service.name,
            it.target,
            date(it.since?),
            date(it.checked?),
            it.error.as_ref()?
        ))
    })
}

pub async fn nodes(context: &CommandContext, report: OutputArgs) -> Result<()> {
    let nodes: Vec<NodeStatus> = context.call(&ControlRequest::Nodes).await?;
    if report.json {
        return print_json(&nodes);
    }
    if nodes.is_empty() {
        eprint("This node knows no other. `farspan mesh invite NAME` lets one join.");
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
            shown(
                node.path
                    .get(1..node.path.len().saturating_sub(1))
                    .filter(|via| !via.is_empty())
                    .map(join),
            ),
            shown(node.last_error),
        ]
    });
    print_table(["NODE", "STATE", "TRANSPORT", "RTT", "LOSS", "VIA", "LAST ERROR"], rows)
}

pub async fn route(context: &CommandContext, args: &RouteArgs) -> Result<()> {
    let route: farspan_mesh::RouteStatus =
        context.call(&ControlRequest::Route { node: args.node.to_string() }).await?;
    if args.report.json {
        return print_json(&route);
    }
    let rows = route.hops.iter().map(|hop| {
        [
            hop.from.clone(),
            hop.to.clone(),
            hop.cost_ms.map_or("-".into(), |ms| format!("{ms:.1} ms")),
        ]
    });
    print_table(["FROM", "TO", "COST"], rows)?;
    print(format_args!("{}: a round trip takes {:.1} ms", route.path.join(" → "), route.rtt_ms))
}

/// Only a name, or a target that names a node, needs a node to be running.
pub async fn probe(context: &CommandContext, args: &ProbeArgs) -> Result<()> {
    // The service of a claimed port, such as `tcp:2222`, looks like a target.
    let is_claim = matches!(args.target.split_once(':'), Some(("tcp" | "udp" | "both", _)));
    let steps: Vec<StepReport> = match args.target.parse::<Target>() {
        Ok(target) if target.exit().is_none() && !is_claim => {
            probe::direct(&Dialer::default(), &target).await
        }
        parsed => {
            let asked = context.call(&ControlRequest::Probe { target: args.target.clone() }).await;
            asked.map_err(|error| match parsed {
                Ok(_) => error,
                Err(why) => anyhow!("{error:#}; it is no address either, since {why}"),
            })?
        }
    };
    let failed = steps.iter().find(|step| !step.ok);
    if args.report.json {
        print_json(&json!({ "target": args.target, "ok": failed.is_none(), "steps": steps }))?;
    } else {
        let rows = steps.iter().map(|StepReport { step, ok, detail, ms }| {
            let time = ms.map_or("-".into(), |ms| format!("{ms:.1} ms"));
            [step.clone(), if *ok { "ok" } else { "FAILED" }.into(), time, detail.clone()]
        });
        print_table(["STEP", "RESULT", "TIME", "DETAIL"], rows)?;
    }
    failed.map_or(Ok(()), |StepReport { step, detail, .. }| {
        Err(anyhow!("the {step} step failed: {detail}"))
    })
}
