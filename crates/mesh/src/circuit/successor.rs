//! Circuits from a draining worker, through the worker that has taken over from it.
//!
//! A peer behind NAT can only dial the mesh port, which the newest worker reads. A draining worker
//! with no path to such a peer therefore dials that port too, and its successor acts as the first
//! transit node. The peer sees an ordinary circuit. Each circuit has a connection of its own.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use farspan_flow::Channel;
use farspan_model::{AdvertisedAddress, Protocol, TransportKind};
use farspan_quic::{DriveContext, PeerInfo, SendStatus};

use crate::proto::requests::CircuitRequest;
use crate::session::{FlowHandlers, PathSender, Session, SessionScope};
use crate::transport::{DialAddresses, Multiplexer, MuxError, Outgoing, Transport, TrunkDialer};
use crate::trust::CertSubject;
use crate::{IncomingFlow, MeshChannel, MeshMember};

/// How often the draining worker checks whether its circuit has ended.
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// A connection between two workers of this node.
struct WorkerConnection {
    session: Arc<Session>,
    scope: SessionScope,
}

impl MeshMember {
    /// Opens the first hop of a circuit to the one node in `request.remaining`.
    pub(super) async fn hop_to_successor(&self, request: &CircuitRequest) -> Result<MeshChannel> {
        let mut address: SocketAddr = self.listen.context("this node has no mesh port")?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let addresses = DialAddresses::trusted(&[AdvertisedAddress::from(address)]);
        let params = self.dial_params(self.mesh.name());
        let dialer = self.setup.dialer.clone();
        let dialer =
            TrunkDialer { dialer, transports: vec![TransportKind::Tls], ..TrunkDialer::default() };
        let transport = dialer.dial(params, &addresses).await?.transport;
        let connection =
            self.worker_connection(&transport, SessionScope::ToSuccessor, FlowHandlers::default())?;
        let channel = connection.session.clone().open(Protocol::Tcp, request)?;
        tokio::spawn(connection.run(transport));
        Ok(channel)
    }

    /// Whether `peer` has proved to hold this node's own key.
    pub(crate) fn is_own_worker(&self, peer: &PeerInfo) -> bool {
        let key = |certificate: &[u8]| CertSubject::parse(certificate).map(|subject| subject.key);
        let peer_key = peer.chain.first().and_then(|certificate| key(certificate));
        peer_key.is_some() && peer_key == key(&self.credentials.certificate())
    }

    /// Forwards the circuit of a draining worker, whether or not this node offers transit.
    pub(crate) fn serve_predecessor(self: &Arc<Self>, transport: Transport) -> Result<()> {
        let member = Arc::downgrade(self);
        let handlers = FlowHandlers::default();
        handlers.add(move |IncomingFlow::<CircuitRequest> { mut request, channel, .. }| {
            let Some(member) = member.upgrade() else { return };
            let Some(exit) = request.remaining.pop() else { return };
            let route = member.mesh.state.lock().routes.route(&exit).cloned();
            request.remaining =
                route.into_iter().flat_map(|route| route.via).chain([exit]).collect();
            tokio::spawn(
                async move { channel.close(&member.forward_circuit(&channel, request).await) },
            );
        });
        let connection =
            self.worker_connection(&transport, SessionScope::FromPredecessor, handlers)?;
        tokio::spawn(connection.run(transport));
        Ok(())
    }

    fn worker_connection(
        &self,
        transport: &Transport,
        scope: SessionScope,
        handlers: FlowHandlers,
    ) -> Result<WorkerConnection> {
        let stats = transport.stats().context("it has hung up")?;
        let local = self.mesh.name();
        let budget = self.mesh.budget.clone();
        let session = Session::new(local, local.clone(), scope, budget, handlers.into(), stats);
        Ok(WorkerConnection { session, scope })
    }
}

impl WorkerConnection {
    async fn run(self, mut transport: Transport) {
        let reason = transport.run(&self).await.to_string();
        self.session.close(&reason);
        transport.close(&reason).await;
    }
}

impl Multiplexer for WorkerConnection {
    fn receive(&self, now: Instant, messages: &mut Vec<Bytes>) -> Result<(), MuxError> {
        self.session.receive(now, messages.drain(..))
    }

    fn transmit(
        &self,
        cx: &mut Context<'_>,
        context: DriveContext,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, MuxError> {
        if self.scope == SessionScope::ToSuccessor && !self.session.has_flows() {
            return Err(MuxError::Closed("its circuit has ended".into()));
        }
        let status =
            self.session.transmit(PathSender::only(Session::OWN_PATH), cx, context, out)?;
        Ok(SendStatus { wake_at: status.wake_at.or(Some(context.now + IDLE_CHECK)), ..status })
    }
}
