//! Changes to the services of a running node. Each takes effect whole, or not at all.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farspan_config::ConfigError;
use farspan_service::{Advice, LoadedService, RunningService, ServiceConfig};
use tracing::{info, warn};

use super::{Node, State};
use crate::config::Config;
use crate::membership::{advertised, guess_addresses};
use crate::publish::ClaimState;
use crate::text::join;
use crate::wiring::acme_settings;

impl Node {
    /// Runs the services and rules of `plan` in place of the file's earlier ones, or changes nothing.
    /// Returns how many open flows the new rules forbade.
    pub async fn apply(&self, config: &Config) -> Result<usize> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        check_ports(
            config,
            state
                .attached
                .iter()
                .chain(&state.claimed)
                .map(|it| &*it.config)
                .chain(config.services.iter().map(|it| &**it)),
        )?;
        if let Some(twin) = config
            .services
            .iter()
            .find(|new| state.attached.iter().any(|it| it.config.name == new.name))
        {
            bail!("a service of a running command is called {}; stop it first", twin.name);
        }
        let acme = acme_settings(config)?;
        let services = self.build_services(state, &config.services)?;
        let prepared =
            state.services.prepare(services.iter().chain(&state.attached).chain(&state.claimed))?;
        let previous = std::mem::replace(&mut state.from_file, services);
        (state.acme, state.config) = (acme, config.clone());
        self.configure_mesh(state);
        self.claim_server.changed.notify_one();
        self.router.dialer.clear_cache();
        let closed = state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        state.services.retry_certificates();
        let previous: HashMap<_, _> =
            previous.iter().map(|it| (&it.config.name, &it.config.listen)).collect();
        let moved = config.services.iter().filter(|it| previous.get(&it.name) != Some(&&it.listen));
        let moved: HashSet<_> = moved.map(|it| &it.name).collect();
        self.log_services(state, |it| moved.contains(&it.config.name));
        log_advice(config);
        Ok(closed + self.exit.set_expose(config.mesh.expose.clone()))
    }

    /// For a worker that drains: closes the flows that `plan` forbids, and returns how many.
    pub async fn enforce(&self, config: &Config) -> Result<usize> {
        let closed = config.services.iter().map(|service| {
            let ServiceConfig { name, common, .. } = &**service;
            self.registry.service_state(name).set_rules(common.clients.clone(), common.limits)
        });
        let mut closed = closed.sum::<usize>() + self.exit.set_expose(config.mesh.expose.clone());
        let plans: HashMap<_, _> = config.services.iter().map(|it| (&it.name, it)).collect();
        for service in &self.state.lock().await.from_file {
            closed += service
                .handler
                .enforce(plans.get(&service.config.name).map(|config| &***config))?;
        }
        Ok(closed)
    }

    /// Adds a service, under another name if its own is taken.
    pub async fn attach(&self, mut config: ServiceConfig) -> Result<Arc<RunningService>> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        let others = || state.all();
        let names = [config.name.clone()]
            .into_iter()
            .chain((2..).map(|number| format!("{}-{number}", config.name).into()));
        config.name = names
            .into_iter()
            .find(|name| others().all(|it| it.config.name != *name))
            .unwrap_or_default();
        check_ports(&state.config, others().map(|it| &*it.config).chain([&config]))?;
        let service = self.build_services(state, &[config.into()])?.remove(0);
        let prepared = state.services.prepare(others().chain([&service]))?;
        state.attached.push(service.clone());
        self.configure_mesh(state);
        state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        self.log_services(state, |it| it.config.name == service.config.name);
        Ok(service)
    }

    /// Where clients reach `service`. For claims it waits for the answers, and fails at a refusal.
    pub async fn addresses(&self, service: &Arc<RunningService>) -> Result<Vec<String>> {
        let deadline = Instant::now() + 2 * farspan_net::CONNECT_TIMEOUT;
        loop {
            let state = self.state.lock().await;
            let claims = state.services.publisher.status(service);
            match claims.iter().find(|claim| claim.state != ClaimState::Held) {
                Some(claim) if claim.state == ClaimState::Refused || Instant::now() > deadline => {
                    bail!(
                        "cannot publish on {}:{}: {}",
                        claim.node,
                        claim.ports,
                        claim.error.as_deref().unwrap_or("it does not answer")
                    )
                }
                Some(_) => drop(state),
                None => {
                    let listen = state
                        .services
                        .iter()
                        .filter(|(it, _)| Arc::ptr_eq(it, service))
                        .flat_map(|(_, all)| all);
                    return Ok(listen
                        .map(ToString::to_string)
                        .chain(claims.into_iter().flat_map(|claim| claim.address))
                        .collect());
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(super) fn configure_mesh(&self, state: &State) {
        let mesh =
            crate::config::MeshConfig { listen: self.mesh_address, ..state.config.mesh.clone() };
        let mut addresses = advertised(&mesh);
        if let (Some(listen), true) = (mesh.listen, addresses.is_empty()) {
            addresses = guess_addresses(listen).unwrap_or_default();
        }
        let wanted = state.local().flat_map(|service| service.config.exits()).cloned().collect();
        let is_transit = mesh.transit.unwrap_or(mesh.listen.is_some());
        self.mesh().configure(farspan_mesh::MeshSettings {
            addresses,
            transports: mesh.transports(),
            is_transit,
            wanted,
        });
    }

    /// Removes what [`Self::attach`] added. Its TCP flows stay open.
    pub async fn detach(&self, service: &Arc<RunningService>) -> Result<()> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        state.attached.retain(|other| !Arc::ptr_eq(other, service));
        let prepared = state.services.prepare(state.all())?;
        self.configure_mesh(state);
        self.claim_server.changed.notify_one();
        state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        Ok(())
    }

    pub(super) fn build_services(
        &self,
        state: &State,
        plans: &[Arc<ServiceConfig>],
    ) -> Result<Vec<Arc<RunningService>>> {
        let plans = plans.iter().map(LoadedService::load);
        state.services.build(plans.collect::<Result<_, _>>()?)
    }

    pub(super) fn log_services(&self, state: &State, is_new: impl Fn(&RunningService) -> bool) {
        for (service, addresses) in
            state.services.iter().filter(|(service, listen)| !listen.is_empty() && is_new(service))
        {
            let config = &service.config;
            info!(
                "service {} {}",
                config.name,
                config.kind_config.describe(config, &join(addresses))
            );
            for unknown in config
                .exits()
                .filter_map(|exit| self.unknown_node_error(exit))
                .filter(|_| self.mesh().is_synced())
            {
                warn!("{unknown}; flows to it fail until it joins");
            }
        }
    }
}

pub(super) fn log_advice(config: &Config) {
    for Advice { warnings, notes } in config.services.iter().map(|service| service.advice()) {
        warnings.iter().for_each(|warning| warn!("{warning}"));
        notes.iter().for_each(|note| info!("{note}"));
    }
}

/// Fails unless `services` can all listen on the node of `plan`.
pub(super) fn check_ports<'a>(
    config: &Config,
    mut services: impl Iterator<Item = &'a ServiceConfig>,
) -> Result<farspan_service::config::PortMap, ConfigError> {
    let mut ports = config.node_ports();
    services
        .try_for_each(|service| ports.reserve(service))
        .map_err(|error| ConfigError::new(error.to_string()))?;
    Ok(ports)
}
