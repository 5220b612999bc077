//! All of a node's listeners. [`ListenerSet::prepare`] binds what is new, and [`ListenerSet::commit`]
//! gives every listener its services. A listener whose address stays is never closed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_acme::AcmeManager;
use farspan_model::{CloseCode, Party, Protocol, WithPortRange};
use farspan_net::ListenKey;
use farspan_service::{Binding, RunningService, UdpHandover};
use farspan_shield::ProtectedPort;
use futures_util::future::join_all;

use super::{BoundListener, Listener, ListenerConfig, ListenerContext};

/// A longer range has one socket for each port, dealt out among the threads, to save descriptors.
const MAX_SHARDED_RANGE: u16 = 16;

pub(crate) struct ListenerSet {
    context: ListenerContext,
    acme: Arc<AcmeManager>,
    /// Holds the secret that all workers of this node derive their QUIC keys from.
    quic_key_file: PathBuf,
    listeners: HashMap<ListenKey, Listener>,
}

/// Dropping it closes the new sockets, and changes nothing else.
#[derive(Default)]
pub(crate) struct PreparedListeners {
    /// The addresses of each service by its name, with the ports that the kernel chose.
    pub addresses: HashMap<Arc<str>, Vec<WithPortRange<SocketAddr>>>,
    configs: HashMap<ListenKey, ListenerConfig>,
    bound: HashMap<ListenKey, BoundListener>,
}

/// Listeners that have left the set, and whose sockets are still open.
#[must_use]
pub(crate) struct RemovedListeners(Vec<Listener>);

impl ListenerSet {
    pub fn new(context: ListenerContext, acme: Arc<AcmeManager>, quic_key_file: PathBuf) -> Self {
        Self { context, acme, quic_key_file, listeners: HashMap::new() }
    }

    /// Binds the addresses of `services` that no listener has yet.
    pub fn prepare(&self, services: &[Arc<RunningService>]) -> Result<PreparedListeners> {
        let mut prepared = PreparedListeners::default();
        for service in services {
            let name = &service.config.name;
            let addresses = self
                .prepare_service(&mut prepared, service)
                .with_context(|| format!("service {name}"))?;
            prepared.addresses.insert(name.clone(), addresses);
        }
        ListenerConfig::share_tcp_routes(&mut prepared.configs);
        for (key, config) in &mut prepared.configs {
            self.prepare_quic(key, config)?;
        }
        Ok(prepared)
    }

    /// New listeners take over their flows among `udp_flows`, which are an earlier worker's.
    pub fn commit(
        &mut self,
        prepared: PreparedListeners,
        udp_flows: Vec<UdpHandover>,
    ) -> RemovedListeners {
        let PreparedListeners { configs, mut bound, .. } = prepared;
        let mut flows_by_address: HashMap<_, Vec<_>> = HashMap::new();
        for flow in udp_flows {
            flows_by_address.entry(flow.listen).or_default().push(flow);
        }
        let removed = self.remove(|key| !configs.contains_key(key));
        for (key, config) in configs {
            if let Some(listener) = self.listeners.get(&key) {
                listener.set_config(config);
            } else if let Some(listener) = bound.remove(&key) {
                let flows =
                    flows_by_address.get(&listener.address()).map_or(&[][..], Vec::as_slice);
                self.listeners.insert(key, listener.start(config, flows));
            }
        }
        removed
    }

    pub fn remove(&mut self, is_unwanted: impl Fn(&ListenKey) -> bool) -> RemovedListeners {
        let removed = self.listeners.extract_if(|key, _| is_unwanted(key));
        RemovedListeners(removed.map(|(_, listener)| listener).collect())
    }

    /// Has every listener stop reading. The sockets stay open.
    pub async fn stop(&mut self) {
        join_all(self.listeners.values_mut().map(Listener::stop)).await;
    }

    pub fn has_tcp_port(&self, port: u16) -> bool {
        self.listeners.keys().any(|key| !key.udp && key.address.port() == port)
    }

    /// The ports where XDP may drop packets.
    pub fn protected_ports(&self) -> Vec<ProtectedPort> {
        let protocol = |key: &ListenKey| if key.udp { Protocol::Udp } else { Protocol::Tcp };
        self.listeners
            .iter()
            .filter_map(|(key, listener)| listener.protected_port(protocol(key)))
            .collect()
    }

    /// Brings the services' counts up to date with the kernel's.
    pub fn collect_drops(&self) {
        self.listeners.values().for_each(Listener::collect_drops);
    }

    pub fn close_blocked(&self) {
        self.listeners.values().for_each(Listener::close_blocked);
    }

    pub fn drain_clients(&self) {
        self.listeners.values().for_each(Listener::drain_clients);
    }

    /// The UDP flows that a successor can take over.
    pub fn udp_handovers(&self) -> Vec<UdpHandover> {
        self.listeners.values().flat_map(Listener::udp_handovers).collect()
    }

    /// Returns the service's addresses: those in `listen`, and then those in `redirect_from`.
    fn prepare_service(
        &self,
        prepared: &mut PreparedListeners,
        service: &Arc<RunningService>,
    ) -> Result<Vec<WithPortRange<SocketAddr>>> {
        let mut addresses = Vec::new();
        let mut binding = Binding::new(service);
        for &range in &service.config.listen {
            addresses.push(self.prepare_range(prepared, &binding, addresses.len(), range)?);
        }
        binding.redirect_to = addresses.first().map(|range| range.first.port());
        for &first in service.config.redirect_from() {
            let range = WithPortRange { first, extra_ports: 0 };
            addresses.push(self.prepare_range(prepared, &binding, addresses.len(), range)?);
        }
        Ok(addresses)
    }

    /// `range` is the service's address number `index`. Returns it with the port that the kernel chose.
    fn prepare_range(
        &self,
        prepared: &mut PreparedListeners,
        binding: &Binding,
        index: usize,
        mut range: WithPortRange<SocketAddr>,
    ) -> Result<WithPortRange<SocketAddr>> {
        let service = &binding.service.config;
        let threads =
            if range.extra_ports < MAX_SHARDED_RANGE { self.context.runtimes.count() } else { 1 };
        for &protocol in binding.redirect_to.map_or(service.protocols, |_| &[Protocol::Tcp]) {
            for (address, offset) in range.iter() {
                let mut key =
                    ListenKey::new(protocol, address, format_args!("{} {index}", service.name));
                key.mptcp = service.mptcp && !key.udp;
                key.quic = service.has_quic && key.udp;
                let binding = Binding { offset, ..binding.clone() };
                let address = self.bind(prepared, &key, threads, &binding)?;
                // If the kernel chose the port, the other protocol takes the same one.
                range.first.set_port(address.port() - offset);
                match prepared.configs.entry(key) {
                    Entry::Occupied(entry) => entry.into_mut().add(binding),
                    Entry::Vacant(entry) => {
                        _ = entry.insert(ListenerConfig::new(address, binding, self.acme.clone()))
                    }
                }
            }
        }
        Ok(range)
    }

    /// Returns the address of the listener for `key`, which it binds unless there is one.
    fn bind(
        &self,
        prepared: &mut PreparedListeners,
        key: &ListenKey,
        threads: usize,
        binding: &Binding,
    ) -> Result<SocketAddr> {
        let running = self.listeners.get(key).map(Listener::address);
        if let Some(address) =
            running.or_else(|| prepared.bound.get(key).map(BoundListener::address))
        {
            return Ok(address);
        }
        let mut config = ListenerConfig::new(key.address, binding.clone(), self.acme.clone());
        self.prepare_quic(key, &mut config)?;
        let listener = BoundListener::bind(&self.context, key, threads, config)?;
        Ok(prepared.bound.entry(key.clone()).or_insert(listener).address())
    }

    fn prepare_quic(&self, key: &ListenKey, config: &mut ListenerConfig) -> Result<()> {
        if !key.quic {
            return Ok(());
        }
        let secret = farspan_state::ensure_key(&self.quic_key_file)?.serialize_der();
        let previous = self.listeners.get(key).map(|listener| listener.config.get());
        config.prepare_http3(&secret, previous.as_deref())
    }
}

impl RemovedListeners {
    /// Ends their UDP flows, and returns when this node has let go of their addresses.
    pub async fn close(self, code: CloseCode) {
        let reason = code.by(Party::Node);
        join_all(self.0.into_iter().map(|listener| listener.close(&reason))).await;
    }
}
