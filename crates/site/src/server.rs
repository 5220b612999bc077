//! The connections to the sites of one port. They outlive reloads, so each request goes to the site
//! that has its host at that moment.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use farspan_flow::{Channel, ServiceState};
use farspan_http::proto::location;
use farspan_http::{OnRequest, ServeContext, ServerStream, http1, http2};
use farspan_model::{CloseReason, Protocol, Sample, Stage};
use farspan_net::tls::CertificateNames;
use farspan_service::{AcceptedQuic, AcceptedTcp, Binding, ConnectionGuard, ListenerState};
use http::{Request, Version};

use super::request;
use super::request::{HostMatch, RequestMeta};
use crate::Site;
use crate::proto::forwarded::ForwardedHeaders;

/// Of one client, which may be a whole office or a proxy.
const MAX_CONNECTIONS: usize = 16_384;
/// The statistics of one TCP connection in this many are read, when it ends.
const STATS_SAMPLE_RATE: u8 = 16;

/// One connection. It counts against its client, and holds up a draining node.
pub(crate) struct ClientConnection {
    pub(super) sample: Sample,
    /// The address that it has called.
    pub(super) server: SocketAddr,
    pub(super) is_secure: bool,
    pub(super) forwarded: ForwardedHeaders,
    /// Marks the connections to origins that are its alone.
    pub(super) auth_id: OnceLock<u64>,
    /// What it has come in by, whose site takes the requests that no site is for.
    binding: Binding,
    /// Those of that site's certificate, once a request for another site has needed them.
    certificate_names: OnceLock<CertificateNames>,
    slot: ConnectionGuard,
}

pub(crate) fn reserve_connection(
    listener: &ListenerState,
    client: IpAddr,
    state: &Arc<ServiceState>,
) -> Result<ConnectionGuard, CloseReason> {
    listener.connections.admit(client, MAX_CONNECTIONS, state)
}

/// Serves a TCP connection, as a task on this thread.
pub(crate) fn serve_tcp(mut accepted: AcceptedTcp<'_>) {
    let mut read_ahead = accepted.take_read_ahead();
    let server = accepted.server_addr().unwrap_or(accepted.local);
    let AcceptedTcp { stream, is_http2, sample, guard, binding, listener, .. } = accepted;
    let visitor = ClientConnection::new(binding, sample, server, guard);
    let listener = listener.clone();
    let sampled = stream
        .socket()
        .filter(|_| fastrand::u8(..STATS_SAMPLE_RATE) == 0)
        .and_then(|socket| socket.raw().try_clone().ok());
    let account = visitor.binding.service.state.clone();
    account.spawn_connection(visitor.sample.client, async move {
        visitor.slot.attach();
        let mut take = |head, reply| dispatch(&listener, &visitor, head, reply);
        // In the clear, a client that knows of HTTP/2 starts with its preface (RFC 9113 §3.3).
        let outcome =
            match http2::detect(&stream, &mut read_ahead, visitor.is_secure.then_some(is_http2))
                .await
            {
                Ok(true) => {
                    Box::pin(http2::serve(
                        http1::with_read_ahead(
                            stream,
                            read_ahead,
                            visitor.binding.service.state.budget(),
                        ),
                        http2::ConnectionMode::Requests,
                        serve_context(&listener, &visitor, &mut take),
                    ))
                    .await
                }
                Ok(false) => {
                    http1::serve(stream, read_ahead, serve_context(&listener, &visitor, &mut take))
                        .await
                }
                Err(close_reason) => Err(close_reason),
            };
        if let (Some(site), Some(Ok(statistics))) = (
            visitor.binding.service.downcast_ref::<Site>(),
            sampled.as_ref().map(farspan_sys::tcp::info),
        ) {
            site.counters.count_connection(statistics);
        }
        record_failure(&visitor.binding, &visitor.sample, outcome);
    });
}

pub(crate) fn serve_quic(AcceptedQuic { incoming, binding, listener }: AcceptedQuic<'_>) {
    let listener = listener.clone();
    let first = binding.clone();
    let server = incoming.server;
    tokio::spawn(async move {
        let Some(connection) = incoming.handshake().await else { return };
        let binding = listener.bindings.load().get(connection.sni.as_deref()).cloned();
        let binding =
            binding.filter(|binding| serves_version(binding, Version::HTTP_3)).unwrap_or(first);
        let seen = Sample {
            sni: connection.sni.clone().map(Arc::new),
            ..Sample::new(connection.client, server.port())
        };
        // Only now is its address proven.
        let verdict =
            binding.service.shield.check(Stage::Connection, Sample { sni: None, ..seen.clone() });
        let seated = verdict
            .map_err(CloseReason::from)
            .and_then(|()| reserve_connection(&listener, seen.client.ip(), &binding.service.state));
        let visitor = match seated {
            Ok(guard) => ClientConnection::new(&binding, seen.clone(), server, guard),
            Err(close_reason) => return record_failure(&binding, &seen, Err(close_reason)),
        };
        binding.service.state.spawn_connection(seen.client, async move {
            visitor.slot.attach();
            let mut take = |head, reply| dispatch(&listener, &visitor, head, reply);
            let outcome = connection.serve(serve_context(&listener, &visitor, &mut take)).await;
            record_failure(&visitor.binding, &visitor.sample, outcome);
        });
    });
}

fn serve_context<'a>(
    listener: &ListenerState,
    visitor: &'a ClientConnection,
    on_request: &'a mut OnRequest<'a>,
) -> ServeContext<'a> {
    ServeContext {
        on_request,
        budget: visitor.binding.service.state.budget(),
        is_stopping: listener.is_stopping.subscribe(),
    }
}

fn dispatch(
    listener: &ListenerState,
    visitor: &Arc<ClientConnection>,
    head: Request<()>,
    reply: ServerStream,
) {
    let ways = listener.bindings.load();
    let named = location::host(&head);
    let host = named.as_ref().map_or("", |(host, _)| host);
    let found = ways.get(Some(host));
    let is_in_place = |binding: &Binding| {
        serves_version(binding, head.version()) && visitor.may_serve(binding, host)
    };
    let (binding, welcome) = match found {
        _ if named.is_err() => (&visitor.binding, HostMatch::Malformed),
        Some(binding) if is_in_place(binding) => {
            (binding, binding.redirect_to.map_or(HostMatch::Site, HostMatch::RedirectToHttps))
        }
        None if !visitor.is_secure => (&visitor.binding, HostMatch::Unknown),
        _ => (&visitor.binding, HostMatch::Misdirected),
    };
    if let Some(site) = binding.service.downcast::<Site>() {
        let (host, port) = named.unwrap_or_default();
        let arrival = RequestMeta::new(site, visitor, welcome, &head, (&host, port));
        request::spawn(arrival, head, reply);
    }
}

impl ClientConnection {
    fn new(
        binding: &Binding,
        sample: Sample,
        server: SocketAddr,
        slot: ConnectionGuard,
    ) -> Arc<Self> {
        let is_secure = !binding.routes_by_host();
        Arc::new(Self {
            forwarded: ForwardedHeaders::new(sample.client.ip(), is_secure),
            sample,
            server,
            is_secure,
            binding: binding.clone(),
            auth_id: OnceLock::new(),
            certificate_names: OnceLock::new(),
            slot,
        })
    }

    /// Whether its connection will do for `host`, which `way` leads to. A browser uses one
    /// connection for all the names of a certificate (RFC 9113 §9.1.1), and not every one asks
    /// again after a 421. Each request passes its own site's `allow`, `deny` and `limits`.
    fn may_serve(&self, binding: &Binding, host: &str) -> bool {
        let own = &self.binding.service;
        let shown = || own.certificate.as_ref()?.select(self.sample.sni.as_deref().map(|it| &**it));
        let names = || shown().map(|chain| chain.names()).unwrap_or_default();
        binding.routes_by_host() != self.is_secure
            && (self.sample.sni.is_none()
                || binding.service.config.name == own.config.name
                || self.certificate_names.get_or_init(names).covers(host))
    }
}

/// Whether `way` leads to a site that speaks `version`.
fn serves_version(binding: &Binding, version: Version) -> bool {
    binding.service.config.virtual_hosts().is_some()
        && (version != Version::HTTP_3 || binding.service.config.protocols.contains(&Protocol::Udp))
}

/// A connection leaves a record of its own only if it fails.
fn record_failure(binding: &Binding, seen: &Sample, outcome: Result<(), CloseReason>) {
    if let Err(close_reason) = outcome {
        let permit = binding.service.state.open(Protocol::Tcp, seen.client);
        permit.record().sni.clone_from(&seen.sni);
        permit.end(close_reason);
    }
}
