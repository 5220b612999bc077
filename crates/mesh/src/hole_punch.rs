//! Finds a direct path between two nodes that cannot dial each other.
//!
//! Each node has dialled some trunk, whose peer reports the address that it sees. The two swap those
//! addresses over their circuit, and probe each other from those same sockets. The node that opened
//! the circuit then dials an ordinary trunk. If either NAT gives each destination another port and
//! the other admits only what it expects, no probe passes, and the circuit stays.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farspan_flow::Channel;
use farspan_model::codec::Message;
use farspan_model::{CloseCode, NodeName, Party, Protocol, TransportKind};
use farspan_net::{CONNECT_TIMEOUT, random};
use farspan_quic::proto::nat_probe::AttemptId;
use farspan_quic::{ClientSocket, HolePunch};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::path::{PathOrigin, PeerPath};
use crate::peer::MeshPeer;
use crate::proto::frame::TrunkBinding;
use crate::proto::requests::HolePunchRequest;
use crate::transport::{QuicTransport, Transport, TrunkAcceptor};
use crate::trust::sha256;
use crate::{IncomingFlow, MeshMember};

/// How long probes are sent and answered, beyond a few round trips.
const PROBE_TIME: Duration = Duration::from_secs(2);
/// The second attempt follows soon. After that the wait doubles between the other two bounds.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(600);
const MAX_REPLY: u64 = 256;

#[derive(Default)]
pub(crate) struct PunchState {
    is_running: bool,
    not_before: Option<Instant>,
    /// The attempts since a direct trunk was last stable.
    attempts: u32,
}

/// A socket whose address beyond this node's NAT is known.
struct MappedSocket {
    socket: ClientSocket,
    observed: SocketAddr,
    offer: HolePunchRequest,
}

impl MeshMember {
    /// Starts an attempt if the flows to `peer` take a circuit that this node has opened.
    pub(crate) fn punch_if_useful(
        self: &Arc<Self>,
        name: &NodeName,
        peer: &mut MeshPeer,
        now: Instant,
    ) {
        if let Some(trunk) = peer.best_trunk(self.mesh.name(), now) {
            if now > trunk.created + MIN_BACKOFF {
                peer.punch.attempts = 0;
            }
            return;
        }
        let is_own_circuit = |path: &&Arc<PeerPath>| path.info.is_outbound && path.is_alive(now);
        let circuit = peer.active().and_then(|worker| worker.paths.iter().find(is_own_circuit));
        let Some(circuit) = circuit.cloned() else { return };
        let state = &mut peer.punch;
        if state.is_running
            || state.not_before.is_some_and(|time| now < time)
            || peer.dials.values().any(|dial| dial.is_promising())
        {
            return;
        }
        state.is_running = true;
        self.setup.runtimes.next().spawn(self.clone().run_attempt(name.clone(), circuit));
    }

    pub(crate) fn serve_hole_punches(self: &Arc<Self>) {
        let member = Arc::downgrade(self);
        self.mesh.serve(move |flow: IncomingFlow<HolePunchRequest>| {
            let Some(member) = member.upgrade() else { return };
            // A handler runs under locks that finding the socket would take.
            tokio::spawn(async move {
                let Some(mapped) = member.mapped_socket() else {
                    let reason = CloseCode::Unreachable.by(Party::Node);
                    return flow.channel.close(&reason.with_detail("it has no socket to offer"));
                };
                let runtime = mapped.socket.runtime().clone();
                runtime.spawn(async move {
                    timeout(2 * CONNECT_TIMEOUT, member.answer(flow, mapped)).await
                });
            });
        });
    }

    async fn run_attempt(self: Arc<Self>, name: NodeName, circuit: Arc<PeerPath>) {
        if let Some(mapped) = self.mapped_socket() {
            let runtime = mapped.socket.runtime().clone();
            let attempt = self.clone().punch(circuit, mapped);
            let outcome =
                runtime.spawn(async { timeout(2 * CONNECT_TIMEOUT, attempt).await }).await;
            if let Ok(Err(error)) = outcome.map(|done| done.context("it does not answer").flatten())
            {
                debug!("no direct path to {name}: {error:#}");
            }
        }
        if let Some(peer) = self.mesh.state.lock().peers.get_mut(&name) {
            let attempts = peer.punch.attempts;
            let wait = match attempts.checked_sub(1) {
                None => FIRST_RETRY,
                Some(retries) => (MIN_BACKOFF * (1 << retries.min(8))).min(MAX_BACKOFF),
            };
            let not_before = Some(Instant::now() + wait);
            peer.punch =
                PunchState { is_running: false, not_before, attempts: attempts.saturating_add(1) };
        }
    }

    async fn punch(self: Arc<Self>, circuit: Arc<PeerPath>, mapped: MappedSocket) -> Result<()> {
        let mut stream = circuit.session.clone().open(Protocol::Tcp, &mapped.offer)?.into_io();
        let mut reply = Vec::new();
        (&mut stream).take(MAX_REPLY).read_to_end(&mut reply).await?;
        let reply = HolePunchRequest::decode(reply.into())?;
        let rtt = circuit.min_rtt();
        let mut punch = HolePunch::new(mapped.socket.clone(), attempt_id(&mapped.offer, &reply));
        punch.start(&mapped.candidates(&reply), rtt / 2);
        let address = punch.next_address(Instant::now() + PROBE_TIME + 2 * rtt).await;
        let address = address.context("no probe has passed both NATs")?;

        let params = self.dial_params(&circuit.info.name);
        let mut quic = QuicTransport::dial(&mapped.socket, address, params)?;
        let peer = quic.handshake().await?;
        let binding =
            TrunkBinding { id: fastrand::u32(..), is_punched: true, ..TrunkBinding::default() };
        self.establish_path(Transport::Quic(quic.into()), &peer, PathOrigin::outbound(binding))
            .await
    }

    async fn answer(self: Arc<Self>, flow: IncomingFlow<HolePunchRequest>, mapped: MappedSocket) {
        let IncomingFlow { request, channel, .. } = flow;
        let rtt = channel.rtt();
        let mut punch = HolePunch::new(mapped.socket.clone(), attempt_id(&request, &mapped.offer));
        let member = self.clone();
        let accept = move |handshake| _ = tokio::spawn(member.clone().accept(handshake, [].into()));
        let tls = &self.credentials.server;
        punch.accept_connections(tls, TrunkAcceptor { tls: tls.clone(), accept });

        let mut stream = channel.into_io();
        let reply = async {
            stream.write_all(&mapped.offer.encode()).await?;
            stream.shutdown().await
        };
        let probe = async {
            // The other node starts when it has the reply.
            sleep(rtt / 2).await;
            punch.start(&mapped.candidates(&request), rtt / 2);
            // The time also covers the first packets of the handshake.
            let deadline = Instant::now() + 2 * PROBE_TIME + 4 * rtt;
            while punch.next_address(deadline).await.is_some() {}
        };
        let _ = tokio::join!(reply, probe);
    }

    /// The socket of the nearest QUIC trunk that this node has dialled in the ordinary way.
    fn mapped_socket(&self) -> Option<MappedSocket> {
        let now = Instant::now();
        let state = self.mesh.state.lock();
        let dialer = &state.settings.dialer;
        if !dialer.may_dial_directly() || !dialer.transports.contains(&TransportKind::Quic) {
            return None;
        }
        let dialled = state.paths().filter(|path| path.info.target.is_some() && path.is_alive(now));
        let observations = dialled.filter_map(|trunk| {
            let observed = trunk.stats().observed_address?;
            let observed = SocketAddr::new(observed.ip().to_canonical(), observed.port());
            Some((trunk, trunk.info.socket.clone()?, observed))
        });
        // A peer on this node's own network sees no NAT, so a public address is worth more.
        let (trunk, socket, observed) =
            observations.filter(|(.., observed)| !observed.ip().is_loopback()).min_by_key(
                |(trunk, _, observed)| (!farspan_model::is_public(observed.ip()), trunk.cost()),
            )?;
        let peer = trunk.info.address?.ip();
        drop(state);

        let mut local = socket.local_address()?;
        if local.ip().is_unspecified() {
            local.set_ip(farspan_sys::egress::route_source(peer).unwrap_or(observed.ip()));
        }
        let offer = HolePunchRequest { nonce: random(), addresses: vec![observed, local] };
        Some(MappedSocket { socket, observed, offer })
    }
}

impl MappedSocket {
    /// The addresses of `peer` to probe. Its own machine's address means something only on the same
    /// network, and many NATs do not turn a packet back to their own side.
    fn candidates(&self, peer: &HolePunchRequest) -> Vec<SocketAddr> {
        let is_same_nat =
            peer.addresses.first().is_some_and(|seen| seen.ip() == self.observed.ip());
        let reported = peer.addresses.iter().take(if is_same_nat { 2 } else { 1 });
        reported.filter(|address| address.is_ipv4() == self.observed.is_ipv4()).copied().collect()
    }
}

/// Neither node can choose the bytes that the other's probes carry.
fn attempt_id(request: &HolePunchRequest, reply: &HolePunchRequest) -> AttemptId {
    let digest = sha256(&[request.nonce, reply.nonce].concat());
    std::array::from_fn(|index| digest[index])
}
