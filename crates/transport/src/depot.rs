//! Listening sockets, kept apart from whoever serves them. A socket stays open, and goes on queueing,
//! for as long as any holder has it, so a reload or a new worker refuses nobody.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use farspan_model::Protocol;
use farspan_sys::listen::{self, Options};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Socket, Type};

use crate::own_ports::OwnPort;

/// What is listened on. It passes between a supervisor and a worker of a later version.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spot {
    pub address: SocketAddr,
    pub udp: bool,
    pub mptcp: bool,
    /// The sockets are steered by QUIC's connection IDs.
    pub quic: bool,
    /// Tells apart those whose port the kernel chooses. One that has an owner never shares its port.
    pub owner: Option<String>,
}

/// Where a node gets its listening sockets: its own [`Depot`], or its supervisor's.
pub trait Binder: Send + Sync {
    /// `count` sockets, or however many the spot has already.
    fn bind(&self, spot: &Spot, count: usize) -> io::Result<Vec<Socket>>;

    fn release(&self, spot: &Spot);
}

/// A hold on a spot, until it is dropped. A node takes at most one on each.
pub struct Bound {
    /// With the port that the kernel chose, if it was asked to.
    pub address: SocketAddr,
    pub sockets: Vec<Socket>,
    spot: Spot,
    binder: Arc<dyn Binder>,
    _listed: OwnPort,
}

#[derive(Default)]
pub struct Depot {
    groups: HashMap<Spot, Group>,
    /// From the service manager. They are never closed.
    activated: Vec<(SocketAddr, Socket)>,
}

struct Group {
    sockets: Vec<Socket>,
    holders: HashSet<u32>,
}

impl Spot {
    /// `owner` names what listens, among all else on the node.
    pub fn new(protocol: Protocol, address: SocketAddr, owner: impl std::fmt::Display) -> Self {
        let owner = (address.port() == 0).then(|| owner.to_string());
        Self { address, udp: protocol == Protocol::Udp, mptcp: false, quic: false, owner }
    }
}

impl Bound {
    pub fn new(binder: &Arc<dyn Binder>, spot: Spot, count: usize) -> io::Result<Self> {
        let sockets = binder.bind(&spot, count)?;
        let address = sockets.first().and_then(local_address).unwrap_or(spot.address);
        let _listed = OwnPort::new(if spot.udp { Protocol::Udp } else { Protocol::Tcp }, address);
        Ok(Self { address, sockets, spot, binder: binder.clone(), _listed })
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        self.binder.release(&self.spot);
    }
}

impl Depot {
    /// A depot that has the sockets of systemd's socket activation, if there are any.
    pub fn activated() -> io::Result<Self> {
        let mut depot = Self::default();
        for socket in farspan_sys::process::activated_sockets()? {
            if let Some(address) = local_address(&socket) {
                listen::adopt(&socket, address)?;
                depot.activated.push((address, socket));
            }
        }
        Ok(depot)
    }

    /// The error names the address, and says what to do about it.
    pub fn bind(&mut self, holder: u32, spot: &Spot, count: usize) -> io::Result<&[Socket]> {
        let mut group = match self.groups.remove(spot) {
            Some(group) => group,
            None => Group {
                sockets: self.open(spot, count).map_err(|error| explain(spot, &error))?,
                holders: HashSet::new(),
            },
        };
        group.holders.insert(holder);
        Ok(&self.groups.entry(spot.clone()).insert_entry(group).into_mut().sockets)
    }

    pub fn release(&mut self, holder: u32, spot: &Spot) {
        if self.groups.get_mut(spot).is_some_and(|group| group.is_left_empty_by(holder)) {
            self.groups.remove(spot);
        }
    }

    pub fn release_all(&mut self, holder: u32) {
        self.groups.retain(|_, group| !group.is_left_empty_by(holder));
    }

    /// The addresses of activated sockets that nothing listens on.
    pub fn unclaimed(&self) -> impl Iterator<Item = SocketAddr> {
        let is_claimed = |activated| self.groups.keys().any(|spot| serves(activated, spot));
        self.activated
            .iter()
            .filter(move |&activated| !is_claimed(activated))
            .map(|(address, _)| *address)
    }

    fn open(&self, spot: &Spot, count: usize) -> io::Result<Vec<Socket>> {
        if let Some((_, socket)) = self.activated.iter().find(|activated| serves(activated, spot)) {
            return Ok(vec![socket.try_clone()?]);
        }
        match self.listen(spot, spot.address, count) {
            // `[::]` means every address that the machine has.
            Err(error)
                if spot.address.ip().is_unspecified()
                    && listen::lacks_ipv6(spot.address, &error) =>
            {
                self.listen(spot, (Ipv4Addr::UNSPECIFIED, spot.address.port()).into(), count)
            }
            outcome => outcome,
        }
    }

    fn listen(&self, spot: &Spot, address: SocketAddr, count: usize) -> io::Result<Vec<Socket>> {
        let listen = if spot.udp { listen::udp } else { listen::tcp };
        let options = Options { count, mptcp: spot.mptcp, beside_own: false };
        let is_on_port = |(own, group): (&Spot, &Group)| {
            let address = group.sockets.first().and_then(local_address);
            own.udp == spot.udp
                && address.is_some_and(|address| address.port() == spot.address.port())
        };
        match listen(address, options) {
            // As when a service moves from one address to the wildcard.
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && spot.owner.is_none()
                    && self.groups.iter().any(is_on_port) =>
            {
                listen(address, Options { beside_own: true, ..options })
            }
            outcome => outcome,
        }
    }
}

impl Group {
    fn is_left_empty_by(&mut self, holder: u32) -> bool {
        self.holders.remove(&holder) && self.holders.is_empty()
    }
}

impl Binder for Mutex<Depot> {
    fn bind(&self, spot: &Spot, count: usize) -> io::Result<Vec<Socket>> {
        let copies: io::Result<_> =
            self.lock().bind(0, spot, count)?.iter().map(Socket::try_clone).collect();
        copies.inspect_err(|_| self.release(spot))
    }

    fn release(&self, spot: &Spot) {
        self.lock().release(0, spot);
    }
}

/// systemd binds a bare port to `[::]`, which stands in for either wildcard.
fn serves((address, socket): &(SocketAddr, Socket), spot: &Spot) -> bool {
    let ips = [address.ip(), spot.address.ip()];
    address.port() == spot.address.port()
        && (ips[0] == ips[1] || ips[0].is_ipv6() && ips.iter().all(|ip| ip.is_unspecified()))
        && socket.r#type().is_ok_and(|kind| (kind == Type::DGRAM) == spot.udp)
}

fn local_address(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

fn explain(spot: &Spot, error: &io::Error) -> io::Error {
    let (address, protocol) = (spot.address, if spot.udp { Protocol::Udp } else { Protocol::Tcp });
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
