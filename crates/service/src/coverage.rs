//! Whether a service's certificate covers the names that lead to it. The service runs all the same,
//! since its other names work and a new certificate may be on its way.

use farspan_model::NameRule;
use farspan_net::tls::CertificateNames;

use crate::RunningService;
use crate::config::HostUse;

impl RunningService {
    /// Says which of the service's names its certificate does not cover, among those in `hosts` or
    /// `sni` and those of `claimed` that it offers to other nodes.
    pub fn uncovered_name(&self, claimed: &[&str]) -> Option<String> {
        let certificate = self.certificate.as_ref()?;
        let mut rules = self.config.sni.clone();
        if let Some(virtual_hosts) = self.config.virtual_hosts() {
            let uses = virtual_hosts.uses();
            let held =
                claimed.iter().filter(|host| uses.get(Some(host)) == Some(&HostUse::Offered));
            rules.clone_from(&virtual_hosts.hosts);
            rules.extend(held.map(|&host| NameRule::Exact(host.into())));
        }
        rules.retain(|rule| *rule != NameRule::Default);
        if rules.is_empty() {
            return None;
        }
        first_uncovered(&certificate.names()?, &rules)
    }

    /// Why clients would refuse its certificate for `host`, if they would.
    pub fn certificate_error_for(&self, host: &str) -> Option<String> {
        let Some(current) = self.certificate.as_ref()?.select(Some(host)) else {
            return Some("it has no certificate yet".into());
        };
        first_uncovered(&current.names(), &[NameRule::Exact(host.into())])
            .or_else(|| current.validity_error().map(|error| format!("its certificate {error}")))
    }
}

fn first_uncovered(names: &CertificateNames, rules: &[NameRule]) -> Option<String> {
    let rule = rules.iter().find(|rule| !names.covers_any(rule))?;
    Some(format!("its certificate does not cover {rule}; it is for {names}"))
}
