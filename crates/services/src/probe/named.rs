//! Probing by a name that `status` shows: a service, one of its targets, or `SERVICE@NODE` for what
//! another node publishes here. Each target is reached as the service's flows reach it, with their
//! source address, relays, PROXY header and TLS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_config::CLAIMED_HOST;
use farspan_flow::FarEnd;
use farspan_mesh::Incoming;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason, Target, printable};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_wire::probe::{self, Probe};
use farspan_wire::proxy;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Step, by_mesh};
use crate::kind::Tcp;
use crate::route::{Errand, connected, part};
use crate::targets::{Place, Targets};
use crate::{Router, Service};

/// The targets that one probe dials at once.
const PARALLEL: usize = 64;
/// For another node's whole answer, which may have waited for a dial and a handshake.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 1 << 20;

/// The probes that this node runs for others at once. More are refused.
static FOR_OTHERS: Semaphore = Semaphore::const_new(4);

type Choice = Vec<(Arc<Targets>, Arc<Place>)>;

/// Probes whatever `name` stands for on a node that runs `services`.
pub async fn by_name(
    router: &Router,
    services: &[Arc<Service>],
    name: &str,
) -> anyhow::Result<Vec<Step>> {
    let own_suffix = format!("@{}", router.mesh.name());
    let bare = name.strip_suffix(&own_suffix).unwrap_or(name);
    let is_named = |service: &&Arc<Service>| {
        let own = &*service.plan.name;
        own == bare || own.strip_prefix(CLAIMED_HOST) == Some(bare)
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
                let asked = ask(&targets.way_out.router, node, service).await;
                asked.unwrap_or_else(|ending| vec![failed(&ending, None)])
            }
            _ => vec![dial(&targets, &place).await],
        }
    });
    Ok(each.buffered(PARALLEL).concat().await.into_iter().map(Step::from).collect())
}

/// Answers another node, about those of `services` alone that are published on it.
pub async fn answer(services: &[Arc<Service>], incoming: Incoming<Probe>) {
    let Incoming { entry, request: Probe(name), channel, .. } = incoming;
    let asker = channel.into_stream();
    let published =
        || services.iter().filter(|it| it.plan.on.iter().any(|berth| berth.node == entry));
    let reply = async {
        let _turn =
            FOR_OTHERS.try_acquire().map_err(|_| Ending::new(Reason::FlowLimit, Party::Node))?;
        let chosen = match published().find(|service| *service.plan.name == name) {
            Some(service) => choose([service], |_| true),
            None => choose(published(), |place| place.target.to_string() == name),
        };
        if chosen.is_empty() {
            return Err(Ending::new(Reason::NotExposed, Party::Node)
                .because(format_args!("{} is not published on {entry}", printable(&name))));
        }
        let each = stream::iter(chosen)
            .map(|(targets, place)| async move { dial(&targets, &place).await });
        let steps = each.buffered(PARALLEL).collect().await;
        asker.write_all(Party::Peer, &probe::encode_steps(steps)).await?;
        asker.attend(Party::Peer, |cx| asker.poll_finish(cx)).await
    };
    let outcome =
        timeout(PATIENCE, asker.unless_reset(reply)).await.unwrap_or_else(|_| Err(late()));
    asker.close(&outcome.err().unwrap_or(Ending::new(Reason::Finished, Party::Node)));
}

/// What an exit does not expose, it may still publish.
async fn by_address(router: &Router, target: &Target) -> Vec<Step> {
    let steps = by_mesh(router, target).await;
    if steps.last().is_some_and(|last| last.step == "expose" && !last.ok)
        && let (Some(exit), Some(authority)) = (target.exit(), target.authority())
        && let Ok(published) = ask(router, exit, &authority.to_string()).await
    {
        return published.into_iter().map(Step::from).collect();
    }
    steps
}

fn choose<'a>(
    services: impl IntoIterator<Item = &'a Arc<Service>>,
    is_wanted: impl Fn(&Place) -> bool,
) -> Choice {
    let mut chosen = Choice::new();
    for targets in services.into_iter().flat_map(|service| service.targets()) {
        let places = targets.pool.places().into_iter().filter(|(_, place)| is_wanted(place));
        chosen.extend(places.map(|(_, place)| (targets.clone(), place)));
    }
    chosen
}

async fn dial(targets: &Targets, place: &Place) -> probe::Step {
    let name = &targets.service.name;
    if !targets.service.protocols.contains(&Protocol::Tcp) {
        let why = format_args!("service {name} is UDP only, and a probe makes a TCP connection");
        return failed(&Ending::new(Reason::Unsupported, Party::Node).because(why), None);
    }
    let start = Instant::now();
    let header = targets.plan.send_proxy_protocol.map(|it| proxy::encode(it, Protocol::Tcp, None));
    let header = header.unwrap_or_default();
    let outcome = async {
        let errand = Errand::own(name);
        let (end, _) =
            targets.connect::<Tcp>(errand, place, &place.target, &header, CONNECT_TIMEOUT).await?;
        connected(&end).await.map(|()| part(end))
    };
    let outcome = outcome.await;
    let time = Some(start.elapsed());
    let node = targets.way_out.router.mesh.name();
    match outcome {
        Ok(()) => probe::Step {
            name: "dial".into(),
            ok: true,
            detail: format!("{node} has connected to {}", place.label),
            time,
        },
        Err(ending) => {
            let detail = format!("{} on {node}: {ending}", place.label);
            probe::Step { detail, ..failed(&ending, time) }
        }
    }
}

/// Has `node` probe what it publishes here under `name`.
async fn ask(router: &Router, node: &NodeName, name: &str) -> Result<Vec<probe::Step>, Ending> {
    let request = Probe(name.into());
    let flow =
        router.mesh.open(node, Protocol::Tcp, &request, CONNECT_TIMEOUT).await?.into_stream();
    let malformed = |why| Ending::new(Reason::BadResponse, Party::Peer).because(why);
    let read = async {
        let mut reply = Vec::new();
        while reply.len() < MAX_REPLY {
            match &*flow.attend(Party::Peer, |cx| flow.poll_chunk(cx)).await? {
                [] => return probe::decode_steps(reply.into()).map_err(|error| malformed(error.0)),
                chunk => reply.extend_from_slice(chunk),
            }
        }
        Err(malformed("its answer is too long"))
    };
    let steps = timeout(PATIENCE, read).await.unwrap_or_else(|_| Err(late()))?;
    flow.close(&Ending::new(Reason::Finished, Party::Node));
    let publish = probe::Step {
        name: "publish".into(),
        ok: true,
        detail: format!("{node} publishes {name} on {}", router.mesh.name()),
        time: None,
    };
    Ok([publish].into_iter().chain(steps).collect())
}

/// The step that `ending` belongs to.
fn failed(ending: &Ending, time: Option<Duration>) -> probe::Step {
    let name = match ending.reason {
        Reason::UnknownNode | Reason::NodeDown | Reason::TrunkLost => "route",
        Reason::NotExposed => "expose",
        Reason::DnsError | Reason::DnsTimeout => "dns",
        Reason::TlsError | Reason::HandshakeTimeout => "tls",
        _ => "dial",
    };
    probe::Step { name: name.into(), ok: false, detail: ending.to_string(), time }
}

fn late() -> Ending {
    Ending::new(Reason::ResponseTimeout, Party::Peer)
        .because(format_args!("the probe took more than {PATIENCE:?}"))
}
