//! The targets of a forward or of a site's route: which are healthy, which is next, and the way there.

mod auto;
mod dial;
mod health_checks;
mod pool;
mod retry;
mod status;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use dial::{TargetHandshake, timed_handshake};
use farspan_flow::{Permit, ServiceState};
use farspan_model::{CloseCode, CloseReason, Host, Party, Target};
use farspan_net::CONNECT_TIMEOUT;
use farspan_net::tls::TlsOriginator;
pub use pool::{TargetEndpoint, TargetLease, TargetPool};
pub use retry::{Attempt, RetryState, is_target_failure};
pub use status::MemberStatus;
use tokio::task::JoinSet;

use crate::config::TargetsConfig;
use crate::{Connector, ServiceConfig, ServiceContext};

/// For a dial that has an alternative. It covers a lost SYN and its first repeat on any path.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// A flow tries at most this many targets, and starts on none after this long.
const MAX_TRIES: usize = 16;
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Targets {
    pub service: Arc<ServiceConfig>,
    pub config: Arc<TargetsConfig>,
    pub state: Arc<ServiceState>,
    originator: Option<TlsOriginator>,
    pub connector: Connector,
    pub pool: Arc<TargetPool>,
}

pub struct Selection {
    pub lease: TargetLease,
    /// Another may be tried if this one fails.
    pub has_fallback: bool,
    /// For the dial.
    pub timeout: Duration,
}

impl Targets {
    /// It takes over the pool of `earlier`.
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

    /// The next for a flow from `client`, which those with the keys in `tried` have failed.
    pub fn choose(
        &self,
        permit: &Permit,
        client: IpAddr,
        tried: &[u64],
    ) -> Result<Selection, CloseReason> {
        let is_cut_off =
            |target: &Target| self.connector.router.unreachable_reason(target).is_some();
        let none = || {
            CloseReason::new(CloseCode::Unreachable, Party::Node)
                .with_detail("its pool has shrunk to targets that failed")
        };
        let (lease, has_more) =
            self.pool.lease(self.config.balance, client, tried, is_cut_off).ok_or_else(none)?;
        let has_fallback = has_more && tried.len() + 1 < MAX_TRIES && permit.age() < RETRY_TIMEOUT;
        Ok(Selection {
            lease,
            has_fallback,
            timeout: if has_fallback { FAILOVER_TIMEOUT } else { CONNECT_TIMEOUT },
        })
    }

    pub fn start(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        let config = &self.config;
        let Connector { router, relays, .. } = &self.connector;
        let targets = config.to.iter().map(|member| &member.target.first);
        let local = targets.filter(|target| relays.is_none() && router.exit_of(target).is_none());
        let names = local.filter_map(|target| match &target.authority()?.host {
            Host::Name(name) => Some(name.clone()),
            Host::Ip(_) => None,
        });
        for name in self.pool.configure(config, router.mesh.name(), names.collect()) {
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
