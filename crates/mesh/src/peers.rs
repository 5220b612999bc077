//! The other nodes as this one knows them, each with the sessions of its trunks. There is more than
//! one while an upgraded node drains, and new flows take the newest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::Budget;
use farspan_model::units::millis;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason};
use farspan_transport::quic::Path;
use farspan_wire::trunk::{Generation, Open};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::session::{Channel, Handlers, Session};

/// The workers of one peer that may have a trunk at once: twice what a supervisor lets drain.
const MAX_GENERATIONS: usize = 128;

pub struct Mesh {
    name: NodeName,
    generation: Generation,
    is_retiring: AtomicBool,
    budget: Budget,
    handlers: Arc<Handlers>,
    peers: watch::Sender<BTreeMap<NodeName, Peer>>,
}

#[derive(Default)]
struct Peer {
    trunks: Vec<Trunk>,
    last_error: Option<String>,
}

struct Trunk {
    generation: Generation,
    session: Arc<Session>,
    is_retiring: watch::Receiver<bool>,
}

impl Peer {
    /// The session that takes new flows.
    fn session(&self) -> Option<&Arc<Session>> {
        let newest = self.trunks.iter().max_by_key(|trunk| trunk.generation.number)?;
        (!*newest.is_retiring.borrow()).then_some(&newest.session)
    }
}

/// One row of `farspan mesh nodes`.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub up: bool,
    pub transport: Option<String>,
    pub rtt_ms: Option<f64>,
    /// From 0 to 1, on the way to that node.
    pub loss: Option<f64>,
    pub last_error: Option<String>,
}

impl Mesh {
    pub fn new(
        name: NodeName,
        generation: Generation,
        budget: Budget,
        handlers: Handlers,
    ) -> Arc<Self> {
        let (is_retiring, peers) = Default::default();
        Arc::new(Self { name, generation, is_retiring, budget, handlers: handlers.into(), peers })
    }

    /// Opens a flow to one of `exit`'s handlers. That takes no round trip: a refusal comes later,
    /// as a reset. If the trunk is down, it waits for up to `patience`.
    pub async fn open(
        &self,
        exit: &NodeName,
        kind: u64,
        protocol: Protocol,
        request: Bytes,
        patience: Duration,
    ) -> Result<Channel, Ending> {
        let mut peers = self.peers.subscribe();
        let settled =
            peers.wait_for(|peers| peers.get(exit).is_none_or(|peer| peer.session().is_some()));
        drop(timeout(patience, settled).await);
        self.session(exit)?.open(Open { kind, protocol, request })
    }

    /// Why no flow can be opened to `exit` now, if so.
    pub fn obstacle(&self, exit: &NodeName) -> Option<Ending> {
        self.session(exit).err()
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let status = |(name, peer): (&NodeName, &Peer)| {
            let path = peer.session().map(|session| session.path());
            NodeStatus {
                name: name.to_string(),
                up: path.is_some(),
                transport: path.map(|_| "quic".into()),
                rtt_ms: path.map(|path| millis(path.rtt)),
                loss: path.map(|path| (path.loss * 1e4).round() / 1e4),
                last_error: peer.last_error.clone(),
            }
        };
        self.peers.borrow().iter().map(status).collect()
    }

    /// How long the last frames of flows that have just ended need to reach every peer, even if
    /// they are lost once.
    pub fn settling_time(&self) -> Duration {
        let peers = self.peers.borrow();
        let rtts =
            peers.values().flat_map(|peer| &peer.trunks).map(|trunk| trunk.session.path().rtt);
        rtts.max().map_or(Duration::ZERO, |rtt| 3 * rtt + Duration::from_millis(50))
    }

    /// Tells every peer, now and later, that this worker has a successor.
    pub fn retire(&self) {
        self.peers.send_modify(|peers| {
            self.is_retiring.store(true, Ordering::Relaxed);
            peers.values().flat_map(|peer| &peer.trunks).for_each(|trunk| trunk.session.retire());
        });
    }

    /// Notes that `name` is a member, so that flows to it wait for its trunk.
    pub fn expect(&self, name: NodeName) {
        self.peers.send_modify(|peers| _ = peers.entry(name).or_default());
    }

    /// Notes why `name` cannot be reached, and returns whether that is news.
    pub fn note_failure(&self, name: &NodeName, why: &String) -> bool {
        self.peers.send_if_modified(|peers| {
            peers.entry(name.clone()).or_default().last_error.replace(why.clone()).as_ref()
                != Some(why)
        })
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub(crate) fn generation(&self) -> Generation {
        self.generation
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Starts the session of a new trunk. It replaces any other to the same worker, and all from before
    /// a restart, which must be stale.
    pub(crate) fn attach(
        &self,
        name: &NodeName,
        generation: Generation,
        path: Path,
    ) -> Arc<Session> {
        let session = Session::new(
            &self.name,
            name.clone(),
            self.budget.clone(),
            self.handlers.clone(),
            path,
        );
        self.peers.send_modify(|peers| {
            let peer = peers.entry(name.clone()).or_default();
            let is_stale = |old: &mut Trunk| {
                old.generation.run != generation.run || old.generation == generation
            };
            for stale in peer.trunks.extract_if(.., is_stale) {
                stale.session.close(format!("a newer trunk from {name} has replaced it"));
            }
            if peer.trunks.len() == MAX_GENERATIONS {
                peer.trunks.remove(0).session.close(format!("{name} has too many workers"));
            }
            peer.trunks.push(Trunk {
                generation,
                session: session.clone(),
                is_retiring: session.peer_is_retiring(),
            });
            peer.last_error = None;
            if self.is_retiring.load(Ordering::Relaxed) {
                session.retire();
            }
        });
        session
    }

    pub(crate) fn detach(&self, name: &NodeName, session: &Arc<Session>, why: String) {
        session.close(why.clone());
        self.peers.send_modify(|peers| {
            if let Some(peer) = peers.get_mut(name)
                && peer.trunks.extract_if(.., |trunk| Arc::ptr_eq(&trunk.session, session)).count()
                    > 0
                && peer.session().is_none()
            {
                peer.last_error = Some(why);
            }
        });
    }

    fn session(&self, exit: &NodeName) -> Result<Arc<Session>, Ending> {
        let peers = self.peers.borrow();
        let Some(peer) = peers.get(exit) else {
            let known: Vec<_> = peers.keys().take(8).map(NodeName::as_str).collect();
            let known = if known.is_empty() { "no other node".into() } else { known.join(", ") };
            let detail = format!("unknown node {exit}; {} knows {known}", self.name);
            return Err(Ending::new(Reason::UnknownNode, Party::Node).because(detail));
        };
        peer.session().cloned().ok_or_else(|| {
            let why = peer.last_error.as_deref().unwrap_or("it has not connected yet");
            Ending::new(Reason::NodeDown, Party::Peer)
                .because(format_args!("no trunk to {exit}: {why}"))
        })
    }
}
