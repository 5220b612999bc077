//! Finds a module whose hosts or path no request can have.

use std::sync::Arc;

use farspan_config::reader::{Result, Value};
use farspan_http::proto::path::PathPrefix;
use farspan_model::{ClaimRule, NameRule, ParseError, Protocol};
use farspan_service::ServiceConfig;

use crate::config::{ModuleConfig, ModuleKind, RequestFilter, RouteAction, SiteConfig};

/// Checks the modules of `site`, which was read from `value`, against the rest of that site.
pub(in crate::config) fn check_reachable(
    value: Value<'_>,
    service: &ServiceConfig,
    site: &SiteConfig,
) -> Result<()> {
    let names = names_of(service, site);
    for (index, (value, module)) in modules(value, site)?.enumerate() {
        for (value, host) in hosts(value, module)? {
            if !names.iter().any(|name| overlap(name, host)) {
                let error = unknown_host(host, &names);
                return Err(value.error(error.problem, error.hint));
            }
        }
        if site.modules[..index].iter().any(|previous| shadows(previous, module)) {
            return Err(value.error(
                "this module can never apply, since an earlier one decides for all that it matches",
                "put the narrower module first",
            ));
        }
        if let Some(destination) = missing_destination(site, module) {
            return Err(value.child("path").unwrap_or(value).error(
                format!("this module can never apply, since its path leads to no {destination}"),
                "check `path` against the site's `routes`",
            ));
        }
    }
    Ok(())
}

/// Checks that no module waits for a host that other services take on all of its site's addresses.
/// `site` was read from `value`.
pub(crate) fn check_shared_ports(
    value: Value<'_>,
    service: &ServiceConfig,
    site: &SiteConfig,
    services: &[Arc<ServiceConfig>],
) -> Result<()> {
    for (value, module) in modules(value, site)? {
        for (value, host) in hosts(value, module)? {
            if let Some(other) = shadowing_service(service, host, services) {
                return Err(value.error(
                    format!("requests for {host} go to service {}, never to this site", other.name),
                    "move the module there, or correct its `hosts`",
                ));
            }
        }
    }
    Ok(())
}

/// Yields each module with its value in the file, for an error to point at.
fn modules<'a>(
    value: Value<'a>,
    site: &'a SiteConfig,
) -> Result<impl Iterator<Item = (Value<'a>, &'a ModuleConfig)>> {
    Ok(items(value, "modules")?.into_iter().zip(&site.modules))
}

/// Yields each host of a module's filter with its value in the file.
fn hosts<'a>(
    value: Value<'a>,
    module: &'a ModuleConfig,
) -> Result<impl Iterator<Item = (Value<'a>, &'a NameRule)>> {
    Ok(items(value, "hosts")?.into_iter().zip(&module.filter.hosts))
}

fn items<'a>(table: Value<'a>, key: &str) -> Result<Vec<Value<'a>>> {
    table.child(key).map_or(Ok(Vec::new()), |all| all.list(Ok))
}

/// The hosts that clients can ask a site for. A certificate by ACME narrows the wildcards among them.
fn names_of(service: &ServiceConfig, site: &SiteConfig) -> Vec<NameRule> {
    let all: Vec<_> = site.virtual_hosts.hosts.iter().chain(offered(site)).cloned().collect();
    let Some(certified) = service.acme_names() else {
        return all;
    };
    let certified = certified.iter().filter_map(|name| name.parse().ok());
    let served =
        certified.filter(|name| site.virtual_hosts.hosts.iter().any(|rule| overlap(rule, name)));
    let exact = site.virtual_hosts.hosts.iter().filter(|rule| matches!(rule, NameRule::Exact(_)));
    served.chain(exact.chain(offered(site)).cloned()).collect()
}

fn offered(site: &SiteConfig) -> impl Iterator<Item = &NameRule> {
    site.virtual_hosts.accept_publish.iter().filter_map(ClaimRule::hosts)
}

fn unknown_host(host: &NameRule, names: &[NameRule]) -> ParseError {
    let mut names: Vec<_> = names.iter().map(NameRule::to_string).collect();
    names.sort();
    names.dedup();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let problem = format!("{host} is not among the site's hosts, so the module would not apply");
    ParseError::with_suggestion(problem, &host.to_string(), &names)
}

/// A service that gets the requests for `host`, if `service` gets them on none of its addresses.
fn shadowing_service<'a>(
    service: &ServiceConfig,
    host: &NameRule,
    all: &'a [Arc<ServiceConfig>],
) -> Option<&'a Arc<ServiceConfig>> {
    let own = service.name_rules();
    if own.iter().any(|rule| host.includes(rule)) {
        return None;
    }
    // The most specific rule wins.
    let is_closer = |rule: &NameRule| {
        rule.includes(host) && !own.iter().any(|ours| ours.includes(host) && rule.includes(ours))
    };
    let mut takers = service.listen.iter().map(|range| {
        all.iter().find(|other| {
            range.first.port() != 0
                && other.protocols.contains(&Protocol::Tcp)
                && other.listen.iter().any(|listen| listen.first == range.first)
                && other.name_rules().iter().any(is_closer)
        })
    });
    let first = takers.next()?;
    first.filter(|_| takers.all(|taker| taker.is_some()))
}

/// Whether both are error pages, and `previous` is for every error that `later` is for.
fn shadows(previous: &ModuleConfig, later: &ModuleConfig) -> bool {
    let (
        ModuleKind::ErrorPage { statuses: wide, .. },
        ModuleKind::ErrorPage { statuses: narrow, .. },
    ) = (&previous.kind, &later.kind)
    else {
        return false;
    };
    is_superset(wide, narrow, PartialEq::eq) && previous.filter.includes(&later.filter)
}

impl RequestFilter {
    /// Whether this filter matches every request that `other` does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        other.path.is_under(&self.path)
            && is_superset(&self.hosts, &other.hosts, NameRule::includes)
            && is_superset(&self.methods, &other.methods, PartialEq::eq)
    }
}

/// Whether `wide` has all of `narrow`, where an empty list stands for everything.
fn is_superset<T>(wide: &[T], narrow: &[T], includes: impl Fn(&T, &T) -> bool) -> bool {
    wide.is_empty()
        || !narrow.is_empty()
            && narrow.iter().all(|item| wide.iter().any(|other| includes(other, item)))
}

/// Returns "route" or "origin" if the module needs one, and no request under its path reaches one.
fn missing_destination(site: &SiteConfig, module: &ModuleConfig) -> Option<&'static str> {
    let RequestFilter { path, hosts, .. } = &module.filter;
    let is_for_tenants = offered(site)
        .any(|offer| hosts.is_empty() || hosts.iter().any(|host| overlap(offer, host)));
    if is_for_tenants {
        return None;
    }
    // A rewrite leads from its own path to any route, and a filter sees both paths.
    let rewritten =
        site.modules.iter().filter(|module| matches!(module.kind, ModuleKind::Rewrite { .. }));
    let mut rewritten = rewritten.map(|module| &module.filter.path);
    match module.kind {
        ModuleKind::Auth { .. } | ModuleKind::RateLimit(_) => {
            let meets = |other: &PathPrefix| {
                path.join(b"").is_under_ignore_case(other)
                    || other.join(b"").is_under_ignore_case(path)
            };
            let mut known = site.routes.iter().map(|route| &route.path).chain(rewritten);
            (!path.is_root() && !known.any(meets)).then_some("route")
        }
        ModuleKind::RequestHeaders(_) => {
            let above = site.routes.iter().filter(|route| path.is_under(&route.path));
            let below = site.routes.iter().filter(|route| route.path.is_under(path));
            // A longer prefix of the same path sorts later.
            let mut routes = below.chain(above.max_by_key(|route| &route.path));
            let has_origin = routes.any(|route| matches!(route.action, RouteAction::Origin { .. }))
                || rewritten.any(|other| path.is_under(other) || other.is_under(path));
            (!has_origin).then_some("origin")
        }
        _ => None,
    }
}

fn overlap(one: &NameRule, other: &NameRule) -> bool {
    one.includes(other) || other.includes(one)
}
