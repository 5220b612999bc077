//! The side of a claim that has the service. It claims for ever, and takes the flows that come.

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
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{ClaimState, ClaimStatus, Standing};
use crate::Service;
use crate::door::{Door, WayIn};

const MAX_LINE: u64 = 2048;
/// After an upgrade of the host, a claim that it had refused lets the holder claim first.
const DEFERENCE: Duration = Duration::from_secs(5);

pub struct Publisher {
    mesh: Arc<Mesh>,
    doors: RwLock<HashMap<Arc<str>, Entrance>>,
    /// They outlive reloads, so that their ports never close.
    claims: Mutex<HashMap<(NodeName, Claim), Kept>>,
}

type Entrance = (Arc<Service>, Arc<Door>);

struct Kept {
    standing: watch::Receiver<Standing>,
    _task: JoinSet<()>,
}

impl Publisher {
    pub(crate) fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let publisher = Arc::new(Self {
            mesh: mesh.clone(),
            doors: RwLock::default(),
            claims: Mutex::default(),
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
                earlier.remove(&key).unwrap_or_else(|| {
                    let ((report, standing), mut task) =
                        (watch::channel((ClaimState::Waiting, String::new())), JoinSet::new());
                    task.spawn(keep(self.mesh.clone(), key, report));
                    Kept { standing, _task: task }
                })
            });
        }
    }

    /// Gives up every claim. Flows that are already on their way are still taken.
    pub fn withdraw(&self) {
        self.claims.lock().clear();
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

async fn keep(
    mesh: Arc<Mesh>,
    (node, claim): (NodeName, Claim),
    standing: watch::Sender<Standing>,
) {
    let report = |new: Standing| match (standing.send_replace(new.clone()) != new).then_some(&new) {
        Some((ClaimState::Held, address)) => {
            info!("service {} is published at {address}", claim.service)
        }
        Some((_, why)) => warn!(
            "service {} is not published on {node}:{}, still trying: {why}",
            claim.service, claim.plot
        ),
        None => {}
    };
    let mut pauses = backoff();
    loop {
        let hold = async {
            let channel = mesh
                .open(&node, Protocol::Tcp, &claim, CONNECT_TIMEOUT)
                .await
                .map_err(|ending| ending.to_string())?;
            tokio::select! {
                biased;
                () = channel.retirement() => Ok(()),
                failure = listen(channel.into_io(), |new| { pauses = backoff(); report(new) }) => Err(failure),
            }
        };
        match hold.await {
            Ok(()) if standing.borrow().0 == ClaimState::Refused => sleep(DEFERENCE).await,
            Ok(()) => {}
            Err(why) => {
                report((ClaimState::Waiting, why));
                sleep(pauses.next().unwrap_or_default()).await;
            }
        }
    }
}

/// Reports what the host says, and returns why it has stopped.
async fn listen(stream: StreamIo, mut report: impl FnMut(Standing)) -> String {
    let mut stream = BufReader::with_capacity(MAX_LINE as usize, stream);
    loop {
        let mut line = String::new();
        if let Err(error) = (&mut stream).take(MAX_LINE).read_line(&mut line).await {
            return error.to_string();
        }
        match line.strip_suffix('\n').and_then(|line| line.split_at_checked(1)) {
            Some(("+", address)) => report((ClaimState::Held, printable(address))),
            Some((_, why)) => report((ClaimState::Refused, printable(why))),
            None => return "it has dropped the claim".into(),
        }
    }
}
