//! Decides what becomes of the first packet of a new connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use farspan_net::handshake_limit::{HandshakeDecision, HandshakeLimiter};
use noq_proto::{Incoming, TransportConfig};

use crate::config::{transport_config, use_large_packets};
use crate::controller::SharedController;
use crate::proto::large_packet::{MARKER, STEERING_SIZE};
use crate::socket::{QuicSocket, SocketState};
use crate::{QuicConnection, ServerTls};

/// The protocol that serves a listener's connections.
pub trait QuicAcceptor: Send + Sync {
    /// The TLS configuration for `client`, or `None` to ignore the client.
    fn tls(&self, client: IpAddr) -> Option<ServerTls>;

    /// The parameters for an admitted client, whose first datagram had `size` bytes.
    fn transport_config(&self, client: IpAddr, size: usize) -> TransportConfig;

    /// Whether clients may ask for [large packets](crate::proto::large_packet).
    fn takes_large_packets(&self) -> bool {
        false
    }

    /// Takes a connection before its handshake, on the thread that should run it.
    fn accept(&self, connection: QuicConnection);
}

pub struct Admission {
    acceptor: Box<dyn QuicAcceptor>,
    config: noq_proto::ServerConfig,
    limiter: HandshakeLimiter,
    /// Whether every client must prove its address first (RFC 9000 §8.1.2), and not only under load.
    pub always_retries: bool,
}

impl Admission {
    /// `tls` has the key for retries.
    pub fn new(tls: &ServerTls, acceptor: impl QuicAcceptor + 'static) -> Self {
        Self {
            acceptor: Box::new(acceptor),
            config: tls.quic.clone(),
            limiter: HandshakeLimiter::default(),
            always_retries: false,
        }
    }

    pub fn takes_large_packets(&self) -> bool {
        self.acceptor.takes_large_packets()
    }

    pub fn accept(&self, connection: QuicConnection) {
        self.acceptor.accept(connection);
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
        let Self { acceptor, config, limiter, always_retries } = self;
        let SocketState { endpoint, buffer, .. } = state;
        let client = incoming.remote_address().ip();
        let Some(tls) = acceptor.tls(client) else {
            endpoint.ignore(incoming);
            return None;
        };
        let decision = match incoming.remote_address_validated() {
            false if *always_retries => HandshakeDecision::Retry,
            is_validated => limiter.admit(now, client, is_validated),
        };
        let response = match decision {
            HandshakeDecision::Ignore => {
                endpoint.ignore(incoming);
                None
            }
            HandshakeDecision::Retry => {
                let retry = endpoint.retry(incoming, buffer);
                retry.map_err(|error| endpoint.ignore(error.into_incoming())).ok()
            }
            HandshakeDecision::Accept(slot) => {
                let mut transport = acceptor.transport_config(client, size);
                let first_id = incoming.orig_dst_cid();
                let is_large = acceptor.takes_large_packets()
                    && first_id.get(STEERING_SIZE..).is_some_and(|rest| rest.starts_with(&MARKER));
                if is_large {
                    use_large_packets(&mut transport);
                }
                let controller = SharedController::new(now);
                let mut config = config.clone();
                config.crypto = tls.quic.crypto;
                config.transport_config(transport_config(transport, &controller));
                match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                    Ok((handle, quic)) => {
                        state.insert(handle, quic);
                        let socket = socket.clone();
                        return Some(QuicConnection::new(
                            socket,
                            handle,
                            controller,
                            Some(slot),
                            is_large,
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
