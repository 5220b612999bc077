//! `[[site]]`: an HTTP front. A port's [`SiteServer`] takes the connections, and each of their requests is a
//! flow of the site that its host leads to then. It passes that site's modules, and is answered by a
//! module, from files or by an origin.

mod allowed_hosts;
mod answer;
mod cookies;
mod counts;
mod coverage;
mod files;
mod idle;
mod modules;
mod origin;
pub mod proto;
mod request;
mod server;
mod tenants;

use std::sync::Arc;

use anyhow::{Result, ensure};
use counts::SiteCounters;
pub use counts::SiteCounts;
use farspan_acme::AcmeManager;
use farspan_config::{HostUse, RouteAction};
use farspan_flow::ServiceState;
use farspan_http::proto::location::PrefixMap;
use farspan_model::NameRoutes;
use farspan_net::Dialer;
use farspan_net::tls::TlsOriginator;
use farspan_shield::ShieldHandle;
use files::StaticDir;
use modules::Modules;
use origin::Origin;
pub(crate) use server::SiteServer;
pub(crate) use tenants::ClaimedHosts;
use tokio::task::JoinSet;

use crate::publish::Publisher;
use crate::route::Connector;
use crate::service::{NodeContext, originator};
use crate::targets::Targets;

pub(crate) struct Site {
    service: Arc<farspan_config::ServiceConfig>,
    config: Arc<farspan_config::SiteConfig>,
    state: Arc<ServiceState>,
    shield: Arc<ShieldHandle>,
    hosts: NameRoutes<HostUse>,
    routes: PrefixMap<RouteHandler>,
    /// Those of the routes, in the file's order.
    origins: Vec<Arc<Origin>>,
    modules: Modules,
    counters: Arc<SiteCounters>,
    claimed_hosts: Arc<ClaimedHosts>,
    publisher: Arc<Publisher>,
    dialer: Arc<Dialer>,
    acme: Arc<AcmeManager>,
}

enum RouteHandler {
    Files(Arc<StaticDir>),
    Origin { origin: Arc<Origin>, strips_path: bool },
}

/// What a site's plan names on this machine.
#[derive(Default)]
pub(crate) struct SiteResources {
    /// For each of the plan's origins.
    tls_connectors: Vec<Option<TlsOriginator>>,
    modules: Modules,
}

impl SiteResources {
    pub fn load(config: &farspan_config::SiteConfig) -> Result<Self> {
        for route in &config.routes {
            if let RouteAction::Files(files) = &route.action {
                ensure!(files.root.is_dir(), "{} is not a folder", files.root.display());
            }
        }
        Ok(Self {
            tls_connectors: config.origins().map(|it| originator(it)).collect::<Result<_>>()?,
            modules: Modules::load(&config.modules)?,
        })
    }
}

impl Site {
    /// It takes over the counts and rates of `earlier`, and the pool of each route that stays.
    pub fn new(
        service: &Arc<farspan_config::ServiceConfig>,
        config: &Arc<farspan_config::SiteConfig>,
        (account, shield, connector): (&Arc<ServiceState>, &Arc<ShieldHandle>, &Connector),
        SiteResources { tls_connectors, mut modules }: SiteResources,
        workshop: &NodeContext<'_>,
        previous: Option<&Self>,
    ) -> Self {
        let mut originators = tls_connectors.into_iter();
        let route = |route: &farspan_config::RouteConfig| {
            let source = match &route.action {
                RouteAction::Files(files) => RouteHandler::Files(StaticDir::new(files).into()),
                RouteAction::Origin { targets, http, timeout, strips_path } => {
                    let same = previous.and_then(|it| it.routes.get(&route.path)?.origin());
                    let targets = Targets::new(
                        service,
                        targets,
                        account,
                        connector,
                        originators.next().flatten(),
                        same.map(|it| &*it.targets),
                    );
                    let origin = Origin::new(targets.into(), *http, Some(*timeout)).into();
                    RouteHandler::Origin { origin, strips_path: *strips_path }
                }
            };
            (route.path.clone(), source)
        };
        let routes: PrefixMap<_> = config.routes.iter().map(route).collect();
        let origins = config.routes.iter().filter_map(|it| routes.get(&it.path)?.origin());
        previous.inspect(|previous| modules.inherit(&previous.modules));
        Self {
            hosts: config.host_uses(),
            origins: origins.cloned().collect(),
            routes,
            service: service.clone(),
            config: config.clone(),
            state: account.clone(),
            shield: shield.clone(),
            modules,
            counters: previous.map(|it| it.counters.clone()).unwrap_or_default(),
            claimed_hosts: workshop.claimed_hosts.clone(),
            publisher: workshop.publisher.clone(),
            dialer: workshop.router.dialer.clone(),
            acme: workshop.acme.clone(),
        }
    }

    pub fn start(&self, tasks: &mut JoinSet<()>) {
        self.targets().for_each(|targets| targets.start(tasks));
    }

    /// Closes its idle connections to origins, and keeps no more.
    pub fn retire(&self) {
        self.origins.iter().for_each(|origin| origin.retire());
    }

    pub fn targets(&self) -> impl Iterator<Item = &Arc<Targets>> {
        self.origins.iter().map(|origin| &origin.targets)
    }

    pub fn counts(&self) -> SiteCounts {
        self.counters.sum()
    }
}

impl RouteHandler {
    fn origin(&self) -> Option<&Arc<Origin>> {
        if let Self::Origin { origin, .. } = self { Some(origin) } else { None }
    }
}
