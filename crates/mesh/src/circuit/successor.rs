//! Circuits from a worker that drains, through the worker that has taken over from it.
//!
//! A peer behind NAT can only dial the mesh port, which the newest worker reads. An earlier worker
//! that has no way to such a peer therefore dials that port too, and its successor serves as the
//! first transit node. The peer sees an ordinary circuit. Each circuit has a connection of its own.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use farspan_flow::{Channel, Stream};
use farspan_model::{AdvertisedAddress, Protocol, TransportKind};
use farspan_quic::{PathStats, PeerInfo, SendStatus};

use crate::proto::requests::CircuitRequest;
use crate::session::{FlowHandlers, Session, SessionScope};
use crate::transport::{Multiplexer, Outgoing, Transport};
use crate::trunk::connect;
use crate::trust::CertSubject;
use crate::{IncomingFlow, MeshMember};

/// How often the earlier worker looks whether its circuit has ended.
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// What a connection between two workers of this node carries.
struct WorkerConnection {
    session: Arc<Session>,
    scope: SessionScope,
}

impl MeshMember {
    /// Opens the first hop of a circuit to the one node in `request.ahead`.
    pub(super) async fn hop_to_successor(&self, request: &CircuitRequest) -> Result<Stream> {
        let mut address: SocketAddr = self.listen.context("this node has no mesh port")?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let addresses = [AdvertisedAddress::from(address)];
        let (transport, _) = connect(
            &self.setup.dialer,
            (self.mesh.name(), &addresses[..]),
            &[TransportKind::Tls],
            &self.credentials.client,
            &self.mesh.budget,
        )
        .await
        .map_err(anyhow::Error::msg)?;
        let link =
            self.worker_connection(&transport, SessionScope::ToSuccessor, FlowHandlers::default())?;
        let channel = link.session.clone().open(Protocol::Tcp, request)?;
        tokio::spawn(link.run(transport));
        Ok(channel.into_stream())
    }

    /// Whether `peer` has proved to hold this node's own key.
    pub(crate) fn is_own_worker(&self, peer: &PeerInfo) -> bool {
        let key = |certificate: &[u8]| CertSubject::parse(certificate).map(|subject| subject.key);
        let theirs = peer.chain.first().and_then(|certificate| key(certificate));
        theirs.is_some() && theirs == key(&self.credentials.certificate())
    }

    /// Passes on the circuit of an earlier worker, whether or not this node takes transit.
    pub(crate) fn serve_predecessor(&self, transport: Transport) -> Result<()> {
        let member = self.this.clone();
        let handlers = FlowHandlers::default();
        handlers.add(move |IncomingFlow::<CircuitRequest> { mut request, channel, .. }| {
            let (Some(member), Some(exit)) = (member.upgrade(), request.remaining.pop()) else {
                return;
            };
            let route = member.mesh.state.lock().routes.route(&exit).cloned();
            request.remaining =
                route.into_iter().flat_map(|route| route.via).chain([exit]).collect();
            let stream = channel.into_stream();
            tokio::spawn(
                async move { stream.close(&member.forward_circuit(&stream, request).await) },
            );
        });
        tokio::spawn(
            self.worker_connection(&transport, SessionScope::FromPredecessor, handlers)?
                .run(transport),
        );
        Ok(())
    }

    fn worker_connection(
        &self,
        transport: &Transport,
        scope: SessionScope,
        handlers: FlowHandlers,
    ) -> Result<WorkerConnection> {
        let path = transport.stats().context("it has hung up")?;
        let own = self.mesh.name();
        let budget = self.mesh.budget.clone();
        let session = Session::new(own, own.clone(), scope, budget, handlers.into(), path);
        Ok(WorkerConnection { session, scope })
    }
}

impl WorkerConnection {
    async fn run(self, mut transport: Transport) {
        let why = transport.run(&self).await.to_string();
        self.session.close(&why);
        transport.close(&why).await;
    }
}

impl Multiplexer for WorkerConnection {
    fn receive(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String> {
        self.session.receive(now, arrivals.drain(..))
    }

    fn transmit(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: PathStats,
        room: i64,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, String> {
        if self.scope == SessionScope::ToSuccessor && !self.session.has_flows() {
            return Err("its circuit has ended".into());
        }
        let loaded = self.session.transmit(Session::INITIAL_PATH, cx, now, (path, room), out)?;
        Ok(SendStatus { wake_at: loaded.wake_at.or(Some(now + IDLE_CHECK)), ..loaded })
    }
}
