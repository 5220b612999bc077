//! What a site knows about a request, beyond the message itself.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use farspan_http::proto::path::RequestPath;
use farspan_model::{ClientAcl, RequestSummary};
use farspan_service::HttpConnection;
use farspan_service::targets::TargetLease;
use http::{HeaderMap, Method, Request, Uri};

use crate::modules::{AuthGuard, RequestInfo};
use crate::proto::forwarded::{self, ForwardedHeaders};

pub(crate) type Context = farspan_http::RequestContext<RequestMeta>;

pub struct RequestMeta {
    pub(crate) connection: Arc<ClientConnection>,
    /// The connection's peer, or the client that a trusted proxy names.
    pub(crate) client: SocketAddr,
    /// Whether the connection's peer is in `trust_forwarded`.
    pub(crate) is_forwarded: bool,
    pub(crate) method: Method,
    pub(crate) summary: Arc<RequestSummary>,
    pub(crate) host_match: HostMatch,
    /// The port in the request's URL or `Host`.
    pub(crate) port: Option<u16>,
    /// The normalized path that the client asked for. It is absent if that is not valid.
    pub(crate) path: Option<RequestPath>,
    pub(crate) rewritten_path: Option<RequestPath>,
    /// The user that has logged in to an `auth` module.
    pub(crate) user: Option<Arc<String>>,
    pub(crate) auth_guard: AuthGuard,
    /// Counts a WebSocket against its target for as long as it is open.
    pub(crate) lease: Option<TargetLease>,
}

/// What the requests of one connection share.
pub(crate) struct ClientConnection {
    pub http: HttpConnection,
    pub forwarded: ForwardedHeaders,
    /// Marks the connections to origins that only this client may use.
    pub auth_id: OnceLock<u64>,
}

/// The result of matching a request's host against the sites of its listener.
#[derive(Clone, Copy)]
pub(crate) enum HostMatch {
    Site,
    /// The site is served by HTTPS on this port.
    RedirectToHttps(u16),
    Malformed,
    Unknown,
    /// The host needs a connection of its own.
    Misdirected,
}

impl ClientConnection {
    pub fn new(http: HttpConnection) -> Self {
        let forwarded = ForwardedHeaders::new(http.sample.client.ip(), http.is_secure);
        Self { http, forwarded, auth_id: OnceLock::new() }
    }
}

impl RequestMeta {
    pub(crate) fn new<B>(
        connection: Arc<ClientConnection>,
        request: &Request<B>,
        host: &str,
        host_match: HostMatch,
    ) -> Self {
        let path = RequestPath::new(request.uri().path()).ok();
        let recorded_path = path.as_ref().map_or(request.uri().path(), RequestPath::as_str);
        Self {
            client: connection.http.sample.client,
            connection,
            is_forwarded: false,
            method: request.method().clone(),
            summary: RequestSummary::new(request.method().as_str(), host, recorded_path).into(),
            host_match,
            port: None,
            path,
            rewritten_path: None,
            user: None,
            auth_guard: AuthGuard::default(),
            lease: None,
        }
    }

    /// Takes the client's address from `headers`, if the connection is from one of `proxies`.
    pub(crate) fn trust_forwarded(&mut self, proxies: &ClientAcl, headers: &HeaderMap) {
        self.is_forwarded = proxies.allows(self.client.ip());
        if self.is_forwarded
            && let Some(ip) = forwarded::client_ip(headers, |ip| proxies.allows(ip))
        {
            self.client = SocketAddr::new(ip, 0);
        }
    }

    /// Returns the path that selects the route.
    pub(crate) fn effective_path(&self) -> Option<&RequestPath> {
        self.rewritten_path.as_ref().or(self.path.as_ref())
    }

    /// Returns the path that the client asked for, followed by `suffix` and the query of `uri`.
    pub(crate) fn location(&self, suffix: &str, uri: &Uri) -> String {
        let path = self.path.as_ref().map_or("/", RequestPath::as_str);
        match uri.query() {
            Some(query) => format!("{path}{suffix}?{query}"),
            None => format!("{path}{suffix}"),
        }
    }

    pub(crate) fn info(&self) -> RequestInfo<'_> {
        RequestInfo {
            method: &self.method,
            host: self.summary.host(),
            path: self.path.as_ref(),
            rewritten_path: self.rewritten_path.as_ref(),
        }
    }
}
