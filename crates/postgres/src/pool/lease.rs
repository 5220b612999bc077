//! A lease of one slot in a pool, and the work that makes the slot's backend ready for a client.

use std::sync::Arc;
use std::time::Instant;

use farspan_model::Party;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use super::BackendPool;
use crate::backend::{Backend, BackendConnector};
use crate::database::CatalogRefresh;
use crate::error::SessionError;
use crate::proto::select::{BackendHistory, LastUse, Requirements};
use crate::proto::wire::sqlstate;
use crate::proto::{Catalog, Effects, SessionSettings};

pub struct BackendLease {
    /// A slot may have no backend until it is [prepared](Self::prepare).
    pub backend: Option<Box<Backend>>,
    /// What the backend may still commit, if it is closed in the middle of a turn.
    pub pending_effects: Option<Box<Effects>>,
    pool: Arc<BackendPool>,
    holds_slot: bool,
    is_pinned: bool,
}

impl BackendLease {
    pub(super) fn new(pool: &Arc<BackendPool>, backend: Option<Box<Backend>>) -> Self {
        let pool = pool.clone();
        Self { backend, pending_effects: None, pool, holds_slot: true, is_pinned: false }
    }

    pub fn is_ready(&self, needs: &Requirements) -> bool {
        self.backend.as_ref().is_some_and(|backend| {
            let history = &backend.history;
            history.settings.as_ref() == Some(&needs.settings) && needs.matches(history)
        })
    }

    /// Ensures a backend that has the session's settings, and no state of an earlier client.
    pub async fn prepare(
        &mut self,
        connector: &BackendConnector,
        needs: &Requirements,
    ) -> Result<&mut Backend, SessionError> {
        self.configure(connector, needs, &needs.settings, |history| needs.matches(history)).await
    }

    /// Reads the catalog on the slot's backend, whichever clients that suits.
    pub async fn read_catalog(
        &mut self,
        connector: &BackendConnector,
        needs: &Requirements,
        refresh: CatalogRefresh<'_>,
    ) -> Result<(), SessionError> {
        let settings = SessionSettings::for_catalog().into();
        let backend = self.configure(connector, needs, &settings, |_| true).await?;
        let reply = backend.query(Catalog::QUERY).await?;
        let catalog = match &reply.error {
            None => spawn_blocking(move || {
                Catalog::new(reply.values().map(|row| row.map(Option::unwrap_or_default)))
            })
            .await
            .unwrap_or_default(),
            Some(error) => {
                let login = &connector.server.login;
                warn!("cannot read the catalog for {login:?}, so nothing is cached: {error}");
                Catalog::default()
            }
        };
        refresh.finish(catalog);
        Ok(())
    }

    /// Pings the backend, which updates its server parameters. A dead backend is dropped.
    pub async fn ping(&mut self) {
        let Some(backend) = &mut self.backend else { return };
        match backend.ping().await {
            Ok(reply) if reply.async_messages.is_empty() => return,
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

    /// Returns an idle backend, whose history must show all the state that it has.
    pub fn release(mut self, session: u64) {
        if let Some(backend) = &mut self.backend {
            backend.history.last_use = Some(LastUse { session, ended_at: Instant::now() });
        }
        self.return_to_pool(true);
    }

    /// Returns a backend that no session has used during this lease.
    pub fn release_unused(mut self) {
        self.return_to_pool(false);
    }

    /// Closes the backend and waits for that. Dropping the lease does it in the background.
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

    /// Ensures a backend that `suits`, with `settings` in force. An idle backend may turn out to be
    /// dead or impossible to reset, and then a new one replaces it.
    async fn configure(
        &mut self,
        connector: &BackendConnector,
        needs: &Requirements,
        settings: &Arc<SessionSettings>,
        suits: impl Fn(&BackendHistory) -> bool,
    ) -> Result<&mut Backend, SessionError> {
        loop {
            let is_new = self.backend.is_none();
            let mut backend = match self.backend.take() {
                Some(backend) => backend,
                None => match self.connect(connector, &needs.startup).await {
                    Ok(backend) => backend,
                    Err(failure) => {
                        self.fall_back(needs, failure)?;
                        continue;
                    }
                },
            };
            if !is_new && !suits(&backend.history) {
                backend.terminate().await;
                continue;
            }
            match backend.apply(settings).await {
                Ok(()) => return Ok(self.backend.insert(backend)),
                Err(failure) => {
                    backend.terminate().await;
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
        if failure.code() == Some(sqlstate::TOO_MANY_CONNECTIONS) {
            self.backend = self.pool.take_idle(&mut self.pool.state.lock(), needs, false);
        } else if failure.close_reason().by != Party::Client {
            self.pool.changes.send_replace(());
        }
        if self.backend.is_some() { Ok(()) } else { Err(failure) }
    }

    /// The slot stays taken until the backend has closed, so `pool_size` is never exceeded.
    fn start_closing(&mut self) -> Option<JoinHandle<()>> {
        self.set_pinned(false);
        std::mem::take(&mut self.holds_slot).then_some(())?;
        let pool = self.pool.clone();
        let pending_effects = self.pending_effects.take();
        let Some(backend) = self.backend.take() else {
            pool.release(None, false);
            return None;
        };
        Some(tokio::runtime::Handle::try_current().ok()?.spawn(async move {
            match pending_effects {
                Some(effects) => {
                    backend.close().await;
                    pool.database.on_write(effects.writes, effects.changes_catalog);
                }
                None => backend.terminate().await,
            }
            pool.release(None, false);
        }))
    }

    async fn connect(
        &self,
        connector: &BackendConnector,
        startup: &SessionSettings,
    ) -> Result<Box<Backend>, SessionError> {
        let backend = Backend::connect(connector, startup).await?;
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
