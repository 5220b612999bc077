//! The status of a node, which `farspan status` prints and the metrics are derived from. Its JSON
//! form is public.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{FlowRegistry, FlowStats, ServiceState};
use farspan_model::units::unix_seconds;
use farspan_model::{Protocol, WithPortRange};
use farspan_service::targets::TargetStatus;
use serde::{Deserialize, Serialize};

use crate::kinds::KindStatus;
use crate::publish::{ClaimState, ClaimStatus};
use crate::services::ServiceSet;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub pid: u32,
    /// Whether the node has been told to stop, and only waits for its open flows.
    #[serde(default)]
    pub stopping: bool,
    /// The open flows of the exit and of every service, including those that a reload has removed.
    pub flows: u64,
    pub memory: MemoryStatus,
    pub services: Vec<ServiceStatus>,
    /// The flows that this node dials for others.
    pub exit: FlowCounts,
    /// Earlier workers that still carry flows.
    pub draining: Vec<DrainingWorker>,
    /// The claims of other nodes on this one, whether they are held or not.
    #[serde(default)]
    pub claims: Vec<ClaimStatus>,
    #[serde(default)]
    pub records: farspan_records::RecorderStatus,
    #[serde(default)]
    pub shield: farspan_shield::ShieldStatus,
    #[serde(default)]
    pub postgres: farspan_postgres::PostgresStatus,
    #[serde(default)]
    pub fleet: Option<farspan_fleet::FleetStatus>,
    #[serde(default)]
    pub sandbox: farspan_sandbox::SandboxReport,
}

#[derive(Serialize, Deserialize)]
pub struct MemoryStatus {
    pub used: usize,
    pub limit: usize,
}

#[derive(Serialize, Deserialize)]
pub struct DrainingWorker {
    pub pid: u32,
    pub version: String,
    pub flows: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: String,
    pub kind: String,
    pub listen: Vec<String>,
    pub protocols: Vec<String>,
    /// `up`, `degraded` while there is an error, or `stopping`.
    pub state: String,
    pub error: Option<String>,
    pub targets: Vec<TargetStatus>,
    /// The service's own claims, or the claims of other nodes that it runs for.
    pub claims: Vec<ClaimStatus>,
    /// The validity of the certificate, in seconds since 1970.
    pub certificate_starts: Option<u64>,
    pub certificate_expires: Option<u64>,
    #[serde(flatten)]
    pub of_kind: KindStatus,
    #[serde(flatten)]
    pub counts: FlowCounts,
}

#[derive(Serialize, Deserialize)]
pub struct FlowCounts {
    pub flows: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// The ended flows, by close reason. Reasons that have not occurred are left out.
    pub ended: BTreeMap<String, u64>,
    /// The dropped datagrams, by cause.
    pub dropped: BTreeMap<String, u64>,
    /// The ended flows that a rule in watch mode would have refused.
    pub would_refuse: u64,
}

impl Status {
    pub(crate) fn of(
        registry: &FlowRegistry,
        services: &ServiceSet,
        exit: &ServiceState,
        claims: Vec<ClaimStatus>,
    ) -> Self {
        services.listeners.collect_drops();
        let usage = registry.budget.usage();
        let open_flows = |state: &Arc<ServiceState>| {
            Protocol::ALL.iter().map(|&protocol| state.flow_count(protocol) as u64).sum::<u64>()
        };
        let mut by_resource = HashMap::<_, Vec<_>>::new();
        for claim in &claims {
            by_resource.entry(&*claim.ports).or_default().push(claim);
        }
        let mut claimed_hosts: Vec<_> =
            services.iter().filter_map(|(service, _)| service.config.claimed_host()).collect();
        claimed_hosts.sort();
        let statuses = services.iter().map(|(service, listen)| {
            let own_claims = services.publisher.status(service);
            ServiceStatus::of(service, listen, own_claims, &by_resource, &claimed_hosts)
        });
        Self {
            node: registry.node.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            stopping: false,
            flows: registry.services().iter().map(open_flows).sum(),
            memory: MemoryStatus { used: usage.used, limit: usage.limit },
            services: statuses.collect(),
            exit: FlowCounts::of(&exit.stats()),
            draining: Vec::new(),
            records: Default::default(),
            shield: Default::default(),
            fleet: None,
            sandbox: Default::default(),
            postgres: farspan_postgres::PostgresPools::of(&services.node).status(),
            claims,
        }
    }

    pub fn mark_stopping(&mut self) {
        self.stopping = true;
        self.services.iter_mut().for_each(|service| service.state = "stopping".into());
    }
}

impl ServiceStatus {
    fn of(
        service: &farspan_service::RunningService,
        listen: &[WithPortRange<SocketAddr>],
        mut claims: Vec<ClaimStatus>,
        claims_of_others: &HashMap<&str, Vec<&ClaimStatus>>,
        claimed_hosts: &[&str],
    ) -> Self {
        let claim_error = claims.iter().find_map(|claim| {
            Some(format!("{}:{}: {}", claim.node, claim.ports, claim.error.as_ref()?))
        });
        if let Some((_, ports)) = service.config.name.split_once(':') {
            claims.extend(claims_of_others.get(ports).into_iter().flatten().copied().cloned());
        }
        let mut held = claims.iter().filter(|claim| claim.state == ClaimState::Held);
        let held_error = held.find_map(|claim| claim.error.clone());
        let stats = service.state.stats();
        let targets = service.target_statuses();
        let certificate = service.certificate.as_ref();
        let last_fault = stats.fault.as_ref().filter(|fault| !service.is_target_fault(fault));
        let error = certificate
            .and_then(|source| source.error())
            .or_else(|| service.uncovered_name(claimed_hosts))
            .or(claim_error)
            .or(held_error)
            .or(service.egress_error().map(|reason| reason.to_string()))
            .or_else(|| targets.iter().find_map(|target| target.error.clone()))
            .or(last_fault.map(ToString::to_string));
        let validity = certificate.and_then(|source| Some(source.current()?.validity.into_inner()));
        let publish_on = service.config.publish_on.iter().map(ToString::to_string);
        Self {
            name: service.config.name.to_string(),
            kind: service.config.kind.into(),
            listen: listen.iter().map(ToString::to_string).chain(publish_on).collect(),
            protocols: service.config.protocols.iter().map(ToString::to_string).collect(),
            state: if error.is_some() { "degraded" } else { "up" }.into(),
            error,
            targets,
            claims,
            certificate_starts: validity.map(|(start, _)| unix_seconds(start)),
            certificate_expires: validity.map(|(_, end)| unix_seconds(end)),
            of_kind: KindStatus::of(service),
            counts: FlowCounts::of(&stats),
        }
    }
}

impl FlowCounts {
    fn of(stats: &FlowStats) -> Self {
        Self {
            flows: stats.open,
            bytes_up: stats.bytes_up,
            bytes_down: stats.bytes_down,
            ended: nonzero(&stats.ended),
            dropped: nonzero(&stats.dropped),
            would_refuse: stats.would_refuse,
        }
    }
}

fn nonzero(counts: &[(impl Display, u64)]) -> BTreeMap<String, u64> {
    counts
        .iter()
        .filter(|(_, count)| *count > 0)
        .map(|(word, count)| (word.to_string(), *count))
        .collect()
}
