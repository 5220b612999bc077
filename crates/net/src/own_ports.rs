//! The addresses that this process listens on. A node's listeners may trust what comes from their
//! own machine, so code that dials for another party must be able to recognise those addresses.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use farspan_model::{Protocol, embedded_ipv4};
use parking_lot::RwLock;
use tokio::sync::watch;

/// The listeners on each port. One that is registered twice appears twice.
static REGISTERED: RwLock<BTreeMap<u16, Vec<Listener>>> = RwLock::new(BTreeMap::new());
static ADDITIONS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

/// Keeps a listener registered until this is dropped.
#[derive(Debug)]
pub struct PortRegistration(Listener);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Listener {
    protocol: Protocol,
    ip: IpAddr,
    port: u16,
}

impl PortRegistration {
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Listener { protocol, ip: address.ip().to_canonical(), port: address.port() }.register()
    }
}

impl Drop for PortRegistration {
    fn drop(&mut self) {
        let mut registered = REGISTERED.write();
        let Some(listeners) = registered.get_mut(&self.0.port) else { return };
        if let Some(index) = listeners.iter().position(|listener| *listener == self.0) {
            listeners.swap_remove(index);
        }
        if listeners.is_empty() {
            registered.remove(&self.0.port);
        }
    }
}

impl Listener {
    fn register(self) -> PortRegistration {
        REGISTERED.write().entry(self.port).or_default().push(self);
        ADDITIONS.send_replace(());
        PortRegistration(self)
    }

    fn receives(&self, ip: IpAddr) -> bool {
        // The IPv6 wildcard receives both families.
        let is_wildcard = self.ip.is_unspecified() && (self.ip.is_ipv6() || ip.is_ipv4());
        self.ip == ip || is_wildcard && farspan_sys::route::is_local(ip).unwrap_or(true)
    }
}

/// Whether what this machine sends to `address` would arrive at one of the listeners. If the kernel
/// cannot be asked, a wildcard listener is taken to receive every address.
pub fn contains(protocol: Protocol, address: SocketAddr) -> bool {
    let Some(listeners) = REGISTERED.read().get(&address.port()).cloned() else { return false };
    // The kernel takes a wildcard destination to mean loopback.
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    listeners
        .iter()
        .filter(|listener| listener.protocol == protocol)
        .any(|listener| listener.receives(ip) || embedded_ipv4(ip).any(|ip| listener.receives(ip)))
}

/// Whether each of `ports` has a listener.
pub fn contains_all(ports: &RangeInclusive<u16>) -> bool {
    let registered = REGISTERED.read();
    ports.clone().all(|port| registered.contains_key(&port))
}

/// Keeps all current listeners registered, for a worker that hands them to its successor.
pub fn register_all() -> Vec<PortRegistration> {
    let registered = REGISTERED.read().clone();
    registered.into_values().flatten().map(Listener::register).collect()
}

/// Returns a receiver that is notified whenever a listener is added.
pub fn subscribe() -> watch::Receiver<()> {
    ADDITIONS.subscribe()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_recognised_by_any_form_of_its_address_while_it_is_registered() {
        let registration = PortRegistration::new(Protocol::Tcp, "127.0.0.1:9".parse().unwrap());
        let is_own = |address: &str| contains(Protocol::Tcp, address.parse().unwrap());
        for address in ["127.0.0.1:9", "0.0.0.0:9", "[::ffff:127.0.0.1]:9", "[64:ff9b::7f00:1]:9"] {
            assert!(is_own(address), "{address}");
        }
        assert!(!is_own("127.0.0.2:9") && !contains(Protocol::Udp, "127.0.0.1:9".parse().unwrap()));
        drop(registration);
        assert!(!is_own("127.0.0.1:9"));
    }
}
