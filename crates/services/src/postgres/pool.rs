//! The backends of one login. A [`Lease`] is the right to one, and leases go to those who wait in the
//! order that they came. A backend comes back only by [`Lease::release`]; on any other way out it is closed.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use farspan_logic::postgres::{Catalog, Effects, Greetings, Settings};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::{Digest, Error};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;

use super::backend::{Approach, Backend, Server};
use super::database::{Database, Reading};
use super::failure::Failure;
use super::status::PoolCounts;

/// An idle backend is closed after this long, unless it is the last. So is a pool that nobody has asked for.
const IDLE: Duration = Duration::from_secs(120);
const MAX_PARSED: usize = 1 << 14;

pub(super) struct Pool {
    /// Reports go by this, since its key derives from a password.
    pub number: u64,
    pub key: Digest,
    pub server: Arc<Server>,
    pub database: Arc<Database>,
    /// A client has asked for `lastval` or `currval` in a later transaction than the one that it is from.
    pub recalls_sequences: AtomicBool,
    places: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest last.
    #[expect(clippy::vec_box, reason = "they move for every transaction")]
    idle: Vec<Box<Backend>>,
    /// What each service that shares it wants for a size, and when it last said so. The largest counts.
    wishes: HashMap<String, (usize, Instant)>,
    /// Places that are to go when they next come back.
    excess: usize,
    greetings: Greetings,
    /// What the latest backend has reported at its start, and its address.
    latest: Option<(Arc<[u8]>, Option<SocketAddr>)>,
    /// Statements that the server has found nothing wrong with.
    parsed: HashSet<Digest>,
    counts: PoolCounts,
}

pub(super) struct Lease {
    /// Absent until it is [made ready](Self::make_ready).
    pub backend: Option<Box<Backend>>,
    /// What it may yet commit, if it is closed in the middle of a turn.
    pub unsettled: Option<Box<Effects>>,
    pool: Arc<Pool>,
    place: Option<OwnedSemaphorePermit>,
    is_pinned: bool,
}

/// Counts as a client in the queue, since then.
struct Waiter<'a>(&'a Pool, Instant);

impl Pool {
    pub fn new(key: Digest, server: Arc<Server>, database: Arc<Database>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        Self {
            number: COUNT.fetch_add(1, Relaxed),
            key,
            server,
            database,
            recalls_sequences: false.into(),
            places: Semaphore::new(0).into(),
            state: Mutex::default(),
        }
    }

    pub fn wish(&self, by: String, size: usize) {
        let state = &mut *self.state.lock();
        state.wishes.insert(by, (size, Instant::now()));
        self.resize(state);
    }

    /// Nothing if others wait. It prefers the backend that `session` had last, and then one with its `settings`.
    pub fn try_lease(self: &Arc<Self>, session: u64, settings: &Arc<Settings>) -> Option<Lease> {
        Some(self.lease_with(self.places.clone().try_acquire_owned().ok()?, session, settings))
    }

    pub async fn lease(
        self: &Arc<Self>,
        session: u64,
        settings: &Arc<Settings>,
        patience: Duration,
    ) -> Result<Lease, Failure> {
        self.state.lock().counts.waiting += 1;
        let waiter = Waiter(self, Instant::now());
        let place = timeout(patience, self.places.clone().acquire_owned()).await;
        drop(waiter);
        let Ok(Ok(place)) = place else {
            let counts = &mut self.state.lock().counts;
            counts.timeouts += 1;
            let why = format!(
                "no backend came free within {patience:?}; the pool has {}, and {} are pinned",
                counts.size, counts.pinned
            );
            return Err(Failure::new(
                Ending::new(Reason::QueueTimeout, Party::Node).because(&why),
                Error::fatal("53300", why),
            ));
        };
        Ok(self.lease_with(place, session, settings))
    }

    /// With the address of the backend that it is from.
    pub fn greeting(&self, settings: &Settings) -> Option<(Arc<[u8]>, Option<SocketAddr>)> {
        let state = self.state.lock();
        state.greetings.get(settings).zip(state.latest.as_ref().map(|latest| latest.1))
    }

    pub fn remember(&self, settings: &Settings, greeting: &Arc<[u8]>) {
        self.state.lock().greetings.insert(settings, greeting);
    }

    pub fn has_parsed(&self, key: &Digest) -> bool {
        self.state.lock().parsed.contains(key)
    }

    pub fn on_transaction(&self, parsed: Vec<Digest>) {
        let state = &mut *self.state.lock();
        state.counts.transactions += 1;
        if state.parsed.len() > MAX_PARSED {
            state.parsed.clear();
        }
        state.parsed.extend(parsed);
    }

    /// Closes the idle backends that it has no use for. Returns whether any service still wants it.
    pub fn tend(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_wanted = state.wishes.values().any(|(_, at)| at.elapsed() < IDLE);
        if is_wanted {
            state.wishes.retain(|_, (_, at)| at.elapsed() < IDLE);
            self.resize(state);
        }
        // Not the free places: one that is on its way to a waiter is taken, and its backend still idle.
        let (mut left, most) =
            (state.idle.len(), state.counts.size.saturating_sub(state.counts.busy) as usize);
        let is_spare = |backend: &mut Box<Backend>| {
            let is_old =
                backend.last.is_some_and(|(_, at)| at.elapsed() > IDLE) && (left > 1 || !is_wanted);
            let is_spare = is_old || left > most || !backend.is_sound();
            left -= usize::from(is_spare);
            is_spare
        };
        state
            .idle
            .extract_if(.., is_spare)
            .for_each(|backend| _ = tokio::spawn(backend.close(true)));
        is_wanted || !state.idle.is_empty()
    }

    pub fn counts(&self) -> PoolCounts {
        let state = self.state.lock();
        PoolCounts { idle: state.idle.len() as u64, ..state.counts }
    }

    fn lease_with(
        self: &Arc<Self>,
        place: OwnedSemaphorePermit,
        session: u64,
        settings: &Arc<Settings>,
    ) -> Lease {
        /// How many of the latest are looked at.
        const CHOICE: usize = 32;
        let State { idle, counts, .. } = &mut *self.state.lock();
        counts.busy += 1;
        let backend = loop {
            let merit = |&at: &usize| {
                (
                    idle[at].last.is_some_and(|(id, _)| id == session),
                    idle[at].settings.as_ref().is_some_and(|own| own.digest == settings.digest),
                )
            };
            let Some(best) = (idle.len().saturating_sub(CHOICE)..idle.len()).max_by_key(merit)
            else {
                break None;
            };
            let mut backend = idle.remove(best);
            if backend.last.is_some_and(|(id, _)| id != session)
                && std::mem::take(&mut backend.is_doubtful)
            {
                backend.settings = None;
            }
            if backend.is_sound() {
                break Some(backend);
            }
        };
        Lease { backend, unsettled: None, pool: self.clone(), place: Some(place), is_pinned: false }
    }

    fn resize(&self, state: &mut State) {
        let (size, had) = (
            state.wishes.values().map(|wish| wish.0).max().unwrap_or(0),
            state.counts.size as usize + state.excess,
        );
        self.places.add_permits(size.saturating_sub(had));
        state.excess =
            had.saturating_sub(size) - self.places.forget_permits(had.saturating_sub(size));
        state.counts.size = size as u64;
    }

    /// `backend` goes among the idle ones first, so that the next in the queue finds it.
    fn give_back(&self, place: OwnedSemaphorePermit, backend: Option<Box<Backend>>) {
        let state = &mut *self.state.lock();
        state.idle.extend(backend);
        state.counts.busy -= 1;
        if state.excess > 0 {
            state.excess -= 1;
            place.forget();
        }
    }
}

impl Lease {
    pub fn is_ready(&self, settings: &Arc<Settings>) -> bool {
        self.backend.as_ref().is_some_and(|backend| backend.settings.as_ref() == Some(settings))
    }

    /// Gives it a backend that has `settings`, and nothing of an earlier client's. One that has been
    /// idle may turn out to be dead or stuck with something, and then a new one takes its place.
    pub async fn make_ready(
        &mut self,
        approach: &Approach,
        settings: &Arc<Settings>,
    ) -> Result<&mut Backend, Failure> {
        loop {
            let is_new = self.backend.is_none();
            let mut backend = match self.backend.take() {
                Some(backend) => backend,
                None => self.connect(approach).await?,
            };
            if backend.settings.as_ref() == Some(settings) {
                return Ok(self.backend.insert(backend));
            }
            let failure = match backend
                .ask(&[Settings::RESET, &settings.sql()].concat())
                .await
                .map(|answer| answer.error)
            {
                Ok(None) => {
                    backend.settings = Some(settings.clone());
                    return Ok(self.backend.insert(backend));
                }
                // Its words may quote a value, so the record does without them.
                Ok(Some(error)) => Failure::new(
                    Ending::new(Reason::BadRequest, Party::Client).because(format_args!(
                        "the database has refused its settings ({})",
                        error.code
                    )),
                    error,
                ),
                Err(failure) => failure,
            };
            backend.close(true).await;
            if is_new {
                return Err(failure);
            }
        }
    }

    pub async fn read_catalog(
        &mut self,
        approach: &Approach,
        reading: Reading,
    ) -> Result<(), Failure> {
        let answer = self
            .make_ready(approach, &Settings::for_catalog().into())
            .await?
            .ask(Catalog::QUERY)
            .await?;
        let catalog = match &answer.error {
            None => spawn_blocking(move || {
                Catalog::new(answer.values().map(|row| row.map(Option::unwrap_or_default)))
            })
            .await
            .unwrap_or_default(),
            Some(error) => {
                warn!(
                    "cannot read the catalog for {:?}, so nothing is cached: {error}",
                    approach.server.login
                );
                Catalog::default()
            }
        };
        self.pool.database.set_catalog(reading, catalog);
        Ok(())
    }

    pub fn set_pinned(&mut self, is_pinned: bool) {
        if std::mem::replace(&mut self.is_pinned, is_pinned) != is_pinned {
            let counts = &mut self.pool.state.lock().counts;
            counts.pinned = if is_pinned { counts.pinned + 1 } else { counts.pinned - 1 };
        }
    }

    /// Its backend is at rest, and has nothing of `session`'s but settings and statements.
    pub fn release(mut self, session: u64) {
        if let Some(backend) = &mut self.backend
            && backend.is_reusable()
            && let Some(place) = self.place.take()
        {
            backend.last = Some((session, Instant::now()));
            self.pool.give_back(place, self.backend.take());
        }
    }

    /// Returns once its backend has been closed, as dropping it does in the background.
    pub async fn close(mut self) {
        if let Some(closing) = self.start_closing() {
            let _ = closing.await;
        }
    }

    /// The place stays taken meanwhile, so the server never has more backends than the pool's size.
    fn start_closing(&mut self) -> Option<tokio::task::JoinHandle<()>> {
        self.set_pinned(false);
        let (place, pool, unsettled) =
            (self.place.take()?, self.pool.clone(), self.unsettled.take());
        let Some(backend) = self.backend.take() else {
            pool.give_back(place, None);
            return None;
        };
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(async move {
            backend.close(unsettled.is_none()).await;
            unsettled
                .inspect(|effects| pool.database.on_write(effects.writes, effects.changes_catalog));
            pool.give_back(place, None);
        }))
    }

    async fn connect(&self, approach: &Approach) -> Result<Box<Backend>, Failure> {
        let backend = Backend::connect(approach).await?;
        let (latest, state) = (
            Some((Greetings::compose(&backend.mirror.reported), backend.handle.address)),
            &mut *self.pool.state.lock(),
        );
        state.counts.connections += 1;
        if state.latest != latest {
            (state.latest, state.greetings) = (latest, Greetings::default());
        }
        Ok(backend)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.start_closing();
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let counts = &mut self.0.state.lock().counts;
        (counts.waiting, counts.waits) = (counts.waiting - 1, counts.waits + 1);
        counts.waited_us += self.1.elapsed().as_micros() as u64;
    }
}
