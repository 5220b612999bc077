//! Another node as this one knows it: a bond with each of its workers. There is more than one while
//! an upgraded node drains, and new flows take the newest.

mod limits;

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{Generation, NodeName};

use crate::neighbours::DialState;
use crate::path::Path;
use crate::proto::routing::Hysteresis;
use crate::session::Session;

/// Far longer than a worker takes to prove healthy once it has made a trunk.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct MeshPeer {
    pub sessions: Vec<PeerSession>,
    pub last_error: Option<String>,
    /// When a flow last set out for it.
    pub last_requested: Option<Instant>,
    /// Transit nodes through which a circuit to it has failed, and until when to avoid them.
    pub avoided: Vec<(NodeName, Instant)>,
    /// The workers that a circuit is being opened to. Nothing stands for the one that serves.
    pub pending_circuits: Vec<Option<Generation>>,
    pub dial: DialState,
    pub rates: limits::PeerRateLimits,
}

/// The session with one worker, and the ways that lead to that.
pub(crate) struct PeerSession {
    pub generation: Generation,
    pub session: Arc<Session>,
    /// The oldest first.
    pub paths: Vec<Arc<Path>>,
    /// The way that the session sends by. It is among `ways`, and may seem dead.
    pub current: Option<Arc<Path>>,
    pub hysteresis: Hysteresis,
    /// When `current` last worked.
    pub last_alive: Instant,
}

impl MeshPeer {
    /// The bond that takes new flows. A later worker that has died may have been a failed upgrade.
    pub fn active(&self) -> Option<&PeerSession> {
        let mut candidates =
            self.sessions.iter().rev().filter(|peer_session| !peer_session.is_draining());
        let newest = candidates.clone().next()?;
        if candidates.clone().count() == 1 {
            return Some(newest);
        }
        Some(
            candidates.find(|peer_session| peer_session.is_alive(Instant::now())).unwrap_or(newest),
        )
    }

    /// A worker that is out of reach while another serves has had its day, even if it could not say so.
    pub fn drain_unreachable(&self, now: Instant) {
        let Some(serving) = self.active().filter(|peer_session| peer_session.is_alive(now)) else {
            return;
        };
        let is_silent = |peer_session: &&PeerSession| {
            !peer_session.is_draining()
                && now > peer_session.last_alive + SILENCE_TIMEOUT
                && peer_session.generation != serving.generation
                && !peer_session.is_alive(now)
        };
        self.sessions
            .iter()
            .filter(is_silent)
            .for_each(|peer_session| _ = peer_session.session.is_draining.send_replace(true));
    }

    pub fn paths(&self) -> impl Iterator<Item = &Arc<Path>> {
        self.sessions.iter().flat_map(|peer_session| &peer_session.paths)
    }

    pub fn trunks(&self) -> impl Iterator<Item = &Arc<Path>> {
        self.paths().filter(|path| path.hop_session.is_some())
    }

    /// Ends the bonds that `is_over` picks, with their flows and ways.
    pub fn close_sessions(&mut self, why: &str, mut is_over: impl FnMut(&PeerSession) -> bool) {
        for peer_session in self.sessions.extract_if(.., |peer_session| is_over(peer_session)) {
            peer_session.session.close(why);
            peer_session.paths.iter().for_each(|path| path.close(why));
        }
    }
}

impl PeerSession {
    pub fn new(generation: Generation, session: Arc<Session>) -> Self {
        Self {
            generation,
            session,
            paths: Vec::new(),
            current: None,
            hysteresis: Hysteresis::default(),
            last_alive: Instant::now(),
        }
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        self.current.as_ref().is_some_and(|path| path.is_alive(now))
    }

    pub fn is_draining(&self) -> bool {
        *self.session.is_draining.borrow()
    }

    /// The best trunk that works. Both ends agree on it, as far as they agree on which work.
    pub fn best_trunk(&self, own: &NodeName, now: Instant) -> Option<&Arc<Path>> {
        let working =
            self.paths.iter().filter(|path| path.hop_session.is_some() && path.is_alive(now));
        working
            .min_by_key(|path| (path.transport(), path.info.is_outbound != (*own < path.info.name)))
    }

    pub fn switch_path(&mut self, path: Arc<Path>) {
        if self.current.as_ref().is_none_or(|current| current.id != path.id) {
            path.activate();
            (self.current, self.hysteresis) = (Some(path), Hysteresis::default());
        }
    }
}
