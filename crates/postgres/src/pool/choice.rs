//! Which backend a client gets, and which client a backend. Some of what a backend has cannot be
//! undone, so it does not suit every client. Replacing it costs a login, which these choices avoid.

use std::sync::Arc;

use super::{State, Waiter};
use crate::backend::Backend;
use crate::proto::SessionSettings;

/// How many of the latest idle backends are looked at first, and how many of the first waiters.
const WINDOW: usize = 32;
/// How many later clients may be served before one that no idle backend suits.
const MAX_SKIPPED: usize = 64;

/// What a session asks of a backend.
#[derive(Clone)]
pub(crate) struct Requirements {
    pub session: u64,
    /// Those of its startup packet.
    pub startup: Arc<SessionSettings>,
    pub settings: Arc<SessionSettings>,
    /// The backend that has the values of the session's sequences points to this.
    pub affinity: Option<Arc<()>>,
    /// The custom settings that its next turn sets before anything can read them.
    pub upcoming: Vec<Vec<u8>>,
}

/// Of a backend for a session. The earlier a field, the more it counts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BackendRank {
    matches: bool,
    may_match: bool,
    is_own: bool,
    is_unreserved: bool,
    was_last: bool,
    has_settings: bool,
    /// The latest is best to use, and the oldest is best to replace or to take from another session.
    order: isize,
}

impl Requirements {
    pub fn new(startup: Arc<SessionSettings>) -> Self {
        Self {
            session: fastrand::u64(..),
            settings: startup.clone(),
            startup,
            affinity: None,
            upcoming: Vec::new(),
        }
    }

    /// Whether RESET on `backend` goes back to the session's startup parameters, and no other
    /// session's custom settings show there.
    pub fn matches(&self, backend: &Backend) -> bool {
        let is_own = |name: &Vec<u8>| self.settings.contains(name) || self.upcoming.contains(name);
        self.may_match(backend) && backend.custom_settings.iter().all(is_own)
    }

    /// Whether `backend` suits the session once that has set the custom settings that it remembers.
    pub fn may_match(&self, backend: &Backend) -> bool {
        backend.login.digest == self.startup.digest
            && backend.owner.is_none_or(|owner| owner == self.session)
    }

    pub fn has_affinity(&self, backend: &Backend) -> bool {
        self.affinity.as_ref().is_some_and(|claim| Arc::as_ptr(claim) == backend.affinity.as_ptr())
    }

    fn rank(&self, backend: &Backend, at: usize) -> BackendRank {
        let matches = self.matches(backend);
        let has_claimed = self.has_affinity(backend);
        let is_unreserved = has_claimed || backend.affinity.strong_count() == 0;
        let digest = backend.settings.as_ref().map(|own| &own.digest);
        BackendRank {
            matches,
            may_match: self.may_match(backend),
            is_own: has_claimed || backend.owner == Some(self.session),
            is_unreserved,
            was_last: backend.last_used.is_some_and(|(id, _)| id == self.session),
            has_settings: digest == Some(&self.settings.digest),
            order: if matches && is_unreserved { at as isize } else { -(at as isize) },
        }
    }
}

/// The place in `idle` of the best backend. With `has_room`, only one that costs nobody anything.
pub(super) fn pick_backend(
    idle: &[Box<Backend>],
    needs: &Requirements,
    has_room: bool,
) -> Option<usize> {
    let best = |start| (start..idle.len()).map(|at| (needs.rank(&idle[at], at), at)).max();
    let is_free = |(merit, _): &(BackendRank, usize)| merit.matches && merit.is_unreserved;
    let start = if needs.affinity.is_some() { 0 } else { idle.len().saturating_sub(WINDOW) };
    let choice = best(start).filter(is_free).or_else(|| best(0));
    choice.filter(|choice| is_free(choice) || !has_room).map(|(_, at)| at)
}

/// Takes the waiter that is to have the next lease. That is the first, unless a backend would have to
/// be replaced for it, and suits a later one.
pub(super) fn pick_waiter(state: &mut State) -> Option<Waiter> {
    let State { waiters, idle, counts, .. } = state;
    let is_full = counts.busy + idle.len() as u64 >= counts.size;
    let is_suited =
        |waiter: &Waiter| idle.iter().rev().take(WINDOW).any(|it| waiter.needs.matches(it));
    let may_overtake = is_full && waiters.front()?.skipped < MAX_SKIPPED;
    let window = if may_overtake { WINDOW } else { 0 };
    let at = waiters.iter().take(window).position(is_suited).unwrap_or(0);
    waiters.iter_mut().take(at).for_each(|waiter| waiter.skipped += 1);
    waiters.remove(at)
}
