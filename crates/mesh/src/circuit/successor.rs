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
use farspan_flow::{FarEnd, Stream};
use farspan_model::{Advertised, Protocol, Transport};
use farspan_transport::carrier::{Cargo, Carrier, Loaded, Parcel, Path, Peer};
use farspan_wire::requests::Relay;

use crate::session::{Handlers, Scope, Session};
use crate::trunk::connect;
use crate::trust::Subject;
use crate::{Incoming, Member};

/// How often the earlier worker looks whether its circuit has ended.
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// What a connection between two workers of this node carries.
struct WorkerLink {
    session: Arc<Session>,
    scope: Scope,
}

impl Member {
    /// Opens the first hop of a circuit to the one node in `request.ahead`.
    pub(super) async fn hop_to_successor(&self, request: &Relay) -> Result<Stream> {
        let mut address: SocketAddr = self.listen.context("this node has no mesh port")?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let addresses = [Advertised::from(address)];
        let (carrier, _) = connect(
            &self.setup.dialer,
            (self.mesh.name(), &addresses[..]),
            &[Transport::Tls],
            &self.credentials.client,
            &self.mesh.budget,
        )
        .await
        .map_err(anyhow::Error::msg)?;
        let link = self.link(&carrier, Scope::ToSuccessor, Handlers::default())?;
        let channel = link.session.clone().open(Protocol::Tcp, request)?;
        tokio::spawn(link.carry(carrier));
        Ok(channel.into_stream())
    }

    /// Whether `peer` has proved to hold this node's own key.
    pub(crate) fn is_own_worker(&self, peer: &Peer) -> bool {
        let key = |certificate: &[u8]| Subject::of(certificate).map(|subject| subject.key);
        let theirs = peer.chain.first().and_then(|certificate| key(certificate));
        theirs.is_some() && theirs == key(&self.credentials.certificate())
    }

    /// Passes on the circuit of an earlier worker, whether or not this node takes transit.
    pub(crate) fn serve_predecessor(&self, carrier: Carrier) -> Result<()> {
        let member = self.this.clone();
        let handlers = Handlers::default();
        handlers.add(move |Incoming::<Relay> { mut request, channel, .. }| {
            let (Some(member), Some(exit)) = (member.upgrade(), request.ahead.pop()) else {
                return;
            };
            let route = member.mesh.state.lock().tree.route(&exit).cloned();
            request.ahead = route.into_iter().flat_map(|route| route.via).chain([exit]).collect();
            let stream = channel.into_stream();
            tokio::spawn(async move { stream.close(&member.relay(&stream, request).await) });
        });
        tokio::spawn(self.link(&carrier, Scope::FromPredecessor, handlers)?.carry(carrier));
        Ok(())
    }

    fn link(&self, carrier: &Carrier, scope: Scope, handlers: Handlers) -> Result<WorkerLink> {
        let path = carrier.path().context("it has hung up")?;
        let own = self.mesh.name();
        let budget = self.mesh.budget.clone();
        let session = Session::new(own, own.clone(), scope, budget, handlers.into(), path);
        Ok(WorkerLink { session, scope })
    }
}

impl WorkerLink {
    async fn carry(self, mut carrier: Carrier) {
        let why = carrier.carry(&self).await.to_string();
        self.session.close(&why);
        carrier.close(&why).await;
    }
}

impl Cargo for WorkerLink {
    fn unload(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String> {
        self.session.unload(now, arrivals.drain(..))
    }

    fn load(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: Path,
        room: i64,
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String> {
        if self.scope == Scope::ToSuccessor && !self.session.has_flows() {
            return Err("its circuit has ended".into());
        }
        let loaded = self.session.load(Session::FIRST_WAY, cx, now, (path, room), out)?;
        Ok(Loaded { wake_at: loaded.wake_at.or(Some(now + IDLE_CHECK)), ..loaded })
    }
}
