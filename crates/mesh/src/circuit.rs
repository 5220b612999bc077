//! A circuit is a path to a node through transit nodes. Each hop is a flow of messages on that hop's
//! trunk, which recovers its own losses. A transit node passes each message on as soon as it has it,
//! whatever is missing before it. Only the [two ends](crate::transport) can open the messages.

mod successor;

use std::collections::HashSet;
use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use farspan_flow::{Channel, DatagramChannel, EarlyData};
use farspan_model::{CloseCode, CloseReason, Generation, NodeName, Party, Protocol};
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::mesh::Unavailable;
use crate::path::PathOrigin;
use crate::proto::frame::{MULTIPATH_VERSION, TrunkBinding};
use crate::proto::requests::CircuitRequest;
use crate::proto::routing::MeshRoute;
use crate::transport::CircuitTransport;
use crate::{IncomingFlow, MeshChannel, MeshMember};

/// How long a node waits for its trunk to the next hop, as it must after an upgrade of either.
const TRUNK_TIMEOUT: Duration = Duration::from_secs(1);
/// The time for a circuit to open, beyond its round trips.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How often a circuit checks that this node still offers transit. Once it does not, the circuit's
/// ends have that long to migrate.
const TRANSIT_CHECK: Duration = Duration::from_secs(5);

impl MeshMember {
    pub(crate) async fn open_circuit(
        self: Arc<Self>,
        name: NodeName,
        generation: Option<Generation>,
        MeshRoute { via, cost }: MeshRoute,
    ) {
        let open = async {
            let after_successor = via.strip_prefix(std::slice::from_ref(self.mesh.name()));
            let transit = after_successor.unwrap_or(&via);
            let remaining = transit.iter().chain([&name]).cloned().collect();
            let request = CircuitRequest { traversed: Vec::new(), remaining, generation };
            let hop = match after_successor {
                Some(_) => self.hop_to_successor(&request).await?,
                None => self.open_next_hop(request).await?,
            };
            let (transport, peer) = CircuitTransport::connect(hop, self.dial_params(&name)).await?;
            let origin =
                PathOrigin { via: transit.into(), ..PathOrigin::outbound(TrunkBinding::default()) };
            self.establish_path(transport, &peer, origin).await
        };
        let outcome = timeout(OPEN_TIMEOUT + 6 * Duration::from_micros(cost.into()), open).await;
        let failure = outcome.context("it does not answer").flatten().err();
        if let Some(cause) = &failure {
            debug!("no circuit to {name} by {via:?}: {cause}");
            sleep(RETRY_DELAY).await;
        }
        if let Some(peer) = self.mesh.state.lock().peers.get_mut(&name) {
            peer.pending_circuits.retain(|other| *other != generation);
            if let Some(cause) = failure.filter(|_| generation.is_none()) {
                if peer.usable_path(Duration::ZERO).is_none() {
                    peer.last_error = Some(format!("through {}: {cause}", via[0]));
                }
                peer.avoid(via, Instant::now());
            }
        }
        self.mesh.wakeup.notify_one();
    }

    pub(crate) fn serve_circuits(self: &Arc<Self>) {
        let member = Arc::downgrade(self);
        self.hop_handlers.add(move |flow| {
            if let Some(member) = member.upgrade() {
                member.accept_hop(flow);
            }
        });
    }

    /// Forwards a circuit, or terminates it if this node is its far end.
    fn accept_hop(self: Arc<Self>, flow: IncomingFlow<CircuitRequest>) {
        let IncomingFlow { entry, mut request, channel, .. } = flow;
        channel.confirm_connected();
        // The trunk authenticates the nearest node. The other names only describe the path.
        if let Some(nearest) = request.traversed.first_mut() {
            *nearest = entry.clone();
        }
        if !request.remaining.is_empty() {
            self.spawn_transit(entry, channel, request);
        } else if !request.traversed.is_empty() {
            let tls = self.credentials.server.clone();
            let budget = self.mesh.budget.clone();
            let handshake = async move { CircuitTransport::accept(channel, &tls, &budget).await };
            tokio::spawn(self.accept(Box::pin(handshake), request.traversed.into()));
        }
    }

    /// The circuit's memory counts against `neighbour`, so the circuit is closed if that neighbour
    /// holds the most when memory is short. Its ends then open another.
    fn spawn_transit(
        self: Arc<Self>,
        neighbour: NodeName,
        from: MeshChannel,
        request: CircuitRequest,
    ) {
        let Some(service) = self.mesh.transit_state.get() else { return };
        let mut permit = service.open_connection((Ipv4Addr::UNSPECIFIED, 0).into());
        permit.discard();
        permit.record().entry = Some(neighbour.clone());
        permit.spawn(|permit| async move {
            from.close(&self.transit(&neighbour, &from, request).await);
            drop(permit);
        });
    }

    /// Forwards a circuit that has come from `neighbour`, for as long as this node offers transit.
    async fn transit(
        &self,
        neighbour: &NodeName,
        from: &MeshChannel,
        request: CircuitRequest,
    ) -> CloseReason {
        let local = self.mesh.name();
        let previous = request.traversed.iter().skip(1);
        let mut nodes = previous.chain([neighbour, local]).chain(&request.remaining);
        let mut seen = HashSet::new();
        if !nodes.all(|node| seen.insert(node)) {
            return CloseCode::Unreachable.by(Party::Node).with_detail("the path has a loop");
        }
        let withdrawal = async {
            while self.mesh.state.lock().settings.is_transit {
                sleep(TRANSIT_CHECK).await;
            }
            CloseCode::NotExposed
                .by(Party::Node)
                .with_detail(format_args!("{local} is no transit node"))
        };
        tokio::select! {
            biased;
            reason = withdrawal => reason,
            reason = self.forward_circuit(from, request.clone()) => reason,
        }
    }

    /// Connects `from` to the next hop of `request`, until either ends.
    async fn forward_circuit(
        &self,
        from: &MeshChannel,
        mut request: CircuitRequest,
    ) -> CloseReason {
        request.traversed.insert(0, self.mesh.name().clone());
        let to = match self.open_next_hop(request).await {
            Ok(to) => to,
            Err(reason) => return reason,
        };
        let reason = poll_fn(|cx| match poll_forward(cx, from, &to) {
            Poll::Pending => poll_forward(cx, &to, from),
            ended => ended,
        });
        let reason = reason.await;
        to.close(&reason);
        reason
    }

    /// Opens the hop to the first node of `request.remaining`.
    async fn open_next_hop(&self, mut request: CircuitRequest) -> Result<MeshChannel, CloseReason> {
        let local = self.mesh.name();
        let next = request.remaining.remove(0);
        let generation = request.generation.filter(|_| request.remaining.is_empty());
        let hop = self.mesh.wait_for(TRUNK_TIMEOUT, |state| {
            let worker = state.peers.get(&next).and_then(|peer| match generation {
                Some(generation) => {
                    peer.sessions.iter().find(|worker| worker.generation == generation)
                }
                None => peer.active(),
            });
            let trunk = worker.and_then(|worker| worker.best_trunk(local, Instant::now()));
            if trunk.is_some_and(|trunk| trunk.info.version < MULTIPATH_VERSION) {
                return Err(Unavailable::Permanent(CloseCode::Unsupported.by(Party::Peer).with_detail(
                    format_args!("{next} runs an older release, which cannot be on a path with transit nodes; upgrade {next}"),
                )));
            }
            trunk.and_then(|trunk| trunk.hop_session.clone()).ok_or_else(|| {
                let reason = CloseCode::NodeDown.by(Party::Peer);
                Unavailable::Temporary(
                    reason.with_detail(format_args!("{local} has no trunk to {next}")),
                )
            })
        });
        hop.await?.open(Protocol::Tcp, &request)
    }
}

/// Passes on what has arrived from one hop, and is ready once that hop has ended.
fn poll_forward(cx: &mut Context<'_>, from: &MeshChannel, to: &MeshChannel) -> Poll<CloseReason> {
    let reset = from.poll_reset(cx);
    let messages = from.take_messages(cx);
    if !messages.is_empty()
        && let Err(reason) = to.send_messages(messages)
    {
        return Poll::Ready(reason);
    }
    let mut datagrams = Vec::new();
    while from.poll_receive(cx, &mut datagrams).is_ready() {}
    if !datagrams.is_empty() {
        to.send(&datagrams.iter().map(|datagram| &datagram[..]).collect::<Vec<_>>());
    }
    reset
}
