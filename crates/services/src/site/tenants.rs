//! The host names that other nodes have claimed under this node's sites.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::{Offered, Plot};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Site;
use super::origin::Origin;
use crate::Service;

/// Claims move to a new worker within this time, and requests for them wait.
const MOVING: Duration = Duration::from_secs(5);

pub(crate) struct Tenants {
    by_host: watch::Sender<HashMap<Box<str>, Arc<Origin>>>,
    since: Instant,
}

impl Default for Tenants {
    fn default() -> Self {
        Self { by_host: watch::Sender::default(), since: Instant::now() }
    }
}

impl Tenants {
    /// `services` are all that the node runs.
    pub fn set<'a>(&self, services: impl Iterator<Item = &'a Service>) {
        self.by_host.send_modify(|by_host| {
            let mut earlier = std::mem::take(by_host);
            for (host, targets) in
                services.filter_map(|it| it.plan.claimed_host().zip(it.forward()))
            {
                let same = earlier
                    .get(host)
                    .filter(|it| Arc::ptr_eq(&it.targets, targets))
                    .cloned()
                    .inspect(|_| _ = earlier.remove(host));
                by_host.insert(
                    host.into(),
                    same.unwrap_or_else(|| Origin::new(targets.clone(), None, None).into()),
                );
            }
            earlier.values().for_each(|origin| origin.retire());
        });
    }

    pub fn retire(&self) {
        self.by_host.borrow().values().for_each(|origin| origin.retire());
    }
}

impl Site {
    /// Whether `host` is another node's to serve. One that nobody holds stays so, or the site's own origin would get a tenant's requests.
    pub(super) fn is_let(&self, host: &str) -> bool {
        let is_offered = self
            .plan
            .accept_publish
            .iter()
            .any(|offer| matches!(&offer.plots, Offered::Hosts(rule) if rule.covers(host)));
        is_offered && self.hosts.get(Some(host)) != Some(&true)
    }

    /// The nodes that hold `host`, if this site's own offers admit them.
    pub(super) async fn tenant(&self, host: &str) -> Option<Arc<Origin>> {
        let (mut changes, plot) = (self.tenants.by_host.subscribe(), Plot::Host(host.into()));
        let origin =
            timeout_at(self.tenants.since + MOVING, changes.wait_for(|all| all.contains_key(host)))
                .await
                .ok()?
                .ok()?
                .get(host)?
                .clone();
        let is_admitted =
            |node| self.plan.accept_publish.iter().any(|offer| offer.admits(node, &plot));
        let is_welcome = origin.targets.service.exits().all(is_admitted);
        is_welcome.then_some(origin)
    }
}
