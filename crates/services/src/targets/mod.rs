//! The targets of a forward or of a site's route: which are healthy, which is next, and the way there.

mod auto;
mod checks;
mod dial;
mod pool;
mod status;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use dial::{Introduced, handshake};
use farspan_flow::{Account, Permit};
use farspan_model::{Ending, Host, Party, Reason, Target};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_transport::tls::Originator;
use pool::Pool;
pub(crate) use pool::{Lease, Place};
pub use status::MemberStatus;
use tokio::task::JoinSet;

use crate::route::WayOut;

/// For a dial that has an alternative. It covers a lost SYN and its first repeat on any path.
const HASTY_TIMEOUT: Duration = Duration::from_secs(3);
/// A flow tries at most this many targets, and starts on none after this long.
const MAX_TRIES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Targets {
    pub service: Arc<farspan_config::Service>,
    pub plan: Arc<farspan_config::Forward>,
    pub account: Arc<Account>,
    originator: Option<Originator>,
    pub way_out: WayOut,
    pub pool: Arc<Pool>,
}

pub(crate) struct Choice {
    pub lease: Lease,
    /// Another may be tried if this one fails.
    pub has_fallback: bool,
    /// For the dial.
    pub patience: Duration,
}

impl Targets {
    /// It takes over the pool of `earlier`.
    pub fn new(
        service: &Arc<farspan_config::Service>,
        plan: &Arc<farspan_config::Forward>,
        account: &Arc<Account>,
        way_out: &WayOut,
        originator: Option<Originator>,
        earlier: Option<&Self>,
    ) -> Self {
        let pool = earlier.map(|earlier| earlier.pool.clone()).unwrap_or_default();
        Self {
            service: service.clone(),
            plan: plan.clone(),
            account: account.clone(),
            originator,
            way_out: way_out.clone(),
            pool,
        }
    }

    /// The next for a flow from `client`, which those with the keys in `tried` have failed.
    pub fn choose(&self, permit: &Permit, client: IpAddr, tried: &[u64]) -> Result<Choice, Ending> {
        let is_cut_off = |target: &Target| self.way_out.router.obstacle(target).is_some();
        let none = || {
            Ending::new(Reason::Unreachable, Party::Node)
                .because("its pool has shrunk to targets that failed")
        };
        let (lease, has_more) =
            self.pool.lease(self.plan.balance, client, tried, is_cut_off).ok_or_else(none)?;
        let has_fallback = has_more && tried.len() + 1 < MAX_TRIES && permit.age() < PATIENCE;
        Ok(Choice {
            lease,
            has_fallback,
            patience: if has_fallback { HASTY_TIMEOUT } else { CONNECT_TIMEOUT },
        })
    }

    pub fn start(self: &Arc<Self>, upkeep: &mut JoinSet<()>) {
        let (plan, WayOut { router, relays, .. }) = (&self.plan, &self.way_out);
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
        if plan.to.iter().any(|member| router.exit_of(&member.target.first).is_some()) {
            upkeep.spawn(self.clone().follow_exits_for_ever());
        }
        if let Some(health) = &plan.health {
            upkeep.spawn(self.clone().check_for_ever(health.clone()));
        }
    }
}

/// Whether `ending` counts against a target's health. `was_refused` if it never accepted the flow.
pub(crate) fn is_against_target(ending: &Ending, was_refused: bool) -> bool {
    match (ending.reason, ending.by) {
        (Reason::ConnectionRefused | Reason::Unreachable, Party::Target)
        | (Reason::DnsError | Reason::DnsTimeout, _) => true,
        // A node that has published its service has judged the client.
        (Reason::Denied | Reason::Blocked | Reason::ClientLimit | Reason::RateLimit, _) => false,
        (_, Party::Target | Party::Peer) => was_refused,
        (_, Party::Client | Party::Node) => false,
    }
}
