//! Getting bytes in and out of a node: threads, listeners, DNS, dialers, TLS, QUIC and TUN.

pub mod acme;
mod ahead;
pub mod carrier;
mod cores;
mod depot;
mod dial;
mod dns;
mod egress;
mod fetch;
pub mod grpc;
pub mod http;
pub mod own_ports;
mod quic;
mod random;
pub mod relay;
mod tcp;
pub mod tls;
pub mod tun;
mod udp;

pub use ahead::{Ahead, HANDSHAKE_TIMEOUT};
pub use cores::Cores;
pub use depot::{Binder, Bound, Depot, Spot};
pub use dial::{CONNECT_TIMEOUT, Dialer, Dialing, Family};
pub use dns::Answer;
pub use egress::Egress;
pub use fetch::Fetcher;
pub use random::random;
pub use tcp::TcpListener;
pub use udp::{Caller, Reception, UdpListener};
