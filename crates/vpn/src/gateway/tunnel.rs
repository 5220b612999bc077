//! One client's tunnel on a gateway: the addresses and routes that the client is told of, and the
//! packet filter that holds it to them.

use std::net::IpAddr;

use farspan_flow::{Budget, Permit, PumpOptions};
use farspan_http::MasqueTunnel;
use farspan_http::proto::connect_ip::IpCapsule;
use farspan_model::{CloseCode, CloseReason, IpRoutes, Party, overlap};
use ipnet::IpNet;
use parking_lot::Mutex;

use super::LeaseGuard;
use crate::VpnConfig;
use crate::proto::filter::{PacketFilter, PacketPolicy};
use crate::proto::ip::is_same_family;
use crate::tun::TunEndpoint;

pub struct GatewayTunnel {
    lease: LeaseGuard,
    endpoint: TunEndpoint,
    advertised: Mutex<Advertised>,
}

/// What the client was last told.
#[derive(Default)]
struct Advertised {
    addresses: Vec<IpNet>,
    routes: Option<IpRoutes>,
}

/// The scope that a client has asked for, with any name in it resolved.
pub struct ResolvedScope {
    pub prefixes: Vec<IpNet>,
    /// 0 stands for every protocol.
    pub protocol: u8,
}

impl GatewayTunnel {
    /// The tunnel passes no packet until it is configured.
    pub fn new(
        lease: LeaseGuard,
        tunnel: MasqueTunnel,
        budget: &Budget,
    ) -> Result<Self, CloseReason> {
        let endpoint = lease.gateway.register(lease.index, tunnel, budget)?;
        Ok(Self { lease, endpoint, advertised: Mutex::default() })
    }

    /// Applies `config`, tells the client what has changed, and returns the client's first address.
    pub fn configure(
        &self,
        config: &VpnConfig,
        scope: &ResolvedScope,
        policy: PacketPolicy,
    ) -> Result<Option<IpAddr>, CloseReason> {
        let Some(mut addresses) = config.pool().addresses(self.lease.index) else {
            let reason = CloseCode::OutOfAddresses.by(Party::Node);
            return Err(reason.with_detail("the pool has shrunk"));
        };
        addresses.retain(|address| scope.prefixes.iter().any(|net| is_same_family(net, address)));
        let routes = scope.routes(config);
        let mut advertised = self.advertised.lock();
        // Routes go first, so that a client which has an address has all that it needs.
        if advertised.routes.as_ref() != Some(&routes) {
            self.endpoint.send_control(&IpCapsule::RouteAdvertisement(routes.clone()));
        }
        if advertised.addresses != addresses {
            self.endpoint.send_control(&IpCapsule::assign(&addresses, &[]));
        }
        *advertised = Advertised { addresses: addresses.clone(), routes: Some(routes.clone()) };
        self.endpoint.set_filter(PacketFilter { addresses, routes, policy: Some(policy) });
        Ok(advertised.addresses.first().map(IpNet::addr))
    }

    /// Carries packets until the tunnel ends.
    pub async fn run(&self, permit: &Permit, options: PumpOptions) {
        // A gateway ignores the addresses and routes that a client offers.
        let on_control = |capsule| {
            if let IpCapsule::AddressRequest(requests) = capsule {
                let answer = IpCapsule::assign(&self.advertised.lock().addresses, &requests);
                self.endpoint.send_control(&answer);
            }
        };
        self.endpoint.run(permit, options, on_control).await;
    }

    pub fn abort(&self, reason: CloseReason) {
        self.endpoint.abort(reason);
    }
}

impl Drop for GatewayTunnel {
    fn drop(&mut self) {
        self.lease.gateway.unregister(self.lease.index, &self.endpoint);
    }
}

impl ResolvedScope {
    /// The part of the VPN's routes that lies within this scope.
    pub fn routes(&self, config: &VpnConfig) -> IpRoutes {
        let peers = config.pools.iter().filter(|_| config.client_to_client);
        let within_scope = config.routes.iter().chain(peers).flat_map(|&route| {
            self.prefixes.iter().filter_map(move |&prefix| overlap(route, prefix))
        });
        IpRoutes::from_prefixes(within_scope, self.protocol)
    }
}
