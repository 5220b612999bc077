//! Probing by a name that `status` shows: a service, one of its targets, or `SERVICE@NODE` for what
//! another node publishes here. Each target is reached as the service's flows reach it, with their
//! source address, relays, PROXY header and TLS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::Channel;
use farspan_mesh::IncomingFlow;
use farspan_mesh::proto::probe;
use farspan_mesh::proto::probe::ProbeRequest;
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol, Target, printable};
use farspan_net::CONNECT_TIMEOUT;
use farspan_net::proto::proxy_protocol;
use farspan_service::config::CLAIMED_HOST_PREFIX;
use farspan_service::targets::{TargetEndpoint, Targets};
use farspan_service::{FlowInfo, Router, RunningService, Tcp, close_gracefully, wait_connected};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{StepReport, by_mesh};

/// The targets that one probe dials at once.
const MAX_CONCURRENT_DIALS: usize = 64;
/// For another node's whole answer, which may have waited for a dial and a handshake.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 1 << 20;

/// The probes that this node runs for others at once. More are refused.
static REMOTE_PROBE_SLOTS: Semaphore = Semaphore::const_new(4);

type ProbeTargets = Vec<(Arc<Targets>, Arc<TargetEndpoint>)>;

/// Probes whatever `name` stands for on a node that runs `services`.
pub async fn by_name(
    router: &Router,
    services: &[Arc<RunningService>],
    name: &str,
) -> anyhow::Result<Vec<StepReport>> {
    let own_suffix = format!("@{}", router.mesh.name());
    let bare = name.strip_suffix(&own_suffix).unwrap_or(name);
    let is_named = |service: &&Arc<RunningService>| {
        let own = &*service.config.name;
        own == bare || own.strip_prefix(CLAIMED_HOST_PREFIX) == Some(bare)
    };
    let chosen = match (services.iter().find(is_named), name.parse::<Target>()) {
        (Some(service), _) => {
            let all = choose([service], |_| true);
            anyhow::ensure!(!all.is_empty(), "service {bare} has no target of its own to probe");
            all
        }
        (None, Ok(target)) => return Ok(by_address(router, &target).await),
        (None, Err(_)) => {
            let same = choose(services, |place| place.label == name);
            anyhow::ensure!(
                !same.is_empty(),
                "`farspan status` shows no service or target called {name:?}"
            );
            same
        }
    };
    let each = stream::iter(chosen).map(|(targets, place)| async move {
        match &*place.target {
            Target::Published { service, node } => {
                let asked = probe_remote(&targets.connector.router, node, service).await;
                asked.unwrap_or_else(|close_reason| vec![failed(&close_reason, None)])
            }
            _ => vec![dial(&targets, &place).await],
        }
    });
    Ok(each
        .buffered(MAX_CONCURRENT_DIALS)
        .concat()
        .await
        .into_iter()
        .map(StepReport::from)
        .collect())
}

/// Answers another node, about those of `services` alone that are published on it.
pub async fn serve(services: &[Arc<RunningService>], incoming: IncomingFlow<ProbeRequest>) {
    let IncomingFlow { entry, request: ProbeRequest(name), channel, .. } = incoming;
    let asker = channel.into_stream();
    let published = || {
        services.iter().filter(|it| {
            it.config.publish_on.iter().any(|publish_target| publish_target.node == entry)
        })
    };
    let reply = async {
        let _turn = REMOTE_PROBE_SLOTS
            .try_acquire()
            .map_err(|_| CloseReason::new(CloseCode::FlowLimit, Party::Node))?;
        let chosen = match published().find(|service| *service.config.name == name) {
            Some(service) => choose([service], |_| true),
            None => choose(published(), |place| place.target.to_string() == name),
        };
        if chosen.is_empty() {
            return Err(CloseReason::new(CloseCode::NotExposed, Party::Node)
                .with_detail(format_args!("{} is not published on {entry}", printable(&name))));
        }
        let each = stream::iter(chosen)
            .map(|(targets, place)| async move { dial(&targets, &place).await });
        let steps = each.buffered(MAX_CONCURRENT_DIALS).collect().await;
        asker.write_all(Party::Peer, &probe::encode_steps(steps)).await?;
        asker.finish(Party::Peer).await
    };
    let outcome = timeout(PROBE_TIMEOUT, asker.unless_reset(reply))
        .await
        .unwrap_or_else(|_| Err(timed_out()));
    asker.close(&outcome.err().unwrap_or(CloseReason::new(CloseCode::Finished, Party::Node)));
}

/// What an exit does not expose, it may still publish.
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
) -> ProbeTargets {
    let mut chosen = ProbeTargets::new();
    for targets in services.into_iter().flat_map(|service| service.handler.targets()) {
        let places = targets.pool.endpoints().into_iter().filter(|(_, place)| is_wanted(place));
        chosen.extend(places.map(|(_, place)| (targets.clone(), place)));
    }
    chosen
}

async fn dial(targets: &Targets, place: &TargetEndpoint) -> probe::ProbeStep {
    let name = &targets.service.name;
    if !targets.service.protocols.contains(&Protocol::Tcp) {
        let why = format_args!("service {name} is UDP only, and a probe makes a TCP connection");
        return failed(
            &CloseReason::new(CloseCode::Unsupported, Party::Node).with_detail(why),
            None,
        );
    }
    let start = Instant::now();
    let header = targets
        .config
        .send_proxy_protocol
        .map(|it| proxy_protocol::encode(it, Protocol::Tcp, None));
    let header = header.unwrap_or_default();
    let outcome = async {
        let flow_info = FlowInfo::internal(name);
        let (end, _) = targets
            .connect::<Tcp>(flow_info, place, &place.target, &header, CONNECT_TIMEOUT)
            .await?;
        wait_connected(&end).await.map(|()| close_gracefully(end))
    };
    let outcome = outcome.await;
    let time = Some(start.elapsed());
    let node = targets.connector.router.mesh.name();
    match outcome {
        Ok(()) => probe::ProbeStep {
            name: "dial".into(),
            ok: true,
            detail: format!("{node} has connected to {}", place.label),
            time,
        },
        Err(close_reason) => {
            let detail = format!("{} on {node}: {close_reason}", place.label);
            probe::ProbeStep { detail, ..failed(&close_reason, time) }
        }
    }
}

/// Has `node` probe what it publishes here under `name`.
async fn probe_remote(
    router: &Router,
    node: &NodeName,
    name: &str,
) -> Result<Vec<probe::ProbeStep>, CloseReason> {
    let request = ProbeRequest(name.into());
    let flow =
        router.mesh.open(node, Protocol::Tcp, &request, CONNECT_TIMEOUT).await?.into_stream();
    let malformed = |why| CloseReason::new(CloseCode::BadResponse, Party::Peer).with_detail(why);
    let read = async {
        let mut reply = Vec::new();
        while reply.len() < MAX_REPLY {
            match &*flow.read_chunk(Party::Peer).await? {
                [] => return probe::decode_steps(reply.into()).map_err(|error| malformed(error.0)),
                chunk => reply.extend_from_slice(chunk),
            }
        }
        Err(malformed("its answer is too long"))
    };
    let steps = timeout(PROBE_TIMEOUT, read).await.unwrap_or_else(|_| Err(timed_out()))?;
    flow.close(&CloseReason::new(CloseCode::Finished, Party::Node));
    let publish = probe::ProbeStep {
        name: "publish".into(),
        ok: true,
        detail: format!("{node} publishes {name} on {}", router.mesh.name()),
        time: None,
    };
    Ok([publish].into_iter().chain(steps).collect())
}

/// The step that `ending` belongs to.
fn failed(close_reason: &CloseReason, time: Option<Duration>) -> probe::ProbeStep {
    let name = match close_reason.code {
        CloseCode::UnknownNode | CloseCode::NodeDown | CloseCode::TrunkLost => "route",
        CloseCode::NotExposed => "expose",
        CloseCode::DnsError | CloseCode::DnsTimeout => "dns",
        CloseCode::TlsError | CloseCode::HandshakeTimeout => "tls",
        _ => "dial",
    };
    probe::ProbeStep { name: name.into(), ok: false, detail: close_reason.to_string(), time }
}

fn timed_out() -> CloseReason {
    CloseReason::new(CloseCode::ResponseTimeout, Party::Peer)
        .with_detail(format_args!("the probe took more than {PROBE_TIMEOUT:?}"))
}
