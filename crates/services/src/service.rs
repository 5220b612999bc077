//! What every kind of service has. A [`RunningService`] never changes. A reload makes a new one, which
//! takes over the account of its namesake, and whatever its role keeps.

use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_acme::{AcmeManager, DomainSet};
use farspan_config::{CertificateSource, RelayConfig};
use farspan_flow::{FlowRegistry, Permit, ServiceState};
use farspan_model::{CloseCode, CloseReason, NodeName, Party};
use farspan_net::tls::{CertChain, CertResolver, TlsOriginator, TlsTerminator};
use farspan_net::{Dialer, Egress};
use farspan_postgres::proto::wire::request::PoolRequest;
use farspan_relay::{RelayChain, RelayHop};
use farspan_shield::{Shield, ShieldHandle};
use tokio::task::JoinSet;
use tracing::warn;

use crate::Router;
use crate::login::login_revoked;
use crate::postgres::{PoolUsers, PostgresPools, PostgresService};
use crate::proxy::vpn::{GatewayContext, VpnStatus};
use crate::proxy::{Proxy, UserStore};
use crate::publish::Publisher;
use crate::route::Connector;
use crate::site::{ClaimedHosts, Site, SiteCounts, SiteResources};
use crate::targets::{MemberStatus, Targets};

pub struct RunningService {
    pub config: Arc<farspan_config::ServiceConfig>,
    pub state: Arc<ServiceState>,
    pub(crate) shield: Arc<ShieldHandle>,
    pub certificate: Option<Arc<CertResolver>>,
    pub(crate) terminator: Option<TlsTerminator>,
    pub(crate) kind: ServiceKind,
    connector: Connector,
}

pub(crate) enum ServiceKind {
    Forward(Arc<Targets>),
    Proxy(Box<Proxy>),
    Site(Arc<Site>),
    Postgres(Arc<PostgresService>),
}

/// What a plan names on this machine. Loading it changes nothing.
pub struct ServiceResources {
    pub certified: Option<CertChain>,
    originator: Option<TlsOriginator>,
    keyring: UserStore,
    users: PoolUsers,
    site: SiteResources,
    hops: Vec<RelayHop>,
}

/// What a node makes its services with.
pub(crate) struct NodeContext<'a> {
    pub registry: &'a Arc<FlowRegistry>,
    pub router: &'a Arc<Router>,
    pub shield: &'a Shield,
    pub acme: &'a Arc<AcmeManager>,
    pub claimed_hosts: &'a Arc<ClaimedHosts>,
    pub publisher: &'a Arc<Publisher>,
    pub pools: &'a Arc<PostgresPools>,
    pub gateway: GatewayContext<'a>,
}

impl ServiceResources {
    pub fn load(config: &farspan_config::ServiceConfig) -> Result<Self> {
        let load = || {
            config
                .source
                .iter()
                .try_for_each(|source| farspan_sys::egress::check_source(source.ip))?;
            let certified = match config.tls.as_ref().map(|tls| &tls.certificate) {
                Some(CertificateSource::Files { cert, key }) => Some(CertChain::load(cert, key)?),
                _ => None,
            };
            let (originator, keyring) = match &config.kind {
                farspan_config::KindConfig::Forward(forward) => {
                    (originator(forward)?, UserStore::default())
                }
                farspan_config::KindConfig::Site(_) | farspan_config::KindConfig::Postgres(_) => {
                    Default::default()
                }
                farspan_config::KindConfig::Proxy(proxy) => (None, UserStore::load(&proxy.users)?),
            };
            anyhow::Ok(Self {
                certified,
                originator,
                keyring,
                users: config
                    .postgres()
                    .map(|it| PoolUsers::load(it))
                    .transpose()?
                    .unwrap_or_default(),
                site: config.site().map(SiteResources::load).transpose()?.unwrap_or_default(),
                hops: config.through.iter().map(relay_hop).collect::<Result<_>>()?,
            })
        };
        load().with_context(|| format!("service {}", config.name))
    }
}

impl RunningService {
    /// A service that takes no flows yet. `earlier` is the one that it is to replace.
    pub(crate) fn new(
        config: farspan_config::ServiceConfig,
        materials: ServiceResources,
        workshop: &NodeContext<'_>,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let config = Arc::new(config);
        let mut certificate = None;
        let mut terminator = None;
        if let Some(tls) = &config.tls {
            let certificate = certificate.insert(match &tls.certificate {
                CertificateSource::Files { .. } => CertResolver::new(materials.certified),
                CertificateSource::Acme(names) => workshop.acme.certificate(names),
            });
            terminator = Some(match config.kind {
                farspan_config::KindConfig::Forward(_) => {
                    TlsTerminator::new(certificate.clone(), &tls.alpn)?
                }
                farspan_config::KindConfig::Postgres(_) => {
                    TlsTerminator::new(certificate.clone(), &["postgresql"])?
                }
                farspan_config::KindConfig::Proxy(_) | farspan_config::KindConfig::Site(_) => {
                    TlsTerminator::new(certificate.clone(), &["h2", "http/1.1"])?
                }
            });
        }
        let state = workshop.registry.service_state(&config.name);
        let router = workshop.router.clone();
        let shield = workshop.shield.handle(&config.name);
        let egress = Arc::new(Egress::new(config.source.clone(), config.mptcp));
        let relays = (!materials.hops.is_empty()).then(|| {
            RelayChain::new(materials.hops, router.dialer.clone(), egress.clone(), state.clone())
        });
        let connector = Connector { router, egress, relays: relays.map(Arc::new) };
        let kind = match &config.kind {
            farspan_config::KindConfig::Forward(own) => {
                let previous = previous.and_then(Self::forward).map(|it| &**it);
                ServiceKind::Forward(
                    Targets::new(&config, own, &state, &connector, materials.originator, previous)
                        .into(),
                )
            }
            farspan_config::KindConfig::Proxy(own) => ServiceKind::Proxy(
                Proxy::new(
                    &config,
                    own,
                    (&state, &shield),
                    &connector,
                    materials.keyring,
                    &workshop.gateway,
                    previous.and_then(Self::proxy),
                )
                .with_context(|| format!("service {}", config.name))?
                .into(),
            ),
            farspan_config::KindConfig::Postgres(own) => {
                let previous = previous.and_then(Self::postgres).map(|it| &**it);
                let targets = Targets::new(
                    &config,
                    &own.target,
                    &state,
                    &connector,
                    None,
                    previous.map(|it| &*it.targets),
                );
                ServiceKind::Postgres(
                    PostgresService::new(own, targets, materials.users, workshop.pools, previous)
                        .into(),
                )
            }
            farspan_config::KindConfig::Site(own) => {
                let previous = previous.and_then(Self::site).map(|it| &**it);
                let parts = (&state, &shield, &connector);
                ServiceKind::Site(
                    Site::new(&config, own, parts, materials.site, workshop, previous).into(),
                )
            }
        };
        Ok(Self { config, state, shield, certificate, terminator, kind, connector })
    }

    pub fn members(&self) -> Vec<MemberStatus> {
        self.targets().flat_map(|targets| targets.members()).collect()
    }

    pub fn site_counts(&self) -> Option<SiteCounts> {
        self.site().map(|site| site.counts())
    }

    pub fn vpn_status(&self) -> Option<VpnStatus> {
        Some(self.proxy()?.gateway()?.status())
    }

    /// What keeps all of its flows from leaving, if that is known.
    pub fn egress_error(&self) -> Option<CloseReason> {
        let Connector { router, relays, .. } = &self.connector;
        let of_exit = self
            .proxy()
            .and(self.config.exits().find(|&exit| exit != router.mesh.name()))
            .and_then(|exit| router.mesh.unreachable_reason(exit));
        of_exit
            .or_else(|| relays.as_ref()?.last_error())
            .or_else(|| self.postgres()?.last_error())
            .or_else(|| self.proxy()?.gateway()?.last_error())
    }

    /// What is wrong with its logins to a database, if it has any. `ask` tries one on another node.
    pub async fn check_logins(
        &self,
        ask: impl AsyncFn(&NodeName, PoolRequest) -> Result<(), String>,
    ) -> Vec<String> {
        match self.postgres() {
            Some(postgres) => postgres.check_logins(ask).await,
            None => Vec::new(),
        }
    }

    /// For a worker that drains: closes the flows that `plan`, a namesake's, forbids. Returns how many.
    pub fn enforce(&self, config: &farspan_config::ServiceConfig) -> Result<usize> {
        match (&self.kind, &config.kind) {
            (ServiceKind::Proxy(proxy), farspan_config::KindConfig::Proxy(own)) => {
                Ok(proxy.enforce_rules(own, UserStore::load(&own.users)?))
            }
            (ServiceKind::Postgres(postgres), farspan_config::KindConfig::Postgres(own)) => {
                Ok(postgres.revoke_sessions(&PoolUsers::load(own)?))
            }
            (ServiceKind::Site(site), farspan_config::KindConfig::Site(own)) => {
                site.enforce_auth(own)
            }
            _ => Ok(self.close_user_flows()),
        }
    }

    /// For a proxy or a site that the file has lost: closes its users' flows, and returns how many.
    pub fn close_user_flows(&self) -> usize {
        match self.kind {
            ServiceKind::Proxy(_) | ServiceKind::Site(_) => {
                self.state.close_flows(|record| record.user.is_some().then(login_revoked))
            }
            ServiceKind::Forward(_) | ServiceKind::Postgres(_) => 0,
        }
    }

    pub(crate) fn forward(&self) -> Option<&Arc<Targets>> {
        if let ServiceKind::Forward(forward) = &self.kind { Some(forward) } else { None }
    }

    pub(crate) fn proxy(&self) -> Option<&Proxy> {
        if let ServiceKind::Proxy(proxy) = &self.kind { Some(proxy) } else { None }
    }

    pub(crate) fn site(&self) -> Option<&Arc<Site>> {
        if let ServiceKind::Site(site) = &self.kind { Some(site) } else { None }
    }

    fn postgres(&self) -> Option<&Arc<PostgresService>> {
        if let ServiceKind::Postgres(postgres) = &self.kind { Some(postgres) } else { None }
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = &Arc<Targets>> {
        self.forward()
            .into_iter()
            .chain(self.postgres().map(|it| &it.targets))
            .chain(self.site().into_iter().flat_map(|site| site.targets()))
    }

    /// Judges a new connection. HTTP and PostgreSQL leave `limits` until they can tell the client why.
    pub(crate) fn admit(&self, permit: &Permit) -> Result<(), CloseReason> {
        let client = permit.record().client.ip();
        let trusted = self.config.site().and_then(|site| site.trust_forwarded.as_ref());
        match self.kind {
            // Each request is judged by the client that it names.
            _ if trusted.is_some_and(|trusted| trusted.allows(client)) => Ok(()),
            ServiceKind::Forward(_) => permit.admit(),
            ServiceKind::Proxy(_) | ServiceKind::Site(_) | ServiceKind::Postgres(_) => self
                .state
                .allows(client)
                .then_some(())
                .ok_or(CloseReason::new(CloseCode::Denied, Party::Node)),
        }
    }

    pub(crate) fn acme_names(&self) -> Option<&DomainSet> {
        match &self.config.tls.as_ref()?.certificate {
            CertificateSource::Acme(names) => Some(names),
            CertificateSource::Files { .. } => None,
        }
    }

    /// Puts the plan in force, and adds to `upkeep` what must run meanwhile. Returns how many open
    /// flows it forbade.
    pub(crate) fn start(&self, tasks: &mut JoinSet<()>, core: &tokio::runtime::Handle) -> usize {
        let config = &self.config;
        if let (Some(CertificateSource::Files { cert, key }), Some(certificate)) =
            (config.tls.as_ref().map(|tls| &tls.certificate), &self.certificate)
        {
            certificate.error().inspect(|trouble| warn!("service {}: {trouble}", config.name));
            tasks.spawn(certificate.clone().watch_files(cert.clone(), key.clone()));
        }
        if let Some(relays) = &self.connector.relays {
            tasks.spawn_on(relays.clone().keep_warm(), core);
        }
        let closed = self.state.set_rules(config.common.clients.clone(), config.common.limits);
        match &self.kind {
            ServiceKind::Forward(targets) => targets.start(tasks),
            ServiceKind::Site(site) => {
                site.start(tasks);
                return closed + site.activate_auth();
            }
            ServiceKind::Postgres(postgres) => return closed + postgres.start(tasks, core),
            ServiceKind::Proxy(proxy) => return closed + proxy.start(),
        }
        closed
    }

    /// Has the connections that carry many flows close once those have ended, but for those that
    /// `successor` goes on with.
    pub(crate) fn retire(&self, successor: Option<&Self>, reason: CloseCode) {
        self.connector.relays.iter().for_each(|relays| relays.retire());
        self.site().inspect(|site| site.retire());
        self.proxy().inspect(|proxy| proxy.retire(successor.and_then(Self::proxy), reason));
    }
}

/// The relays of `plan`, for a command that runs no node.
pub fn relays(
    config: &farspan_config::ServiceConfig,
    dialer: &Arc<Dialer>,
    account: Arc<ServiceState>,
) -> Result<RelayChain> {
    let egress = Egress::new(config.source.clone(), config.mptcp);
    Ok(RelayChain::new(
        ServiceResources::load(config)?.hops,
        dialer.clone(),
        egress.into(),
        account,
    ))
}

pub(crate) fn originator(config: &farspan_config::ForwardConfig) -> Result<Option<TlsOriginator>> {
    config
        .target_tls
        .as_ref()
        .map(|tls| TlsOriginator::new(tls.ca.as_ref(), &[]))
        .transpose()
        .context("`target_tls`")
}

pub(crate) fn relay_hop(
    RelayConfig { name, url, secret, http, ca }: &RelayConfig,
) -> Result<RelayHop> {
    let secret = secret
        .as_ref()
        .map(|secret| secret.reveal(&format!("`secret` in [relay.{name}]"), str::parse::<String>))
        .transpose()?;
    RelayHop::new(name, url, secret.as_deref(), *http, ca.as_ref())
        .with_context(|| format!("relay {name}"))
}
