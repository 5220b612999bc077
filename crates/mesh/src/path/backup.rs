//! The paths that a session has beside its best one.
//!
//! Trunks on different uplinks are always used together. Otherwise the session keeps one path ready
//! that has no transit node in common with the best. That path takes over as soon as the best one
//! stalls, and shares the load if a [trial](crate::proto::bonding) shows that this gains anything.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PeerPath;
use super::selection::PathSelector;
use crate::peer::PeerSession;
use crate::proto::bonding::{Bonding, BondingSample};
use crate::proto::frame::MULTIPATH_VERSION;
use crate::proto::routing::MeshRoute;

/// The wait between searches for a backup route doubles between these bounds, until one has lasted.
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(16);
/// A backup is kept for this long after the last flow.
const KEEP_TIME: Duration = Duration::from_secs(60);
/// A stream waits for its slowest path, so a second route may take twice the time and this much.
const MAX_EXTRA_RTT: Duration = Duration::from_millis(100);
/// A session counts as backlogged through pauses of this length and a few round trips.
const BACKLOG_PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct BackupState {
    pub paths: Vec<Arc<PeerPath>>,
    /// Whether the paths share the load, or are on standby.
    pub is_bonded: bool,
    bonding: Bonding,
    /// The IDs of the two paths that `bonding` has measured.
    measured: [u64; 2],
    next_search: Option<Instant>,
    searches: u32,
    last_needed: Option<Instant>,
}

impl BackupState {
    /// Whether the session `is_needed` or has lately been, so that short flows also have a backup.
    pub fn is_in_use(&mut self, now: Instant, is_needed: bool) -> bool {
        self.last_needed = is_needed.then_some(now).or(self.last_needed);
        self.last_needed.is_some_and(|time| now < time + KEEP_TIME)
    }
}

impl PathSelector<'_> {
    /// Chooses the paths beside the current one. Returns the route of a circuit to open for that.
    pub fn select_backup(&self, worker: &mut PeerSession, is_needed: bool) -> Option<MeshRoute> {
        let current = worker.current.clone()?;
        let mut trunks: Vec<_> = worker.preferred_trunks(self.local, self.now).cloned().collect();
        trunks.retain(|trunk| trunk.id != current.id);
        if current.is_trunk() && !trunks.is_empty() {
            let is_bonded = current.info.binding.uplink != 0;
            worker.set_backups(trunks, is_bonded);
            return None;
        }
        let is_disjoint = |path: &&Arc<PeerPath>| {
            !path.is_trunk()
                && path.id != current.id
                && path.is_alive(self.now)
                && !path.info.via.iter().any(|node| current.info.via.contains(node))
        };
        // Both ends choose the same circuit, so that each does not close the other's choice.
        let circuit = worker.paths.iter().filter(is_disjoint).min_by_key(|path| {
            (path.info.is_outbound != (self.local < self.peer), path.info.via.clone())
        });
        let backup = trunks.first().or(circuit).filter(|_| is_needed).cloned();
        let is_bonded =
            backup.as_ref().is_some_and(|backup| self.should_bond(worker, &current, backup));
        if backup.as_ref().is_some_and(|backup| self.now > backup.created + MAX_BACKOFF) {
            worker.backup.searches = 0;
        }
        let is_missing = is_needed && backup.is_none();
        worker.set_backups(backup.into_iter().collect(), is_bonded);

        let can_open = current.info.version >= MULTIPATH_VERSION
            && current.is_alive(self.now)
            && !worker.is_draining()
            && !self.is_draining;
        let state = &mut worker.backup;
        if !is_missing || !can_open || state.next_search.is_some_and(|time| self.now < time) {
            return None;
        }
        let route = self.disjoint_route(&current.info.via);
        let backoff = MIN_BACKOFF * (1 << if route.is_some() { state.searches.min(8) } else { 2 });
        state.next_search = Some(self.now + backoff.min(MAX_BACKOFF));
        state.searches = state.searches.saturating_add(route.is_some().into());
        route
    }

    /// The transit path of two nodes behind NAT crosses the same two links as their direct one.
    fn should_bond(&self, worker: &mut PeerSession, best: &PeerPath, backup: &PeerPath) -> bool {
        let paths = [best, backup];
        if paths.iter().any(|path| path.info.binding.is_punched)
            || backup.min_rtt() > 2 * best.min_rtt() + MAX_EXTRA_RTT
        {
            return false;
        }
        let state = &mut worker.backup;
        let ids = paths.map(|path| path.id);
        if std::mem::replace(&mut state.measured, ids) != ids {
            state.bonding.reset();
        }
        let rtt = best.min_rtt().max(backup.min_rtt());
        let is_backlogged = worker.session.is_backlogged(self.now, BACKLOG_PAUSE + 2 * rtt);
        let sent = ids.map(|id| worker.session.sent_on(id));
        state.bonding.update(self.now, BondingSample { is_backlogged, sent, rtt })
    }
}
