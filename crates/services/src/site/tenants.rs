//! The host names that other nodes have claimed under this node's sites.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_config::HostUse;
use farspan_model::ClaimResource;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Site;
use super::cookies::DomainOwners;
use super::origin::Origin;
use crate::RunningService;

/// Claims move to a new worker within this time, and requests for them wait.
const CLAIM_HANDOVER_TIME: Duration = Duration::from_secs(5);

pub(crate) struct ClaimedHosts {
    by_host: watch::Sender<HashMap<Arc<str>, Arc<ClaimedHost>>>,
    started_at: Instant,
}

/// The nodes that hold one name.
pub(super) struct ClaimedHost {
    pub origin: Arc<Origin>,
    /// What its cookies may have as their `Domain`.
    pub cookie_domains: Vec<Box<str>>,
}

impl Default for ClaimedHosts {
    fn default() -> Self {
        Self { by_host: watch::Sender::default(), started_at: Instant::now() }
    }
}

impl ClaimedHosts {
    /// `services` are all that the node runs.
    pub fn set<'a>(&self, services: impl Iterator<Item = &'a RunningService> + Clone) {
        let owners = LazyCell::new(|| DomainOwners::new(services.clone().map(|it| &*it.config)));
        let claimed = services.clone().filter_map(|it| it.config.claimed_host().zip(it.forward()));
        self.by_host.send_modify(|by_host| {
            let mut previous = std::mem::take(by_host);
            for (host, targets) in claimed {
                let same = previous
                    .get(host)
                    .map(|tenant| tenant.origin.clone())
                    .filter(|origin| Arc::ptr_eq(&origin.targets, targets))
                    .inspect(|_| _ = previous.remove(host));
                let origin =
                    same.unwrap_or_else(|| Origin::new(targets.clone(), None, None).into());
                let cookie_domains = owners.allowed_for(host);
                by_host.insert(host.into(), ClaimedHost { origin, cookie_domains }.into());
            }
            previous.values().for_each(|tenant| tenant.origin.retire());
        });
    }

    pub fn retire(&self) {
        self.by_host.borrow().values().for_each(|tenant| tenant.origin.retire());
    }
}

impl Site {
    /// The names under this site's offers that have a holder, in order.
    pub(super) fn claimed_names(&self) -> Vec<Arc<str>> {
        let is_offered = |host: &&Arc<str>| self.hosts.get(Some(host)) == Some(&HostUse::Offered);
        let by_host = self.claimed_hosts.by_host.borrow();
        let mut hosts: Vec<_> = by_host.keys().filter(is_offered).cloned().collect();
        hosts.sort();
        hosts
    }

    /// The nodes that hold `host`, if this site's own offers admit them.
    pub(super) async fn claimed_host(&self, host: &str) -> Option<Arc<ClaimedHost>> {
        let mut changes = self.claimed_hosts.by_host.subscribe();
        let claimed = changes.wait_for(|all| all.contains_key(host));
        let tenant = timeout_at(self.claimed_hosts.started_at + CLAIM_HANDOVER_TIME, claimed)
            .await
            .ok()?
            .ok()?
            .get(host)?
            .clone();
        let resource = ClaimResource::Host(host.into());
        let is_admitted =
            |node| self.config.accept_publish.iter().any(|offer| offer.allows(node, &resource));
        let is_welcome = tenant.origin.targets.service.exits().all(is_admitted);
        is_welcome.then_some(tenant)
    }
}
