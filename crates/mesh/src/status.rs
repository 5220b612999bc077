//! The reports behind `farspan mesh nodes` and `farspan mesh route`. Their JSON forms are public.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::units::millis;
use farspan_model::{CloseReason, NodeName};
use serde::{Deserialize, Serialize};

use crate::Mesh;
use crate::mesh::MeshState;
use crate::path::PeerPath;
use crate::peer::{MeshPeer, PeerSession};
use crate::proto::routing::{Cost, Link};

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub up: bool,
    /// The transport of the first trunk on the path.
    pub transport: Option<String>,
    pub rtt_ms: Option<f64>,
    /// The loss on that trunk, from 0 to 1.
    pub loss: Option<f64>,
    /// The largest UDP payload that has passed on that trunk.
    pub mtu: Option<u16>,
    pub last_error: Option<String>,
    /// The nodes from this one to that one.
    pub path: Vec<String>,
    /// Every path to that node that is open, the best first.
    #[serde(default)]
    pub paths: Vec<PathStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PathStatus {
    /// The nodes from this one to that one.
    pub path: Vec<String>,
    /// `active`, `standby`, `unused` or `down`.
    pub state: String,
    /// This and the fields up to `through_nat` are only for a direct path.
    pub transport: Option<String>,
    pub address: Option<String>,
    /// The uplink that this node dialled by.
    pub uplink: Option<String>,
    pub through_nat: bool,
    pub connections: usize,
    pub rtt_ms: f64,
    /// The bytes that this node's flows have sent on the path while it was active or on standby.
    pub sent_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RouteStatus {
    pub path: Vec<String>,
    pub rtt_ms: f64,
    pub hops: Vec<HopStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HopStatus {
    pub from: String,
    pub to: String,
    /// The hop's round-trip time, weighted by its loss.
    pub cost_ms: Option<f64>,
}

impl Mesh {
    pub fn nodes(&self) -> Vec<NodeStatus> {
        let state = self.state.lock();
        state.peers.iter().map(|(name, peer)| self.node_status(&state, name, peer)).collect()
    }

    /// Every trunk in the mesh.
    pub fn links(&self) -> Vec<HopStatus> {
        let state = self.state.lock();
        let links = state.lsdb.topology.links(self.name(), state.advertiser.links());
        links.into_iter().map(|Link { from, to, cost }| hop_status(from, to, Some(cost))).collect()
    }

    /// The path that flows to `exit` take. This waits up to `timeout` for there to be one.
    pub async fn route(
        &self,
        exit: &NodeName,
        timeout: Duration,
    ) -> Result<RouteStatus, CloseReason> {
        let path = self.wait_for_path(exit, timeout).await?;
        let via = &*path.info.via;
        let nodes: Vec<_> = [self.name()].into_iter().chain(via).chain([exit]).collect();
        let MeshState { lsdb, advertiser, .. } = &*self.state.lock();
        let cost_to = |index: usize| match index {
            0 => Some(0),
            _ => {
                lsdb.topology.cost(self.name(), advertiser.links(), &via[..index - 1], nodes[index])
            }
        };
        let hop = |index: usize| {
            let cost = cost_to(index).zip(cost_to(index - 1)).map(|(to, from)| to - from);
            hop_status(nodes[index - 1], nodes[index], cost)
        };
        Ok(RouteStatus {
            hops: (1..nodes.len()).map(hop).collect(),
            path: nodes.iter().map(ToString::to_string).collect(),
            rtt_ms: millis(path.stats().rtt),
        })
    }

    fn node_status(&self, state: &MeshState, name: &NodeName, peer: &MeshPeer) -> NodeStatus {
        let path = peer.usable_path(Duration::ZERO);
        let route = state.routes.route(name);
        let via = path.map(|path| &*path.info.via).or(route.map(|route| &route.via[..]));
        let next_hop = via.and_then(|via| state.peers.get(via.first().unwrap_or(name)));
        let trunk = next_hop.and_then(|next_hop| next_hop.best_trunk(self.name(), Instant::now()));
        let nodes = via.iter().flat_map(|via| [self.name()].into_iter().chain(*via).chain([name]));
        let measured_rtt = path.map(|path| millis(path.stats().rtt));
        NodeStatus {
            name: name.to_string(),
            up: via.is_some(),
            transport: trunk.and_then(|trunk| Some(trunk.transport()?.to_string())),
            rtt_ms: measured_rtt.or(route.map(|route| cost_ms(route.cost))),
            loss: trunk.map(|trunk| (trunk.stats().loss * 1e4).round() / 1e4),
            mtu: trunk.and_then(|trunk| trunk.stats().mtu),
            last_error: peer.last_error.clone(),
            path: nodes.map(NodeName::to_string).collect(),
            paths: peer.active().map_or_else(Vec::new, |worker| self.path_statuses(worker)),
        }
    }

    fn path_statuses(&self, worker: &PeerSession) -> Vec<PathStatus> {
        let now = Instant::now();
        let mut paths: Vec<_> = worker.paths.iter().collect();
        paths.sort_by_key(|path| (!worker.is_current(path), !worker.is_assigned(path)));
        let status = |path: &Arc<PeerPath>| {
            let info = &path.info;
            let nodes = [self.name()].into_iter().chain(&*info.via).chain([&info.name]);
            let state = match worker.is_assigned(path) {
                _ if !path.is_alive(now) => "down",
                true if worker.is_current(path) || worker.backup.is_bonded => "active",
                true => "standby",
                false => "unused",
            };
            let uplink = info.target.as_ref().and_then(|target| target.uplink.as_ref());
            PathStatus {
                path: nodes.map(NodeName::to_string).collect(),
                state: state.into(),
                transport: info.transport.map(|transport| transport.to_string()),
                address: info.address.map(|address| address.to_string()),
                uplink: uplink.map(ToString::to_string),
                through_nat: info.binding.is_punched,
                connections: path.connection_count(),
                rtt_ms: millis(path.stats().rtt),
                sent_bytes: worker.session.sent_on(path.id),
            }
        };
        paths.into_iter().map(status).collect()
    }
}

fn hop_status(from: &NodeName, to: &NodeName, cost: Option<Cost>) -> HopStatus {
    HopStatus { from: from.to_string(), to: to.to_string(), cost_ms: cost.map(cost_ms) }
}

fn cost_ms(cost: Cost) -> f64 {
    f64::from(cost) / 1e3
}
