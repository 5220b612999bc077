//! A connection's life as a way: who is at its other end, the greeting, and its place in a bond.
//! Once it is up, a way is the same from both ends, so either node can open flows on it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_flow::Budget;
use farspan_model::codec::Message;
use farspan_model::{NodeName, TransportKind};
use farspan_net::{CONNECT_TIMEOUT, Dialer};
use farspan_quic::{ClientTls, Disconnect, PathStats, PeerInfo};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use crate::path::{Path, PathInfo, PathMux};
use crate::peer::PeerSession;
use crate::proto::enrol;
use crate::proto::frame::{ControlFrame, TrunkFrame, VERSION};
use crate::proto::gossip::MAX_LINKS;
use crate::session::{FlowHandlers, Session, SessionScope};
use crate::transport::{DialAddresses, DialParams, PendingTransport, Transport};
use crate::trust::{CertSubject, server_name, unix_seconds};
use crate::{MeshMember, transport};

/// The workers of one peer that may have a bond at once: twice what a supervisor lets drain.
const MAX_GENERATIONS: usize = 128;
/// To one worker. Past it, the oldest that is not in use goes.
const MAX_PATHS: usize = 8;
/// A difference between two nodes' clocks, in seconds, that is worth a warning.
const MAX_SKEW: u64 = 120;

/// A connection to the node `name`, at whichever of its `addresses` answers first.
pub(crate) async fn connect<'a>(
    dialer: &Dialer,
    (name, addresses): (&NodeName, impl Into<DialAddresses<'a>>),
    transports: &[TransportKind],
    tls: &ClientTls,
    budget: &Budget,
) -> Result<(Transport, PeerInfo), String> {
    let call = DialParams { server_name: &server_name(name), tls, budget };
    transport::dial(dialer, call, addresses.into(), transports).await.map_err(|closed| match closed
    {
        Disconnect::Refused(_) => format!("it is not node {name} of this mesh ({closed})"),
        _ => closed.to_string(),
    })
}

impl MeshMember {
    /// Takes a connection to the mesh port, or a circuit that has come by `via`.
    pub(crate) async fn accept(self: Arc<Self>, handshake: PendingTransport, via: Arc<[NodeName]>) {
        let admit = async {
            match handshake.await? {
                (transport, peer) if peer.alpn == enrol::ALPN => {
                    self.serve_enrolment(transport, &peer).await
                }
                (transport, peer) if self.is_own_worker(&peer) => self.serve_predecessor(transport),
                (transport, peer) => self.establish_path(transport, &peer, via, false).await,
            }
        };
        // Strangers decide how often this fails, so it is not worth a warning.
        if let Ok(Err(error)) = timeout(CONNECT_TIMEOUT, admit).await {
            debug!("turned a connection away: {error:#}");
        }
    }

    /// Greets the peer, and carries the way in a task of its own on this core.
    pub(crate) async fn establish_path(
        &self,
        mut transport: Transport,
        peer: &PeerInfo,
        via: Arc<[NodeName]>,
        is_ours: bool,
    ) -> Result<()> {
        let path = async {
            let far =
                timeout(CONNECT_TIMEOUT, self.exchange_hello(&mut transport, peer, via, is_ours))
                    .await
                    .context("it sent no greeting")??;
            self.add_path(far, transport.stats().context("it has hung up")?)
        };
        match (path.await, self.this.upgrade()) {
            (Ok(path), Some(this)) => _ = tokio::spawn(this.run_path(path, transport)),
            (Ok(_), None) => {}
            (Err(error), _) => {
                transport.close(&error.to_string()).await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// The peer's greeting also shows that it has accepted our certificate, which TLS 1.3 does not
    /// tell a client.
    async fn exchange_hello(
        &self,
        transport: &mut Transport,
        peer: &PeerInfo,
        via: Arc<[NodeName]>,
        is_outbound: bool,
    ) -> Result<PathInfo> {
        let CertSubject { name, key, .. } = peer
            .chain
            .first()
            .and_then(|own| CertSubject::parse(own))
            .context("a trunk needs a node's certificate")?;
        ensure!(name != *self.mesh.name(), "both nodes are called {name}");
        ensure!(
            !self.mesh.state.lock().lsdb.is_revoked(&key),
            "the certificate of {name} has been revoked"
        );
        ensure!(is_outbound || self.admit_connection(&name), "{name} connects too often");
        let own_clock = unix_seconds(SystemTime::now());
        let is_draining = self.mesh.state.lock().is_draining;
        let generation = self.mesh.generation;
        let hello =
            ControlFrame::Hello { version: VERSION, generation, clock: own_clock, is_draining };
        transport.send_first(hello.encode());
        let Some(TrunkFrame::Control(ControlFrame::Hello {
            generation, clock, is_draining, ..
        })) = TrunkFrame::decode(&mut transport.receive_first().await?)?
        else {
            bail!("the first message was no greeting");
        };
        if let skew @ MAX_SKEW.. = clock.abs_diff(own_clock) {
            let side = if clock > own_clock { "ahead of" } else { "behind" };
            warn!(
                "the clock of {name} is {:?} {side} this node's; a skew of a day keeps new certificates from working",
                Duration::from_secs(skew)
            );
        }
        // A worker that drains may have come through its own successor, which is no transit node.
        let via = via.iter().filter(|transit| **transit != name).cloned().collect();
        Ok(PathInfo { name, key, generation, is_draining, remote: peer.remote, via, is_outbound })
    }

    fn admit_connection(&self, name: &NodeName) -> bool {
        let mut state = self.mesh.state.lock();
        state.peers.entry(name.clone()).or_default().rates.admit_connection(Instant::now())
    }

    fn add_path(&self, far: PathInfo, path: PathStats) -> Result<Arc<Path>> {
        let mesh = &self.mesh;
        let state = &mut *self.mesh.state.lock();
        let name = far.name.clone();
        let generation = far.generation;
        ensure!(!state.is_leaving, "it has stopped");
        ensure!(!state.lsdb.is_revoked(&far.key), "the certificate of {name} has been revoked");
        let neighbours = state
            .peers
            .iter()
            .filter(|(other, peer)| **other != name && peer.trunks().next().is_some());
        ensure!(
            far.remote.is_none() || neighbours.count() < MAX_LINKS,
            "{} has its limit of {MAX_LINKS} neighbours",
            mesh.name()
        );

        let session = |scope, handlers: &Arc<FlowHandlers>| {
            Session::new(
                mesh.name(),
                name.clone(),
                scope,
                mesh.budget.clone(),
                handlers.clone(),
                path,
            )
        };
        let peer = state.peers.entry(name.clone()).or_default();
        peer.close_sessions("it has restarted", |peer_session| {
            peer_session.generation.run != generation.run
        });
        if let Some(oldest) = peer
            .sessions
            .first()
            .filter(|_| peer.sessions.len() == MAX_GENERATIONS)
            .map(|peer_session| peer_session.generation)
        {
            peer.close_sessions("it has too many workers", |peer_session| {
                peer_session.generation == oldest
            });
        }
        let at = peer
            .sessions
            .binary_search_by_key(&generation.number, |peer_session| peer_session.generation.number)
            .unwrap_or_else(|at| {
                peer.sessions.insert(
                    at,
                    PeerSession::new(generation, session(SessionScope::EndToEnd, &mesh.handlers)),
                );
                at
            });
        if far.is_draining {
            peer.sessions[at].session.is_draining.send_replace(true);
        }
        peer.last_error = None;

        let peer_session = &mut peer.sessions[at];
        if peer_session.paths.len() == MAX_PATHS {
            let is_in_use = peer_session
                .current
                .as_ref()
                .is_some_and(|current| current.id == peer_session.paths[0].id);
            peer_session
                .paths
                .remove(is_in_use.into())
                .close("there are too many ways between the two nodes");
        }
        state.last_path_id += 1;
        let hop = far.remote.map(|_| session(SessionScope::Hop, &self.hop_handlers));
        let way =
            Arc::new(Path::new(state.last_path_id, far, path, peer_session.session.clone(), hop));
        peer_session.paths.push(way.clone());
        if peer_session.current.as_ref().is_none_or(|current| !current.is_alive(Instant::now())) {
            peer_session.switch_path(way.clone());
        }
        if state.is_draining {
            way.announce(ControlFrame::Draining);
        }
        if let Some((transport, address)) = way.info.remote {
            info!("trunk to {name} is up, by {transport} with {address}");
            way.gossip(state.lsdb.all());
        }
        mesh.wakeup.notify_one();
        Ok(way)
    }

    async fn run_path(self: Arc<Self>, path: Arc<Path>, mut transport: Transport) {
        let why = transport.run(&PathMux(&path, &self)).await.to_string();
        path.close(&*why);
        path.hop_session.iter().for_each(|hop| hop.close(&why));
        self.remove_path(&path, &why);
        transport.close(&why).await;
    }

    fn remove_path(&self, path: &Path, why: &str) {
        let name = &path.info.name;
        let mut state = self.mesh.state.lock();
        let is_leaving = state.is_leaving;
        let Some(peer) = state.peers.get_mut(name) else { return };
        for peer_session in &mut peer.sessions {
            peer_session.paths.retain(|other| other.id != path.id);
            peer_session.current.take_if(|current| current.id == path.id);
        }
        let is_loss = peer.active().is_none_or(|peer_session| {
            peer_session.paths.iter().all(|path| path.hop_session.is_none())
        });
        if is_loss
            && !*path.session.is_draining.borrow()
            && path.hop_session.is_some()
            && !is_leaving
        {
            warn!("trunk to {name} is down: {why}");
        }
        if peer.active().is_none_or(|peer_session| peer_session.paths.is_empty()) {
            peer.last_error = Some(why.into());
        }
        self.mesh.wakeup.notify_one();
    }
}
