//! What this node offers to others: the rules of `accept_publish`, less the host names that lead
//! to a service of its own.

use std::collections::HashMap;
use std::net::SocketAddr;

use farspan_config::{CertificateSource, HostUse, Tls};
use farspan_model::{NameRoutes, NameRule, NodeName, Offer, Plot, Ranged};

use crate::Service;

pub struct Offers<'a> {
    /// This node.
    own: &'a NodeName,
    ports: &'a [Offer],
    /// Those of every site.
    hosts: Vec<&'a Offer>,
    /// The services that have each rule. Ports are ignored, as a browser's cookies ignore them.
    names: NameRoutes<Vec<NameUse<'a>>>,
}

/// One service's use of a rule for names.
struct NameUse<'a> {
    service: &'a Service,
    /// The first that it listens on.
    port: Option<u16>,
    is_offered: bool,
}

impl<'a> Offers<'a> {
    /// `ports` are the rules in `[mesh]`, and `services` those that run, with their addresses.
    pub fn new(
        own: &'a NodeName,
        ports: &'a [Offer],
        services: impl Iterator<Item = (&'a Service, &'a [Ranged<SocketAddr>])>,
    ) -> Self {
        let mut by_rule: HashMap<_, Vec<_>> = HashMap::new();
        let mut hosts = Vec::new();
        for (service, listen) in services {
            let port = listen.first().map(|range| range.first.port());
            hosts.extend(service.plan.site().iter().flat_map(|site| &site.accept_publish));
            for (rule, is_offered) in name_rules(&service.plan) {
                by_rule.entry(rule).or_default().push(NameUse { service, port, is_offered });
            }
        }
        let mut names = NameRoutes::default();
        by_rule.into_iter().for_each(|(rule, uses)| _ = names.insert(&rule, uses));
        Self { own, ports, hosts, names }
    }

    /// The rules that let `node` claim `plot`, or why there is none.
    pub(super) fn admitting(&self, node: &NodeName, plot: &Plot) -> Result<Vec<&'a Offer>, String> {
        let own = self.own;
        let (rules, table): (Vec<_>, _) = match plot.host() {
            None => (self.ports.iter().collect(), "[mesh]"),
            Some(host) => {
                let sites = self.sites(host).filter_map(|it| it.service.plan.site());
                (sites.flat_map(|site| &site.accept_publish).collect(), "a [[site]]")
            }
        };
        if let Some(host) = plot.host()
            && self.hosts.iter().any(|offer| offer.admits(node, plot))
        {
            self.ensure_unused(host)?;
        }
        let is_admitting = |offer: &&Offer| {
            offer.admits(node, plot) && !rules.iter().any(|it| it.overrides(offer, node, plot))
        };
        let admitting: Vec<_> = rules.iter().copied().filter(is_admitting).collect();
        if admitting.is_empty() {
            return Err(format!(
                "{own} does not offer {plot} to {node}; add it to `accept_publish` in {table} on {own}"
            ));
        }
        Ok(admitting)
    }

    /// Where the first site that offers `host` serves it.
    pub(super) fn url(&self, host: &str) -> String {
        match self.sites(host).find_map(|it| Some((it.service.plan.tls.is_some(), it.port?))) {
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
            Some(format!("site {} on {}: {error}", it.service.plan.name, self.own))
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
        let mut own = self.uses(host).iter().filter(|it| !it.is_offered).map(|it| &it.service.plan);
        match own
            .find(|plan| !is_offered || plan.site().is_some_and(|it| it.hosts.contains(&exact)))
        {
            Some(plan) if plan.site().is_some() => {
                Err(format!("{host} is a host of the site {}", plan.name))
            }
            Some(plan) => Err(format!("{host} is a server name of the service {}", plan.name)),
            None => Ok(()),
        }
    }
}

/// The names that `plan` says it has, each with whether it offers them to other nodes.
pub(crate) fn name_rules(plan: &farspan_config::Service) -> Vec<(NameRule, bool)> {
    match (plan.site(), &plan.tls) {
        (Some(site), _) => {
            site.host_rules().map(|(rule, to)| (rule.clone(), to == HostUse::Offered)).collect()
        }
        (None, Some(Tls { certificate: CertificateSource::Acme(names), .. }))
            if plan.sni.is_empty() =>
        {
            names.iter().map(|name| (NameRule::Exact(name.clone()), false)).collect()
        }
        (None, _) => plan.sni.iter().map(|rule| (rule.clone(), false)).collect(),
    }
}
