//! The services that this node runs for the ports and host names that others have claimed, and
//! what its commands do with its own claims.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_model::WithPortRange;
use farspan_service::RunningService;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::Node;
use super::changes::check_ports;
use crate::control::ControlRequest;
use crate::publish::{ClaimStatus, GrantedClaim, Offers, Reservations};
use crate::status::Status;
use crate::{control, state_folder};

/// Claims that come together are settled together.
const DEBOUNCE: Duration = Duration::from_millis(10);
/// How often claims are settled anew, since another program's port or a certificate may have changed.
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
        loop {
            let next_expiry = |all: &Reservations| all.next_expiry(SystemTime::now());
            let expiry = reservations.as_ref().and_then(next_expiry).filter(|it| !it.is_zero());
            let _ = timeout(
                expiry.unwrap_or(RETRY_INTERVAL).min(RETRY_INTERVAL),
                self.claim_server.changed.notified(),
            )
            .await;
            sleep(DEBOUNCE).await;
            if let Err(error) = self.reconcile_claims(&mut reservations).await {
                warn!("cannot open the ports that other nodes claim: {error:#}");
            }
        }
    }

    async fn reconcile_claims(&self, reservations: &mut Option<Reservations>) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if self.ensure_serving().is_err()
            || state.claimed.is_empty() && !self.claim_server.has_claims()
        {
            return Ok(());
        }
        let reservations =
            reservations.get_or_insert_with(|| Reservations::load(&state.config.node.state_dir));
        let previous: HashMap<_, _> =
            state.claimed.iter().map(|it| (it.config.name.clone(), it.clone())).collect();
        let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
        let any: IpAddr =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let plan_of = |holding: &GrantedClaim| {
            let listen = holding.resource.ports().map(|ports| WithPortRange {
                first: (any, ports.first).into(),
                extra_ports: ports.last - ports.first,
            });
            farspan_forward::claimed_service(
                holding.name(),
                listen,
                holding.protocols,
                holding.members(),
            )
        };
        let (holdings, verdicts) = {
            let ports =
                LazyCell::new(|| check_ports(&state.config, state.local().map(|it| &*it.config)));
            // Each is bound on its own first, so that a port in use or a lack of descriptors refuses one claim.
            let mut trials = Vec::new();
            let mut try_out = |holding: &GrantedClaim| {
                if let Some(claimed) = holding.resource.ports()
                    && !previous.contains_key(&holding.name())
                {
                    let ports = ports.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
                    ports.ensure_free(any, claimed.range(), holding.protocols)?;
                    let service = self.build_services(state, &[plan_of(holding).into()])?;
                    trials.push(state.services.prepare(service.iter())?);
                }
                anyhow::Ok(())
            };
            let services = state.services.iter().map(|(service, listen)| (&**service, listen));
            let offers =
                Offers::new(self.mesh().name(), &state.config.mesh.accept_publish, services);
            self.claim_server.allocate(&offers, reservations, SystemTime::now(), |holding| {
                try_out(holding).map_err(|error| error.root_cause().to_string())
            })
        };
        let service = |holding: &GrantedClaim| match previous
            .get(&holding.name())
            .filter(|it| it.config.targets().eq(&holding.members()))
        {
            Some(same) => Ok(same.clone()),
            None => {
                self.build_services(state, &[plan_of(holding).into()]).map(|mut one| one.remove(0))
            }
        };
        let claimed = holdings.iter().map(service).collect::<Result<Vec<_>>>()?;
        // Most rounds change nothing.
        if !claimed.iter().map(Arc::as_ptr).eq(state.claimed.iter().map(Arc::as_ptr)) {
            let prepared = state.services.prepare(state.local().chain(&claimed))?;
            state.claimed = claimed;
            state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        }
        let new: HashSet<_> = state
            .claimed
            .iter()
            .map(|it| &it.config.name)
            .filter(|&name| !previous.contains_key(name))
            .collect();
        self.log_services(state, |it| new.contains(&it.config.name));
        reservations.save().await;
        verdicts.send();
        Ok(())
    }
}

/// The claims that the node with this state folder makes, if it runs and may be asked.
pub async fn claims_of_node_in(state_dir: PathBuf) -> Vec<ClaimStatus> {
    let ask = async {
        let Some(mut node) = state_folder::connect(&state_dir).await? else {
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
