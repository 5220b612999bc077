//! The one way in which a node's services change.
//!
//! Services come from the file and the fleet's revision, from attached commands, and from other nodes'
//! claims. Each source replaces its own part of the [`DesiredState`], and calls [`Node::reconcile`].

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use farspan_acme::AcmeSettings;
use farspan_config::ConfigError;
use farspan_mesh::MeshSettings;
use farspan_mesh::transport::TrunkDialer;
use farspan_service::config::PortMap;
use farspan_service::{Advice, ServiceConfig};
use tracing::{info, warn};

use super::{Node, State};
use crate::config::{Config, MeshConfig};
use crate::membership::{advertised, guess_addresses};
use crate::services::DesiredService;
use crate::text::join;

/// Everything that the node should run.
#[derive(Clone, Default)]
pub(super) struct DesiredState {
    /// The file, with the services of the fleet's revision. A new one is a reload.
    pub config: Arc<Config>,
    pub acme: AcmeSettings,
    /// The services of `farspan forward`, `farspan publish` and their like.
    pub attached: Vec<Arc<ServiceConfig>>,
    /// The services for the claims that this node has granted to others.
    pub claimed: Vec<Arc<ServiceConfig>>,
}

impl DesiredState {
    /// Replaces the file. This reads the secrets that `[acme]` names.
    pub fn with_config(self, config: &Config) -> Result<Self> {
        Ok(Self { acme: config.acme.load()?, config: config.clone().into(), ..self })
    }

    /// The node's own services.
    pub fn local(&self) -> impl Iterator<Item = &Arc<ServiceConfig>> {
        self.config.services.iter().chain(&self.attached)
    }

    /// Fails unless `services` can all listen beside the node's own listeners.
    pub fn reserve_ports<'a>(
        &self,
        mut services: impl Iterator<Item = &'a Arc<ServiceConfig>>,
    ) -> Result<PortMap, ConfigError> {
        let mut ports = self.config.node_ports();
        services
            .try_for_each(|service| ports.reserve(service))
            .map_err(|error| ConfigError::new(error.to_string()))?;
        Ok(ports)
    }

    /// The services of all sources. `is_running` says which run already: those keep their ports, so
    /// that an error blames the newcomer.
    fn merge(
        &self,
        is_reload: bool,
        is_running: impl Fn(&ServiceConfig) -> bool,
    ) -> Result<Vec<DesiredService<'_>>> {
        let from_file = self
            .config
            .services
            .iter()
            .map(|config| DesiredService { config, is_reloaded: is_reload });
        let others = self.attached.iter().chain(&self.claimed);
        let services: Vec<_> = from_file
            .chain(others.map(|config| DesiredService { config, is_reloaded: false }))
            .collect();
        let (running, new): (Vec<_>, Vec<_>) =
            services.iter().map(|service| service.config).partition(|config| is_running(config));
        self.reserve_ports(running.into_iter().chain(new))?;
        for attached in &self.attached {
            if self.config.services.iter().any(|service| service.name == attached.name) {
                bail!("a service of a running command is called {}; stop it first", attached.name);
            }
        }
        Ok(services)
    }
}

impl Node {
    /// Makes the node run `desired`, or fails and changes nothing. Returns how many open flows the
    /// new rules forbade.
    pub(super) async fn reconcile(
        &self,
        state: &mut State,
        desired: DesiredState,
    ) -> Result<usize> {
        self.ensure_serving()?;
        let is_reload = !Arc::ptr_eq(&desired.config, &state.desired.config);
        // Attached services are only ever added or removed, one at a time.
        let is_own_change = is_reload || desired.attached.len() != state.desired.attached.len();
        let is_startup = state.startup.is_some();
        let services = desired.merge(is_reload, |config| state.services.find(config).is_some())?;
        let prepared = state.services.prepare(&services)?;
        let is_newly_listening = |config: &&Arc<ServiceConfig>| {
            let running = state.services.get(&config.name);
            !config.listen.is_empty()
                && running.is_none_or(|running| running.config.listen != config.listen)
        };
        let to_log: Vec<_> =
            desired.local().chain(&desired.claimed).filter(is_newly_listening).cloned().collect();

        if is_own_change {
            let dialer = match is_reload {
                true => desired.config.mesh.trunk_dialer(self.router.dialer.clone())?,
                false => self.mesh().settings().dialer,
            };
            self.configure_mesh(&desired, dialer);
        }
        // A new worker shows itself to its peers only once all of its services are sure to run.
        let udp_flows = self.finish_startup(state)?;
        if is_reload {
            self.router.dialer.clear_cache();
        }
        state.desired = desired;
        let mut closed =
            state.services.commit(prepared, state.desired.acme.clone(), udp_flows).await;
        if is_own_change {
            // The ports and names that others may claim have changed.
            self.claim_server.changed.notify_one();
        }
        to_log.iter().for_each(|config| self.log_service(state, config));
        if is_reload && !is_startup {
            state.services.node.acme.retry();
        }
        if is_reload {
            let config = &state.desired.config;
            closed += self.exit.set_expose(config.mesh.expose.clone());
            log_advice(config);
        }
        Ok(closed)
    }

    /// Runs the services and rules of `config` in place of the earlier file's. See [`Self::reconcile`].
    pub async fn apply(&self, config: &Config) -> Result<usize> {
        let state = &mut *self.state.lock().await;
        let desired = state.desired.clone().with_config(config)?;
        self.reconcile(state, desired).await
    }

    /// For a worker that drains, and so changes no service: closes the open flows that `config`
    /// forbids, and returns how many.
    pub async fn enforce(&self, config: &Config) -> Result<usize> {
        let mut closed = self.exit.set_expose(config.mesh.expose.clone());
        let mut by_name = HashMap::new();
        for service in &config.services {
            let common = &service.common;
            closed += self
                .registry
                .service_state(&service.name)
                .set_rules(common.clients.clone(), common.limits);
            by_name.insert(&service.name, &**service);
        }
        let state = self.state.lock().await;
        for service in
            state.desired.config.services.iter().filter_map(|own| state.services.get(&own.name))
        {
            closed += service.handler.enforce(by_name.get(&service.config.name).copied())?;
        }
        Ok(closed)
    }

    fn configure_mesh(&self, desired: &DesiredState, dialer: TrunkDialer) {
        let mesh = MeshConfig { listen: self.mesh_address, ..desired.config.mesh.clone() };
        let mut addresses = advertised(&mesh);
        if let Some(listen) = mesh.listen.filter(|_| addresses.is_empty()) {
            addresses = guess_addresses(listen).unwrap_or_default();
        }
        self.mesh().configure(MeshSettings {
            addresses,
            is_multihomed: mesh.uplinks.len() > 1 && mesh.advertise.len() > 1,
            dialer,
            is_transit: mesh.transit.unwrap_or(mesh.listen.is_some()),
            wanted: desired.local().flat_map(|service| service.exits()).cloned().collect(),
        });
    }

    fn log_service(&self, state: &State, service: &ServiceConfig) {
        let addresses = join(state.services.addresses(&service.name));
        info!("service {} {}", service.name, service.kind_config.describe(service, &addresses));
        if self.mesh().is_synced() {
            for unknown in service.exits().filter_map(|exit| self.unknown_node_error(exit)) {
                warn!("{unknown}; flows to it fail until it joins");
            }
        }
    }
}

fn log_advice(config: &Config) {
    for Advice { warnings, notes } in config.services.iter().map(|service| service.advice()) {
        warnings.iter().for_each(|warning| warn!("{warning}"));
        notes.iter().for_each(|note| info!("{note}"));
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn forward(name: &str, port: u16) -> Config {
        let text = format!("[[forward]]\nname = '{name}'\nlisten = '[::1]:{port}'\nto = 'a:1'");
        crate::config::parse(&text, Path::new("/farspan.toml")).unwrap()
    }

    fn desired(file: Config, attached: Config) -> DesiredState {
        DesiredState { config: file.into(), attached: attached.services, ..Default::default() }
    }

    #[test]
    fn a_reload_reads_only_the_files_services_again() {
        let desired = desired(forward("file", 1), forward("command", 2));
        let reloaded = |is_reload| {
            let services = desired.merge(is_reload, |_| true).unwrap();
            Vec::from_iter(services.iter().map(|service| service.is_reloaded))
        };
        assert_eq!(reloaded(true), [true, false]);
        assert_eq!(reloaded(false), [false, false]);
    }

    #[test]
    fn a_port_stays_with_the_service_that_runs() {
        let desired = desired(forward("file", 1), forward("command", 1));
        for running in ["file", "command"] {
            let error = desired.merge(true, |config| &*config.name == running).err().unwrap();
            assert!(error.to_string().contains(&format!("service {running} already listens")));
        }
    }

    #[test]
    fn the_file_cannot_take_the_name_of_a_commands_service() {
        let desired = desired(forward("web", 1), forward("web", 2));
        let error = desired.merge(true, |_| false).err().unwrap();
        assert!(error.to_string().contains("a running command is called web"));
    }
}
