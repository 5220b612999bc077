//! Another node as this one knows it: a bond with each of its workers. There is more than one while
//! an upgraded node drains, and new flows take the newest.

use std::sync::Arc;
use std::time::Instant;

use farspan_logic::routing::Patience;
use farspan_model::NodeName;
use farspan_wire::trunk::Generation;

use crate::neighbours::Dialling;
use crate::session::Session;
use crate::way::Way;

#[derive(Default)]
pub(crate) struct Peer {
    pub bonds: Vec<Bond>,
    pub last_error: Option<String>,
    /// When a flow last set out for it.
    pub asked: Option<Instant>,
    /// Transit nodes through which a circuit to it has failed, and until when to avoid them.
    pub shunned: Vec<(NodeName, Instant)>,
    /// The workers that a circuit is being opened to. Nothing stands for the one that serves.
    pub opening: Vec<Option<Generation>>,
    pub dialling: Dialling,
}

/// The session with one worker, and the ways that lead to that.
pub(crate) struct Bond {
    pub generation: Generation,
    pub session: Arc<Session>,
    /// The oldest first.
    pub ways: Vec<Arc<Way>>,
    /// The way that the session sends by. It is among `ways`, and may seem dead.
    pub current: Option<Arc<Way>>,
    pub patience: Patience,
    /// When `current` last worked.
    pub alive: Instant,
}

impl Peer {
    /// The bond that takes new flows.
    pub fn serving(&self) -> Option<&Bond> {
        self.bonds.iter().find(|bond| !bond.is_retired())
    }

    pub fn ways(&self) -> impl Iterator<Item = &Arc<Way>> {
        self.bonds.iter().flat_map(|bond| &bond.ways)
    }

    pub fn trunks(&self) -> impl Iterator<Item = &Arc<Way>> {
        self.ways().filter(|way| way.hop.is_some())
    }

    /// Ends the bonds that `is_over` picks, with their flows and ways.
    pub fn sever(&mut self, why: &str, mut is_over: impl FnMut(&Bond) -> bool) {
        for bond in self.bonds.extract_if(.., |bond| is_over(bond)) {
            bond.session.close(why);
            bond.ways.iter().for_each(|way| way.close(why));
        }
    }
}

impl Bond {
    pub fn new(generation: Generation, session: Arc<Session>) -> Self {
        Self {
            generation,
            session,
            ways: Vec::new(),
            current: None,
            patience: Patience::default(),
            alive: Instant::now(),
        }
    }

    pub fn is_retired(&self) -> bool {
        *self.session.is_retired.borrow()
    }

    /// The best trunk that works. Both ends agree on it, as far as they agree on which work.
    pub fn trunk(&self, own: &NodeName, now: Instant) -> Option<&Arc<Way>> {
        let working = self.ways.iter().filter(|way| way.hop.is_some() && way.works(now));
        working.min_by_key(|way| (way.transport(), way.far.is_ours != (*own < way.far.name)))
    }

    pub fn switch(&mut self, way: Arc<Way>) {
        if self.current.as_ref().is_none_or(|current| current.id != way.id) {
            way.take_session();
            (self.current, self.patience) = (Some(way), Patience::default());
        }
    }
}
