//! The addresses that this process listens on. A node's listeners may trust what comes from its own
//! machine, so whoever dials for another party must be able to tell that an address is one of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use farspan_model::{Protocol, embedded_ipv4};
use parking_lot::RwLock;
use tokio::sync::watch;

/// The listeners on each port. One that is held twice is there twice.
static REGISTERED: RwLock<BTreeMap<u16, Vec<(Protocol, IpAddr)>>> = RwLock::new(BTreeMap::new());
static ADDITIONS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

/// Keeps a listener on the list until it is dropped.
#[derive(Debug)]
pub struct PortRegistration {
    protocol: Protocol,
    ip: IpAddr,
    port: u16,
}

impl PortRegistration {
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        REGISTERED.write().entry(address.port()).or_default().push((protocol, ip));
        ADDITIONS.send_replace(());
        Self { protocol, ip, port: address.port() }
    }
}

impl Drop for PortRegistration {
    fn drop(&mut self) {
        let mut listed = REGISTERED.write();
        let Some(on_port) = listed.get_mut(&self.port) else { return };
        if let Some(index) = on_port.iter().position(|it| *it == (self.protocol, self.ip)) {
            on_port.swap_remove(index);
        }
        if on_port.is_empty() {
            listed.remove(&self.port);
        }
    }
}

/// Whether what this machine sends to `address` would arrive at one of the listeners. If the kernel
/// cannot be asked, every address counts on the port of a wildcard listener.
pub fn contains(protocol: Protocol, address: SocketAddr) -> bool {
    let Some(on_port) = REGISTERED.read().get(&address.port()).cloned() else { return false };
    // Linux takes a wildcard as a destination to mean loopback.
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    let takes = |own: IpAddr, ip: IpAddr| {
        // The IPv6 wildcard takes both families.
        let is_wildcard = own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4());
        own == ip || is_wildcard && farspan_sys::route::is_local(ip).unwrap_or(true)
    };
    on_port
        .into_iter()
        .filter(|(own, _)| *own == protocol)
        .any(|(_, own)| [ip].into_iter().chain(embedded_ipv4(ip)).any(|ip| takes(own, ip)))
}

/// Whether each of `ports` has a listener.
pub fn contains_all(ports: &RangeInclusive<u16>) -> bool {
    let listed = REGISTERED.read();
    ports.clone().all(|port| listed.contains_key(&port))
}

/// Keeps all of today's listeners on the list, for a worker that leaves them to its successor.
pub fn register_all() -> Vec<PortRegistration> {
    let listed = REGISTERED.read().clone();
    let keep = |(port, on_port): (u16, Vec<(Protocol, IpAddr)>)| {
        on_port
            .into_iter()
            .map(move |(protocol, ip)| PortRegistration::new(protocol, (ip, port).into()))
    };
    listed.into_iter().flat_map(keep).collect()
}

/// Changes whenever a listener is added.
pub fn subscribe() -> watch::Receiver<()> {
    ADDITIONS.subscribe()
}
