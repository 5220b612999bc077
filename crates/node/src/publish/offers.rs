//! The ports and host names that this node offers to others. They are what the `accept_publish`
//! rules allow, except for the host names that its own services use.

use std::collections::HashMap;
use std::net::SocketAddr;

use farspan_model::{ClaimResource, ClaimRule, NameRoutes, NameRule, NodeName, WithPortRange};
use farspan_service::RunningService;
use farspan_service::config::HostUse;

pub struct Offers<'a> {
    /// The name of this node.
    node: &'a NodeName,
    /// The `accept_publish` rules in `[mesh]`.
    ports: &'a [ClaimRule],
    /// The `accept_publish` rules of every site.
    hosts: Vec<&'a ClaimRule>,
    /// The services that use each name rule. Ports are ignored, because cookies ignore them too.
    names: NameRoutes<Vec<NameUse<'a>>>,
}

/// One service's use of a name rule.
struct NameUse<'a> {
    service: &'a RunningService,
    /// The first port that the service listens on.
    port: Option<u16>,
    is_offered: bool,
}

impl<'a> Offers<'a> {
    /// `ports` are the rules in `[mesh]`. `services` are the running services with their addresses.
    pub fn new(
        node: &'a NodeName,
        ports: &'a [ClaimRule],
        services: impl Iterator<Item = (&'a RunningService, &'a [WithPortRange<SocketAddr>])>,
    ) -> Self {
        let mut by_rule: HashMap<_, Vec<_>> = HashMap::new();
        let mut hosts = Vec::new();
        for (service, listen) in services {
            let port = listen.first().map(|range| range.first.port());
            hosts.extend(
                service.config.virtual_hosts().iter().flat_map(|site| &site.accept_publish),
            );
            for (rule, host_use) in service.config.declared_names() {
                let is_offered = host_use == HostUse::Offered;
                by_rule.entry(rule).or_default().push(NameUse { service, port, is_offered });
            }
        }
        let mut names = NameRoutes::default();
        for (rule, uses) in by_rule {
            names.insert(&rule, uses);
        }
        Self { node, ports, hosts, names }
    }

    /// Returns the rules that let `node` claim `resource`, or the reason why none does.
    pub(super) fn matching_rules(
        &self,
        node: &NodeName,
        resource: &ClaimResource,
    ) -> Result<Vec<&'a ClaimRule>, String> {
        let rules: Vec<_> = match resource.host() {
            None => self.ports.iter().collect(),
            Some(host) => {
                let sites = self.sites(host).filter_map(|site| site.service.config.virtual_hosts());
                sites.flat_map(|site| &site.accept_publish).collect()
            }
        };
        if let Some(host) = resource.host()
            && self.hosts.iter().any(|offer| offer.allows(node, resource))
        {
            self.ensure_unused(host)?;
        }
        let is_matching = |offer: &&ClaimRule| {
            offer.allows(node, resource)
                && !rules.iter().any(|rule| rule.overrides(offer, node, resource))
        };
        let matching: Vec<_> = rules.iter().copied().filter(is_matching).collect();
        if matching.is_empty() {
            let local = self.node;
            let table = if resource.host().is_some() { "a [[site]]" } else { "[mesh]" };
            return Err(format!(
                "{local} does not offer {resource} to {node}; add it to `accept_publish` in {table} on {local}"
            ));
        }
        Ok(matching)
    }

    /// The URL of `host` on the first site that offers it.
    pub(super) fn url(&self, host: &str) -> String {
        match self
            .sites(host)
            .find_map(|site| Some((site.service.config.tls.is_some(), site.port?)))
        {
            Some((true, 443)) | None => format!("https://{host}"),
            Some((true, port)) => format!("https://{host}:{port}"),
            Some((false, 80)) => format!("http://{host}"),
            Some((false, port)) => format!("http://{host}:{port}"),
        }
    }

    /// Why clients would refuse the certificate that they get for `host`, if they would.
    pub(super) fn certificate_error(&self, host: &str) -> Option<String> {
        self.sites(host).find_map(|site| {
            let error = site.service.certificate_error_for(host)?;
            Some(format!("site {} on {}: {error}", site.service.config.name, self.node))
        })
    }

    /// The uses of the most specific rule for `host`, on any port.
    fn uses(&self, host: &str) -> &[NameUse<'a>] {
        self.names.get(Some(host)).map_or(&[], Vec::as_slice)
    }

    fn sites(&self, host: &str) -> impl Iterator<Item = &NameUse<'a>> {
        self.uses(host).iter().filter(|site| site.is_offered)
    }

    /// Fails if a service of this node uses `host`. A site may offer the same name rule that a
    /// service uses, and so give the name away, unless a site lists the name exactly.
    fn ensure_unused(&self, host: &str) -> Result<(), String> {
        let is_offered = self.sites(host).next().is_some();
        let exact = NameRule::Exact(host.into());
        let mut users = self
            .uses(host)
            .iter()
            .filter(|usage| !usage.is_offered)
            .map(|usage| &usage.service.config);
        match users.find(|config| {
            !is_offered || config.virtual_hosts().is_some_and(|site| site.hosts.contains(&exact))
        }) {
            Some(config) if config.virtual_hosts().is_some() => {
                Err(format!("{host} is a host of the site {}", config.name))
            }
            Some(config) => Err(format!("{host} is a server name of the service {}", config.name)),
            None => Ok(()),
        }
    }
}
