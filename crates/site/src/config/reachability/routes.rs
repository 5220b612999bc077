//! Finds a route, an offer or a rewrite that the rest of its site shadows.

use farspan_config::reader::{Result, Table};
use farspan_http::proto::path::PathPrefix;
use farspan_model::NameRule;
use farspan_service::config::HostUse;

use crate::config::{ModuleKind, RequestFilter, RouteConfig, SiteConfig};

/// A `redirect` or a `rewrite`. Of those that match a request, the first decides.
struct RewriteRule<'a> {
    /// The rule's index in `modules`.
    index: usize,
    filter: &'a RequestFilter,
    /// The path that a rewrite puts in the place of the filter's.
    rewrite: Option<PathPrefix>,
}

/// `site` has been read from `table`.
pub(in crate::config) fn check(table: &Table<'_>, site: &SiteConfig) -> Result<()> {
    check_offers(table, site)?;
    let own_hosts: Vec<_> = site
        .virtual_hosts
        .rules()
        .filter(|(_, host_use)| *host_use == HostUse::Routes)
        .map(|(rule, _)| rule.clone())
        .collect();
    if own_hosts.is_empty() {
        table.forbid(
            "routes",
            "can get no request, since `accept_publish` offers every host of the site",
            "give the routes names of their own in `hosts`, or remove them",
        )?;
    }
    let rules = rewrite_rules(site);
    let modules = table.list("modules", Ok)?;
    for (count, rule) in rules.iter().enumerate() {
        if let Some(previous) =
            rules[..count].iter().find(|other| other.filter.includes(rule.filter))
        {
            return Err(modules[rule.index].error(
                format!("this module can never apply, since {previous} takes all its requests"),
                "the first `redirect` or `rewrite` that matches decides, so put this one first",
            ));
        }
    }
    let mut requests =
        RequestFilter { path: PathPrefix::default(), hosts: own_hosts, methods: Vec::new() };
    for (route, value) in site.routes.iter().zip(table.list("routes", Ok)?) {
        requests.path = route.path.clone();
        if let Some(rule) = rules.iter().find(|rule| rule.filter.includes(&requests))
            && !rules.iter().any(|rule| rule.leads_to(route, &site.routes))
        {
            let hint = match rule.rewrite {
                Some(_) => {
                    "the route is chosen by the rewritten path; to take a route's path off, remove \
                     the module and give the route `strip = true`"
                }
                None => "remove the route, or narrow the module's `path`, `hosts` or `methods`",
            };
            let problem = format!("no request can reach this route, since {rule} takes them all");
            return Err(value.error(problem, hint));
        }
    }
    Ok(())
}

fn check_offers(table: &Table<'_>, site: &SiteConfig) -> Result<()> {
    for (offer, value) in
        site.virtual_hosts.accept_publish.iter().zip(table.list("accept_publish", Ok)?)
    {
        let Some(rule @ NameRule::Exact(host)) = offer.hosts() else { continue };
        if site.virtual_hosts.hosts.contains(rule) {
            return Err(value.error(
                format!("no node can claim {host}, since it is in `hosts`"),
                "remove it from one of the two",
            ));
        } else if !host.contains('.') {
            return Err(value.error(
                format!("no node can claim {host}, since a published name has a dot"),
                "write it like app.example.com or *.apps.example.com",
            ));
        }
    }
    Ok(())
}

fn rewrite_rules(site: &SiteConfig) -> Vec<RewriteRule<'_>> {
    let modules = site.modules.iter().enumerate();
    modules
        .filter_map(|(index, module)| {
            let rewrite = match &module.kind {
                ModuleKind::Redirect { .. } => None,
                ModuleKind::Rewrite { to } => Some(PathPrefix::new(to).ok()?),
                _ => return None,
            };
            Some(RewriteRule { index, filter: &module.filter, rewrite })
        })
        .collect()
}

impl RewriteRule<'_> {
    /// Whether the rule rewrites some path to one for which `route` is the longest match.
    fn leads_to(&self, route: &RouteConfig, routes: &[RouteConfig]) -> bool {
        let Some(to) = &self.rewrite else { return false };
        let from = &self.filter.path;
        if to.is_under(&route.path) {
            let is_longer =
                |other: &RouteConfig| other.path > route.path && to.is_under(&other.path);
            return !routes.iter().any(is_longer);
        }
        // A rewrite of /api to / does turn /api/api into /api, but nobody means that.
        let needs_path_twice = from != to && from.is_under(to) && route.path.is_under(from);
        route.path.is_under(to) && !needs_path_twice
    }
}

impl std::fmt::Display for RewriteRule<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.rewrite.is_some() { "rewrite" } else { "redirect" };
        write!(f, "the `{kind}` in module {}", self.index + 1)
    }
}
