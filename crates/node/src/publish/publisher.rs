//! The claimant, which runs on the node that has the service. It keeps each claim alive, and
//! accepts the flows that the claim server sends. Removing a service releases its claims. A node
//! that merely stops keeps its reservations.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_acme::AcmeManager;
use farspan_flow::{Channel, StreamIo};
use farspan_mesh::proto::requests::{ClaimRequest, PublishedFlowRequest};
use farspan_mesh::{IncomingFlow, Mesh, backoff};
use farspan_model::{ClaimResource, CloseCode, NodeName, Party, PortRange, Protocol, printable};
use farspan_net::CONNECT_TIMEOUT;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_service::{AcceptedUdp, Binding, FlowKind, PublishedNames, RunningService, Udp};
use futures_util::future::{BoxFuture, join_all};
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{ClaimReply, ClaimStatus, ExternalNames, RELEASE};
use crate::listener::{ListenerConfig, RemoteIngress};

/// The longest reply of a claim server.
const MAX_LINE: u64 = 2048;
/// After an upgrade of the claim server, a refused claim waits this long, so that the holder claims
/// first.
const REFUSED_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long a release waits for a route to the claim server.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Publisher {
    mesh: Arc<Mesh>,
    services: RwLock<HashMap<Arc<str>, PublishedService>>,
    /// A claim outlives a reload, so that its port never closes.
    claims: Mutex<HashMap<Claim, ClaimTask>>,
    /// The names that a node in another process publishes, for a process that is in no mesh.
    pub external_names: ExternalNames,
}

struct PublishedService {
    service: Arc<RunningService>,
    listener: Arc<ListenerConfig>,
}

/// A claim of this node on another.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Claim {
    node: NodeName,
    request: ClaimRequest,
}

struct ClaimTask {
    state: watch::Receiver<ClaimReply>,
    is_released: watch::Sender<bool>,
    /// Whether the service will come back, in which case removing it does not release the claim.
    stays_reserved: bool,
    task: JoinSet<()>,
}

impl Publisher {
    pub(crate) fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let publisher = Arc::new(Self {
            mesh: mesh.clone(),
            services: RwLock::default(),
            claims: Mutex::default(),
            external_names: ExternalNames::default(),
        });
        let handler = publisher.clone();
        mesh.serve(move |incoming| handler.accept(incoming));
        publisher
    }

    /// Publishes exactly `services` from now on.
    pub(crate) fn reconcile<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<RunningService>> + Clone,
        acme: &Arc<AcmeManager>,
    ) {
        let publish = |service: &Arc<RunningService>| {
            let unbound = ([0; 4], 0).into();
            let listener = ListenerConfig::new(unbound, Binding::new(service), acme.clone()).into();
            let published = PublishedService { service: service.clone(), listener };
            (service.config.name.clone(), published)
        };
        let published = services.clone().filter(|service| !service.config.publish_on.is_empty());
        *self.services.write() = published.map(publish).collect();
        let mut claims = self.claims.lock();
        let mut previous = std::mem::take(&mut *claims);
        for claim in services.flat_map(|service| claims_of(service)) {
            claims.entry(claim.clone()).or_insert_with(|| {
                previous
                    .remove(&claim)
                    .unwrap_or_else(|| ClaimTask::start(self.mesh.clone(), claim))
            });
        }
        for removed in previous.into_values().filter(|task| !task.stays_reserved) {
            tokio::spawn(removed.release());
        }
    }

    /// Ends every claim without releasing it. Flows that are already on their way are still
    /// accepted.
    pub fn withdraw(&self) {
        self.claims.lock().clear();
    }

    /// Keeps the claims of `service` reserved for this node when the service is removed.
    pub fn keep_reserved(&self, service: &RunningService) {
        let mut claims = self.claims.lock();
        for claim in claims_of(service) {
            claims.entry(claim).and_modify(|task| task.stays_reserved = true);
        }
    }

    /// Releases the claims of `service`. The future completes once every claim server knows.
    pub fn release(&self, service: &RunningService) -> impl Future<Output = ()> + use<> {
        let mut claims = self.claims.lock();
        let all = join_all(
            claims_of(service).filter_map(|claim| claims.remove(&claim)).map(ClaimTask::release),
        );
        async move { _ = all.await }
    }

    pub fn status(&self, service: &RunningService) -> Vec<ClaimStatus> {
        let claims = self.claims.lock();
        claims_of(service).filter_map(|claim| Some(claim.status(claims.get(&claim)?))).collect()
    }

    /// Accepts a flow that a claim server has sent, if the service is published on that node.
    fn accept(&self, incoming: IncomingFlow<PublishedFlowRequest>) {
        let IncomingFlow { entry, protocol, request, channel } = incoming;
        let PublishedFlowRequest { id, service, client, server, host } = request;
        let resource = host.map_or(
            ClaimResource::Ports(PortRange { first: server.port(), last: server.port() }),
            ClaimResource::Host,
        );
        let found = self.services.read().get(&*service).and_then(|published| {
            let config = &published.service.config;
            let mut targets = config.publish_on.iter();
            let target = targets.find(|to| to.node == entry && to.resource.overlaps(&resource))?;
            let offset = target.resource.ports().map_or(0, |ports| server.port() - ports.first);
            config.protocols.contains(&protocol).then(|| (published.listener.clone(), offset))
        });
        let Some((listener, offset)) = found else {
            let why = format_args!(
                "{} does not publish {service} on {entry}:{}",
                self.mesh.name(),
                printable(&resource.to_string())
            );
            return channel.close(&CloseCode::NotExposed.by(Party::Node).with_detail(why));
        };
        let permit = listener.state().open(protocol, client);
        let mut record = permit.record();
        record.id = id;
        record.entry = Some(entry);
        drop(record);
        let addresses = ProxyAddresses { client, server };
        match protocol {
            Protocol::Tcp => {
                let remote = RemoteIngress { addresses, offset };
                listener.accept_stream(permit, channel.into_stream(), Some(remote));
            }
            Protocol::Udp | Protocol::Ip => {
                let client = Udp::from_mesh(channel);
                let accepted = AcceptedUdp { client, addresses, offset, handover: None };
                listener.accept_published_udp(permit, accepted);
            }
        }
    }
}

impl PublishedNames for Publisher {
    fn contains<'a>(&'a self, host: &'a str) -> BoxFuture<'a, bool> {
        let is_own =
            self.claims.lock().iter().any(|(claim, task)| claim.status(task).host() == Some(host));
        Box::pin(async move { is_own || self.external_names.contains(host).await })
    }
}

impl Claim {
    fn status(&self, task: &ClaimTask) -> ClaimStatus {
        ClaimStatus::new(&self.node, &self.request, task.state.borrow().clone())
    }
}

impl ClaimTask {
    fn start(mesh: Arc<Mesh>, claim: Claim) -> Self {
        let (sender, state) = watch::channel(ClaimReply::Waiting(None));
        let is_released = watch::Sender::new(false);
        let mut task = JoinSet::new();
        task.spawn(maintain_claim(mesh, claim, sender, is_released.subscribe()));
        Self { state, is_released, stays_reserved: false, task }
    }

    async fn release(mut self) {
        self.is_released.send_replace(true);
        let _ = timeout(RELEASE_TIMEOUT, self.task.join_next()).await;
    }
}

fn claims_of(service: &RunningService) -> impl Iterator<Item = Claim> {
    let config = &service.config;
    config.publish_on.iter().map(|target| Claim {
        node: target.node.clone(),
        request: ClaimRequest {
            service: config.name.to_string(),
            resource: target.resource.clone(),
            protocols: config.protocols,
            backup: config.is_backup,
        },
    })
}

/// Why the flow of a claim has ended.
enum ClaimOutcome {
    Released,
    /// The claim server's worker has a successor.
    Retired,
    Failed(String),
}

/// Makes `claim` again whenever its flow ends. Returns once the claim server knows of its release.
async fn maintain_claim(
    mesh: Arc<Mesh>,
    claim: Claim,
    state: watch::Sender<ClaimReply>,
    mut is_released: watch::Receiver<bool>,
) {
    let report = |new: ClaimReply| {
        if state.send_replace(new.clone()) != new {
            log_reply(&claim, &new);
        }
    };
    let mut delays = backoff();
    loop {
        let outcome = match mesh
            .open(&claim.node, Protocol::Tcp, &claim.request, CONNECT_TIMEOUT)
            .await
        {
            Ok(channel) => {
                let on_reply = |new| {
                    delays = backoff();
                    report(new)
                };
                tokio::select! {
                    biased;
                    () = channel.peer_draining() => ClaimOutcome::Retired,
                    outcome = hold_claim(channel.into_io(), &mut is_released, on_reply) => outcome,
                }
            }
            Err(reason) => ClaimOutcome::Failed(reason.to_string()),
        };
        let was_refused = matches!(*state.borrow(), ClaimReply::Refused(_));
        match outcome {
            ClaimOutcome::Released => return,
            ClaimOutcome::Retired if was_refused => sleep(REFUSED_RETRY_DELAY).await,
            ClaimOutcome::Retired => {}
            ClaimOutcome::Failed(why) => {
                report(ClaimReply::Waiting(Some(why)));
                sleep(delays.next().unwrap_or_default()).await;
            }
        }
    }
}

/// Reports each reply on `stream`, until either side ends the claim.
async fn hold_claim(
    stream: StreamIo,
    is_released: &mut watch::Receiver<bool>,
    report: impl FnMut(ClaimReply),
) -> ClaimOutcome {
    let mut stream = BufReader::with_capacity(MAX_LINE as usize, stream);
    tokio::select! {
        biased;
        () = async { _ = is_released.wait_for(|&is_released| is_released).await } => {}
        why = read_replies(&mut stream, report) => return ClaimOutcome::Failed(why),
    }
    if let Err(error) = stream.write_all(&[RELEASE]).await {
        return ClaimOutcome::Failed(error.to_string());
    }
    // The claim server ends the flow once it has read the release.
    read_replies(&mut stream, drop).await;
    ClaimOutcome::Released
}

/// Reports each reply, and returns why the replies have stopped.
async fn read_replies(
    stream: &mut BufReader<StreamIo>,
    mut report: impl FnMut(ClaimReply),
) -> String {
    loop {
        let mut line = String::new();
        if let Err(error) = stream.take(MAX_LINE).read_line(&mut line).await {
            return error.to_string();
        }
        match ClaimReply::from_line(&line) {
            Some(reply) => report(reply),
            None => return "it has dropped the claim".into(),
        }
    }
}

fn log_reply(Claim { node, request }: &Claim, reply: &ClaimReply) {
    let ClaimRequest { service, resource, .. } = request;
    match reply {
        ClaimReply::Held { address, error: None } => {
            info!("service {service} is published at {address}")
        }
        ClaimReply::Held { address, error: Some(error) } => {
            warn!("service {service} is published at {address}, but degraded: {error}")
        }
        ClaimReply::Waiting(Some(why)) | ClaimReply::Refused(why) => {
            warn!("service {service} is not published on {node}:{resource}, still trying: {why}")
        }
        ClaimReply::Waiting(None) => {}
    }
}
