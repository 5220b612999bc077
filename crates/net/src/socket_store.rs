//! Listening sockets, which are kept apart from the services that use them. A socket stays open and
//! keeps queueing for as long as any holder has it, so a reload or an upgrade refuses no client.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use farspan_model::Protocol;
use farspan_sys::listen;
use farspan_sys::listen::ListenOptions;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Socket, Type};

use crate::own_ports::PortRegistration;

/// Identifies a group of listening sockets. Its serialised form passes between a supervisor and a
/// worker of a later version.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ListenKey {
    pub address: SocketAddr,
    pub udp: bool,
    pub mptcp: bool,
    /// Whether packets are steered to the sockets by their QUIC connection IDs.
    pub quic: bool,
    /// This tells apart the keys with port 0, for which the kernel chooses. They never share a
    /// port.
    pub owner: Option<String>,
}

/// Where a node gets its listening sockets: its own [`SocketStore`], or its supervisor's.
pub trait Binder: Send + Sync {
    /// Returns `count` new sockets, or copies of those that are already bound for `key`.
    fn bind(&self, key: &ListenKey, count: usize) -> io::Result<Vec<Socket>>;

    fn release(&self, key: &ListenKey);
}

/// A node's hold on the sockets of one key, until it is dropped. A node has at most one for each
/// key.
pub struct BoundSockets {
    /// The bound address, which has the port that the kernel chose if the key's is 0.
    pub address: SocketAddr,
    pub sockets: Vec<Socket>,
    key: ListenKey,
    binder: Arc<dyn Binder>,
    _registration: PortRegistration,
}

#[derive(Default)]
pub struct SocketStore {
    groups: HashMap<ListenKey, ReuseportGroup>,
    activated: Vec<ActivatedSocket>,
}

/// A socket from the service manager, which is never closed.
struct ActivatedSocket {
    address: SocketAddr,
    socket: Socket,
}

struct ReuseportGroup {
    sockets: Vec<Socket>,
    holders: HashSet<u32>,
}

impl ListenKey {
    /// `owner` names the listener, and must be unique on the node.
    pub fn new(protocol: Protocol, address: SocketAddr, owner: impl std::fmt::Display) -> Self {
        let owner = (address.port() == 0).then(|| owner.to_string());
        Self { address, udp: protocol == Protocol::Udp, mptcp: false, quic: false, owner }
    }

    fn protocol(&self) -> Protocol {
        if self.udp { Protocol::Udp } else { Protocol::Tcp }
    }
}

impl BoundSockets {
    pub fn new(binder: &Arc<dyn Binder>, key: ListenKey, count: usize) -> io::Result<Self> {
        let sockets = binder.bind(&key, count)?;
        let address = sockets.first().and_then(local_address).unwrap_or(key.address);
        let _registration = PortRegistration::new(key.protocol(), address);
        Ok(Self { address, sockets, key, binder: binder.clone(), _registration })
    }
}

impl Drop for BoundSockets {
    fn drop(&mut self) {
        self.binder.release(&self.key);
    }
}

impl SocketStore {
    /// Creates a store with the sockets of systemd's socket activation, if there are any.
    pub fn activated() -> io::Result<Self> {
        let mut store = Self::default();
        for socket in farspan_sys::systemd::activated_sockets()? {
            if let Some(address) = local_address(&socket) {
                listen::adopt(&socket, address)?;
                store.activated.push(ActivatedSocket { address, socket });
            }
        }
        Ok(store)
    }

    /// Adds `holder` to the sockets of `key`, and opens them if needed. The error is for the
    /// operator.
    pub fn bind(&mut self, holder: u32, key: &ListenKey, count: usize) -> io::Result<&[Socket]> {
        let mut group = match self.groups.remove(key) {
            Some(group) => group,
            None => ReuseportGroup {
                sockets: self.open(key, count).map_err(|error| bind_error(key, &error))?,
                holders: HashSet::new(),
            },
        };
        group.holders.insert(holder);
        Ok(&self.groups.entry(key.clone()).insert_entry(group).into_mut().sockets)
    }

    pub fn release(&mut self, holder: u32, key: &ListenKey) {
        if self.groups.get_mut(key).is_some_and(|group| group.remove_holder(holder)) {
            self.groups.remove(key);
        }
    }

    pub fn release_all(&mut self, holder: u32) {
        self.groups.retain(|_, group| !group.remove_holder(holder));
    }

    /// Returns the addresses of the activated sockets that nothing listens on.
    pub fn unused_activated(&self) -> impl Iterator<Item = SocketAddr> {
        self.activated
            .iter()
            .filter(|activated| !self.groups.keys().any(|key| activated.matches(key)))
            .map(|activated| activated.address)
    }

    fn open(&self, key: &ListenKey, count: usize) -> io::Result<Vec<Socket>> {
        if let Some(activated) = self.activated.iter().find(|activated| activated.matches(key)) {
            return Ok(vec![activated.socket.try_clone()?]);
        }
        let address = key.address;
        match self.listen(key, address, count) {
            // `[::]` means every address that the machine has, even if it has no IPv6.
            Err(error) if address.ip().is_unspecified() && listen::lacks_ipv6(address, &error) => {
                self.listen(key, (Ipv4Addr::UNSPECIFIED, address.port()).into(), count)
            }
            result => result,
        }
    }

    fn listen(
        &self,
        key: &ListenKey,
        address: SocketAddr,
        count: usize,
    ) -> io::Result<Vec<Socket>> {
        let listen = if key.udp { listen::udp } else { listen::tcp };
        let options = ListenOptions { count, mptcp: key.mptcp, overlaps_own: false };
        let is_on_port = |(own, group): (&ListenKey, &ReuseportGroup)| {
            let address = group.sockets.first().and_then(local_address);
            own.udp == key.udp
                && address.is_some_and(|address| address.port() == key.address.port())
        };
        match listen(address, options) {
            // This happens when a service moves from one address to the wildcard.
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && key.owner.is_none()
                    && self.groups.iter().any(is_on_port) =>
            {
                listen(address, ListenOptions { overlaps_own: true, ..options })
            }
            result => result,
        }
    }
}

impl ReuseportGroup {
    /// Returns whether `holder` was the last.
    fn remove_holder(&mut self, holder: u32) -> bool {
        self.holders.remove(&holder) && self.holders.is_empty()
    }
}

impl Binder for Mutex<SocketStore> {
    fn bind(&self, key: &ListenKey, count: usize) -> io::Result<Vec<Socket>> {
        let copies: io::Result<_> =
            self.lock().bind(0, key, count)?.iter().map(Socket::try_clone).collect();
        copies.inspect_err(|_| self.release(key))
    }

    fn release(&self, key: &ListenKey) {
        self.lock().release(0, key);
    }
}

impl ActivatedSocket {
    fn matches(&self, key: &ListenKey) -> bool {
        let ip = self.address.ip();
        // systemd binds a bare port to `[::]`, which stands in for either wildcard.
        let is_wildcard = ip == Ipv6Addr::UNSPECIFIED && key.address.ip().is_unspecified();
        self.address.port() == key.address.port()
            && (ip == key.address.ip() || is_wildcard)
            && self.socket.r#type().is_ok_and(|kind| (kind == Type::DGRAM) == key.udp)
    }
}

fn local_address(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

fn bind_error(key: &ListenKey, error: &io::Error) -> io::Error {
    let address = key.address;
    let protocol = key.protocol();
    let cause = match error.kind() {
        ErrorKind::AddrInUse => format!(
            "the port is in use; `ss -lnp --{protocol} sport {}` shows by what",
            address.port()
        ),
        ErrorKind::AddrNotAvailable => "this machine does not have that address".into(),
        ErrorKind::PermissionDenied => {
            "permission denied; a port below 1024 needs root or CAP_NET_BIND_SERVICE, which `sudo setcap cap_net_bind_service=+ep \"$(command -v farspan)\"` grants".into()
        }
        _ if listen::lacks_ipv6(address, error) => "this machine has IPv6 switched off".into(),
        _ => error.to_string(),
    };
    io::Error::new(error.kind(), format!("cannot listen on {address} ({protocol}): {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_keeps_its_port_until_its_last_holder_releases_it() {
        let mut store = SocketStore::default();
        let key = ListenKey::new(Protocol::Tcp, ([127, 0, 0, 1], 0).into(), "test");
        let address = local_address(&store.bind(1, &key, 2).unwrap()[0]);
        assert_eq!(store.bind(2, &key, 3).unwrap().len(), 2);
        store.release_all(1);
        assert_eq!(local_address(&store.bind(2, &key, 2).unwrap()[1]), address);
        store.release(2, &key);
        assert!(store.groups.is_empty());
    }

    #[test]
    fn an_activated_ipv6_wildcard_serves_either_wildcard_of_its_port_and_protocol() {
        let socket = Socket::new(socket2::Domain::IPV4, Type::STREAM, None).unwrap();
        let activated = ActivatedSocket { address: "[::]:80".parse().unwrap(), socket };
        let matches = |protocol, address: &str| {
            activated.matches(&ListenKey::new(protocol, address.parse().unwrap(), ""))
        };
        assert!(matches(Protocol::Tcp, "0.0.0.0:80") && matches(Protocol::Tcp, "[::]:80"));
        assert!(!matches(Protocol::Tcp, "[::1]:80") && !matches(Protocol::Tcp, "[::]:81"));
        assert!(!matches(Protocol::Udp, "[::]:80"));
    }
}
