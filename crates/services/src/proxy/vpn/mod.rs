//! `vpn` in a proxy: CONNECT-IP (RFC 9484). Each tunnel is one flow, and its packets are routed by
//! this machine's kernel.

mod advice;
mod gateway;
mod policy;
mod pool;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use advice::Advice;
use farspan_flow::Permit;
use farspan_model::{Ending, Party, Protocol, Reach, Reason, Routes, Scope, Target, overlap};
use farspan_transport::http::Capsules;
use farspan_transport::tun::Sieve;
use farspan_wire::ip::notice::Notice;
pub use gateway::VpnStatus;
pub(crate) use gateway::{Gateway, Grounds};
use gateway::{Holder, Tenancy};
use http::HeaderValue;
use ipnet::IpNet;
use parking_lot::Mutex;
use policy::Judge;
use pool::Pool;

use super::Desk;
use super::charter::Charter;
use crate::login::LoginAttempt;

/// What a client asks for.
pub(super) struct Wish<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An error is told only to a client that may use the proxy.
    pub scope: Result<Scope, Ending>,
    pub device: Option<&'a HeaderValue>,
}

/// A request that has been granted.
pub(super) struct Tunnel {
    tenancy: Tenancy,
    bounds: Bounds,
    /// What it was granted by.
    charter: Arc<Charter>,
}

/// What a tunnel is limited to, whatever the rules.
#[derive(Clone)]
struct Bounds {
    scope: Scope,
    /// The scope's addresses. A name is looked up once.
    reach: Vec<IpNet>,
    user: Option<Arc<String>>,
    would_refuse: Arc<AtomicBool>,
}

impl Desk {
    pub async fn grant_tunnel(
        &self,
        permit: &mut Permit,
        wish: Wish<'_>,
    ) -> Result<Tunnel, Ending> {
        let (charter, client) = (self.charter_for(permit)?, permit.record().client.ip());
        permit.record().target =
            wish.scope.clone().ok().map(|it| Target::Network(it.into()).into());
        let user = charter.users.identify(wish.login, client).await;
        let holder =
            user.map(|user| Holder::new(user.map(|it| it.name.as_str()), wish.device, client));
        if let (Ok(holder), Some(gateway)) = (&holder, &charter.gateway) {
            gateway.displace(holder).await;
        }
        // A client that is past its limits must not learn whether it has guessed right.
        permit.admit()?;
        let holder = holder?;
        let user = charter.admit(permit, wish.login).await?.map(|user| user.name.clone());
        let (scope, gateway) = (wish.scope?, charter.gateway.as_ref().ok_or_else(no_vpn)?);
        let mut bounds = Bounds { scope, reach: Vec::new(), user, would_refuse: Arc::default() };
        bounds.reach = match &bounds.scope.reach {
            Reach::Any => vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())],
            Reach::Prefix(prefix) => vec![*prefix],
            Reach::Name(name) => Judge::new(&charter, &bounds)?.resolve(name).await?,
        };
        if bounds.scope.reach != Reach::Any && bounds.routes(&charter)?.spans().is_empty() {
            return Err(denial(&bounds.scope.reach));
        }
        let tenancy = gateway.lease(&holder)?;
        permit.record().connect = Some(permit.age());
        Ok(Tunnel { tenancy, bounds, charter })
    }
}

impl Tunnel {
    /// Returns when the tunnel has ended. A reload changes its addresses, routes and rules in place.
    pub async fn carry(mut self, desk: &Desk, permit: &Permit, capsules: Capsules) {
        let (outlet, mut reloads) = match self.tenancy.attach(capsules, permit.budget()) {
            Ok(outlet) => (outlet, desk.charter.subscribe()),
            Err(ending) => {
                permit.record().ending.get_or_insert(ending);
                return;
            }
        };
        let (addresses, terms) = (Mutex::new(Vec::new()), self.charter.terms(Protocol::Ip));
        let would_refuse = self.bounds.would_refuse.clone();
        let follow = async {
            let mut routes = None;
            loop {
                let charter = reloads.borrow_and_update().clone();
                match self.adopt(charter, permit) {
                    Ok(sieve) => {
                        // Routes first, so that a client with an address has all it needs.
                        if routes.replace(sieve.routes.clone()).as_ref() != Some(&sieve.routes) {
                            outlet.tell(&Notice::Advertise(sieve.routes.clone()));
                        }
                        if std::mem::replace(&mut *addresses.lock(), sieve.addresses.clone())
                            != sieve.addresses
                        {
                            outlet.tell(&Notice::assign(&sieve.addresses, &[]));
                        }
                        outlet.set_sieve(sieve);
                    }
                    Err(ending) => outlet.end(ending),
                }
                // The desk outlives its requests.
                let _ = reloads.changed().await;
            }
        };
        // Addresses and routes that a client offers are of no use here.
        let hear = |notice| {
            if let Notice::Request(requests) = notice {
                outlet.tell(&Notice::assign(&addresses.lock(), &requests));
            }
        };
        let note = std::future::poll_fn(|_| {
            if would_refuse.load(Relaxed) {
                permit.record().would_refuse = true;
            }
            std::task::Poll::Pending
        });
        tokio::select! { biased; () = follow => {}, () = outlet.carry(permit, terms, hear) => {}, () = note => {} }
    }

    fn adopt(&mut self, charter: Arc<Charter>, permit: &Permit) -> Result<Sieve, Ending> {
        charter.objection(&self.charter, &permit.record()).map_or(Ok(()), Err)?;
        let pool = Pool(&charter.plan.vpn.as_ref().ok_or_else(no_vpn)?.pools);
        let shrunk =
            || Ending::new(Reason::OutOfAddresses, Party::Node).because("the pool has shrunk");
        let mut addresses = pool.addresses(self.tenancy.place).ok_or_else(shrunk)?;
        addresses
            .retain(|ip| self.bounds.reach.iter().any(|it| it.addr().is_ipv4() == ip.is_ipv4()));
        permit.record().address = addresses.first().map(|&ip| SocketAddr::new(ip, 0));
        let (routes, mut judge) =
            (self.bounds.routes(&charter)?, Judge::new(&charter, &self.bounds)?);
        self.charter = charter;
        Ok(Sieve {
            addresses: addresses.into_iter().map(IpNet::from).collect(),
            routes,
            policy: Some(Box::new(move |packet| judge.allows(packet))),
        })
    }
}

impl Bounds {
    fn routes(&self, charter: &Charter) -> Result<Routes, Ending> {
        let vpn = charter.plan.vpn.as_ref().ok_or_else(no_vpn)?;
        let offered = vpn.routes.iter().chain(vpn.pools.iter().filter(|_| vpn.client_to_client));
        let within =
            offered.flat_map(|&route| self.reach.iter().filter_map(move |&it| overlap(route, it)));
        Ok(Routes::of(within, self.scope.protocol))
    }
}

fn no_vpn() -> Ending {
    Ending::new(Reason::Unsupported, Party::Client).because("this proxy has no `vpn`")
}

fn denial(reach: &Reach) -> Ending {
    Ending::new(Reason::TargetDenied, Party::Node)
        .because(format_args!("the proxy's routes and rules do not allow {reach}"))
}
