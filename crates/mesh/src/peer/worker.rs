//! The session with one worker of a peer, and the paths that lead to that worker.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use farspan_model::{Generation, NodeName};

use crate::path::{BackupState, PeerPath};
use crate::proto::liveness::PingIntervals;
use crate::proto::routing::{Hysteresis, is_much_cheaper};
use crate::session::Session;

/// The most paths to one worker. Beyond that, the oldest path that is not in use is closed.
const MAX_PATHS: usize = 16;

pub(crate) struct PeerSession {
    pub generation: Generation,
    pub session: Arc<Session>,
    /// The paths, oldest first.
    pub paths: Vec<Arc<PeerPath>>,
    /// The best path for the session. It is one of `paths`, and may be dead.
    pub current: Option<Arc<PeerPath>>,
    pub backup: BackupState,
    pub hysteresis: Hysteresis,
    /// When `current` was last found alive.
    pub last_alive: Instant,
    /// When a trunk was last closed while it still answered.
    pub hung_up_at: Option<Instant>,
}

impl PeerSession {
    pub(super) fn new(generation: Generation, session: Arc<Session>) -> Self {
        Self {
            generation,
            session,
            paths: Vec::new(),
            current: None,
            backup: BackupState::default(),
            hysteresis: Hysteresis::default(),
            last_alive: Instant::now(),
            hung_up_at: None,
        }
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        self.current.as_ref().is_some_and(|path| path.is_alive(now))
    }

    pub fn is_draining(&self) -> bool {
        self.session.is_draining()
    }

    pub fn is_current(&self, path: &PeerPath) -> bool {
        self.current.as_ref().is_some_and(|current| current.id == path.id)
    }

    /// Whether the session sends on `path`, or has it on standby.
    pub fn is_assigned(&self, path: &PeerPath) -> bool {
        self.is_current(path) || self.backup.paths.iter().any(|backup| backup.id == path.id)
    }

    /// The live trunks to use: those of the node with more uplinks, or else the one with the best
    /// transport. Among equals they are those that the node with the lower name dialled, so that both
    /// ends agree.
    pub fn preferred_trunks(
        &self,
        local: &NodeName,
        now: Instant,
    ) -> impl Iterator<Item = &Arc<PeerPath>> + use<'_> {
        let mut trunks: Vec<_> =
            self.paths.iter().filter(|path| path.is_trunk() && path.is_alive(now)).collect();
        let origin = |path: &PeerPath| (path.info.binding.uplinks, path.info.is_outbound);
        let best = trunks.iter().min_by_key(|path| {
            let is_dialled_by_lower = path.info.is_outbound == (*local < path.info.name);
            (Reverse(path.info.binding.uplinks), path.transport(), !is_dialled_by_lower)
        });
        let best_origin = best.map(|path| origin(path));
        trunks.retain(|path| Some(origin(path)) == best_origin);
        trunks.sort_by_key(|path| (path.info.binding.uplink, path.transport()));
        trunks.dedup_by_key(|path| path.info.binding.uplink);
        trunks.into_iter()
    }

    /// The first of the preferred trunks, unless a later one is clearly faster.
    pub fn best_trunk(&self, local: &NodeName, now: Instant) -> Option<&Arc<PeerPath>> {
        self.preferred_trunks(local, now).reduce(|best, other| {
            if is_much_cheaper(best.cost(), other.cost()) { other } else { best }
        })
    }

    /// Adds a path, and switches to it unless the current path is alive.
    pub fn add_path(&mut self, path: Arc<PeerPath>, now: Instant) {
        if self.paths.len() == MAX_PATHS {
            let unused = self.paths.iter().find(|path| !self.is_assigned(path));
            let oldest = unused.unwrap_or(&self.paths[0]).clone();
            oldest.close("there are too many paths between the two nodes");
            self.remove_path(oldest.id);
        }
        self.paths.push(path.clone());
        if !self.is_alive(now) {
            self.switch_path(path);
        }
    }

    /// Forgets a path. If it was the current one, a backup takes its place.
    pub fn remove_path(&mut self, id: u64) {
        self.paths.retain(|path| path.id != id);
        self.backup.paths.retain(|path| path.id != id);
        if self.current.take_if(|current| current.id == id).is_some()
            && !self.backup.paths.is_empty()
        {
            self.current = Some(self.backup.paths.remove(0));
        }
        self.assign();
    }

    /// The path that was current stays as a backup, until the backups are next chosen.
    pub fn switch_path(&mut self, path: Arc<PeerPath>) {
        if !self.is_current(&path) {
            self.backup.paths.retain(|backup| backup.id != path.id);
            self.backup.paths.extend(self.current.replace(path));
            self.hysteresis = Hysteresis::default();
            self.assign();
        }
    }

    pub fn set_backups(&mut self, paths: Vec<Arc<PeerPath>>, is_bonded: bool) {
        self.backup.paths = paths;
        self.backup.is_bonded = is_bonded;
        self.assign();
    }

    /// A path is watched most closely while its traffic has somewhere else to go.
    pub fn set_ping_intervals(&self, is_needed: bool, unused: PingIntervals) {
        for path in &self.paths {
            let has_circuits = || path.hop_session.as_ref().is_some_and(|hop| hop.has_flows());
            let is_active =
                self.is_current(path) || self.backup.is_bonded && self.is_assigned(path);
            path.set_ping_intervals(if is_needed && is_active && !self.backup.paths.is_empty() {
                PingIntervals::FAST
            } else if is_needed || has_circuits() {
                PingIntervals::NORMAL
            } else {
                unused
            });
        }
    }

    fn assign(&self) {
        let current = self.current.iter().map(|path| path.assignment(false));
        let backups = self.backup.paths.iter().map(|path| path.assignment(!self.backup.is_bonded));
        self.session.assign_paths(current.chain(backups).collect());
    }
}
