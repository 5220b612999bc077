//! A connection's life as a way: who is at its other end, the greeting, and its place in a bond.
//! Once it is up, a way is the same from both ends, so either node can open flows on it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use farspan_flow::Budget;
use farspan_model::{NodeName, Transport};
use farspan_transport::carrier::{
    self, Addresses, Call, Carrier, ClientTls, Closed, Handshake, Path, Peer,
};
use farspan_transport::{CONNECT_TIMEOUT, Dialer};
use farspan_wire::enrol;
use farspan_wire::gossip::MAX_LINKS;
use farspan_wire::trunk::{Frame, VERSION};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use crate::Member;
use crate::peer::Bond;
use crate::session::{Handlers, Scope, Session};
use crate::trust::{Subject, server_name, unix_seconds};
use crate::way::{Carried, Far, Way};

/// The workers of one peer that may have a bond at once: twice what a supervisor lets drain.
const MAX_GENERATIONS: usize = 128;
/// To one worker. Past it, the oldest that is not in use goes.
const MAX_WAYS: usize = 8;
/// A difference between two nodes' clocks, in seconds, that is worth a warning.
const MAX_SKEW: u64 = 120;

/// A connection to the node `name`, at whichever of its `addresses` answers first.
pub(crate) async fn connect<'a>(
    dialer: &Dialer,
    (name, addresses): (&NodeName, impl Into<Addresses<'a>>),
    transports: &[Transport],
    tls: &ClientTls,
    budget: &Budget,
) -> Result<(Carrier, Peer), String> {
    let call = Call { server_name: &server_name(name), tls, budget };
    carrier::dial(dialer, call, addresses.into(), transports).await.map_err(|closed| match closed {
        Closed::Refused(_) => format!("it is not node {name} of this mesh ({closed})"),
        _ => closed.to_string(),
    })
}

impl Member {
    /// Takes a connection to the mesh port, or a circuit that has come by `via`.
    pub(crate) async fn accept(self: Arc<Self>, handshake: Handshake, via: Arc<[NodeName]>) {
        let admit = async {
            match handshake.await? {
                (carrier, peer) if peer.alpn == enrol::ALPN => self.enrol(carrier, &peer).await,
                (carrier, peer) if self.is_own_worker(&peer) => self.serve_predecessor(carrier),
                (carrier, peer) => self.adopt(carrier, &peer, via, false).await,
            }
        };
        // Strangers decide how often this fails, so it is not worth a warning.
        if let Ok(Err(error)) = timeout(CONNECT_TIMEOUT, admit).await {
            debug!("turned a connection away: {error:#}");
        }
    }

    /// Greets the peer, and carries the way in a task of its own on this core.
    pub(crate) async fn adopt(
        &self,
        mut carrier: Carrier,
        peer: &Peer,
        via: Arc<[NodeName]>,
        is_ours: bool,
    ) -> Result<()> {
        let way = async {
            let far = timeout(CONNECT_TIMEOUT, self.greet(&mut carrier, peer, via, is_ours))
                .await
                .context("it sent no greeting")??;
            self.attach(far, carrier.path().context("it has hung up")?)
        };
        match (way.await, self.this.upgrade()) {
            (Ok(way), Some(this)) => _ = tokio::spawn(this.carry(way, carrier)),
            (Ok(_), None) => {}
            (Err(error), _) => {
                carrier.close(&error.to_string()).await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// The peer's greeting also shows that it has accepted our certificate, which TLS 1.3 does not
    /// tell a client.
    async fn greet(
        &self,
        carrier: &mut Carrier,
        peer: &Peer,
        via: Arc<[NodeName]>,
        is_ours: bool,
    ) -> Result<Far> {
        let Subject { name, key, .. } = peer
            .chain
            .first()
            .and_then(|own| Subject::of(own))
            .context("a trunk needs a node's certificate")?;
        ensure!(name != *self.mesh.name(), "both nodes are called {name}");
        ensure!(
            !self.mesh.state.lock().board.is_revoked(&key),
            "the certificate of {name} has been revoked"
        );
        ensure!(is_ours || self.admit_connection(&name), "{name} connects too often");
        let (own_clock, is_retiring) =
            (unix_seconds(SystemTime::now()), self.mesh.state.lock().is_retiring);
        carrier.send_first(
            Frame::Hello {
                version: VERSION,
                generation: self.mesh.generation,
                clock: own_clock,
                is_retiring,
            }
            .into_message(),
        );
        let Some(Frame::Hello { generation, clock, is_retiring, .. }) =
            Frame::decode(&mut carrier.receive_first().await?)?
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
        Ok(Far { name, key, generation, is_retiring, link: peer.link, via, is_ours })
    }

    fn admit_connection(&self, name: &NodeName) -> bool {
        let mut state = self.mesh.state.lock();
        state.peers.entry(name.clone()).or_default().rates.admit_connection(Instant::now())
    }

    fn attach(&self, far: Far, path: Path) -> Result<Arc<Way>> {
        let (mesh, state) = (&self.mesh, &mut *self.mesh.state.lock());
        let (name, generation) = (far.name.clone(), far.generation);
        ensure!(!state.is_leaving, "it has stopped");
        ensure!(!state.board.is_revoked(&far.key), "the certificate of {name} has been revoked");
        let neighbours = state
            .peers
            .iter()
            .filter(|(other, peer)| **other != name && peer.trunks().next().is_some());
        ensure!(
            far.link.is_none() || neighbours.count() < MAX_LINKS,
            "{} has its limit of {MAX_LINKS} neighbours",
            mesh.name()
        );

        let session = |scope, handlers: &Arc<Handlers>| {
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
        peer.sever("it has restarted", |bond| bond.generation.run != generation.run);
        if let Some(oldest) = peer
            .bonds
            .first()
            .filter(|_| peer.bonds.len() == MAX_GENERATIONS)
            .map(|bond| bond.generation)
        {
            peer.sever("it has too many workers", |bond| bond.generation == oldest);
        }
        let at = peer
            .bonds
            .binary_search_by_key(&generation.number, |bond| bond.generation.number)
            .unwrap_or_else(|at| {
                peer.bonds
                    .insert(at, Bond::new(generation, session(Scope::EndToEnd, &mesh.handlers)));
                at
            });
        if far.is_retiring {
            peer.bonds[at].session.is_retired.send_replace(true);
        }
        peer.last_error = None;

        let bond = &mut peer.bonds[at];
        if bond.ways.len() == MAX_WAYS {
            let is_in_use =
                bond.current.as_ref().is_some_and(|current| current.id == bond.ways[0].id);
            bond.ways
                .remove(is_in_use.into())
                .close("there are too many ways between the two nodes");
        }
        state.last_way += 1;
        let hop = far.link.map(|_| session(Scope::Hop, &self.hop_handlers));
        let way = Arc::new(Way::new(state.last_way, far, path, bond.session.clone(), hop));
        bond.ways.push(way.clone());
        if bond.current.as_ref().is_none_or(|current| !current.works(Instant::now())) {
            bond.switch(way.clone());
        }
        if state.is_retiring {
            way.announce(Frame::Retiring);
        }
        if let Some((transport, address)) = way.far.link {
            info!("trunk to {name} is up, by {transport} with {address}");
            way.gossip(state.board.all());
        }
        mesh.stir.notify_one();
        Ok(way)
    }

    async fn carry(self: Arc<Self>, way: Arc<Way>, mut carrier: Carrier) {
        let why = carrier.carry(&Carried(&way, &self)).await.to_string();
        way.close(&*why);
        way.hop.iter().for_each(|hop| hop.close(&why));
        self.detach(&way, &why);
        carrier.close(&why).await;
    }

    fn detach(&self, way: &Way, why: &str) {
        let (name, mut state) = (&way.far.name, self.mesh.state.lock());
        let is_leaving = state.is_leaving;
        let Some(peer) = state.peers.get_mut(name) else { return };
        for bond in &mut peer.bonds {
            bond.ways.retain(|other| other.id != way.id);
            bond.current.take_if(|current| current.id == way.id);
        }
        let is_loss =
            peer.serving().is_none_or(|bond| bond.ways.iter().all(|way| way.hop.is_none()));
        if is_loss && !*way.session.is_retired.borrow() && way.hop.is_some() && !is_leaving {
            warn!("trunk to {name} is down: {why}");
        }
        if peer.serving().is_none_or(|bond| bond.ways.is_empty()) {
            peer.last_error = Some(why.into());
        }
        self.mesh.stir.notify_one();
    }
}
