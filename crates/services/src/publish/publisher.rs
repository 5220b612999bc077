//! The side of a claim that has the service. It claims for ever, and takes the flows that come.
//! Only a service that is removed releases its claims. Those of a node that stops stay reserved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{End, FarEnd, StreamIo};
use farspan_mesh::{Incoming, Mesh, backoff};
use farspan_model::{Ending, NodeName, Party, Plot, Ports, Protocol, Reason, printable};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_transport::acme::Acme;
use farspan_wire::proxy::Ends;
use farspan_wire::requests::{Claim, Visit};
use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{ClaimStatus, PublishedNames, RELEASE, Standing};
use crate::Service;
use crate::door::{Door, WayIn};

const MAX_LINE: u64 = 2048;
/// After an upgrade of the host, a claim that it had refused lets the holder claim first.
const DEFERENCE: Duration = Duration::from_secs(5);
/// How long a release waits for a way to the host.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Publisher {
    mesh: Arc<Mesh>,
    doors: RwLock<HashMap<Arc<str>, Entrance>>,
    /// They outlive reloads, so that their ports never close.
    claims: Mutex<HashMap<(NodeName, Claim), Kept>>,
    /// What a node in another process publishes, if this one is in no mesh.
    pub elsewhere: PublishedNames,
}

type Entrance = (Arc<Service>, Arc<Door>);

struct Kept {
    standing: watch::Receiver<Standing>,
    is_released: watch::Sender<bool>,
    /// Its service will be back, so removing that does not release it.
    stays_reserved: bool,
    task: JoinSet<()>,
}

impl Publisher {
    pub(crate) fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let publisher = Arc::new(Self {
            mesh: mesh.clone(),
            doors: RwLock::default(),
            claims: Mutex::default(),
            elsewhere: PublishedNames::default(),
        });
        let own = publisher.clone();
        mesh.serve(move |incoming| own.receive(incoming));
        publisher
    }

    /// Publishes exactly `services` from now on.
    pub(crate) fn tend<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<Service>> + Clone,
        acme: &Arc<Acme>,
    ) {
        let door = |own: &Arc<Service>| {
            let door = Door::new(([0; 4], 0).into(), WayIn::to(own), acme.clone());
            (own.plan.name.clone(), (own.clone(), door.into()))
        };
        *self.doors.write() =
            services.clone().filter(|own| !own.plan.on.is_empty()).map(door).collect();
        let mut claims = self.claims.lock();
        let mut earlier = std::mem::take(&mut *claims);
        for key in services.flat_map(|own| claims_of(own)) {
            claims.entry(key.clone()).or_insert_with(|| {
                earlier.remove(&key).unwrap_or_else(|| Kept::start(self.mesh.clone(), key))
            });
        }
        for removed in earlier.into_values().filter(|kept| !kept.stays_reserved) {
            tokio::spawn(removed.release());
        }
    }

    /// Ends every claim, and releases none. Flows that are already on their way are still taken.
    pub fn withdraw(&self) {
        self.claims.lock().clear();
    }

    /// Has the claims of `own` stay reserved for this node when that service is removed.
    pub fn keep_reserved(&self, own: &Service) {
        let mut claims = self.claims.lock();
        for key in claims_of(own) {
            claims.entry(key).and_modify(|kept| kept.stays_reserved = true);
        }
    }

    /// Releases the claims of `own`. What it returns is ready once their hosts have heard of that.
    pub fn release(&self, own: &Service) -> impl Future<Output = ()> + use<> {
        let mut claims = self.claims.lock();
        let all = join_all(claims_of(own).filter_map(|key| claims.remove(&key)).map(Kept::release));
        async move { _ = all.await }
    }

    /// Whether clients reach something that the node on this machine publishes by the name `host`.
    pub(crate) async fn is_published_as(&self, host: &str) -> bool {
        let is_own = self.claims.lock().iter().any(|((node, claim), kept)| {
            ClaimStatus::new(node, claim, kept.standing.borrow().clone()).host() == Some(host)
        });
        is_own || self.elsewhere.contains(host).await
    }

    pub fn status(&self, own: &Service) -> Vec<ClaimStatus> {
        let claims = self.claims.lock();
        claims_of(own)
            .filter_map(|key| {
                Some(ClaimStatus::new(&key.0, &key.1, claims.get(&key)?.standing.borrow().clone()))
            })
            .collect()
    }

    fn receive(&self, Incoming { entry, protocol, request, channel }: Incoming<Visit>) {
        let Visit { id, service, client, server, host } = request;
        let plot = host
            .map_or(Plot::Ports(Ports { first: server.port(), last: server.port() }), Plot::Host);
        let found = self.doors.read().get(&*service).and_then(|(own, door)| {
            let berth = own
                .plan
                .on
                .iter()
                .find(|berth| berth.node == entry && berth.plot.overlaps(&plot))?;
            own.plan.protocols.contains(&protocol).then(|| {
                (door.clone(), berth.plot.ports().map_or(0, |ports| server.port() - ports.first))
            })
        });
        let Some((door, offset)) = found else {
            let why = format_args!(
                "{} does not publish {service} on {entry}:{}",
                self.mesh.name(),
                printable(&plot.to_string())
            );
            return channel.close(&Ending::new(Reason::NotExposed, Party::Node).because(why));
        };
        let permit = door.account().open(protocol, client);
        let mut record = permit.record();
        (record.id, record.entry) = (id, Some(entry));
        drop(record);
        match protocol {
            Protocol::Tcp => door.receive_published(
                permit,
                channel.into_stream(),
                Ends { client, server },
                offset,
            ),
            Protocol::Udp | Protocol::Ip => door.receive_published_datagrams(
                permit,
                End::Boxed(Box::new(channel)),
                Ends { client, server },
                offset,
            ),
        }
    }
}

impl Kept {
    fn start(mesh: Arc<Mesh>, key: (NodeName, Claim)) -> Self {
        let (report, standing) = watch::channel(Standing::Waiting(None));
        let is_released = watch::Sender::new(false);
        let mut task = JoinSet::new();
        task.spawn(keep(mesh, key, report, is_released.subscribe()));
        Self { standing, is_released, stays_reserved: false, task }
    }

    async fn release(mut self) {
        self.is_released.send_replace(true);
        let _ = timeout(RELEASE_TIMEOUT, self.task.join_next()).await;
    }
}

fn claims_of(own: &Service) -> impl Iterator<Item = (NodeName, Claim)> {
    let plan = &own.plan;
    plan.on.iter().map(|berth| {
        (
            berth.node.clone(),
            Claim {
                service: plan.name.to_string(),
                plot: berth.plot.clone(),
                protocols: plan.protocols,
                backup: plan.is_backup,
            },
        )
    })
}

/// Why the flow of a claim has ended.
enum Outcome {
    Released,
    /// The host's worker has a successor.
    Retired,
    Failed(String),
}

/// Returns once the host has heard of the claim's release.
async fn keep(
    mesh: Arc<Mesh>,
    (node, claim): (NodeName, Claim),
    standing: watch::Sender<Standing>,
    mut is_released: watch::Receiver<bool>,
) {
    let report = |new: Standing| {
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
                    () = channel.retirement() => Outcome::Retired,
                    outcome = hold(channel.into_io(), &mut is_released, on_news) => outcome,
                }
            }
            Err(ending) => Outcome::Failed(ending.to_string()),
        };
        let was_refused = matches!(*standing.borrow(), Standing::Refused(_));
        match outcome {
            Outcome::Released => return,
            Outcome::Retired if was_refused => sleep(DEFERENCE).await,
            Outcome::Retired => {}
            Outcome::Failed(why) => {
                report(Standing::Waiting(Some(why)));
                sleep(pauses.next().unwrap_or_default()).await;
            }
        }
    }
}

/// Reports what the host says on `stream`, until either side ends the claim.
async fn hold(
    stream: StreamIo,
    is_released: &mut watch::Receiver<bool>,
    report: impl FnMut(Standing),
) -> Outcome {
    let mut stream = BufReader::with_capacity(MAX_LINE as usize, stream);
    tokio::select! {
        biased;
        () = async { _ = is_released.wait_for(|&is_released| is_released).await } => {}
        why = listen(&mut stream, report) => return Outcome::Failed(why),
    }
    if let Err(error) = stream.write_all(&[RELEASE]).await {
        return Outcome::Failed(error.to_string());
    }
    // The host ends the flow once it has read that.
    listen(&mut stream, drop).await;
    Outcome::Released
}

/// Reports what the host says, and returns why it has stopped.
async fn listen(stream: &mut BufReader<StreamIo>, mut report: impl FnMut(Standing)) -> String {
    loop {
        let mut line = String::new();
        if let Err(error) = stream.take(MAX_LINE).read_line(&mut line).await {
            return error.to_string();
        }
        match Standing::from_line(&line) {
            Some(standing) => report(standing),
            None => return "it has dropped the claim".into(),
        }
    }
}

fn log(node: &NodeName, Claim { service, plot, .. }: &Claim, standing: &Standing) {
    match standing {
        Standing::Held { address, error: None } => {
            info!("service {service} is published at {address}")
        }
        Standing::Held { address, error: Some(error) } => {
            warn!("service {service} is published at {address}, but degraded: {error}")
        }
        Standing::Waiting(Some(why)) | Standing::Refused(why) => {
            warn!("service {service} is not published on {node}:{plot}, still trying: {why}")
        }
        Standing::Waiting(None) => {}
    }
}
