//! The services that a node runs, changed all at once or not at all. [`ServiceSet::prepare`] does
//! whatever can fail, and [`ServiceSet::commit`] nothing that can.
//!
//! A service that has not changed is not touched, so its TLS tickets, its connections to relays and its
//! idle connections to targets live on.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farspan_acme::{AcmeManager, AcmeSettings};
use farspan_flow::FlowRegistry;
use farspan_model::{CloseCode, Protocol, WithPortRange};
use farspan_net::HANDSHAKE_TIMEOUT;
use farspan_service::{
    Exit, LoadedService, NodeContext, Router, RunningService, ServiceConfig, UdpHandover,
};
use farspan_shield::Shield;
use tokio::task::JoinSet;

use crate::acme::{AcmePeers, AcmeValidations, HTTP_PORT};
use crate::kinds::KINDS;
use crate::listener::{ListenerContext, ListenerSet, PreparedListeners};
use crate::publish::Publisher;

/// How long a worker that has been replaced keeps its sockets: for replies that are under way, and
/// for attached commands and claims to move to its successor.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct ServiceSet {
    pub node: NodeContext,
    pub publisher: Arc<Publisher>,
    pub listeners: ListenerSet,
    acme_peers: Arc<AcmePeers>,
    validations: Arc<AcmeValidations>,
    /// In the order in which they were desired.
    running: Vec<Arc<RunningService>>,
    entries: HashMap<Arc<str>, ServiceEntry>,
}

/// One service that should run.
#[derive(Clone, Copy)]
pub(crate) struct DesiredService<'a> {
    pub config: &'a Arc<ServiceConfig>,
    /// Whether its files are to be read and its targets resolved again, even if its settings are the same.
    pub is_reloaded: bool,
}

/// A change that is ready. Dropping it changes nothing.
pub(crate) struct PreparedServices {
    /// A service that is unchanged is the running one itself.
    services: Vec<Arc<RunningService>>,
    reloaded: HashSet<Arc<str>>,
    listeners: PreparedListeners,
}

/// The parts of a node that exist before its services.
pub(crate) struct NodeParts<'a> {
    pub registry: &'a Arc<FlowRegistry>,
    pub router: &'a Arc<Router>,
    pub exit: &'a Arc<Exit>,
    pub shield: &'a Arc<Shield>,
    pub state_dir: &'a Path,
}

/// How a desired service compares with what runs.
enum Comparison {
    Unchanged(Arc<RunningService>),
    Changed(LoadedService),
}

struct ServiceEntry {
    service: Arc<RunningService>,
    /// With the ports that the kernel chose.
    addresses: Vec<WithPortRange<SocketAddr>>,
    tasks: JoinSet<()>,
    /// These resolve and check the targets. What they learn is kept in the pools.
    target_tasks: JoinSet<()>,
}

impl ServiceSet {
    pub fn new(parts: NodeParts<'_>, context: ListenerContext) -> Self {
        let NodeParts { registry, router, exit, shield, state_dir } = parts;
        let acme_peers = Arc::new(AcmePeers::new(router.clone()));
        let peers = acme_peers.clone();
        let acme = Arc::new(AcmeManager::new(
            state_dir,
            Box::new(move |name| Box::pin(peers.clone().query(name.into()))),
        ));
        acme_peers.serve(Arc::downgrade(&acme));
        let validations =
            AcmeValidations::start(&acme, &acme_peers, shield, &context.binder, &registry.budget);
        let publisher = Publisher::new(&router.mesh);
        let node = NodeContext {
            registry: registry.clone(),
            router: router.clone(),
            exit: exit.clone(),
            shield: shield.clone(),
            acme: acme.clone(),
            published_names: publisher.clone(),
            runtimes: context.runtimes.clone(),
            state_dir: state_dir.into(),
            is_taking_over: !context.workers.predecessors.is_empty(),
            extensions: Default::default(),
        };
        KINDS.iter().for_each(|kind| kind.init(&node));
        Self {
            node,
            publisher,
            listeners: ListenerSet::new(context, acme, state_dir.join("quic.key")),
            acme_peers,
            validations,
            running: Vec::new(),
            entries: HashMap::new(),
        }
    }

    pub fn all(&self) -> &[Arc<RunningService>] {
        &self.running
    }

    pub fn get(&self, name: &str) -> Option<&Arc<RunningService>> {
        self.entries.get(name).map(|entry| &entry.service)
    }

    /// Where the service called `name` listens.
    pub fn addresses(&self, name: &str) -> &[WithPortRange<SocketAddr>] {
        self.entries.get(name).map_or(&[], |entry| &entry.addresses)
    }

    /// Each service, and where it listens.
    pub fn iter(
        &self,
    ) -> impl Iterator<Item = (&Arc<RunningService>, &[WithPortRange<SocketAddr>])> {
        self.running.iter().map(|service| (service, self.addresses(&service.config.name)))
    }

    /// The running service that has the name and the settings of `config`.
    pub fn find(&self, config: &ServiceConfig) -> Option<&Arc<RunningService>> {
        self.get(&config.name).filter(|running| running.config.definition == config.definition)
    }

    /// Builds the services among `desired` that are new or have changed, and binds their addresses.
    pub fn prepare(&self, desired: &[DesiredService<'_>]) -> Result<PreparedServices> {
        // Building may open a device, so every mistake in a file is found first.
        let comparisons =
            desired.iter().map(|&service| self.compare(service)).collect::<Result<Vec<_>>>()?;
        let build = |comparison| match comparison {
            Comparison::Unchanged(running) => Ok(running),
            Comparison::Changed(loaded) => {
                let previous = self.get(&loaded.config.name).map(Arc::as_ref);
                loaded.build(&self.node, previous).map(Arc::new)
            }
        };
        let services = comparisons.into_iter().map(build).collect::<Result<Vec<_>>>()?;
        let reloaded = desired.iter().filter(|service| service.is_reloaded);
        Ok(PreparedServices {
            reloaded: reloaded.map(|service| service.config.name.clone()).collect(),
            listeners: self.listeners.prepare(&services)?,
            services,
        })
    }

    /// Makes the change, and returns how many open flows the new rules forbade. `udp_flows` are those
    /// that an earlier worker hands over.
    pub async fn commit(
        &mut self,
        prepared: PreparedServices,
        acme: AcmeSettings,
        udp_flows: Vec<UdpHandover>,
    ) -> usize {
        let PreparedServices { services, reloaded, mut listeners } = prepared;
        let mut previous = std::mem::take(&mut self.entries);
        let mut closed = 0;
        for service in &services {
            let name = &service.config.name;
            let mut entry = match previous.remove(name) {
                Some(mut entry) if Arc::ptr_eq(&entry.service, service) => {
                    if reloaded.contains(name) {
                        entry.target_tasks = service.watch_targets();
                        closed += service.handler.recheck_flows();
                    }
                    entry
                }
                replaced => {
                    closed += replaced.map_or(0, |entry| entry.retire(Some(service)));
                    let target_tasks = service.watch_targets();
                    let mut tasks = JoinSet::new();
                    closed += service.start(&mut tasks, self.node.runtimes.next());
                    ServiceEntry {
                        service: service.clone(),
                        addresses: Vec::new(),
                        tasks,
                        target_tasks,
                    }
                }
            };
            entry.addresses = listeners.addresses.remove(name).unwrap_or_default();
            self.entries.insert(name.clone(), entry);
        }
        closed += previous.into_values().map(|entry| entry.retire(None)).sum::<usize>();
        self.running = services;
        self.node.is_taking_over = false;
        KINDS.iter().for_each(|kind| kind.on_commit(&self.node, &self.running));

        let removed = self.listeners.commit(listeners, udp_flows);
        self.publisher.reconcile(self.running.iter(), &self.node.acme);
        // The ports are open by now, for the CA to call.
        self.configure_acme(acme);
        removed.close(CloseCode::Shutdown).await;
        closed
    }

    /// Closes the open flows that the shield would now stop. While a CA validates, it leaves those
    /// that may still be in their handshake, and returns whether it has left any.
    pub fn close_blocked(&self) -> bool {
        let is_validating = self.node.acme.is_validating();
        let has_left_any = Cell::new(false);
        for service in &self.running {
            service.state.close_flows(|record| {
                let cause = service.shield.recheck_flow(
                    record.protocol,
                    record.client.ip(),
                    record.start,
                )?;
                let may_be_ca = is_validating
                    && record.protocol == Protocol::Tcp
                    && record.target.is_none()
                    && record.start.elapsed().is_ok_and(|age| age < HANDSHAKE_TIMEOUT);
                has_left_any.set(has_left_any.get() || may_be_ca);
                (!may_be_ca).then(|| cause.into())
            });
        }
        self.listeners.close_blocked();
        has_left_any.get()
    }

    /// Closes the TCP listeners. UDP flows have no end to wait for, and are served on.
    pub async fn stop_accepting(&mut self) {
        self.publisher.withdraw();
        self.listeners.drain_clients();
        self.running.iter().for_each(|service| service.handler.drain());
        self.listeners.remove(|key| !key.udp).close(CloseCode::Shutdown).await;
    }

    /// Ends those UDP flows and the IP tunnels, and has the connections to relays close.
    pub async fn stop_serving(&mut self) {
        self.retire_services(CloseCode::Shutdown);
        self.listeners.remove(|key| !key.quic).close(CloseCode::Shutdown).await;
    }

    /// Leaves every port to a successor at once. Awaiting the result lets go of the sockets, once
    /// the flows that were on their way over a trunk have had `trunk_delay` to arrive.
    pub async fn retire(&mut self, trunk_delay: Duration) -> impl Future<Output = ()> + use<> {
        self.listeners.stop().await;
        self.retire_services(CloseCode::Upgraded);
        self.node.acme.reconcile(AcmeSettings::default(), HashMap::new(), HashSet::new());
        let removed = self.listeners.remove(|_| true);
        let publisher = self.publisher.clone();
        async move {
            tokio::time::sleep(LINGER + 2 * trunk_delay).await;
            publisher.withdraw();
            removed.close(CloseCode::Upgraded).await;
        }
    }

    /// A service that is reloaded is loaded even if it then stays, since that checks its files.
    fn compare(&self, desired: DesiredService<'_>) -> Result<Comparison> {
        let running = self.find(desired.config);
        if let Some(running) = running.filter(|_| !desired.is_reloaded) {
            return Ok(Comparison::Unchanged(running.clone()));
        }
        let loaded = LoadedService::load(desired.config)?;
        Ok(match running.filter(|running| running.is_unchanged(&loaded)) {
            Some(running) => Comparison::Unchanged(running.clone()),
            None => Comparison::Changed(loaded),
        })
    }

    fn configure_acme(&self, settings: AcmeSettings) {
        let certificates = self.running.iter().filter_map(|service| {
            Some((service.config.acme_names()?.clone(), service.certificate.clone()?))
        });
        let configs = self.running.iter().map(|service| &service.config);
        let redirecting: Vec<_> =
            configs.filter(|config| !config.redirect_from().is_empty()).collect();
        let has_http_port = !redirecting.is_empty() || self.listeners.has_tcp_port(HTTP_PORT);
        let with_http = redirecting.iter().filter_map(|config| config.acme_names().cloned());
        self.acme_peers.nodes.lock().clone_from(&settings.nodes);
        self.validations.set_ports(self.listeners.protected_ports(), has_http_port);
        self.node.acme.reconcile(settings, certificates.collect(), with_http.collect());
    }

    fn retire_services(&mut self, reason: CloseCode) {
        KINDS.iter().for_each(|kind| kind.retire(&self.node));
        for entry in self.entries.values_mut() {
            entry.tasks.abort_all();
            entry.target_tasks.abort_all();
            entry.service.retire(None, reason);
        }
    }
}

impl ServiceEntry {
    /// Returns how many flows it has closed, of users whom no successor knows.
    fn retire(self, successor: Option<&RunningService>) -> usize {
        let service = &self.service;
        let is_continued =
            successor.is_some_and(|successor| successor.config.kind == service.config.kind);
        let closed = if is_continued { 0 } else { service.handler.enforce(None).unwrap_or(0) };
        service.retire(successor, CloseCode::Shutdown);
        closed
    }
}
