//! The host names that other nodes have claimed under this node's sites.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::ClaimResource;
use farspan_service::{NodeContext, RunningService};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Site;
use super::cookies::DomainOwners;
use super::origin::Origin;

/// Claims move to a new worker within this time, and requests for them wait.
const CLAIM_HANDOVER_TIME: Duration = Duration::from_secs(5);

pub(crate) struct ClaimedHosts {
    by_host: watch::Sender<HashMap<Arc<str>, Arc<ClaimedHost>>>,
    started_at: Instant,
}

/// The nodes that hold one name.
pub(super) struct ClaimedHost {
    pub origin: Arc<Origin>,
    /// The values of `Domain` that the name's cookies may have.
    pub cookie_domains: Vec<Box<str>>,
}

impl Default for ClaimedHosts {
    fn default() -> Self {
        Self { by_host: watch::Sender::default(), started_at: Instant::now() }
    }
}

impl ClaimedHosts {
    pub fn of(node: &NodeContext) -> Arc<Self> {
        node.shared(Arc::default)
    }

    /// Rebuilds the table from all the services that the node runs.
    pub fn set(&self, services: &[Arc<RunningService>]) {
        let owners =
            LazyCell::new(|| DomainOwners::new(services.iter().map(|service| &*service.config)));
        let claimed = services.iter().filter_map(|service| {
            Some((service.config.claimed_host()?, service.handler.targets().pop()?))
        });
        self.by_host.send_modify(|by_host| {
            let mut previous = std::mem::take(by_host);
            for (host, targets) in claimed {
                let unchanged = previous
                    .get(host)
                    .map(|claim| claim.origin.clone())
                    .filter(|origin| Arc::ptr_eq(&origin.targets, targets))
                    .inspect(|_| _ = previous.remove(host));
                let origin =
                    unchanged.unwrap_or_else(|| Origin::new(targets.clone(), None, None).into());
                let cookie_domains = owners.allowed_for(host);
                by_host.insert(host.into(), ClaimedHost { origin, cookie_domains }.into());
            }
            previous.values().for_each(|claim| claim.origin.retire());
        });
    }

    pub fn retire(&self) {
        self.by_host.borrow().values().for_each(|claim| claim.origin.retire());
    }
}

impl Site {
    /// Returns the nodes that hold `host`, if this site's own offers admit them.
    pub(super) async fn claimed_host(&self, host: &str) -> Option<Arc<ClaimedHost>> {
        let mut changes = self.claimed_hosts.by_host.subscribe();
        let claimed = changes.wait_for(|by_host| by_host.contains_key(host));
        let claim = timeout_at(self.claimed_hosts.started_at + CLAIM_HANDOVER_TIME, claimed)
            .await
            .ok()?
            .ok()?
            .get(host)?
            .clone();
        let resource = ClaimResource::Host(host.into());
        let is_admitted = |node| {
            self.config
                .virtual_hosts
                .accept_publish
                .iter()
                .any(|offer| offer.allows(node, &resource))
        };
        let is_offered_to_all = claim.origin.targets.service.exits().all(is_admitted);
        is_offered_to_all.then_some(claim)
    }
}
