//! The side of a claim that has the service. It claims for ever, and takes the flows that come.
//! Only a service that is removed releases its claims. Those of a node that stops stay reserved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_acme::AcmeManager;
use farspan_flow::{Channel, StreamIo};
use farspan_mesh::proto::requests::{ClaimRequest, PublishedFlowRequest};
use farspan_mesh::{IncomingFlow, Mesh, backoff};
use farspan_model::{
    ClaimResource, CloseCode, CloseReason, NodeName, Party, PortRange, Protocol, printable,
};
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

const MAX_LINE: u64 = 2048;
/// After an upgrade of the host, a claim that it had refused lets the holder claim first.
const REFUSED_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long a release waits for a way to the host.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Publisher {
    mesh: Arc<Mesh>,
    services: RwLock<HashMap<Arc<str>, PublishedService>>,
    /// They outlive reloads, so that their ports never close.
    claims: Mutex<HashMap<(NodeName, ClaimRequest), ClaimTask>>,
    /// What a node in another process publishes, if this one is in no mesh.
    pub external_names: ExternalNames,
}

type PublishedService = (Arc<RunningService>, Arc<ListenerConfig>);

struct ClaimTask {
    state: watch::Receiver<ClaimReply>,
    is_released: watch::Sender<bool>,
    /// Its service will be back, so removing that does not release it.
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
        let own = publisher.clone();
        mesh.serve(move |incoming| own.accept(incoming));
        publisher
    }

    /// Publishes exactly `services` from now on.
    pub(crate) fn reconcile<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<RunningService>> + Clone,
        acme: &Arc<AcmeManager>,
    ) {
        let listener_config = |own: &Arc<RunningService>| {
            let listener_config =
                ListenerConfig::new(([0; 4], 0).into(), Binding::new(own), acme.clone());
            (own.config.name.clone(), (own.clone(), listener_config.into()))
        };
        *self.services.write() = services
            .clone()
            .filter(|own| !own.config.publish_on.is_empty())
            .map(listener_config)
            .collect();
        let mut claims = self.claims.lock();
        let mut previous = std::mem::take(&mut *claims);
        for key in services.flat_map(|own| claims_of(own)) {
            claims.entry(key.clone()).or_insert_with(|| {
                previous.remove(&key).unwrap_or_else(|| ClaimTask::start(self.mesh.clone(), key))
            });
        }
        for removed in previous.into_values().filter(|kept| !kept.stays_reserved) {
            tokio::spawn(removed.release());
        }
    }

    /// Ends every claim, and releases none. Flows that are already on their way are still taken.
    pub fn withdraw(&self) {
        self.claims.lock().clear();
    }

    /// Has the claims of `own` stay reserved for this node when that service is removed.
    pub fn keep_reserved(&self, own: &RunningService) {
        let mut claims = self.claims.lock();
        for key in claims_of(own) {
            claims.entry(key).and_modify(|kept| kept.stays_reserved = true);
        }
    }

    /// Releases the claims of `own`. What it returns is ready once their hosts have heard of that.
    pub fn release(&self, own: &RunningService) -> impl Future<Output = ()> + use<> {
        let mut claims = self.claims.lock();
        let all =
            join_all(claims_of(own).filter_map(|key| claims.remove(&key)).map(ClaimTask::release));
        async move { _ = all.await }
    }

    pub fn status(&self, own: &RunningService) -> Vec<ClaimStatus> {
        let claims = self.claims.lock();
        claims_of(own)
            .filter_map(|key| {
                Some(ClaimStatus::new(&key.0, &key.1, claims.get(&key)?.state.borrow().clone()))
            })
            .collect()
    }

    fn accept(
        &self,
        IncomingFlow { entry, protocol, request, channel }: IncomingFlow<PublishedFlowRequest>,
    ) {
        let PublishedFlowRequest { id, service, client, server, host } = request;
        let resource = host.map_or(
            ClaimResource::Ports(PortRange { first: server.port(), last: server.port() }),
            ClaimResource::Host,
        );
        let found = self.services.read().get(&*service).and_then(|(own, listener_config)| {
            let publish_target = own.config.publish_on.iter().find(|publish_target| {
                publish_target.node == entry && publish_target.resource.overlaps(&resource)
            })?;
            own.config.protocols.contains(&protocol).then(|| {
                (
                    listener_config.clone(),
                    publish_target.resource.ports().map_or(0, |ports| server.port() - ports.first),
                )
            })
        });
        let Some((listener_config, offset)) = found else {
            let why = format_args!(
                "{} does not publish {service} on {entry}:{}",
                self.mesh.name(),
                printable(&resource.to_string())
            );
            return channel
                .close(&CloseReason::new(CloseCode::NotExposed, Party::Node).with_detail(why));
        };
        let permit = listener_config.state().open(protocol, client);
        let mut record = permit.record();
        (record.id, record.entry) = (id, Some(entry));
        drop(record);
        let addresses = ProxyAddresses { client, server };
        match protocol {
            Protocol::Tcp => {
                let remote = RemoteIngress { addresses, offset };
                listener_config.accept_stream(permit, channel.into_stream(), Some(remote));
            }
            Protocol::Udp | Protocol::Ip => {
                let client = Udp::from_mesh(channel);
                listener_config.accept_published_udp(
                    permit,
                    AcceptedUdp { client, addresses, offset, handover: None },
                );
            }
        }
    }
}

impl PublishedNames for Publisher {
    fn contains<'a>(&'a self, host: &'a str) -> BoxFuture<'a, bool> {
        let is_own = self.claims.lock().iter().any(|((node, claim), task)| {
            ClaimStatus::new(node, claim, task.state.borrow().clone()).host() == Some(host)
        });
        Box::pin(async move { is_own || self.external_names.contains(host).await })
    }
}

impl ClaimTask {
    fn start(mesh: Arc<Mesh>, key: (NodeName, ClaimRequest)) -> Self {
        let (report, state) = watch::channel(ClaimReply::Waiting(None));
        let is_released = watch::Sender::new(false);
        let mut task = JoinSet::new();
        task.spawn(maintain_claim(mesh, key, report, is_released.subscribe()));
        Self { state, is_released, stays_reserved: false, task }
    }

    async fn release(mut self) {
        self.is_released.send_replace(true);
        let _ = timeout(RELEASE_TIMEOUT, self.task.join_next()).await;
    }
}

fn claims_of(own: &RunningService) -> impl Iterator<Item = (NodeName, ClaimRequest)> {
    let config = &own.config;
    config.publish_on.iter().map(|publish_target| {
        (
            publish_target.node.clone(),
            ClaimRequest {
                service: config.name.to_string(),
                resource: publish_target.resource.clone(),
                protocols: config.protocols,
                backup: config.is_backup,
            },
        )
    })
}

/// Why the flow of a claim has ended.
enum ClaimOutcome {
    Released,
    /// The host's worker has a successor.
    Retired,
    Failed(String),
}

/// Returns once the host has heard of the claim's release.
async fn maintain_claim(
    mesh: Arc<Mesh>,
    (node, claim): (NodeName, ClaimRequest),
    standing: watch::Sender<ClaimReply>,
    mut is_released: watch::Receiver<bool>,
) {
    let report = |new: ClaimReply| {
        if standing.send_replace(new.clone()) != new {
            log(&node, &claim, &new);
        }
    };
    let mut pauses = backoff();
    loop {
        let outcome = match mesh.open(&node, Protocol::Tcp, &claim, CONNECT_TIMEOUT).await {
            Ok(channel) => {
                let on_news = |new| {
                    pauses = backoff();
                    report(new)
                };
                tokio::select! {
                    biased;
                    () = channel.peer_draining() => ClaimOutcome::Retired,
                    outcome = hold_claim(channel.into_io(), &mut is_released, on_news) => outcome,
                }
            }
            Err(close_reason) => ClaimOutcome::Failed(close_reason.to_string()),
        };
        let was_refused = matches!(*standing.borrow(), ClaimReply::Refused(_));
        match outcome {
            ClaimOutcome::Released => return,
            ClaimOutcome::Retired if was_refused => sleep(REFUSED_RETRY_DELAY).await,
            ClaimOutcome::Retired => {}
            ClaimOutcome::Failed(why) => {
                report(ClaimReply::Waiting(Some(why)));
                sleep(pauses.next().unwrap_or_default()).await;
            }
        }
    }
}

/// Reports what the host says on `stream`, until either side ends the claim.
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
    // The host ends the flow once it has read that.
    read_replies(&mut stream, drop).await;
    ClaimOutcome::Released
}

/// Reports what the host says, and returns why it has stopped.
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
            Some(standing) => report(standing),
            None => return "it has dropped the claim".into(),
        }
    }
}

fn log(
    node: &NodeName,
    ClaimRequest { service, resource, .. }: &ClaimRequest,
    standing: &ClaimReply,
) {
    match standing {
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
