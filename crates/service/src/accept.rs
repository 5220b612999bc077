//! What a listener hands to a service.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use farspan_flow::{Channel, Datagrams, Stream};
use farspan_http::http3::Http3Incoming;
use farspan_model::{NameRoutes, Party, Sample};
use farspan_net::ReadAhead;
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_net::tls::TlsTerminator;
use tokio::sync::watch;

use crate::{ClientLimiter, ConnectionGuard, HandoverSlot, RunningService};

/// A TCP connection that has passed the shield and the listener's handshake.
pub struct AcceptedTcp<'a> {
    /// Decrypted, if the listener has terminated TLS.
    pub stream: Stream,
    /// Whether ALPN has chosen HTTP/2.
    pub is_http2: bool,
    /// For a client that is still in the clear, although the service has TLS.
    pub start_tls: Option<&'a TlsTerminator>,
    /// What the listener has read from `stream` and not used, if it has read at all.
    pub read_ahead: Option<ReadAhead>,
    /// What is known of the client.
    pub sample: Sample,
    /// The listener's address, which may be a wildcard. See [`Self::server_addr`].
    pub local: SocketAddr,
    /// The connection's ends, as a PROXY header or the node that has accepted it reports them.
    pub proxied: Option<ProxyAddresses>,
    /// How far the port is from the first of its range.
    pub offset: u16,
    /// From [`crate::Service::reserve_connection`].
    pub guard: ConnectionGuard,
    pub binding: &'a Binding,
    pub listener: &'a Arc<ListenerState>,
}

/// One client's datagrams.
pub struct AcceptedUdp {
    pub client: Datagrams,
    pub addresses: ProxyAddresses,
    /// How far the port is from the first of its range.
    pub offset: u16,
    /// Absent for a flow that has come from another node, which no later worker takes over.
    pub handover: Option<HandoverSlot>,
}

/// A QUIC connection whose handshake has yet to prove its client's address.
pub struct AcceptedQuic<'a> {
    pub incoming: Http3Incoming,
    /// The listener's default, since the client has named no server yet.
    pub binding: &'a Binding,
    pub listener: &'a Arc<ListenerState>,
}

/// A service, as one port leads to it.
#[derive(Clone)]
pub struct Binding {
    pub service: Arc<RunningService>,
    /// How far this port is from the first of its range.
    pub offset: u16,
    /// If this port is in `redirect_from`, the port that it sends clients to.
    pub redirect_to: Option<u16>,
}

/// The part of a listener that lasts through reloads. A connection that is routed by `Host` belongs
/// to the listener, and each of its requests goes to the service that has the host at that moment.
#[derive(Default)]
pub struct ListenerState {
    /// Every name of the port, whatever kind of service it leads to.
    pub bindings: ArcSwap<NameRoutes<Binding>>,
    /// Becomes true when clients should take their next requests elsewhere.
    pub is_stopping: watch::Sender<bool>,
    pub connections: ClientLimiter,
}

impl AcceptedTcp<'_> {
    /// The address that the client has called, if the connection has come to this node's own socket.
    pub fn server_addr(&self) -> Option<SocketAddr> {
        called_address(self.local, &self.stream)
    }

    /// What the listener has read and not used, in a buffer that the service can read on with.
    pub fn take_read_ahead(&mut self) -> ReadAhead {
        let empty = || ReadAhead::new(Party::Client, self.binding.service.state.budget());
        self.read_ahead.take().unwrap_or_else(empty)
    }
}

/// The local address of `stream`, which has come to `listen`. Only a wildcard costs a system call.
pub fn called_address(listen: SocketAddr, stream: &Stream) -> Option<SocketAddr> {
    match listen.ip().is_unspecified() {
        true => stream.socket()?.raw().local_addr().ok()?.as_socket(),
        false => Some(listen),
    }
}

impl Binding {
    pub fn new(service: &Arc<RunningService>) -> Self {
        Self { service: service.clone(), offset: 0, redirect_to: None }
    }

    /// Whether the port speaks plain HTTP, where only each request can name its service.
    pub fn routes_by_host(&self) -> bool {
        self.service.config.virtual_hosts().is_some()
            && (self.service.terminator.is_none() || self.redirect_to.is_some())
    }
}
