//! What `farspan status` reports, and the metrics are drawn from. Its JSON form is public.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use farspan_flow::{FlowRegistry, FlowStats, ServiceState};
use farspan_model::units::millis;
use farspan_model::{Protocol, WithPortRange};
use farspan_service::targets::MemberStatus;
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
    /// Of every service, those that a reload has removed included, and of the exit.
    pub flows: u64,
    pub memory: MemoryStatus,
    pub services: Vec<ServiceStatus>,
    /// The flows that this node dials for others.
    pub exit: FlowCounts,
    /// Earlier workers that still carry flows.
    pub draining: Vec<DrainingWorker>,
    /// Those of other nodes on this one, held or not.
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
    /// Those that it makes, or those of other nodes on its ports.
    pub claims: Vec<ClaimStatus>,
    /// Both in seconds since 1970.
    pub certificate_starts: Option<u64>,
    pub certificate_expires: Option<u64>,
    #[serde(flatten)]
    pub of_kind: KindStatus,
    #[serde(flatten)]
    pub counts: FlowCounts,
}

#[derive(Serialize, Deserialize)]
pub struct TargetStatus {
    pub target: String,
    pub flows: usize,
    /// False while `state` is `down`.
    pub up: bool,
    /// `up` or `down`, as a flow or a check last found it, or else `unknown`.
    #[serde(default)]
    pub state: String,
    /// Why it is down.
    pub error: Option<String>,
    /// When it was first and last found in that state, in seconds since 1970.
    pub since: Option<u64>,
    pub checked: Option<u64>,
    pub weight: u32,
    pub backup: bool,
    pub connect_ms: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct FlowCounts {
    pub flows: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Flows, by the reasons that have occurred.
    pub ended: BTreeMap<String, u64>,
    /// Datagrams, likewise.
    pub dropped: BTreeMap<String, u64>,
    /// Ended flows that rules which only watch would have refused.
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
        let accounts = registry.services();
        let open = accounts
            .iter()
            .flat_map(|account| Protocol::ALL.iter().map(|&it| account.flow_count(it) as u64));
        let mut by_plot = HashMap::<_, Vec<_>>::new();
        claims.iter().for_each(|claim| by_plot.entry(&*claim.ports).or_default().push(claim));
        let mut claimed_hosts: Vec<_> =
            services.iter().filter_map(|(service, _)| service.config.claimed_host()).collect();
        claimed_hosts.sort();
        Self {
            node: registry.node.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            stopping: false,
            flows: open.sum(),
            memory: MemoryStatus { used: usage.used, limit: usage.limit },
            services: services
                .iter()
                .map(|(service, listen)| {
                    ServiceStatus::of(
                        service,
                        listen,
                        services.publisher.status(service),
                        &by_plot,
                        &claimed_hosts,
                    )
                })
                .collect(),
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
        of_others: &HashMap<&str, Vec<&ClaimStatus>>,
        claimed_hosts: &[&str],
    ) -> Self {
        let unheld = claims.iter().find_map(|claim| {
            Some(format!("{}:{}: {}", claim.node, claim.ports, claim.error.as_ref()?))
        });
        if let Some((_, ports)) = service.config.name.split_once(':') {
            claims.extend(of_others.get(ports).into_iter().flatten().copied().cloned());
        }
        let mut held = claims.iter().filter(|claim| claim.state == ClaimState::Held);
        let unusable = held.find_map(|claim| claim.error.clone());
        let tally = service.state.stats();
        let members = service.members();
        let certificate = service.certificate.as_ref();
        let last_fault = tally.fault.as_ref().filter(|fault| !service.is_target_fault(fault));
        let fault = members.iter().find_map(|member| member.failure.as_ref()).or(last_fault);
        let error = certificate
            .and_then(|it| it.error())
            .or_else(|| service.uncovered_name(claimed_hosts))
            .or(unheld)
            .or(unusable)
            .or(service.egress_error().map(|close_reason| close_reason.to_string()))
            .or(fault.map(ToString::to_string));
        let validity = certificate.and_then(|it| Some(it.current()?.validity.into_inner()));
        let seconds = |time: std::time::SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
        };
        let target = |member: MemberStatus| TargetStatus {
            up: member.failure.is_none(),
            state: member.state().into(),
            error: member.failure.map(|failure| failure.to_string()),
            since: member.since.map(seconds),
            checked: member.checked.map(seconds),
            target: member.target,
            flows: member.flows,
            weight: member.weight,
            backup: member.backup,
            connect_ms: member.latency.map(millis),
        };
        Self {
            name: service.config.name.to_string(),
            kind: service.config.kind.into(),
            listen: listen
                .iter()
                .map(ToString::to_string)
                .chain(service.config.publish_on.iter().map(ToString::to_string))
                .collect(),
            protocols: service.config.protocols.iter().map(ToString::to_string).collect(),
            state: if error.is_some() { "degraded" } else { "up" }.into(),
            error,
            targets: members.into_iter().map(target).collect(),
            claims,
            certificate_starts: validity.map(|(start, _)| seconds(start)),
            certificate_expires: validity.map(|(_, end)| seconds(end)),
            of_kind: KindStatus::of(service),
            counts: FlowCounts::of(&tally),
        }
    }
}

impl FlowCounts {
    fn of(tally: &FlowStats) -> Self {
        Self {
            flows: tally.open,
            bytes_up: tally.bytes_up,
            bytes_down: tally.bytes_down,
            ended: nonzero(&tally.ended),
            dropped: nonzero(&tally.dropped),
            would_refuse: tally.would_refuse,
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
