//! The services that this node runs for the ports and host names that others have claimed, and
//! what its commands do with its own claims.

use std::cell::LazyCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use farspan_model::WithPortRange;
use farspan_service::{RunningService, ServiceConfig};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::reconcile::DesiredState;
use super::{Node, State};
use crate::control::ControlRequest;
use crate::publish::{ClaimDecisions, ClaimStatus, GrantedClaim, Offers, Reservations};
use crate::services::DesiredService;
use crate::status::Status;
use crate::{control, state_dir};

/// Claims that come together are decided together.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// How often claims are decided anew, since another program's port or a certificate may have changed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// How long a command that is ending waits for its release to arrive.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

impl Node {
    /// Has the claims of `service` stay reserved for this node when it is detached.
    pub async fn keep_claims_reserved(&self, service: &RunningService) {
        self.state.lock().await.services.publisher.keep_reserved(service);
    }

    /// Releases the claims of `service`, and waits for that to arrive, since this node may stop next.
    pub async fn release_claims(&self, service: &RunningService) {
        let released = self.state.lock().await.services.publisher.release(service);
        if timeout(RELEASE_TIMEOUT, released).await.is_err() {
            warn!("a node could not be told of the release, so it keeps the reservation");
        }
    }

    /// Has sites with `allowed_hosts` answer to the names that the node in `state_dir` publishes.
    pub async fn allow_names_published_by(&self, state_dir: PathBuf) {
        let source = move || Box::pin(claims_of_node_in(state_dir.clone())) as _;
        self.state.lock().await.services.publisher.external_names.set_source(Box::new(source));
    }

    pub(super) async fn claims_loop(self: Arc<Self>) {
        // They are read at the first claim, by when an earlier worker has stopped changing them.
        let mut reservations = None;
        // Probed once, since a probe would also fail while descriptors are short.
        let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
        let wildcard =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        loop {
            let next_expiry = |all: &Reservations| all.next_expiry(SystemTime::now());
            let expiry = reservations.as_ref().and_then(next_expiry).filter(|wait| !wait.is_zero());
            let _ = timeout(
                expiry.unwrap_or(RETRY_INTERVAL).min(RETRY_INTERVAL),
                self.claim_server.changed.notified(),
            )
            .await;
            sleep(DEBOUNCE).await;
            if let Err(error) = self.grant_claims(&mut reservations, wildcard).await {
                warn!("cannot open the ports that other nodes claim: {error:#}");
            }
        }
    }

    /// Decides which claims to grant, opens their ports, and only then tells the claimants.
    async fn grant_claims(
        &self,
        reservations: &mut Option<Reservations>,
        wildcard: IpAddr,
    ) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if self.ensure_serving().is_err()
            || state.desired.claimed.is_empty() && !self.claim_server.has_claims()
        {
            return Ok(());
        }
        let reservations = reservations
            .get_or_insert_with(|| Reservations::load(&state.desired.config.node.state_dir));
        let (grants, decisions) = self.allocate_claims(state, reservations, wildcard);
        let claimed: Vec<_> = grants.iter().map(|grant| service_for(grant, wildcard)).collect();
        // Most rounds change nothing.
        let is_unchanged = claimed.len() == state.desired.claimed.len()
            && claimed.iter().all(|config| state.services.find(config).is_some());
        if !is_unchanged {
            let desired = DesiredState { claimed, ..state.desired.clone() };
            self.reconcile(state, desired).await?;
        }
        reservations.save().await;
        decisions.send();
        Ok(())
    }

    /// Each new port is bound on trial, so that one which is in use refuses only its own claim. The trials
    /// stay bound until the round ends, so that a lack of descriptors shows too.
    fn allocate_claims(
        &self,
        state: &State,
        reservations: &mut Reservations,
        wildcard: IpAddr,
    ) -> (Vec<GrantedClaim>, ClaimDecisions) {
        let State { desired, services, .. } = state;
        let own_ports = LazyCell::new(|| desired.reserve_ports(desired.local()));
        let mut trials = Vec::new();
        let mut try_bind = |grant: &GrantedClaim| {
            if let Some(ports) = grant.resource.ports()
                && services.get(&grant.name()).is_none()
            {
                let own_ports = own_ports.as_ref().map_err(|error| anyhow!("{error}"))?;
                own_ports.ensure_free(wildcard, ports.range(), grant.protocols)?;
                let config = &service_for(grant, wildcard);
                trials.push(services.prepare(&[DesiredService { config, is_reloaded: false }])?);
            }
            anyhow::Ok(())
        };
        let running = services.iter().map(|(service, addresses)| (&**service, addresses));
        let offers = Offers::new(self.mesh().name(), &desired.config.mesh.accept_publish, running);
        self.claim_server.allocate(&offers, reservations, SystemTime::now(), |grant| {
            try_bind(grant).map_err(|error| error.root_cause().to_string())
        })
    }
}

fn service_for(grant: &GrantedClaim, wildcard: IpAddr) -> Arc<ServiceConfig> {
    let listen = grant.resource.ports().map(|ports| WithPortRange {
        first: (wildcard, ports.first).into(),
        extra_ports: ports.last - ports.first,
    });
    farspan_forward::claimed_service(grant.name(), listen, grant.protocols, grant.members()).into()
}

/// The claims that the node with this state folder makes, if it runs and may be asked.
pub async fn claims_of_node_in(state_dir: PathBuf) -> Vec<ClaimStatus> {
    let ask = async {
        let Some(mut node) = state_dir::connect(&state_dir).await? else {
            return Ok(Vec::new());
        };
        let status: Status = control::call(&mut node, &ControlRequest::Status).await?;
        let published = status.services.into_iter().filter(|service| service.kind == "publish");
        anyhow::Ok(published.flat_map(|service| service.claims).collect())
    };
    ask.await
        .inspect_err(|error| debug!("cannot ask the node for its names: {error:#}"))
        .unwrap_or_default()
}
