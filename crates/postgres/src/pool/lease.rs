//! One place in a pool, and the work that makes its backend fit for a client.

use std::sync::Arc;
use std::time::Instant;

use farspan_model::Party;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use super::{BackendPool, Requirements};
use crate::backend::{Backend, BackendConnector};
use crate::database::CatalogRefresh;
use crate::failure::SessionError;
use crate::proto::{Catalog, Effects, SessionSettings};

/// The SQLSTATE of a server that has no connection to spare.
const TOO_MANY_CONNECTIONS: &str = "53300";

pub(crate) struct BackendLease {
    /// Absent until it is [made ready](Self::make_ready).
    pub backend: Option<Box<Backend>>,
    /// What it may yet commit, if it is closed in the middle of a turn.
    pub pending_effects: Option<Box<Effects>>,
    pool: Arc<BackendPool>,
    holds_slot: bool,
    is_pinned: bool,
}

impl BackendLease {
    pub(super) fn new(pool: &Arc<BackendPool>, backend: Option<Box<Backend>>) -> Self {
        Self {
            backend,
            pending_effects: None,
            pool: pool.clone(),
            holds_slot: true,
            is_pinned: false,
        }
    }

    pub fn is_ready(&self, needs: &Requirements) -> bool {
        self.backend.as_ref().is_some_and(|backend| {
            backend.settings.as_ref() == Some(&needs.settings) && needs.matches(backend)
        })
    }

    /// Gives it a backend that has the session's settings, and nothing of an earlier client's.
    pub async fn prepare(
        &mut self,
        approach: &BackendConnector,
        needs: &Requirements,
    ) -> Result<&mut Backend, SessionError> {
        self.configure(approach, needs, &needs.settings, |it| needs.matches(it)).await
    }

    /// Any backend will do for this.
    pub async fn read_catalog(
        &mut self,
        approach: &BackendConnector,
        needs: &Requirements,
        reading: CatalogRefresh<'_>,
    ) -> Result<(), SessionError> {
        let settings = SessionSettings::for_catalog().into();
        let backend = self.configure(approach, needs, &settings, |_| true).await?;
        let answer = backend.query(Catalog::QUERY).await?;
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
        reading.finish(catalog);
        Ok(())
    }

    /// Proves that its backend answers, and brings what that reports up to date. One that does not is dropped.
    pub async fn ping(&mut self) {
        let Some(backend) = &mut self.backend else { return };
        match backend.ping().await {
            Ok(answer) if answer.async_messages.is_empty() => return,
            Ok(_) => self.pool.state.lock().server_params.clear(),
            Err(_) => self.backend = None,
        }
        self.pool.changes.send_replace(());
    }

    pub fn set_pinned(&mut self, is_pinned: bool) {
        if std::mem::replace(&mut self.is_pinned, is_pinned) != is_pinned {
            let counts = &mut self.pool.state.lock().counts;
            counts.pinned = if is_pinned { counts.pinned + 1 } else { counts.pinned - 1 };
        }
    }

    /// Its backend is at rest, and has nothing of `session`'s that the pool does not know of.
    pub fn release(mut self, session: u64) {
        self.backend.iter_mut().for_each(|it| it.last_used = Some((session, Instant::now())));
        self.return_to_pool(true);
    }

    /// The same, for a backend that no session has used.
    pub fn release_unused(mut self) {
        self.return_to_pool(false);
    }

    /// Returns once its backend has been closed, as dropping it does in the background.
    pub async fn close(mut self) {
        if let Some(closing) = self.start_closing() {
            let _ = closing.await;
        }
    }

    fn return_to_pool(&mut self, was_used: bool) {
        if self.backend.as_ref().is_some_and(|backend| backend.is_reusable()) {
            self.holds_slot = false;
            self.pool.release(self.backend.take(), was_used);
        }
    }

    /// Gives it a backend that `suits`, with `settings` in force. One that has been idle may turn
    /// out to be dead or stuck with something, and then a new one takes its place.
    async fn configure(
        &mut self,
        approach: &BackendConnector,
        needs: &Requirements,
        settings: &Arc<SessionSettings>,
        suits: impl Fn(&Backend) -> bool,
    ) -> Result<&mut Backend, SessionError> {
        loop {
            let is_new = self.backend.is_none();
            let mut backend = match self.backend.take() {
                Some(backend) => backend,
                None => match self.connect(approach, &needs.startup).await {
                    Ok(backend) => backend,
                    Err(failure) => {
                        self.fall_back(needs, failure)?;
                        continue;
                    }
                },
            };
            if !is_new && !suits(&backend) {
                backend.close(true).await;
                continue;
            }
            match backend.apply(settings).await {
                Ok(()) => return Ok(self.backend.insert(backend)),
                Err(failure) => {
                    backend.close(true).await;
                    if is_new {
                        return Err(failure);
                    }
                }
            }
        }
    }

    /// If the server has no connection to spare, takes an idle backend that was passed over.
    fn fall_back(
        &mut self,
        needs: &Requirements,
        failure: SessionError,
    ) -> Result<(), SessionError> {
        if failure.code() == Some(TOO_MANY_CONNECTIONS) {
            self.backend = self.pool.take_idle(&mut self.pool.state.lock(), needs, false);
        } else if failure.close_reason().by != Party::Client {
            self.pool.changes.send_replace(());
        }
        if self.backend.is_some() { Ok(()) } else { Err(failure) }
    }

    /// The place stays taken meanwhile, so the server never has more backends than the pool's size.
    fn start_closing(&mut self) -> Option<JoinHandle<()>> {
        self.set_pinned(false);
        std::mem::take(&mut self.holds_slot).then_some(())?;
        let pool = self.pool.clone();
        let unsettled = self.pending_effects.take();
        let Some(backend) = self.backend.take() else {
            pool.release(None, false);
            return None;
        };
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(async move {
            backend.close(unsettled.is_none()).await;
            unsettled
                .inspect(|effects| pool.database.on_write(effects.writes, effects.changes_catalog));
            pool.release(None, false);
        }))
    }

    async fn connect(
        &self,
        approach: &BackendConnector,
        startup: &SessionSettings,
    ) -> Result<Box<Backend>, SessionError> {
        let backend = Backend::connect(approach, startup).await?;
        let state = &mut *self.pool.state.lock();
        state.counts.connections += 1;
        state.address = backend.handle.address;
        Ok(backend)
    }
}

impl Drop for BackendLease {
    fn drop(&mut self) {
        self.start_closing();
    }
}
