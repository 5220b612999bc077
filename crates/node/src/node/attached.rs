//! The services of commands such as `farspan forward`, which run for as long as the command does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farspan_net::CONNECT_TIMEOUT;
use farspan_service::{RunningService, ServiceConfig};
use tokio::time::sleep;

use super::Node;
use crate::publish::ClaimState;

/// How often a command that publishes looks whether its claims have been answered.
const CLAIM_POLL: Duration = Duration::from_millis(10);

impl Node {
    /// Adds a service, under a numbered name if its own is taken.
    pub async fn attach(&self, mut config: ServiceConfig) -> Result<Arc<RunningService>> {
        let state = &mut *self.state.lock().await;
        let numbered = (2..).map(|number| format!("{}-{number}", config.name).into());
        let mut names = [config.name.clone()].into_iter().chain(numbered);
        let name = names.find(|name| state.services.get(name).is_none()).unwrap_or_default();
        config.name = name.clone();
        let mut desired = state.desired.clone();
        desired.attached.push(config.into());
        self.reconcile(state, desired).await?;
        state.services.get(&name).cloned().context("the service has not started")
    }

    /// Removes what [`Self::attach`] has added. Its TCP flows stay open.
    pub async fn detach(&self, service: &RunningService) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let mut desired = state.desired.clone();
        desired.attached.retain(|config| !Arc::ptr_eq(config, &service.config));
        self.reconcile(state, desired).await.map(drop)
    }

    /// Where clients reach `service`. This waits for the answers to its claims, and fails at a refusal.
    pub async fn addresses(&self, service: &RunningService) -> Result<Vec<String>> {
        let deadline = Instant::now() + 2 * CONNECT_TIMEOUT;
        loop {
            let state = self.state.lock().await;
            let claims = state.services.publisher.status(service);
            let Some(claim) = claims.iter().find(|claim| claim.state != ClaimState::Held) else {
                let own =
                    state.services.addresses(&service.config.name).iter().map(ToString::to_string);
                return Ok(own.chain(claims.into_iter().flat_map(|claim| claim.address)).collect());
            };
            if claim.state == ClaimState::Refused || Instant::now() > deadline {
                let why = claim.error.as_deref().unwrap_or("it does not answer");
                bail!("cannot publish on {}:{}: {why}", claim.node, claim.ports);
            }
            drop(state);
            sleep(CLAIM_POLL).await;
        }
    }
}
