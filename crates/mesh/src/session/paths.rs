//! The paths that a session may send on, and which of them take what.
//!
//! Paths pull frames as their congestion control allows, so their rates add up. The *lead* path is
//! the best that is in use, and takes all that is small or urgent. A slower path takes bulk data
//! only once that would have waited longer for the lead than the slower path takes beyond it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::NodeName;
use farspan_quic::PathStats;

/// A backlog lasts through shorter pauses than this, in which flows refill the queue.
const BACKLOG_PAUSE: Duration = Duration::from_millis(50);

/// One of the paths that path selection has chosen for a session.
pub(crate) struct PathAssignment {
    pub id: u64,
    pub via: Arc<[NodeName]>,
    pub stats: PathStats,
    /// The path is used only while all that are not on standby have stalled.
    pub is_standby: bool,
}

/// The connection that asks a session for frames.
#[derive(Clone, Copy)]
pub(crate) struct PathSender {
    pub path: u64,
    pub is_stalled: bool,
    /// Whether this is the connection of its path that takes control frames and datagrams.
    pub is_first: bool,
    pub takes_bulk: bool,
}

#[derive(Default)]
pub(super) struct SessionPaths {
    /// The best path is first.
    paths: Vec<SessionPath>,
    /// Since when bulk data has waited for the paths, and since when none has.
    backlog_since: Option<Instant>,
    drained_since: Option<Instant>,
}

pub(super) struct SessionPath {
    pub assignment: PathAssignment,
    is_stalled: bool,
    pub is_in_use: bool,
    /// Whether the path may hold frames that no other has.
    has_frames: bool,
    /// The total bytes that it has taken.
    pub sent: u64,
}

impl PathSender {
    /// The only connection of a path.
    pub fn only(path: u64) -> Self {
        Self { path, is_stalled: false, is_first: true, takes_bulk: true }
    }
}

impl SessionPath {
    pub fn on_sent(&mut self, bytes: usize) {
        self.has_frames |= bytes > 0;
        self.sent += bytes as u64;
    }
}

impl SessionPaths {
    pub fn is_assigned(&self, assignments: &[PathAssignment]) -> bool {
        let role = |assignment: &PathAssignment| (assignment.id, assignment.is_standby);
        self.paths.iter().map(|path| role(&path.assignment)).eq(assignments.iter().map(role))
    }

    /// Replaces the paths. Returns those whose frames must be sent again.
    pub fn assign(&mut self, assignments: Vec<PathAssignment>) -> Vec<u64> {
        let mut old = std::mem::take(&mut self.paths);
        for assignment in assignments {
            let kept = old.extract_if(.., |path| path.assignment.id == assignment.id).next();
            self.paths.push(match kept {
                Some(path) => SessionPath { assignment, ..path },
                None => SessionPath {
                    assignment,
                    is_stalled: false,
                    is_in_use: false,
                    has_frames: false,
                    sent: 0,
                },
            });
        }
        let removed = old.iter().filter(|path| path.has_frames).map(|path| path.assignment.id);
        removed.chain(self.choose()).collect()
    }

    /// Takes the news from `sender`. If that changes anything, this returns the paths whose frames
    /// must be sent again.
    pub fn update(&mut self, sender: PathSender, stats: PathStats) -> Option<Vec<u64>> {
        let path = self.get_mut(sender.path)?;
        path.assignment.stats = stats;
        let was_stalled = std::mem::replace(&mut path.is_stalled, sender.is_stalled);
        (was_stalled != sender.is_stalled).then(|| self.choose())
    }

    pub fn get(&self, id: u64) -> Option<&SessionPath> {
        self.paths.iter().find(|path| path.assignment.id == id)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut SessionPath> {
        self.paths.iter_mut().find(|path| path.assignment.id == id)
    }

    pub fn lead(&self) -> Option<&PathAssignment> {
        self.in_use().next()
    }

    /// The paths in use as one: their whole rate, and the worst of their delays and losses.
    pub fn combined_stats(&self) -> Option<PathStats> {
        self.in_use().map(|path| path.stats).reduce(|all, path| PathStats {
            rtt: all.rtt.max(path.rtt),
            rate: all.rate + path.rate,
            loss: all.loss.max(path.loss),
            ..all
        })
    }

    /// From when the path `id`, which is not the lead, should take bulk data.
    pub fn bulk_start(&self, now: Instant, id: u64) -> Option<Instant> {
        let extra_delay = self.get(id)?.assignment.stats.rtt.saturating_sub(self.lead()?.stats.rtt);
        Some(self.backlog_since(now, BACKLOG_PAUSE)? + extra_delay / 2)
    }

    /// Since when there has been a backlog with no longer break than `pause`.
    pub fn backlog_since(&self, now: Instant, pause: Duration) -> Option<Instant> {
        self.backlog_since.filter(|_| self.drained_since.is_none_or(|time| now < time + pause))
    }

    /// Notes whether a path has left bulk data waiting. Returns whether a backlog has begun that a
    /// slower path could help with.
    pub fn set_backlog(&mut self, now: Instant, is_waiting: bool) -> bool {
        if !is_waiting {
            self.drained_since.get_or_insert(now);
            return false;
        }
        let earlier = self.backlog_since(now, BACKLOG_PAUSE);
        self.backlog_since = earlier.or(Some(now));
        self.drained_since = None;
        earlier.is_none() && self.in_use().nth(1).is_some()
    }

    fn in_use(&self) -> impl Iterator<Item = &PathAssignment> {
        self.paths.iter().filter(|path| path.is_in_use).map(|path| &path.assignment)
    }

    /// Uses the active paths that answer, or else the standby paths that do, or else the active ones
    /// anyway. Returns the stalled paths that are given up while they hold frames.
    fn choose(&mut self) -> Vec<u64> {
        let rank = |path: &SessionPath| (path.is_stalled, path.assignment.is_standby);
        let best = self.paths.iter().map(rank).min();
        let mut lost = Vec::new();
        for path in &mut self.paths {
            path.is_in_use = Some(rank(path)) == best;
            if path.is_stalled && !path.is_in_use && std::mem::take(&mut path.has_frames) {
                lost.push(path.assignment.id);
            }
        }
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::{assignment, stats};

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_standby_path_takes_over_for_as_long_as_the_active_one_is_stalled() {
        let mut paths = SessionPaths::default();
        paths.assign(vec![assignment(1), PathAssignment { is_standby: true, ..assignment(2) }]);
        let mut stall = |path, is_stalled| {
            let lead = paths.lead().unwrap().id;
            paths.get_mut(lead).unwrap().on_sent(1);
            let lost = paths.update(PathSender { is_stalled, ..PathSender::only(path) }, stats());
            (paths.lead().unwrap().id, lost.unwrap())
        };
        assert_eq!(stall(1, true), (2, vec![1]));
        assert_eq!(stall(1, false), (1, vec![]));
        assert_eq!(stall(2, true), (1, vec![2]));
        assert_eq!(stall(1, true), (1, vec![]));
    }

    #[test]
    fn a_slower_path_helps_only_with_a_backlog_that_outlasts_its_extra_delay() {
        let now = Instant::now();
        let mut paths = SessionPaths::default();
        let slow = PathStats { rtt: stats().rtt + 60 * MS, ..stats() };
        paths.assign(vec![assignment(1), PathAssignment { stats: slow, ..assignment(2) }]);
        assert_eq!(paths.bulk_start(now, 2), None);
        assert!(paths.set_backlog(now, true));
        paths.set_backlog(now + 10 * MS, false);
        assert!(!paths.set_backlog(now + 20 * MS, true));
        assert_eq!(paths.bulk_start(now + 20 * MS, 2), Some(now + 30 * MS));
        paths.set_backlog(now + 30 * MS, false);
        assert_eq!(paths.bulk_start(now + 100 * MS, 2), None);
    }
}
