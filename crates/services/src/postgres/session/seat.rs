//! What a session has of its pool before it has a backend, and how it is greeted.

use std::sync::Arc;

use farspan_flow::Permit;
use farspan_logic::postgres::{Effects, Greetings};
use farspan_wire::postgres::request::Terms;

use crate::postgres::backend::{Approach, Backend};
use crate::postgres::database::CATALOG_LIFE;
use crate::postgres::failure::Failure;
use crate::postgres::pool::{Lease, Needs, Pool};

/// What a session asks of its pool with.
pub(in crate::postgres) struct Seat {
    pub pool: Arc<Pool>,
    pub approach: Approach,
    pub terms: Terms,
    pub needs: Needs,
}

impl Seat {
    /// The ParameterStatus messages for a new session. Clients choose among servers by them, so
    /// they come from a backend that has just answered, unless every backend is busy.
    pub async fn greeting(&self, permit: &Permit) -> Result<Arc<[u8]>, Failure> {
        let mut lease = match self.pool.try_lease(&self.needs) {
            Some(lease) => lease,
            None => match self.pool.greeting(&self.needs.settings) {
                Some((greeting, address)) => {
                    self.approach.approve(permit, address)?;
                    return Ok(greeting);
                }
                None => self.pool.lease(&self.needs, self.terms.queue_timeout).await?,
            },
        };
        lease.ping().await;
        self.greet_from(permit, lease).await
    }

    /// The same, and if a backend is free it does now what the next client would have to wait for.
    pub async fn warm(&self, permit: &Permit) -> Result<Arc<[u8]>, Failure> {
        let Some(mut lease) = self.pool.try_lease(&self.needs) else {
            return self.greeting(permit).await;
        };
        lease.ping().await;
        // The login comes first, so that one which fails holds up nobody's reading of the catalog.
        if lease.backend.is_none() {
            lease.make_ready(&self.approach, &self.needs).await?;
        }
        let no_statement = Effects::default();
        if let Some(reading) =
            self.pool.database.start_reading(&no_statement, CATALOG_LIFE / 2).await
        {
            lease.read_catalog(&self.approach, &self.needs, reading).await?;
        }
        self.greet_from(permit, lease).await
    }

    /// `effects` are those of the first statement to come. If that `is_begin`, a backend that may
    /// suit the statement after it is returned as it is.
    pub(super) async fn borrow(
        &self,
        permit: &Permit,
        lease: Option<Lease>,
        effects: &Effects,
        is_begin: bool,
    ) -> Result<Lease, Failure> {
        let Self { pool, approach, terms, needs } = self;
        let mut lease = match lease {
            Some(lease) => lease,
            None => pool.lease(needs, terms.queue_timeout).await?,
        };
        if let Some(reading) = pool.database.start_reading(effects, CATALOG_LIFE).await {
            Box::pin(lease.read_catalog(approach, needs, reading)).await?;
        }
        let is_undecided =
            |it: &Backend| is_begin && needs.may_be_suited_by(it) && !needs.is_suited_by(it);
        if !lease.is_ready(needs) && !lease.backend.as_deref().is_some_and(is_undecided) {
            Box::pin(lease.make_ready(approach, needs)).await?;
        }
        approach.approve(permit, lease.backend.as_ref().and_then(|it| it.handle.address))?;
        Ok(lease)
    }

    /// The backend of `lease` has just answered, if it has one.
    async fn greet_from(&self, permit: &Permit, mut lease: Lease) -> Result<Arc<[u8]>, Failure> {
        // A backend that suits some client is not replaced for the sake of a greeting.
        if lease.backend.as_ref().is_some_and(|it| !self.needs.is_suited_by(it))
            && let Some((greeting, address)) = self.pool.greeting(&self.needs.settings)
        {
            lease.put_back();
            self.approach.approve(permit, address)?;
            return Ok(greeting);
        }
        let backend = lease.make_ready(&self.approach, &self.needs).await?;
        self.approach.approve(permit, backend.handle.address)?;
        let greeting = Greetings::compose(&backend.mirror.reported);
        self.pool.remember(&self.needs.settings, &greeting);
        lease.release(self.needs.session);
        Ok(greeting)
    }
}
