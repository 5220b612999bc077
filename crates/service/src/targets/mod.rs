//! A pool of targets: which are healthy, which one a flow gets, how it is dialled, and when it is retried.

mod auto;
mod dial;
mod health_checks;
mod pool;
mod retry;
mod status;

use std::sync::Arc;

pub use dial::{TargetHandshake, timed_handshake};
use farspan_flow::ServiceState;
use farspan_model::Host;
use farspan_net::tls::TlsOriginator;
pub use pool::{TargetEndpoint, TargetLease, TargetPool};
pub use retry::{Attempt, RetryState, is_target_failure};
pub use status::TargetStatus;
use tokio::task::JoinSet;

use crate::config::TargetsConfig;
use crate::{Connector, ServiceConfig, ServiceContext};

pub struct Targets {
    pub service: Arc<ServiceConfig>,
    pub config: Arc<TargetsConfig>,
    pub state: Arc<ServiceState>,
    originator: Option<TlsOriginator>,
    pub connector: Connector,
    pub pool: Arc<TargetPool>,
}

impl Targets {
    /// The new pool takes over the health and the flow counts of `previous`.
    pub fn new(
        context: &ServiceContext<'_>,
        config: &Arc<TargetsConfig>,
        originator: Option<TlsOriginator>,
        previous: Option<&Self>,
    ) -> Self {
        let pool = previous.map(|previous| previous.pool.clone()).unwrap_or_default();
        Self {
            service: context.config.clone(),
            config: config.clone(),
            state: context.state.clone(),
            originator,
            connector: context.connector.clone(),
            pool,
        }
    }

    /// Gives the pool its members, and spawns the tasks that resolve, measure and check them.
    pub(crate) fn start(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        let config = &self.config;
        let Connector { router, relays, .. } = &self.connector;
        let targets = config.to.iter().map(|member| &member.target.first);
        let local = targets.filter(|target| relays.is_none() && router.exit_of(target).is_none());
        let names = local.filter_map(|target| match &target.authority()?.host {
            Host::Name(name) => Some(name.clone()),
            Host::Ip(_) => None,
        });
        let names = names.collect();
        self.pool.configure(config, router.mesh.name(), &names);
        for name in names {
            tasks.spawn(self.pool.clone().resolve_loop(name, router.dialer.clone()));
        }
        if config.to.iter().any(|member| member.is_auto) {
            tasks.spawn(self.clone().measure_exits_loop());
        }
        if config.to.iter().any(|member| router.exit_of(&member.target.first).is_some()) {
            tasks.spawn(self.clone().watch_exits_loop());
        }
        if let Some(health) = &config.health {
            tasks.spawn(self.clone().health_check_loop(health.clone()));
        }
    }
}
