//! What this node offers to others: the rules of `accept_publish`, less the host names that lead
//! to a service of its own.

use std::collections::HashMap;
use std::net::SocketAddr;

use farspan_model::{ClaimResource, ClaimRule, NameRoutes, NameRule, NodeName, WithPortRange};
use farspan_service::RunningService;
use farspan_service::config::HostUse;

pub struct Offers<'a> {
    /// This node.
    node: &'a NodeName,
    ports: &'a [ClaimRule],
    /// Those of every site.
    hosts: Vec<&'a ClaimRule>,
    /// The services that have each rule. Ports are ignored, as a browser's cookies ignore them.
    names: NameRoutes<Vec<NameUse<'a>>>,
}

/// One service's use of a rule for names.
struct NameUse<'a> {
    service: &'a RunningService,
    /// The first that it listens on.
    port: Option<u16>,
    is_offered: bool,
}

impl<'a> Offers<'a> {
    /// `ports` are the rules in `[mesh]`, and `services` those that run, with their addresses.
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
        by_rule.into_iter().for_each(|(rule, uses)| _ = names.insert(&rule, uses));
        Self { node, ports, hosts, names }
    }

    /// The rules that let `node` claim `plot`, or why there is none.
    pub(super) fn matching_rules(
        &self,
        node: &NodeName,
        resource: &ClaimResource,
    ) -> Result<Vec<&'a ClaimRule>, String> {
        let own = self.node;
        let (rules, table): (Vec<_>, _) = match resource.host() {
            None => (self.ports.iter().collect(), "[mesh]"),
            Some(host) => {
                let sites = self.sites(host).filter_map(|it| it.service.config.virtual_hosts());
                (sites.flat_map(|site| &site.accept_publish).collect(), "a [[site]]")
            }
        };
        if let Some(host) = resource.host()
            && self.hosts.iter().any(|offer| offer.allows(node, resource))
        {
            self.ensure_unused(host)?;
        }
        let is_admitting = |offer: &&ClaimRule| {
            offer.allows(node, resource)
                && !rules.iter().any(|it| it.overrides(offer, node, resource))
        };
        let admitting: Vec<_> = rules.iter().copied().filter(is_admitting).collect();
        if admitting.is_empty() {
            return Err(format!(
                "{own} does not offer {resource} to {node}; add it to `accept_publish` in {table} on {own}"
            ));
        }
        Ok(admitting)
    }

    /// Where the first site that offers `host` serves it.
    pub(super) fn url(&self, host: &str) -> String {
        match self.sites(host).find_map(|it| Some((it.service.config.tls.is_some(), it.port?))) {
            Some((true, 443)) | None => format!("https://{host}"),
            Some((true, port)) => format!("https://{host}:{port}"),
            Some((false, 80)) => format!("http://{host}"),
            Some((false, port)) => format!("http://{host}:{port}"),
        }
    }

    /// Why clients would refuse the certificate that they get for `host`, if they would.
    pub(super) fn certificate_error(&self, host: &str) -> Option<String> {
        self.sites(host).find_map(|it| {
            let error = it.service.certificate_error_for(host)?;
            Some(format!("site {} on {}: {error}", it.service.config.name, self.node))
        })
    }

    /// The uses of the most specific rule for `host`, on any port.
    fn uses(&self, host: &str) -> &[NameUse<'a>] {
        self.names.get(Some(host)).map_or(&[], Vec::as_slice)
    }

    fn sites(&self, host: &str) -> impl Iterator<Item = &NameUse<'a>> {
        self.uses(host).iter().filter(|it| it.is_offered)
    }

    /// Fails if `host` is this node's own. An offer of the very same rule gives it away, unless a
    /// site has the name exactly.
    fn ensure_unused(&self, host: &str) -> Result<(), String> {
        let is_offered = self.sites(host).next().is_some();
        let exact = NameRule::Exact(host.into());
        let mut own =
            self.uses(host).iter().filter(|it| !it.is_offered).map(|it| &it.service.config);
        match own.find(|config| {
            !is_offered || config.virtual_hosts().is_some_and(|it| it.hosts.contains(&exact))
        }) {
            Some(config) if config.virtual_hosts().is_some() => {
                Err(format!("{host} is a host of the site {}", config.name))
            }
            Some(config) => Err(format!("{host} is a server name of the service {}", config.name)),
            None => Ok(()),
        }
    }
}
