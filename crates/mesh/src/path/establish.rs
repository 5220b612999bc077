//! The life of a path: the exchange of HELLO on a new connection, the task that runs it, and its
//! removal. An established path is the same from both ends, so either node can open flows on it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_model::codec::Message;
use farspan_model::units::unix_seconds;
use farspan_model::{NodeName, TransportKind};
use farspan_net::CONNECT_TIMEOUT;
use farspan_quic::{Disconnect, PathStats, PeerInfo, QuicConnection};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::connections::FIRST;
use super::mux::PathMux;
use super::{PathInfo, PeerPath};
use crate::MeshMember;
use crate::peer::MeshPeer;
use crate::proto::enrol;
use crate::proto::frame::{
    ControlFrame, MULTIPATH_VERSION, NodeResources, TrunkBinding, TrunkFrame, VERSION,
};
use crate::proto::gossip::MAX_LINKS;
use crate::proto::scaling::ScalingPolicy;
use crate::session::{FlowHandlers, Session, SessionScope};
use crate::transport::{DialTarget, PendingTransport, Transport};
use crate::trust::CertSubject;

/// The difference between two nodes' clocks, in seconds, that is worth a warning.
const MAX_SKEW: u64 = 120;

/// The least that a peer is taken to have for a socket, whatever it says.
const MIN_RECEIVE_BUFFER: u32 = 64 << 10;

/// How a connection came about.
#[derive(Default)]
pub(crate) struct PathOrigin {
    /// The transit nodes of a circuit, the nearest first.
    pub via: Arc<[NodeName]>,
    /// This is present if this node has opened the connection.
    pub binding: Option<TrunkBinding>,
    pub target: Option<DialTarget>,
    /// The number that this node has chosen for a further connection of a trunk.
    pub number: Option<usize>,
}

impl PathOrigin {
    pub fn outbound(binding: TrunkBinding) -> Self {
        Self { binding: Some(binding), ..Self::default() }
    }
}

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
                self.establish_path(transport, &peer, PathOrigin { via, ..PathOrigin::default() })
                    .await
            }
        };
        // Unauthenticated clients decide how often this fails, so it is not worth a warning.
        if let Ok(Err(error)) = timeout(CONNECT_TIMEOUT, admit).await {
            debug!("turned a connection away: {error:#}");
        }
    }

    /// Exchanges HELLO with the peer, and runs the connection in a task of its own on this thread,
    /// as a new path or as part of a trunk.
    pub(crate) async fn establish_path(
        self: &Arc<Self>,
        mut transport: Transport,
        peer: &PeerInfo,
        origin: PathOrigin,
    ) -> Result<()> {
        let established = async {
            let number = origin.number;
            let hello = self.exchange_hello(&mut transport, peer, origin);
            let info = timeout(CONNECT_TIMEOUT, hello).await.context("it sent no greeting")??;
            match info.binding.is_additional {
                true => self.join_trunk(&info, number, &transport),
                false => {
                    Ok((self.add_path(info, transport.stats().context("it has hung up")?)?, FIRST))
                }
            }
        };
        match established.await {
            Ok((path, FIRST)) => {
                log_new_trunk(&path.info);
                tokio::spawn(self.clone().run_path(path, transport));
            }
            Ok((path, number)) => {
                _ = tokio::spawn(self.clone().run_additional(path, number, transport))
            }
            Err(error) => {
                transport.close(&error.to_string()).await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// The peer's HELLO also shows that it has accepted our certificate, which TLS 1.3 does not
    /// tell a client.
    async fn exchange_hello(
        &self,
        transport: &mut Transport,
        peer: &PeerInfo,
        PathOrigin { via, binding, target, .. }: PathOrigin,
    ) -> Result<PathInfo> {
        let is_outbound = binding.is_some();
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
            trunk: binding.unwrap_or_default(),
            resources: self.resources,
        };
        transport.send_first(hello.encode());
        let Some(TrunkFrame::Control(ControlFrame::Hello {
            version,
            generation,
            clock,
            is_draining,
            trunk,
            resources,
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
        let binding = binding.unwrap_or(trunk);
        let kind = peer.remote.map(|(kind, _)| kind);
        let can_grow = version >= MULTIPATH_VERSION && !binding.is_punched;
        Ok(PathInfo {
            name,
            key,
            generation,
            is_draining,
            version,
            transport: kind,
            address: peer.remote.map(|(_, address)| address),
            via,
            is_outbound,
            binding,
            target,
            scaling: self.scaling_policy(kind.filter(|_| can_grow), resources),
            congestion: transport.as_quic().map(QuicConnection::congestion),
            socket: transport.as_quic().and_then(QuicConnection::client_socket),
        })
    }

    fn scaling_policy(&self, kind: Option<TransportKind>, peer: NodeResources) -> ScalingPolicy {
        match kind {
            None => ScalingPolicy::Single,
            Some(TransportKind::Quic) => ScalingPolicy::Quic {
                threads: self.resources.threads.max(peer.threads) as usize,
                peer_buffer: peer.receive_buffer.max(MIN_RECEIVE_BUFFER) as usize,
            },
            Some(_) => ScalingPolicy::Tcp { has_bbr: farspan_sys::tcp::allows_bbr() },
        }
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
        let mux = PathMux { path: &path, connection: FIRST, member: &self };
        let disconnect = transport.run(&mux).await;
        let reason = disconnect.to_string();
        let has_hung_up =
            path.is_trunk() && disconnect != Disconnect::TimedOut && path.is_alive(Instant::now());
        path.close(&reason);
        if let Some(hop_session) = &path.hop_session {
            hop_session.close(&reason);
        }
        self.remove_path(&path, &reason, has_hung_up);
        path.session.on_connection_closed(path.id, false);
        transport.close(&reason).await;
    }

    fn remove_path(&self, path: &PeerPath, reason: &str, has_hung_up: bool) {
        let name = &path.info.name;
        let state = &mut *self.mesh.state.lock();
        let Some(peer) = state.peers.get_mut(name) else { return };
        for worker in &mut peer.sessions {
            worker.remove_path(path.id);
            if has_hung_up && worker.generation == path.info.generation {
                worker.hung_up_at = Some(Instant::now());
            }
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

fn log_new_trunk(PathInfo { name, transport, address, binding, target, .. }: &PathInfo) {
    let Some((transport, address)) = transport.zip(*address) else { return };
    match target.as_ref().filter(|target| target.uplink.is_some() || target.proxy.is_some()) {
        Some(target) => info!("trunk to {name} is up, with {target}"),
        None if binding.is_punched => info!("trunk to {name} is up, through NAT with {address}"),
        None => info!("trunk to {name} is up, by {transport} with {address}"),
    }
}
