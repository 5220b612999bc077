//! Listening sockets, kept apart from whoever serves them. A socket stays open, and goes on queueing,
//! for as long as any holder has it, so a reload or a new worker refuses nobody.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use farspan_model::Protocol;
use farspan_sys::listen;
use farspan_sys::listen::ListenOptions;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Socket, Type};

use crate::own_ports::PortRegistration;

/// What is listened on. It passes between a supervisor and a worker of a later version.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ListenKey {
    pub address: SocketAddr,
    pub udp: bool,
    pub mptcp: bool,
    /// The sockets are steered by QUIC's connection IDs.
    pub quic: bool,
    /// Tells apart those whose port the kernel chooses. One that has an owner never shares its port.
    pub owner: Option<String>,
}

/// Where a node gets its listening sockets: its own [`SocketStore`], or its supervisor's.
pub trait Binder: Send + Sync {
    /// `count` sockets, or however many the spot has already.
    fn bind(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<Socket>>;

    fn release(&self, listen_key: &ListenKey);
}

/// A hold on a spot, until it is dropped. A node takes at most one on each.
pub struct BoundSockets {
    /// With the port that the kernel chose, if it was asked to.
    pub address: SocketAddr,
    pub sockets: Vec<Socket>,
    key: ListenKey,
    binder: Arc<dyn Binder>,
    _registration: PortRegistration,
}

#[derive(Default)]
pub struct SocketStore {
    groups: HashMap<ListenKey, ReuseportGroup>,
    /// From the service manager. They are never closed.
    activated: Vec<(SocketAddr, Socket)>,
}

struct ReuseportGroup {
    sockets: Vec<Socket>,
    holders: HashSet<u32>,
}

impl ListenKey {
    /// `owner` names what listens, among all else on the node.
    pub fn new(protocol: Protocol, address: SocketAddr, owner: impl std::fmt::Display) -> Self {
        let owner = (address.port() == 0).then(|| owner.to_string());
        Self { address, udp: protocol == Protocol::Udp, mptcp: false, quic: false, owner }
    }
}

impl BoundSockets {
    pub fn new(binder: &Arc<dyn Binder>, key: ListenKey, count: usize) -> io::Result<Self> {
        let sockets = binder.bind(&key, count)?;
        let address = sockets.first().and_then(local_address).unwrap_or(key.address);
        let _registration =
            PortRegistration::new(if key.udp { Protocol::Udp } else { Protocol::Tcp }, address);
        Ok(Self { address, sockets, key, binder: binder.clone(), _registration })
    }
}

impl Drop for BoundSockets {
    fn drop(&mut self) {
        self.binder.release(&self.key);
    }
}

impl SocketStore {
    /// A depot that has the sockets of systemd's socket activation, if there are any.
    pub fn activated() -> io::Result<Self> {
        let mut depot = Self::default();
        for socket in farspan_sys::systemd::activated_sockets()? {
            if let Some(address) = local_address(&socket) {
                listen::adopt(&socket, address)?;
                depot.activated.push((address, socket));
            }
        }
        Ok(depot)
    }

    /// The error names the address, and says what to do about it.
    pub fn bind(
        &mut self,
        holder: u32,
        listen_key: &ListenKey,
        count: usize,
    ) -> io::Result<&[Socket]> {
        let mut group = match self.groups.remove(listen_key) {
            Some(group) => group,
            None => ReuseportGroup {
                sockets: self
                    .open(listen_key, count)
                    .map_err(|error| bind_error(listen_key, &error))?,
                holders: HashSet::new(),
            },
        };
        group.holders.insert(holder);
        Ok(&self.groups.entry(listen_key.clone()).insert_entry(group).into_mut().sockets)
    }

    pub fn release(&mut self, holder: u32, listen_key: &ListenKey) {
        if self.groups.get_mut(listen_key).is_some_and(|group| group.remove_holder(holder)) {
            self.groups.remove(listen_key);
        }
    }

    pub fn release_all(&mut self, holder: u32) {
        self.groups.retain(|_, group| !group.remove_holder(holder));
    }

    /// The addresses of activated sockets that nothing listens on.
    pub fn unused_activated(&self) -> impl Iterator<Item = SocketAddr> {
        let is_claimed =
            |activated| self.groups.keys().any(|listen_key| matches_key(activated, listen_key));
        self.activated
            .iter()
            .filter(move |&activated| !is_claimed(activated))
            .map(|(address, _)| *address)
    }

    fn open(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<Socket>> {
        if let Some((_, socket)) =
            self.activated.iter().find(|activated| matches_key(activated, listen_key))
        {
            return Ok(vec![socket.try_clone()?]);
        }
        match self.listen(listen_key, listen_key.address, count) {
            // `[::]` means every address that the machine has.
            Err(error)
                if listen_key.address.ip().is_unspecified()
                    && listen::lacks_ipv6(listen_key.address, &error) =>
            {
                self.listen(
                    listen_key,
                    (Ipv4Addr::UNSPECIFIED, listen_key.address.port()).into(),
                    count,
                )
            }
            outcome => outcome,
        }
    }

    fn listen(
        &self,
        listen_key: &ListenKey,
        address: SocketAddr,
        count: usize,
    ) -> io::Result<Vec<Socket>> {
        let listen = if listen_key.udp { listen::udp } else { listen::tcp };
        let options = ListenOptions { count, mptcp: listen_key.mptcp, overlaps_own: false };
        let is_on_port = |(own, group): (&ListenKey, &ReuseportGroup)| {
            let address = group.sockets.first().and_then(local_address);
            own.udp == listen_key.udp
                && address.is_some_and(|address| address.port() == listen_key.address.port())
        };
        match listen(address, options) {
            // As when a service moves from one address to the wildcard.
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && listen_key.owner.is_none()
                    && self.groups.iter().any(is_on_port) =>
            {
                listen(address, ListenOptions { overlaps_own: true, ..options })
            }
            outcome => outcome,
        }
    }
}

impl ReuseportGroup {
    fn remove_holder(&mut self, holder: u32) -> bool {
        self.holders.remove(&holder) && self.holders.is_empty()
    }
}

impl Binder for Mutex<SocketStore> {
    fn bind(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<Socket>> {
        let copies: io::Result<_> =
            self.lock().bind(0, listen_key, count)?.iter().map(Socket::try_clone).collect();
        copies.inspect_err(|_| self.release(listen_key))
    }

    fn release(&self, listen_key: &ListenKey) {
        self.lock().release(0, listen_key);
    }
}

/// systemd binds a bare port to `[::]`, which stands in for either wildcard.
fn matches_key((address, socket): &(SocketAddr, Socket), listen_key: &ListenKey) -> bool {
    let ips = [address.ip(), listen_key.address.ip()];
    address.port() == listen_key.address.port()
        && (ips[0] == ips[1] || ips[0].is_ipv6() && ips.iter().all(|ip| ip.is_unspecified()))
        && socket.r#type().is_ok_and(|kind| (kind == Type::DGRAM) == listen_key.udp)
}

fn local_address(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

fn bind_error(listen_key: &ListenKey, error: &io::Error) -> io::Error {
    let address = listen_key.address;
    let protocol = if listen_key.udp { Protocol::Udp } else { Protocol::Tcp };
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
