//! Whether a service's certificate covers the names that lead to it. The service runs all the same,
//! since its other names work and a new certificate may be on its way.

use farspan_model::NameRule;
use farspan_net::tls::CertificateNames;

use crate::RunningService;

impl RunningService {
    /// Says which of its names the certificate does not cover, among those in `hosts` or `sni` and
    /// those that other nodes hold under it.
    pub fn uncovered_name(&self) -> Option<String> {
        let certificate = self.certificate.as_ref()?;
        let mut rules = self.config.site().map_or(&self.config.sni, |site| &site.hosts).clone();
        rules.extend(self.site().iter().flat_map(|site| site.claimed_names()).map(NameRule::Exact));
        rules.retain(|rule| *rule != NameRule::Default);
        if rules.is_empty() {
            return None;
        }
        first_uncovered(&certificate.names()?, &rules)
    }

    /// Why clients would refuse its certificate for `host`, if they would.
    pub(crate) fn certificate_error_for(&self, host: &str) -> Option<String> {
        let Some(current) = self.certificate.as_ref()?.select(Some(host)) else {
            return Some("it has no certificate yet".into());
        };
        first_uncovered(&current.names(), &[NameRule::Exact(host.into())])
            .or_else(|| current.validity_error().map(|lapse| format!("its certificate {lapse}")))
    }
}

fn first_uncovered(names: &CertificateNames, rules: &[NameRule]) -> Option<String> {
    let rule = rules.iter().find(|rule| !names.covers_any(rule))?;
    Some(format!("its certificate does not cover {rule}; it is for {names}"))
}
