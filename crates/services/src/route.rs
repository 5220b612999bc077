//! From a target to an end: this node dials it, a trunk leads to the node that does, or a relay is asked.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use farspan_flow::{End, FarEnd, Stream};
use farspan_mesh::Mesh;
use farspan_model::{Clearance, Ending, FlowId, NodeName, Party, Reason, Target};
use farspan_transport::relay::{Relays, Via};
use farspan_transport::{Dialer, Dialing, Egress};
use farspan_wire::requests::{Dial, Visit};

use crate::kind::{EndOf, Kind};

pub struct Router {
    pub dialer: Arc<Dialer>,
    pub mesh: Arc<Mesh>,
}

/// A service's way out: by the router, or through its relays.
#[derive(Clone)]
pub(crate) struct WayOut {
    pub router: Arc<Router>,
    pub egress: Arc<Egress>,
    pub relays: Option<Arc<Relays>>,
}

/// What an exit or a relay is told of a flow.
#[derive(Clone, Copy)]
pub(crate) struct Errand<'a> {
    pub id: FlowId,
    pub service: &'a str,
    pub client: SocketAddr,
    pub server: Option<SocketAddr>,
    /// The claimed name that the client has asked for.
    pub host: Option<&'a str>,
    pub clearance: Option<&'a Clearance>,
    pub via: Via<'a>,
}

impl<'a> Errand<'a> {
    /// For a check or a probe, which has no client.
    pub fn own(service: &'a str) -> Self {
        Self {
            id: FlowId(fastrand::u64(..)),
            service,
            client: ([0, 0, 0, 0], 0).into(),
            server: None,
            host: None,
            clearance: None,
            via: &[],
        }
    }
}

impl WayOut {
    /// As [`Router::reach`], from the service's own sources.
    pub async fn reach<K: Kind>(
        &self,
        errand: Errand<'_>,
        target: &Target,
        dialing: Dialing<'_>,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), Ending> {
        match (&self.relays, target.authority()) {
            (Some(relays), Some(target)) => {
                Ok((K::through(relays, target, errand.via, dialing).await?, None))
            }
            _ => {
                self.router
                    .reach::<K>(errand, target, Dialing { egress: &self.egress, ..dialing })
                    .await
            }
        }
    }
}

impl Router {
    /// An end, and the address that this node has dialled for it, if any.
    pub(crate) async fn reach<K: Kind>(
        &self,
        errand: Errand<'_>,
        target: &Target,
        dialing: Dialing<'_>,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), Ending> {
        match (target, self.exit_of(target)) {
            (Target::Network(_), _) => Err(Ending::new(Reason::Unsupported, Party::Node)),
            (Target::Unix(path), _) => {
                Ok((End::Socket(Egress::unix(path, dialing.timeout).await?), None))
            }
            (Target::Net { authority, .. }, None) => {
                let (socket, address) = K::dial(&self.dialer, authority, dialing).await?;
                Ok((End::Socket(socket), Some(address)))
            }
            (Target::Net { authority, .. }, Some(exit)) => {
                let Errand { id, service, client, .. } = errand;
                let request = Dial {
                    id,
                    service: service.into(),
                    client,
                    target: authority.clone(),
                    clearance: errand.clearance.cloned(),
                    is_unfragmented: dialing.is_unfragmented,
                };
                let channel = self.mesh.open(exit, K::PROTOCOL, &request, dialing.timeout);
                Ok((K::on_trunk(channel.await?), None))
            }
            (Target::Published { service, node }, _) => {
                let server = errand.server.ok_or(Ending::new(Reason::Reset, Party::Client))?;
                let request = Visit {
                    id: errand.id,
                    service: service.to_string(),
                    client: errand.client,
                    server,
                    host: errand.host.map(Into::into),
                };
                Ok((
                    K::on_trunk(
                        self.mesh.open(node, K::PROTOCOL, &request, dialing.timeout).await?,
                    ),
                    None,
                ))
            }
        }
    }

    /// What would keep a flow from setting out for `target` now.
    pub fn obstacle(&self, target: &Target) -> Option<Ending> {
        self.mesh.obstacle(self.exit_of(target)?)
    }

    /// The other node that dials `target`, if it is not this one.
    pub fn exit_of<'a>(&self, target: &'a Target) -> Option<&'a NodeName> {
        target.exit().filter(|&exit| exit != self.mesh.name())
    }
}

/// Waits until the target has accepted, which an end on a trunk learns a round trip later.
pub(crate) async fn connected(end: &impl FarEnd) -> Result<(), Ending> {
    poll_fn(|cx| {
        // In this order, a confirmation that comes between the two still wakes the task.
        let reset = end.poll_reset(cx);
        if end.is_connected() { Poll::Ready(Ok(())) } else { reset.map(Err) }
    })
    .await
}

/// Closes the end of a check or a probe in good order, which spares the target's log a complaint.
pub(crate) fn part(end: Stream) {
    let _ = end.poll_finish(&mut Context::from_waker(Waker::noop()));
    end.close(&Ending::new(Reason::Finished, Party::Client));
}
