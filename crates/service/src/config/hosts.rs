//! The host names of a service whose requests are routed by `Host`.

use std::net::SocketAddr;

use farspan_model::{ClaimRule, NameRoutes, NameRule};

#[derive(Debug)]
pub struct VirtualHosts {
    /// The names that the service's own routes are for.
    pub hosts: Vec<NameRule>,
    /// The names that other nodes may claim.
    pub accept_publish: Vec<ClaimRule>,
    pub redirect_from: Vec<SocketAddr>,
}

/// Who answers for one of a service's host names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostUse {
    /// The service itself answers.
    Routes,
    /// The node that claims the name answers. Nobody else does, even while the name has no holder.
    Offered,
}

impl VirtualHosts {
    /// Each rule of `hosts` and `accept_publish`. Where both have the same rule, an exact name is
    /// the routes' and a wildcard is offered.
    pub fn rules(&self) -> impl Iterator<Item = (&NameRule, HostUse)> {
        let offered = self.accept_publish.iter().filter_map(ClaimRule::hosts);
        let is_exact = |rule: &NameRule| matches!(rule, NameRule::Exact(_));
        let own = self.hosts.iter().filter({
            let offered = offered.clone();
            move |&rule| is_exact(rule) || offered.clone().all(|other| other != rule)
        });
        let offered = offered.filter(move |&rule| !is_exact(rule) || !self.hosts.contains(rule));
        own.map(|rule| (rule, HostUse::Routes)).chain(offered.map(|rule| (rule, HostUse::Offered)))
    }

    /// [`Self::rules`], for looking up a name. The most specific rule decides.
    pub fn uses(&self) -> NameRoutes<HostUse> {
        let mut uses = NameRoutes::default();
        self.rules().for_each(|(rule, host_use)| _ = uses.insert(rule, host_use));
        uses
    }
}
