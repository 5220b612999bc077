//! `farspan check`. It changes nothing, so it is safe beside a running node.

use std::sync::Arc;

use anyhow::{Result, ensure};
use farspan_config::ConfigError;
use farspan_fleet::FleetStore;
use farspan_flow::{Budget, FlowRegistry};
use farspan_mesh::trust::MeshCa;
use farspan_model::codec::Message as _;
use farspan_model::{NodeName, Protocol, Target};
use farspan_net::{DialOptions, Dialer, Egress};
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::{Membership, MembershipState};
use farspan_node::node::Node;
use farspan_node::text::{join, plural};
use farspan_node::worker::merge_last_good;
use farspan_postgres::PostgresService;
use farspan_postgres::proto::wire::request::PoolRequest;
use farspan_relay::RelayChain;
use farspan_service::LoadedService;
use farspan_service::config::{CertificateSource, TlsConfig};
use farspan_shield::Shield;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::CommandContext;
use crate::cli::{CheckArgs, OnDemandArgs};
use crate::output::{eprint, print, print_json};

/// How many targets `--connect` tries at once.
const PARALLEL_DIALS: usize = 64;

pub async fn run(context: &CommandContext, args: &CheckArgs) -> Result<()> {
    let (file, mut config) = context.required_config()?;
    let mut warnings = Vec::new();
    let mut notes = Vec::new();
    let mut errors = Vec::new();
    if !args.syntax_only {
        let membership = Membership::for_run(file, &config)?;
        config = merge_last_good(&config, &membership.name)?;
        check_resources(&config)?;
        warnings = unknown_nodes(&config, &membership)?;
        for service in &config.services {
            let advice = service.advice();
            warnings.extend(advice.warnings);
            notes.extend(advice.notes);
        }
        warnings.extend(
            Shield::check(membership.name.clone(), &config.shield, &config.node.state_dir).await?,
        );
        if args.connect {
            errors = unreachable_targets(&config, &membership.name).await?;
            if let Some(fleet) = &config.fleet {
                errors.extend(
                    FleetStore::new(&fleet.etcd)?.heads().await.err().map(|why| format!("{why:#}")),
                );
            }
            if let Some(clickhouse) = config.records.load()?.clickhouse {
                errors.extend(clickhouse.ping().await.err().map(|why| format!("{why:#}")));
            }
            errors.extend(failed_logins(context, &config, membership.name).await?);
        }
    }
    let services = config.services.len();
    if args.output.json {
        let file = file.to_string_lossy();
        print_json(
            &json!({ "file": file, "services": services, "warnings": warnings, "notes": notes, "errors": errors }),
        )?;
    } else {
        warnings.iter().for_each(|warning| eprint(format_args!("warning: {warning}")));
        notes.iter().for_each(|note| eprint(format_args!("note: {note}")));
        print(format_args!(
            "{} is valid, with {services} service{}",
            file.display(),
            plural(services as u64)
        ))?;
    }
    ensure!(errors.is_empty(), "{}", errors.join("\nerror: "));
    Ok(())
}

/// Returns a warning for each unknown node. It is no error, since a node may join later.
fn unknown_nodes(config: &Config, membership: &Membership) -> Result<Vec<String>> {
    let mut known = vec![membership.name.clone()];
    match &membership.state {
        MembershipState::Standalone => {}
        MembershipState::Joining(token) => known.push(token.inviter.clone()),
        MembershipState::Member(identity) => {
            // The stored names are only a cache, so an error in reading them is ignored.
            known.extend(farspan_mesh::stored_names(&config.node.state_dir).unwrap_or_default());
            known.extend(identity.inviter.iter().map(|inviter| inviter.name.clone()));
            known.extend(
                MeshCa::load(&config.node.state_dir, identity)?
                    .map(|ca| ca.members())
                    .transpose()?
                    .unwrap_or_default(),
            );
        }
    }
    known.sort();
    known.dedup();
    let examples = join(known.iter().take(8));
    let mut warnings = Vec::new();
    for service in &config.services {
        for exit in service.exits().filter(|exit| !known.contains(exit)) {
            let name = &service.name;
            warnings
                .push(format!("service {name}: unknown node {exit}; this node knows {examples}"));
        }
    }
    Ok(warnings)
}

/// Dials each target that this node would dial itself, and returns the failures.
async fn unreachable_targets(config: &Config, own_name: &NodeName) -> Result<Vec<String>> {
    let dialer = &Arc::new(Dialer::default());
    let registry = FlowRegistry::new(own_name.clone(), Budget::new(config.node.memory_limit), drop);
    let mut relays = Vec::new();
    for service in &config.services {
        let hops = LoadedService::load(service)?.hops;
        let egress = Egress::new(service.source.clone(), service.mptcp).into();
        let state = registry.service_state(&service.name);
        relays
            .push((!hops.is_empty()).then(|| RelayChain::new(hops, dialer.clone(), egress, state)));
    }
    // A database is tried by logging in.
    let services = config.services.iter().zip(&relays).filter(|(own, _)| own.kind != "postgres");
    let targets = services.flat_map(|(service, relays)| {
        service.targets().map(move |config| (service, relays, &config.target.first))
    });
    let local = targets.filter(|(.., target)| target.exit().is_none_or(|exit| exit == own_name));
    let dials = stream::iter(local).map(async |(service, relays, target)| {
        let egress = &Egress::new(service.source.clone(), service.mptcp);
        let dial_options = DialOptions { egress, ..DialOptions::default() };
        let failure = match (target, relays, service.protocols.contains(&Protocol::Tcp)) {
            (Target::Published { .. } | Target::Network(_), ..) => None,
            (Target::Unix(path), ..) => Egress::unix(path, dial_options.timeout).await.err(),
            (Target::Net { authority, .. }, None, true) => {
                dialer.tcp(authority, dial_options).await.err()
            }
            (Target::Net { authority, .. }, None, false) => {
                dialer.udp(authority, dial_options).await.err()
            }
            (Target::Net { authority, .. }, Some(relays), true) => {
                relays.tcp(authority, &[], dial_options).await.err()
            }
            (Target::Net { authority, .. }, Some(relays), false) => {
                relays.udp(authority, &[], dial_options).await.err()
            }
        };
        failure.map(|close_reason| format!("service {}: {close_reason}", service.name))
    });
    Ok(dials.buffered(PARALLEL_DIALS).filter_map(std::future::ready).collect().await)
}

/// Logs in to each database, and returns the failures. One on another node is tried through the mesh.
async fn failed_logins(
    context: &CommandContext,
    config: &Config,
    name: NodeName,
) -> Result<Vec<String>> {
    let services: Vec<_> =
        config.services.iter().filter(|service| service.kind == "postgres").collect();
    if services.is_empty() {
        return Ok(Vec::new());
    }
    let needs_mesh = services.iter().flat_map(|service| service.exits()).any(|exit| *exit != name);
    let mut minimal = Config::default();
    minimal.node.threads = 1;
    let (node, _) =
        Node::start_minimal(&minimal, Membership { name, state: MembershipState::Standalone })
            .await?;
    let ask = async |exit: &NodeName, request: PoolRequest| {
        let login =
            ControlRequest::Login { node: exit.to_string(), request: request.encode().into() };
        context.call(&login).await.map_err(|error| format!("{error:#}"))
    };
    let log_in = async {
        let mut errors = Vec::new();
        for config in services {
            if let Some(service) = node.dry_run(config).await?.downcast::<PostgresService>() {
                let failures = service.check_logins(&ask).await;
                errors.extend(failures.iter().map(|why| format!("service {}: {why}", config.name)));
            }
        }
        Ok(errors)
    };
    let on_demand = OnDemandArgs { threads: Some(1), mesh_only: true };
    if needs_mesh { context.with_node(on_demand, log_in).await } else { log_in.await }
}

/// Loads all that the file names on this machine. An expired certificate, which a node would still
/// start with, is an error here.
pub(super) fn check_resources(config: &Config) -> Result<()> {
    farspan_node::confinement::user(config)?;
    config.etcd()?;
    config.admin_token()?;
    config.mesh.trunk_dialer(Default::default())?;
    config.records.load()?;
    config.acme.load()?;
    for service in &config.services {
        if let Some(error) =
            LoadedService::load(service)?.chain.and_then(|chain| chain.validity_error())
            && let Some(TlsConfig { certificate: CertificateSource::Files { cert, .. }, .. }) =
                &service.tls
        {
            Err(ConfigError::new(format!(
                "service {}: the certificate in {} {error}",
                service.name,
                cert.display()
            )))?;
        }
    }
    Ok(())
}
