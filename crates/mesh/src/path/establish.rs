//! The life of a path: the exchange of HELLO on a new connection, the task that runs it, and its
//! removal. An established path is the same from both ends, so either node can open flows on it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_model::NodeName;
use farspan_model::codec::Message;
use farspan_model::units::unix_seconds;
use farspan_net::CONNECT_TIMEOUT;
use farspan_quic::{PathStats, PeerInfo};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::mux::PathMux;
use super::{PathInfo, PeerPath};
use crate::MeshMember;
use crate::peer::MeshPeer;
use crate::proto::enrol;
use crate::proto::frame::{ControlFrame, TrunkFrame, VERSION};
use crate::proto::gossip::MAX_LINKS;
use crate::session::{FlowHandlers, Session, SessionScope};
use crate::transport::{PendingTransport, Transport};
use crate::trust::CertSubject;

/// The difference between two nodes' clocks, in seconds, that is worth a warning.
const MAX_SKEW: u64 = 120;

impl MeshMember {
    /// Accepts a connection to the mesh port, or a circuit through the transit nodes `via`.
    pub(crate) async fn accept(self: Arc<Self>, handshake: PendingTransport, via: Arc<[NodeName]>) {
        let admit = async {
            let (transport, peer) = handshake.await?;
            if peer.alpn == enrol::ALPN {
                self.serve_enrolment(transport, &peer).await
            } else if self.is_own_worker(&peer) {
                self.serve_predecessor(transport)
            } else {
                self.establish_path(transport, &peer, &via, false).await
            }
        };
        // Unauthenticated clients decide how often this fails, so it is not worth a warning.
        if let Ok(Err(error)) = timeout(CONNECT_TIMEOUT, admit).await {
            debug!("turned a connection away: {error:#}");
        }
    }

    /// Exchanges HELLO with the peer, and runs the new path in a task of its own on this thread.
    pub(crate) async fn establish_path(
        self: &Arc<Self>,
        mut transport: Transport,
        peer: &PeerInfo,
        via: &[NodeName],
        is_outbound: bool,
    ) -> Result<()> {
        let established = async {
            let hello = self.exchange_hello(&mut transport, peer, via, is_outbound);
            let info = timeout(CONNECT_TIMEOUT, hello).await.context("it sent no greeting")??;
            self.add_path(info, transport.stats().context("it has hung up")?)
        };
        match established.await {
            Ok(path) => {
                if let Some((transport, address)) = peer.remote {
                    info!("trunk to {} is up, by {transport} with {address}", path.info.name);
                }
                tokio::spawn(self.clone().run_path(path, transport));
                Ok(())
            }
            Err(error) => {
                transport.close(&error.to_string()).await;
                Err(error)
            }
        }
    }

    /// The peer's HELLO also shows that it has accepted our certificate, which TLS 1.3 does not
    /// tell a client.
    async fn exchange_hello(
        &self,
        transport: &mut Transport,
        peer: &PeerInfo,
        via: &[NodeName],
        is_outbound: bool,
    ) -> Result<PathInfo> {
        let subject = peer.chain.first().and_then(|certificate| CertSubject::parse(certificate));
        let CertSubject { name, key, .. } =
            subject.context("a trunk needs a node's certificate")?;
        ensure!(name != *self.mesh.name(), "both nodes are called {name}");
        let is_revoked = self.mesh.state.lock().lsdb.is_revoked(&key);
        ensure!(!is_revoked, "the certificate of {name} has been revoked");
        ensure!(is_outbound || self.admit_connection(&name), "{name} connects too often");

        let local_clock = unix_seconds(SystemTime::now());
        let hello = ControlFrame::Hello {
            version: VERSION,
            generation: self.mesh.generation,
            clock: local_clock,
            is_draining: self.mesh.state.lock().is_draining,
        };
        transport.send_first(hello.encode());
        let Some(TrunkFrame::Control(ControlFrame::Hello {
            generation, clock, is_draining, ..
        })) = TrunkFrame::decode(&mut transport.receive_first().await?)?
        else {
            bail!("the first message was no greeting");
        };
        if let skew @ MAX_SKEW.. = clock.abs_diff(local_clock) {
            let side = if clock > local_clock { "ahead of" } else { "behind" };
            warn!(
                "the clock of {name} is {:?} {side} this node's; a skew of a day keeps new \
                 certificates from working",
                Duration::from_secs(skew)
            );
        }
        // A draining worker may have come through its own successor, which is no transit node.
        let via = via.iter().filter(|transit| **transit != name).cloned().collect();
        let transport = peer.remote.map(|(transport, _)| transport);
        Ok(PathInfo { name, key, generation, is_draining, transport, via, is_outbound })
    }

    fn admit_connection(&self, name: &NodeName) -> bool {
        let mut state = self.mesh.state.lock();
        state.peers.entry(name.clone()).or_default().rates.admit_connection(Instant::now())
    }

    fn add_path(&self, info: PathInfo, stats: PathStats) -> Result<Arc<PeerPath>> {
        let state = &mut *self.mesh.state.lock();
        let local = self.mesh.name();
        let name = info.name.clone();
        let is_trunk = info.transport.is_some();
        ensure!(!state.is_leaving, "it has stopped");
        ensure!(!state.lsdb.is_revoked(&info.key), "the certificate of {name} has been revoked");
        let has_trunk = |peer: &MeshPeer| peer.paths().any(|path| path.is_trunk());
        let others = state.peers.iter().filter(|(other, peer)| **other != name && has_trunk(peer));
        ensure!(
            !is_trunk || others.count() < MAX_LINKS,
            "{local} has its limit of {MAX_LINKS} neighbours"
        );

        let new_session = |scope, handlers: &Arc<FlowHandlers>| {
            let budget = self.mesh.budget.clone();
            Session::new(local, name.clone(), scope, budget, handlers.clone(), stats)
        };
        let peer = state.peers.entry(name.clone()).or_default();
        peer.last_error = None;
        let worker = peer.session_for(info.generation, || {
            new_session(SessionScope::EndToEnd, &self.mesh.handlers)
        });
        if info.is_draining {
            worker.session.set_draining();
        }
        state.last_path_id += 1;
        let hop_session = is_trunk.then(|| new_session(SessionScope::Hop, &self.hop_handlers));
        let path =
            PeerPath::new(state.last_path_id, info, stats, worker.session.clone(), hop_session);
        worker.add_path(path.clone(), Instant::now());
        if state.is_draining {
            path.announce(ControlFrame::Draining);
        }
        if is_trunk {
            path.gossip(state.lsdb.all());
        }
        self.mesh.wakeup.notify_one();
        Ok(path)
    }

    async fn run_path(self: Arc<Self>, path: Arc<PeerPath>, mut transport: Transport) {
        let reason = transport.run(&PathMux { path: &path, member: &self }).await.to_string();
        path.close(&reason);
        if let Some(hop_session) = &path.hop_session {
            hop_session.close(&reason);
        }
        self.remove_path(&path, &reason);
        transport.close(&reason).await;
    }

    fn remove_path(&self, path: &PeerPath, reason: &str) {
        let name = &path.info.name;
        let state = &mut *self.mesh.state.lock();
        let Some(peer) = state.peers.get_mut(name) else { return };
        for worker in &mut peer.sessions {
            worker.paths.retain(|other| other.id != path.id);
            worker.current.take_if(|current| current.id == path.id);
        }
        let remaining = peer.active().map_or(&[][..], |worker| &worker.paths);
        let was_last_trunk = path.is_trunk() && !remaining.iter().any(|other| other.is_trunk());
        if was_last_trunk && !path.session.is_draining() && !state.is_leaving {
            warn!("trunk to {name} is down: {reason}");
        }
        if remaining.is_empty() {
            peer.last_error = Some(reason.into());
        }
        self.mesh.wakeup.notify_one();
    }
}
