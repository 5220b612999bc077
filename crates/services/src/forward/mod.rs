//! `[[forward]]`: every flow that arrives goes to one of a pool of targets. A [`Forward`] never
//! changes. A reload makes a new one, which takes over the account and the pool of its namesake.

mod auto;
mod checks;
mod pool;
mod relay;

use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_config::CertificateSource;
use farspan_flow::{Account, Ledger};
use farspan_model::Host;
use farspan_transport::Egress;
use farspan_transport::acme::{Acme, Names};
use farspan_transport::tls::{Certificate, Certified, Originator, Terminator};
pub use pool::MemberStatus;
use pool::Pool;
pub(crate) use relay::Guest;
use tokio::task::JoinSet;
use tracing::warn;

use crate::Router;

pub struct Forward {
    pub plan: farspan_config::Forward,
    pub account: Arc<Account>,
    pub certificate: Option<Arc<Certificate>>,
    pub(crate) terminator: Option<Terminator>,
    originator: Option<Originator>,
    egress: Egress,
    pool: Arc<Pool>,
    router: Arc<Router>,
}

/// What a plan names on this machine. Loading it changes nothing.
pub struct Materials {
    pub certified: Option<Certified>,
    originator: Option<Originator>,
}

impl Materials {
    pub fn load(plan: &farspan_config::Forward) -> Result<Self> {
        let load = || {
            plan.source
                .iter()
                .try_for_each(|source| farspan_sys::egress::check_source(source.ip))?;
            let certified = match plan.tls.as_ref().map(|tls| &tls.certificate) {
                Some(CertificateSource::Files { cert, key }) => Some(Certified::load(cert, key)?),
                _ => None,
            };
            let originator = plan
                .target_tls
                .as_ref()
                .map(|tls| Originator::new(tls.ca.as_deref()))
                .transpose()?;
            anyhow::Ok(Self { certified, originator })
        };
        load().with_context(|| format!("service {}", plan.name))
    }
}

impl Forward {
    /// A service that takes no flows yet. `earlier` is the one that it is to replace.
    pub fn new(
        plan: farspan_config::Forward,
        materials: Materials,
        ledger: &Arc<Ledger>,
        router: Arc<Router>,
        acme: &Acme,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let (mut certificate, mut terminator) = (None, None);
        if let Some(tls) = &plan.tls {
            let certificate = certificate.insert(match &tls.certificate {
                CertificateSource::Files { .. } => Certificate::new(materials.certified),
                CertificateSource::Acme(names) => acme.certificate(names),
            });
            terminator = Some(Terminator::new(certificate.clone(), &tls.alpn)?);
        }
        Ok(Self {
            account: ledger.account(&plan.name),
            certificate,
            terminator,
            originator: materials.originator,
            egress: Egress::new(plan.source.clone(), plan.mptcp),
            pool: earlier.map(|earlier| earlier.pool.clone()).unwrap_or_default(),
            router,
            plan,
        })
    }

    pub fn members(&self) -> Vec<MemberStatus> {
        self.pool.status(|target| self.router.obstacle(target))
    }

    pub(crate) fn acme_names(&self) -> Option<&Names> {
        match &self.plan.tls.as_ref()?.certificate {
            CertificateSource::Acme(names) => Some(names),
            CertificateSource::Files { .. } => None,
        }
    }

    /// Puts the plan in force, and adds to `upkeep` what must run meanwhile. Returns how many open
    /// flows it forbade.
    pub(crate) fn start(self: &Arc<Self>, upkeep: &mut JoinSet<()>) -> usize {
        let plan = &self.plan;
        let local = plan
            .to
            .iter()
            .map(|member| &member.target.first)
            .filter(|target| self.router.exit_of(target).is_none());
        let names = local.filter_map(|target| match &target.authority()?.host {
            Host::Name(name) => Some(name.clone()),
            Host::Ip(_) => None,
        });
        for name in self.pool.configure(plan, self.router.mesh.name(), names.collect()) {
            upkeep.spawn(self.pool.clone().follow(name, self.router.dialer.clone()));
        }
        if plan.to.iter().any(|member| member.is_auto) {
            upkeep.spawn(self.clone().time_exits_for_ever());
        }
        if let Some(health) = &plan.health {
            upkeep.spawn(self.clone().check_for_ever(health.clone()));
        }
        if let (Some(CertificateSource::Files { cert, key }), Some(certificate)) =
            (plan.tls.as_ref().map(|tls| &tls.certificate), &self.certificate)
        {
            certificate.trouble().inspect(|trouble| warn!("service {}: {trouble}", plan.name));
            upkeep.spawn(certificate.clone().follow(cert.clone(), key.clone()));
        }
        self.account.set_rules(plan.common.clients.clone(), plan.common.limits)
    }
}
