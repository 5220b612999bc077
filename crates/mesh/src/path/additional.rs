//! The further connections of a busy trunk. Each end works out how many it needs for what it sends,
//! and the end that dialled the trunk keeps the larger number open.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farspan_net::CONNECT_TIMEOUT;
use farspan_quic::QuicConnection;
use tokio::time::timeout;
use tracing::debug;

use super::connections::FIRST;
use super::mux::PathMux;
use super::{PathInfo, PathOrigin, PathState, PeerPath};
use crate::MeshMember;
use crate::peer::MeshPeer;
use crate::proto::frame::{ConnectionCounts, ControlFrame, TrunkBinding};
use crate::proto::scaling::{MAX_CONNECTIONS, ScalingPolicy};
use crate::session::Session;
use crate::transport::{DialParams, MuxError, Transport};

/// The wait before another connection is dialled, after one has failed.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The dialling node numbers ordinary connections from 1, and those with large packets from this.
const FIRST_LARGE: usize = MAX_CONNECTIONS;

#[derive(Default)]
pub(super) struct ConnectionDemand {
    /// What this node has last asked for, and what the peer has.
    own: ConnectionCounts,
    peer: ConnectionCounts,
    own_serial: u64,
    peer_serial: u64,
    /// The numbers of the connections that are being dialled.
    dialling: BTreeSet<usize>,
    not_before: Option<Instant>,
}

impl ConnectionDemand {
    /// The numbers of the connections that should be open, including the first.
    fn numbers(&self) -> [Range<usize>; 2] {
        let ordinary = self.own.ordinary.max(self.peer.ordinary) as usize;
        let large = self.own.large.max(self.peer.large) as usize;
        [
            FIRST..1 + ordinary.min(MAX_CONNECTIONS - 1),
            FIRST_LARGE..FIRST_LARGE + large.min(MAX_CONNECTIONS),
        ]
    }
}

impl PathState {
    /// Passes on a change in what this node needs, and returns whether it has connections to dial.
    /// Fails if the connection `number` should close.
    pub(super) fn update_demand(
        &mut self,
        info: &PathInfo,
        now: Instant,
        number: usize,
    ) -> Result<bool, MuxError> {
        let wanted = self.connections.scaling.wanted();
        let has_changed = std::mem::replace(&mut self.demand.own, wanted) != wanted;
        if has_changed {
            if !info.is_outbound {
                self.demand.own_serial += 1;
                let serial = self.demand.own_serial;
                self.announcements.push(ControlFrame::Connections { serial, counts: wanted });
            }
            self.connections.wake_all();
        }
        if info.is_outbound && !self.demand.numbers().iter().any(|range| range.contains(&number)) {
            return Err(MuxError::Closed("it is not needed".into()));
        } else if self.connections.has_failed(now, number) {
            return Err(MuxError::Closed("it does not answer".into()));
        }
        Ok(has_changed && info.is_outbound)
    }
}

impl PeerPath {
    pub fn set_peer_wish(&self, serial: u64, counts: ConnectionCounts) {
        let mut state = self.state.lock();
        if serial > state.demand.peer_serial {
            state.demand.peer_serial = serial;
            state.demand.peer = counts;
            state.connections.wake_all();
        }
    }

    /// Returns the numbers of the connections to dial, which then count as being dialled.
    fn take_missing(&self, now: Instant) -> Vec<usize> {
        let PathState { connections, demand, .. } = &mut *self.state.lock();
        if demand.not_before.is_some_and(|time| now < time) {
            return Vec::new();
        }
        let numbers = demand.numbers().into_iter().flatten().skip(1);
        numbers
            .filter(|&number| !connections.contains(number) && demand.dialling.insert(number))
            .collect()
    }
}

impl MeshMember {
    /// Dials the connections that `trunk` lacks, each on the next thread after the one before.
    pub(crate) fn grow_trunk(self: &Arc<Self>, trunk: &Arc<PeerPath>, now: Instant) {
        // A new connection would reach the successor of a worker that drains.
        let can_grow = trunk.info.target.is_some()
            && !matches!(trunk.info.scaling, ScalingPolicy::Single)
            && !trunk.session.is_draining();
        if !can_grow || !trunk.is_alive(now) {
            return;
        }
        for number in trunk.take_missing(now) {
            let member = self.clone();
            let trunk = trunk.clone();
            self.runtime_for(trunk.info.binding, number).spawn(async move {
                let outcome = member.dial_additional(&trunk, number).await;
                let demand = &mut trunk.state.lock().demand;
                demand.dialling.remove(&number);
                if let Err(error) = outcome {
                    debug!("no further connection to {}: {error:#}", trunk.info.name);
                    demand.not_before = Some(Instant::now() + RETRY_DELAY);
                }
            });
        }
    }

    async fn dial_additional(self: &Arc<Self>, trunk: &PeerPath, number: usize) -> Result<()> {
        let PathInfo { name, binding, target, .. } = &trunk.info;
        let target = target.as_ref().context("this node has not dialled the trunk")?;
        let steering = (binding.id as u8).wrapping_add(number as u8);
        let params =
            DialParams { steering, is_large: number >= FIRST_LARGE, ..self.dial_params(name) };
        let dialled = timeout(CONNECT_TIMEOUT, target.dial(&self.setup.dialer, params)).await;
        let (transport, peer) = dialled.context("it does not answer")??;
        let binding = TrunkBinding { is_additional: true, ..*binding };
        let origin = PathOrigin { number: Some(number), ..PathOrigin::outbound(binding) };
        self.establish_path(transport, &peer, origin).await
    }

    /// Finds the trunk that a connection with this `info` joins, and returns the connection's number
    /// in it. The dialling node has chosen that `number` for itself.
    pub(super) fn join_trunk(
        &self,
        info: &PathInfo,
        number: Option<usize>,
        transport: &Transport,
    ) -> Result<(Arc<PeerPath>, usize)> {
        let is_same = |trunk: &&Arc<PeerPath>| {
            let identity = |info: &PathInfo| {
                (info.key, info.generation, info.is_outbound, info.transport, info.binding.id)
            };
            identity(&trunk.info) == identity(info)
        };
        let find = |peer: &MeshPeer| peer.paths().find(is_same).cloned();
        let trunk = self.mesh.state.lock().peers.get(&info.name).and_then(find);
        let trunk = trunk.context("its trunk has ended")?;
        ensure!(!matches!(trunk.info.scaling, ScalingPolicy::Single), "its path cannot grow");
        if let Some((quic, congestion)) = transport.as_quic().zip(trunk.info.congestion.clone()) {
            quic.share_congestion(congestion);
        }
        let stats = transport.stats().context("it has hung up")?;
        let is_large = transport.as_quic().is_some_and(QuicConnection::has_large_packets);
        let number = trunk.state.lock().connections.add(Instant::now(), number, stats, is_large);
        Ok((trunk, number.context("its trunk has too many connections")?))
    }

    pub(super) async fn run_additional(
        self: Arc<Self>,
        path: Arc<PeerPath>,
        connection: usize,
        mut transport: Transport,
    ) {
        let mux = PathMux { path: &path, connection, member: &self };
        let reason = transport.run(&mux).await.to_string();
        let has_lost = {
            let now = Instant::now();
            let mut state = path.state.lock();
            state.demand.not_before = Some(now + RETRY_DELAY);
            state.connections.remove(now, connection) && state.closed.is_none()
        };
        path.session.on_connection_closed(path.id, has_lost);
        if let Some(hop_session) = &path.hop_session {
            hop_session.on_connection_closed(Session::OWN_PATH, has_lost);
            // Nobody keeps a circuit's messages to send again, so its ends must open another.
            if has_lost {
                hop_session.reset_flows(&reason);
            }
        }
        transport.close(&reason).await;
    }
}
