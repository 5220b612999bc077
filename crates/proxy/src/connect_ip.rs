//! Authorizes CONNECT-IP tunnels (RFC 9484) and their packets, which `farspan-vpn` carries. Each
//! tunnel is one flow, and a reload changes its addresses, routes and rules in place.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Instant;

use farspan_flow::Permit;
use farspan_http::MasqueTunnel;
use farspan_model::{
    Authority, CloseCode, CloseReason, Host, Party, Protocol, ScopeTarget, Target, TunnelScope,
};
use farspan_service::login::LoginAttempt;
use farspan_vpn::proto::ip::IpPacket;
use farspan_vpn::{GatewayTunnel, LeaseGuard, LeaseOwner, ResolvedScope, VpnConfig};
use http::HeaderValue;
use ipnet::IpNet;

use crate::ProxyState;
use crate::proto::policy::{ClientPolicy, Destination, Verdict};
use crate::proto::verdict_cache::VerdictCache;
use crate::rules::ProxyRules;

pub(crate) struct IpTunnelRequest<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An invalid scope is reported only to a client that has been admitted.
    pub scope: Result<TunnelScope, CloseReason>,
    pub device: Option<&'a HeaderValue>,
}

/// A request that has been granted.
pub(crate) struct IpTunnel {
    lease: LeaseGuard,
    scope: ResolvedScope,
    authorizer: PacketAuthorizer,
}

/// Applies one snapshot of the rules to one tunnel's packets.
#[derive(Clone)]
struct PacketAuthorizer {
    rules: Arc<ProxyRules>,
    vpn: Arc<VpnConfig>,
    user: Option<Arc<String>>,
    target: ScopeTarget,
    /// Whether a packet has passed only because of `mode = "watch"`.
    would_refuse: Arc<AtomicBool>,
}

impl ProxyState {
    pub async fn open_ip_tunnel(
        &self,
        permit: &mut Permit,
        request: IpTunnelRequest<'_>,
    ) -> Result<IpTunnel, CloseReason> {
        let rules = self.rules_for(permit)?;
        let client = permit.record().client.ip();
        permit.record().target =
            request.scope.clone().ok().map(|scope| Target::Network(scope.into()).into());
        let user = rules.users.authenticate(request.login, client).await;
        let owner = user.map(|user| {
            LeaseOwner::new(user.map(|user| user.name.as_str()), request.device, client)
        });
        if let (Ok(owner), Some(gateway)) = (&owner, &rules.gateway) {
            gateway.evict(owner).await;
        }
        // A client that is past its limits must not learn whether it has guessed the secret.
        permit.admit()?;
        let owner = owner?;
        let user = rules.admit(permit, request.login).await?.map(|user| user.name.clone());
        let TunnelScope { target, protocol } = request.scope?;
        let (gateway, vpn) =
            rules.gateway.clone().zip(rules.config.vpn.clone()).ok_or_else(no_vpn)?;
        let authorizer =
            PacketAuthorizer { rules, vpn, user, target, would_refuse: Arc::default() };
        let scope = ResolvedScope { prefixes: authorizer.resolve_target().await?, protocol };
        if authorizer.target != ScopeTarget::Any
            && scope.routes(&authorizer.vpn).ranges().is_empty()
        {
            return Err(authorizer.target_denied());
        }
        let lease = gateway.lease(&owner)?;
        permit.record().connect = Some(permit.age());
        Ok(IpTunnel { lease, scope, authorizer })
    }
}

impl IpTunnel {
    /// Returns when the tunnel has ended.
    pub async fn run(self, proxy: &ProxyState, permit: &Permit, capsules: MasqueTunnel) {
        let Self { lease, scope, mut authorizer } = self;
        let tunnel = match GatewayTunnel::new(lease, capsules, permit.budget()) {
            Ok(tunnel) => tunnel,
            Err(reason) => {
                permit.record().close_reason.get_or_insert(reason);
                return;
            }
        };
        let options = authorizer.rules.pump_options(Protocol::Ip);
        let would_refuse = authorizer.would_refuse.clone();
        let mut apply = |rules: Arc<ProxyRules>| {
            rules.recheck(&authorizer.rules, &permit.record())?;
            authorizer.vpn = rules.config.vpn.clone().ok_or_else(no_vpn)?;
            authorizer.rules = rules;
            let policy = Box::new(authorizer.clone().into_cached());
            let address = tunnel.configure(&authorizer.vpn, &scope, policy)?;
            permit.record().address = address.map(|ip| SocketAddr::new(ip, 0));
            Ok(())
        };
        let follow_reloads = async {
            let mut reloads = proxy.rules.subscribe();
            loop {
                let rules = reloads.borrow_and_update().clone();
                apply(rules).unwrap_or_else(|reason| tunnel.abort(reason));
                // This cannot fail, since `proxy` holds the sender.
                let _ = reloads.changed().await;
            }
        };
        // This needs no waker, since it is polled after each turn of the tunnel.
        let update_record = poll_fn(|_| {
            if would_refuse.load(Relaxed) {
                permit.record().would_refuse = true;
            }
            Poll::<Infallible>::Pending
        });
        tokio::select! {
            biased;
            () = follow_reloads => {}
            () = tunnel.run(permit, options) => {}
            _ = update_record => {}
        }
    }
}

impl PacketAuthorizer {
    /// Returns the scope's prefixes. A name is resolved once, and yields only the addresses that
    /// the client may reach on some port, so that it learns of no others.
    async fn resolve_target(&self) -> Result<Vec<IpNet>, CloseReason> {
        let name = match &self.target {
            ScopeTarget::Name(name) => name,
            ScopeTarget::Prefix(prefix) => return Ok(vec![*prefix]),
            ScopeTarget::Any => {
                return Ok(vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())]);
            }
        };
        let target = Authority { host: Host::Name(name.clone()), port: 0 };
        let enforced = self.policy().enforced(&target.host, None);
        enforced.check_name(&target).map_err(|_| self.target_denied())?;
        let lookup = self.rules.connector.router.dialer.addresses(name).await;
        let addresses =
            lookup.map_err(|failure| match enforced.mask_dns_error(&target, failure) {
                masked if masked.code == CloseCode::TargetDenied => self.target_denied(),
                failure => failure,
            })?;
        let allowed =
            addresses.into_iter().filter(|&ip| self.allows(Destination { ip, port: None }));
        Ok(allowed.map(IpNet::from).collect())
    }

    fn into_cached(self) -> impl FnMut(&IpPacket<'_>) -> bool {
        let mut cache = VerdictCache::new(Instant::now());
        move |packet| {
            let destination =
                Destination { ip: packet.destination, port: packet.destination_port() };
            cache.repeat(destination).unwrap_or_else(|| {
                cache.get_or_insert_with(Instant::now(), destination, || self.allows(destination))
            })
        }
    }

    fn allows(&self, destination: Destination) -> bool {
        let host = match &self.target {
            ScopeTarget::Name(name) => Host::Name(name.clone()),
            ScopeTarget::Any | ScopeTarget::Prefix(_) => Host::Ip(destination.ip),
        };
        let verdict = self.policy().check_packet(host, destination, &self.vpn);
        self.would_refuse.fetch_or(verdict == Verdict::WouldRefuse, Relaxed);
        verdict != Verdict::Refuse
    }

    fn policy(&self) -> ClientPolicy<'_> {
        self.rules.policy(self.user.as_ref().and_then(|name| self.rules.users.get(name)))
    }

    fn target_denied(&self) -> CloseReason {
        CloseCode::TargetDenied
            .by(Party::Node)
            .with_detail(format_args!("the proxy's routes and rules do not allow {}", self.target))
    }
}

fn no_vpn() -> CloseReason {
    CloseCode::Unsupported.by(Party::Client).with_detail("this proxy has no `vpn`")
}
