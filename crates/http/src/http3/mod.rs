//! HTTP/3. A connection's task alone touches QUIC. Its flows share a [`Http3Session`] with it, where
//! they queue what is to leave and find what has come. This file has the two kinds of connection.

mod channel;
mod driver;
mod inflow;
mod outflow;
mod session;

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

pub(super) use channel::Http3Handle;
use channel::Http3Stream;
use driver::Http3Driver;
use farspan_flow::{Budget, Datagrams, DrainGuard, End, FlowHandle};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::{BoundSockets, HANDSHAKE_TIMEOUT, Runtimes};
use farspan_quic::{self, ClientTls, Disconnect, ServerTls, WorkerChain};
use http::Request;
use noq_proto::{TransportConfig, VarInt};
use session::Http3Session;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::client::TunnelError;
use crate::proto::h3;
use crate::proto::h3::Side;
use crate::proto::masque::ExtendedConnect;
use crate::server::ServeContext;
use crate::{MAX_STREAMS, Tunnel, stream_window};

/// The smallest first packet: what an MTU of 1,280 leaves over IPv4. It carries 1,200 bytes of payload.
pub(super) const INITIAL_MTU: u16 = 1252;
/// What each further connection inside needs beyond that.
const NESTING_OVERHEAD: u16 = 48;
const MAX_MTU: u16 = 1452;
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A connection that acknowledges nothing for this long and four round trips after a request is given up.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// What takes a listener's connections.
pub trait Http3Acceptor: Send + Sync + 'static {
    /// Nothing if `client` is to be ignored.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls>;

    /// Called on the core that should run it.
    fn accept(&self, connection: Http3Incoming);
}

pub struct Http3Endpoint(farspan_quic::QuicServer);

struct AcceptorAdapter<R> {
    acceptor: R,
    address: SocketAddr,
    budget: Budget,
}

/// A client's connection, before its handshake.
pub struct Http3Incoming {
    connection: farspan_quic::QuicConnection,
    /// The address that it has called.
    pub server: SocketAddr,
}

/// A connection whose handshake is complete.
pub struct Http3Connection {
    connection: farspan_quic::QuicConnection,
    driver: Http3Driver,
    pub client: SocketAddr,
    pub sni: Option<String>,
}

/// A connection to a proxy. It closes once this has been dropped and its tunnels have ended.
pub struct Http3Client(Arc<Http3Session>);

impl Http3Endpoint {
    /// Takes the sockets of `bound`, and reads nothing yet.
    pub fn new(
        bound: &mut BoundSockets,
        workers: &Arc<WorkerChain>,
        runtimes: &Runtimes,
        tls: &ServerTls,
        budget: &Budget,
        acceptor: impl Http3Acceptor,
    ) -> io::Result<Self> {
        let usher = AcceptorAdapter { acceptor, address: bound.address, budget: budget.clone() };
        farspan_quic::QuicServer::new(bound, workers, runtimes, tls, budget, usher).map(Self)
    }

    /// Reads in tasks of `readers`. Once those are dropped, connections live on what a later worker passes them.
    pub fn read(&self, readers: &mut JoinSet<()>) {
        self.0.spawn_readers(readers);
    }

    pub fn close_connections(&self, why: &CloseReason) {
        self.0.close_connections(why);
    }
}

impl<R: Http3Acceptor> farspan_quic::QuicAcceptor for AcceptorAdapter<R> {
    fn tls(&self, client: IpAddr) -> Option<ServerTls> {
        self.acceptor.tls_for(client)
    }

    /// The client's first packet shows what the path carries, and what it may want to nest.
    fn transport_config(&self, _: IpAddr, size: usize) -> TransportConfig {
        let mut config = transport_config(size.try_into().unwrap_or(u16::MAX), &self.budget);
        config.max_concurrent_bidi_streams(MAX_STREAMS.into());
        config
    }

    fn accept(&self, connection: farspan_quic::QuicConnection) {
        let server =
            (connection.local_ip().unwrap_or(self.address.ip()), self.address.port()).into();
        self.acceptor.accept(Http3Incoming { connection, server });
    }
}

impl Http3Incoming {
    /// Nothing if the handshake fails. Its address may be forged, so that leaves no record.
    pub async fn handshake(self) -> Option<Http3Connection> {
        let mut connection = self.connection;
        let mut driver = Http3Driver::new(Side::Server, connection.budget());
        let handshake = poll_fn(|cx| {
            let turn = connection.poll_drive(cx, &mut driver);
            connection.established().map_or(turn.map(|_| None), |peer| Poll::Ready(peer.remote))
        });
        let Ok(Some((_, client))) = timeout(HANDSHAKE_TIMEOUT, handshake).await else {
            connection.linger().await;
            return None;
        };
        connection.release_slot();
        Some(Http3Connection { sni: connection.server_name(), connection, driver, client })
    }
}

impl Http3Connection {
    /// Serves until the connection closes. An error says what the client did wrong.
    pub async fn serve(self, mut context: ServeContext<'_>) -> Result<(), CloseReason> {
        let Self { mut connection, mut driver, .. } = self;
        let owner = FlowHandle::current();
        owner.set_multiplexed(false);
        let mut stop = std::pin::pin!(context.is_stopping.wait_for(|&is_stopping| is_stopping));
        let closed = poll_fn(|cx| {
            if !driver.session.lock().is_closing && stop.as_mut().poll(cx).is_ready() {
                driver.session.lock().is_closing = true;
            }
            let turn = connection.poll_drive(cx, &mut driver);
            for (head, stream) in driver.take_requests() {
                (context.on_request)(head, stream);
            }
            owner.set_idle(driver.session.lock().streams.is_empty());
            turn
        });
        let fault = on_closed(closed.await, &mut driver);
        connection.linger().await;
        fault.map_or(Ok(()), |why| {
            Err(CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(why))
        })
    }
}

impl Http3Client {
    /// Returns once the server's settings have come. `nested` connections are to run inside this
    /// one, which keeps `hold`.
    pub async fn handshake(
        end: Datagrams,
        server_name: &str,
        tls: &ClientTls,
        nested: usize,
        budget: &Budget,
        hold: DrainGuard,
    ) -> Result<Self, CloseReason> {
        let mut config = transport_config(INITIAL_MTU + NESTING_OVERHEAD * nested as u16, budget);
        config.max_concurrent_bidi_streams(VarInt::from_u32(0));
        let mut connection = farspan_quic::dial_through(end, server_name, (tls, config), budget)
            .map_err(relay_error)?;
        let mut driver = Http3Driver::new(Side::Client, budget);
        let client = Self(driver.session.clone());
        poll_fn(|cx| match connection.poll_drive(cx, &mut driver) {
            Poll::Pending if client.0.lock().settings.is_some() => Poll::Ready(Ok(())),
            turn => turn.map(|closed| Err(relay_error(closed))),
        })
        .await?;
        tokio::spawn(async move {
            let _hold = hold;
            on_closed(poll_fn(|cx| connection.poll_drive(cx, &mut driver)).await, &mut driver);
        });
        Ok(client)
    }

    pub fn is_usable(&self) -> bool {
        !self.0.lock().is_closing
    }

    pub fn has_capacity(&self) -> bool {
        self.0.lock().has_capacity()
    }

    pub async fn open_tunnel(&self, head: Request<()>) -> Result<Tunnel, TunnelError> {
        let is_extended = head.extensions().get::<ExtendedConnect>().is_some();
        if is_extended
            && !self.0.lock().settings.is_some_and(|settings| settings.has_extended_connect)
        {
            return Err(TunnelError::no_datagrams());
        }
        let channel = Http3Stream::open(&self.0, h3::encode_request(&head), is_extended)
            .ok_or_else(|| relay_error("it takes no more requests"))?;
        let sent_at = Instant::now();
        let ack_timeout = ACK_TIMEOUT + 4 * self.0.lock().rtt;
        let response = match timeout(ack_timeout, channel.response()).await {
            Ok(response) => response?,
            Err(_) if self.0.lock().last_received < sent_at => {
                self.0.lock().close();
                return Err(relay_error(Disconnect::TimedOut).into());
            }
            Err(_) => channel.response().await?,
        };
        match response.status().is_success() {
            true => Ok(Tunnel {
                datagrams: is_extended.then(|| channel.handle()),
                stream: End::Boxed(channel),
            }),
            false => Err(TunnelError::Refused(response)),
        }
    }
}

impl Drop for Http3Client {
    fn drop(&mut self) {
        self.0.lock().close();
    }
}

/// Tells the flows, and returns what the peer did wrong, if anything.
fn on_closed(closed: Disconnect, driver: &mut Http3Driver) -> Option<&'static str> {
    driver.session.lock().on_connection_lost(&closed);
    driver.peer_error
}

fn transport_config(first_packet: u16, budget: &Budget) -> TransportConfig {
    let mut config = TransportConfig::default();
    config
        .initial_mtu(first_packet.clamp(INITIAL_MTU, MAX_MTU))
        .max_concurrent_uni_streams(VarInt::from_u32(16))
        .receive_window(VarInt::from_u32(driver::UNTRUSTED_WINDOW as u32))
        .stream_receive_window(VarInt::from_u32(stream_window(budget) as u32))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(VarInt::from_u32(MAX_IDLE_TIMEOUT.as_millis() as u32).into()))
        .initial_rtt(Duration::from_millis(150));
    config
}

fn relay_error(why: impl std::fmt::Display) -> CloseReason {
    CloseReason::new(CloseCode::RelayError, Party::Peer).with_detail(why)
}
