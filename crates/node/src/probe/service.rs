//! Probes by a name that `farspan status` shows: a service, one of its targets, or `SERVICE@NODE`
//! for a service that another node publishes here. A probe reaches each target as the service's
//! flows do, with their source address, relays, PROXY header and TLS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::Channel;
use farspan_mesh::IncomingFlow;
use farspan_mesh::proto::probe::{ProbeRequest, ProbeStep, decode_steps, encode_steps};
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol, Target, printable};
use farspan_net::CONNECT_TIMEOUT;
use farspan_service::config::CLAIMED_HOST_PREFIX;
use farspan_service::targets::{TargetEndpoint, Targets};
use farspan_service::{Router, RunningService, Tcp, close_gracefully, wait_connected};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{StepReport, by_mesh, failed_step};

/// The most targets that one probe dials at once.
const MAX_CONCURRENT_DIALS: usize = 64;
/// The time limit for another node's whole reply, which may wait for a dial and a handshake.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 1 << 20;

/// Limits the probes that this node runs for others at once. More are refused.
static REMOTE_PROBE_SLOTS: Semaphore = Semaphore::const_new(4);

/// An endpoint, and the group of targets whose settings it is dialled with.
struct ProbeTarget {
    targets: Arc<Targets>,
    endpoint: Arc<TargetEndpoint>,
}

/// Probes whatever `name` stands for on a node that runs `services`.
pub async fn by_name(
    router: &Router,
    services: &[Arc<RunningService>],
    name: &str,
) -> anyhow::Result<Vec<StepReport>> {
    let local_suffix = format!("@{}", router.mesh.name());
    let bare = name.strip_suffix(&local_suffix).unwrap_or(name);
    let is_named = |service: &&Arc<RunningService>| {
        let service_name = &*service.config.name;
        service_name == bare || service_name.strip_prefix(CLAIMED_HOST_PREFIX) == Some(bare)
    };
    let chosen = match (services.iter().find(is_named), name.parse::<Target>()) {
        (Some(service), _) => {
            let all = choose([service], |_| true);
            anyhow::ensure!(!all.is_empty(), "service {bare} has no target of its own to probe");
            all
        }
        (None, Ok(target)) => return Ok(by_address(router, &target).await),
        (None, Err(_)) => {
            let same = choose(services, |endpoint| endpoint.label == name);
            anyhow::ensure!(
                !same.is_empty(),
                "`farspan status` shows no service or target called {name:?}"
            );
            same
        }
    };
    let steps = stream::iter(chosen).map(probe).buffered(MAX_CONCURRENT_DIALS).concat().await;
    Ok(steps.into_iter().map(StepReport::from).collect())
}

/// Answers another node's probe. It may probe only the `services` that are published on it.
pub async fn serve(services: &[Arc<RunningService>], incoming: IncomingFlow<ProbeRequest>) {
    let IncomingFlow { entry, request: ProbeRequest(name), channel, .. } = incoming;
    let flow = channel.into_stream();
    let published = || {
        services
            .iter()
            .filter(|service| service.config.publish_on.iter().any(|to| to.node == entry))
    };
    let reply = async {
        let _permit =
            REMOTE_PROBE_SLOTS.try_acquire().map_err(|_| CloseCode::FlowLimit.by(Party::Node))?;
        let chosen = match published().find(|service| *service.config.name == name) {
            Some(service) => choose([service], |_| true),
            None => choose(published(), |endpoint| endpoint.target.to_string() == name),
        };
        if chosen.is_empty() {
            return Err(CloseCode::NotExposed
                .by(Party::Node)
                .with_detail(format_args!("{} is not published on {entry}", printable(&name))));
        }
        let steps = stream::iter(chosen).map(dial).buffered(MAX_CONCURRENT_DIALS).collect().await;
        flow.write_all(Party::Peer, &encode_steps(steps)).await?;
        flow.finish(Party::Peer).await
    };
    let outcome =
        timeout(PROBE_TIMEOUT, flow.unless_reset(reply)).await.unwrap_or_else(|_| Err(timed_out()));
    flow.close(&outcome.err().unwrap_or(CloseCode::Finished.by(Party::Node)));
}

/// Probes an address. If its exit does not expose it, the exit may still publish it.
async fn by_address(router: &Router, target: &Target) -> Vec<StepReport> {
    let steps = by_mesh(router, target).await;
    if steps.last().is_some_and(|last| last.step == "expose" && !last.ok)
        && let (Some(exit), Some(authority)) = (target.exit(), target.authority())
        && let Ok(published) = probe_remote(router, exit, &authority.to_string()).await
    {
        return published.into_iter().map(StepReport::from).collect();
    }
    steps
}

fn choose<'a>(
    services: impl IntoIterator<Item = &'a Arc<RunningService>>,
    is_wanted: impl Fn(&TargetEndpoint) -> bool,
) -> Vec<ProbeTarget> {
    let mut chosen = Vec::new();
    for targets in services.into_iter().flat_map(|service| service.handler.targets()) {
        let endpoints = targets.pool.endpoints().into_iter().map(|(_, endpoint)| endpoint);
        let wanted = endpoints.filter(|endpoint| is_wanted(endpoint));
        chosen.extend(wanted.map(|endpoint| ProbeTarget { targets: targets.clone(), endpoint }));
    }
    chosen
}

async fn probe(target: ProbeTarget) -> Vec<ProbeStep> {
    let Target::Published { service, node } = &*target.endpoint.target else {
        return vec![dial(target).await];
    };
    let steps = probe_remote(&target.targets.connector.router, node, service).await;
    steps.unwrap_or_else(|reason| vec![failed(&reason, None)])
}

async fn dial(ProbeTarget { targets, endpoint }: ProbeTarget) -> ProbeStep {
    let name = &targets.service.name;
    if !targets.service.protocols.contains(&Protocol::Tcp) {
        let why = format_args!("service {name} is UDP only, and a probe makes a TCP connection");
        let reason = CloseCode::Unsupported.by(Party::Node).with_detail(why);
        return failed(&reason, None);
    }
    let start = Instant::now();
    let outcome = async {
        let end = targets.connect_internal::<Tcp>(&endpoint, CONNECT_TIMEOUT).await?;
        wait_connected(&end).await.map(|()| close_gracefully(end))
    };
    let outcome = outcome.await;
    let time = Some(start.elapsed());
    let node = targets.connector.router.mesh.name();
    match outcome {
        Ok(()) => ProbeStep {
            name: "dial".into(),
            ok: true,
            detail: format!("{node} has connected to {}", endpoint.label),
            time,
        },
        Err(reason) => {
            let detail = format!("{} on {node}: {reason}", endpoint.label);
            ProbeStep { detail, ..failed(&reason, time) }
        }
    }
}

/// Asks `node` to probe the service or target that it publishes here under `name`.
async fn probe_remote(
    router: &Router,
    node: &NodeName,
    name: &str,
) -> Result<Vec<ProbeStep>, CloseReason> {
    let request = ProbeRequest(name.into());
    let flow =
        router.mesh.open(node, Protocol::Tcp, &request, CONNECT_TIMEOUT).await?.into_stream();
    let malformed = |why| CloseCode::BadResponse.by(Party::Peer).with_detail(why);
    let read = async {
        let mut reply = Vec::new();
        while reply.len() < MAX_REPLY {
            match &*flow.read_chunk(Party::Peer).await? {
                [] => return decode_steps(reply.into()).map_err(|error| malformed(error.0)),
                chunk => reply.extend_from_slice(chunk),
            }
        }
        Err(malformed("its answer is too long"))
    };
    let steps = timeout(PROBE_TIMEOUT, read).await.unwrap_or_else(|_| Err(timed_out()))?;
    flow.close(&CloseCode::Finished.by(Party::Node));
    let publish = ProbeStep {
        name: "publish".into(),
        ok: true,
        detail: format!("{node} publishes {name} on {}", router.mesh.name()),
        time: None,
    };
    Ok([publish].into_iter().chain(steps).collect())
}

fn failed(reason: &CloseReason, time: Option<Duration>) -> ProbeStep {
    let name = failed_step(reason);
    ProbeStep { name: name.into(), ok: false, detail: reason.to_string(), time }
}

fn timed_out() -> CloseReason {
    CloseCode::ResponseTimeout
        .by(Party::Peer)
        .with_detail(format_args!("the probe took more than {PROBE_TIMEOUT:?}"))
}
