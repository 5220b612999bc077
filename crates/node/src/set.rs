//! The services that a node runs, changed all at once or not at all. [`ServiceSet::build`] and
//! [`ServiceSet::prepare`] do whatever can fail, and [`ServiceSet::commit`] nothing that can.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_acme::{AcmeManager, AcmeSettings};
use farspan_flow::FlowRegistry;
use farspan_model::{CloseCode, CloseReason, Party, Protocol, WithPortRange};
use farspan_net::{Binder, ListenKey, Runtimes};
use farspan_quic::WorkerChain;
use farspan_service::{
    Binding, Exit, LoadedService, NodeContext, Router, RunningService, UdpHandover,
};
use farspan_shield::Shield;
use futures_util::future::join_all;
use tokio::task::JoinSet;

use crate::acme::{AcmePeers, AcmeValidations, HTTP_PORT};
use crate::kinds::KINDS;
use crate::listener::{BoundListener, Listener, ListenerConfig, ListenerContext};
use crate::publish::Publisher;

/// A longer range has one socket for each port, dealt out among the threads, to save descriptors.
const MAX_SHARDED_RANGE: u16 = 16;
/// How long a worker that has been replaced keeps its sockets: for replies that are under way, and
/// for attached commands and claims to move to its successor.
const LINGER: Duration = Duration::from_secs(1);

pub struct ServiceSet {
    pub node: NodeContext,
    pub publisher: Arc<Publisher>,
    acme_peers: Arc<AcmePeers>,
    validations: Arc<AcmeValidations>,
    context: ListenerContext,
    listeners: HashMap<ListenKey, Listener>,
    running: Vec<ServiceEntry>,
}

pub struct PreparedServices {
    services: Vec<ServiceEntry>,
    configs: HashMap<ListenKey, ListenerConfig>,
    new_listeners: HashMap<ListenKey, BoundListener>,
}

struct ServiceEntry {
    service: Arc<RunningService>,
    /// With the ports that the kernel chose.
    addresses: Vec<WithPortRange<SocketAddr>>,
    tasks: JoinSet<()>,
}

impl ServiceSet {
    pub fn new(
        state_dir: &Path,
        (router, exit): (&Arc<Router>, &Arc<Exit>),
        registry: &Arc<FlowRegistry>,
        shield: &Arc<Shield>,
        binder: Arc<dyn Binder>,
        runtimes: Runtimes,
        workers: Arc<WorkerChain>,
    ) -> Self {
        let acme_peers = Arc::new(AcmePeers::new(router.clone()));
        let asked = acme_peers.clone();
        let acme = Arc::new(AcmeManager::new(
            state_dir,
            Box::new(move |name| Box::pin(asked.clone().query(name.into()))),
        ));
        acme_peers.serve(Arc::downgrade(&acme));
        let validations =
            AcmeValidations::start(&acme, &acme_peers, shield, &binder, &registry.budget);
        let publisher = Publisher::new(&router.mesh);
        let node = NodeContext {
            registry: registry.clone(),
            router: router.clone(),
            exit: exit.clone(),
            shield: shield.clone(),
            acme,
            published_names: publisher.clone(),
            runtimes: runtimes.clone(),
            state_dir: state_dir.into(),
            is_taking_over: !workers.predecessors.is_empty(),
            extensions: Default::default(),
        };
        KINDS.iter().for_each(|kind| kind.init(&node));
        Self {
            node,
            publisher,
            acme_peers,
            validations,
            context: ListenerContext { binder, runtimes, workers },
            listeners: HashMap::new(),
            running: Vec::new(),
        }
    }

    /// Services that take no flows yet. Each takes over from a running one of its name.
    pub fn build(&self, loaded: Vec<LoadedService>) -> Result<Vec<Arc<RunningService>>> {
        let previous: HashMap<_, _> =
            self.running.iter().map(|it| (&it.service.config.name, &*it.service)).collect();
        let build = |service: LoadedService| {
            let previous = previous.get(&service.config.name).copied();
            service.build(&self.node, previous).map(Arc::new)
        };
        loaded.into_iter().map(build).collect()
    }

    /// Binds what `services` listen on and the running services do not.
    pub fn prepare<'a>(
        &self,
        services: impl Iterator<Item = &'a Arc<RunningService>>,
    ) -> Result<PreparedServices> {
        let mut prepared = PreparedServices {
            services: Vec::new(),
            configs: HashMap::new(),
            new_listeners: HashMap::new(),
        };
        for service in services {
            let ranges = service.config.listen.iter().enumerate();
            let listen = || {
                let mut addresses = ranges
                    .map(|(index, &range)| {
                        self.listen(&mut prepared, Binding::new(service), index, range)
                    })
                    .collect::<Result<Vec<_>>>()?;
                let binding = Binding {
                    redirect_to: addresses.first().map(|own| own.first.port()),
                    ..Binding::new(service)
                };
                for &first in service.config.redirect_from() {
                    addresses.push(self.listen(
                        &mut prepared,
                        binding.clone(),
                        addresses.len(),
                        WithPortRange { first, extra_ports: 0 },
                    )?);
                }
                anyhow::Ok(addresses)
            };
            let addresses = listen();
            let addresses =
                addresses.with_context(|| format!("service {}", service.config.name))?;
            prepared.services.push(ServiceEntry {
                service: service.clone(),
                addresses,
                tasks: JoinSet::new(),
            });
        }
        ListenerConfig::share_tcp_routes(&mut prepared.configs);
        prepared.configs.iter_mut().try_for_each(|(listen_key, listener_config)| {
            self.prepare_quic(listen_key, listener_config)
        })?;
        Ok(prepared)
    }

    /// Makes the change, takes over the UDP flows in `ties`, and returns how many open flows the
    /// new rules forbade.
    pub async fn commit(
        &mut self,
        prepared: PreparedServices,
        acme: AcmeSettings,
        ties: Vec<UdpHandover>,
    ) -> usize {
        let PreparedServices { mut services, configs, mut new_listeners } = prepared;
        let mut previous: HashMap<_, _> =
            self.running.drain(..).map(|it| (it.service.config.name.clone(), it)).collect();
        let mut closed = 0;
        for ServiceEntry { service, tasks, .. } in &mut services {
            match previous.remove(&service.config.name) {
                Some(same) if Arc::ptr_eq(&same.service, service) => *tasks = same.tasks,
                replaced => {
                    if let Some(ServiceEntry { service: replaced, .. }) = replaced {
                        replaced.retire(Some(service), CloseCode::Shutdown);
                        if replaced.config.kind != service.config.kind {
                            closed += replaced.handler.enforce(None).unwrap_or(0);
                        }
                    }
                    closed += service.start(tasks, self.context.runtimes.next());
                }
            }
        }
        for removed in previous.values() {
            closed += removed.service.handler.enforce(None).unwrap_or(0);
            removed.service.retire(None, CloseCode::Shutdown);
        }
        self.running = services;
        self.node.is_taking_over = false;
        let all: Vec<_> = self.running.iter().map(|entry| entry.service.clone()).collect();
        KINDS.iter().for_each(|kind| kind.on_commit(&self.node, &all));

        let mut ties_by_port: HashMap<_, Vec<_>> = HashMap::new();
        ties.into_iter().for_each(|tie| ties_by_port.entry(tie.listen).or_default().push(tie));
        let unwanted: Vec<_> =
            self.listeners.extract_if(|listen_key, _| !configs.contains_key(listen_key)).collect();
        for (listen_key, listener_config) in configs {
            if let Some(port) = self.listeners.get(&listen_key) {
                port.set_config(listener_config);
            } else if let Some(port) = new_listeners.remove(&listen_key) {
                let ties = ties_by_port.get(&port.address()).map_or(&[][..], Vec::as_slice);
                self.listeners.insert(listen_key, port.start(listener_config, ties));
            }
        }
        let entrance = |(listen_key, port): (&ListenKey, &Listener)| {
            port.protected_port(if listen_key.udp { Protocol::Udp } else { Protocol::Tcp })
        };
        self.publisher.reconcile(self.running.iter().map(|it| &it.service), &self.node.acme);
        *self.acme_peers.nodes.lock() = acme.nodes.clone();
        // The ports are open by now, for the CA to call.
        let by_acme = self.running.iter().filter_map(|it| {
            Some((it.service.config.acme_names()?.clone(), it.service.certificate.clone()?))
        });
        let redirecting =
            self.running.iter().filter(|it| !it.service.config.redirect_from().is_empty());
        let has_http_port = redirecting.clone().next().is_some()
            || self
                .listeners
                .keys()
                .any(|listen_key| !listen_key.udp && listen_key.address.port() == HTTP_PORT);
        self.validations
            .set_ports(self.listeners.iter().filter_map(entrance).collect(), has_http_port);
        self.node.acme.reconcile(
            acme,
            by_acme.collect(),
            redirecting.filter_map(|it| it.service.config.acme_names().cloned()).collect(),
        );
        close_listeners(unwanted, CloseCode::Shutdown).await;
        closed
    }

    /// Each service, and where it listens.
    pub fn iter(
        &self,
    ) -> impl Iterator<Item = (&Arc<RunningService>, &[WithPortRange<SocketAddr>])> {
        self.running.iter().map(|running| (&running.service, &running.addresses[..]))
    }

    /// Brings the services' counts up to date with the kernel's.
    pub fn collect_drops(&self) {
        self.listeners.values().for_each(Listener::collect_drops);
    }

    /// Has each order that has failed tried again soon.
    pub fn retry_certificates(&self) {
        self.node.acme.retry();
    }

    /// Closes the open flows that the shield would now stop.
    pub fn close_blocked(&self) {
        for ServiceEntry { service, .. } in &self.running {
            service.state.close_flows(|record| {
                service
                    .shield
                    .recheck_flow(record.protocol, record.client.ip(), record.start)
                    .map(CloseReason::from)
            });
        }
        self.listeners.values().for_each(Listener::close_blocked);
    }

    /// The UDP flows that a successor can take over.
    pub fn udp_handovers(&self) -> Vec<UdpHandover> {
        self.listeners.values().flat_map(Listener::udp_handovers).collect()
    }

    /// Closes the TCP listeners. UDP flows have no end to wait for, and are served on.
    pub async fn stop_accepting(&mut self) {
        self.publisher.withdraw();
        self.listeners.values().for_each(Listener::drain_clients);
        self.running.iter().for_each(|entry| entry.service.handler.drain());
        close_listeners(
            self.listeners.extract_if(|listen_key, _| !listen_key.udp).collect(),
            CloseCode::Shutdown,
        )
        .await;
    }

    /// Ends those UDP flows and the IP tunnels, and has the connections to relays close.
    pub async fn stop_serving(&mut self) {
        self.retire_services(CloseCode::Shutdown);
        close_listeners(
            self.listeners.extract_if(|listen_key, _| !listen_key.quic).collect(),
            CloseCode::Shutdown,
        )
        .await;
    }

    /// Leaves every port to a successor at once. Awaiting what it returns lets go of them.
    pub async fn retire(&mut self, settling: Duration) -> impl Future<Output = ()> + use<> {
        join_all(self.listeners.values_mut().map(Listener::stop)).await;
        self.retire_services(CloseCode::Upgraded);
        self.node.acme.reconcile(AcmeSettings::default(), HashMap::new(), HashSet::new());
        let ports = self.listeners.drain().collect();
        let publisher = self.publisher.clone();
        async move {
            tokio::time::sleep(LINGER + 2 * settling).await;
            publisher.withdraw();
            close_listeners(ports, CloseCode::Upgraded).await;
        }
    }

    fn retire_services(&mut self, reason: CloseCode) {
        KINDS.iter().for_each(|kind| kind.retire(&self.node));
        for ServiceEntry { service, tasks, .. } in &mut self.running {
            tasks.abort_all();
            service.retire(None, reason);
        }
    }

    fn prepare_quic(
        &self,
        listen_key: &ListenKey,
        listener_config: &mut ListenerConfig,
    ) -> Result<()> {
        let secret = || {
            anyhow::Ok(
                farspan_state::ensure_key(&self.node.state_dir.join("quic.key"))?.serialize_der(),
            )
        };
        if listen_key.quic { listener_config.prepare_http3(&secret()?) } else { Ok(()) }
    }

    /// Sets up doors for the service's address number `index`.
    fn listen(
        &self,
        prepared: &mut PreparedServices,
        binding: Binding,
        index: usize,
        mut range: WithPortRange<SocketAddr>,
    ) -> Result<WithPortRange<SocketAddr>> {
        let threads =
            if range.extra_ports < MAX_SHARDED_RANGE { self.context.runtimes.count() } else { 1 };
        let service = &binding.service;
        for &protocol in binding.redirect_to.map_or(service.config.protocols, |_| &[Protocol::Tcp])
        {
            for (address, offset) in range.iter() {
                let listen_key = ListenKey::new(
                    protocol,
                    address,
                    format_args!("{} {index}", service.config.name),
                );
                let listen_key = ListenKey {
                    mptcp: service.config.mptcp && !listen_key.udp,
                    quic: service.config.has_quic && listen_key.udp,
                    ..listen_key
                };
                let binding = Binding { offset, ..binding.clone() };
                let address = match (
                    self.listeners.get(&listen_key),
                    prepared.new_listeners.entry(listen_key.clone()),
                ) {
                    (Some(port), _) => port.address(),
                    (None, Entry::Occupied(port)) => port.get().address(),
                    (None, Entry::Vacant(place)) => {
                        let mut listener_config =
                            ListenerConfig::new(address, binding.clone(), self.node.acme.clone());
                        self.prepare_quic(&listen_key, &mut listener_config)?;
                        place
                            .insert(BoundListener::bind(
                                &self.context,
                                &listen_key,
                                threads,
                                listener_config,
                            )?)
                            .address()
                    }
                };
                // If the kernel chose the port, the other protocol takes the same one.
                range.first.set_port(address.port() - offset);
                match prepared.configs.entry(listen_key) {
                    Entry::Occupied(listener_config) => listener_config.into_mut().add(binding),
                    Entry::Vacant(place) => {
                        _ = place.insert(ListenerConfig::new(
                            address,
                            binding,
                            self.node.acme.clone(),
                        ))
                    }
                }
            }
        }
        Ok(range)
    }
}

async fn close_listeners(ports: Vec<(ListenKey, Listener)>, reason: CloseCode) {
    let close_reason = CloseReason::new(reason, Party::Node);
    join_all(ports.into_iter().map(|(_, port)| port.close(&close_reason))).await;
}
