//! The services that this node runs for the ports and host names that others have claimed.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use farspan_model::{NameRule, Ranged};
use farspan_services::Service;
use farspan_services::publish::{ClaimState, Holding};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Node;
use super::changes::ports_of;

/// Claims that come together are settled together.
const GATHER: Duration = Duration::from_millis(10);
/// How often a claim that another program's port is in the way of is tried again.
const RETRY: Duration = Duration::from_secs(5);

impl Node {
    pub(super) async fn host_for_ever(self: Arc<Self>) {
        loop {
            let has_changed = timeout(RETRY, self.host.changed.notified()).await.is_ok();
            sleep(GATHER).await;
            if (has_changed
                || self.host.status().iter().any(|claim| claim.state != ClaimState::Held))
                && let Err(error) = self.settle_claims().await
            {
                warn!("cannot open the ports that other nodes claim: {error:#}");
            }
        }
    }

    async fn settle_claims(&self) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if self.ensure_serving().is_err()
            || state.claimed.is_empty() && self.host.status().is_empty()
        {
            return Ok(());
        }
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
        let ports = ports_of(&state.plan, state.own().map(|it| &*it.plan))?;
        let mut own_hosts = HashMap::new();
        for service in state.own() {
            for rule in service.plan.site().iter().flat_map(|site| &site.hosts) {
                if let NameRule::Exact(host) = rule {
                    own_hosts.entry(&**host).or_insert(&service.plan.name);
                }
            }
        }
        let landlords: Vec<_> = state
            .services
            .each()
            .filter(|(it, _)| it.plan.site().is_some_and(|site| !site.accept_publish.is_empty()))
            .collect();
        // Each is bound on its own first, so that a port in use or a lack of descriptors refuses one claim.
        let mut trials = Vec::new();
        let mut try_out = |holding: &Holding| {
            if let Some(host) = holding.plot.host()
                && let Some(own) = own_hosts.get(&**host)
            {
                bail!("{host} is a host of the site {own}");
            } else if let Some(claimed) =
                holding.plot.ports().filter(|_| !earlier.contains_key(&holding.name()))
            {
                ports.ensure_free(any, claimed.range(), holding.protocols)?;
                trials.push(
                    state.services.prepare(self.compile(state, &[plan_of(holding)])?.iter())?,
                );
            }
            anyhow::Ok(())
        };
        let of_sites =
            state.own().filter_map(|it| it.plan.site()).flat_map(|site| &site.accept_publish);
        let offers: Vec<_> =
            state.plan.mesh.accept_publish.iter().chain(of_sites).cloned().collect();
        let (holdings, verdicts) = self.host.settle(
            &offers,
            |host| url(&landlords, host),
            |holding| try_out(holding).map_err(|error| error.root_cause().to_string()),
        );
        drop(trials);
        let service = |holding: &Holding| match earlier
            .get(&holding.name())
            .filter(|it| it.plan.targets().eq(&holding.members()))
        {
            Some(same) => Ok(same.clone()),
            None => self.compile(state, &[plan_of(holding)]).map(|mut one| one.remove(0)),
        };
        let claimed = holdings.iter().map(service).collect::<Result<Vec<_>>>()?;
        // A refused claim is tried again every few seconds, which mostly changes nothing.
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
        verdicts.announce();
        Ok(())
    }
}

/// Where the first site that has `host` serves it.
fn url(sites: &[(&Arc<Service>, &[Ranged<SocketAddr>])], host: &str) -> String {
    let mut sites = sites.iter().filter(|(it, _)| it.plan.sni.iter().any(|rule| rule.covers(host)));
    match sites.find_map(|(it, listen)| Some((it.plan.tls.is_some(), listen.first()?.first.port())))
    {
        Some((true, 443)) | None => format!("https://{host}"),
        Some((false, 80)) => format!("http://{host}"),
        Some((is_secure, port)) => {
            format!("http{}://{host}:{port}", if is_secure { "s" } else { "" })
        }
    }
}
