//! `farspan check`. It changes nothing, so it is safe beside a running node.

use std::sync::Arc;

use anyhow::{Result, ensure};
use farspan_config::{CertificateSource, ConfigError, Plan, Tls};
use farspan_fleet::Registry;
use farspan_flow::{Budget, Ledger};
use farspan_mesh::trust::Authority;
use farspan_model::{NodeName, Protocol, Target};
use farspan_services::Advice;
use farspan_shield::Shield;
use farspan_transport::{Dialer, Dialing, Egress};
use farspan_wire::postgres::request::Consult;
use farspan_wire::requests::Request as _;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::Context;
use crate::cli::{Check, OnDemand};
use crate::control::Request;
use crate::membership::{Membership, Standing};
use crate::node::Node;
use crate::output::{join, plural, print, print_json, remark};
use crate::wiring::{acme_settings, admin_token, fleet_settings, materials, records_settings};
use crate::worker::merge_last_good;

/// Targets that `--connect` tries at once.
const PARALLEL_DIALS: usize = 64;

pub async fn run(context: &Context, args: &Check) -> Result<()> {
    let (file, mut plan) = context.required_plan()?;
    let (mut warnings, mut notes, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    if !args.syntax_only {
        let membership = Membership::to_run(file, &plan)?;
        plan = merge_last_good(&plan, &membership.name)?;
        check_materials(&plan)?;
        warnings = unknown_nodes(&plan, &membership)?;
        for service in &plan.services {
            let Advice { warnings: own, notes: more } = Advice::on(service);
            warnings.extend(own);
            notes.extend(more);
        }
        warnings.extend(
            Shield::check(membership.name.clone(), &plan.shield, &plan.node.state_dir).await?,
        );
        if args.connect {
            errors = dead_targets(&plan, &membership.name).await?;
            if let Some(fleet) = &plan.fleet {
                errors.extend(
                    Registry::new(&fleet.etcd)?.heads().await.err().map(|why| format!("{why:#}")),
                );
            }
            if let Some(clickhouse) = records_settings(&plan)?.clickhouse {
                errors.extend(clickhouse.prove().await.err().map(|why| format!("{why:#}")));
            }
            errors.extend(failed_logins(context, &plan, membership.name).await?);
        }
    }
    let services = plan.services.len();
    if args.report.json {
        let file = file.to_string_lossy();
        print_json(
            &json!({ "file": file, "services": services, "warnings": warnings, "notes": notes, "errors": errors }),
        )?;
    } else {
        warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
        notes.iter().for_each(|note| remark(format_args!("note: {note}")));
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
            // It is only a cache, which a node starts without.
            known.extend(farspan_mesh::stored_names(&plan.node.state_dir).unwrap_or_default());
            known.extend(identity.inviter.iter().map(|inviter| inviter.name.clone()));
            known.extend(
                Authority::load(&plan.node.state_dir, identity)?
                    .map(|ca| ca.members())
                    .transpose()?
                    .unwrap_or_default(),
            );
        }
    }
    known.sort();
    known.dedup();
    let exits = plan
        .services
        .iter()
        .flat_map(|service| service.exits().map(move |exit| (&service.name, exit)));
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

async fn dead_targets(plan: &Plan, own_name: &NodeName) -> Result<Vec<String>> {
    let (dialer, ledger) = (
        &Arc::new(Dialer::default()),
        Ledger::new(own_name.clone(), Budget::new(plan.node.memory_limit), drop),
    );
    let relays = plan.services.iter().map(|service| {
        (!service.through.is_empty())
            .then(|| farspan_services::relays(service, dialer, ledger.account(&service.name)))
            .transpose()
    });
    let relays = relays.collect::<Result<Vec<_>>>()?;
    let targets = plan
        .services
        .iter()
        .zip(&relays)
        .filter(|(service, _)| service.postgres().is_none())
        .flat_map(|(service, relays)| {
            service.targets().map(move |member| (service, relays, &member.target.first))
        });
    let local = targets.filter(|(.., target)| target.exit().is_none_or(|exit| exit == own_name));
    let dials = stream::iter(local).map(async |(service, relays, target)| {
        let egress = &Egress::new(service.source.clone(), service.mptcp);
        let dialing = Dialing { egress, ..Dialing::default() };
        let failure = match (target, relays, service.protocols.contains(&Protocol::Tcp)) {
            (Target::Published { .. } | Target::Network(_), ..) => None,
            (Target::Unix(path), ..) => Egress::unix(path, dialing.timeout).await.err(),
            (Target::Net { authority, .. }, None, true) => {
                dialer.tcp(authority, dialing).await.err()
            }
            (Target::Net { authority, .. }, None, false) => {
                dialer.udp(authority, dialing).await.err()
            }
            (Target::Net { authority, .. }, Some(relays), true) => {
                relays.tcp(authority, &[], dialing).await.err()
            }
            (Target::Net { authority, .. }, Some(relays), false) => {
                relays.udp(authority, &[], dialing).await.err()
            }
        };
        failure.map(|ending| format!("service {}: {ending}", service.name))
    });
    Ok(dials.buffered(PARALLEL_DIALS).filter_map(std::future::ready).collect().await)
}

/// A database on another node is tried through the mesh.
async fn failed_logins(context: &Context, plan: &Plan, name: NodeName) -> Result<Vec<String>> {
    let services: Vec<_> = plan.services.iter().filter(|it| it.postgres().is_some()).collect();
    if services.is_empty() {
        return Ok(Vec::new());
    }
    let needs_mesh = services.iter().flat_map(|it| it.exits()).any(|exit| *exit != name);
    let mut bare = Plan::default();
    bare.node.threads = 1;
    let (node, _) = Node::bare(&bare, Membership { name, standing: Standing::Alone }).await?;
    let ask = async |exit: &NodeName, request: Consult| {
        context
            .ask(&Request::Login { node: exit.to_string(), request: request.encode().into() })
            .await
            .map_err(|error| format!("{error:#}"))
    };
    let prove = async {
        let mut errors = Vec::new();
        for plan in services {
            for service in node.rehearse(plan).await? {
                errors.extend(
                    service
                        .prove(&ask)
                        .await
                        .into_iter()
                        .map(|why| format!("service {}: {why}", plan.name)),
                );
            }
        }
        Ok(errors)
    };
    let quiet = OnDemand { threads: Some(1), mesh_only: true };
    if needs_mesh { context.with_node(quiet, prove).await } else { prove.await }
}

/// Loads all that the file names on this machine. An expired certificate, which a node would still
/// start with, is an error here.
pub(super) fn check_materials(plan: &Plan) -> Result<()> {
    crate::confinement::user(plan)?;
    fleet_settings(plan)?;
    admin_token(plan)?;
    records_settings(plan)?;
    acme_settings(plan)?;
    for service in &plan.services {
        if let Some(lapse) = materials(service)?.certified.and_then(|certified| certified.lapse())
            && let Some(Tls { certificate: CertificateSource::Files { cert, .. }, .. }) =
                &service.tls
        {
            Err(ConfigError::new(format!(
                "service {}: the certificate in {} {lapse}",
                service.name,
                cert.display()
            )))?;
        }
    }
    Ok(())
}
