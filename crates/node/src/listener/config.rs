//! The services that one listener leads to. A [`ListenerConfig`] never changes: a reload puts a new
//! one in its place.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_acme::AcmeManager;
use farspan_flow::{Datagrams, Permit, ServiceState};
use farspan_http::http3::Http3Incoming;
use farspan_model::{ClientAcl, CloseReason, NameRoutes, Protocol};
use farspan_net::proto::proxy_protocol::ProxyAddresses;
use farspan_net::tls::{SniResolver, TlsTerminator};
use farspan_net::{ListenKey, UdpFlowKey};
use farspan_quic::ServerTls;
use farspan_service::{
    AcceptedQuic, AcceptedUdp, Binding, ClientLimiter, HandoverSlot, ListenerState,
};
use farspan_shield::ShieldHandle;

pub(crate) struct ListenerConfig {
    pub(super) address: SocketAddr,
    pub(super) routes: NameRoutes<Binding>,
    /// A flow belongs to this service until its name is known: the default one, or else the first.
    pub(super) default: Binding,
    /// The senders that must send a PROXY header.
    trusted_proxies: Option<ClientAcl>,
    pub(super) reads_hello: bool,
    /// Whether admission must wait for the ClientHello, which may name another service or be a CA's.
    pub(super) defers_admission: bool,
    /// Counts the connections whose admission is waiting.
    pub(super) pending: ClientLimiter,
    pub(super) acme: Arc<AcmeManager>,
    pub(super) listener: Arc<ListenerState>,
    /// Present on a QUIC port.
    http3: Option<Http3Tls>,
    /// On a QUIC port, the routes of the TCP port at the same address, which may have more names.
    tcp_routes: Option<NameRoutes<Binding>>,
}

struct Http3Tls {
    server: ServerTls,
    /// It has the key of the session tickets, and lasts as long as the listener.
    terminator: TlsTerminator,
}

impl ListenerConfig {
    pub fn new(address: SocketAddr, binding: Binding, acme: Arc<AcmeManager>) -> Self {
        let proxies = &binding.service.config.common.trusted_proxies;
        let mut config = Self {
            address,
            routes: NameRoutes::default(),
            default: binding.clone(),
            trusted_proxies: (!proxies.is_empty()).then(|| ClientAcl::new(proxies, &[])),
            reads_hello: false,
            defers_admission: false,
            pending: ClientLimiter::default(),
            acme,
            listener: Arc::default(),
            http3: None,
            tcp_routes: None,
        };
        config.add(binding);
        config
    }

    pub fn add(&mut self, binding: Binding) {
        let config = &binding.service.config;
        self.reads_hello |=
            !binding.routes_by_host() && (!config.sni.is_empty() || config.tls.is_some());
        self.defers_admission |=
            config.acme_names().is_some() || !Arc::ptr_eq(&binding.service, &self.default.service);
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

    pub fn is_trusted_proxy(&self, sender: IpAddr) -> bool {
        self.trusted_proxies.as_ref().is_some_and(|proxies| proxies.allows(sender))
    }

    /// Sets up TLS for a QUIC port that has all of its services. See [`ServerTls::new`] for `secret`.
    pub fn prepare_http3(&mut self, secret: &[u8], previous: Option<&Self>) -> anyhow::Result<()> {
        let Some(fallback) = self.default.service.certificate.clone() else { return Ok(()) };
        let by_name = self.routes.filter_map(|binding| binding.service.certificate.clone());
        let certificates = Arc::new(SniResolver { by_name, default: fallback });
        let terminator = match previous.and_then(|previous| previous.http3.as_ref()) {
            Some(http3) => http3.terminator.clone(),
            None => TlsTerminator::new(certificates.clone(), &["h3"])?,
        };
        let mut tls = terminator.for_http3();
        tls.cert_resolver = certificates;
        self.http3 = Some(Http3Tls { server: ServerTls::new(tls, secret)?, terminator });
        Ok(())
    }

    /// Absent unless the port takes new QUIC connections.
    pub fn http3(&self) -> Option<&ServerTls> {
        self.http3
            .as_ref()
            .map(|http3| &http3.server)
            .filter(|_| !*self.listener.is_stopping.borrow())
    }

    /// Tells each QUIC port the names of its TCP port. A request by HTTP/3 for a name that is on
    /// TCP alone must not fall to a site's wildcard.
    pub fn share_tcp_routes(configs: &mut HashMap<ListenKey, Self>) {
        let with_names = configs.iter().filter(|(key, config)| !key.udp && config.reads_hello);
        let routes: HashMap<_, _> =
            with_names.map(|(_, config)| (config.address, config.routes.clone())).collect();
        for (_, config) in configs.iter_mut().filter(|(key, _)| key.quic) {
            config.tcp_routes = routes.get(&config.address).cloned();
        }
    }

    /// Gives these routes to the open connections of `listener` too.
    pub fn attach(&mut self, listener: &Arc<ListenerState>) {
        listener
            .bindings
            .store(self.tcp_routes.take().unwrap_or_else(|| self.routes.clone()).into());
        self.listener = listener.clone();
    }

    pub fn accept_quic(&self, incoming: Http3Incoming) {
        let accepted = AcceptedQuic { incoming, binding: &self.default, listener: &self.listener };
        self.default.service.handler.clone().accept_quic(accepted);
    }

    /// Takes a UDP client of this node's own socket. `room` is an error if the socket has too many.
    pub fn accept_udp(
        &self,
        key: UdpFlowKey,
        client: Datagrams,
        room: Result<(), CloseReason>,
        handover: HandoverSlot,
    ) {
        let server =
            SocketAddr::new(key.addresses.local.unwrap_or(self.address.ip()), self.address.port());
        let addresses =
            key.proxied.unwrap_or(ProxyAddresses { client: key.addresses.remote, server });
        let permit = self.state().open(Protocol::Udp, addresses.client);
        let admission = room.and_then(|()| {
            if handover.inherited.is_some() { permit.readmit() } else { permit.admit() }
        });
        let offset = self.default.offset;
        self.dispatch_udp(
            permit,
            admission,
            AcceptedUdp { client, addresses, offset, handover: Some(handover) },
        );
    }

    /// Takes a UDP client of a port that this node has claimed on another.
    pub fn accept_published_udp(&self, permit: Permit, accepted: AcceptedUdp) {
        let client = accepted.addresses.client.ip();
        let admission = match self.shield().recheck_flow(Protocol::Udp, client, SystemTime::now()) {
            Some(cause) => Err(cause.into()),
            None => permit.admit(),
        };
        self.dispatch_udp(permit, admission, accepted);
    }

    fn dispatch_udp(
        &self,
        permit: Permit,
        admission: Result<(), CloseReason>,
        accepted: AcceptedUdp,
    ) {
        match admission {
            Ok(()) => self.default.service.handler.clone().accept_udp(permit, accepted),
            Err(reason) => permit.close(&[&accepted.client], reason),
        }
    }
}
