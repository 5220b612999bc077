//! What stands between a port and its services: the PROXY header, the shield, admission, the
//! ClientHello and TLS, in that order. Admission waits for a ClientHello that may name another
//! service or be a CA's. While a CA validates, the shield waits too.
//! A door never changes; a reload puts a new one in its place.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_acme::AcmeManager;
use farspan_flow::{Channel, Datagrams, End, Permit, ServiceState, Socket, Stream};
use farspan_http::http3;
use farspan_model::{
    ClientAcl, CloseCode, CloseReason, NameRoutes, Party, Protocol, Sample, Stage,
};
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_net::proto::{client_hello, proxy_protocol};
use farspan_net::tls::{SecuredStream, SniResolver, TlsTerminator};
use farspan_net::{HANDSHAKE_TIMEOUT, ListenKey, ReadAhead, UdpFlowKey};
use farspan_quic::ServerTls;
use farspan_shield::ShieldHandle;
use tokio::time::timeout;

use crate::crowd::ClientLimiter;
use crate::forward::ForwardFlow;
use crate::handover::HandoverSlot;
use crate::kind::{Tcp, Udp};
use crate::proxy::{Proxy, ProxyClient};
use crate::service::{RunningService, ServiceKind};
use crate::site::SiteServer;
use crate::validation::HTTP_PORT;

/// The connections of one client that may be open before they can be judged.
const MAX_PENDING_PER_CLIENT: usize = 256;

pub(crate) struct ListenerConfig {
    address: SocketAddr,
    routes: NameRoutes<Binding>,
    /// Whose flow it counts as until its name is known: the default service, or else the first.
    default: Binding,
    /// The senders that must send a PROXY header.
    trusted_proxies: Option<ClientAcl>,
    reads_hello: bool,
    /// Whether admission must wait for the ClientHello, which may name another service or be a CA's.
    defers_admission: bool,
    pending: ClientLimiter,
    acme: Arc<AcmeManager>,
    /// Where the connections to its sites go. It lasts as long as the port.
    site_server: Arc<SiteServer>,
    /// For a QUIC port of sites.
    http3: Option<ServerTls>,
    /// For a QUIC port, the routes of the TCP port at its address, which has further names.
    tcp_routes: Option<NameRoutes<Binding>>,
}

#[derive(Clone)]
pub(crate) struct Binding {
    pub service: Arc<RunningService>,
    /// How far this port is from the first of its range.
    pub offset: u16,
    /// If this is a site's `redirect_from`, the port that it sends clients to.
    pub redirect_to: Option<u16>,
}

/// What must be read from a client before its address can be judged.
#[derive(Clone, Copy)]
struct Preread {
    proxy_header: bool,
    /// A CA is validating, and its challenge is answered whatever the rules say of its address.
    acme_challenge: bool,
}

/// Of a flow that has come in on another node: its ends there, and its port's place in the range.
type RemoteIngress = Option<(ProxyAddresses, u16)>;

impl Preread {
    fn is_empty(self) -> bool {
        !self.proxy_header && !self.acme_challenge
    }
}

impl Binding {
    pub fn new(service: &Arc<RunningService>) -> Self {
        Self { service: service.clone(), offset: 0, redirect_to: None }
    }

    /// It is plain HTTP, where each request names its site.
    pub fn routes_by_host(&self) -> bool {
        self.service.site().is_some()
            && (self.service.terminator.is_none() || self.redirect_to.is_some())
    }
}

impl ListenerConfig {
    pub fn new(address: SocketAddr, binding: Binding, acme: Arc<AcmeManager>) -> Self {
        let proxies = &binding.service.config.common.trusted_proxies;
        let trusted_proxies = (!proxies.is_empty()).then(|| ClientAcl::new(proxies, &[]));
        let (routes, reads_hello, defers_admission, pending) = Default::default();
        let mut listener_config = Self {
            address,
            routes,
            default: binding.clone(),
            trusted_proxies,
            reads_hello,
            defers_admission,
            pending,
            acme,
            site_server: Arc::default(),
            http3: None,
            tcp_routes: None,
        };
        listener_config.add(binding);
        listener_config
    }

    pub fn add(&mut self, binding: Binding) {
        let config = &binding.service.config;
        self.reads_hello |=
            !binding.routes_by_host() && (!config.sni.is_empty() || config.tls.is_some());
        self.defers_admission |= binding.service.acme_names().is_some()
            || !Arc::ptr_eq(&binding.service, &self.default.service);
        config.name_rules().iter().for_each(|rule| _ = self.routes.insert(rule, binding.clone()));
        self.default = self.routes.get(None).unwrap_or(&self.default).clone();
    }

    pub fn state(&self) -> &Arc<ServiceState> {
        &self.default.service.state
    }

    pub fn shield(&self) -> &ShieldHandle {
        &self.default.service.shield
    }

    pub fn has_proxies(&self) -> bool {
        self.trusted_proxies.is_some()
    }

    /// For a QUIC port, once it has all of its services. See [`ServerTls::new`] for `secret`.
    pub fn prepare_http3(&mut self, secret: &[u8]) -> anyhow::Result<()> {
        let Some(first) = self.default.service.certificate.clone() else { return Ok(()) };
        let all = SniResolver(
            self.routes.filter_map(|binding| binding.service.certificate.clone()),
            first,
        );
        self.http3 =
            Some(ServerTls::new(TlsTerminator::new(Arc::new(all), &["h3"])?.for_http3(), secret)?);
        Ok(())
    }

    pub fn http3(&self) -> Option<&ServerTls> {
        self.http3.as_ref().filter(|_| {
            !self.default.service.proxy().is_some_and(Proxy::is_stopping)
                && !self.site_server.is_stopping()
        })
    }

    /// Tells each QUIC port the names of its TCP port. A request by HTTP/3 for a name that is on
    /// TCP alone must not fall to a site's wildcard.
    pub fn share_tcp_routes(doors: &mut HashMap<ListenKey, Self>) {
        let with_names = doors
            .iter()
            .filter(|(listen_key, listener_config)| !listen_key.udp && listener_config.reads_hello);
        let routes: HashMap<_, _> = with_names
            .map(|(_, listener_config)| (listener_config.address, listener_config.routes.clone()))
            .collect();
        for (_, listener_config) in doors.iter_mut().filter(|(listen_key, _)| listen_key.quic) {
            listener_config.tcp_routes = routes.get(&listener_config.address).cloned();
        }
    }

    /// Has `lobby` serve its sites from now on.
    pub fn set_site_server(&mut self, lobby: &Arc<SiteServer>) {
        lobby.set_bindings(self.tcp_routes.take().unwrap_or_else(|| self.routes.clone()));
        self.site_server = lobby.clone();
    }

    pub fn accept_quic(&self, incoming: http3::Http3Incoming) {
        match self.default.service.proxy() {
            Some(proxy) => proxy.serve_quic(incoming),
            None => self.site_server.serve_quic(incoming, self.default.clone()),
        }
    }

    pub fn is_trusted_proxy(&self, sender: IpAddr) -> bool {
        self.trusted_proxies.as_ref().is_some_and(|proxies| proxies.allows(sender))
    }

    /// Takes a TCP client, as a task on this thread.
    pub fn accept_tcp(self: Arc<Self>, sender: SocketAddr, socket: Result<Socket, CloseReason>) {
        let permit = self.state().open(Protocol::Tcp, sender);
        let client = match socket {
            Ok(socket) => End::Socket(socket),
            Err(close_reason) => return permit.end(close_reason),
        };
        if let Some((permit, unread)) = self.precheck(permit, &client) {
            permit.spawn(|permit| self.serve(permit, client, unread));
        }
    }

    /// Takes a TCP client of a port that this node has claimed, which is `offset` into its range.
    pub fn accept_published_tcp(
        self: Arc<Self>,
        permit: Permit,
        client: Stream,
        ends: ProxyAddresses,
        offset: u16,
    ) {
        let Some((permit, unread)) = self.precheck(permit, &client) else { return };
        permit.spawn(|mut permit| async move {
            if let Some(mut guest) =
                Box::pin(self.timed_handshake(&mut permit, client, unread, Some((ends, offset))))
                    .await
            {
                guest.run(&permit).await;
            }
        });
    }

    pub fn accept_published_udp(
        &self,
        permit: Permit,
        client: Datagrams,
        ends: ProxyAddresses,
        offset: u16,
    ) {
        let objection =
            self.shield().recheck_flow(Protocol::Udp, ends.client.ip(), SystemTime::now());
        let admitted = objection.map_or_else(|| permit.admit(), |cause| Err(cause.into()));
        self.forward_udp(permit, client, admitted, (ends, offset), None);
    }

    /// Takes a UDP client, as a task on this thread.
    pub fn accept_udp(
        &self,
        caller: UdpFlowKey,
        client: Datagrams,
        room: Result<(), CloseReason>,
        heirloom: HandoverSlot,
    ) {
        let own = SocketAddr::new(
            caller.addresses.local.unwrap_or(self.address.ip()),
            self.address.port(),
        );
        let ends = caller
            .proxied
            .unwrap_or(ProxyAddresses { client: caller.addresses.remote, server: own });
        let permit = self.state().open(Protocol::Udp, ends.client);
        let admitted = room.and_then(|()| {
            if heirloom.inherited.is_some() { permit.readmit() } else { permit.admit() }
        });
        self.forward_udp(permit, client, admitted, (ends, self.default.offset), Some(heirloom));
    }

    fn forward_udp(
        &self,
        permit: Permit,
        client: Datagrams,
        admitted: Result<(), CloseReason>,
        (ends, offset): (ProxyAddresses, u16),
        heirloom: Option<HandoverSlot>,
    ) {
        match admitted.and(
            self.default
                .service
                .forward()
                .ok_or(CloseReason::new(CloseCode::Unsupported, Party::Node)),
        ) {
            Ok(forward) => {
                let mut guest = ForwardFlow::<Udp>::new(forward, offset, client, Some(ends));
                guest.handover = heirloom.map(Box::new);
                permit.spawn(|permit| async move { guest.run(&permit).await });
            }
            Err(close_reason) => permit.close(&[&client], close_reason),
        }
    }

    /// Unless it is refused, also returns what must be read before the client is judged.
    fn precheck(&self, permit: Permit, client: &Stream) -> Option<(Permit, Preread)> {
        let unread = Preread {
            proxy_header: self.is_trusted_proxy(permit.record().client.ip()),
            acme_challenge: self.acme.is_validating()
                && (self.reads_hello
                    || self.default.routes_by_host()
                    || self.address.port() == HTTP_PORT),
        };
        // Where nothing is left to learn, a refusal costs no task and no read.
        if unread.is_empty()
            && let Err(close_reason) = self.check_address(&permit)
        {
            permit.close(&[client], close_reason);
            return None;
        }
        Some((permit, unread))
    }

    /// Decides all that the client's address alone can.
    fn check_address(&self, permit: &Permit) -> Result<(), CloseReason> {
        let client = permit.record().client;
        self.shield().check(Stage::Connection, Sample::new(client, self.address.port()))?;
        if self.defers_admission { Ok(()) } else { self.default.service.admit(permit) }
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn serve(
        self: Arc<Self>,
        mut permit: Permit,
        client: Stream,
        unread: Preread,
    ) -> impl Future<Output = ()> + Send {
        async move {
            let mut guest = if let ServiceKind::Forward(forward) = &self.default.service.kind
                && unread.is_empty()
                && !self.reads_hello
            {
                let ends = forward
                    .config
                    .send_proxy_protocol
                    .and_then(|_| self.socket_addrs(&permit, &client));
                ForwardFlow::new(forward, self.default.offset, client, ends)
            } else {
                // Boxed, so that an open flow does not carry its state.
                let Some(guest) =
                    Box::pin(self.timed_handshake(&mut permit, client, unread, None)).await
                else {
                    return;
                };
                guest
            };
            // An open flow must not keep every service of a shared door from an earlier plan.
            drop(self);
            guest.run(&permit).await;
        }
    }

    /// Nothing if the handshake has failed, or a service other than a forward has taken the connection.
    async fn timed_handshake(
        &self,
        permit: &mut Permit,
        client: Stream,
        unread: Preread,
        afar: RemoteIngress,
    ) -> Option<ForwardFlow<Tcp>> {
        let late = CloseReason::new(CloseCode::HandshakeTimeout, Party::Client);
        let outcome = timeout(HANDSHAKE_TIMEOUT, self.handshake(permit, client, unread, afar))
            .await
            .unwrap_or(Err(late));
        outcome.unwrap_or_else(|close_reason| {
            permit.record().close_reason.get_or_insert(close_reason);
            None
        })
    }

    async fn handshake(
        &self,
        permit: &mut Permit,
        client: Stream,
        unread: Preread,
        afar: RemoteIngress,
    ) -> Result<Option<ForwardFlow<Tcp>>, CloseReason> {
        let mut read_ahead = ReadAhead::new(Party::Client, permit.budget());
        let own = self.socket_addrs(permit, &client);
        let (mut ends, offset) = afar.unzip();
        if unread.proxy_header {
            let header = read_ahead.read(&client, proxy_protocol::parse).await?;
            read_ahead.bytes.drain(..header.length);
            ends = header.addresses.inspect(|ends| permit.record().client = ends.client).or(ends);
            if !unread.acme_challenge {
                self.check_address(permit)?;
            }
        }
        let address = permit.record().client;
        let unjudged = (self.defers_admission || unread.acme_challenge)
            .then(|| self.pending.acquire(address.ip(), MAX_PENDING_PER_CLIENT))
            .transpose()?;
        if unread.acme_challenge && self.acme.serve_http01(&client, &mut read_ahead).await? {
            return Err(acme_challenge_served());
        }
        let hello = if self.reads_hello {
            read_ahead.read(&client, client_hello::parse).await?
        } else {
            None
        };
        let name = hello.as_ref().and_then(|hello| hello.server_name.as_deref());
        let sni = name.map(|name| Arc::new(name.into()));
        permit.record().sni.clone_from(&sni);
        if hello.as_ref().is_some_and(|hello| hello.is_acme())
            && let Some(name) = name
            && let Some(answer) = self.acme.tls_alpn_acceptor(name).await
        {
            let finished = acme_challenge_served();
            answer
                .accept(client, &read_ahead.bytes, permit.budget())
                .await?
                .stream
                .close(&finished);
            return Err(finished);
        }
        if unread.acme_challenge {
            self.check_address(permit)?;
        }
        // Without a name, it is for each request to say which site it wants.
        let nameless =
            Some(&self.default).filter(|first| name.is_none() && first.service.site().is_some());
        let binding = self
            .routes
            .get(name)
            .or(nameless)
            .ok_or(CloseReason::new(CloseCode::UnknownSni, Party::Node))?;
        permit.transfer(&binding.service.state);
        let mut seen = Sample { sni: sni.clone(), ..Sample::new(address, self.address.port()) };
        if let Some(hello) = &hello {
            seen = binding.service.shield.fingerprint(seen, hello);
            binding.service.shield.check(Stage::Hello, seen.clone())?;
        }
        if nameless.is_none() {
            binding.service.admit(permit)?;
        }
        drop(unjudged);
        let budget = permit.budget().clone();
        let secure = async {
            match binding.service.terminator.as_ref().filter(|_| !binding.routes_by_host()) {
                // A client of PostgreSQL may ask for it later.
                Some(_) if hello.is_none() && binding.service.config.postgres().is_some() => {
                    Ok(SecuredStream { stream: client, is_http2: false })
                }
                Some(_) if hello.is_none() => {
                    Err(CloseReason::new(CloseCode::BadHandshake, Party::Client)
                        .with_detail("it does not speak TLS"))
                }
                Some(terminator) => {
                    terminator.accept(client, &std::mem::take(&mut read_ahead.bytes), &budget).await
                }
                None => Ok(SecuredStream { stream: client, is_http2: false }),
            }
        };
        match &binding.service.kind {
            ServiceKind::Forward(forward) => {
                let mut guest = ForwardFlow::new(
                    forward,
                    offset.unwrap_or(binding.offset),
                    secure.await?.stream,
                    ends.or(own),
                );
                guest.options.early_data = read_ahead.into_remaining();
                Ok(Some(guest))
            }
            ServiceKind::Proxy(proxy) => {
                let visitor = ProxyClient {
                    client: SocketAddr::new(address.ip().to_canonical(), address.port()),
                    server: own.map_or(self.address, |own| own.server),
                    sni,
                };
                let seat = proxy.admit(address.ip())?;
                proxy.serve_tcp(secure.await?, read_ahead, visitor, seat);
                permit.discard();
                Ok(None)
            }
            ServiceKind::Postgres(postgres) => {
                let stream = secure.await?.stream;
                let own = binding.service.state.open(Protocol::Tcp, address);
                own.record().sni = sni;
                postgres.serve(
                    own,
                    (stream, read_ahead.bytes),
                    binding.service.terminator.clone().filter(|_| hello.is_none()),
                );
                permit.discard();
                Ok(None)
            }
            ServiceKind::Site(_) => {
                let visitor = self.site_server.admit(
                    binding,
                    seen,
                    own.map_or(self.address, |own| own.server),
                )?;
                self.site_server.serve_tcp(secure.await?, read_ahead, visitor);
                permit.discard();
                Ok(None)
            }
        }
    }

    /// The ends of the connection itself.
    fn socket_addrs(&self, permit: &Permit, client: &Stream) -> Option<ProxyAddresses> {
        let server = match self.address.ip().is_unspecified() {
            true => client.socket()?.raw().local_addr().ok()?.as_socket()?,
            false => self.address,
        };
        Some(ProxyAddresses { client: permit.record().client, server })
    }
}

fn acme_challenge_served() -> CloseReason {
    CloseReason::new(CloseCode::Finished, Party::Node).with_detail("it was a CA's challenge")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_of_a_flow_stays_small() {
        fn size_of_result<A, B, C, D, F>(_: fn(A, B, C, D) -> F) -> usize {
            size_of::<F>()
        }
        // With Tokio's own 128 bytes or so, it then fits the allocator's class of 1,024.
        let size = size_of_result(ListenerConfig::serve);
        assert!(size <= 912, "every idle flow holds {size} bytes for its task alone");
    }
}
