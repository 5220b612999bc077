//! `vpn` in a proxy: CONNECT-IP (RFC 9484). Each tunnel is one flow, and its packets are routed by
//! this machine's kernel.

mod policy;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farspan_flow::Permit;
use farspan_http::MasqueTunnel;
use farspan_http::proto::connect_ip::IpCapsule;
use farspan_model::{
    CloseCode, CloseReason, IpRoutes, Party, Protocol, ScopeTarget, Target, TunnelScope, overlap,
};
use farspan_service::login::LoginAttempt;
use farspan_vpn::tun::PacketFilter;
use farspan_vpn::{AddressPool, LeaseGuard, LeaseOwner};
use http::HeaderValue;
use ipnet::IpNet;
use parking_lot::Mutex;
use policy::PacketAuthorizer;

use super::ProxyState;
use super::charter::ProxyRules;

/// What a client asks for.
pub(super) struct IpTunnelRequest<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An error is told only to a client that may use the proxy.
    pub scope: Result<TunnelScope, CloseReason>,
    pub device: Option<&'a HeaderValue>,
}

/// A request that has been granted.
pub(super) struct IpTunnel {
    lease: LeaseGuard,
    limits: TunnelLimits,
    /// What it was granted by.
    rules: Arc<ProxyRules>,
}

/// What a tunnel is limited to, whatever the rules.
#[derive(Clone)]
struct TunnelLimits {
    scope: TunnelScope,
    /// The scope's addresses. A name is looked up once.
    prefixes: Vec<IpNet>,
    user: Option<Arc<String>>,
    would_refuse: Arc<AtomicBool>,
}

impl ProxyState {
    pub async fn open_ip_tunnel(
        &self,
        permit: &mut Permit,
        wish: IpTunnelRequest<'_>,
    ) -> Result<IpTunnel, CloseReason> {
        let rules = self.rules_for(permit)?;
        let client = permit.record().client.ip();
        permit.record().target =
            wish.scope.clone().ok().map(|it| Target::Network(it.into()).into());
        let user = rules.users.authenticate(wish.login, client).await;
        let holder =
            user.map(|user| LeaseOwner::new(user.map(|it| it.name.as_str()), wish.device, client));
        if let (Ok(holder), Some(gateway)) = (&holder, &rules.gateway) {
            gateway.evict(holder).await;
        }
        // A client that is past its limits must not learn whether it has guessed right.
        permit.admit()?;
        let holder = holder?;
        let user = rules.admit(permit, wish.login).await?.map(|user| user.name.clone());
        let scope = wish.scope?;
        let gateway = rules.gateway.as_ref().ok_or_else(no_vpn)?;
        let mut limits =
            TunnelLimits { scope, prefixes: Vec::new(), user, would_refuse: Arc::default() };
        limits.prefixes = match &limits.scope.target {
            ScopeTarget::Any => vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())],
            ScopeTarget::Prefix(prefix) => vec![*prefix],
            ScopeTarget::Name(name) => {
                PacketAuthorizer::new(&rules, &limits)?.resolve(name).await?
            }
        };
        if limits.scope.target != ScopeTarget::Any && limits.routes(&rules)?.ranges().is_empty() {
            return Err(target_denied(&limits.scope.target));
        }
        let lease = gateway.lease(&holder)?;
        permit.record().connect = Some(permit.age());
        Ok(IpTunnel { lease, limits, rules })
    }
}

impl IpTunnel {
    /// Returns when the tunnel has ended. A reload changes its addresses, routes and rules in place.
    pub async fn run(mut self, desk: &ProxyState, permit: &Permit, capsules: MasqueTunnel) {
        let (outlet, mut reloads) = match self.lease.attach(capsules, permit.budget()) {
            Ok(outlet) => (outlet, desk.rules.subscribe()),
            Err(close_reason) => {
                permit.record().close_reason.get_or_insert(close_reason);
                return;
            }
        };
        let addresses = Mutex::new(Vec::new());
        let terms = self.rules.pump_options(Protocol::Ip);
        let would_refuse = self.limits.would_refuse.clone();
        let follow = async {
            let mut routes = None;
            loop {
                let charter = reloads.borrow_and_update().clone();
                match self.apply_rules(charter, permit) {
                    Ok(sieve) => {
                        // Routes first, so that a client with an address has all it needs.
                        if routes.replace(sieve.routes.clone()).as_ref() != Some(&sieve.routes) {
                            outlet
                                .send_control(&IpCapsule::RouteAdvertisement(sieve.routes.clone()));
                        }
                        if std::mem::replace(&mut *addresses.lock(), sieve.addresses.clone())
                            != sieve.addresses
                        {
                            outlet.send_control(&IpCapsule::assign(&sieve.addresses, &[]));
                        }
                        outlet.set_filter(sieve);
                    }
                    Err(close_reason) => outlet.abort(close_reason),
                }
                // The desk outlives its requests.
                let _ = reloads.changed().await;
            }
        };
        // Addresses and routes that a client offers are of no use here.
        let hear = |notice| {
            if let IpCapsule::AddressRequest(requests) = notice {
                outlet.send_control(&IpCapsule::assign(&addresses.lock(), &requests));
            }
        };
        let note = std::future::poll_fn(|_| {
            if would_refuse.load(Relaxed) {
                permit.record().would_refuse = true;
            }
            std::task::Poll::Pending
        });
        tokio::select! { biased; () = follow => {}, () = outlet.run(permit, terms, hear) => {}, () = note => {} }
    }

    fn apply_rules(
        &mut self,
        charter: Arc<ProxyRules>,
        permit: &Permit,
    ) -> Result<PacketFilter, CloseReason> {
        charter.recheck(&self.rules, &permit.record()).map_or(Ok(()), Err)?;
        let pool = AddressPool(&charter.config.vpn.as_ref().ok_or_else(no_vpn)?.pools);
        let shrunk = || {
            CloseReason::new(CloseCode::OutOfAddresses, Party::Node)
                .with_detail("the pool has shrunk")
        };
        let mut addresses = pool.addresses(self.lease.index).ok_or_else(shrunk)?;
        addresses
            .retain(|ip| self.limits.prefixes.iter().any(|it| it.addr().is_ipv4() == ip.is_ipv4()));
        permit.record().address = addresses.first().map(|&ip| SocketAddr::new(ip, 0));
        let routes = self.limits.routes(&charter)?;
        let mut judge = PacketAuthorizer::new(&charter, &self.limits)?;
        self.rules = charter;
        Ok(PacketFilter {
            addresses: addresses.into_iter().map(IpNet::from).collect(),
            routes,
            policy: Some(Box::new(move |packet| judge.allows(packet))),
        })
    }
}

impl TunnelLimits {
    fn routes(&self, charter: &ProxyRules) -> Result<IpRoutes, CloseReason> {
        let vpn = charter.config.vpn.as_ref().ok_or_else(no_vpn)?;
        let offered = vpn.routes.iter().chain(vpn.pools.iter().filter(|_| vpn.client_to_client));
        let within = offered
            .flat_map(|&route| self.prefixes.iter().filter_map(move |&it| overlap(route, it)));
        Ok(IpRoutes::from_prefixes(within, self.scope.protocol))
    }
}

fn no_vpn() -> CloseReason {
    CloseReason::new(CloseCode::Unsupported, Party::Client).with_detail("this proxy has no `vpn`")
}

fn target_denied(reach: &ScopeTarget) -> CloseReason {
    CloseReason::new(CloseCode::TargetDenied, Party::Node)
        .with_detail(format_args!("the proxy's routes and rules do not allow {reach}"))
}
