//! A session's handle on its pool, which gets it server parameters and prepared backends.

use std::sync::Arc;

use farspan_flow::Permit;

use super::{BackendLease, BackendPool};
use crate::backend::{Backend, BackendConnector};
use crate::database::CATALOG_TTL;
use crate::error::SessionError;
use crate::proto::select::Requirements;
use crate::proto::wire::request::PoolOptions;
use crate::proto::{Effects, ServerParamsCache};

pub struct PoolHandle {
    pub pool: Arc<BackendPool>,
    pub connector: BackendConnector,
    pub options: PoolOptions,
    pub needs: Requirements,
}

impl PoolHandle {
    /// The ParameterStatus messages for a new session. Clients choose among servers by them, so
    /// they come from a backend that has just answered, unless every backend is busy.
    pub async fn server_params(&self, permit: &Permit) -> Result<Arc<[u8]>, SessionError> {
        let mut lease = match self.pool.try_lease(&self.needs) {
            Some(lease) => lease,
            None => match self.pool.server_params(&self.needs.settings) {
                Some(cached) => return self.authorize_cached(permit, cached),
                None => self.pool.lease(&self.needs, self.options.queue_timeout).await?,
            },
        };
        lease.ping().await;
        self.params_from(permit, lease).await
    }

    /// Like [`Self::server_params`], but first logs in and reads the catalog if a slot is free, so
    /// that the next client need not wait for that.
    pub async fn warm(&self, permit: &Permit) -> Result<Arc<[u8]>, SessionError> {
        let Some(mut lease) = self.pool.try_lease(&self.needs) else {
            return self.server_params(permit).await;
        };
        lease.ping().await;
        // The login comes first, so that one which fails does not hold up other sessions' refresh.
        if lease.backend.is_none() {
            lease.prepare(&self.connector, &self.needs).await?;
        }
        let no_statement = Effects::default();
        if let Some(refresh) =
            self.pool.database.start_refresh(&no_statement, CATALOG_TTL / 2).await
        {
            lease.read_catalog(&self.connector, &self.needs, refresh).await?;
        }
        self.params_from(permit, lease).await
    }

    /// Gets a lease unless there is one, and prepares its backend for a statement with `effects`.
    /// If that `is_begin`, a backend that may suit the next statement is returned unprepared.
    pub async fn acquire(
        &self,
        permit: &Permit,
        lease: Option<BackendLease>,
        effects: &Effects,
        is_begin: bool,
    ) -> Result<BackendLease, SessionError> {
        let Self { pool, connector, options, needs } = self;
        let mut lease = match lease {
            Some(lease) => lease,
            None => pool.lease(needs, options.queue_timeout).await?,
        };
        if let Some(refresh) = pool.database.start_refresh(effects, CATALOG_TTL).await {
            Box::pin(lease.read_catalog(connector, needs, refresh)).await?;
        }
        let is_undecided = |backend: &Backend| {
            is_begin && needs.may_match(&backend.history) && !needs.matches(&backend.history)
        };
        if !lease.is_ready(needs) && !lease.backend.as_deref().is_some_and(is_undecided) {
            Box::pin(lease.prepare(connector, needs)).await?;
        }
        connector
            .authorize(permit, lease.backend.as_ref().and_then(|backend| backend.handle.address))?;
        Ok(lease)
    }

    /// Gets the server parameters by way of `lease`, whose backend has just answered if it has one.
    async fn params_from(
        &self,
        permit: &Permit,
        mut lease: BackendLease,
    ) -> Result<Arc<[u8]>, SessionError> {
        // A backend that suits another client is not replaced only to read its parameters.
        if lease.backend.as_ref().is_some_and(|backend| !self.needs.matches(&backend.history))
            && let Some(cached) = self.pool.server_params(&self.needs.settings)
        {
            lease.release_unused();
            return self.authorize_cached(permit, cached);
        }
        let backend = lease.prepare(&self.connector, &self.needs).await?;
        self.connector.authorize(permit, backend.handle.address)?;
        let server_params = ServerParamsCache::encode(&backend.state.reported);
        self.pool.cache_params(&self.needs.settings, &server_params);
        lease.release(self.needs.session);
        Ok(server_params)
    }

    /// Returns `cached` parameters, if the session may use the address that they came from.
    fn authorize_cached(
        &self,
        permit: &Permit,
        cached: Arc<[u8]>,
    ) -> Result<Arc<[u8]>, SessionError> {
        let address = self.pool.state.lock().address;
        self.connector.authorize(permit, address)?;
        Ok(cached)
    }
}
