//! The frontend of every service that speaks HTTP. It takes a TCP or QUIC connection, counts it against
//! its client, picks the version of HTTP, and passes each request to the service's [`Frontend`].
//!
//! Each request is a flow. The connection itself leaves a record only if it fails.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, ServiceState, Stream};
use farspan_http::http2::ConnectionMode;
use farspan_http::server::{InlineRequest, ServeContext, ServerStream, serve_tcp};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Sample, Stage};
use farspan_net::proto::socks;
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use http::Request;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::{AcceptedQuic, AcceptedTcp, Binding, ConnectionGuard, ListenerState};

/// A service's side of one client connection.
pub trait Frontend: Sized + Send + Sync + 'static {
    /// Without TLS, a connection for requests may be HTTP/2, and one for tunnels may be SOCKS5.
    const MODE: ConnectionMode;

    fn connection(&self) -> &HttpConnection;

    /// Becomes true when the client should send its next requests elsewhere.
    fn is_stopping(&self) -> watch::Receiver<bool>;

    /// Opens the flow of a request, and passes it to [`ServerStream::serve`].
    fn on_request(&self, head: Request<()>, stream: ServerStream) -> Option<InlineRequest>;

    /// Takes over a connection that has turned out to be SOCKS5.
    fn on_socks(self, _stream: Stream, _read_ahead: ReadAhead) {}
}

pub struct HttpConnection {
    /// What is known of the client.
    pub sample: Sample,
    /// The address that the client has connected to.
    pub server: SocketAddr,
    pub is_secure: bool,
    /// The state of the service that the connection was made to.
    pub state: Arc<ServiceState>,
    /// Counts the connection against its client, and holds up a draining node.
    pub guard: ConnectionGuard,
}

impl AcceptedTcp<'_> {
    /// Serves the connection as a task on this thread.
    pub fn serve_http<F: Frontend>(
        mut self,
        mut permit: Permit,
        new: impl FnOnce(HttpConnection, &Self) -> F,
    ) {
        permit.discard();
        let state = &self.binding.service.state;
        let is_secure = self.binding.is_secure();
        let connection = HttpConnection {
            sample: self.sample.clone(),
            server: self.server_addr().unwrap_or(self.local),
            is_secure,
            state: state.clone(),
            guard: std::mem::take(&mut self.guard),
        };
        let frontend = new(connection, &self);
        let mut read_ahead = self.take_read_ahead();
        let Self { stream, is_http2, sample, .. } = self;
        state.spawn_connection(sample.client, async move {
            frontend.connection().guard.attach();
            let is_http2 = match F::MODE {
                _ if is_secure => Some(is_http2),
                ConnectionMode::Requests => None,
                ConnectionMode::Tunnels => match first_byte(&stream, &mut read_ahead).await {
                    Ok(socks::VERSION) => return frontend.on_socks(stream, read_ahead),
                    Ok(_) => Some(false),
                    Err(close_reason) => return frontend.connection().record_failure(close_reason),
                },
            };
            let on_request = |head, stream| frontend.on_request(head, stream);
            let context = serve_context(&frontend, &on_request);
            if let Err(close_reason) =
                serve_tcp(stream, read_ahead, is_http2, F::MODE, context).await
            {
                frontend.connection().record_failure(close_reason);
            }
        });
    }
}

impl AcceptedQuic<'_> {
    /// Completes the handshake and serves the connection, as a task on this thread.
    pub fn serve_http<F: Frontend>(
        self,
        new: impl FnOnce(HttpConnection, &Binding, &Arc<ListenerState>) -> F + Send + 'static,
    ) {
        let listener = self.listener.clone();
        let default = self.binding.clone();
        let incoming = self.incoming;
        let server = incoming.server;
        tokio::spawn(async move {
            let Some(quic) = incoming.handshake().await else { return };
            let named = listener.bindings.load().get(quic.sni.as_deref()).cloned();
            let binding =
                named.filter(|named| default.serves_hosts(true) && named.serves_hosts(true));
            let binding = binding.unwrap_or(default);
            let service = &binding.service;
            let sample = Sample::new(quic.client, server.port());
            // The client's address could be forged until the handshake was complete.
            let guard =
                service.shield.check(Stage::Connection, sample.clone()).map_err(CloseReason::from);
            let guard = guard
                .and_then(|()| service.handler.reserve_connection(quic.client.ip(), &listener));
            let mut connection = HttpConnection {
                sample: Sample { sni: quic.sni.clone().map(Arc::new), ..sample },
                server,
                is_secure: true,
                state: service.state.clone(),
                guard: ConnectionGuard::default(),
            };
            match guard {
                Ok(guard) => connection.guard = guard,
                Err(close_reason) => return connection.record_failure(close_reason),
            }
            let frontend = new(connection, &binding, &listener);
            service.state.spawn_connection(quic.client, async move {
                frontend.connection().guard.attach();
                let on_request = |head, stream| frontend.on_request(head, stream);
                if let Err(close_reason) = quic.serve(serve_context(&frontend, &on_request)).await {
                    frontend.connection().record_failure(close_reason);
                }
            });
        });
    }
}

impl HttpConnection {
    /// Opens a flow of this connection's service and client.
    pub fn open_flow(&self, protocol: Protocol) -> Permit {
        let permit = self.state.open(protocol, self.sample.client);
        permit.record().sni.clone_from(&self.sample.sni);
        permit
    }

    fn record_failure(&self, close_reason: CloseReason) {
        self.open_flow(Protocol::Tcp).end(close_reason);
    }
}

impl Binding {
    /// Whether the service routes requests by their host, and speaks HTTP/3 if that is needed.
    pub fn serves_hosts(&self, needs_http3: bool) -> bool {
        let config = &self.service.config;
        config.virtual_hosts().is_some()
            && (!needs_http3 || config.protocols.contains(&Protocol::Udp))
    }

    fn is_secure(&self) -> bool {
        self.service.terminator.is_some() && self.redirect_to.is_none()
    }
}

fn serve_context<'a>(
    frontend: &'a impl Frontend,
    on_request: &'a farspan_http::server::OnRequest<'a>,
) -> ServeContext<'a> {
    let budget = frontend.connection().state.budget();
    ServeContext { on_request, budget, is_stopping: frontend.is_stopping() }
}

async fn first_byte(stream: &Stream, read_ahead: &mut ReadAhead) -> Result<u8, CloseReason> {
    let timed_out = CloseCode::HandshakeTimeout.by(Party::Client);
    timeout(HANDSHAKE_TIMEOUT, read_ahead.peek_byte(stream)).await.unwrap_or(Err(timed_out))
}
