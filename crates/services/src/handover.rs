//! UDP flows that pass to the next worker. It opens a twin of each flow's socket to the target, so
//! that a game or a call goes on from the same port.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use farspan_sys::udp::Route;
use farspan_transport::Caller;
use farspan_wire::proxy::Ends;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// One flow. It passes from a worker to one of a later version.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tie {
    pub(crate) listen: SocketAddr,
    /// Which of that address's sockets the kernel gives its datagrams to.
    pub(crate) socket: usize,
    remote: SocketAddr,
    local: Option<IpAddr>,
    claim: Option<[SocketAddr; 2]>,
    pub(crate) leg: Leg,
}

/// A flow's way to its target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Leg {
    pub target: String,
    /// Its key in the pool.
    pub member: u64,
    pub source: SocketAddr,
    pub address: SocketAddr,
}

/// The legs of one socket's flows.
#[derive(Clone, Default)]
pub(crate) struct Legs(Arc<Mutex<HashMap<Caller, Leg>>>);

/// What a flow has inherited, and where it leaves the same for as long as it lives.
pub(crate) struct Heirloom {
    pub inherited: Option<Leg>,
    legs: Legs,
    caller: Caller,
}

impl Tie {
    pub(crate) fn caller(&self) -> Caller {
        let claim = self.claim.map(|[client, server]| Ends { client, server });
        Caller { route: Route { remote: self.remote, local: self.local }, claim }
    }
}

impl Legs {
    pub fn heirloom(&self, caller: Caller, inherited: Option<Leg>) -> Heirloom {
        Heirloom { inherited, legs: self.clone(), caller }
    }

    pub fn ties(&self, listen: SocketAddr, socket: usize) -> Vec<Tie> {
        let tie = |(caller, leg): (&Caller, &Leg)| {
            let (Route { remote, local }, claim) =
                (caller.route, caller.claim.map(|it| [it.client, it.server]));
            Tie { listen, socket, remote, local, claim, leg: leg.clone() }
        };
        self.0.lock().iter().map(tie).collect()
    }
}

impl Heirloom {
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.caller.route.local
    }
    pub fn bequeath(&self, leg: Leg) {
        self.legs.0.lock().insert(self.caller, leg);
    }
}

impl Drop for Heirloom {
    fn drop(&mut self) {
        self.legs.0.lock().remove(&self.caller);
    }
}
