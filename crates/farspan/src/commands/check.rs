//! `farspan check`. It binds nothing and writes nothing, so it is safe beside a running node.

use anyhow::{Result, ensure};
use farspan_config::Plan;
use farspan_mesh::trust::Authority;
use farspan_model::{NodeName, Protocol};
use farspan_transport::Dialer;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::Context;
use super::run::runnable;
use crate::cli::Check;
use crate::membership::{Membership, Standing};
use crate::output::{join, plural, print, print_json, remark};

/// Targets that `--connect` tries at once.
const PARALLEL_DIALS: usize = 64;

pub async fn run(context: &Context, args: &Check) -> Result<()> {
    let (file, plan) = context.required_plan()?;
    let (mut warnings, mut errors) = (Vec::new(), Vec::new());
    if !args.syntax_only {
        let membership = runnable(file, &plan)?;
        warnings = unknown_nodes(&plan, &membership)?;
        if args.connect {
            errors = dead_targets(&plan, &membership.name).await;
        }
    }
    let services = plan.forwards.len();
    if args.report.json {
        let file = file.to_string_lossy();
        print_json(
            &json!({ "file": file, "services": services, "warnings": warnings, "errors": errors }),
        )?;
    } else {
        warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
        print(format_args!(
            "{} is valid, with {services} service{}",
            file.display(),
            plural(services as u64)
        ))?;
    }
    ensure!(errors.is_empty(), "{}", errors.join("\nerror: "));
    Ok(())
}

/// Only a warning, since a node may be named before it has joined.
fn unknown_nodes(plan: &Plan, membership: &Membership) -> Result<Vec<String>> {
    let mut known = vec![membership.name.clone()];
    match &membership.standing {
        Standing::Alone => {}
        Standing::Joining(token) => known.push(token.inviter.clone()),
        Standing::Member(identity) => {
            known.extend(identity.inviter.iter().map(|inviter| inviter.name.clone()));
            known.extend(
                Authority::load(&plan.node.state_dir, identity)?
                    .map(|ca| ca.members())
                    .transpose()?
                    .unwrap_or_default(),
            );
        }
    }
    let exits = plan
        .forwards
        .iter()
        .flat_map(|forward| forward.exits().map(move |exit| (&forward.name, exit)));
    let unknown = exits.filter(|(_, exit)| !known.contains(exit));
    Ok(unknown
        .map(|(service, exit)| {
            format!(
                "service {service}: unknown node {exit}; this node knows {}",
                join(known.iter().take(8))
            )
        })
        .collect())
}

async fn dead_targets(plan: &Plan, own_name: &NodeName) -> Vec<String> {
    let dialer = &Dialer::default();
    let targets = plan
        .forwards
        .iter()
        .flat_map(|forward| forward.to.iter().map(move |target| (forward, target)));
    let local =
        targets.filter(|(_, target)| target.exit.as_ref().is_none_or(|exit| exit == own_name));
    let dials = stream::iter(local).map(async |(forward, target)| {
        let outcome = match forward.protocols.contains(&Protocol::Tcp) {
            true => dialer.tcp(&target.authority, &|_| Ok(())).await,
            false => dialer.udp(&target.authority, &|_| Ok(())).await,
        };
        outcome.err().map(|ending| format!("service {}: {ending}", forward.name))
    });
    dials.buffered(PARALLEL_DIALS).filter_map(std::future::ready).collect().await
}
