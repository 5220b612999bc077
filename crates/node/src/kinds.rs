//! The kinds of service. The rest of the node knows them only by the traits of `farspan_service`.

use farspan_service::{RunningService, ServiceKind};
use serde::{Deserialize, Serialize};

/// A file's services are read, started and reported in this order.
pub static KINDS: &[&dyn ServiceKind] = &[
    &farspan_forward::ForwardKind,
    &farspan_forward::PublishKind,
    &farspan_proxy::ProxyKind,
    &farspan_site::SiteKind,
    &farspan_postgres::PostgresKind,
];

/// The members that some kinds add to a service's status. Its JSON form is public.
#[derive(Serialize, Deserialize)]
pub struct KindStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http: Option<farspan_site::SiteCounts>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vpn: Option<farspan_vpn::VpnStatus>,
}

impl KindStatus {
    pub fn of(service: &RunningService) -> Self {
        let gateway = service.downcast_ref().and_then(farspan_proxy::Proxy::gateway);
        Self {
            http: service.downcast_ref().map(farspan_site::Site::counts),
            vpn: gateway.map(|gateway| gateway.status()),
        }
    }
}
