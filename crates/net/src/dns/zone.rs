//! Name servers with a zone, such as `fe80::1%lan` (RFC 4007 §11). `hickory` drops the zone, and
//! without it a query leaves by whichever interface the kernel finds first.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hickory_resolver::net::runtime::{RuntimeProvider, TokioRuntimeProvider};

/// One `nameserver` line of resolv.conf(5).
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NameServer {
    pub ip: IpAddr,
    /// The name or the index of an interface.
    pub zone: Option<Arc<str>>,
}

/// Makes the sockets for one server.
#[derive(Clone)]
pub(super) struct ZonedProvider {
    runtime: TokioRuntimeProvider,
    zone: Option<Arc<str>>,
}

impl NameServer {
    /// Returns `None` unless `line` is a valid `nameserver` line.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        let address = words.next().filter(|&word| word == "nameserver").and(words.next())?;
        Some(match address.split_once('%') {
            Some((ip, zone)) => Self { ip: IpAddr::V6(ip.parse().ok()?), zone: Some(zone.into()) },
            None => Self { ip: address.parse().ok()?, zone: None },
        })
    }
}

impl ZonedProvider {
    pub fn new(zone: Option<Arc<str>>) -> Self {
        Self { runtime: TokioRuntimeProvider::default(), zone }
    }

    /// The interface is looked up each time, because it may appear late or be created again.
    fn with_zone(&self, mut server: SocketAddr) -> io::Result<SocketAddr> {
        if let (SocketAddr::V6(server), Some(zone)) = (&mut server, &self.zone) {
            server.set_scope_id(farspan_sys::udp::scope_id(zone)?);
        }
        Ok(server)
    }
}

impl RuntimeProvider for ZonedProvider {
    type Handle = <TokioRuntimeProvider as RuntimeProvider>::Handle;
    type Timer = <TokioRuntimeProvider as RuntimeProvider>::Timer;
    type Udp = <TokioRuntimeProvider as RuntimeProvider>::Udp;
    type Tcp = <TokioRuntimeProvider as RuntimeProvider>::Tcp;

    fn create_handle(&self) -> Self::Handle {
        self.runtime.create_handle()
    }

    fn connect_tcp(
        &self,
        server: SocketAddr,
        source: Option<SocketAddr>,
        timeout: Option<Duration>,
    ) -> BoxFuture<'static, io::Result<Self::Tcp>> {
        let connecting =
            self.with_zone(server).map(|server| self.runtime.connect_tcp(server, source, timeout));
        Box::pin(async { connecting?.await })
    }

    fn bind_udp(
        &self,
        local: SocketAddr,
        server: SocketAddr,
    ) -> BoxFuture<'static, io::Result<Self::Udp>> {
        let binding = self.runtime.bind_udp(local, server);
        if self.zone.is_none() {
            return binding;
        }
        let server = self.with_zone(server);
        Box::pin(async {
            let socket = binding.await?;
            // This ties the socket to the interface, and needs no privilege.
            socket.connect(server?).await?;
            Ok(socket)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_may_be_any_name_that_an_interface_can_have() {
        let zone = |line| NameServer::parse(line).map(|server| server.zone);
        assert_eq!(zone("nameserver fe80::1%br-lan.10 # router"), Some(Some("br-lan.10".into())));
        assert_eq!(zone("\tnameserver  192.0.2.1\r"), Some(None));
        for other in ["# nameserver ::1", "nameserver", "nameserver 192.0.2.1%lan", "search ::1"] {
            assert_eq!(zone(other), None, "{other}");
        }
    }
}
