//! Another node as this one knows it: a session with each of its workers, and the paths to them.
//! A node has several workers while it drains after an upgrade, and new flows go to the newest.

mod limits;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{Generation, NodeName};
pub(crate) use worker::PeerSession;

use crate::hole_punch::PunchState;
use crate::neighbours::DialState;
use crate::path::PeerPath;
use crate::session::Session;

/// This is far longer than a worker takes to prove healthy once it has made a trunk.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the transit nodes of a failed circuit are avoided.
const AVOID_TIME: Duration = Duration::from_secs(10);
/// The most workers of one peer with a session. It is twice as many as a supervisor lets drain.
const MAX_SESSIONS: usize = 128;

#[derive(Default)]
pub(crate) struct MeshPeer {
    /// The sessions in the order of their generations.
    pub sessions: Vec<PeerSession>,
    pub last_error: Option<String>,
    /// When a flow last asked for a path to this peer.
    pub last_requested: Option<Instant>,
    /// The transit nodes of failed circuits to this peer, and until when to avoid each.
    pub avoided: BTreeMap<NodeName, Instant>,
    /// The workers to which a circuit is being opened. `None` stands for the one that serves.
    pub pending_circuits: Vec<Option<Generation>>,
    /// The state of dialling for each uplink, by its number in a trunk's binding.
    pub dials: BTreeMap<u32, DialState>,
    pub punch: PunchState,
    pub rates: limits::PeerRateLimits,
}

impl MeshPeer {
    /// The session that takes new flows. That is the newest live one that is not draining, since a
    /// newer worker that has died may have been a failed upgrade.
    pub fn active(&self) -> Option<&PeerSession> {
        let mut candidates = self.sessions.iter().rev().filter(|worker| !worker.is_draining());
        let newest = candidates.clone().next()?;
        if candidates.clone().count() == 1 {
            return Some(newest);
        }
        Some(candidates.find(|worker| worker.is_alive(Instant::now())).unwrap_or(newest))
    }

    /// The path that new flows take, unless it has been dead for `grace` or longer.
    pub fn usable_path(&self, grace: Duration) -> Option<&Arc<PeerPath>> {
        let current = self.active()?.current.as_ref()?;
        current.dead_for(Instant::now()).is_none_or(|time| time < grace).then_some(current)
    }

    /// The best live trunk to the worker that takes new flows.
    pub fn best_trunk(&self, local: &NodeName, now: Instant) -> Option<&Arc<PeerPath>> {
        self.active()?.best_trunk(local, now)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Arc<PeerPath>> {
        self.sessions.iter().flat_map(|worker| &worker.paths)
    }

    pub fn avoid(&mut self, transit_nodes: impl IntoIterator<Item = NodeName>, now: Instant) {
        self.avoided.extend(transit_nodes.into_iter().map(|node| (node, now + AVOID_TIME)));
    }

    /// The session with the worker `generation`, which `create` makes if the worker is new. A
    /// worker of another run shows that the node has restarted, so its earlier sessions end.
    pub fn session_for(
        &mut self,
        generation: Generation,
        create: impl FnOnce() -> Arc<Session>,
    ) -> &mut PeerSession {
        self.close_sessions("it has restarted", |worker| worker.generation.run != generation.run);
        if self.sessions.len() == MAX_SESSIONS {
            let oldest = self.sessions[0].generation;
            self.close_sessions("it has too many workers", |worker| worker.generation == oldest);
        }
        let position = self
            .sessions
            .binary_search_by_key(&generation.number, |worker| worker.generation.number);
        let index = position.unwrap_or_else(|index| {
            self.sessions.insert(index, PeerSession::new(generation, create()));
            index
        });
        &mut self.sessions[index]
    }

    /// Treats a worker as draining if it is unreachable while another serves. Such a worker has
    /// been replaced, and had no path on which to say so.
    pub fn drain_unreachable(&self, now: Instant) {
        let Some(serving) = self.active().filter(|worker| worker.is_alive(now)) else { return };
        for worker in &self.sessions {
            let is_silent = now > worker.last_alive + SILENCE_TIMEOUT && !worker.is_alive(now);
            if is_silent && !worker.is_draining() && worker.generation != serving.generation {
                worker.session.set_draining();
            }
        }
    }

    /// Closes the selected sessions, with their flows and paths.
    pub fn close_sessions(&mut self, reason: &str, is_selected: impl Fn(&PeerSession) -> bool) {
        for worker in self.sessions.extract_if(.., |worker| is_selected(worker)) {
            worker.session.close(reason);
            worker.paths.iter().for_each(|path| path.close(reason));
        }
    }
}
