//! Circuits: the way to a node through others. Each hop is a flow on that trunk, so it has credit
//! of its own and recovers its own losses. The two ends run TLS through it, exactly as they would
//! over TCP, so a transit node can neither read what it carries nor pose as either end.

mod successor;

use std::collections::HashSet;
use std::future::poll_fn;
use std::io::IoSlice;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use farspan_flow::{Channel, Stream, StreamIo, poll_yield};
use farspan_model::{CloseCode, CloseReason, Generation, NodeName, Party, Protocol};
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::proto::requests::CircuitRequest;
use crate::proto::routing::MeshRoute;
use crate::transport::{DialParams, FramedTransport};
use crate::trust::server_name;
use crate::{IncomingFlow, MeshMember};

/// How long a node waits for the trunk to the next, as after an upgrade of either.
const TRUNK_TIMEOUT: Duration = Duration::from_secs(1);
/// For a circuit to open, beyond its round trips.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How often a circuit looks whether this node still takes transit. The ends have moved by then.
const TRANSIT_CHECK: Duration = Duration::from_secs(5);
/// Writes in one direction before the thread's other flows get a turn.
const WRITES_PER_POLL: usize = 16;

impl MeshMember {
    pub(crate) async fn open_circuit(
        self: Arc<Self>,
        name: NodeName,
        generation: Option<Generation>,
        MeshRoute { via, cost }: MeshRoute,
    ) {
        let open = async {
            let others = via.strip_prefix(std::slice::from_ref(self.mesh.name()));
            let transit = others.unwrap_or(&via);
            let remaining = transit.iter().chain([&name]).cloned().collect();
            let request = CircuitRequest { traversed: Vec::new(), remaining, generation };
            let stream = match others {
                Some(_) => self.hop_to_successor(&request).await?,
                None => self.open_next_hop(request).await?,
            };
            let call = DialParams {
                server_name: &server_name(&name),
                tls: &self.credentials.client,
                budget: &self.mesh.budget,
            };
            let (transport, peer) = FramedTransport::connect(StreamIo(stream), call).await?;
            self.establish_path(transport, &peer, transit.into(), true).await
        };
        let outcome = timeout(OPEN_TIMEOUT + 6 * Duration::from_micros(cost.into()), open).await;
        let failure = outcome.map_or(Some("it does not answer".into()), |outcome| {
            outcome.err().map(|error| error.to_string())
        });
        if let Some(why) = &failure {
            debug!("no circuit to {name} by {via:?}: {why}");
            sleep(RETRY_DELAY).await;
        }
        if let Some(peer) = self.mesh.state.lock().peers.get_mut(&name) {
            peer.pending_circuits.retain(|other| *other != generation);
            if let Some(why) = failure.filter(|_| generation.is_none()) {
                peer.last_error = Some(format!("through {}: {why}", via[0]));
                via.into_iter().for_each(|transit| peer.avoid(transit, Instant::now()));
            }
        }
        self.mesh.wakeup.notify_one();
    }

    pub(crate) fn serve_circuits(&self) {
        let member = self.this.clone();
        self.hop_handlers.add(
            move |IncomingFlow::<CircuitRequest> { entry, mut request, channel, .. }| {
                let (Some(member), stream) = (member.upgrade(), channel.into_stream()) else {
                    return;
                };
                stream.confirm_connected();
                // The nearest is proved by its trunk. The rest serve only to judge and show the way.
                request
                    .traversed
                    .first_mut()
                    .into_iter()
                    .for_each(|nearest| *nearest = entry.clone());
                if request.remaining.is_empty() {
                    let tls = member.credentials.server.clone();
                    let budget = member.mesh.budget.clone();
                    let handshake = Box::pin(async move {
                        FramedTransport::accept(StreamIo(stream), &tls, &budget).await
                    });
                    if !request.traversed.is_empty() {
                        tokio::spawn(member.accept(handshake, request.traversed.into()));
                    }
                } else {
                    member.spawn_transit(entry, stream, request);
                }
            },
        );
    }

    /// What the circuit holds counts against `neighbour`, so it is closed if that holds the most when
    /// memory is short. Its ends then open another.
    fn spawn_transit(self: Arc<Self>, neighbour: NodeName, from: Stream, request: CircuitRequest) {
        let Some(account) = self.mesh.transit_state.get() else { return };
        let mut permit = account.open_connection((Ipv4Addr::UNSPECIFIED, 0).into());
        permit.discard();
        permit.record().entry = Some(neighbour.clone());
        permit.spawn(|permit| async move {
            from.close(&self.transit(&neighbour, &from, request).await);
            drop(permit);
        });
    }

    /// Carries a circuit that has come from `neighbour`, for as long as this node takes transit.
    async fn transit(
        &self,
        neighbour: &NodeName,
        from: &Stream,
        request: CircuitRequest,
    ) -> CloseReason {
        let own = self.mesh.name();
        let previous = request.traversed.iter().skip(1);
        let mut crossed = HashSet::new();
        if !previous
            .chain([neighbour, own])
            .chain(&request.remaining)
            .all(|node| crossed.insert(node))
        {
            return CloseReason::new(CloseCode::Unreachable, Party::Node)
                .with_detail("the path has a loop");
        }
        let withdrawal = async {
            while self.mesh.state.lock().settings.is_transit {
                sleep(TRANSIT_CHECK).await;
            }
            CloseReason::new(CloseCode::NotExposed, Party::Node)
                .with_detail(format_args!("{own} is no transit node"))
        };
        tokio::select! {
            biased;
            close_reason = withdrawal => close_reason,
            close_reason = self.forward_circuit(from, request.clone()) => close_reason,
        }
    }

    /// Joins `from` to the next hop of `request`, until either ends.
    async fn forward_circuit(&self, from: &Stream, mut request: CircuitRequest) -> CloseReason {
        request.traversed.insert(0, self.mesh.name().clone());
        let to = match self.open_next_hop(request).await {
            Ok(to) => to,
            Err(close_reason) => return close_reason,
        };
        let close_reason = poll_fn(|cx| {
            // Either direction's end is the circuit's, since the ends part in words of their own.
            if poll_copy(cx, from, &to).is_ready() | poll_copy(cx, &to, from).is_ready() {
                return Poll::Ready(
                    CloseReason::new(CloseCode::Reset, Party::Peer).with_detail("it has hung up"),
                );
            }
            [from, &to]
                .into_iter()
                .map(|end| end.poll_reset(cx))
                .find(Poll::is_ready)
                .unwrap_or(Poll::Pending)
        });
        let close_reason = close_reason.await;
        to.close(&close_reason);
        close_reason
    }

    /// Opens the hop to the first node of `request.ahead`.
    async fn open_next_hop(&self, mut request: CircuitRequest) -> Result<Stream, CloseReason> {
        let own = self.mesh.name();
        let next = request.remaining.remove(0);
        let generation = request.generation.filter(|_| request.remaining.is_empty());
        let hop = self.mesh.wait_for(TRUNK_TIMEOUT, |state| {
            let peer_session = state.peers.get(&next).and_then(|peer| match generation {
                Some(generation) => {
                    peer.sessions.iter().find(|peer_session| peer_session.generation == generation)
                }
                None => peer.active(),
            });
            let hop = peer_session.and_then(|peer_session| {
                peer_session.best_trunk(own, Instant::now())?.hop_session.clone()
            });
            hop.ok_or_else(|| {
                (
                    CloseReason::new(CloseCode::NodeDown, Party::Peer)
                        .with_detail(format_args!("{own} has no trunk to {next}")),
                    true,
                )
            })
        });
        Ok(hop.await?.open(Protocol::Tcp, &request)?.into_stream())
    }
}

/// Moves bytes with no buffer of its own. Ready when `from` has ended.
fn poll_copy(cx: &mut Context<'_>, from: &Stream, to: &Stream) -> Poll<()> {
    let farspan_flow::End::Boxed(from) = from else { return Poll::Ready(()) };
    for _ in 0..WRITES_PER_POLL {
        let mut chunks = Vec::new();
        ready!(from.poll_peek(cx, &mut chunks));
        let slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        if slices.is_empty() {
            return Poll::Ready(());
        }
        from.consume(ready!(to.poll_write(cx, &slices)).unwrap_or(0));
    }
    poll_yield(cx)
}
