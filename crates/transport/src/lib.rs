//! Getting bytes in and out of a node: threads, listeners, DNS, dialers and QUIC.

mod cores;
mod dial;
mod dns;
pub mod quic;
mod tcp;
mod udp;

use std::io;
use std::net::SocketAddr;

pub use cores::Cores;
pub use dial::{CONNECT_TIMEOUT, Dialer, Family, Policy};
use farspan_model::Protocol;
pub use tcp::TcpListener;
pub use udp::UdpListener;

/// The sockets that listen on one address, one for each core.
#[derive(Debug)]
pub struct Bound {
    /// With the port that the kernel chose, if it was asked to.
    pub address: SocketAddr,
    pub sockets: Vec<socket2::Socket>,
}

impl Bound {
    /// The error names the address, and says what to do about it.
    pub fn new(protocol: Protocol, address: SocketAddr, cores: &Cores) -> io::Result<Self> {
        let listen = match protocol {
            Protocol::Tcp => farspan_sys::listen::tcp,
            Protocol::Udp => farspan_sys::listen::udp,
        };
        let sockets = listen(address, cores.count()).map_err(|error| {
            let cause = match error.kind() {
                io::ErrorKind::AddrInUse => {
                    format!(
                        "the port is in use; `ss -lnp --{protocol} sport {}` shows by what",
                        address.port()
                    )
                }
                io::ErrorKind::AddrNotAvailable => "this machine does not have that address".into(),
                io::ErrorKind::PermissionDenied => {
                    "permission denied; a port below 1024 needs root or CAP_NET_BIND_SERVICE".into()
                }
                _ => error.to_string(),
            };
            io::Error::new(
                error.kind(),
                format!("cannot listen on {address} ({protocol}): {cause}"),
            )
        })?;
        Ok(Self { address: sockets[0].local_addr()?.as_socket().unwrap_or(address), sockets })
    }
}
