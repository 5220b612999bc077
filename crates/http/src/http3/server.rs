//! The HTTP/3 server: a listener's QUIC endpoint, and each connection that it accepts.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;

use farspan_flow::{Budget, FlowHandle};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::{BoundSockets, HANDSHAKE_TIMEOUT, Runtimes};
use farspan_quic::{QuicAcceptor, QuicConnection, QuicServer, ServerTls, WorkerChain};
use noq_proto::TransportConfig;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::driver::Http3Driver;
use super::transport_config;
use crate::MAX_STREAMS;
use crate::proto::h3::Side;
use crate::server::ServeContext;

/// Takes a listener's connections.
pub trait Http3Acceptor: Send + Sync + 'static {
    /// Returns `None` if `client` should be ignored.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls>;

    /// This is called on the thread that should run the connection.
    fn accept(&self, connection: Http3Incoming);
}

pub struct Http3Endpoint(QuicServer);

struct AcceptorAdapter<R> {
    acceptor: R,
    address: SocketAddr,
    budget: Budget,
}

/// A client's connection, before its handshake.
pub struct Http3Incoming {
    connection: QuicConnection,
    /// The address that the client has connected to.
    pub server: SocketAddr,
}

/// A connection whose handshake is complete.
pub struct Http3Connection {
    connection: QuicConnection,
    driver: Http3Driver,
    pub client: SocketAddr,
    pub sni: Option<String>,
}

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
        let adapter = AcceptorAdapter { acceptor, address: bound.address, budget: budget.clone() };
        QuicServer::new(bound, workers, runtimes, tls, budget, adapter).map(Self)
    }

    /// Starts reading the sockets. Once `readers` is dropped, connections get their packets only
    /// through a later worker.
    pub fn read(&self, readers: &mut JoinSet<()>) {
        self.0.spawn_readers(readers);
    }

    pub fn close_connections(&self, reason: &CloseReason) {
        self.0.close_connections(reason);
    }
}

impl<R: Http3Acceptor> QuicAcceptor for AcceptorAdapter<R> {
    fn tls(&self, client: IpAddr) -> Option<ServerTls> {
        self.acceptor.tls_for(client)
    }

    /// The size of the client's first packet shows the path's MTU, which nested connections need.
    fn transport_config(&self, _: IpAddr, size: usize) -> TransportConfig {
        let mut config = transport_config(size.try_into().unwrap_or(u16::MAX), &self.budget);
        config.max_concurrent_bidi_streams(MAX_STREAMS.into());
        config
    }

    fn accept(&self, connection: QuicConnection) {
        let server =
            (connection.local_ip().unwrap_or(self.address.ip()), self.address.port()).into();
        self.acceptor.accept(Http3Incoming { connection, server });
    }
}

impl Http3Incoming {
    /// Returns `None` if the handshake fails. That leaves no record, as the address may be forged.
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
        let disconnect = closed.await;
        driver.session.lock().on_connection_lost(&disconnect);
        connection.linger().await;
        driver
            .peer_error
            .map_or(Ok(()), |error| Err(CloseCode::BadRequest.by(Party::Client).with_detail(error)))
    }
}
