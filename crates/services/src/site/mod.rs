//! `[[site]]`: an HTTP front. A port's [`Lobby`] takes the connections, and each of their requests is a
//! flow of the site that its host leads to then. It passes that site's modules, and is answered by a
//! module, from files or by an origin.

mod allowed_hosts;
mod answer;
mod cookies;
mod counts;
mod coverage;
mod files;
mod idle;
mod lobby;
mod modules;
mod origin;
mod request;
mod tenants;

use std::sync::Arc;

use anyhow::{Result, ensure};
use counts::Counters;
pub use counts::SiteCounts;
use farspan_config::{HostUse, RouteSource};
use farspan_flow::Account;
use farspan_model::NameRoutes;
use farspan_shield::Sentry;
use farspan_transport::Dialer;
use farspan_transport::acme::Acme;
use farspan_transport::tls::Originator;
use farspan_wire::location::PrefixMap;
use files::Folder;
pub(crate) use lobby::Lobby;
use modules::Modules;
use origin::Origin;
pub(crate) use tenants::Tenants;
use tokio::task::JoinSet;

use crate::publish::Publisher;
use crate::route::WayOut;
use crate::service::{Workshop, originator};
use crate::targets::Targets;

pub(crate) struct Site {
    service: Arc<farspan_config::Service>,
    plan: Arc<farspan_config::Site>,
    account: Arc<Account>,
    sentry: Arc<Sentry>,
    hosts: NameRoutes<HostUse>,
    routes: PrefixMap<Source>,
    /// Those of the routes, in the file's order.
    origins: Vec<Arc<Origin>>,
    modules: Modules,
    counters: Arc<Counters>,
    tenants: Arc<Tenants>,
    publisher: Arc<Publisher>,
    dialer: Arc<Dialer>,
    acme: Arc<Acme>,
}

enum Source {
    Files(Arc<Folder>),
    Origin { origin: Arc<Origin>, strips_path: bool },
}

/// What a site's plan names on this machine.
#[derive(Default)]
pub(crate) struct SiteMaterials {
    /// For each of the plan's origins.
    originators: Vec<Option<Originator>>,
    modules: Modules,
}

impl SiteMaterials {
    pub fn load(plan: &farspan_config::Site) -> Result<Self> {
        for route in &plan.routes {
            if let RouteSource::Files(files) = &route.source {
                ensure!(files.root.is_dir(), "{} is not a folder", files.root.display());
            }
        }
        Ok(Self {
            originators: plan.origins().map(|it| originator(it)).collect::<Result<_>>()?,
            modules: Modules::load(&plan.modules)?,
        })
    }
}

impl Site {
    /// It takes over the counts and rates of `earlier`, and the pool of each route that stays.
    pub fn new(
        service: &Arc<farspan_config::Service>,
        plan: &Arc<farspan_config::Site>,
        (account, sentry, way_out): (&Arc<Account>, &Arc<Sentry>, &WayOut),
        SiteMaterials { originators, mut modules }: SiteMaterials,
        workshop: &Workshop<'_>,
        earlier: Option<&Self>,
    ) -> Self {
        let mut originators = originators.into_iter();
        let route = |route: &farspan_config::Route| {
            let source = match &route.source {
                RouteSource::Files(files) => Source::Files(Folder::new(files).into()),
                RouteSource::Origin { targets, http, timeout, strips_path } => {
                    let same = earlier.and_then(|it| it.routes.get(&route.path)?.origin());
                    let targets = Targets::new(
                        service,
                        targets,
                        account,
                        way_out,
                        originators.next().flatten(),
                        same.map(|it| &*it.targets),
                    );
                    let origin = Origin::new(targets.into(), *http, Some(*timeout)).into();
                    Source::Origin { origin, strips_path: *strips_path }
                }
            };
            (route.path.clone(), source)
        };
        let routes: PrefixMap<_> = plan.routes.iter().map(route).collect();
        let origins = plan.routes.iter().filter_map(|it| routes.get(&it.path)?.origin());
        earlier.inspect(|earlier| modules.inherit(&earlier.modules));
        Self {
            hosts: plan.host_uses(),
            origins: origins.cloned().collect(),
            routes,
            service: service.clone(),
            plan: plan.clone(),
            account: account.clone(),
            sentry: sentry.clone(),
            modules,
            counters: earlier.map(|it| it.counters.clone()).unwrap_or_default(),
            tenants: workshop.tenants.clone(),
            publisher: workshop.publisher.clone(),
            dialer: workshop.router.dialer.clone(),
            acme: workshop.acme.clone(),
        }
    }

    pub fn start(&self, upkeep: &mut JoinSet<()>) {
        self.targets().for_each(|targets| targets.start(upkeep));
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

impl Source {
    fn origin(&self) -> Option<&Arc<Origin>> {
        if let Self::Origin { origin, .. } = self { Some(origin) } else { None }
    }
}
