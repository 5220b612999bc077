//! `[[forward]]`: every flow that arrives goes to one of a pool of targets.

mod auto;
mod checks;
mod pool;
mod relay;

use std::sync::Arc;

use farspan_flow::Account;
use farspan_model::Host;
use farspan_transport::tls::Originator;
pub use pool::MemberStatus;
use pool::Pool;
pub(crate) use relay::Guest;
use tokio::task::JoinSet;

use crate::route::Outlet;

pub(crate) struct Forward {
    service: Arc<farspan_config::Service>,
    pub plan: Arc<farspan_config::Forward>,
    account: Arc<Account>,
    originator: Option<Originator>,
    outlet: Outlet,
    pool: Arc<Pool>,
}

impl Forward {
    /// It takes over the pool of `earlier`.
    pub fn new(
        service: &Arc<farspan_config::Service>,
        plan: &Arc<farspan_config::Forward>,
        account: &Arc<Account>,
        outlet: &Outlet,
        originator: Option<Originator>,
        earlier: Option<&Self>,
    ) -> Self {
        let pool = earlier.map(|earlier| earlier.pool.clone()).unwrap_or_default();
        Self {
            service: service.clone(),
            plan: plan.clone(),
            account: account.clone(),
            originator,
            outlet: outlet.clone(),
            pool,
        }
    }

    pub fn members(&self) -> Vec<MemberStatus> {
        self.pool.status(|target| self.outlet.router.obstacle(target))
    }

    pub fn start(self: &Arc<Self>, upkeep: &mut JoinSet<()>) {
        let (plan, Outlet { router, relays, .. }) = (&self.plan, &self.outlet);
        let targets = plan.to.iter().map(|member| &member.target.first);
        let local = targets.filter(|target| relays.is_none() && router.exit_of(target).is_none());
        let names = local.filter_map(|target| match &target.authority()?.host {
            Host::Name(name) => Some(name.clone()),
            Host::Ip(_) => None,
        });
        for name in self.pool.configure(plan, router.mesh.name(), names.collect()) {
            upkeep.spawn(self.pool.clone().follow(name, router.dialer.clone()));
        }
        if plan.to.iter().any(|member| member.is_auto) {
            upkeep.spawn(self.clone().time_exits_for_ever());
        }
        if let Some(health) = &plan.health {
            upkeep.spawn(self.clone().check_for_ever(health.clone()));
        }
    }
}
