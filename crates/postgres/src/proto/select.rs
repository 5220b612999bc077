//! Which idle backend a client gets, and which waiting client is served next. Some of a backend's
//! state cannot be undone, and replacing a backend costs a login, which these choices avoid.

use std::sync::{Arc, Weak};
use std::time::Instant;

use super::SessionSettings;

/// How many of the latest idle backends are looked at first, and how many of the first waiters.
const WINDOW: usize = 32;
/// How many later clients may be served before one that no idle backend suits.
const MAX_SKIPPED: usize = 64;

/// What a session needs of a backend.
#[derive(Clone)]
pub struct Requirements {
    pub session: u64,
    /// The settings in the client's startup packet.
    pub startup: Arc<SessionSettings>,
    pub settings: Arc<SessionSettings>,
    /// The backend that has the session's sequence values points to this.
    pub affinity: Option<Arc<()>>,
    /// The custom settings that the next turn sets before anything can read them.
    pub upcoming: Vec<Vec<u8>>,
}

/// What a backend's earlier clients have left there, which decides whom it suits.
pub struct BackendHistory {
    /// The settings in the backend's startup packet, which RESET returns to.
    pub login: Arc<SessionSettings>,
    /// The settings in force, if they are known.
    pub settings: Option<Arc<SessionSettings>>,
    pub last_use: Option<LastUse>,
    /// The last session has run code that may have left state which no probe finds.
    pub is_uncertain: bool,
    /// The name of every custom setting that the backend has had. The server cannot forget them.
    pub custom_settings: Vec<Vec<u8>>,
    /// A session that may have left other such names, and so is the only one that matches.
    pub owner: Option<u64>,
    /// This is alive while a session prefers the backend for its sequence values.
    pub affinity: Weak<()>,
}

#[derive(Clone, Copy)]
pub struct LastUse {
    pub session: u64,
    pub ended_at: Instant,
}

/// How well a backend suits a session. The earlier a field, the more it counts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    matches: bool,
    may_match: bool,
    is_own: bool,
    is_unreserved: bool,
    was_last: bool,
    has_settings: bool,
    /// The latest is best to use, and the oldest is best to replace or to take from a session.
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

    /// Whether RESET on `backend` returns to the session's startup parameters, and no other
    /// session's custom settings show there.
    pub fn matches(&self, backend: &BackendHistory) -> bool {
        let is_own = |name: &Vec<u8>| self.settings.contains(name) || self.upcoming.contains(name);
        self.may_match(backend) && backend.custom_settings.iter().all(is_own)
    }

    /// Whether `backend` would match once the session had set the backend's custom settings.
    pub fn may_match(&self, backend: &BackendHistory) -> bool {
        backend.login.digest == self.startup.digest
            && backend.owner.is_none_or(|owner| owner == self.session)
    }

    pub fn has_affinity(&self, backend: &BackendHistory) -> bool {
        self.affinity.as_ref().is_some_and(|token| Arc::as_ptr(token) == backend.affinity.as_ptr())
    }

    fn rank(&self, backend: &BackendHistory, index: usize) -> Rank {
        let matches = self.matches(backend);
        let has_affinity = self.has_affinity(backend);
        let is_unreserved = has_affinity || backend.affinity.strong_count() == 0;
        let digest = backend.settings.as_ref().map(|settings| &settings.digest);
        Rank {
            matches,
            may_match: self.may_match(backend),
            is_own: has_affinity || backend.owner == Some(self.session),
            is_unreserved,
            was_last: backend.last_use.is_some_and(|last| last.session == self.session),
            has_settings: digest == Some(&self.settings.digest),
            order: if matches && is_unreserved { index as isize } else { -(index as isize) },
        }
    }
}

impl BackendHistory {
    pub fn new(login: Arc<SessionSettings>) -> Self {
        Self {
            settings: Some(login.clone()),
            login,
            last_use: None,
            is_uncertain: false,
            custom_settings: Vec::new(),
            owner: None,
            affinity: Weak::new(),
        }
    }

    pub fn add_custom_settings(&mut self, settings: &SessionSettings) {
        for name in settings.custom_names() {
            if !self.custom_settings.contains(name) {
                self.custom_settings.push(name.clone());
            }
        }
    }
}

/// The index of the best backend in `idle`, which has the latest last. If the pool `has_room` for a
/// new backend, none is picked that would have to be replaced or that another session prefers.
pub fn pick_backend<'a>(
    idle: impl DoubleEndedIterator<Item = &'a BackendHistory> + ExactSizeIterator + Clone,
    needs: &Requirements,
    has_room: bool,
) -> Option<usize> {
    let ranked = idle.enumerate().rev().map(|(index, backend)| (needs.rank(backend, index), index));
    let is_free = |(rank, _): &(Rank, usize)| rank.matches && rank.is_unreserved;
    let window = if needs.affinity.is_some() { usize::MAX } else { WINDOW };
    let best = ranked.clone().take(window).max().filter(is_free).or_else(|| ranked.max());
    best.filter(|best| is_free(best) || !has_room).map(|(_, index)| index)
}

/// The index of the waiter to serve next from a full pool. That is the first, unless only a later
/// one matches an idle backend. The first has been `skipped` that many times.
pub fn pick_waiter<'a>(
    waiters: impl Iterator<Item = &'a Requirements>,
    idle: impl DoubleEndedIterator<Item = &'a BackendHistory> + Clone,
    skipped: usize,
) -> usize {
    let is_suited = |needs: &Requirements| {
        idle.clone().rev().take(WINDOW).any(|backend| needs.matches(backend))
    };
    let window = if skipped < MAX_SKIPPED { WINDOW } else { 0 };
    waiters.take(window).position(is_suited).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(time_zone: &str) -> Requirements {
        Requirements::new(SessionSettings::new([("TimeZone".into(), time_zone.into())]).into())
    }

    fn backend(time_zone: &str) -> BackendHistory {
        BackendHistory::new(client(time_zone).startup)
    }

    #[test]
    fn a_client_gets_the_backend_that_costs_the_least() {
        let token = Arc::new(());
        let needs = Requirements { upcoming: vec!["app.own".into()], ..client("UTC") };
        let plain = || backend("UTC");
        let last_use = Some(LastUse { session: needs.session, ended_at: Instant::now() });
        let used = || BackendHistory { last_use, ..plain() };
        let custom = |name: &str| BackendHistory { custom_settings: vec![name.into()], ..plain() };
        let reserved = || BackendHistory { affinity: Arc::downgrade(&token), ..plain() };
        let owned = || BackendHistory { owner: Some(!needs.session), ..plain() };
        for (case, idle, with_room, when_full) in [
            ("the latest", [plain(), plain()], Some(1), 1),
            ("its last one", [used(), plain()], Some(0), 0),
            ("its startup parameters", [plain(), backend("CET")], Some(0), 0),
            ("only its own custom settings", [custom("app.own"), custom("app.other")], Some(0), 0),
            ("the oldest to replace", [backend("CET"), backend("CET")], None, 0),
            ("one that it may yet match", [owned(), custom("app.other")], None, 1),
            ("another's sequence values", [backend("CET"), reserved()], None, 1),
        ] {
            assert_eq!(pick_backend(idle.iter(), &needs, true), with_room, "{case}");
            assert_eq!(pick_backend(idle.iter(), &needs, false), Some(when_full), "{case}");
        }
    }

    #[test]
    fn a_match_or_a_clients_sequence_values_are_found_beyond_the_window() {
        let mut idle: Vec<_> = (0..2 * WINDOW).map(|_| backend("UTC")).collect();
        let mut needs = client("UTC");
        idle[1] = backend("CET");
        idle[2].affinity = Arc::downgrade(needs.affinity.insert(Arc::default()));
        assert_eq!(pick_backend(idle.iter(), &client("CET"), true), Some(1));
        assert_eq!(pick_backend(idle.iter(), &needs, true), Some(2));
    }

    #[test]
    fn a_waiter_is_overtaken_only_for_a_backend_that_suits_a_later_one_and_not_for_ever() {
        let waiters = [client("UTC"), client("CET"), client("CET")];
        for (idle, skipped, expected) in
            [("UTC", 0, 0), ("CET", 0, 1), ("EST", 0, 0), ("CET", MAX_SKIPPED, 0)]
        {
            assert_eq!(pick_waiter(waiters.iter(), [backend(idle)].iter(), skipped), expected);
        }
    }
}
