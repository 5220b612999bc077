//! Connects to a target: this node dials it, a trunk leads to the node that does, or a relay is asked to.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use farspan_flow::{Channel, End, Stream};
use farspan_mesh::Mesh;
use farspan_mesh::proto::requests::{DialRequest, PublishedFlowRequest};
use farspan_model::{CloseCode, CloseReason, DialPolicy, FlowId, NodeName, Party, Target};
use farspan_net::{DialOptions, Dialer, Egress};
use farspan_relay::{RelayChain, Via};

use crate::{EndOf, FlowKind};

pub struct Router {
    pub dialer: Arc<Dialer>,
    pub mesh: Arc<Mesh>,
}

/// A service's egress: by the router, or through its relays.
#[derive(Clone)]
pub struct Connector {
    pub router: Arc<Router>,
    pub egress: Arc<Egress>,
    pub relays: Option<Arc<RelayChain>>,
}

/// What an exit or a relay is told of a flow.
#[derive(Clone, Copy)]
pub struct FlowInfo<'a> {
    pub id: FlowId,
    pub service: &'a str,
    pub client: SocketAddr,
    /// The address that the client has called, which a node that has claimed it needs to know.
    pub server: Option<SocketAddr>,
    /// The claimed name that the client has asked for.
    pub host: Option<&'a str>,
    pub policy: Option<&'a DialPolicy>,
    pub via: Via<'a>,
}

impl<'a> FlowInfo<'a> {
    /// Describes a check or a probe, which has no client.
    pub fn internal(service: &'a str) -> Self {
        Self {
            id: FlowId(fastrand::u64(..)),
            service,
            client: ([0, 0, 0, 0], 0).into(),
            server: None,
            host: None,
            policy: None,
            via: &[],
        }
    }
}

impl Connector {
    /// Does as [`Router::connect`] does, but from the service's own source addresses or through its relays.
    pub async fn connect<K: FlowKind>(
        &self,
        flow: FlowInfo<'_>,
        target: &Target,
        options: DialOptions<'_>,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        if let Some(relays) = &self.relays
            && let Some(target) = target.authority()
        {
            return Ok((K::dial_via_relays(relays, target, flow.via, options).await?, None));
        }
        self.router
            .connect::<K>(flow, target, DialOptions { egress: &self.egress, ..options })
            .await
    }
}

impl Router {
    /// Returns an end at `target`, and the address that this node has dialled for it, if any.
    pub async fn connect<K: FlowKind>(
        &self,
        flow: FlowInfo<'_>,
        target: &Target,
        options: DialOptions<'_>,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        match (target, self.exit_of(target)) {
            (Target::Network(_), _) => Err(CloseCode::Unsupported.by(Party::Node)),
            (Target::Unix(path), _) => {
                Ok((End::Socket(Egress::unix(path, options.timeout).await?), None))
            }
            (Target::Net { authority, .. }, None) => {
                let (socket, address) = K::dial(&self.dialer, authority, options).await?;
                Ok((End::Socket(socket), Some(address)))
            }
            (Target::Net { authority, .. }, Some(exit)) => {
                let FlowInfo { id, service, client, .. } = flow;
                let request = DialRequest {
                    id,
                    service: service.into(),
                    client,
                    target: authority.clone(),
                    policy: flow.policy.cloned(),
                    dont_fragment: options.dont_fragment,
                };
                let channel = self.mesh.open(exit, K::PROTOCOL, &request, options.timeout);
                Ok((K::from_mesh(channel.await?), None))
            }
            (Target::Published { service, node }, _) => {
                let server = flow.server.ok_or(CloseCode::Reset.by(Party::Client))?;
                let request = PublishedFlowRequest {
                    id: flow.id,
                    service: service.to_string(),
                    client: flow.client,
                    server,
                    host: flow.host.map(Into::into),
                };
                let channel = self.mesh.open(node, K::PROTOCOL, &request, options.timeout);
                Ok((K::from_mesh(channel.await?), None))
            }
        }
    }

    /// Why the exit of `target` cannot be reached, if it cannot.
    pub fn unreachable_reason(&self, target: &Target) -> Option<CloseReason> {
        self.mesh.unreachable_reason(self.exit_of(target)?)
    }

    /// The other node that dials `target`, if it is not this one.
    pub fn exit_of<'a>(&self, target: &'a Target) -> Option<&'a NodeName> {
        target.exit().filter(|&exit| exit != self.mesh.name())
    }
}

/// Waits until the target has accepted, which an end on a trunk learns a round trip later.
pub async fn wait_connected<C: Channel + ?Sized>(end: &End<C>) -> Result<(), CloseReason> {
    poll_fn(|cx| {
        // In this order, a confirmation that comes between the two still wakes the task.
        let reset = end.poll_reset(cx);
        if end.is_connected() { Poll::Ready(Ok(())) } else { reset.map(Err) }
    })
    .await
}

/// Closes the end of a check or a probe in good order, which spares the target's log a complaint.
pub fn close_gracefully(end: Stream) {
    let _ = end.poll_finish(&mut Context::from_waker(Waker::noop()));
    end.close(&CloseCode::Finished.by(Party::Client));
}
