//! A [`Service`] together with the parts that every kind has: its counts and limits, its shield, its
//! certificate and its connector.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_config::ConfigError;
use farspan_flow::{Permit, ServiceState};
use farspan_model::{CloseCode, CloseReason};
use farspan_net::Egress;
use farspan_net::tls::{CertChain, CertResolver, TlsTerminator, system_roots_version};
use farspan_relay::{RelayChain, RelayConfig, RelayHop};
use farspan_shield::ShieldHandle;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tracing::warn;

use crate::config::{CertificateSource, Fingerprint};
use crate::{Connector, NodeContext, Service, ServiceBuilder, ServiceConfig, ServiceContext};

pub struct RunningService {
    pub config: Arc<ServiceConfig>,
    /// It lasts for as long as any service has this name.
    pub state: Arc<ServiceState>,
    pub shield: Arc<ShieldHandle>,
    pub certificate: Option<Arc<CertResolver>>,
    pub terminator: Option<TlsTerminator>,
    pub handler: Arc<dyn Service>,
    connector: Connector,
    inputs: Option<Inputs>,
}

/// A service's settings, and the contents of all that they name on this machine.
pub struct LoadedService {
    pub config: Arc<ServiceConfig>,
    /// The certificate, if it comes from files.
    pub chain: Option<CertChain>,
    pub hops: Vec<RelayHop>,
    builder: ServiceBuilder,
    /// Absent if a file could not be fingerprinted.
    inputs: Option<Inputs>,
}

/// What loading a service has read on this machine.
#[derive(PartialEq)]
struct Inputs {
    files: Vec<Fingerprint>,
    system_roots: u64,
}

impl LoadedService {
    /// What is wrong with the files that a service names is a mistake in the configuration.
    pub fn load(config: &Arc<ServiceConfig>) -> Result<Self, ConfigError> {
        Self::read_files(config)
            .map_err(|error| ConfigError::new(format!("service {}: {error:#}", config.name)))
    }

    fn read_files(config: &Arc<ServiceConfig>) -> Result<Self> {
        for source in &config.source {
            farspan_sys::egress::check_source(source.ip)?;
        }
        // These come first, so a file that changes during the load counts as changed the next time.
        let files = config.definition.fingerprint_files();
        let chain = match config.tls.as_ref().map(|tls| &tls.certificate) {
            Some(CertificateSource::Files { cert, key }) => Some(CertChain::load(cert, key)?),
            _ => None,
        };
        let builder = config.kind_config.clone().load()?;
        let hops = config.through.iter().map(RelayConfig::load).collect::<Result<_>>()?;
        let inputs = files.map(|files| Inputs { files, system_roots: system_roots_version() });
        Ok(Self { config: config.clone(), chain, hops, builder, inputs })
    }

    /// Makes a service that takes no flows yet, and is to replace `previous`.
    pub fn build(
        self,
        node: &NodeContext,
        previous: Option<&RunningService>,
    ) -> Result<RunningService> {
        let Self { config, chain, hops, builder, inputs } = self;
        let mut certificate = None;
        let mut terminator = None;
        if let Some(tls) = &config.tls {
            let resolver = certificate.insert(match &tls.certificate {
                CertificateSource::Files { .. } => CertResolver::new(chain),
                CertificateSource::Acme(names) => node.acme.certificate(names),
            });
            terminator = Some(TlsTerminator::new(resolver.clone(), &tls.alpn)?);
        }
        let state = node.registry.service_state(&config.name);
        let shield = node.shield.handle(&config.name);
        let router = node.router.clone();
        let egress = Arc::new(Egress::new(config.source.clone(), config.mptcp));
        let relays = (!hops.is_empty())
            .then(|| RelayChain::new(hops, router.dialer.clone(), egress.clone(), state.clone()));
        let connector = Connector { router, egress, relays: relays.map(Arc::new) };
        let context = ServiceContext {
            node,
            config: &config,
            state: &state,
            shield: &shield,
            connector: &connector,
            previous,
        };
        let handler = builder(&context).with_context(|| format!("service {}", config.name))?;
        Ok(RunningService {
            config,
            state,
            shield,
            certificate,
            terminator,
            handler,
            connector,
            inputs,
        })
    }
}

impl RunningService {
    pub fn downcast_ref<T: Service>(&self) -> Option<&T> {
        (&*self.handler as &dyn Any).downcast_ref()
    }

    pub fn downcast<T: Service>(&self) -> Option<Arc<T>> {
        (self.handler.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Whether building `loaded` would yield this same service again. A service that has a fault is
    /// built again in any case, since a reload is how an operator has it tried anew.
    pub fn is_unchanged(&self, loaded: &LoadedService) -> bool {
        let has_certificate = |chain: &CertChain| {
            self.certificate.as_ref().is_some_and(|certificate| {
                certificate.error().is_none()
                    && certificate.current().is_some_and(|current| current.is_same(chain))
            })
        };
        self.config.definition == loaded.config.definition
            && self.inputs.is_some()
            && self.inputs == loaded.inputs
            && loaded.chain.as_ref().is_none_or(has_certificate)
            && self.connector.relays.as_ref().is_none_or(|relays| relays.last_error().is_none())
            && self.handler.is_reusable()
    }

    /// Resolves and checks the service's targets from now on, until the result is dropped.
    pub fn watch_targets(&self) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        self.handler.targets().into_iter().for_each(|targets| targets.start(&mut tasks));
        tasks
    }

    /// See [`Service::admit`].
    pub fn admit(&self, permit: &Permit) -> Result<(), CloseReason> {
        self.handler.admit(permit, &self.state)
    }

    /// Why none of the service's flows can leave, if that is known.
    pub fn egress_error(&self) -> Option<CloseReason> {
        let Connector { router, relays, .. } = &self.connector;
        let exit = self.config.exit.as_ref().filter(|&exit| exit != router.mesh.name());
        exit.and_then(|exit| router.mesh.unreachable_reason(exit))
            .or_else(|| relays.as_ref()?.last_error())
            .or_else(|| self.handler.error())
    }

    /// See [`Service::start`].
    pub fn start(&self, tasks: &mut JoinSet<()>, runtime: &Handle) -> usize {
        let config = &self.config;
        if let Some(CertificateSource::Files { cert, key }) =
            config.tls.as_ref().map(|tls| &tls.certificate)
            && let Some(certificate) = &self.certificate
        {
            certificate.error().inspect(|error| warn!("service {}: {error}", config.name));
            tasks.spawn(certificate.clone().watch_files(cert.clone(), key.clone()));
        }
        if let Some(relays) = &self.connector.relays {
            tasks.spawn_on(relays.clone().keep_warm(), runtime);
        }
        let closed = self.state.set_rules(config.common.clients.clone(), config.common.limits);
        closed + self.handler.clone().start(tasks, runtime)
    }

    /// See [`Service::retire`]. The connections to relays close once their last flow has ended.
    pub fn retire(&self, successor: Option<&Self>, reason: CloseCode) {
        self.connector.relays.iter().for_each(|relays| relays.retire());
        self.handler.retire(successor, reason);
    }
}
