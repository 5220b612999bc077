//! What a node offers. A flow comes in by a port, its door reads what precedes its data and admits
//! it to a service, the service yields a target, and the router reaches that. Any way in thus works
//! with any way out.

pub mod connect;
mod crowd;
mod door;
mod exit;
mod forward;
mod handover;
mod kind;
mod login;
mod port;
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
pub use handover::Tie;
pub use proxy::vpn::{Advice, VpnStatus};
pub use route::Router;
pub use service::{Materials, Service, relays};
pub use set::{Prepared, Services};
pub use site::SiteCounts;
pub use targets::MemberStatus;
