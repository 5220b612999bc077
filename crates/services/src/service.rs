//! What every kind of service has. A [`Service`] never changes. A reload makes a new one, which
//! takes over the account of its namesake, and whatever its role keeps.

use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_config::{CertificateSource, Relay};
use farspan_flow::{Account, Ledger, Permit};
use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_shield::{Sentry, Shield};
use farspan_transport::acme::{Acme, Names};
use farspan_transport::relay::{Hop, Relays};
use farspan_transport::tls::{Certificate, Certified, Originator, Terminator};
use farspan_transport::{Dialer, Egress};
use farspan_wire::postgres::request::Consult;
use tokio::task::JoinSet;
use tracing::warn;

use crate::Router;
use crate::login::withdrawn;
use crate::postgres::{Pools, Postgres, Users};
use crate::proxy::vpn::{Grounds, VpnStatus};
use crate::proxy::{Keyring, Proxy};
use crate::publish::Publisher;
use crate::route::WayOut;
use crate::site::{Site, SiteCounts, SiteMaterials, Tenants};
use crate::targets::{MemberStatus, Targets};

pub struct Service {
    pub plan: Arc<farspan_config::Service>,
    pub account: Arc<Account>,
    pub(crate) sentry: Arc<Sentry>,
    pub certificate: Option<Arc<Certificate>>,
    pub(crate) terminator: Option<Terminator>,
    pub(crate) role: Role,
    way_out: WayOut,
}

pub(crate) enum Role {
    Forward(Arc<Targets>),
    Proxy(Box<Proxy>),
    Site(Arc<Site>),
    Postgres(Arc<Postgres>),
}

/// What a plan names on this machine. Loading it changes nothing.
pub struct Materials {
    pub certified: Option<Certified>,
    originator: Option<Originator>,
    keyring: Keyring,
    users: Users,
    site: SiteMaterials,
    hops: Vec<Hop>,
}

/// What a node makes its services with.
pub(crate) struct Workshop<'a> {
    pub ledger: &'a Arc<Ledger>,
    pub router: &'a Arc<Router>,
    pub shield: &'a Shield,
    pub acme: &'a Arc<Acme>,
    pub tenants: &'a Arc<Tenants>,
    pub publisher: &'a Arc<Publisher>,
    pub pools: &'a Arc<Pools>,
    pub grounds: Grounds<'a>,
}

impl Materials {
    pub fn load(plan: &farspan_config::Service) -> Result<Self> {
        let load = || {
            plan.source
                .iter()
                .try_for_each(|source| farspan_sys::egress::check_source(source.ip))?;
            let certified = match plan.tls.as_ref().map(|tls| &tls.certificate) {
                Some(CertificateSource::Files { cert, key }) => Some(Certified::load(cert, key)?),
                _ => None,
            };
            let (originator, keyring) = match &plan.role {
                farspan_config::Role::Forward(forward) => {
                    (originator(forward)?, Keyring::default())
                }
                farspan_config::Role::Site(_) | farspan_config::Role::Postgres(_) => {
                    Default::default()
                }
                farspan_config::Role::Proxy(proxy) => (None, Keyring::load(&proxy.users)?),
            };
            anyhow::Ok(Self {
                certified,
                originator,
                keyring,
                users: plan.postgres().map(|it| Users::load(it)).transpose()?.unwrap_or_default(),
                site: plan.site().map(SiteMaterials::load).transpose()?.unwrap_or_default(),
                hops: plan.through.iter().map(hop).collect::<Result<_>>()?,
            })
        };
        load().with_context(|| format!("service {}", plan.name))
    }
}

impl Service {
    /// A service that takes no flows yet. `earlier` is the one that it is to replace.
    pub(crate) fn new(
        plan: farspan_config::Service,
        materials: Materials,
        workshop: &Workshop<'_>,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let (plan, mut certificate, mut terminator) = (Arc::new(plan), None, None);
        if let Some(tls) = &plan.tls {
            let certificate = certificate.insert(match &tls.certificate {
                CertificateSource::Files { .. } => Certificate::new(materials.certified),
                CertificateSource::Acme(names) => workshop.acme.certificate(names),
            });
            terminator = Some(match plan.role {
                farspan_config::Role::Forward(_) => {
                    Terminator::new(certificate.clone(), &tls.alpn)?
                }
                farspan_config::Role::Postgres(_) => {
                    Terminator::new(certificate.clone(), &["postgresql"])?
                }
                farspan_config::Role::Proxy(_) | farspan_config::Role::Site(_) => {
                    Terminator::new(certificate.clone(), &["h2", "http/1.1"])?
                }
            });
        }
        let (account, router) = (workshop.ledger.account(&plan.name), workshop.router.clone());
        let sentry = workshop.shield.sentry(&plan.name);
        let egress = Arc::new(Egress::new(plan.source.clone(), plan.mptcp));
        let relays = (!materials.hops.is_empty()).then(|| {
            Relays::new(materials.hops, router.dialer.clone(), egress.clone(), account.clone())
        });
        let way_out = WayOut { router, egress, relays: relays.map(Arc::new) };
        let role = match &plan.role {
            farspan_config::Role::Forward(own) => {
                let earlier = earlier.and_then(Self::forward).map(|it| &**it);
                Role::Forward(
                    Targets::new(&plan, own, &account, &way_out, materials.originator, earlier)
                        .into(),
                )
            }
            farspan_config::Role::Proxy(own) => Role::Proxy(
                Proxy::new(
                    &plan,
                    own,
                    (&account, &sentry),
                    &way_out,
                    materials.keyring,
                    &workshop.grounds,
                    earlier.and_then(Self::proxy),
                )
                .with_context(|| format!("service {}", plan.name))?
                .into(),
            ),
            farspan_config::Role::Postgres(own) => {
                let earlier = earlier.and_then(Self::postgres).map(|it| &**it);
                let targets = Targets::new(
                    &plan,
                    &own.target,
                    &account,
                    &way_out,
                    None,
                    earlier.map(|it| &*it.targets),
                );
                Role::Postgres(
                    Postgres::new(own, targets, materials.users, workshop.pools, earlier).into(),
                )
            }
            farspan_config::Role::Site(own) => {
                let (earlier, parts) =
                    (earlier.and_then(Self::site).map(|it| &**it), (&account, &sentry, &way_out));
                Role::Site(Site::new(&plan, own, parts, materials.site, workshop, earlier).into())
            }
        };
        Ok(Self { plan, account, sentry, certificate, terminator, role, way_out })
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
    pub fn obstacle(&self) -> Option<Ending> {
        let WayOut { router, relays, .. } = &self.way_out;
        let of_exit = self
            .proxy()
            .and(self.plan.exits().find(|&exit| exit != router.mesh.name()))
            .and_then(|exit| router.mesh.obstacle(exit));
        of_exit
            .or_else(|| relays.as_ref()?.trouble())
            .or_else(|| self.postgres()?.trouble())
            .or_else(|| self.proxy()?.gateway()?.trouble())
    }

    /// What is wrong with its logins to a database, if it has any. `ask` tries one on another node.
    pub async fn prove(
        &self,
        ask: impl AsyncFn(&NodeName, Consult) -> Result<(), String>,
    ) -> Vec<String> {
        match self.postgres() {
            Some(postgres) => postgres.prove(ask).await,
            None => Vec::new(),
        }
    }

    /// For a worker that drains: closes the flows that `plan`, a namesake's, forbids. Returns how many.
    pub fn enforce(&self, plan: &farspan_config::Service) -> Result<usize> {
        match (&self.role, &plan.role) {
            (Role::Proxy(proxy), farspan_config::Role::Proxy(own)) => {
                Ok(proxy.enforce(own, Keyring::load(&own.users)?))
            }
            (Role::Postgres(postgres), farspan_config::Role::Postgres(own)) => {
                Ok(postgres.enforce(&Users::load(own)?))
            }
            (Role::Site(site), farspan_config::Role::Site(own)) => site.enforce(own),
            _ => Ok(self.withdraw_users()),
        }
    }

    /// For a proxy or a site that the file has lost: closes its users' flows, and returns how many.
    pub fn withdraw_users(&self) -> usize {
        match self.role {
            Role::Proxy(_) | Role::Site(_) => {
                self.account.close_flows(|record| record.user.is_some().then(withdrawn))
            }
            Role::Forward(_) | Role::Postgres(_) => 0,
        }
    }

    pub(crate) fn forward(&self) -> Option<&Arc<Targets>> {
        if let Role::Forward(forward) = &self.role { Some(forward) } else { None }
    }

    pub(crate) fn proxy(&self) -> Option<&Proxy> {
        if let Role::Proxy(proxy) = &self.role { Some(proxy) } else { None }
    }

    pub(crate) fn site(&self) -> Option<&Arc<Site>> {
        if let Role::Site(site) = &self.role { Some(site) } else { None }
    }

    fn postgres(&self) -> Option<&Arc<Postgres>> {
        if let Role::Postgres(postgres) = &self.role { Some(postgres) } else { None }
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = &Arc<Targets>> {
        self.forward()
            .into_iter()
            .chain(self.postgres().map(|it| &it.targets))
            .chain(self.site().into_iter().flat_map(|site| site.targets()))
    }

    /// Judges a new connection. HTTP and PostgreSQL leave `limits` until they can tell the client why.
    pub(crate) fn admit(&self, permit: &Permit) -> Result<(), Ending> {
        let client = permit.record().client.ip();
        let trusted = self.plan.site().and_then(|site| site.trust_forwarded.as_ref());
        match self.role {
            // Each request is judged by the client that it names.
            _ if trusted.is_some_and(|trusted| trusted.admits(client)) => Ok(()),
            Role::Forward(_) => permit.admit(),
            Role::Proxy(_) | Role::Site(_) | Role::Postgres(_) => self
                .account
                .admits(client)
                .then_some(())
                .ok_or(Ending::new(Reason::Denied, Party::Node)),
        }
    }

    pub(crate) fn acme_names(&self) -> Option<&Names> {
        match &self.plan.tls.as_ref()?.certificate {
            CertificateSource::Acme(names) => Some(names),
            CertificateSource::Files { .. } => None,
        }
    }

    /// Puts the plan in force, and adds to `upkeep` what must run meanwhile. Returns how many open
    /// flows it forbade.
    pub(crate) fn start(&self, upkeep: &mut JoinSet<()>, core: &tokio::runtime::Handle) -> usize {
        let plan = &self.plan;
        if let (Some(CertificateSource::Files { cert, key }), Some(certificate)) =
            (plan.tls.as_ref().map(|tls| &tls.certificate), &self.certificate)
        {
            certificate.trouble().inspect(|trouble| warn!("service {}: {trouble}", plan.name));
            upkeep.spawn(certificate.clone().follow(cert.clone(), key.clone()));
        }
        if let Some(relays) = &self.way_out.relays {
            upkeep.spawn_on(relays.clone().keep_warm(), core);
        }
        let closed = self.account.set_rules(plan.common.clients.clone(), plan.common.limits);
        match &self.role {
            Role::Forward(targets) => targets.start(upkeep),
            Role::Site(site) => {
                site.start(upkeep);
                return closed + site.start_logins();
            }
            Role::Postgres(postgres) => return closed + postgres.start(upkeep, core),
            Role::Proxy(proxy) => return closed + proxy.start(),
        }
        closed
    }

    /// Has the connections that carry many flows close once those have ended, but for those that
    /// `successor` goes on with.
    pub(crate) fn retire(&self, successor: Option<&Self>, reason: Reason) {
        self.way_out.relays.iter().for_each(|relays| relays.retire());
        self.site().inspect(|site| site.retire());
        self.proxy().inspect(|proxy| proxy.retire(successor.and_then(Self::proxy), reason));
    }
}

/// The relays of `plan`, for a command that runs no node.
pub fn relays(
    plan: &farspan_config::Service,
    dialer: &Arc<Dialer>,
    account: Arc<Account>,
) -> Result<Relays> {
    let egress = Egress::new(plan.source.clone(), plan.mptcp);
    Ok(Relays::new(Materials::load(plan)?.hops, dialer.clone(), egress.into(), account))
}

pub(crate) fn originator(plan: &farspan_config::Forward) -> Result<Option<Originator>> {
    plan.target_tls
        .as_ref()
        .map(|tls| Originator::new(tls.ca.as_ref(), &[]))
        .transpose()
        .context("`target_tls`")
}

pub(crate) fn hop(Relay { name, url, secret, http, ca }: &Relay) -> Result<Hop> {
    let secret = secret
        .as_ref()
        .map(|secret| secret.reveal(&format!("`secret` in [relay.{name}]"), str::parse::<String>))
        .transpose()?;
    Hop::new(name, url, secret.as_deref(), *http, ca.as_ref())
        .with_context(|| format!("relay {name}"))
}
