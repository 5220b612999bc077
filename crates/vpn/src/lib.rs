//! IP tunnels (RFC 9484), which end at a TUN device.

mod advice;
pub mod client;
mod config;
mod gateway;
mod pool;
pub mod proto;
pub mod tun;

pub use config::VpnConfig;
pub use gateway::{LeaseGuard, LeaseOwner, VpnGateway, VpnStatus};
pub use pool::AddressPool;
