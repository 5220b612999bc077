//! How a node meets the network: its threads, listeners, DNS, dialer and TLS.

mod dial;
mod dns;
mod egress;
pub mod handshake_limit;
mod local_networks;
pub mod own_ports;
pub mod proto;
mod random;
mod read_ahead;
mod runtimes;
mod socket_store;
mod tcp;
pub mod tls;
mod udp;

pub use dial::{CONNECT_TIMEOUT, DialOptions, Dialer, Family};
pub use dns::DnsAnswer;
pub use egress::Egress;
pub use random::random;
pub use read_ahead::{HANDSHAKE_TIMEOUT, ReadAhead};
pub use runtimes::Runtimes;
pub use socket_store::{Binder, BoundSockets, ListenKey, SocketStore};
pub use tcp::TcpListener;
pub use udp::{UdpFlowKey, UdpHandler, UdpListener};
