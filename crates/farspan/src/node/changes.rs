//! Changes to the services of a running node. Each takes effect whole, or not at all.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farspan_config::{ConfigError, Plan, Role};
use farspan_services::publish::ClaimState;
use farspan_services::{Advice, Service};
use tracing::{info, warn};

use super::{Node, State};
use crate::membership::{advertised, guess_addresses};
use crate::output::join;
use crate::wiring::{acme_settings, materials};

impl Node {
    /// Runs the services and rules of `plan` in place of the file's earlier ones, or changes nothing.
    /// Returns how many open flows the new rules forbade.
    pub async fn apply(&self, plan: &Plan) -> Result<usize> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        ports_of(
            plan,
            state.attached.iter().chain(&state.claimed).map(|it| &*it.plan).chain(&plan.services),
        )?;
        if let Some(twin) = plan
            .services
            .iter()
            .find(|new| state.attached.iter().any(|it| it.plan.name == new.name))
        {
            bail!("a service of a running command is called {}; stop it first", twin.name);
        }
        let (acme, services) = (acme_settings(plan)?, self.compile(state, &plan.services)?);
        let prepared =
            state.services.prepare(services.iter().chain(&state.attached).chain(&state.claimed))?;
        let earlier = std::mem::replace(&mut state.from_file, services);
        (state.acme, state.plan) = (acme, plan.clone());
        self.configure_mesh(state);
        self.host.changed.notify_one();
        self.router.dialer.forget();
        let closed = state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        state.services.retry_certificates();
        let earlier: HashMap<_, _> =
            earlier.iter().map(|it| (&it.plan.name, &it.plan.listen)).collect();
        let moved = plan.services.iter().filter(|it| earlier.get(&it.name) != Some(&&it.listen));
        let moved: HashSet<_> = moved.map(|it| &it.name).collect();
        self.announce(state, |it| moved.contains(&it.plan.name));
        advise(plan);
        Ok(closed + self.exit.set_expose(plan.mesh.expose.clone()))
    }

    /// For a worker that drains: closes the flows that `plan` forbids, and returns how many.
    pub async fn enforce(&self, plan: &Plan) -> Result<usize> {
        let closed =
            plan.services.iter().map(|farspan_config::Service { name, common, .. }| {
                self.ledger.account(name).set_rules(common.clients.clone(), common.limits)
            });
        let mut closed = closed.sum::<usize>() + self.exit.set_expose(plan.mesh.expose.clone());
        let plans: HashMap<_, _> = plan.services.iter().map(|it| (&it.name, it)).collect();
        for service in &self.state.lock().await.from_file {
            closed += match plans.get(&service.plan.name) {
                Some(plan) => service.enforce(plan)?,
                None => service.withdraw_users(),
            };
        }
        Ok(closed)
    }

    /// Adds a service, under another name if its own is taken.
    pub async fn attach(&self, mut plan: farspan_config::Service) -> Result<Arc<Service>> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        let others = || state.all();
        let names = [plan.name.clone()]
            .into_iter()
            .chain((2..).map(|number| format!("{}-{number}", plan.name).into()));
        plan.name = names
            .into_iter()
            .find(|name| others().all(|it| it.plan.name != *name))
            .unwrap_or_default();
        ports_of(&state.plan, others().map(|it| &*it.plan).chain([&plan]))?;
        let service = self.compile(state, &[plan])?.remove(0);
        let prepared = state.services.prepare(others().chain([&service]))?;
        state.attached.push(service.clone());
        self.configure_mesh(state);
        state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        self.announce(state, |it| it.plan.name == service.plan.name);
        Ok(service)
    }

    /// Where clients reach `service`. For claims it waits for the answers, and fails at a refusal.
    pub async fn addresses(&self, service: &Arc<Service>) -> Result<Vec<String>> {
        let deadline = Instant::now() + 2 * farspan_transport::CONNECT_TIMEOUT;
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
                        .each()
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
        let mesh = farspan_config::Mesh { listen: self.mesh_address, ..state.plan.mesh.clone() };
        let mut addresses = advertised(&mesh);
        if let (Some(listen), true) = (mesh.listen, addresses.is_empty()) {
            addresses = guess_addresses(listen).unwrap_or_default();
        }
        let wanted = state.own().flat_map(|service| service.plan.exits()).cloned().collect();
        let is_transit = mesh.transit.unwrap_or(mesh.listen.is_some());
        self.mesh().configure(farspan_mesh::Settings {
            addresses,
            transports: mesh.transports(),
            is_transit,
            wanted,
        });
    }

    /// Removes what [`Self::attach`] added. Its TCP flows stay open.
    pub async fn detach(&self, service: &Arc<Service>) -> Result<()> {
        let state = &mut *self.state.lock().await;
        self.ensure_serving()?;
        state.attached.retain(|other| !Arc::ptr_eq(other, service));
        let prepared = state.services.prepare(state.all())?;
        self.configure_mesh(state);
        self.host.changed.notify_one();
        state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        Ok(())
    }

    pub(super) fn compile(
        &self,
        state: &State,
        plans: &[farspan_config::Service],
    ) -> Result<Vec<Arc<Service>>> {
        let plans = plans.iter().map(|plan| Ok((plan.clone(), materials(plan)?)));
        state.services.build(plans.collect::<Result<_>>()?)
    }

    pub(super) fn announce(&self, state: &State, is_new: impl Fn(&Service) -> bool) {
        for (service, addresses) in
            state.services.each().filter(|(service, listen)| !listen.is_empty() && is_new(service))
        {
            let (plan, addresses) = (&service.plan, join(addresses));
            let (name, targets) = (&plan.name, join(plan.targets().map(|member| &member.target)));
            match (&plan.role, &plan.tls) {
                (Role::Forward(_), _) => info!(
                    "service {name} forwards {} from {addresses} to {targets}",
                    join(plan.protocols)
                ),
                (Role::Postgres(own), _) => info!(
                    "service {name} pools the database {} at {targets}, on {addresses}",
                    own.database
                ),
                (Role::Site(_), Some(_)) => {
                    info!("service {name} is a site on {addresses}, with TLS")
                }
                (Role::Site(_), None) => info!("service {name} is a site on {addresses}"),
                (Role::Proxy(_), Some(_)) => info!(
                    "service {name} is a proxy on {addresses}, for HTTP/1.1, 2 and 3 with TLS"
                ),
                (Role::Proxy(_), None) => {
                    info!("service {name} is a proxy on {addresses}, for HTTP/1.1 and SOCKS5")
                }
            }
            for unknown in plan
                .exits()
                .filter_map(|exit| self.unknown(exit))
                .filter(|_| self.mesh().is_informed())
            {
                warn!("{unknown}; flows to it fail until it joins");
            }
        }
    }
}

pub(super) fn advise(plan: &Plan) {
    for Advice { warnings, notes } in plan.services.iter().map(Advice::on) {
        warnings.iter().for_each(|warning| warn!("{warning}"));
        notes.iter().for_each(|note| info!("{note}"));
    }
}

/// Fails unless `services` can all listen on the node of `plan`.
pub(super) fn ports_of<'a>(
    plan: &Plan,
    mut services: impl Iterator<Item = &'a farspan_config::Service>,
) -> Result<farspan_config::Ports, ConfigError> {
    let mut ports = plan.own_ports();
    services
        .try_for_each(|service| ports.claim(service))
        .map_err(|error| ConfigError::new(error.to_string()))?;
    Ok(ports)
}
