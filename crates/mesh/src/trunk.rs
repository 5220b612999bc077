//! Trunks: dialling them, accepting them, and the greeting that turns a connection into one.
//! Once it is up, a trunk is the same from both ends, so either node can open flows on it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farspan_flow::Budget;
use farspan_model::{Ending, NodeName, Party, Reason};
use farspan_transport::quic::{self, ClientTls, Closed, Connection, Lineage, Listener, Peer};
use farspan_transport::{Bound, CONNECT_TIMEOUT, Cores, Dialer, Dialing, Family};
use farspan_wire::enrol;
use farspan_wire::trunk::{Frame, Generation, VERSION};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use crate::Mesh;
use crate::trust::{Authority, Identity, Inviter, node_name_in, server_name, tls};

/// The pause before dialling again doubles between these, and is drawn from its upper half.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The other end of a new trunk.
struct Greeted {
    name: NodeName,
    address: SocketAddr,
    generation: Generation,
}

/// Why a trunk takes no more flows.
#[derive(PartialEq, Eq)]
enum Parting {
    Down,
    /// It goes on carrying those that it has.
    Upgraded,
}

/// Listens for trunks on `port`, and keeps one to the node that this one joined through.
pub fn start_trunks(
    mesh: &Arc<Mesh>,
    identity: &Identity,
    folder: &Path,
    port: Option<(Bound, Lineage)>,
    cores: &Cores,
    dialer: Arc<Dialer>,
) -> Result<Option<Listener>> {
    let authority = Authority::load(folder, identity)?.map(Arc::new);
    for member in authority.as_deref().map(Authority::members).transpose()?.unwrap_or_default() {
        mesh.expect(member);
    }
    let mut listener = None;
    if let Some((bound, lineage)) = port {
        let (accepting, tls) = (mesh.clone(), tls::server(identity)?);
        listener =
            Some(Listener::start(bound, lineage, cores, tls, mesh.budget(), move |connection| {
                tokio::spawn(accept(accepting.clone(), authority.clone(), connection));
            })?);
    }
    if let Some(inviter) = identity.inviter.clone() {
        mesh.expect(inviter.name.clone());
        cores.next().spawn(keep_trunk(mesh.clone(), inviter, tls::client(identity)?, dialer));
    }
    Ok(listener)
}

/// The pauses between attempts to reach a node that is not there yet.
pub fn backoff() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(FIRST_PAUSE), |pause| Some((*pause * 2).min(LONGEST_PAUSE)))
        .map(|pause| pause.mul_f64(0.5 + fastrand::f64() / 2.0))
}

/// A connection to `node`, at whichever of its addresses answers first.
pub(crate) async fn connect(
    dialer: &Dialer,
    node: &Inviter,
    tls: &ClientTls,
    budget: &Budget,
) -> Result<(Connection, Peer), String> {
    let name = server_name(&node.name);
    let attempt = async |address: SocketAddr| {
        let failure = |why| {
            Ending::new(Reason::NodeDown, Party::Peer).because(format_args!("{address}: {why}"))
        };
        let mut connection =
            quic::dial(address, &name, tls, budget).map_err(|error| failure(error.to_string()))?;
        match connection.establish().await {
            Ok(peer) => Ok((connection, peer)),
            Err(Closed::Refused(why)) => {
                Err(failure(format!("it is not node {} of this mesh ({why})", node.name)))
            }
            Err(other) => Err(failure(other.to_string())),
        }
    };
    let attempt = &attempt;
    let races = node
        .addresses
        .iter()
        .map(|address| Box::pin(dialer.race(address, Family::V6, Dialing::default(), attempt)));
    match futures_util::future::select_ok(races).await {
        Ok((connected, _)) => Ok(connected),
        Err(ending) if ending.reason == Reason::ConnectionTimeout => {
            Err(format!("{ending}; is `farspan run` running there, and is that UDP port open?"))
        }
        Err(ending) => Err(ending.to_string()),
    }
}

async fn keep_trunk(mesh: Arc<Mesh>, node: Inviter, tls: ClientTls, dialer: Arc<Dialer>) {
    let mut pauses = backoff();
    loop {
        let dial = async {
            let (mut connection, peer) = connect(&dialer, &node, &tls, mesh.budget()).await?;
            let greeted = timeout(CONNECT_TIMEOUT, greet(&mesh, &mut connection)).await;
            let generation = greeted
                .map_err(|_| "it sent no greeting".to_owned())?
                .map_err(|error| error.to_string())?;
            Ok((connection, Greeted { name: node.name.clone(), address: peer.address, generation }))
        };
        match dial.await {
            Ok((connection, peer)) => {
                let since = Instant::now();
                if run(&mesh, peer, connection).await == Parting::Upgraded
                    && since.elapsed() > FIRST_PAUSE
                {
                    pauses = backoff();
                    continue;
                }
                // A trunk that drops at once, as when two nodes share a name, must not be a busy loop.
                if since.elapsed() > LONGEST_PAUSE {
                    pauses = backoff();
                }
            }
            Err(why) => {
                if mesh.note_failure(&node.name, &why) {
                    warn!("no trunk to {}, still trying: {why}", node.name);
                }
            }
        }
        sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
    }
}

async fn accept(mesh: Arc<Mesh>, authority: Option<Arc<Authority>>, mut connection: Connection) {
    match timeout(CONNECT_TIMEOUT, identify(&mesh, authority, &mut connection)).await {
        Ok(Ok(Some(peer))) => _ = run(&mesh, peer, connection).await,
        Ok(Ok(None)) => {}
        Ok(Err(error)) => {
            // Strangers decide how often this happens, so it is not worth a warning.
            debug!("turned a connection away: {error:#}");
            connection.close(&error.to_string());
        }
        Err(_) => connection.close("the handshake took too long"),
    }
}

/// Says which member is calling. A joiner is dealt with here, and yields nothing.
async fn identify(
    mesh: &Mesh,
    authority: Option<Arc<Authority>>,
    connection: &mut Connection,
) -> Result<Option<Greeted>> {
    let peer = connection.establish().await?;
    if peer.alpn == enrol::ALPN {
        let authority = authority.context("it does not hold the mesh's CA")?;
        match crate::enrol::admit(connection, authority).await {
            Ok(name) => {
                info!("{name} joined the mesh from {}", peer.address);
                mesh.expect(name);
            }
            Err(error) => warn!("refused a join from {}: {error:#}", peer.address),
        }
        connection.closed().await;
        return Ok(None);
    }
    let name =
        peer.chain.first().and_then(node_name_in).context("a trunk needs a node's certificate")?;
    if name == *mesh.name() {
        bail!("both nodes are called {name}");
    }
    Ok(Some(Greeted { name, address: peer.address, generation: greet(mesh, connection).await? }))
}

/// The peer's greeting also shows that it has accepted our certificate, which TLS 1.3 does not
/// tell a client.
async fn greet(mesh: &Mesh, connection: &mut Connection) -> Result<Generation> {
    let mut hello = Vec::new();
    Frame::Hello { version: VERSION, generation: mesh.generation() }.encode(&mut hello);
    connection.send_first(hello.into());
    match Frame::decode(&mut connection.receive_first().await?)? {
        Some(Frame::Hello { version, generation }) => {
            debug!("greeted by {generation:?}, protocol version {version}");
            Ok(generation)
        }
        _ => bail!("the first message was no greeting"),
    }
}

/// Carries the trunk in a task of its own, and returns when it takes no more flows.
async fn run(mesh: &Arc<Mesh>, peer: Greeted, mut connection: Connection) -> Parting {
    let Greeted { name, address, generation } = peer;
    let Some(path) = connection.path() else { return Parting::Down };
    let (mesh, session) = (mesh.clone(), mesh.attach(&name, generation, path));
    let mut is_retiring = session.peer_is_retiring();
    info!("trunk to {name} is up, by {address}");
    let carrier = tokio::spawn(async move {
        let why = connection.carry(&*session).await.to_string();
        match *session.peer_is_retiring().borrow() {
            true => info!("trunk to an earlier worker of {name} has ended: {why}"),
            false => warn!("trunk to {name} is down: {why}"),
        }
        mesh.detach(&name, &session, why);
    });
    tokio::select! {
        _ = carrier => Parting::Down,
        Ok(_) = is_retiring.wait_for(|&is_retiring| is_retiring) => Parting::Upgraded,
    }
}
