//! `[[site]]`: a web server and reverse proxy.
//!
//! A connection belongs to its listener, and `frontend.rs` gives each of its requests to the site
//! that has the request's host. There the request passes the layers that `handler.rs` lists, and is
//! answered by a module, from files or by an origin.

mod admission;
mod allowed_hosts;
mod claimed_hosts;
mod config;
mod cookies;
mod counts;
mod files;
mod frontend;
mod handler;
mod local_reply;
mod modules;
mod origin;
pub mod proto;
mod request;
mod response;
#[cfg(test)]
mod testing;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use claimed_hosts::ClaimedHosts;
use config::{RouteAction, RouteConfig, SiteConfig};
use counts::SiteCounters;
pub use counts::SiteCounts;
use farspan_acme::AcmeManager;
use farspan_config::reader::{self, Value};
use farspan_flow::{Permit, ServiceState};
use farspan_http::proto::path::PrefixMap;
use farspan_model::{CloseCode, CloseReason, NameRoutes, Party};
use farspan_net::Dialer;
use farspan_net::tls::TlsOriginator;
use farspan_service::config::{HostUse, ParseContext};
use farspan_service::login::close_user_flows;
use farspan_service::targets::Targets;
use farspan_service::{
    AcceptedQuic, AcceptedTcp, ConnectionGuard, KindConfig, ListenerState, NodeContext,
    PublishedNames, RunningService, Service, ServiceBuilder, ServiceConfig, ServiceContext,
    ServiceKind,
};
use farspan_shield::ShieldHandle;
use files::StaticDir;
use frontend::SiteFrontend;
use modules::Modules;
use origin::Origin;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

/// The limit for one client, which may be a whole office or a proxy.
const MAX_CONNECTIONS: usize = 16_384;

/// `[[site]]`.
pub struct SiteKind;

pub struct Site {
    service: Arc<ServiceConfig>,
    config: Arc<SiteConfig>,
    state: Arc<ServiceState>,
    shield: Arc<ShieldHandle>,
    hosts: NameRoutes<HostUse>,
    routes: PrefixMap<RouteHandler>,
    /// The origins of the routes, in the order of the file.
    origins: Vec<Arc<Origin>>,
    modules: Modules,
    counters: Arc<SiteCounters>,
    claimed_hosts: Arc<ClaimedHosts>,
    published_names: Arc<dyn PublishedNames>,
    dialer: Arc<Dialer>,
    acme: Arc<AcmeManager>,
}

enum RouteHandler {
    Files(Arc<StaticDir>),
    Origin { origin: Arc<Origin>, strips_path: bool },
}

impl ServiceKind for SiteKind {
    fn key(&self) -> &'static str {
        "site"
    }

    fn parse(
        &self,
        table: Value<'_>,
        context: &mut ParseContext<'_>,
    ) -> reader::Result<ServiceConfig> {
        config::parse(table, context)
    }

    fn on_commit(&self, node: &NodeContext, services: &[Arc<RunningService>]) {
        ClaimedHosts::of(node).set(services);
    }

    fn retire(&self, node: &NodeContext) {
        ClaimedHosts::of(node).retire();
    }
}

impl KindConfig for SiteConfig {
    fn load(self: Arc<Self>) -> Result<ServiceBuilder> {
        for route in &self.routes {
            if let RouteAction::Files(files) = &route.action {
                ensure!(files.root.is_dir(), "{} is not a folder", files.root.display());
            }
        }
        let tls_connectors =
            self.origins().map(|targets| targets.load_tls()).collect::<Result<_>>()?;
        let modules = Modules::load(&self.modules)?;
        Ok(Box::new(move |context| {
            Ok(Arc::new(Site::new(context, &self, tls_connectors, modules)))
        }))
    }

    fn describe(&self, service: &ServiceConfig, addresses: &str) -> String {
        format!("is a site on {addresses}{}", if service.tls.is_some() { ", with TLS" } else { "" })
    }

    fn check_among(
        &self,
        table: Value<'_>,
        service: &ServiceConfig,
        all: &[Arc<ServiceConfig>],
    ) -> reader::Result<()> {
        config::check_shared_ports(table, service, self, all)
    }
}

impl Service for Site {
    /// Behind a proxy in `trust_forwarded`, each request is checked against the client that it names.
    fn admit(&self, permit: &Permit, state: &ServiceState) -> Result<(), CloseReason> {
        let sender = permit.record().client.ip();
        let is_trusted =
            self.config.trust_forwarded.as_ref().is_some_and(|proxies| proxies.allows(sender));
        (is_trusted || state.allows(sender)).then_some(()).ok_or(CloseCode::Denied.by(Party::Node))
    }

    fn reserve_connection(
        &self,
        client: IpAddr,
        listener: &ListenerState,
    ) -> Result<ConnectionGuard, CloseReason> {
        listener.connections.admit(client, MAX_CONNECTIONS, &self.state)
    }

    fn accept_tcp(self: Arc<Self>, permit: Permit, accepted: AcceptedTcp<'_>) {
        accepted.serve_http(permit, SiteFrontend::for_tcp);
    }

    fn accept_quic(self: Arc<Self>, accepted: AcceptedQuic<'_>) {
        accepted.serve_http(SiteFrontend::new);
    }

    fn targets(&self) -> Vec<&Arc<Targets>> {
        self.origins.iter().map(|origin| &origin.targets).collect()
    }

    fn start(self: Arc<Self>, _tasks: &mut JoinSet<()>, _runtime: &Handle) -> usize {
        self.activate_auth()
    }

    fn is_reusable(&self) -> bool {
        let mut handlers =
            self.config.routes.iter().filter_map(|route| self.routes.get(&route.path));
        handlers.all(|handler| match handler {
            RouteHandler::Files(dir) => dir.hides_current_secrets(),
            RouteHandler::Origin { .. } => true,
        })
    }

    fn enforce(&self, config: Option<&ServiceConfig>) -> Result<usize> {
        match config.and_then(ServiceConfig::downcast::<SiteConfig>) {
            Some(config) => self.enforce_auth(&config),
            None => Ok(close_user_flows(&self.state)),
        }
    }

    /// Closes the idle connections to origins, and keeps no more.
    fn retire(&self, _successor: Option<&RunningService>, _reason: CloseCode) {
        self.origins.iter().for_each(|origin| origin.retire());
    }
}

impl Site {
    /// The site takes over its predecessor's counts and rates, and the pool of each route that stays.
    /// `tls_connectors` has an entry for each of its origins.
    fn new(
        context: &ServiceContext<'_>,
        config: &Arc<SiteConfig>,
        tls_connectors: Vec<Option<TlsOriginator>>,
        mut modules: Modules,
    ) -> Self {
        let previous = context.previous::<Self>();
        let mut originators = tls_connectors.into_iter();
        let route = |route: &RouteConfig| {
            let handler = match &route.action {
                RouteAction::Files(files) => RouteHandler::Files(StaticDir::new(files).into()),
                RouteAction::Origin { targets, http, timeout, strips_path } => {
                    let old = previous.and_then(|site| site.routes.get(&route.path)?.origin());
                    let targets = Targets::new(
                        context,
                        targets,
                        originators.next().flatten(),
                        old.map(|origin| &*origin.targets),
                    );
                    let origin = Origin::new(targets.into(), *http, Some(*timeout)).into();
                    RouteHandler::Origin { origin, strips_path: *strips_path }
                }
            };
            (route.path.clone(), handler)
        };
        let routes: PrefixMap<_> = config.routes.iter().map(route).collect();
        let origins = config.routes.iter().filter_map(|route| routes.get(&route.path)?.origin());
        previous.inspect(|previous| modules.inherit(&previous.modules));
        Self {
            hosts: config.virtual_hosts.uses(),
            origins: origins.cloned().collect(),
            routes,
            service: context.config.clone(),
            config: config.clone(),
            state: context.state.clone(),
            shield: context.shield.clone(),
            modules,
            counters: previous.map(|site| site.counters.clone()).unwrap_or_default(),
            claimed_hosts: ClaimedHosts::of(context.node),
            published_names: context.node.published_names.clone(),
            dialer: context.node.router.dialer.clone(),
            acme: context.node.acme.clone(),
        }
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
