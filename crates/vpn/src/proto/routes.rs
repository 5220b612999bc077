//! Which routes a client installs for those that its relay advertises.
//!
//! The device may capture more than the tunnel carries. The packet filter answers the excess with
//! ICMP, so that such traffic fails at once and does not leave by another interface.

use farspan_model::{IpRoutes, ScopeTarget};
use ipnet::IpNet;

#[derive(Default, PartialEq, Eq)]
pub(crate) struct ClientRoutes {
    /// What the tunnel carries.
    pub carried: IpRoutes,
    /// What is routed to the device. Under a full tunnel, that includes the other address family.
    pub captured: IpRoutes,
}

impl ClientRoutes {
    /// `scope` is what the client has asked for. A relay cannot make it route more.
    pub fn new(advertised: IpRoutes, scope: &ScopeTarget) -> Self {
        let carried = match *scope {
            ScopeTarget::Prefix(prefix) => advertised.intersect(prefix),
            ScopeTarget::Any | ScopeTarget::Name(_) => advertised,
        };
        if *scope != ScopeTarget::Any || !carried.is_full_tunnel() {
            return Self { captured: carried.clone(), carried };
        }
        // What a full tunnel leaves out of its own family, such as private networks, stays out.
        let families = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        let others =
            families.into_iter().filter(|&all| !carried.clone().intersect(all).is_full_tunnel());
        Self { captured: IpRoutes::from_prefixes(carried.prefixes(None).chain(others), 0), carried }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unscoped_full_tunnel_captures_more_than_it_carries() {
        for (advertised, scope, captured) in [
            ("0.0.0.0/0", "*", "0.0.0.0/1 128.0.0.0/1 ::/1 8000::/1"),
            ("0.0.0.0/0", "0.0.0.0/0", "0.0.0.0/1 128.0.0.0/1"),
            ("0.0.0.0/0", "10.1.0.0/16", "10.1.0.0/16"),
            ("10.0.0.0/8", "*", "10.0.0.0/8"),
        ] {
            let advertised = IpRoutes::from_prefixes([advertised.parse().unwrap()], 0);
            let routes = ClientRoutes::new(advertised, &scope.parse().unwrap());
            let prefixes: Vec<_> =
                routes.captured.prefixes(None).map(|net| net.to_string()).collect();
            assert_eq!(prefixes.join(" "), captured);
            assert!(routes.carried.ranges().iter().all(|range| range.first.is_ipv4()));
        }
    }
}
