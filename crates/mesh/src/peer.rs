//! Another node as this one knows it: a bond with each of its workers. There is more than one while
//! an upgraded node drains, and new flows take the newest.

mod limits;

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_logic::routing::Patience;
use farspan_model::NodeName;
use farspan_wire::trunk::Generation;

use crate::neighbours::Dialling;
use crate::session::Session;
use crate::way::Way;

/// Far longer than a worker takes to prove healthy once it has made a trunk.
const SILENT: Duration = Duration::from_secs(3);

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
    pub rates: limits::Rates,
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
    /// The bond that takes new flows. A later worker that has died may have been a failed upgrade.
    pub fn serving(&self) -> Option<&Bond> {
        let mut candidates = self.bonds.iter().rev().filter(|bond| !bond.is_retired());
        let newest = candidates.clone().next()?;
        if candidates.clone().count() == 1 {
            return Some(newest);
        }
        Some(candidates.find(|bond| bond.works(Instant::now())).unwrap_or(newest))
    }

    /// A worker that is out of reach while another serves has had its day, even if it could not say so.
    pub fn retire_the_silent(&self, now: Instant) {
        let Some(serving) = self.serving().filter(|bond| bond.works(now)) else { return };
        let is_silent = |bond: &&Bond| {
            !bond.is_retired()
                && now > bond.alive + SILENT
                && bond.generation != serving.generation
                && !bond.works(now)
        };
        self.bonds
            .iter()
            .filter(is_silent)
            .for_each(|bond| _ = bond.session.is_retired.send_replace(true));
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

    pub fn works(&self, now: Instant) -> bool {
        self.current.as_ref().is_some_and(|way| way.works(now))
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
