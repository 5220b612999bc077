//! The services that this node runs for the ports and host names that others have claimed, and
//! what its commands do with its own claims.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_model::Ranged;
use farspan_services::Service;
use farspan_services::publish::{ClaimStatus, Holding, Offers, Reservations};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::Node;
use super::changes::ports_of;
use crate::control::{self, Request};
use crate::state_folder;
use crate::status::Status;

/// Claims that come together are settled together.
const GATHER: Duration = Duration::from_millis(10);
/// How often claims are settled anew, since another program's port or a certificate may have changed.
const RETRY: Duration = Duration::from_secs(5);
/// How long a command that is ending waits for its release to arrive.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

impl Node {
    /// Has the claims of `service` stay reserved for this node when it is detached.
    pub async fn keep_claims_reserved(&self, service: &Service) {
        self.state.lock().await.services.publisher.keep_reserved(service);
    }

    /// Releases the claims of `service`, and waits for that to arrive, since this node may stop next.
    pub async fn release_claims(&self, service: &Service) {
        let released = self.state.lock().await.services.publisher.release(service);
        if timeout(RELEASE_PATIENCE, released).await.is_err() {
            warn!("a node could not be told of the release, so it keeps the reservation");
        }
    }

    /// Has sites with `allowed_hosts` answer to the names that the node in `state_dir` publishes.
    pub async fn allow_names_published_by(&self, state_dir: PathBuf) {
        let source = move || Box::pin(claims_of_node_in(state_dir.clone())) as _;
        self.state.lock().await.services.publisher.elsewhere.set_source(Box::new(source));
    }

    pub(super) async fn host_for_ever(self: Arc<Self>) {
        // They are read at the first claim, by when an earlier worker has stopped changing them.
        let mut reservations = None;
        loop {
            let next_expiry = |all: &Reservations| all.next_expiry(SystemTime::now());
            let expiry = reservations.as_ref().and_then(next_expiry).filter(|it| !it.is_zero());
            let _ = timeout(expiry.unwrap_or(RETRY).min(RETRY), self.host.changed.notified()).await;
            sleep(GATHER).await;
            if let Err(error) = self.settle_claims(&mut reservations).await {
                warn!("cannot open the ports that other nodes claim: {error:#}");
            }
        }
    }

    async fn settle_claims(&self, reservations: &mut Option<Reservations>) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if self.ensure_serving().is_err() || state.claimed.is_empty() && !self.host.has_claims() {
            return Ok(());
        }
        let reservations =
            reservations.get_or_insert_with(|| Reservations::load(&state.plan.node.state_dir));
        let earlier: HashMap<_, _> =
            state.claimed.iter().map(|it| (it.plan.name.clone(), it.clone())).collect();
        let has_ipv6 = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
        let any: IpAddr =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let plan_of = |holding: &Holding| {
            let listen = holding.plot.ports().map(|ports| Ranged {
                first: (any, ports.first).into(),
                more: ports.last - ports.first,
            });
            farspan_config::Service::claimed(
                holding.name(),
                listen,
                holding.protocols,
                holding.members(),
            )
        };
        let (holdings, verdicts) = {
            let ports = LazyCell::new(|| ports_of(&state.plan, state.own().map(|it| &*it.plan)));
            // Each is bound on its own first, so that a port in use or a lack of descriptors refuses one claim.
            let mut trials = Vec::new();
            let mut try_out = |holding: &Holding| {
                if let Some(claimed) = holding.plot.ports()
                    && !earlier.contains_key(&holding.name())
                {
                    let ports = ports.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?;
                    ports.ensure_free(any, claimed.range(), holding.protocols)?;
                    let service = self.compile(state, &[plan_of(holding)])?;
                    trials.push(state.services.prepare(service.iter())?);
                }
                anyhow::Ok(())
            };
            let services = state.services.each().map(|(service, listen)| (&**service, listen));
            let offers = Offers::new(self.mesh().name(), &state.plan.mesh.accept_publish, services);
            self.host.settle(&offers, reservations, SystemTime::now(), |holding| {
                try_out(holding).map_err(|error| error.root_cause().to_string())
            })
        };
        let service = |holding: &Holding| match earlier
            .get(&holding.name())
            .filter(|it| it.plan.targets().eq(&holding.members()))
        {
            Some(same) => Ok(same.clone()),
            None => self.compile(state, &[plan_of(holding)]).map(|mut one| one.remove(0)),
        };
        let claimed = holdings.iter().map(service).collect::<Result<Vec<_>>>()?;
        // Most rounds change nothing.
        if !claimed.iter().map(Arc::as_ptr).eq(state.claimed.iter().map(Arc::as_ptr)) {
            let prepared = state.services.prepare(state.own().chain(&claimed))?;
            state.claimed = claimed;
            state.services.commit(prepared, state.acme.clone(), Vec::new()).await;
        }
        let new: HashSet<_> = state
            .claimed
            .iter()
            .map(|it| &it.plan.name)
            .filter(|&name| !earlier.contains_key(name))
            .collect();
        self.announce(state, |it| new.contains(&it.plan.name));
        reservations.save().await;
        verdicts.announce();
        Ok(())
    }
}

/// The claims that the node with this state folder makes, if it runs and may be asked.
pub async fn claims_of_node_in(state_dir: PathBuf) -> Vec<ClaimStatus> {
    let ask = async {
        let Some(mut node) = state_folder::connect(&state_dir).await? else {
            return Ok(Vec::new());
        };
        let status: Status = control::ask(&mut node, &Request::Status).await?;
        let published = status.services.into_iter().filter(|service| service.kind == "publish");
        anyhow::Ok(published.flat_map(|service| service.claims).collect())
    };
    ask.await
        .inspect_err(|error| debug!("cannot ask the node for its names: {error:#}"))
        .unwrap_or_default()
}
