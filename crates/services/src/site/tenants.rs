//! The host names that other nodes have claimed under this node's sites.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_config::HostUse;
use farspan_model::Plot;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Site;
use super::cookies::DomainOwners;
use super::origin::Origin;
use crate::Service;

/// Claims move to a new worker within this time, and requests for them wait.
const MOVING: Duration = Duration::from_secs(5);

pub(crate) struct Tenants {
    by_host: watch::Sender<HashMap<Arc<str>, Arc<Tenant>>>,
    since: Instant,
}

/// The nodes that hold one name.
pub(super) struct Tenant {
    pub origin: Arc<Origin>,
    /// What its cookies may have as their `Domain`.
    pub cookie_domains: Vec<Box<str>>,
}

impl Default for Tenants {
    fn default() -> Self {
        Self { by_host: watch::Sender::default(), since: Instant::now() }
    }
}

impl Tenants {
    /// `services` are all that the node runs.
    pub fn set<'a>(&self, services: impl Iterator<Item = &'a Service> + Clone) {
        let owners = LazyCell::new(|| DomainOwners::new(services.clone().map(|it| &*it.plan)));
        let claimed = services.clone().filter_map(|it| it.plan.claimed_host().zip(it.forward()));
        self.by_host.send_modify(|by_host| {
            let mut earlier = std::mem::take(by_host);
            for (host, targets) in claimed {
                let same = earlier
                    .get(host)
                    .map(|tenant| tenant.origin.clone())
                    .filter(|origin| Arc::ptr_eq(&origin.targets, targets))
                    .inspect(|_| _ = earlier.remove(host));
                let origin =
                    same.unwrap_or_else(|| Origin::new(targets.clone(), None, None).into());
                let cookie_domains = owners.allowed_for(host);
                by_host.insert(host.into(), Tenant { origin, cookie_domains }.into());
            }
            earlier.values().for_each(|tenant| tenant.origin.retire());
        });
    }

    pub fn retire(&self) {
        self.by_host.borrow().values().for_each(|tenant| tenant.origin.retire());
    }
}

impl Site {
    /// The names under this site's offers that have a holder, in order.
    pub(super) fn held_hosts(&self) -> Vec<Arc<str>> {
        let is_offered = |host: &&Arc<str>| self.hosts.get(Some(host)) == Some(&HostUse::Offered);
        let by_host = self.tenants.by_host.borrow();
        let mut hosts: Vec<_> = by_host.keys().filter(is_offered).cloned().collect();
        hosts.sort();
        hosts
    }

    /// The nodes that hold `host`, if this site's own offers admit them.
    pub(super) async fn tenant(&self, host: &str) -> Option<Arc<Tenant>> {
        let mut changes = self.tenants.by_host.subscribe();
        let claimed = changes.wait_for(|all| all.contains_key(host));
        let tenant =
            timeout_at(self.tenants.since + MOVING, claimed).await.ok()?.ok()?.get(host)?.clone();
        let plot = Plot::Host(host.into());
        let is_admitted =
            |node| self.plan.accept_publish.iter().any(|offer| offer.admits(node, &plot));
        let is_welcome = tenant.origin.targets.service.exits().all(is_admitted);
        is_welcome.then_some(tenant)
    }
}
