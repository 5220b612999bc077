//! UDP flows that pass to the next worker. It opens a twin of each flow's socket to the target, so
//! that a game or a call goes on from the same port.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use farspan_net::UdpFlowKey;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_sys::udp::UdpAddresses;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// One flow. It passes from a worker to one of a later version.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UdpHandover {
    pub listen: SocketAddr,
    /// Which of that address's sockets the kernel gives its datagrams to.
    pub socket: usize,
    remote: SocketAddr,
    local: Option<IpAddr>,
    claim: Option<[SocketAddr; 2]>,
    pub leg: UdpUpstream,
}

/// A flow's way to its target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UdpUpstream {
    pub target: String,
    /// Its key in the pool.
    pub member: u64,
    pub source: SocketAddr,
    pub address: SocketAddr,
}

/// The legs of one socket's flows.
#[derive(Clone, Default)]
pub struct UdpUpstreams(Arc<Mutex<HashMap<UdpFlowKey, UdpUpstream>>>);

/// What a flow has inherited, and where it leaves the same for as long as it lives.
pub struct HandoverSlot {
    pub inherited: Option<UdpUpstream>,
    upstreams: UdpUpstreams,
    flow_key: UdpFlowKey,
}

impl UdpHandover {
    pub fn flow_key(&self) -> UdpFlowKey {
        let proxied = self.claim.map(|[client, server]| ProxyAddresses { client, server });
        UdpFlowKey { addresses: UdpAddresses { remote: self.remote, local: self.local }, proxied }
    }
}

impl UdpUpstreams {
    pub fn slot(&self, flow_key: UdpFlowKey, inherited: Option<UdpUpstream>) -> HandoverSlot {
        HandoverSlot { inherited, upstreams: self.clone(), flow_key }
    }

    pub fn handovers(&self, listen: SocketAddr, socket: usize) -> Vec<UdpHandover> {
        let tie = |(caller, leg): (&UdpFlowKey, &UdpUpstream)| {
            let UdpAddresses { remote, local } = caller.addresses;
            let claim = caller.proxied.map(|it| [it.client, it.server]);
            UdpHandover { listen, socket, remote, local, claim, leg: leg.clone() }
        };
        self.0.lock().iter().map(tie).collect()
    }
}

impl HandoverSlot {
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.flow_key.addresses.local
    }
    pub fn store(&self, leg: UdpUpstream) {
        self.upstreams.0.lock().insert(self.flow_key, leg);
    }
}

impl Drop for HandoverSlot {
    fn drop(&mut self) {
        self.upstreams.0.lock().remove(&self.flow_key);
    }
}
