//! What a session has of its pool before it has a backend, and how it is greeted.

use std::sync::Arc;

use farspan_flow::Permit;

use crate::backend::{Backend, BackendConnector};
use crate::database::CATALOG_TTL;
use crate::failure::SessionError;
use crate::pool::{BackendLease, BackendPool, Requirements};
use crate::proto::wire::request::PoolOptions;
use crate::proto::{Effects, ServerParamsCache};

/// What a session asks of its pool with.
pub(crate) struct PoolHandle {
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
                Some((greeting, address)) => {
                    self.connector.authorize(permit, address)?;
                    return Ok(greeting);
                }
                None => self.pool.lease(&self.needs, self.options.queue_timeout).await?,
            },
        };
        lease.ping().await;
        self.params_from(permit, lease).await
    }

    /// The same, and if a backend is free it does now what the next client would have to wait for.
    pub async fn warm(&self, permit: &Permit) -> Result<Arc<[u8]>, SessionError> {
        let Some(mut lease) = self.pool.try_lease(&self.needs) else {
            return self.server_params(permit).await;
        };
        lease.ping().await;
        // The login comes first, so that one which fails holds up nobody's reading of the catalog.
        if lease.backend.is_none() {
            lease.prepare(&self.connector, &self.needs).await?;
        }
        let no_statement = Effects::default();
        if let Some(reading) =
            self.pool.database.start_refresh(&no_statement, CATALOG_TTL / 2).await
        {
            lease.read_catalog(&self.connector, &self.needs, reading).await?;
        }
        self.params_from(permit, lease).await
    }

    /// `effects` are those of the first statement to come. If that `is_begin`, a backend that may
    /// suit the statement after it is returned as it is.
    pub(super) async fn acquire(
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
        if let Some(reading) = pool.database.start_refresh(effects, CATALOG_TTL).await {
            Box::pin(lease.read_catalog(connector, needs, reading)).await?;
        }
        let is_undecided = |it: &Backend| is_begin && needs.may_match(it) && !needs.matches(it);
        if !lease.is_ready(needs) && !lease.backend.as_deref().is_some_and(is_undecided) {
            Box::pin(lease.prepare(connector, needs)).await?;
        }
        connector.authorize(permit, lease.backend.as_ref().and_then(|it| it.handle.address))?;
        Ok(lease)
    }

    /// The backend of `lease` has just answered, if it has one.
    async fn params_from(
        &self,
        permit: &Permit,
        mut lease: BackendLease,
    ) -> Result<Arc<[u8]>, SessionError> {
        // A backend that suits some client is not replaced for the sake of a greeting.
        if lease.backend.as_ref().is_some_and(|it| !self.needs.matches(it))
            && let Some((greeting, address)) = self.pool.server_params(&self.needs.settings)
        {
            lease.release_unused();
            self.connector.authorize(permit, address)?;
            return Ok(greeting);
        }
        let backend = lease.prepare(&self.connector, &self.needs).await?;
        self.connector.authorize(permit, backend.handle.address)?;
        let greeting = ServerParamsCache::encode(&backend.state.reported);
        self.pool.cache_params(&self.needs.settings, &greeting);
        lease.release(self.needs.session);
        Ok(greeting)
    }
}
