//! A listening address: a [`QuicSocket`] for each of its sockets, and what they do with a stranger's first packet.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::Budget;
use farspan_model::CloseReason;
use farspan_net::handshake_limit::{HandshakeDecision, HandshakeLimiter};
use farspan_net::{BoundSockets, Runtimes};
use farspan_sys::udp::RecvMessage;
use noq_proto::{Endpoint, Incoming, TransportConfig};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::controller::SharedController;
use super::port::{ConnectionEntry, PacketIo, QuicSocket, State};
use super::settings::{self, ServerTls};
use super::{QuicConnection, WorkerChain, worker_chain};

/// What takes a listener's connections.
pub trait QuicAcceptor: Send + Sync {
    /// What to show `client`, unless it is to be ignored.
    fn tls(&self, client: IpAddr) -> Option<ServerTls>;

    /// For a client that has been let in, whose first datagram had `size` bytes.
    fn transport_config(&self, client: IpAddr, size: usize) -> TransportConfig;

    /// Takes a connection before its handshake, on the core that should run it.
    fn accept(&self, connection: QuicConnection);
}

/// It takes nothing until it is [read](Self::read).
pub struct QuicServer {
    sockets: Vec<(Handle, Arc<QuicSocket>)>,
    shared: Arc<QuicServerShared>,
}

pub struct QuicServerShared {
    address: SocketAddr,
    sockets: usize,
    workers: Arc<WorkerChain>,
    pub acceptor: Box<dyn QuicAcceptor>,
    config: noq_proto::ServerConfig,
    limiter: HandshakeLimiter,
}

impl QuicServer {
    /// Takes the sockets of `bound`. `tls` serves for what precedes a handshake.
    pub fn new(
        bound: &mut BoundSockets,
        workers: &Arc<WorkerChain>,
        runtimes: &Runtimes,
        tls: &ServerTls,
        budget: &Budget,
        usher: impl QuicAcceptor + 'static,
    ) -> io::Result<Self> {
        let count = bound.sockets.len();
        if count > 1 {
            farspan_sys::listen::steer_by_connection_id(&bound.sockets[0], count)?;
        }
        let shared = Arc::new(QuicServerShared {
            address: bound.address,
            sockets: count,
            workers: workers.clone(),
            acceptor: Box::new(usher),
            config: tls.quic.clone(),
            limiter: HandshakeLimiter::default(),
        });
        let ports = bound.sockets.drain(..).zip(runtimes.cycle()).enumerate().map(
            |(index, (socket, core))| {
                let _on_core = core.enter();
                let endpoint = Endpoint::new(
                    tls.endpoint_config(index, count, workers.tag()).into(),
                    Some(tls.quic.clone().into()),
                    true,
                );
                Ok((
                    core.clone(),
                    QuicSocket::new(
                        PacketIo::unconnected(socket)?,
                        endpoint,
                        Some((shared.clone(), index)),
                        budget,
                    ),
                ))
            },
        );
        Ok(Self { sockets: ports.collect::<io::Result<_>>()?, shared })
    }

    /// Reads in tasks of `readers`. Once those are dropped, connections live on what a later worker passes them.
    pub fn spawn_readers(&self, readers: &mut JoinSet<()>) {
        self.shared.workers.register(
            self.shared.address,
            self.sockets.iter().map(|(core, port)| (core.clone(), Arc::downgrade(port))).collect(),
        );
        self.sockets
            .iter()
            .for_each(|(core, port)| _ = readers.spawn_on(port.clone().read(), core));
    }

    pub fn close_connections(&self, why: &CloseReason) {
        self.sockets.iter().for_each(|(_, port)| port.close_all(why));
    }
}

impl QuicServerShared {
    /// Returns whether `message` is for the socket at `index`, and otherwise passes it on. The kernel
    /// steers by its own order of the sockets, which is another if they have joined a group that was there.
    pub fn steer(&self, index: usize, message: RecvMessage<'_>) -> bool {
        if self.workers.forward(self.address, message) {
            return false;
        }
        let is_here = worker_chain::socket_for(message.data, self.sockets)
            .is_none_or(|socket| socket == index);
        if !is_here {
            self.workers.deliver(self.address, message);
        }
        is_here
    }
    pub fn handle_incoming(
        &self,
        now: Instant,
        port: &Arc<QuicSocket>,
        state: &mut State,
        incoming: Incoming,
        size: usize,
    ) -> Option<QuicConnection> {
        let State { endpoint, connections, buffer, .. } = state;
        let client = incoming.remote_address().ip();
        let proven = incoming.remote_address_validated();
        let answer = match self
            .acceptor
            .tls(client)
            .map(|tls| (self.limiter.admit(now, client, proven), tls))
        {
            None | Some((HandshakeDecision::Ignore, _)) => {
                endpoint.ignore(incoming);
                None
            }
            Some((HandshakeDecision::Retry, _)) => endpoint
                .retry(incoming, buffer)
                .map_err(|error| endpoint.ignore(error.into_incoming()))
                .ok(),
            Some((HandshakeDecision::Accept(pass), tls)) => {
                let transport = self.acceptor.transport_config(client, size);
                let control = SharedController::new(now);
                let mut config = self.config.clone();
                config.crypto = tls.quic.crypto;
                config.transport_config(settings::transport_config(transport, &control));
                match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                    Ok((handle, quic)) => {
                        connections.insert(
                            handle,
                            ConnectionEntry { quic, waker: None, receive_limit: None },
                        );
                        return Some(QuicConnection::new(
                            port.clone(),
                            handle,
                            control,
                            Some(pass),
                            None,
                        ));
                    }
                    Err(error) => error.response,
                }
            }
        };
        answer.inspect(|transmit| port.transmit(transmit, buffer));
        None
    }
}
