//! A client's connection to the sites of one port. It outlives reloads, so each request goes to the
//! site that has its host at that moment.

use std::sync::{Arc, OnceLock};

use farspan_flow::Channel;
use farspan_http::http2::ConnectionMode;
use farspan_http::proto::host;
use farspan_http::server::{InlineRequest, ServerStream};
use farspan_model::Protocol;
use farspan_net::tls::CertificateNames;
use farspan_service::{AcceptedTcp, Binding, Frontend, HttpConnection, ListenerState};
use http::{Request, Version};
use tokio::sync::watch;

use crate::Site;
use crate::request::{ClientConnection, HostMatch, RequestMeta};

/// The TCP statistics of one connection in this many are read when it ends.
const STATS_SAMPLE_RATE: u8 = 16;

pub(crate) struct SiteFrontend {
    connection: Arc<ClientConnection>,
    /// The site that the connection was made to. It answers the requests that are for no site.
    binding: Binding,
    listener: Arc<ListenerState>,
    /// The names in that site's certificate, once a request for another site has needed them.
    certificate_names: OnceLock<CertificateNames>,
    /// A duplicate of the socket, if this connection is in the sample.
    sampled_socket: Option<socket2::Socket>,
}

impl SiteFrontend {
    pub fn new(
        connection: HttpConnection,
        binding: &Binding,
        listener: &Arc<ListenerState>,
    ) -> Self {
        Self {
            connection: Arc::new(ClientConnection::new(connection)),
            binding: binding.clone(),
            listener: listener.clone(),
            certificate_names: OnceLock::new(),
            sampled_socket: None,
        }
    }

    pub fn for_tcp(connection: HttpConnection, accepted: &AcceptedTcp<'_>) -> Self {
        let mut frontend = Self::new(connection, accepted.binding, accepted.listener);
        let socket = accepted.stream.socket().filter(|_| fastrand::u8(..STATS_SAMPLE_RATE) == 0);
        frontend.sampled_socket = socket.and_then(|socket| socket.raw().try_clone().ok());
        frontend
    }

    /// Whether this connection may carry a request for `host`, which leads to `binding`.
    ///
    /// A browser uses one connection for all the names in a certificate (RFC 9113 §9.1.1), and not
    /// every browser retries after a 421. Each request still passes its own site's rules.
    fn may_serve(&self, binding: &Binding, host: &str, version: Version) -> bool {
        let own = &self.binding.service;
        let sni = self.connection().sample.sni.as_deref().map(String::as_str);
        let certificate = || own.certificate.as_ref()?.select(sni);
        let names = || certificate().map(|chain| chain.names()).unwrap_or_default();
        binding.serves_hosts(version == Version::HTTP_3)
            && binding.routes_by_host() != self.connection().is_secure
            && (sni.is_none()
                || binding.service.config.name == own.config.name
                || self.certificate_names.get_or_init(names).covers(host))
    }
}

impl Frontend for SiteFrontend {
    const MODE: ConnectionMode = ConnectionMode::Requests;

    fn connection(&self) -> &HttpConnection {
        &self.connection.http
    }

    fn is_stopping(&self) -> watch::Receiver<bool> {
        self.listener.is_stopping.subscribe()
    }

    fn on_request(&self, head: Request<()>, stream: ServerStream) -> Option<InlineRequest> {
        let bindings = self.listener.bindings.load();
        let authority = host::parse(&head);
        let host = authority.as_ref().map_or("", |(host, _)| host);
        let (binding, host_match) = match bindings.get(Some(host)) {
            _ if authority.is_err() => (&self.binding, HostMatch::Malformed),
            Some(binding) if self.may_serve(binding, host, head.version()) => {
                (binding, binding.redirect_to.map_or(HostMatch::Site, HostMatch::RedirectToHttps))
            }
            None if !self.connection().is_secure => (&self.binding, HostMatch::Unknown),
            _ => (&self.binding, HostMatch::Misdirected),
        };
        let site = binding.service.downcast::<Site>()?;
        let mut meta = RequestMeta::new(self.connection.clone(), &head, host, host_match);
        meta.port = authority.ok().and_then(|(_, port)| port);
        if let Some(proxies) = &site.config.trust_forwarded {
            meta.trust_forwarded(proxies, head.headers());
        }
        let permit = site.state.open(Protocol::Tcp, meta.client);
        let mut record = permit.record();
        record.sni.clone_from(&self.connection().sample.sni);
        record.request = Some(meta.summary.clone());
        drop(record);
        stream.serve(head, site, permit, meta)
    }
}

impl Drop for SiteFrontend {
    fn drop(&mut self) {
        if let Some(Ok(info)) = self.sampled_socket.as_ref().map(farspan_sys::tcp::info)
            && let Some(site) = self.binding.service.downcast_ref::<Site>()
        {
            site.counters.count_connection(info);
        }
    }
}
