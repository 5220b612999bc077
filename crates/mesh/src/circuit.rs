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

use farspan_flow::{FarEnd, Stream, StreamIo, give_way};
use farspan_logic::routing::Route;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason};
use farspan_transport::carrier::{Call, Framed};
use farspan_wire::requests::Relay;
use farspan_wire::trunk::Generation;
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::trust::server_name;
use crate::{Incoming, Member};

/// How long a node waits for the trunk to the next, as after an upgrade of either.
const TRUNK_PATIENCE: Duration = Duration::from_secs(1);
/// For a circuit to open, beyond its round trips.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How often a circuit looks whether this node still takes transit. The ends have moved by then.
const CONSENT_CHECK: Duration = Duration::from_secs(5);
/// Writes in one direction before the thread's other flows get a turn.
const TURN: usize = 16;

impl Member {
    pub(crate) async fn open_circuit(
        self: Arc<Self>,
        name: NodeName,
        generation: Option<Generation>,
        Route { via, cost }: Route,
    ) {
        let open = async {
            let others = via.strip_prefix(std::slice::from_ref(self.mesh.name()));
            let transit = others.unwrap_or(&via);
            let ahead = transit.iter().chain([&name]).cloned().collect();
            let request = Relay { behind: Vec::new(), ahead, generation };
            let stream = match others {
                Some(_) => self.hop_to_successor(&request).await?,
                None => self.pass_on(request).await?,
            };
            let call = Call {
                server_name: &server_name(&name),
                tls: &self.credentials.client,
                budget: &self.mesh.budget,
            };
            let (carrier, peer) = Framed::connect(StreamIo(stream), call).await?;
            self.adopt(carrier, &peer, transit.into(), true).await
        };
        let outcome = timeout(OPEN_TIMEOUT + 6 * Duration::from_micros(cost.into()), open).await;
        let failure = outcome.map_or(Some("it does not answer".into()), |outcome| {
            outcome.err().map(|error| error.to_string())
        });
        if let Some(why) = &failure {
            debug!("no circuit to {name} by {via:?}: {why}");
            sleep(RETRY_PAUSE).await;
        }
        if let Some(peer) = self.mesh.state.lock().peers.get_mut(&name) {
            peer.opening.retain(|other| *other != generation);
            if let Some(why) = failure.filter(|_| generation.is_none()) {
                peer.last_error = Some(format!("through {}: {why}", via[0]));
                via.into_iter().for_each(|transit| peer.shun(transit, Instant::now()));
            }
        }
        self.mesh.stir.notify_one();
    }

    pub(crate) fn serve_circuits(&self) {
        let member = self.this.clone();
        self.hop_handlers.add(move |Incoming::<Relay> { entry, mut request, channel, .. }| {
            let (Some(member), stream) = (member.upgrade(), channel.into_stream()) else { return };
            stream.confirm();
            // The nearest is proved by its trunk. The rest serve only to judge and show the way.
            request.behind.first_mut().into_iter().for_each(|nearest| *nearest = entry.clone());
            if request.ahead.is_empty() {
                let (tls, budget) = (member.credentials.server.clone(), member.mesh.budget.clone());
                let handshake =
                    Box::pin(async move { Framed::accept(StreamIo(stream), &tls, &budget).await });
                if !request.behind.is_empty() {
                    tokio::spawn(member.accept(handshake, request.behind.into()));
                }
            } else {
                member.spawn_transit(entry, stream, request);
            }
        });
    }

    /// What the circuit holds counts against `neighbour`, so it is closed if that holds the most when
    /// memory is short. Its ends then open another.
    fn spawn_transit(self: Arc<Self>, neighbour: NodeName, from: Stream, request: Relay) {
        let Some(account) = self.mesh.transit_account.get() else { return };
        let mut permit = account.open_connection((Ipv4Addr::UNSPECIFIED, 0).into());
        permit.dismiss();
        permit.record().entry = Some(neighbour.clone());
        permit.spawn(|permit| async move {
            from.close(&self.transit(&neighbour, &from, request).await);
            drop(permit);
        });
    }

    /// Carries a circuit that has come from `neighbour`, for as long as this node takes transit.
    async fn transit(&self, neighbour: &NodeName, from: &Stream, request: Relay) -> Ending {
        let own = self.mesh.name();
        let earlier = request.behind.iter().skip(1);
        let mut crossed = HashSet::new();
        if !earlier.chain([neighbour, own]).chain(&request.ahead).all(|node| crossed.insert(node)) {
            return Ending::new(Reason::Unreachable, Party::Node).because("the path has a loop");
        }
        let withdrawal = async {
            while self.mesh.state.lock().settings.is_transit {
                sleep(CONSENT_CHECK).await;
            }
            Ending::new(Reason::NotExposed, Party::Node)
                .because(format_args!("{own} is no transit node"))
        };
        tokio::select! {
            biased;
            ending = withdrawal => ending,
            ending = self.relay(from, request.clone()) => ending,
        }
    }

    /// Joins `from` to the next hop of `request`, until either ends.
    async fn relay(&self, from: &Stream, mut request: Relay) -> Ending {
        request.behind.insert(0, self.mesh.name().clone());
        let to = match self.pass_on(request).await {
            Ok(to) => to,
            Err(ending) => return ending,
        };
        let ending = poll_fn(|cx| {
            // Either direction's end is the circuit's, since the ends part in words of their own.
            if shovel(cx, from, &to).is_ready() | shovel(cx, &to, from).is_ready() {
                return Poll::Ready(
                    Ending::new(Reason::Reset, Party::Peer).because("it has hung up"),
                );
            }
            [from, &to]
                .into_iter()
                .map(|end| end.poll_reset(cx))
                .find(Poll::is_ready)
                .unwrap_or(Poll::Pending)
        });
        let ending = ending.await;
        to.close(&ending);
        ending
    }

    /// Opens the hop to the first node of `request.ahead`.
    async fn pass_on(&self, mut request: Relay) -> Result<Stream, Ending> {
        let (own, next) = (self.mesh.name(), request.ahead.remove(0));
        let generation = request.generation.filter(|_| request.ahead.is_empty());
        let hop = self.mesh.wait_for(TRUNK_PATIENCE, |state| {
            let bond = state.peers.get(&next).and_then(|peer| match generation {
                Some(generation) => peer.bonds.iter().find(|bond| bond.generation == generation),
                None => peer.serving(),
            });
            let hop = bond.and_then(|bond| bond.trunk(own, Instant::now())?.hop.clone());
            hop.ok_or_else(|| {
                (
                    Ending::new(Reason::NodeDown, Party::Peer)
                        .because(format_args!("{own} has no trunk to {next}")),
                    true,
                )
            })
        });
        Ok(hop.await?.open(Protocol::Tcp, &request)?.into_stream())
    }
}

/// Moves bytes with no buffer of its own. Ready when `from` has ended.
fn shovel(cx: &mut Context<'_>, from: &Stream, to: &Stream) -> Poll<()> {
    let farspan_flow::End::Boxed(from) = from else { return Poll::Ready(()) };
    for _ in 0..TURN {
        let mut chunks = Vec::new();
        ready!(from.poll_peek(cx, &mut chunks));
        let slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        if slices.is_empty() {
            return Poll::Ready(());
        }
        from.consume(ready!(to.poll_write(cx, &slices)).unwrap_or(0));
    }
    give_way(cx)
}
