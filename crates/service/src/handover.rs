//! UDP flows that pass to the next worker. That worker binds the same source address for each flow, so
//! the target of a game or a call sees no change.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use farspan_net::UdpFlowKey;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_sys::udp::UdpAddresses;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// One flow. Workers of other versions read its serialized form, so the names in that stay.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UdpHandover {
    pub listen: SocketAddr,
    /// Which of that address's sockets the kernel gives its datagrams to.
    pub socket: usize,
    remote: SocketAddr,
    local: Option<IpAddr>,
    /// The client and the server that a PROXY header has named.
    #[serde(rename = "claim")]
    proxied: Option<[SocketAddr; 2]>,
    #[serde(rename = "leg")]
    pub upstream: UdpUpstream,
}

/// A flow's socket to its target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UdpUpstream {
    pub target: String,
    /// The target's key in the pool.
    pub member: u64,
    pub source: SocketAddr,
    pub address: SocketAddr,
}

/// The upstream sockets of the flows of one listening socket.
#[derive(Clone, Default)]
pub struct UdpUpstreams(Arc<Mutex<HashMap<UdpFlowKey, UdpUpstream>>>);

/// One flow's entry among the [`UdpUpstreams`], which lasts until this is dropped.
pub struct HandoverSlot {
    /// The socket that the flow had in the earlier worker.
    pub inherited: Option<UdpUpstream>,
    upstreams: UdpUpstreams,
    key: UdpFlowKey,
}

impl UdpHandover {
    pub fn flow_key(&self) -> UdpFlowKey {
        let proxied = self.proxied.map(|[client, server]| ProxyAddresses { client, server });
        UdpFlowKey { addresses: UdpAddresses { remote: self.remote, local: self.local }, proxied }
    }
}

impl UdpUpstreams {
    pub fn slot(&self, key: UdpFlowKey, inherited: Option<UdpUpstream>) -> HandoverSlot {
        HandoverSlot { inherited, upstreams: self.clone(), key }
    }

    pub fn handovers(&self, listen: SocketAddr, socket: usize) -> Vec<UdpHandover> {
        let handover = |(key, upstream): (&UdpFlowKey, &UdpUpstream)| {
            let UdpAddresses { remote, local } = key.addresses;
            let proxied = key.proxied.map(|addresses| [addresses.client, addresses.server]);
            UdpHandover { listen, socket, remote, local, proxied, upstream: upstream.clone() }
        };
        self.0.lock().iter().map(handover).collect()
    }
}

impl HandoverSlot {
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.key.addresses.local
    }

    pub fn store(&self, upstream: UdpUpstream) {
        self.upstreams.0.lock().insert(self.key, upstream);
    }
}

impl Drop for HandoverSlot {
    fn drop(&mut self) {
        self.upstreams.0.lock().remove(&self.key);
    }
}
