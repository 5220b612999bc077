//! A VPN over CONNECT-IP (RFC 9484): IP packets between a TUN device and an HTTP tunnel.
//!
//! ```text
//! TUN queue → TunEndpoint (filter, segment)  → pump → MasqueTunnel → QUIC datagrams or capsules
//! TUN queue ← TunEndpoint (filter, coalesce) ← pump ← MasqueTunnel
//! ```
//!
//! | Module | Owns |
//! |---|---|
//! | `config` | the `vpn` table of a `[[proxy]]` |
//! | `gateway` | the server: its device, leases and tunnels. `farspan-proxy` authorizes each tunnel |
//! | `client` | `farspan vpn`: its addresses and routes, and reconnecting |
//! | `tun` | the device and the data path above, which both sides share |
//! | `proto` | packets and offloads, the packet filter, the address pool, leases, routes, liveness |

pub mod client;
mod config;
mod gateway;
pub mod proto;
mod tun;

pub use config::VpnConfig;
pub use gateway::{GatewayTunnel, LeaseGuard, LeaseOwner, ResolvedScope, VpnGateway, VpnStatus};
