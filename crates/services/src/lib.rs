//! What a node offers. A flow comes in by a port, its door reads what precedes its data and admits
//! it to a service, the service yields a target, and the router reaches that. Any way in thus works
//! with any way out.

pub mod connect;
mod crowd;
mod exit;
mod forward;
mod handover;
mod kind;
mod listener;
mod listener_config;
mod login;
pub mod postgres;
pub mod probe;
mod proxy;
pub mod publish;
mod route;
mod service;
mod set;
mod siblings;
mod site;
mod targets;
mod validation;
pub mod vpn;

pub use exit::Exit;
pub use handover::UdpHandover;
pub use proxy::vpn::{VpnAdvice, VpnStatus};
pub use route::Router;
pub use service::{RunningService, ServiceResources, relays};
pub use set::{PreparedServices, ServiceSet};
pub use site::SiteCounts;
pub use targets::MemberStatus;
