//! A listening address: a [`QuicSocket`] for each thread, and the admission of new connections.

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
use tokio::task::JoinSet;

use crate::config::transport_config;
use crate::controller::SharedController;
use crate::socket::{PacketIo, QuicSocket, SocketState};
use crate::worker_chain::{ThreadSocket, socket_for};
use crate::{QuicConnection, ServerTls, WorkerChain};

/// The protocol that serves a listener's connections.
pub trait QuicAcceptor: Send + Sync {
    /// The TLS configuration for `client`, or `None` to ignore the client.
    fn tls(&self, client: IpAddr) -> Option<ServerTls>;

    /// The parameters for an admitted client, whose first datagram had `size` bytes.
    fn transport_config(&self, client: IpAddr, size: usize) -> TransportConfig;

    /// Takes a connection before its handshake, on the thread that should run it.
    fn accept(&self, connection: QuicConnection);
}

/// A server accepts nothing until [`Self::spawn_readers`] is called.
pub struct QuicServer {
    sockets: Vec<ThreadSocket<Arc<QuicSocket>>>,
    shared: Arc<Shared>,
}

/// The server's side of one of its sockets.
pub struct ServerSocket {
    shared: Arc<Shared>,
    /// The socket's position in its `SO_REUSEPORT` group.
    index: usize,
}

struct Shared {
    address: SocketAddr,
    socket_count: usize,
    workers: Arc<WorkerChain>,
    acceptor: Box<dyn QuicAcceptor>,
    config: noq_proto::ServerConfig,
    limiter: HandshakeLimiter,
}

impl QuicServer {
    /// Takes the sockets of `bound`. `tls` has the keys for retries and stateless resets.
    pub fn new(
        bound: &mut BoundSockets,
        workers: &Arc<WorkerChain>,
        runtimes: &Runtimes,
        tls: &ServerTls,
        budget: &Budget,
        acceptor: impl QuicAcceptor + 'static,
    ) -> io::Result<Self> {
        let socket_count = bound.sockets.len();
        if socket_count > 1 {
            farspan_sys::listen::steer_by_connection_id(&bound.sockets[0], socket_count)?;
        }
        let shared = Arc::new(Shared {
            address: bound.address,
            socket_count,
            workers: workers.clone(),
            acceptor: Box::new(acceptor),
            config: tls.quic.clone(),
            limiter: HandshakeLimiter::default(),
        });
        let mut sockets = Vec::new();
        for (index, (socket, runtime)) in bound.sockets.drain(..).zip(runtimes.cycle()).enumerate()
        {
            let _guard = runtime.enter();
            let config = tls.endpoint_config(index, socket_count, workers.tag());
            let endpoint = Endpoint::new(config.into(), Some(tls.quic.clone().into()), true);
            let server = Some(ServerSocket { shared: shared.clone(), index });
            let socket = QuicSocket::new(PacketIo::unconnected(socket)?, endpoint, server, budget);
            sockets.push(ThreadSocket { runtime: runtime.clone(), socket });
        }
        Ok(Self { sockets, shared })
    }

    /// Reads each socket in a task of `readers`. After those tasks are dropped, connections still
    /// receive the packets that a later worker forwards to them.
    pub fn spawn_readers(&self, readers: &mut JoinSet<()>) {
        self.shared.workers.register(self.shared.address, &self.sockets);
        for ThreadSocket { runtime, socket } in &self.sockets {
            readers.spawn_on(socket.clone().read(), runtime);
        }
    }

    pub fn close_connections(&self, reason: &CloseReason) {
        self.sockets.iter().for_each(|entry| entry.socket.close_all(reason));
    }
}

impl ServerSocket {
    /// Returns whether `message` is for this socket, and otherwise passes it on. The kernel steers
    /// by its own order of the sockets, which differs from ours if they joined an existing group.
    pub fn steer(&self, message: RecvMessage<'_>) -> bool {
        let Shared { address, socket_count, workers, .. } = &*self.shared;
        if workers.forward(*address, message) {
            return false;
        }
        let is_own =
            socket_for(message.data, *socket_count).is_none_or(|index| index == self.index);
        if !is_own {
            workers.deliver(*address, message);
        }
        is_own
    }

    pub fn accept(&self, connection: QuicConnection) {
        self.shared.acceptor.accept(connection);
    }

    /// Ignores a client's first packet, answers it with a Retry, or makes a connection of it.
    pub fn handle_incoming(
        &self,
        now: Instant,
        socket: &Arc<QuicSocket>,
        state: &mut SocketState,
        incoming: Incoming,
        size: usize,
    ) -> Option<QuicConnection> {
        let Shared { acceptor, config, limiter, .. } = &*self.shared;
        let SocketState { endpoint, buffer, .. } = state;
        let client = incoming.remote_address().ip();
        let Some(tls) = acceptor.tls(client) else {
            endpoint.ignore(incoming);
            return None;
        };
        let response = match limiter.admit(now, client, incoming.remote_address_validated()) {
            HandshakeDecision::Ignore => {
                endpoint.ignore(incoming);
                None
            }
            HandshakeDecision::Retry => {
                let retry = endpoint.retry(incoming, buffer);
                retry.map_err(|error| endpoint.ignore(error.into_incoming())).ok()
            }
            HandshakeDecision::Accept(slot) => {
                let transport = acceptor.transport_config(client, size);
                let controller = SharedController::new(now);
                let mut config = config.clone();
                config.crypto = tls.quic.crypto;
                config.transport_config(transport_config(transport, &controller));
                match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                    Ok((handle, quic)) => {
                        state.insert(handle, quic);
                        let slot = Some(slot);
                        return Some(QuicConnection::new(
                            socket.clone(),
                            handle,
                            controller,
                            slot,
                            None,
                        ));
                    }
                    Err(error) => error.response,
                }
            }
        };
        socket.transmit(&response?, buffer);
        None
    }
}
